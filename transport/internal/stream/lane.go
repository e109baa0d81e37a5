package stream

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// leaveTimeout bounds the exchange of end markers. After it the lane counts as failed.
	leaveTimeout = time.Second
	// resendWithin is how long after the end of a lane its peer may still begin a resend.
	resendWithin = 3 * time.Second
	// rewriteWithin is the same on shm, where only a write that was under way can come twice.
	rewriteWithin = 100 * time.Millisecond
	// socketGrace lets a lane's own news arrive after the socket has spoken first.
	socketGrace = 20 * time.Millisecond
	// fixedGrace is the same for a lane for life, where giving up too soon resets a healthy connection.
	fixedGrace = time.Second
	// maxUnfreed bounds the lanes whose rings one stream keeps for a program that does not read.
	maxUnfreed = 3
)

// The end markers that are a side's last.
const (
	endLeave = link.Finished | link.Leaving
	endClose = link.Finished | link.Closed
	endReset = link.Closed | link.Reset
)

var (
	errEnded       = errors.New("the connection has ended")
	errPeerLeft    = reason.New(reason.Evicted, "the peer gave the lane up, for another connection or for larger rings (raise its limits if this is frequent)")
	errPeerLost    = reason.New(reason.Failed, "the peer lost the lane (see its log)")
	errPeerStopped = reason.New(reason.Stopped, "the peer stopped reading, and TCP buffers more (raise Options.RingSize if this is frequent)")
	errStopped     = reason.New(reason.Stopped, "this end stopped reading, and TCP buffers more (raise Options.RingSize if this is frequent)")
	errUnread      = reason.New(reason.Stopped, "the rings of earlier lanes still hold unread bytes (read from the connection)")
)

// Terms say how a stream holds a lane. The functions may be nil.
type Terms struct {
	// Fixed makes the loss of the lane the end of the connection.
	Fixed bool
	// Spills lets the stream take in more than a ring while its program reads nothing.
	Spills bool
	// Stopped is called once the lane's descriptors and pinned memory are gone,
	// and Freed once its rings are.
	Stopped, Freed func()
}

// A Lane is a lane that has been attached to a stream. It is up, then perhaps
// leaving, and then down. Its memory goes once it is down and both sides have
// let go of it.
type Lane struct {
	link.Lane
	shared link.Shared // the driver again, if it is one
	stream *Stream
	terms  Terms
	bare   bool // see [NewBare]

	waiters [2]link.Waiter
	leaving atomic.Bool
	down    atomic.Bool   // the rings are final
	stopped chan struct{} // closed when the driver has released its resources

	mu        sync.Mutex
	cause     error    // why it is leaving or down
	abandoned bool     // it must go down without waiting for end markers
	sent      link.End // the last end marker
	final     link.End // how the peer had ended when the lane went down
	delivered bool     // whether the peer had the last end marker by then
	overdue   *time.Timer
	upkeep    upkeep
	sides     int // that have not let go
	lent      [2][]byte
	kept      [2]func() // release the pages of lent, after the rest has gone
}

// Attach gives the stream a lane, in place of any that it has. The stream takes
// the lane over, also when it returns an error.
func (s *Stream) Attach(raw *link.Lane, t Terms) (*Lane, error) {
	return s.attach(s.newLane(raw, t))
}

func (s *Stream) newLane(raw *link.Lane, t Terms) *Lane {
	l := &Lane{Lane: *raw, stream: s, terms: t, stopped: make(chan struct{}), sides: 2}
	l.shared, _ = raw.Driver.(link.Shared)
	l.waiters = [2]link.Waiter{link.In: l.Waiter((*readable)(l)), link.Out: l.Waiter((*writable)(l))}
	return l
}

// calm reports whether the lane's signals show that neither end has begun to end it.
func (l *Lane) calm() bool {
	return l.Signals != nil && l.Signals.State.Load()|l.Signals.PeerEnd.Load() == 0
}

func (s *Stream) attach(l *Lane) (*Lane, error) {
	if old := s.newest(); old != nil && !old.terms.Fixed {
		s.abandon(old, errPeerLost)
	}
	l.mu.Lock() // keeps the lane from ending before it has started
	s.mu.Lock()
	err := s.refusal()
	if err == nil {
		s.lane = l
		s.unfreed++
		s.in.arrivals, s.out.arrivals = append(s.in.arrivals, l), append(s.out.arrivals, l)
		s.kind.Store(uint32(l.Kind))
		if !s.hadLane.Load() {
			s.out.wake = make(chan struct{}, 1)
			s.hadLane.Store(true)
		}
		if l.shared != nil && s.linger == 0 {
			l.shared.ResetOnDeath(true)
		}
	}
	s.mu.Unlock()
	if err != nil {
		l.Stop(l.released)
		l.free()
		l.mu.Unlock()
		return nil, err
	}
	// The reader must check for a cut before the peer may write one.
	s.in.stop.Or(stopChanged)
	l.Start(func() { go s.review(l) })
	l.startUpkeep()
	l.mu.Unlock()
	s.notify(&s.in.side)
	s.notify(&s.out.side)
	return l, nil
}

// Refusal returns why [Stream.Attach] would fail, if it would.
func (s *Stream) Refusal() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refusal()
}

func (s *Stream) refusal() error {
	switch {
	case s.out.closed(), s.failure.Load() != nil, s.wasReset.Load(), s.lane != nil && s.lane.terms.Fixed:
		return net.ErrClosed
	case s.unfreed >= maxUnfreed:
		return errUnread
	}
	return nil
}

func (s *Stream) newest() *Lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lane
}

// Leave gives the lane up in good order, for the cause given. The channel is
// closed once the lane's descriptors and pinned memory are gone.
func (l *Lane) Leave(cause error) <-chan struct{} {
	l.stream.end(l, cause, false)
	return l.stopped
}

// Fail ends the lane at once, as a failure of its link does.
func (l *Lane) Fail(cause error) { l.stream.abandon(l, cause) }

// Up reports whether the lane is neither leaving nor down.
func (l *Lane) Up() bool { return !l.leaving.Load() }

// Fixed reports whether the connection ends with the lane.
func (l *Lane) Fixed() bool { return l.terms.Fixed }

// abandon takes the lane down without an exchange of end markers.
func (s *Stream) abandon(l *Lane, cause error) { s.end(l, cause, true) }

// advance acts on what the driver has to report.
func (s *Stream) advance(l *Lane) { s.end(l, nil, false) }

// review follows a change that the driver has reported.
func (s *Stream) review(l *Lane) {
	if s.advance(l); l.terms.Spills && s.in.stop.Load()&stopDormant != 0 {
		s.resumeUpkeep()
	}
	s.notify(&s.in.side)
	s.notify(&s.out.side)
}

// end takes the lane as far towards down as it can go. It begins that if the
// caller has a cause or the peer has given one.
func (s *Stream) end(l *Lane, cause error, now bool) {
	l.mu.Lock()
	if l.down.Load() {
		l.mu.Unlock()
		return
	}
	peer := l.Peer()
	if l.abandoned = l.abandoned || now; l.cause == nil {
		if l.cause = l.causeFrom(peer); l.cause == nil {
			l.cause = cause
		}
	}
	begun := l.cause != nil && !l.leaving.Swap(true)
	done := l.cause != nil && l.mayStop(peer)
	if done {
		l.stop()
	} else if begun {
		l.overdue = time.AfterFunc(s.leaveTimeout(l), func() { s.abandon(l, nil) })
	}
	l.mu.Unlock()

	if done {
		s.wentDown(l)
	} else if begun {
		s.notify(&s.out.side) // which sends the end marker
	}
}

// causeFrom returns the reason to leave that the peer's end gives, if any.
func (l *Lane) causeFrom(peer link.End) error {
	switch {
	case peer&endReset != 0:
		return errEnded
	case peer&endLeave == endLeave && l.crowded():
		return errStopped
	case peer&endLeave == endLeave:
		return errPeerLeft
	case peer&link.Leaving != 0:
		return errPeerLost
	case peer&link.Broken != 0:
		return l.Err()
	}
	return nil
}

// mayStop reports whether a leaving lane has nothing more to carry.
func (l *Lane) mayStop(peer link.End) bool {
	peerLeft := peer&link.Leaving != 0
	switch {
	case l.abandoned, peer&(endReset|link.Broken) != 0, l.shared != nil && peerLeft:
		return true
	case l.sent&(link.Closed|link.Leaving) == 0 || !l.Delivered():
		return false
	}
	return l.shared != nil || l.sent&link.Closed != 0 || peerLeft
}

func (s *Stream) leaveTimeout(l *Lane) time.Duration {
	if l.bare {
		return s.lingerTime()
	}
	return leaveTimeout
}

// stop is called with mu held.
func (l *Lane) stop() {
	l.Stop(l.released)
	l.final, l.delivered = l.Peer(), l.sent != 0 && l.Delivered()
	if l.overdue != nil {
		l.overdue.Stop()
	}
	l.stopUpkeep()
	l.down.Store(true)
}

func (l *Lane) released() {
	if l.terms.Stopped != nil {
		l.terms.Stopped()
	}
	close(l.stopped)
}

// wentDown follows stop, once for each lane.
func (s *Stream) wentDown(l *Lane) {
	ended := l.cause == errEnded || l.final&endReset != 0 || s.out.closed()
	if l.final&(link.Reset|link.Finished) == link.Reset { // after CloseWrite, the socket says whether the stream is whole
		s.wasReset.Store(true)
	}
	s.mu.Lock()
	// The peer resends what it cannot be sure that we have, unless it knows that we
	// have closed. One that had finished with the lane may have begun before it knew.
	knows := l.sent&link.Closed != 0 && l.delivered && (l.final&link.Finished == 0 || l.shared != nil)
	if l.final&link.Closed == 0 && !knows && !l.bare {
		within := resendWithin
		if l.shared != nil {
			within = rewriteWithin
		}
		if until := time.Now().Add(within); until.After(s.strayUntil) {
			s.strayUntil = until
		}
	}
	moved := !ended && !l.terms.Fixed
	if moved && s.lane == l {
		s.kind.Store(uint32(link.TCP))
	}
	s.mu.Unlock()

	if !ended && l.terms.Fixed && !l.bare {
		_ = s.abort(l.lossError())
	}
	s.notify(&s.in.side)
	s.notify(&s.out.side)
	if moved && s.owner != nil {
		s.owner.Lost(l.Kind, l.cause)
	}
}

// lossError returns the error of a connection that cannot do without its lane, which is down.
func (l *Lane) lossError() error {
	if errors.Is(l.cause, syscall.ECONNRESET) {
		return l.cause
	}
	return fmt.Errorf("%w: %v", syscall.ECONNRESET, l.cause) //nolint:errorlint // callers must see a reset, whatever caused it
}

// socketSpoke follows data, a FIN or an error on the socket while the reader is
// on the lane. Unless an end marker explains it, the writer has lost the lane.
func (s *Stream) socketSpoke(l *Lane) {
	explained := func() (is bool) {
		up := l.use(func() {
			l.Poll()
			is = l.Peer()&link.Finished != 0
		})
		s.review(l)
		return is || !up
	}
	grace := socketGrace
	if l.terms.Fixed {
		grace = fixedGrace
	}
	if !explained() {
		time.AfterFunc(grace, func() {
			if !explained() {
				s.abandon(l, errPeerLost)
			}
		})
	}
}

// use runs f unless the lane is down, and reports whether it did. Callers that
// hold neither side touch the driver and the rings only through it.
func (l *Lane) use(f func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.down.Load() {
		return false
	}
	f()
	return true
}

// shutOnce sends an end marker, unless that or a last one has been sent. It is called with mu held.
func (l *Lane) shutOnce(end link.End) {
	if end != l.sent && l.sent&(link.Closed|link.Leaving) == 0 {
		if end == endLeave {
			l.Hurry() // spares the peer a record that would otherwise go at once
		}
		l.sent = end
		l.Shut(end)
	}
}

// letGo says that a side will not touch the lane again, apart from the slice
// that it may have lent. The writer lets go only once the lane is down.
func (l *Lane) letGo(d *side) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if d.lender == l {
		l.lent[d.direction] = d.lent
		d.lenderGone = true
	}
	if l.sides--; l.sides == 0 {
		l.free()
		l.stream.mu.Lock()
		l.stream.unfreed--
		l.stream.mu.Unlock()
	}
}

func (l *Lane) free() {
	l.kept = l.Free(l.lent)
	if l.terms.Freed != nil {
		l.terms.Freed()
	}
}

// endLoan releases the pages of a loan that has outlived its side's use of the lane.
func (l *Lane) endLoan(d link.Direction) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if release := l.kept[d]; release != nil {
		release()
	}
	l.lent[d], l.kept[d] = nil, nil
}
