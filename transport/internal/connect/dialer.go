//go:build linux

package connect

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// attemptTimeouts is how many handshake timeouts one request for a lane may
	// take. The connection runs on TCP meanwhile.
	attemptTimeouts = 4
	// noRoomRetry is the least time between a busy connection's tries at a spent budget.
	noRoomRetry = 100 * time.Millisecond
	// stableAfter is the age from which the loss of a lane starts the back-off anew.
	stableAfter = 10 * time.Second
	// growBy is how much larger the rings of a lane are that replaces one too small.
	growBy = 4
)

// An outcome is how a try for a lane has ended.
type outcome uint8

// Where the two links differ, the later of these counts.
const (
	impossible outcome = iota // and will stay so
	noRoom                    // a budget is spent
	failed                    // for a cause that may pass
	attached
)

// A dialer gets lanes for a connection that this process has dialed.
type dialer struct {
	*target
	conn   *Conn
	socket dialedSocket
	first  chan struct{} // for an eager dialer; closed once it is known whether there is a greeting

	mu       sync.Mutex
	greeting *greeting
	expected bool // a greeting may come although nothing is written
	counted  bool // the first choice of link is in the process's counters
	stopped  bool // no more tries

	attempts  uint32
	trying    chan struct{} // closed at the end of the try in progress, or nil
	cancel    context.CancelFunc
	settleBy  time.Time // how long callers wait for that try
	timer     *time.Timer
	notBefore time.Time
	backoff   time.Duration
	since     time.Time  // when the last lane was attached
	path      netip.Addr // where it went, on rdma
	ring      int        // the size that an rdma lane has proved to need, or 0
}

var (
	errNoGreeting = reason.New(reason.Peer, "%w: the listener has not greeted this connection (the server needs transport.Listen or transport.Wrap with a fast link, no proxy in between, and a path that keeps the TTL and DSCP marks)", syscall.ECONNREFUSED)
	errNotOffered = reason.New(reason.Peer, "%w: the listener does not offer it (see Listener.Fallback there, or run doctor on its host)", syscall.ECONNREFUSED)
	errSettingUp  = reason.New(reason.Timeout, "the listener has greeted this connection, and its lane is still being set up (wait, or raise Options.HandshakeTimeout)")
	errTooLate    = reason.New(reason.Disabled, "the greeting came after the first bytes, and Options.FixedLink keeps the connection where it is")
	errOutgrown   = reason.New(reason.Evicted, "the rings were too small for the traffic, so a lane with larger ones replaces them")
	errElsewhere  = reason.New(reason.Route, "the listener is on another host or in another network namespace (on one host, give both ends the same Options.Dir)")
)

// opened follows the socket's first bytes. It runs under the socket's lock, so it must be brief.
func (d *dialer) opened(b []byte) {
	if d.eager {
		defer close(d.first)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if b == nil {
		return
	}
	g, err := parseGreeting(b)
	if err != nil {
		d.giveUp(err)
		return
	}
	d.greeting = g
	short := d.history.greeted(g, time.Since(d.conn.Opened) < d.socket.due)
	switch {
	case d.FixedLink && !d.required() && g.flags&laneForLife == 0 && d.conn.hasTraffic():
		d.giveUp(errTooLate)
	case short && !d.eager && !d.isFixed():
		d.setFailures(errShort)
		d.tryAfter(matureAfter)
	default:
		d.setFailures(errSettingUp)
		d.try(false)
	}
}

func (d *dialer) isFixed() bool { return d.fixed() || d.greeting.flags&laneForLife != 0 }

func (d *dialer) setFailures(err error) {
	f := d.ruledOut
	f.fill(err)
	d.conn.setFailures(f)
}

func (d *dialer) giveUp(err error) {
	d.stopped = true
	d.setFailures(err)
}

// countOnce puts the connection's first choice of link in the counters and the log.
func (d *dialer) countOnce() {
	d.mu.Lock()
	first := !d.counted
	d.counted = true
	d.mu.Unlock()
	if first {
		process.passedOver(d.conn)
	}
}

// tryAfter and try are called with mu held.
func (d *dialer) tryAfter(pause time.Duration) {
	if d.timer != nil {
		d.timer.Reset(pause)
		return
	}
	d.timer = time.AfterFunc(pause, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if !d.socket.hungUp() { // otherwise only traffic shows that the connection is still in use
			d.try(false)
		}
	})
}

func (d *dialer) try(urgent bool) {
	if d.stopped || d.greeting == nil || d.trying != nil || d.conn.Lane() != nil {
		return
	}
	d.start(urgent, nil)
}

// start begins a try for a lane, after ready is closed if that is not nil.
func (d *dialer) start(urgent bool, ready <-chan struct{}) {
	var ctx context.Context
	ctx, d.cancel = context.WithCancel(context.Background())
	d.trying, d.settleBy = make(chan struct{}), time.Now().Add(d.HandshakeTimeout)
	go d.run(ctx, link.Claim{ID: d.greeting.id, Busy: urgent, Fixed: d.isFixed()}, ready)
}

// Busy is the stream's report that a lane would pay.
func (d *dialer) Busy() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Now().After(d.notBefore) {
		d.try(true)
	}
}

// Bulk is the stream's report that its rings are too small. A larger ring is a new lane.
func (d *dialer) Bulk() {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.conn.Lane()
	if l == nil || l.Kind != link.RDMA || d.stopped || d.trying != nil || l.Ring < d.ring {
		return // the last of these means that the listener would not have larger rings
	}
	if size := d.pinnedRing(growBy * l.Ring); size > l.Ring {
		d.ring = size
		left := make(chan struct{})
		d.start(true, left)
		go func() {
			<-l.Leave(errOutgrown)
			close(left)
		}()
	}
}

// Lost follows the loss of a lane.
func (d *dialer) Lost(kind link.Kind, cause error) {
	d.conn.lost(kind, cause)
	if cause == errOutgrown {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ring = 0; time.Since(d.since) >= stableAfter {
		d.backoff = 0
	}
	switch reason.KindOf(cause) {
	case reason.Stopped:
		d.backOff(maxStoppedBackoff)
	case reason.Evicted:
		d.notBefore = time.Now().Add(noRoomRetry)
	default:
		if kind == link.RDMA {
			d.history.pathFailed(d.path)
		}
		d.tryAfter(d.backOff(maxBackoff))
	}
}

func (d *dialer) backOff(most time.Duration) time.Duration {
	d.backoff = min(max(2*d.backoff, minBackoff), most)
	d.notBefore = time.Now().Add(d.backoff)
	return d.backoff
}

func (d *dialer) run(ctx context.Context, claim link.Claim, ready <-chan struct{}) {
	if ready != nil {
		<-ready
	}
	failures, result := d.attempt(ctx, claim)
	if ctx.Err() == nil && result != attached {
		d.conn.setFailures(failures)
	}
	d.countOnce()

	d.mu.Lock()
	defer d.mu.Unlock()
	d.cancel()
	close(d.trying)
	d.trying, d.cancel, d.stopped = nil, nil, d.stopped || claim.Fixed || result == impossible
	switch {
	case d.stopped:
	case result == attached:
		if d.conn.Lane() == nil { // lost already, perhaps while its timer could start no try
			d.tryAfter(max(d.backoff, minBackoff))
		}
	case result == failed:
		d.tryAfter(d.backOff(maxBackoff))
	case failures[link.SHM] == errCrowded || failures[link.RDMA] == errCrowded:
		d.tryAfter(matureAfter)
	default:
		d.notBefore = time.Now().Add(noRoomRetry)
	}
}

// attempt tries shm and then rdma.
func (d *dialer) attempt(ctx context.Context, claim link.Claim) (Failures, outcome) {
	failures := d.ruledOut
	if err := checkSteering(d.socket.raw); err != nil {
		failures.fill(err)
		return failures, impossible
	}
	if err := d.conn.Refusal(); err != nil {
		if failures.fill(err); reason.KindOf(err) == reason.Stopped {
			return failures, noRoom
		}
		return failures, impossible
	}
	if last, ok := d.history.admit(claim.Busy); !ok && !claim.Fixed {
		return last, outcomeOf(last[link.SHM], last[link.RDMA])
	}
	result := impossible
	for _, try := range [...]struct {
		kind link.Kind
		dial func(context.Context, link.Claim) (fixed bool, err error)
	}{{link.SHM, d.dialSHM}, {link.RDMA, d.dialRDMA}} {
		if failures[try.kind] != nil && (try.kind != link.RDMA || reason.KindOf(failures[try.kind]) != reason.NoDevice) {
			continue
		}
		fixed, err := try.dial(ctx, claim)
		if failures[try.kind] = err; err == nil {
			d.conn.setFailures(failures)
			result = attached
			break
		}
		if !fixed {
			result = max(result, outcomeOf(err))
		}
	}
	// A listener that has closed this one connection says nothing about the next.
	if ctx.Err() == nil && (result == attached || !isAboutOneConn(failures) && !d.socket.hungUp()) {
		d.history.tried(failures, result)
	}
	return failures, result
}

func isAboutOneConn(f Failures) bool {
	return slices.ContainsFunc(f[:], func(err error) bool {
		kind := reason.KindOf(err)
		return kind == reason.Peer && err != errNotOffered || kind == reason.Untrusted || kind == reason.Stopped
	})
}

// outcomeOf says what errors that might pass mean for the next try.
func outcomeOf(errs ...error) outcome {
	for _, err := range errs {
		if kind := reason.KindOf(err); kind == reason.Limit || kind == reason.LockedMemory || kind == reason.Stopped {
			return noRoom
		}
	}
	return failed
}

// request runs one request for a lane: it takes its turn, pays, dials and attaches.
func (d *dialer) request(ctx context.Context, kind link.Kind, claim link.Claim, ring func() int, dial func(context.Context, link.Claim, int) (*link.Lane, error)) error {
	leave, err := enterTurnstile(ctx, kind, claim.Busy || claim.Fixed)
	if err != nil {
		return err
	}
	defer leave()
	size := ring()
	ticket, err := d.pay(ctx, kind, size, claim.Busy)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, d.attemptTimeout())
	defer cancel()
	d.mu.Lock()
	d.attempts++
	claim.Attempt = d.attempts
	d.mu.Unlock()
	lane, err := dial(ctx, claim, size)
	if err != nil {
		ticket.Cancel()
		return err
	}
	d.mu.Lock()
	d.since, d.path = time.Now(), lane.Remote
	d.mu.Unlock()
	return d.attach(d.conn, lane, ticket, claim)
}

func (s *Settings) attemptTimeout() time.Duration {
	timeout := attemptTimeouts * min(s.HandshakeTimeout, time.Hour)
	if s.required() {
		return max(timeout, requiredTimeout)
	}
	return timeout
}

func (d *dialer) dialSHM(ctx context.Context, claim link.Claim) (fixed bool, err error) {
	g := d.greeting
	if g.flags&(offersSHM|offersDir) == 0 {
		return true, errNotOffered
	}
	geometry := shm.NewGeometry(d.RingSize)
	err = d.request(ctx, link.SHM, claim, func() int { return geometry.Ring }, func(ctx context.Context, claim link.Claim, _ int) (*link.Lane, error) {
		sock, err := shm.Connect(ctx, abstractName(g.name))
		if errors.Is(err, syscall.ECONNREFUSED) {
			if err = errElsewhere; d.Dir != "" && g.flags&offersDir != 0 {
				sock, err = shm.ConnectDir(ctx, d.Dir, fileName(g.name))
			}
		}
		if err != nil {
			return nil, err
		}
		return shm.Dial(ctx, sock, g.secret, claim, geometry, d.laneOptions(claim.Fixed))
	})
	return isLasting(err), err
}

func isLasting(err error) bool {
	switch reason.KindOf(err) {
	case reason.Route, reason.Disabled, reason.Version, reason.Untrusted, reason.Permission, reason.Peer:
		return true
	}
	return false
}

func (d *dialer) dialRDMA(ctx context.Context, claim link.Claim) (fixed bool, err error) {
	g := d.greeting
	if err := rdma.CheckHost(); err != nil {
		return g.flags&offersRDMA == 0, err
	}
	if g.flags&offersRDMA == 0 {
		return true, errNotOffered
	}
	paths, fixed, err := findPaths(d.Fabric, g, d.to.Addr())
	if err != nil {
		return fixed, err
	}
	if !d.required() {
		if err := d.awaitSelfTest(ctx); err != nil {
			return false, err
		}
	}
	ring := func() int {
		d.mu.Lock()
		defer d.mu.Unlock()
		return cmp.Or(d.ring, d.firstPinnedRing())
	}
	var first error
	for _, p := range d.history.order(paths) {
		err = d.request(ctx, link.RDMA, claim, ring, func(ctx context.Context, claim link.Claim, size int) (*link.Lane, error) {
			return rdma.Dial(ctx, p.from.IP, netip.AddrPortFrom(p.to, g.port), g.secret, claim, size, d.laneOptions(claim.Fixed))
		})
		if err == nil || ctx.Err() != nil || outcomeOf(err) == noRoom {
			return false, err
		}
		d.history.pathFailed(p.to)
		first = cmp.Or(first, err)
	}
	kind := reason.KindOf(first)
	return kind == reason.Disabled || kind == reason.Version, first
}

// awaitSelfTest gives callers who wait for the lane more time if the device has
// yet to be tested, which happens once in a process.
func (d *dialer) awaitSelfTest(ctx context.Context) error {
	extend := func(by time.Duration) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.settleBy = time.Now().Add(by)
	}
	extend(d.attemptTimeout())
	defer extend(d.HandshakeTimeout)
	return rdma.SelfTest(ctx)
}

// awaitTry waits for the try in progress, if there is one, until the time that limit returns.
func (d *dialer) awaitTry(cancelled <-chan struct{}, limit func() time.Time) {
	for {
		d.mu.Lock()
		trying, until := d.trying, limit()
		d.mu.Unlock()
		if trying == nil || !time.Now().Before(until) || isClosed(cancelled) {
			return
		}
		awaitUntil(earlier(until, time.Now().Add(d.HandshakeTimeout)), trying, cancelled)
	}
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (d *dialer) settle() {
	if d.eager && !d.socket.lookAtFirst() {
		d.awaitGreeting()
	}
	d.awaitTry(nil, func() time.Time { return d.settleBy })
	d.countOnce()
}

// awaitGreeting waits for a listener that is slow to accept.
func (d *dialer) awaitGreeting() {
	d.mu.Lock()
	expected := d.expected
	d.mu.Unlock()
	switch {
	case !expected:
	case d.listener != nil:
		// The listener's program may be this very goroutine, about to call Accept.
		d.listener.queue.expect(1)
		awaitUntil(time.Now().Add(d.HandshakeTimeout), d.first, d.listener.queue.done)
		d.listener.queue.expect(-1)
		d.mu.Lock()
		d.expected = false
		d.mu.Unlock()
	case d.conn.Counts().Written == 0:
		awaitUntil(d.conn.Opened.Add(d.HandshakeTimeout), d.first, nil)
	}
}

func (d *dialer) ownSocket() { d.socket.unmark() }

func (d *dialer) closing() {
	d.leaveProcess()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopped = true; d.timer != nil {
		d.timer.Stop()
	}
	if d.trying != nil {
		d.cancel()
	}
	if d.greeting != nil {
		d.history.ended(time.Since(d.conn.Opened))
	}
}

// discard ends a connection that the program will never see, and keeps it out of the counters.
func (d *dialer) discard() {
	d.mu.Lock()
	d.counted = true
	d.mu.Unlock()
	d.conn.reset()
}

func (d *dialer) closed() { d.countOnce() }
