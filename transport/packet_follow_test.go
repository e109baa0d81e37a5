//go:build linux

package transport_test

import (
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

func machineRig(t *testing.T, cards ...model.Card) (packetRig, *model.Model) {
	leaktest.Check(t)
	m := model.StartWith(t, model.Machine{Cards: cards})
	return packetRig{t, "ud", loopback4, "lo", packetGroup4}, m
}

// listenAt opens a connection with no Interface, which soon notices a peer's new queue pair.
func (r packetRig) listenAt(ip netip.Addr) *transport.PacketConn {
	r.Helper()
	cfg := transport.PacketConfig{PeerLifetime: 200 * time.Millisecond}
	return r.adopt(cfg.ListenPacket(r.Context(), r.network, netip.AddrPortFrom(ip, 0).String()))
}

// awaitDown waits until writes say that the connection has lost its device or address.
func (r packetRig) awaitDown(c *transport.PacketConn, cause error) {
	r.Helper()
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		_, err := c.WriteTo(nil, c.LocalAddr())
		if err != nil && strings.Contains(err.Error(), "address again") || time.Since(start) > packetPatience {
			r.fails(err, syscall.ENETDOWN)
			r.fails(err, cause)
			return
		}
	}
}

func TestPacketUDFollowsItsAddress(t *testing.T) {
	moving := netip.MustParseAddr("127.0.0.2")
	for name, change := range map[string]func(packetRig, *model.Model, *transport.PacketConn){
		"bond failover": func(_ packetRig, m *model.Model, _ *transport.PacketConn) {
			m.Card(1).TakeAddr(moving)
			m.Card(0).Cut()
		},
		"card comes back": func(r packetRig, m *model.Model, c *transport.PacketConn) {
			m.Card(0).Unplug()
			r.awaitDown(c, verbs.ErrDeviceRemoved)
			m.Card(0).Plug()
		},
		"address moves": func(r packetRig, m *model.Model, c *transport.PacketConn) {
			m.Card(0).RemoveAddr(moving)
			r.awaitDown(c, syscall.EADDRNOTAVAIL)
			m.Card(1).AddAddr(moving)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, m := machineRig(t, model.Card{}, model.Card{})
			c, peer := r.listenAt(moving), r.listenAt(m.Card(1).Addr())
			r.send(peer, "before", packetAddr(c))
			r.expect(c, "before")
			change(r, m, c)
			r.insist(peer, c, "after")
			r.insist(c, peer, "answer")
		})
	}
}

func TestPacketUDWildcardUsesEveryCard(t *testing.T) {
	r, m := machineRig(t, model.Card{}, model.Card{Unplugged: true}, model.Card{})
	c := r.listenAt(netip.IPv4Unspecified())
	arrived := make(chan error)
	go func() { _, _, err := c.ReadFrom(nil); arrived <- err }()

	// A card that appears late is used once a peer asks for it, by a reader that is already waiting.
	m.Card(1).Plug()
	peers := []*transport.PacketConn{r.listenAt(m.Card(0).Addr()), r.listenAt(m.Card(1).Addr()), r.listenAt(m.Card(2).Addr())}
	r.send(peers[1], "", netip.AddrPortFrom(m.Card(1).Addr(), packetAddr(c).Port()))
	r.check(<-arrived)

	var batch []transport.Packet
	for _, i := range []int{0, 2, 1, 1, 0, 2} {
		batch = append(batch, transport.Packet{Data: []byte("batch"), Addr: packetAddr(peers[i])})
	}
	if n, err := c.WriteBatch(batch); n != len(batch) {
		t.Fatal(n, err)
	}
	for i, peer := range peers {
		b, err := c.Reserve(4)
		r.check(err)
		r.check(c.Commit(copy(b, "loan"), packetAddr(peer)))
		r.expect(peer, "batch")
		r.expect(peer, "batch")
		from := r.expect(peer, "loan")
		if from.Addr() != m.Card(i).Addr() {
			t.Errorf("the datagram for card %d came from %v", i, from)
		}
		r.send(peer, "answer", from)
		r.expect(c, "answer")
	}
	m.Card(0).Unplug()
	r.insist(c, peers[2], "without the first card")
}

func TestPacketUDJoinsLostGroupsAgain(t *testing.T) {
	r, m := machineRig(t, model.Card{})
	group := netip.AddrPortFrom(r.group, 7400)
	member, sender := r.join(group, transport.PacketConfig{}), r.listen()
	r.send(sender, "queued", group)
	before := m.Counters()
	m.Card(0).DropGroups()
	r.expect(member, "queued")
	for start, b := time.Now(), make([]byte, 10); ; {
		r.send(sender, "again", group)
		r.check(member.SetReadDeadline(time.Now().Add(20 * time.Millisecond)))
		n, _, _ := member.ReadFrom(b)
		// Both have joined again once each has replaced its address handle.
		if now := m.Counters(); n > 0 && now.AddressHandles >= before.AddressHandles+2 {
			if now.Modifications != before.Modifications {
				t.Error("the member replaced its queue pair")
			}
			return
		} else if time.Since(start) > packetPatience {
			t.Fatalf("read %d bytes; %+v", n, now)
		}
	}
}

func TestPacketUDRepeatsALostLookup(t *testing.T) {
	r, m := machineRig(t, model.Card{})
	// The kernel alone would not repeat it in time.
	cfg := transport.PacketConfig{ResolveTimeout: 4 * time.Second}
	c, sink := r.adopt(cfg.ListenPacket(t.Context(), "ud", "127.0.0.1:0")), r.listen()
	m.LoseRequests(1)
	r.send(c, "x", packetAddr(sink))
	r.expect(sink, "x")
}

// On InfiniBand a peer is looked up again by its known path, which needs no subnet manager.
func TestPacketUDKeepsItsPaths(t *testing.T) {
	r, m := machineRig(t, model.Card{InfiniBand: true})
	c, sink := r.listenAt(r.ip), r.listen()
	r.send(c, "x", packetAddr(sink))
	r.expect(sink, "x")
	m.Card(0).StopManager()
	if _, err := r.listen().WriteTo(nil, sink.LocalAddr()); err == nil {
		t.Fatal("a first look-up worked without the subnet manager")
	}
	for goal := c.Stats().Resolutions + 3; c.Stats().Resolutions < goal; time.Sleep(10 * time.Millisecond) {
		r.send(c, "x", packetAddr(sink))
		r.expect(sink, "x")
	}
}

func TestPacketUDTakesThePathsMTU(t *testing.T) {
	r, _ := machineRig(t, model.Card{PathMTU: 1024})
	c, sink := r.listen(), r.listen()
	if limit, err := c.MaxPayload(packetAddr(sink)); limit != 1024 {
		t.Errorf("the limit is %d, %v", limit, err)
	}
}

func TestLabPacketInterfaceMTU(t *testing.T) {
	r := labRig(t)
	labtest.Self.Disturb(t, "ip -batch - <<END\nlink add v5 link eth0 mtu 1500 up type vlan id 5\naddr add 10.9.5.1/24 dev v5\nEND")
	group := netip.AddrPortFrom(r.group, 7400)
	r.ifi = "v5"
	if limit, err := r.join(group, transport.PacketConfig{}).MaxPayload(group); limit != 1024 {
		t.Errorf("on ud the limit is %d, %v", limit, err)
	}

	cfg := transport.PacketConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { r.check(unix.BindToDevice(int(fd), "v5")) })
	}}
	bound := r.adopt(cfg.ListenPacket(t.Context(), "udp4", ":0"))
	if limit, err := bound.MaxPayload(netip.AddrPortFrom(labtest.Peer.IPv4(), 7400)); limit != 1472 {
		t.Errorf("on a socket that is bound to the device the limit is %d, %v", limit, err)
	}
}

func TestLabPacketLateCard(t *testing.T) {
	r := labRig(t)
	c := r.listenAt(netip.IPv4Unspecified())
	labtest.AddSecondCard(t)
	for _, card := range []labtest.Card{labtest.First, labtest.Second} {
		at := netip.AddrPortFrom(card.IPv4(labtest.Peer), 7400)
		startPacketEcho(t, at)
		r.echoed(c, card.Device(), at)
	}
	r.check(c.Close())
}

// gVisor does not have the option IP_MTU.
func TestPacketLimitWithoutTheKernelsHelp(t *testing.T) {
	r := packetRig{t, "udp", loopback4, "lo", packetGroup4}
	c := r.listen()
	want, err := c.MaxPayload(packetAddr(c))
	r.check(err)

	runtime.LockOSThread() // for good: the thread ends with the test, and its filter with it
	const load, ifEqual, numberAt, optionAt = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, 0, 32
	filter := []unix.SockFilter{
		{Code: load, K: numberAt}, {Code: ifEqual, K: unix.SYS_GETSOCKOPT, Jf: 3},
		{Code: load, K: optionAt}, {Code: ifEqual, K: unix.IP_MTU, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOPROTOOPT)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	r.check(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		t.Fatal(errno)
	}
	if got, err := c.MaxPayload(packetAddr(c)); got != want {
		t.Errorf("the limit is %d, %v; want %d", got, err, want)
	}
}
