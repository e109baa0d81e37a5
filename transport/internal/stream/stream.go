//go:build linux

// Package stream turns two rings and a [Link] into a connection that behaves
// as TCP does: blocking, deadlines, half-close, resets and zero-copy loans.
// It returns bare errors; package transport adds the operation and addresses.
package stream

import (
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/ring"
)

// DefaultLinger bounds Close unless SetLinger says otherwise.
const DefaultLinger = 10 * time.Second

// The reasons for a direction to stop.
const (
	stopClosed  uint32 = 1 << iota // Close
	stopExpired                    // its deadline
	stopShut                       // CloseRead or CloseWrite
	stopCorrupt                    // the peer stored an impossible cursor
)

var errCorrupt = fmt.Errorf("the peer corrupted the shared ring (it is faulty or hostile): %w", syscall.ECONNRESET)

// Config is what a link provides to make a stream.
type Config struct {
	Link          Link
	Receive       *ring.Reader
	Send          *ring.Writer
	MaxLoan       int          // at most half of either ring
	Chunk         int          // most bytes per publication, so that copying overlaps the peer's work
	Policy        *wait.Policy // closed with the stream
	SharedCursors bool         // the peer's core stores the receive ring's cursor
	TrimSend      func()       // gives back the memory of the empty send ring; may be nil
	// ResetOnDeath, which may be nil, says whether the peer must see a reset if
	// this process ends without Close.
	ResetOnDeath func(bool)
}

// A Stream is one end of a connection. Its methods may be called concurrently.
type Stream struct {
	Config
	lastLook struct{ read, written uint64 } // guarded by in.mu
	in, out  side

	// Guarded by out.mu.
	trimmedAt   uint64 // send position at the last trim
	awaitsTrim  bool
	writeFailed bool // a write has met the peer's end

	linger    atomic.Int64
	delivered atomic.Int64 // see CountAsRead

	memory struct {
		sync.Mutex
		users         int    // sides not yet retired, plus one until Close is done
		read, written uint64 // the totals, once the rings are gone
	}
}

// A side is the state of one direction.
type side struct {
	stop atomic.Uint32

	mu      sync.Mutex // held for the whole of a call
	lent    bool       // the caller holds a slice of the ring
	retired bool       // closed, and never to touch the ring again
	need    int        // bytes or room that the caller waits for
	waiter  wait.Waiter

	direction      Direction
	condition      wait.Condition
	deadline       deadline
	stalls, sleeps atomic.Uint64
	_              [64]byte // the two sides run on different cores
}

// New returns a stream over rings whose cursors start at zero.
func New(c Config) *Stream {
	s := &Stream{Config: c}
	s.memory.users = 3
	s.linger.Store(int64(DefaultLinger))
	s.init(&s.in, In, (*readable)(s))
	s.init(&s.out, Out, (*writable)(s))
	return s
}

func (s *Stream) init(d *side, direction Direction, c wait.Condition) {
	d.direction, d.condition, d.waiter = direction, c, s.Policy.Waiter(c)
	d.deadline.changed = func(expired bool) {
		if expired {
			s.halt(d, stopExpired)
		} else {
			d.stop.And(^stopExpired)
		}
	}
}

// halt gives a direction a reason to stop, and wakes its caller.
func (s *Stream) halt(d *side, reason uint32) (before uint32) {
	before = d.stop.Or(reason)
	s.Link.Interrupt(d.direction)
	return before
}

// block waits until the side's condition may have come true.
func (s *Stream) block(d *side, need int) {
	d.need = need
	if !d.waiter.Wait() {
		d.sleeps.Add(1)
		s.Link.Sleep(d.direction, d.condition)
	}
}

// leave ends a call.
func (s *Stream) leave(d *side) {
	d.mu.Unlock()
	if d.stop.Load()&stopClosed != 0 {
		s.retire(d)
	}
}

// stopError returns the error for the reasons that both directions share.
func stopError(stop uint32) error {
	switch {
	case stop&stopClosed != 0:
		return net.ErrClosed
	case stop&stopExpired != 0:
		return os.ErrDeadlineExceeded
	case stop&stopCorrupt != 0:
		return errCorrupt
	}
	return nil
}

// corrupt fails both directions.
func (s *Stream) corrupt() error {
	s.halt(&s.in, stopCorrupt)
	s.halt(&s.out, stopCorrupt)
	s.Link.Shut(Reset)
	return errCorrupt
}

// SetReadDeadline is as for [net.Conn].
func (s *Stream) SetReadDeadline(t time.Time) error { return s.in.deadline.set(t) }

// SetWriteDeadline is as for [net.Conn].
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.out.deadline.set(t) }

// MaxLoanSize returns the most that Reserve and Peek lend.
func (s *Stream) MaxLoanSize() int { return s.MaxLoan }

// Bytes returns how many bytes have been read and written.
func (s *Stream) Bytes() (read, written uint64) {
	s.memory.Lock()
	defer s.memory.Unlock()
	if s.memory.users > 0 {
		s.snapshot()
	}
	return s.memory.read, s.memory.written
}

// snapshot takes the totals from the cursors, which spares each call a counter.
func (s *Stream) snapshot() {
	s.memory.read, _ = s.Receive.Cursors()
	_, s.memory.written = s.Send.Cursors()
}

// Waits returns how often a write found no room, and how often a call slept.
func (s *Stream) Waits() (stalls, sleeps uint64) {
	return s.out.stalls.Load(), s.in.sleeps.Load() + s.out.sleeps.Load()
}
