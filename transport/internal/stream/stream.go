// Package stream is the one implementation of a connection. It owns a socket,
// the deadlines and the loans, and moves each direction onto lanes and off them
// again by the rules of docs/protocol.md. It returns bare errors; package
// transport adds the operation and the addresses.
//
// A write passes these stages:
//
//  1. write.go takes the direction's lock and copies to the lane or the socket.
//  2. outbound.go puts the cut in a new lane, and resends after a lost one.
//  3. The lane's driver, or TCP, carries the bytes.
//  4. inbound.go finds where the next bytes are, and skips any that came twice.
//  5. read.go hands them to the program.
//
// lane.go attaches and ends lanes, upkeep.go watches over them, and close.go
// ends the stream.
package stream

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// The reasons for a call to leave its fast path.
const (
	stopClosed  uint32 = 1 << iota // Close
	stopExpired                    // the direction's deadline
	stopShut                       // CloseRead or CloseWrite
	stopChanged                    // a lane has changed, and the side must catch up
	stopDormant                    // upkeep has stopped, and the next call restarts it
)

// An Owner gets a stream its lanes. Its methods must not block.
type Owner interface {
	// Busy is called when the traffic on the socket is worth a lane.
	Busy()
	// Bulk is called when the traffic on a lane is worth larger rings.
	Bulk()
	// Lost is called when the stream has left a lane and carries on on its socket.
	Lost(kind link.Kind, cause error)
}

// A Stream is one end of a connection. Its methods may be called concurrently.
type Stream struct {
	owner   Owner // or nil
	maxLoan int
	socket  Socket
	in      inbound
	out     outbound

	kind     atomic.Uint32         // the link.Kind in use, or the last one after the end
	hadLane  atomic.Bool           // so that a reset must not pass for an end
	wasReset atomic.Bool           // the peer has reset the connection
	failure  atomic.Pointer[error] // why this end has reset it
	load     workload

	mu         sync.Mutex // taken last, and held briefly
	lane       *Lane      // the newest
	unfreed    int        // lanes that still have their memory
	linger     int        // as the program set it
	exposed    bool       // an exit would lose bytes that were written
	strayUntil time.Time  // until when a peer's resend may still arrive
}

// A side is the state that the two directions have in common.
//
// Whoever holds mu does all of the side's work. Others ask for that work by
// setting stopChanged, and do it themselves only if mu is free. So nothing in
// the background ever waits for a blocked call.
type side struct {
	stop atomic.Uint32

	mu sync.Mutex // held for the whole of a call
	// lane is the one whose ring the program's calls use directly, or nil. It
	// changes under both mu and Stream.mu, as does from.
	lane *Lane
	from uint64 // the ring's position when lane was set
	need int    // bytes or room that the caller waits for
	lent []byte // what Peek or Reserve returned
	// lender is the lane whose memory lent points into, or nil for the heap.
	lender     *Lane
	lenderGone bool // the side has let go of lender, all but the lent pages

	direction link.Direction
	arrivals  []*Lane // attached, and not yet seen by this side; guarded by Stream.mu
	sleepsOn  atomic.Pointer[Lane]
	deadline  deadline

	bytes          atomic.Uint64 // the program's, apart from those through lane
	stalls, sleeps atomic.Uint64
}

// New returns a stream on a socket, which it takes over. Reserve and Peek lend at
// most maxLoan bytes. The owner may be nil.
func New(socket Socket, maxLoan int, owner Owner) *Stream {
	s := &Stream{owner: owner, maxLoan: maxLoan, socket: socket, linger: -1}
	s.in.direction, s.out.direction = link.In, link.Out
	return s
}

var longAgo = time.Unix(1, 0)

// halt gives a direction a reason to stop, and wakes its caller wherever that waits.
func (s *Stream) halt(d *side, reason uint32) (before uint32) {
	before = d.stop.Or(reason)
	if l := d.sleepsOn.Load(); l != nil {
		l.Interrupt(d.direction)
	}
	// These fail only once the socket is closed, which wakes its callers too.
	if d.direction == link.In {
		_ = s.socket.SetReadDeadline(longAgo)
	} else {
		_ = s.socket.SetWriteDeadline(longAgo)
		if s.hadLane.Load() {
			signal(s.out.wake)
		}
	}
	return before
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// notify has a side catch up with its lanes, now or as soon as its caller can.
func (s *Stream) notify(d *side) {
	s.halt(d, stopChanged)
	s.catchUp(d)
}

// catchUp does a side's pending work unless a caller holds the side. That
// caller checks for work after it unlocks, so none is missed.
func (s *Stream) catchUp(d *side) {
	for d.stop.Load()&stopChanged != 0 && d.mu.TryLock() {
		s.update(d)
		d.mu.Unlock()
	}
}

// update is called with the side's lock held.
func (s *Stream) update(d *side) {
	for d.stop.And(^stopChanged)&stopChanged != 0 {
		if d.direction == link.In {
			s.updateInbound()
		} else {
			s.updateOutbound()
		}
	}
}

// leave ends a call.
func (s *Stream) leave(d *side) {
	d.mu.Unlock()
	if d.stop.Load()&stopChanged != 0 {
		s.catchUp(d)
	}
}

// check does the side's pending work, and returns an error if the call must end.
func (s *Stream) check(d *side) error {
	stop := d.stop.Load()
	if stop == 0 {
		return nil
	}
	if stop&stopDormant != 0 {
		s.resumeUpkeep()
	}
	if stop&stopChanged != 0 {
		s.update(d)
	}
	switch stop = d.stop.Load(); {
	case stop&stopClosed != 0:
		return net.ErrClosed
	case stop&stopExpired != 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (d *side) closed() bool { return d.stop.Load()&stopClosed != 0 }

// interrupted reports whether a waiting caller has a reason to stop.
func (d *side) interrupted() bool { return d.stop.Load()&^stopDormant != 0 }

// mount makes the side's calls use a lane's ring, which stands at a position.
func (s *Stream) mount(d *side, l *Lane, position uint64) {
	d.sleepsOn.Store(l)
	s.mu.Lock()
	defer s.mu.Unlock()
	d.lane, d.from = l, position
}

// unmount undoes mount, and returns how many bytes have passed since.
func (s *Stream) unmount(d *side, position uint64) uint64 {
	d.sleepsOn.Store(nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	d.lane = nil
	d.bytes.Add(position - d.from)
	return position - d.from
}

// takeArrival returns the oldest lane that the side has not seen, or nil.
func (s *Stream) takeArrival(d *side) *Lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(d.arrivals) == 0 {
		return nil
	}
	l := d.arrivals[0]
	d.arrivals[0], d.arrivals = nil, d.arrivals[1:]
	return l
}

// endLoan ends the side's loan, if it has one. After Close only Commit and
// Discard call it: any other call may come from a goroutine that knows nothing
// of the loan.
func (d *side) endLoan() {
	if d.lenderGone {
		d.lender.endLoan(d.direction)
	}
	d.lent, d.lender, d.lenderGone = nil, nil, false
}

// SetReadDeadline is as for [net.Conn].
func (s *Stream) SetReadDeadline(t time.Time) error { return s.setDeadline(&s.in.side, t) }

// SetWriteDeadline is as for [net.Conn].
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.setDeadline(&s.out.side, t) }

// MaxLoan returns the most that Reserve and Peek lend.
func (s *Stream) MaxLoan() int { return s.maxLoan }

// Link returns the link in use or, once either end has closed, the last one.
func (s *Stream) Link() link.Kind { return link.Kind(s.kind.Load()) }

// Route describes the lane of [Stream.Link].
func (s *Stream) Route() link.Route {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Link() == link.TCP {
		return link.Route{}
	}
	return s.lane.Route
}

// Counts says what a stream has done.
type Counts struct {
	Read, Written  uint64 // the program's bytes
	Stalls, Sleeps uint64
	Locked         uint64
}

// Counts returns the stream's counters. It never waits for a call.
func (s *Stream) Counts() Counts {
	s.mu.Lock()
	c := Counts{
		Read: s.in.bytes.Load(), Written: s.out.bytes.Load(),
		Stalls: s.out.stalls.Load(), Sleeps: s.in.sleeps.Load() + s.out.sleeps.Load(),
	}
	// Taking these from the cursors spares each call on a lane a counter.
	if l := s.in.lane; l != nil {
		head, _ := l.Receive.Cursors()
		c.Read += head - s.in.from
	}
	if l := s.out.lane; l != nil {
		_, tail := l.Send.Cursors()
		c.Written += tail - s.out.from
	}
	l := s.lane
	s.mu.Unlock()
	if l != nil {
		c.Locked = uint64(l.Locked())
	}
	return c
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
