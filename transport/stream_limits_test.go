//go:build linux

package transport_test

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

// A listener that takes no plain TCP sets connections up before Accept, and holds no more than its backlog.
func TestStreamBacklog(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		l.Options.RingSize = transport.MinRingSize
		for name, config := range map[string]transport.ListenConfig{
			"Backlog":      {Options: l.Options, Backlog: 3},
			"BacklogBytes": {Options: l.Options, BacklogBytes: 3 * 2 * transport.MinRingSize},
		} {
			ln := listenOn(t, &config, l.Name, l.Host+":0")
			dial := func() bool {
				c, err := l.Dialer().Dial(l.Name, ln.Addr().String())
				if err == nil {
					st.Keep(t, c)
				} else {
					wantReason(t, err, l.Name, transport.ReasonLimit, "ListenConfig.Backlog")
				}
				return err == nil
			}
			// A handshake holds a place of its own for a moment after it has filled one.
			for range 3 {
				st.Eventually(t, "a place within "+name, dial)
			}
			st.Eventually(t, "a refusal past "+name, func() bool { return !dial() })
			for range 3 {
				l.Accept(t, ln)
			}
			st.Eventually(t, "Accept to make room within "+name, dial)
		}
	})
}

func countDescriptors(t *testing.T, pid int) int {
	t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	st.Must(t, err)
	return len(entries)
}

// Bad handshakes on shm are sent away, silent ones are bounded, and a good client is served at once.
func TestStreamBadClientsOnSHM(t *testing.T) {
	st.CheckLeaks(t)
	ln := shmLink.Listen(t)
	rendezvous := rendezvousOf(t, ln.(*transport.Listener))
	connect := func(hello string) net.Conn {
		c, err := net.Dial("unix", rendezvous)
		st.Must(t, err)
		_, err = io.WriteString(st.Keep(t, c), hello)
		st.Must(t, err)
		return c
	}
	padding := strings.Repeat("\x00", 58)
	for _, hello := range []string{"RLsh\x01", "RLsh\x01\x00" + padding, "RLsh\x07\x00" + padding, string(st.Bytes(1, 64))} {
		bad := connect(hello)
		st.Works(t, shmLink.Dial(t, ln.Addr().String()), shmLink.Accept(t, ln))
		_, err := io.Copy(io.Discard, bad)
		st.Must(t, err)
	}

	const flood, bound, goodPair = 400, 128, 16
	before := countDescriptors(t, os.Getpid())
	oldest := connect("")
	for range flood - 2 {
		connect("")
	}
	newest := connect("")
	st.Works(t, shmLink.Dial(t, ln.Addr().String()), shmLink.Accept(t, ln))
	st.Eventually(t, "the surplus to go", func() bool { return countDescriptors(t, os.Getpid()) <= before+flood+bound+goodPair })
	// The newest outlasts the surplus, which therefore did not merely time out.
	st.GoRead(newest).Blocks(t)
	st.WantEOF(t, st.ReadError(oldest))
	st.WantNoAccept(t, ln)
}

// rdmaRequest sends private data to an RDMA port, and then does nothing more.
func rdmaRequest(t *testing.T, channel *cm.Channel, address string, data []byte) (*cm.ID, error) {
	t.Helper()
	id, err := channel.NewID(cm.Config{})
	st.Must(t, err)
	st.Must(t, id.Resolve(t.Context(), cm.Addr{}, cm.IP(netip.MustParseAddrPort(address))))
	_, err = id.Connect(t.Context(), cm.Params{PrivateData: data, QPN: 0x7777})
	return id, err
}

// rdmaHello returns a request for a TCP source port, with a ring of 2 MiB.
func rdmaHello(version byte, port uint16) []byte {
	hello := binary.LittleEndian.AppendUint16([]byte{'R', 'L', 'r', 'q', version, 0}, port)
	return append(append(hello, 0, 0, 0, 0, 21, 60, byte(verbs.MTU1024)), make([]byte, 33)...)
}

// Bad handshakes of the first release are rejected, unfinished ones pin a bounded amount, and a good client is served.
func TestStreamBadClientsOnRDMA(t *testing.T) {
	m, l := startModel(t), modelLink
	l.Backlog = 8
	p := l.Serve(t)
	channel, err := cm.Open()
	st.Must(t, err)
	st.Keep(t, channel)
	wantRejected := func(hello []byte) {
		t.Helper()
		_, err := rdmaRequest(t, channel, p.Address, hello)
		st.WantAny(t, err, syscall.ECONNREFUSED)
	}
	for _, hello := range [][]byte{nil, rdmaHello(1, 1)[:9], rdmaHello(7, 1), st.Bytes(1, 56)} {
		wantRejected(hello)
	}
	var unfinished []*cm.ID
	for port := range uint16(l.Backlog) {
		id, err := rdmaRequest(t, channel, p.Address, rdmaHello(1, 1+port))
		st.Must(t, err)
		unfinished = append(unfinished, id)
	}
	full := m.Counters().Live.LockedBytes
	for port := range uint16(100) {
		wantRejected(rdmaHello(1, 1000+port))
	}
	if now := m.Counters().Live.LockedBytes; now > full {
		t.Fatalf("requests beyond the backlog raised the locked memory from %d to %d", full, now)
	}
	st.Must(t, st.SwapBytes(l.Dial(t, p.Address), 1000))

	for _, id := range unfinished {
		st.Must(t, id.Close())
	}
	st.Eventually(t, "their queue pairs to go", func() bool { return m.Counters().Live.QPs == 0 })
}

// The kernel has the last word on locked memory, whatever the budget allows.
func TestStreamLockedMemory(t *testing.T) {
	m, l := startModel(t), modelLink
	p := l.StartPeer(t)
	m.SetLockedLimit(2 << 20)
	var conns []*transport.Conn
	for len(conns) == 0 || conns[len(conns)-1].Link() == transport.LinkRDMA {
		if len(conns) > 100 {
			t.Fatal("2 MiB held 100 connections")
		}
		c, err := l.Dialer().Dial("tcp", p.Address)
		st.Must(t, err)
		conns = append(conns, st.Keep(t, st.Ours(c)))
	}
	wantReason(t, conns[len(conns)-1].Fallback(), st.RDMA, transport.ReasonLockedMemory, "ulimit -l")
	wantReason(t, dialError(t, l.Dialer(), st.RDMA, p.Address), st.RDMA, transport.ReasonLockedMemory, "ulimit -l")
	st.Equal(t, "the first connection's link", conns[0].Link(), transport.LinkRDMA)
	for _, c := range slices.Backward(conns) {
		st.Must(t, errors.Join(st.SwapBytes(c, 100_000), c.Close()))
	}
}

func setLimit(t *testing.T, p *proctest.Proc, resource int, value int) (restore func()) {
	t.Helper()
	var before unix.Rlimit
	st.Must(t, unix.Prlimit(p.Pid(), resource, nil, &before))
	st.Must(t, unix.Prlimit(p.Pid(), resource, &unix.Rlimit{Cur: uint64(value), Max: before.Max}, nil))
	return func() { st.Must(t, unix.Prlimit(p.Pid(), resource, &before, nil)) }
}

// A server out of descriptors serves its waiting clients once it has some again.
func TestStreamServerOutOfDescriptors(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		p := l.StartPeerAt(t, freeAddress(l.Host))
		established := p.Open(t, st.Echo)
		d := l.Dialer()
		d.HandshakeTimeout = 20 * time.Millisecond
		restore := setLimit(t, p.Process, unix.RLIMIT_NOFILE, 3)
		waiting := dialOn(t, d, p.Address, st.TCP)
		st.WantText(t, waiting.Fallback(), l.Name+": ")
		st.Pass(t, established, established, 100_000)
		restore()
		askEcho(t, waiting)
		awaitLink(t, waiting, l.Name)
		p.Finish(t)
	})
}

// A server that cannot map a ring sends the client to TCP, and nothing faults later.
func TestStreamNoRoomForRings(t *testing.T) {
	st.CheckLeaks(t)
	l := shmLink
	p := l.StartPeer(t)
	st.Must(t, st.SwapBytes(l.Dial(t, p.Address), 1<<20)) // so that its heap and threads exist
	statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.Process.Pid()))
	st.Must(t, err)
	pages, err := strconv.Atoi(strings.Fields(string(statm))[0])
	st.Must(t, err)
	restore := setLimit(t, p.Process, unix.RLIMIT_AS, pages*os.Getpagesize()+3*transport.MaxRingSize)

	l.Options.RingSize = transport.MaxRingSize // mapped four times
	c := dialOn(t, l.Dialer(), p.Address, st.TCP)
	wantReason(t, c.Fallback(), st.SHM, transport.ReasonLimit, "ulimit -v")
	wantReason(t, dialError(t, l.Dialer(), st.SHM, p.Address), st.SHM, transport.ReasonLimit, "ulimit -v")
	restore()
	st.Must(t, st.SwapBytes(c, 1<<20))
	p.Finish(t)
}

// unshared returns the shm link with its peer in new namespaces.
func unshared(t *testing.T, flags ...string) st.Link {
	t.Helper()
	proctest.NeedTool(t, "unshare", "util-linux")
	wrapper := append([]string{"unshare", "--user", "--map-root-user"}, flags...)
	if out, err := exec.Command(wrapper[0], append(wrapper[1:], "true")...).CombinedOutput(); err != nil {
		t.Skipf("%s; enable user namespaces with: sysctl kernel.unprivileged_userns_clone=1 kernel.apparmor_restrict_unprivileged_userns=0", out)
	}
	return shmLink.Through(func(c proctest.Cmd) proctest.Cmd { return c.Under(wrapper...) })
}

func TestStreamNamespaces(t *testing.T) {
	st.CheckLeaks(t)
	for _, flags := range [][]string{{"--user"}, {"--pid", "--fork", "--mount", "--ipc"}} {
		t.Run(flags[0], func(t *testing.T) {
			l := unshared(t, flags...)
			p := l.StartPeer(t)
			st.Must(t, st.SwapBytes(l.Dial(t, p.Address), 100_000))
			p.Finish(t)
		})
	}
	t.Run("--net", func(t *testing.T) {
		address := freeAddress("0.0.0.0")
		p := unshared(t, "--net").StartPeerAt(t, address)
		local := strings.Replace(address, "0.0.0.0", "127.0.0.1", 1)
		for _, network := range []string{"tcp", st.SHM} {
			st.WantOpError(t, dialError(t, shmLink.Dialer(), network, local), "dial", syscall.ECONNREFUSED)
		}
		ln := listenOn(t, shmLink.ListenConfig(), "tcp", local)
		st.Works(t, shmLink.Dial(t, local), shmLink.Accept(t, ln))
		p.Finish(t)
	})
	t.Run("Path", func(t *testing.T) {
		p := unshared(t, "--net", "--pid", "--fork", "--mount", "--ipc").StartPeerAt(t, t.TempDir()+"/socket")
		c, err := transport.Dial(st.SHM, p.Address)
		st.Must(t, err)
		st.Must(t, st.SwapBytes(st.Keep(t, st.Ours(c)), 100_000))
		p.Finish(t)
	})
}

// dialAllRole dials as many connections as it is told, all at once, and uses each. It prints how many are on shm.
var dialAllRole = proctest.Register("stream-dial-all", func(args []string) error {
	count, _ := strconv.Atoi(args[1])
	conns, calls := make([]net.Conn, count), make([]st.Call, count)
	for i := range conns {
		calls[i] = st.Go(func() (err error) {
			if conns[i], err = transport.Dial("tcp", args[0]); err != nil {
				return err
			}
			if _, err = fmt.Fprintln(conns[i], `{"Script":"echo"}`); err != nil {
				return err
			}
			_, err = bufio.NewReader(conns[i]).ReadString('\n')
			return errors.Join(err, roundTrip(conns[i], make([]byte, 5000)))
		})
	}
	for _, call := range calls {
		if err := <-call; err != nil {
			return err
		}
	}
	fmt.Println(transport.ProcessStats()[transport.LinkSHM].Opened)
	runtime.KeepAlive(conns)
	return nil
})

// Lanes leave a process the descriptors and the address space that it would have had with TCP.
func TestStreamUnderProcessLimits(t *testing.T) {
	proctest.NeedTool(t, "prlimit", "util-linux")
	for _, c := range []struct {
		limit string
		conns int
	}{{"--nofile=1024", 600}, {"--nofile=256", 235}, {"--as=4294967296", st.Scale(1200, 1200, 2000)}} {
		t.Run(c.limit, func(t *testing.T) {
			if strings.HasPrefix(c.limit, "--as") && raceEnabled {
				c.limit = "--nofile=4096" // the race detector reserves terabytes
			}
			limited := func(cmd proctest.Cmd) proctest.Cmd { return cmd.Under("prlimit", c.limit) }
			p := shmLink.Through(limited).StartPeer(t)
			fast := proctest.Run(t, limited(dialAllRole.Cmd(p.Address, strconv.Itoa(c.conns))))
			t.Logf("%s of %d connections have been on shm", strings.TrimSpace(fast), c.conns)
			p.Finish(t)
		})
	}
}
