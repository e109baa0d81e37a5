//go:build linux

package connect

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
	"github.com/ringlane/ringlane/transport/internal/watch"
)

// An acceptor grants lanes to the dialer of a connection that this process has accepted.
type acceptor struct {
	*Settings
	conn   *Conn
	socket acceptedSocket
	offer  *offer
	id     uint64
	secret link.Secret

	attempt  atomic.Uint32             // the highest seen
	serving  sync.Mutex                // held while a lane is set up
	settleBy time.Time                 // zero unless the dialer was greeted at once
	talkedAt atomic.Pointer[time.Time] // when the dialer's first bytes were noticed
	// decided is closed when a request has been granted, or refused for good. It is nil
	// unless the dialer was greeted at once, since nobody waits for a later one.
	decided chan struct{}
	decide  sync.Once
}

// An acceptedSocket puts the greeting in front of the program's first write.
type acceptedSocket struct {
	socket
	greeting []byte // what is left to send of it; the stream writes one call at a time
	// tookReset says that the kernel's one report of a reset went to a greeting that was sent alone.
	tookReset atomic.Bool
}

// orReset gives that report to the first call of the program's that fails, as the kernel would have.
func (s *acceptedSocket) orReset(call string, err error) error {
	if s.tookReset.Load() && (err == io.EOF || errors.Is(err, syscall.EPIPE)) && s.tookReset.Swap(false) {
		return os.NewSyscallError(call, syscall.ECONNRESET)
	}
	return err
}

func (s *acceptedSocket) Read(p []byte) (int, error) {
	n, err := s.socket.Read(p)
	return n, s.orReset("read", err)
}

func (s *acceptedSocket) TryRead(p []byte) (int, error) {
	n, err := s.socket.TryRead(p)
	return n, s.orReset("read", err)
}

func (s *acceptedSocket) Plain() *net.TCPConn { return nil }

func (s *acceptedSocket) Write(p []byte) (int, error) {
	if len(s.greeting) == 0 || len(p) == 0 {
		n, err := s.socket.Write(p)
		return n, s.orReset("write", err)
	}
	if len(p) > cap(s.greeting)-len(s.greeting) {
		n, err := s.WriteBuffers(&net.Buffers{p})
		return int(n), err
	}
	n, err := s.socket.Write(append(s.greeting, p...))
	return s.wrote(n), err
}

func (s *acceptedSocket) WriteBuffers(v *net.Buffers) (int64, error) {
	if len(s.greeting) == 0 {
		n, err := s.socket.WriteBuffers(v)
		return n, s.orReset("writev", err)
	}
	all := append(net.Buffers{s.greeting}, *v...)
	n, err := s.socket.WriteBuffers(&all)
	return int64(s.wrote(int(n))), err
}

// wrote returns how many of the n bytes that the socket took were the program's.
func (s *acceptedSocket) wrote(n int) int {
	ours := min(n, len(s.greeting))
	if s.greeting = s.greeting[ours:]; len(s.greeting) == 0 {
		s.greeting = nil
	}
	return n - ours
}

// greet makes a connection whose dialer may ask for lanes. It sends the greeting
// now if atOnce is set, and otherwise in front of the program's first write.
func (l *Listener) greet(c *Conn, sock socket, o *offer, atOnce bool) *acceptor {
	a := &acceptor{Settings: l.Settings, conn: c, socket: acceptedSocket{socket: sock}, offer: o}
	var random [8 + len(a.secret)]byte
	_, _ = rand.Read(random[:]) // never fails
	a.id, a.secret = wire.Uint64(random[:]), link.Secret(random[8:])

	g := greeting{flags: o.flags, id: a.id, secret: a.secret, name: processName(), port: o.port}
	g.addresses = append([]netip.Addr{addrPort(c.Local).Addr()}, o.fabric...)
	a.socket.greeting = g.encode()
	c.role = a
	c.Stream = stream.New(&a.socket, l.maxLoan(), a)
	if atOnce {
		a.decided, a.settleBy = make(chan struct{}), c.Opened.Add(l.HandshakeTimeout)
		c.account.graceUntil = c.Opened.Add(l.grace())
	}
	acceptors.Lock()
	acceptors.byID[a.id] = a
	acceptors.Unlock()
	if atOnce {
		_, err := sock.Write(a.socket.greeting) // an empty socket takes it whole
		a.socket.tookReset.Store(errors.Is(err, syscall.ECONNRESET))
		a.socket.greeting = nil
	}
	return a
}

func (a *acceptor) isNewest(attempt uint32) bool {
	for {
		last := a.attempt.Load()
		if attempt <= last {
			return false
		}
		if a.attempt.CompareAndSwap(last, attempt) {
			return true
		}
	}
}

func (a *acceptor) serve(r link.Request) {
	route := r.Route()
	err := a.grant(r, route)
	if err != nil {
		a.conn.mu.Lock()
		a.conn.failures[route.Kind] = err
		a.conn.mu.Unlock()
	}
	// After a refusal on shm, the dialer goes on to rdma.
	if a.decided != nil && (err == nil || route.Kind == link.RDMA || a.offer.flags&offersRDMA == 0) {
		a.decide.Do(func() { close(a.decided) })
	}
}

// Busy and Bulk do nothing, since only the dialer asks for lanes.
func (a *acceptor) Busy() {}
func (a *acceptor) Bulk() {}

func (a *acceptor) Lost(kind link.Kind, cause error) { a.conn.lost(kind, cause) }

var errOffPath = reason.New(reason.Disabled, "the request came to an address that is neither the connection's nor on the fabric")

// grant answers a request, and attaches its lane.
func (a *acceptor) grant(r link.Request, route link.Route) error {
	a.serving.Lock()
	defer a.serving.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), a.attemptTimeout())
	defer cancel()
	claim, ring := r.Claim(), route.Ring
	claim.Fixed = claim.Fixed || a.fixed()

	err := a.conn.Refusal()
	switch {
	case err == net.ErrClosed, claim.Attempt != a.attempt.Load(): // the dialer has given up on this one
		err = errUnknown
	case !a.Allowed[route.Kind]:
		err = errDisabled
	case route.Kind == link.RDMA && !a.takesRDMAAt(route.Local):
		err = errOffPath
	case route.Kind == link.RDMA:
		ring = a.pinnedRing(ring)
	}
	if err != nil {
		r.Refuse(err)
		return err
	}
	ticket, err := a.pay(ctx, route.Kind, ring, claim.Busy)
	if err != nil {
		r.Refuse(err)
		return err
	}
	lane, err := r.Accept(ctx, a.secret, ring, a.laneOptions(claim.Fixed))
	if err != nil {
		ticket.Cancel()
		return err
	}
	return a.attach(a.conn, lane, ticket, claim)
}

func (a *acceptor) takesRDMAAt(ip netip.Addr) bool {
	if a.Fabric.IsSet() {
		return slices.Contains(a.offer.fabric, ip)
	}
	return ip == addrPort(a.conn.Local).Addr()
}

// await waits until the dialer's first request has been answered, or the dialer has closed.
func (a *acceptor) await(until time.Time, cancelled <-chan struct{}) {
	for pause := time.Millisecond; time.Now().Before(until) && !isClosed(a.decided) && !isClosed(cancelled) && !a.socket.hungUp(); pause = min(2*pause, 20*time.Millisecond) {
		awaitUntil(earlier(until, time.Now().Add(pause)), a.decided, cancelled)
	}
	// The dialer may have its answer, and have closed, just before this end has attached the lane.
	a.serving.Lock()
	a.serving.Unlock() //nolint:staticcheck // only the waiting matters
}

// awaitFirst is await for the lane of a dialer that was greeted at once. Nothing
// tells this end of a dialer that has decided to ask for none. So once the dialer
// has begun to talk, its request has only the grace period left in which to come.
func (a *acceptor) awaitFirst(grace time.Duration) {
	const step = 10 * time.Millisecond
	for !isClosed(a.decided) && time.Now().Before(a.settleBy) && a.talkedAt.Load() == nil {
		if spoke, _ := watch.State(a.socket.raw); spoke || a.conn.Counts().Read > 0 {
			a.talkedAt.CompareAndSwap(nil, new(time.Now()))
		} else {
			awaitUntil(earlier(a.settleBy, time.Now().Add(step)), a.decided, nil)
		}
	}
	until := a.settleBy
	if talkedAt := a.talkedAt.Load(); talkedAt != nil {
		until = earlier(until, talkedAt.Add(grace))
	}
	a.await(until, nil)
}

// requestGrace allows for a dialer that has yet to test its device.
const requestGrace = 500 * time.Millisecond

func (a *acceptor) settle() {
	if !a.settleBy.IsZero() {
		a.awaitFirst(requestGrace)
	}
}

func (a *acceptor) ownSocket() {}

// closing lets a lane that is on its way arrive, so that both ends see the same
// link. The dialer may be waiting for the end of the stream, so the grace is short.
func (a *acceptor) closing() {
	if !a.settleBy.IsZero() && !isClosed(a.decided) && !a.conn.WillReset() {
		a.awaitFirst(greetingWait + greetingTrips*a.socket.roundTrip())
	}
	acceptors.Lock()
	delete(acceptors.byID, a.id)
	acceptors.Unlock()
}

func (a *acceptor) closed() { a.offer.release() }
