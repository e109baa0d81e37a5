//go:build linux

package transport_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// peerAt returns the peer as it is reached through another IP address.
func peerAt(p *st.Peer, ip netip.Addr) *st.Peer {
	other := *p
	other.Address = netip.AddrPortFrom(ip, netip.MustParseAddrPort(p.Address).Port()).String()
	return &other
}

// Services dial an overlay address or a virtual IP, and the card is on a second network.
func TestLabStreamSecondNetwork(t *testing.T) {
	l := inLab(t)
	labtest.AddSecondCard(t)
	labtest.AddOverlay(t)
	virtual := labtest.AddVirtualIP(t, labtest.Peer.IPv4())
	l.PeerHost = "0.0.0.0"
	without := withDefaults(l).StartPeer(t)
	l.Options.Fabric = []string{labtest.Second.Interface()}
	with := l.StartPeer(t)

	for name, ip := range map[string]netip.Addr{"Overlay": labtest.Peer.OverlayIPv4(), "VirtualIP": virtual} {
		t.Run(name, func(t *testing.T) {
			for _, fabric := range []string{labtest.Second.Interface(), labtest.Second.Device(), "10.9.1.0/24"} {
				p := peerAt(with, ip)
				p.Link.Options.Fabric = []string{fabric}
				c := st.Ours(p.Link.Dial(t, p.Address))
				if r := c.Route(); r.Device != labtest.Second.Device() || c.RemoteAddr().String() != p.Address {
					t.Errorf("with Fabric %s, the connection to %v goes by %+v", fabric, c.RemoteAddr(), r)
				}
				st.Must(t, st.SwapBytes(c, 100_000))
			}
			c := dialOn(t, without.Link.Dialer(), peerAt(without, ip).Address, st.TCP)
			st.Eventually(t, "the dial to name its remedy", func() bool { return strings.Contains(fmt.Sprint(c.Fallback()), "Options.Fabric") })
			st.Must(t, st.SwapBytes(c, 100_000))
			st.Equal(t, "the count of moves", c.Stats().Moves, 0)
		})
	}
	t.Run("WrongName", func(t *testing.T) {
		l.Options.Fabric = []string{"net9"}
		c := dialOn(t, l.Dialer(), peerAt(without, labtest.Peer.IPv4()).Address, st.TCP)
		st.WantText(t, c.Fallback(), `"net9"`, labtest.Second.Interface())
		st.Must(t, st.SwapBytes(c, 100_000))
	})
}

func TestLabStreamTwoCards(t *testing.T) {
	l := withDefaults(inLab(t))
	labtest.AddSecondCard(t)
	l.Options.Fabric = []string{labtest.First.Interface(), labtest.Second.Interface()}
	p := l.StartPeer(t)
	// This process may have listed its addresses before the second card came up.
	var circuits []*circuit
	carried := map[string]int{}
	// A card whose handshake was slow is passed over for some seconds.
	for deadline := time.Now().Add(st.Patience / 2); len(carried) < 2 || len(circuits) < 4; {
		if time.Now().After(deadline) {
			t.Fatalf("the connections do not spread: %v", carried)
		}
		c := startCircuit(t, p)
		c.flowsOn(t, transport.LinkRDMA)
		if device := c.Route().Device; device != "" && carried[device] < 3 {
			carried[device]++
			circuits = append(circuits, c)
		} else {
			c.finish(t)
		}
	}
	t.Logf("connections by card: %v", carried)
	labtest.Peer.RemoveCard(t, labtest.First)
	for _, c := range circuits {
		c.flowsWhere(t, "the second card", func(r transport.Route) bool { return r.Device == labtest.Second.Device() })
	}
	for _, c := range circuits {
		c.finish(t)
	}
	p.Finish(t)
}

// labWorkerRole shares the address in args[0] by SO_REUSEPORT. It sends each client its pid, and then echoes.
var labWorkerRole = proctest.Register("stream-lab-worker", func(args []string) error {
	config := st.Lab().ListenConfig()
	config.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(closed, err)
	}
	ln, err := config.Listen(context.Background(), "tcp", args[0])
	if err != nil {
		return err
	}
	fmt.Println(ln.Addr())
	for {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		go func() {
			fmt.Fprintf(c, "%8d", os.Getpid())
			_, _ = io.Copy(c, c) // the client judges
		}()
	}
})

func TestLabStreamReusePort(t *testing.T) {
	l := inLab(t)
	const workers = 4
	address := net.JoinHostPort(l.PeerHost, "0")
	for range workers {
		address = l.Start(t, labWorkerRole.Cmd(address)).Line()
	}
	served := map[string]int{}
	for dials := 0; len(served) < workers; dials++ {
		if dials == 100 {
			t.Fatalf("only these workers got a connection: %v", served)
		}
		c, pid := l.Dial(t, address), make([]byte, 8)
		_, err := io.ReadFull(c, pid)
		st.Must(t, err)
		st.Pass(t, c, c, 1000)
		st.AwaitRetry(c)
		st.Equal(t, "the link", st.LinkOf(c), st.RDMA)
		served[string(pid)]++
	}
}

// crowdRole makes args[1] connections to the peer at args[0]. Then it keeps 20 of
// them busy until they are on rdma, for three such sets. It prints how long 100 dials took, and then each set.
var crowdRole = proctest.Register("stream-lab-crowd", func(args []string) error {
	count, err := strconv.Atoi(args[1])
	if err != nil {
		return err
	}
	conns, start := make([]*transport.Conn, count), time.Now()
	for i := range conns {
		if conns[i], err = dialEcho(new(transport.Dialer), args[0]); err != nil {
			return err
		}
	}
	fmt.Println(time.Since(start) * 100 / time.Duration(count))
	const busy = 20
	for range 3 {
		onTCP := slices.DeleteFunc(slices.Clone(conns), func(c *transport.Conn) bool { return c.Link() != transport.LinkTCP })
		if len(onTCP) < busy {
			return fmt.Errorf("only %d connections are on tcp, so the limit is not reached", len(onTCP))
		}
		took, err := promote(onTCP[:busy])
		if err != nil {
			return err
		}
		fmt.Println(took)
	}
	for _, c := range conns {
		if err := echoOnce(c, 4); err != nil {
			return err
		}
	}
	fast := transport.ProcessStats()[transport.LinkRDMA]
	fmt.Printf("%d connections are on rdma, with %d KiB of rings, after departures %v\n", fast.Open, fast.LockedBytes>>10, fast.Departures)
	return nil
})

// echoOnce reads a byte at a time, so that a connection counts as busy however slow the emulation is.
func echoOnce(c net.Conn, size int) error {
	if _, err := c.Write(st.Bytes(1, size)); err != nil {
		return err
	}
	_, err := st.ReadPattern(iotest.OneByteReader(c), 1, size)
	return err
}

// promote keeps the connections busy until all are on rdma.
func promote(conns []*transport.Conn) (took time.Duration, err error) {
	var enough atomic.Bool
	var calls []st.Call
	start := time.Now()
	for _, c := range conns {
		calls = append(calls, st.Go(func() (err error) {
			for err == nil && !enough.Load() {
				err = echoOnce(c, 64)
				time.Sleep(20 * time.Millisecond) // leaves time to set lanes up
			}
			return err
		}))
	}
	for ; ; time.Sleep(10 * time.Millisecond) {
		i := slices.IndexFunc(conns, func(c *transport.Conn) bool { return c.Stats().LockedBytes == 0 })
		if took = time.Since(start); i < 0 {
			break
		}
		if took > time.Minute {
			err = fmt.Errorf("a busy connection is still on %v: %w", conns[i].Link(), conns[i].Fallback())
			break
		}
	}
	enough.Store(true)
	for _, call := range calls {
		err = errors.Join(err, <-call)
	}
	return took, err
}

// Both ends run as a pod would: not root, with 8 MiB of locked memory.
func TestLabStreamCrowd(t *testing.T) {
	p := withDefaults(inLab(t)).Through(labtest.Unprivileged).StartPeer(t)
	crowd := proctest.Start(t, labtest.Unprivileged(crowdRole.Cmd(p.Address, strconv.Itoa(st.Scale(0, 100, 1000)))))
	crowd.Timeout = st.Patience
	var times []time.Duration
	for range 4 {
		took, err := time.ParseDuration(crowd.Line())
		st.Must(t, err)
		times = append(times, took)
	}
	// Load on the host can spoil any one of the times, but a fault spoils them all. A host that
	// is slow throughout shows that in the dials, which take less than the limit on an idle one.
	dials, times := times[0], times[1:]
	t.Logf("the dials took %v, and 20 busy connections were on rdma after %v", dials, times)
	if limit := max(10*time.Second, dials); slices.Min(times) > limit {
		t.Errorf("want at most %v", limit)
	}
	t.Log(crowd.Line())
	crowd.Success()
	p.Finish(t)
}
