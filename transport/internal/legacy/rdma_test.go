//go:build linux

package legacy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

var rdmaOptions = link.Options{Fixed: true}

// firstReleaseFormat makes the request of a dialer that cannot be greeted.
type firstReleaseFormat struct{ rdmaFormat }

func (f firstReleaseFormat) Request(own rdma.Hello) []byte {
	return rdmaHello{Hello: own, port: f.port, nonce: f.nonce}.encode(rdmaRequestMagic)
}

type rdmaDelivery struct {
	lane   *link.Lane
	socket *net.TCPConn
}

// An rdmaServer is a TCP listener with an RDMAListener beside it, and the latter's queue.
type rdmaServer struct {
	*testing.T
	ctx       context.Context //nolint:containedctx // ends with the test
	socket    *net.TCPListener
	address   netip.AddrPort
	listener  *RDMAListener
	delivered chan rdmaDelivery
	admitted  atomic.Int64 // places given, less those withdrawn
	expected  atomic.Int64
	refusal   atomic.Pointer[error]
}

func newRDMAServer(t *testing.T, ip netip.Addr) *rdmaServer {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	s := &rdmaServer{T: t, ctx: ctx, delivered: make(chan rdmaDelivery, 4)}
	var err error
	s.socket, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, 0)))
	s.check(err)
	t.Cleanup(func() { _ = s.socket.Close() })
	s.address = netip.MustParseAddrPort(s.socket.Addr().String())
	s.listener = s.listen()
	return s
}

func (s *rdmaServer) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *rdmaServer) await(what string, holds func() bool) {
	s.Helper()
	for ; !holds(); time.Sleep(time.Millisecond) {
		if s.ctx.Err() != nil {
			s.Fatalf("it is still not so that %s", what)
		}
	}
}

func (s *rdmaServer) listen() *RDMAListener {
	l, err := ListenRDMA(s.address, false, rdmaOptions, s)
	s.check(err)
	s.Cleanup(func() { _ = l.Close() })
	return l
}

func (s *rdmaServer) Admit(asked int) (int, error) {
	if err := s.refusal.Load(); err != nil {
		return 0, *err
	}
	s.admitted.Add(1)
	return min(asked, 2*rdma.MinRing), nil
}

func (s *rdmaServer) Withdraw(int)     { s.admitted.Add(-1) }
func (s *rdmaServer) Expect(delta int) { s.expected.Add(int64(delta)) }

func (s *rdmaServer) Deliver(lane *link.Lane, socket *net.TCPConn) {
	s.delivered <- rdmaDelivery{lane, socket}
}

// own has a delivery or a dial's result released when the test ends.
func (s *rdmaServer) own(d rdmaDelivery) rdmaDelivery {
	s.Cleanup(func() {
		if d.lane != nil {
			rdma.Discard(d.lane)
		}
		if d.socket != nil {
			_ = d.socket.Close()
		}
	})
	return d
}

// dialer returns a function that connects, and hands the server's end to serve.
func (s *rdmaServer) dialer(serve func(*net.TCPConn)) TCPDialFunc {
	return func(ctx context.Context, from netip.AddrPort, control func(syscall.RawConn) error) (*net.TCPConn, error) {
		d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(from), Control: func(_, _ string, raw syscall.RawConn) error { return control(raw) }}
		c, err := d.DialContext(ctx, "tcp", s.address.String())
		if err != nil {
			return nil, err
		}
		accepted, err := s.socket.AcceptTCP()
		s.check(err)
		serve(accepted)
		return c.(*net.TCPConn), nil
	}
}

func (s *rdmaServer) divert(accepted *net.TCPConn) {
	if !s.listener.Divert(accepted) {
		s.Fatal("the listener does not expect the connection")
	}
}

// dialOld dials as the first release does.
func (s *rdmaServer) dialOld(dial TCPDialFunc) (rdmaDelivery, error) {
	lane, socket, err := dialRDMA(s.ctx, dial, netip.AddrPort{}, s.address, rdma.MaxRing, rdmaOptions,
		func(f rdmaFormat) rdma.DialFormat { return firstReleaseFormat{f} })
	return s.own(rdmaDelivery{lane, socket}), err
}

// halfDial makes both connections, and leaves the proof to the test.
func (s *rdmaServer) halfDial(mark bool, serve func(*net.TCPConn)) rdmaDelivery {
	from, release, err := reserveSource(netip.AddrPort{}, s.address.Addr())
	s.check(err)
	release()
	var d rdmaDelivery
	d.lane, err = rdma.Connect(s.ctx, from.Addr(), s.address, rdma.MinRing, rdmaOptions, firstReleaseFormat{rdmaFormat{port: from.Port()}})
	s.check(err)
	d.socket, err = s.dialer(serve)(s.ctx, from, func(raw syscall.RawConn) error {
		if !mark {
			return nil
		}
		return markSocket(raw, from.Addr())
	})
	s.check(err)
	return s.own(d)
}

func (s *rdmaServer) carries(from, to *link.Lane, text string) {
	s.Helper()
	_, err := from.Send.Write([]byte(text))
	s.check(err)
	from.Sent()
	s.check(rdma.Await(s.ctx, to, func() bool { return to.Receive.Len() >= len(text) }))
	got := make([]byte, len(text)+1)
	if n, _ := to.Receive.Read(got); string(got[:n]) != text {
		s.Errorf("got %q, want %q", got[:n], text)
	}
}

func (s *rdmaServer) connects() {
	s.Helper()
	client, err := s.dialOld(s.dialer(s.divert))
	s.check(err)
	server := s.own(<-s.delivered)
	if server.lane == nil || server.lane.Ring != 2*rdma.MinRing || client.lane.Ring != server.lane.Ring || s.expected.Load() != 0 {
		s.Fatalf("delivered %+v, with %d connections still expected", server, s.expected.Load())
	}
	s.carries(client.lane, server.lane, "request")
	s.carries(server.lane, client.lane, "reply")
}

// wantPlain checks that the socket is delivered without a lane, and that its place is given back.
func (s *rdmaServer) wantPlain() *net.TCPConn {
	s.Helper()
	d := s.own(<-s.delivered)
	if d.lane != nil || s.admitted.Load() != 0 {
		s.Fatalf("delivered %+v, with %d places taken", d, s.admitted.Load())
	}
	return d.socket
}

var rdmaCases = map[string]func(*rdmaServer){
	"a dialer of the first release": (*rdmaServer).connects,
	"a dialer that can be greeted": func(s *rdmaServer) {
		full := reason.New(reason.Limit, "Admit must not be asked")
		s.refusal.Store(&full)
		if _, _, err := DialRDMA(s.ctx, nil, netip.AddrPort{}, s.address, rdma.MinRing, rdmaOptions); !errors.Is(err, ErrGreet) {
			s.Errorf("the dial gave %v", err)
		}
	},
	"a queue that refuses": func(s *rdmaServer) {
		for kind, text := range map[reason.Kind]string{reason.Limit: "backlog is full", reason.LockedMemory: "ulimit -l"} {
			refusal := reason.New(kind, "no")
			s.refusal.Store(&refusal)
			if _, err := s.dialOld(nil); reason.KindOf(err) != kind || !strings.Contains(err.Error(), text) {
				s.Errorf("for %v the dial gave %v", kind, err)
			}
		}
	},
	"a dialer that never connects by TCP": func(s *rdmaServer) {
		_, err := s.dialOld(func(context.Context, netip.AddrPort, func(syscall.RawConn) error) (*net.TCPConn, error) {
			return nil, unix.ECONNREFUSED
		})
		if !errors.Is(err, unix.ECONNREFUSED) {
			s.Errorf("the dial gave %v", err)
		}
		s.await("its place is given back", func() bool { return s.admitted.Load() == 0 && s.expected.Load() == 0 })
	},
	"a dialer that gives up and uses TCP": func(s *rdmaServer) {
		client := s.halfDial(true, s.divert)
		_, err := io.ReadFull(client.socket, make([]byte, proofSize))
		s.check(err)
		_, err = client.socket.Write([]byte("request"))
		s.check(errors.Join(err, client.socket.CloseWrite()))
		if got, err := io.ReadAll(s.wantPlain()); string(got) != "request" {
			s.Errorf("the server read %q, %v", got, err)
		}
	},
	"a wrong answer": func(s *rdmaServer) {
		client := s.halfDial(true, s.divert)
		_, _ = client.lane.Send.Write(make([]byte, nonceSize))
		client.lane.Sent()
		s.wantPlain()
	},
	"a request that names a plain client's connection": func(s *rdmaServer) {
		s.halfDial(false, func(accepted *net.TCPConn) {
			if s.listener.Divert(accepted) {
				s.Fatal("a plain client was taken into the handshake")
			}
			s.own(rdmaDelivery{socket: accepted})
		})
	},
	"another program on the TCP port": func(s *rdmaServer) {
		for greeting, kind := range map[string]reason.Kind{"220 a server that speaks first, at some length\r\n": reason.Untrusted, "": reason.Peer} {
			_, err := s.dialOld(s.dialer(func(accepted *net.TCPConn) {
				_, err := accepted.Write([]byte(greeting))
				s.check(errors.Join(err, accepted.Close()))
			}))
			if reason.KindOf(err) != kind {
				s.Errorf("after %q the dial gave %v", greeting, err)
			}
		}
	},
	"Close during a handshake": func(s *rdmaServer) {
		s.halfDial(true, s.divert)
		s.check(s.listener.Close())
		s.wantPlain()
	},
	"a port that is taken at first": func(s *rdmaServer) {
		first := s.listener
		s.listener = s.listen()
		if err := s.listener.Err(); first.Err() != nil || !errors.Is(err, unix.EADDRINUSE) {
			s.Errorf("the listeners report %v and %v", first.Err(), err)
		}
		s.check(first.Close())
		s.await("the second has the port", func() bool { return s.listener.Err() == nil })
		s.connects()
	},
}

func runRDMACases(t *testing.T, ip netip.Addr) {
	for name, test := range rdmaCases {
		t.Run(name, func(t *testing.T) { test(newRDMAServer(t, ip)) })
	}
}

func TestRDMA(t *testing.T) {
	leaktest.Check(t)
	model.Start(t)
	runRDMACases(t, netip.MustParseAddr("127.0.0.1"))
	newRDMAServer(t, netip.IPv6Loopback()).connects()
}

func TestLabRDMA(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	if labtest.Driver() != "siw" {
		runRDMACases(t, labtest.Self.IPv4())
	} else if err := newRDMAServer(t, labtest.Self.IPv4()).listener.Err(); reason.KindOf(err) != reason.Unsupported {
		t.Errorf("on iWARP the listener reports %v", err)
	}
}

// The dialer has chosen RDMA, which fails before the listener knows. The socket
// is then accepted as a plain one, and must not look like an empty stream.
func TestRDMALostAnswer(t *testing.T) {
	leaktest.Check(t)
	m := model.Start(t)
	s := newRDMAServer(t, m.Card(0).Addr())
	client, err := s.dialOld(s.dialer(func(accepted *net.TCPConn) {
		m.Cut()
		s.divert(accepted)
	}))
	s.check(err)
	s.check(client.socket.Close())
	if got, err := io.ReadAll(s.wantPlain()); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the server read %q, %v; want a reset", got, err)
	}
}

func TestRDMAListenerFollowsItsAddress(t *testing.T) {
	leaktest.Check(t)
	m := model.StartWith(t, model.Machine{Cards: []model.Card{{Unplugged: true}, {Unplugged: true}}})
	s := newRDMAServer(t, m.Card(0).Addr())
	listens := func() bool { return s.listener.Err() == nil }
	if err := s.listener.Err(); reason.KindOf(err) != reason.NoDevice {
		t.Errorf("with no device the listener reports %v", err)
	}
	for range 2 {
		m.Unplug()
		s.await("it lets go of the device", func() bool { return !listens() })
		m.Plug()
		s.await("it listens", listens)
		s.connects()
	}
	m.Card(1).TakeAddr(s.address.Addr())
	s.await("it serves on the card that has taken over", func() bool {
		_, _, err := DialRDMA(s.ctx, nil, netip.AddrPort{}, s.address, rdma.MinRing, rdmaOptions)
		return errors.Is(err, ErrGreet)
	})
	s.connects()
}

func TestIWARPDevicesNeverGetThePort(t *testing.T) {
	roce4, roce6, iwarp := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1"), netip.MustParseAddr("10.0.1.1")
	all := []rdma.Address{{IP: roce4}, {IP: roce6}, {IP: iwarp, IWARP: true}}
	for _, c := range []struct {
		socket netip.Addr
		v6only bool
		want   []netip.Addr
	}{
		{netip.IPv6Unspecified(), false, []netip.Addr{roce4, roce6}},
		{netip.IPv6Unspecified(), true, []netip.Addr{roce6}},
		{netip.IPv4Unspecified(), false, []netip.Addr{roce4}},
		{roce4, false, []netip.Addr{roce4}},
		{iwarp, false, nil},
	} {
		got, err := withoutIWARP(all, netip.AddrPortFrom(c.socket, 80), c.v6only)
		if !slices.EqualFunc(got, c.want, func(a netip.AddrPort, ip netip.Addr) bool { return a == netip.AddrPortFrom(ip, 80) }) || (err == nil) == (got == nil) {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}

func FuzzRDMAHello(f *testing.F) {
	f.Add(rdmaFormat{port: 1}.Request(rdma.Hello{Ring: rdma.MinRing, Receives: 60, MTU: verbs.MTU1024}))
	f.Add(encodeRDMARejection(&rdma.MTUError{MTU: verbs.MTU512}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if (rdmaFormat{}).ParseRejection(b) == nil {
			t.Error("a rejection gave no error")
		}
		if h, err := parseRDMAHello(b, rdmaRequestMagic); err == nil {
			if again, _ := parseRDMAHello(h.encode(rdmaRequestMagic), rdmaRequestMagic); again != h || h.Ring < rdma.MinRing || h.Ring > rdmaMaxRing {
				t.Errorf("accepted %+v", h)
			}
		}
	})
}
