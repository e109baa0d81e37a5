//go:build linux

package connect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/lanes"
	"github.com/ringlane/ringlane/transport/internal/legacy"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
	"github.com/ringlane/ringlane/transport/internal/watch"
)

// This file makes connections of the lanes that package legacy sets up.

func (s *Settings) bareSHM(c legacy.SHMConn, t *lanes.Ticket) *Conn {
	conn := &Conn{Local: net.TCPAddrFromAddrPort(c.Local), Remote: net.TCPAddrFromAddrPort(c.Remote), Opened: time.Now()}
	conn.Stream, _ = stream.NewBare(c.Lane, s.termsOf(t, c.Lane, true), c.Closed)
	conn.account.link = link.SHM
	return conn
}

var errHungUp = errors.New("the peer ended without closing, or its host stopped answering")

// bareRDMA makes the end of the socket, which carries no bytes, the end of the lane.
func (s *Settings) bareRDMA(raw *link.Lane, tcp *net.TCPConn, t *lanes.Ticket) *Conn {
	c := newConn(tcp)
	c.account.link = link.RDMA
	var w *watch.Watch
	var l *stream.Lane
	terms, sock := s.termsOf(t, raw, true), newSocket(tcp)
	terms.Stopped = func() {
		t.Stopped()
		sock.Abort() // this reaches a peer that RDMA no longer does
	}
	c.Stream, l = stream.NewBare(raw, terms, func() {
		w.Stop()
		_ = tcp.Close()
	})
	w, err := watch.Start(sock.raw, watch.Hangup, func(bool) { go l.Fail(errHungUp) })
	if err != nil {
		l.Fail(err)
	}
	return c
}

func (s *Settings) dialBareSHM(ctx context.Context, dial func(context.Context, shm.Geometry, link.Options) (legacy.SHMConn, error)) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, s.attemptTimeout())
	defer cancel()
	g := shm.NewGeometry(s.RingSize)
	ticket, err := s.pay(ctx, link.SHM, g.Ring, true)
	if err != nil {
		return nil, err
	}
	lane, err := dial(ctx, g, s.laneOptions(true))
	if err != nil {
		ticket.Cancel()
		return nil, err
	}
	c := s.bareSHM(lane, ticket)
	c.Dialed = true
	return c, nil
}

func dialPath(ctx context.Context, s *Settings, path string) (*Conn, error) {
	c, err := s.dialBareSHM(ctx, func(ctx context.Context, g shm.Geometry, o link.Options) (legacy.SHMConn, error) {
		return legacy.DialPath(ctx, path, g, o)
	})
	if err != nil {
		return nil, &net.OpError{Op: "dial", Addr: &net.UnixAddr{Net: "unix", Name: path}, Err: &NoLinkError{Failures{link.SHM: err}}}
	}
	return c, nil
}

// awaitReset follows a wait for the greeting that brought nothing. It waits
// longer if the listener may be one of the first release that takes no plain TCP.
func (d *dialer) awaitReset(ctx context.Context, listener legacy.Release) {
	suspected := d.history.mayReset()
	var wait time.Duration
	switch {
	case suspected && (listener == legacy.First || listener == legacy.Plain && d.ruledOut[link.RDMA] == nil):
		wait = max(d.HandshakeTimeout, resetWait)
	case listener == legacy.First:
		wait = resetWait
	}
	until := d.conn.Opened.Add(wait)
	if wait > 0 && (!hasTime(ctx, until) || d.awaitFirst(ctx, until) || ctx.Err() != nil) {
		return
	}
	if suspected {
		d.history.setResets(false)
	}
}

// dialAfterReset follows a TCP connection that was reset before its first byte.
// That is how the first release's shm and rdma listeners turn one away.
func (t *target) dialAfterReset(ctx context.Context, d *net.Dialer) *Conn {
	if t.history == nil || t.listener != nil {
		return nil
	}
	c, _, _ := t.dialFirstRelease(ctx, d)
	if c != nil {
		t.history.setResets(true)
	}
	return c
}

// dialFirstRelease tries the first release's handshakes. If it makes no
// connection, it reports whether the listener is known to greet instead.
func (t *target) dialFirstRelease(ctx context.Context, d *net.Dialer) (c *Conn, failures Failures, greets bool) {
	from := netip.AddrPortFrom(t.route.Source, 0)
	if local, _ := d.LocalAddr.(*net.TCPAddr); local != nil {
		if from = netip.AddrPortFrom(from.Addr(), uint16(local.Port)); local.IP != nil && !local.IP.IsUnspecified() {
			from = addrPort(local)
		}
	}
	if failures = t.ruledOut; t.route.Local {
		listener, err := legacy.FindLocal(from.Addr(), t.to, t.route.Interface)
		if listener.Release == legacy.Greeter {
			return nil, failures, true
		}
		if failures[link.SHM] == nil && err == nil {
			if err = vetForSHM(ctx, d, from, t.to); err == nil {
				c, err = t.dialBareSHM(ctx, listener.Dial)
			}
		}
		failures[link.SHM] = cmp.Or(failures[link.SHM], err)
	} else {
		failures[link.SHM] = cmp.Or(failures[link.SHM], errRemote)
	}
	if c == nil && failures[link.RDMA] == nil {
		c, failures[link.RDMA] = t.dialBareRDMA(ctx, d, from)
	}
	if c != nil {
		c.Dialed, c.failures = true, failures
		process.passedOver(c)
	}
	return c, failures, errors.Is(failures[link.RDMA], legacy.ErrGreet)
}

// vetForSHM gives the caller's Control its say on a connection that will have no TCP socket.
func vetForSHM(ctx context.Context, d *net.Dialer, from, to netip.AddrPort) error {
	if from.Port() != 0 {
		return reason.New(reason.Unsupported, "%w: with a listener of the first release, shared memory binds no source port (leave the port of Dialer.LocalAddr 0)", errors.ErrUnsupported)
	}
	if d.Control == nil && d.ControlContext == nil {
		return nil
	}
	var verdict error
	_, _ = (&net.Dialer{Control: func(network, address string, raw syscall.RawConn) error {
		if verdict = callersControl(ctx, d, network, address, raw); verdict == nil {
			verdict = checkSteering(raw)
		}
		return errResolved
	}}).Dial("tcp", to.String())
	return verdict
}

func (t *target) dialBareRDMA(ctx context.Context, d *net.Dialer, from netip.AddrPort) (*Conn, error) {
	timeout := t.attemptTimeout()
	if t.Fabric.IsSet() || t.Dir != "" { // the address may well have no RDMA
		timeout = t.HandshakeTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	ring := t.firstPinnedRing()
	ticket, err := t.pay(ctx, link.RDMA, ring, true)
	if err != nil {
		return nil, err
	}
	dial := func(ctx context.Context, from netip.AddrPort, control func(syscall.RawConn) error) (*net.TCPConn, error) {
		bound := *d
		bound.SetMultipathTCP(false)
		bound.LocalAddr = net.TCPAddrFromAddrPort(from)
		bound.Control, bound.ControlContext = nil, func(ctx context.Context, network, address string, raw syscall.RawConn) error {
			if err := callersControl(ctx, d, network, address, raw); err != nil {
				return err
			}
			return control(raw)
		}
		c, err := bound.DialContext(ctx, "tcp", t.to.String())
		tcp, _ := c.(*net.TCPConn)
		return tcp, err
	}
	lane, tcp, err := legacy.DialRDMA(ctx, dial, from, t.to, ring, t.laneOptions(true))
	if err != nil {
		ticket.Cancel()
		if reason.KindOf(err) == reason.Peer && !errors.Is(err, legacy.ErrGreet) {
			err = fmt.Errorf("%w; the server needs transport.Listen or transport.Wrap, and a usable RDMA device", err)
		}
		return nil, err
	}
	return t.bareRDMA(lane, tcp, ticket), nil
}

// An admission is a listener's place, and the ticket, for one connection of package legacy.
type admission struct {
	listener *Listener
	ticket   *lanes.Ticket
	size     int
}

func (l *Listener) admit(kind link.Kind, ring int) (*admission, error) {
	if !l.queue.admit(2 * ring) {
		return nil, reason.New(reason.Limit, "%w", legacy.ErrBacklog)
	}
	// This runs on the goroutine that takes requests, so it does not wait for evictions.
	ticket, err := lanes.Take(context.Background(), lanes.Request{Cost: costOf(kind, ring), Fixed: true, LockedMemory: l.LockedMemory})
	if err != nil {
		l.queue.withdraw(2 * ring)
		return nil, err
	}
	return &admission{l, ticket, 2 * ring}, nil
}

func (a *admission) Deliver(c legacy.SHMConn) { a.deliver(a.listener.bareSHM(c, a.ticket)) }

func (a *admission) deliver(c *Conn) {
	a.listener.queue.push(c)
	a.listener.queue.withdraw(a.size)
}

func (a *admission) Withdraw() {
	a.ticket.Cancel()
	a.listener.queue.withdraw(a.size)
}

func (l *Listener) shmConfig() legacy.SHMConfig {
	return legacy.SHMConfig{Options: l.laneOptions(true), AnyUser: l.OldSHMFromAnyone || l.required(), Admit: func(ring int) (legacy.Admission, error) {
		// A process that has handed its socket to workers and never accepts must not take their clients.
		if l.shared.Load() && !l.required() && !l.queue.hasAccepted() {
			return nil, legacy.ErrBacklog
		}
		a, err := l.admit(link.SHM, ring)
		if err != nil {
			return nil, err
		}
		return a, nil
	}}
}

// rdmaQueue implements [legacy.RDMAQueue].
type rdmaQueue struct {
	listener *Listener
	mu       sync.Mutex
	admitted map[int][]*admission // by the size of their rings
}

func (q *rdmaQueue) Admit(asked int) (int, error) {
	ring := q.listener.pinnedRing(asked)
	a, err := q.listener.admit(link.RDMA, ring)
	if err != nil {
		return 0, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.admitted[ring] = append(q.admitted[ring], a)
	return ring, nil
}

func (q *rdmaQueue) take(ring int) *admission {
	q.mu.Lock()
	defer q.mu.Unlock()
	a := q.admitted[ring][0]
	q.admitted[ring] = q.admitted[ring][1:]
	return a
}

func (q *rdmaQueue) Withdraw(ring int) { q.take(ring).Withdraw() }
func (q *rdmaQueue) Expect(delta int)  { q.listener.queue.expect(delta) }

func (q *rdmaQueue) Deliver(lane *link.Lane, tcp *net.TCPConn) {
	switch l := q.listener; {
	case lane != nil:
		a := q.take(lane.Ring)
		a.deliver(a.listener.bareRDMA(lane, tcp, a.ticket))
	case l.required():
		plainConn(tcp, l.Settings).reset()
	default:
		l.queue.push(plainConn(tcp, l.Settings))
	}
}
