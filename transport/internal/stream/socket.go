package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// A Socket is the TCP connection under a stream, without its greeting. Its
// deadlines belong to the stream, which uses them to interrupt calls.
type Socket interface {
	io.ReadWriteCloser
	// WriteBuffers writes with one system call where it can, and consumes what it wrote.
	WriteBuffers(*net.Buffers) (int64, error)
	CloseWrite() error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
	SetLinger(seconds int) error

	// Plain returns the connection itself once it is certain to carry only the
	// program's bytes, for life. Until then it returns nil.
	Plain() *net.TCPConn
	// TryRead is like Read, but returns 0 and no error in place of waiting.
	TryRead(p []byte) (int, error)
	// Watch calls f once, when the socket has data or has ended, unless stop comes first.
	Watch(f func()) (stop func(), err error)
	// Unacknowledged returns how many bytes the peer's kernel has yet to
	// acknowledge. A FIN counts as one.
	Unacknowledged() int
	// GreetingDue returns how long a greeting that has been sent may take to
	// arrive, or 0 if none can come unasked.
	GreetingDue() time.Duration
	// Abort resets the connection, but keeps the descriptor.
	Abort()
}

// bareError strips the addresses that package net puts around an error.
func bareError(err error) error {
	if wrapped, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost form matters
		return wrapped.Err
	}
	return err
}

// isInterrupt reports whether a call on the socket ended because of [Stream.halt].
func isInterrupt(err error) bool { return err != nil && errors.Is(err, os.ErrDeadlineExceeded) }

// socketFailed takes note of an error from the socket, and returns the one to report.
func (s *Stream) socketFailed(err error) error {
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	err = bareError(err)
	if !s.hadLane.Load() {
		return err
	}
	// The kernel reports a reset once, to any call, and an end after that.
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT) {
		s.wasReset.Store(true)
	}
	if l := s.newest(); l != nil {
		s.abandon(l, errEnded)
	}
	return err
}

// abort resets the connection. Bytes that have arrived in a lane stay readable.
func (s *Stream) abort(err error) error {
	if !s.failure.CompareAndSwap(nil, &err) {
		return *s.failure.Load()
	}
	if l := s.newest(); l != nil {
		l.use(func() { l.shutOnce(endReset) })
		s.abandon(l, errEnded)
	}
	s.socket.Abort()
	s.notify(&s.in.side)
	s.notify(&s.out.side)
	return err
}

// expose says whether an exit of this process would lose bytes that the program
// has written. While it would, the socket is set to reset the connection, so
// that the peer cannot take a short stream for a whole one.
func (s *Stream) expose(exposed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.exposed != exposed {
		s.exposed = exposed
		_ = s.applyLinger() // fails only after Close
	}
}

// applyLinger is called with mu held.
func (s *Stream) applyLinger() error {
	if s.exposed {
		return s.socket.SetLinger(0)
	}
	return s.socket.SetLinger(s.linger)
}

// A connection is busy once it has done busyWork units of work on its socket
// within busyWithin. A call is one unit, and so is each unitBytes.
const (
	busyWork   = 64
	busyWithin = time.Second
	unitBytes  = 16 << 10
)

// A workload counts units of work on the socket.
type workload struct {
	units atomic.Int64
	since atomic.Int64 // the clock at the first of them
}

var origin = time.Now()

// clock reads only the monotonic clock.
func clock() time.Duration { return time.Since(origin) }

// worked counts a call that moved n bytes on the socket.
func (s *Stream) worked(n int) {
	if s.owner == nil {
		return
	}
	units := int64(1 + n/unitBytes)
	total := s.load.units.Add(units)
	if total == units {
		s.load.since.Store(int64(clock()))
	}
	if total >= busyWork {
		s.load.units.Store(0)
		if clock()-time.Duration(s.load.since.Load()) <= busyWithin {
			s.owner.Busy()
		}
	}
}
