package side

import (
	"bytes"
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// invite returns a host at one end of a new connection, and its guest at the other.
func invite(t *testing.T, link, dir string, config RailConfig) (*Host, *Guest) {
	t.Helper()
	x, y := st.Loopback(link).Pair(t)
	here, err1 := Locate(x)
	there, err2 := Locate(y)
	st.Must(t, cmp.Or(err1, err2))
	here.dir, there.dir = dir, dir
	host, err := here.Listen(config, nil)
	st.Must(t, err)
	t.Cleanup(host.Close)
	guest, err := there.Accept(host.Invitation(true))
	st.Must(t, err)
	return host, guest
}

func sockets(t *testing.T, dir string) (host, guest *Socket) {
	t.Helper()
	h, g := invite(t, st.SHM, dir, RailConfig{})
	guest, err := g.DialSocket(t.Context())
	st.Must(t, err)
	t.Cleanup(guest.Close)
	return h.Socket(), guest
}

func TestOnlyFastLinks(t *testing.T) {
	for link, want := range map[string]error{st.Net: errForeign, st.TCP: errOnTCP} {
		x, _ := st.Loopback(link).Pair(t)
		_, err := Locate(x)
		st.WantAny(t, err, want)
	}
}

func TestAdjoins(t *testing.T) {
	a, b := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	guest := Place{Link: transport.LinkRDMA, self: 1, other: 2, local: a, remote: b}
	for name, c := range map[string]struct {
		host Place
		want bool
	}{
		"direct":                     {Place{self: 2, other: 1}, true},
		"behind a virtual IP":        {Place{self: 3, other: 1}, true},
		"masqueraded too":            {Place{self: 3, other: 4, local: b, remote: a}, true},
		"behind a relay on its host": {Place{self: 3, other: 4, local: b, remote: b}, false},
		"behind a relay, on my host": {Place{self: 3, other: 4, local: a, remote: b}, false},
		"with no addresses to go by": {Place{}, false},
	} {
		st.Equal(t, name, guest.adjoins(&invitation{Place: c.host}), c.want)
	}
}

func TestMeetInDirectory(t *testing.T) {
	st.CheckLeaks(t)
	dir := t.TempDir()
	host, guest := sockets(t, dir)
	st.Must(t, cmp.Or(guest.Signal(), host.Await(time.Time{})))
	sockets(t, dir+"/missing")
	st.Eventually(t, "the socket's file to go", func() bool {
		left, err := os.ReadDir(dir)
		return err == nil && len(left) == 0
	})
}

func TestStrangersOnTheSocket(t *testing.T) {
	st.CheckLeaks(t)
	host, guest := invite(t, st.SHM, "", RailConfig{})
	name := host.socketNames(&host.secret)[0]
	for _, says := range [][]byte{nil, make([]byte, len(proof{}))} {
		stranger, err := net.Dial("unixpacket", name)
		st.Must(t, err)
		if st.Keep(t, stranger); says != nil {
			_, err = stranger.Write(says)
			st.Must(t, err)
			st.WantEOF(t, st.ReadError(stranger))
		}
	}
	socket, err := guest.DialSocket(t.Context())
	st.Must(t, err)
	socket.Close()

	// Once the host has gone, anyone can take its name.
	host.Close()
	squatter, err := net.Listen("unixpacket", name)
	st.Must(t, err)
	defer squatter.Close()
	echoing := st.Go(func() error {
		c, err := squatter.Accept()
		if err != nil {
			return err
		}
		defer c.Close()
		b := make([]byte, len(proof{}))
		if _, err = c.Read(b); err == nil {
			_, err = c.Write(b)
		}
		return err
	})
	_, err = guest.DialSocket(t.Context())
	st.WantAny(t, err, errImpostor)
	st.Must(t, echoing.Wait(t))
}

// memfd returns a memory file of which the first filled bytes exist.
func memfd(t *testing.T, size, filled, seals int) int {
	fd, err := unix.MemfdCreate("hostile", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	st.Must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	st.Must(t, unix.Ftruncate(fd, int64(size)))
	_, err = unix.Write(fd, make([]byte, filled))
	st.Must(t, err)
	st.Must(t, seal(fd, seals))
	return fd
}

func TestHostileFiles(t *testing.T) {
	st.CheckLeaks(t)
	host, guest := sockets(t, "")
	const size = 100_000
	whole := fileSize(size)
	good := memfd(t, whole, whole, sizeSeals)
	r, w, err := os.Pipe()
	st.Must(t, err)
	st.Keep(t, w)
	for name, c := range map[string]struct {
		fds  []int
		want string
	}{
		"none":       {nil, "did not arrive"},
		"two":        {[]int{good, good}, "did not arrive"},
		"pipe":       {[]int{int(st.Keep(t, r).Fd())}, "sealed at its size"},
		"unsealed":   {[]int{memfd(t, whole, whole, 0)}, "sealed at its size"},
		"short":      {[]int{memfd(t, size, size, sizeSeals)}, "wrong size"},
		"sparse":     {[]int{memfd(t, whole, size/2, sizeSeals)}, "has holes"},
		"unsealable": {[]int{memfd(t, whole, whole, sizeSeals|unix.F_SEAL_SEAL)}, "cannot be sealed"},
		"read-only":  {[]int{memfd(t, whole, whole, sizeSeals|unix.F_SEAL_WRITE)}, "not writable"},
	} {
		t.Log(name)
		st.Must(t, host.send(oneByte, unix.UnixRights(c.fds...)))
		_, err := guest.ReceiveFile(time.Time{}, size, Exclusive)
		st.WantText(t, err, c.want)
	}

	st.Must(t, host.send(oneByte, unix.UnixRights(good)))
	file, err := guest.ReceiveFile(time.Time{}, size, Exclusive)
	st.Must(t, err)
	defer file.Close()
	st.WantAny(t, unix.Fallocate(good, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size), syscall.EPERM)
}

// A peer has the descriptor itself, so only the seals protect the owner.
func TestSealsOfOwnFiles(t *testing.T) {
	st.CheckLeaks(t)
	for _, sharing := range []Sharing{ReadOnly, Writable} {
		f, err := NewFile("test", hugePage+1, sharing)
		st.Must(t, err)
		defer f.Close()
		f.Bytes()[hugePage] = 1
		st.WantAny(t, unix.Ftruncate(f.fd, 0), syscall.EPERM)
		st.WantAny(t, seal(f.fd, unix.F_SEAL_FUTURE_WRITE), syscall.EPERM)
		if _, err := unix.Pwrite(f.fd, oneByte, 0); sharing == ReadOnly {
			st.WantAny(t, err, syscall.EPERM)
			_, err = mapFile(f.fd, f.size, unix.PROT_WRITE)
			st.WantAny(t, err, syscall.EPERM)
		}
	}
}

func TestPair(t *testing.T) {
	locals := func(prefixes ...string) (all []localAddress) {
		for i, p := range prefixes {
			all = append(all, localAddress{netip.MustParsePrefix(p), fmt.Sprint(i)})
		}
		return all
	}
	remotes := func(addrs ...string) (all []cardAddress) {
		for i, a := range addrs {
			all = append(all, cardAddress{uint8(i), netip.MustParseAddr(a)})
		}
		return all
	}
	first := Path{Local: netip.MustParseAddr("10.0.0.1"), Remote: netip.MustParseAddr("10.0.0.9")}
	for name, c := range map[string]struct {
		local  []localAddress
		remote []cardAddress
		named  bool
		want   string
	}{
		"a subnet for each card": {locals("10.0.0.1/24", "10.0.1.1/24"), remotes("10.0.1.9", "10.0.0.9"), false, "[{10.0.0.1 10.0.0.9 0} {10.0.1.1 10.0.1.9 1}]"},
		"one subnet":             {locals("10.0.0.1/24", "10.0.0.2/24"), remotes("10.0.0.3", "10.0.0.9"), false, "[{10.0.0.1 10.0.0.9 0} {10.0.0.2 10.0.0.3 1}]"},
		"fewer cards there":      {locals("10.0.0.1/24", "10.0.0.2/24"), remotes("10.0.0.9"), false, "[{10.0.0.1 10.0.0.9 0}]"},
		"routed":                 {locals("10.0.0.1/31", "10.0.1.1/31"), remotes("10.0.0.9", "10.0.1.9"), false, "[{10.0.0.1 10.0.0.9 0}]"},
		"routed and named":       {locals("10.0.0.1/31", "10.0.1.1/31"), remotes("10.0.0.9", "10.0.1.9"), true, "[{10.0.0.1 10.0.0.9 0} {10.0.1.1 10.0.1.9 1}]"},
		"no lists":               {nil, nil, false, "[{10.0.0.1 10.0.0.9 }]"},
	} {
		st.Equal(t, name, fmt.Sprint(pair(first, c.local, c.remote, c.named)), c.want)
	}
}

func TestRailNeedsTheSecret(t *testing.T) {
	st.CheckLeaks(t)
	m := model.Start(t)
	var domain Domain
	defer domain.Close()
	host, guest := invite(t, st.RDMA, "", RailConfig{Domain: &domain, Target: true})
	dial := func() (*Rail, error) {
		return guest.DialRail(t.Context(), guest.FirstPath(), 1, RailConfig{Domain: &domain})
	}
	guest.host.secret[0] ^= 1
	_, err := dial()
	st.WantAny(t, err, cm.RejectConsumer)
	st.Equal(t, "queue pairs besides the stream's", m.Counters().Live.QPs, 2)

	guest.host.secret[0] ^= 1
	rail, err := dial()
	st.Must(t, err)
	st.Must(t, rail.Probe(t.Context()))
	_, err = dial()
	st.WantAny(t, err, cm.RejectConsumer) // the number is taken
	host.Fence(1)
	st.Equal(t, "rails after the fence", len(host.Rails()), 0)
	<-rail.Done()
}

func FuzzInvitation(f *testing.F) {
	addr := netip.MustParseAddr("10.0.0.1")
	f.Add((&invitation{Place: Place{Link: transport.LinkRDMA, local: addr}, port: 7, addresses: []cardAddress{{255, addr}}}).encode())
	f.Add((&hello{mtu: 3}).encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if i, err := parseInvitation(b); err == nil {
			if !bytes.HasPrefix(b, i.encode()) {
				t.Errorf("%x was read as %+v", b, i)
			}
			own := netip.PrefixFrom(addr, 24)
			for _, p := range pair(Path{Local: addr, Remote: addr}, []localAddress{{own, "card"}}, i.addresses, false) {
				st.Equal(t, "the path stays in the subnet", own.Contains(p.Remote), true)
			}
		}
		if h, ok := parseHello(b); ok && !bytes.HasPrefix(b, h.encode()) {
			t.Errorf("%x was read as %+v", b, h)
		}
	})
}

func TestCopy(t *testing.T) {
	from := st.Bytes(1, 3<<20)
	for _, n := range []int{0, 1, 256<<10 - 1, 256 << 10, 2<<20 + 3} {
		to := make([]byte, n+2)
		st.Equal(t, "bytes copied", Copy(to[1:n+1], from[5:]), n)
		st.Equal(t, "the bytes and their neighbours are right", bytes.Equal(to[1:n+1], from[5:n+5]) && to[0]|to[n+1] == 0, true)
	}
}
