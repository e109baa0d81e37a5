//go:build linux

package connect

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/watch"
)

// A dialedSocket is a marked dialer's socket. It takes the marks off once the
// handshake cannot need them any more, and removes the greeting if one comes.
type dialedSocket struct {
	socket
	dialer *dialer
	marked atomic.Bool
	// due is how long an eager dialer allows for its greeting, and 0 for another.
	due time.Duration

	state atomic.Uint32
	mu    sync.Mutex
	watch *watch.Watch
	part  []byte // of the greeting; its capacity is the whole
	err   error  // what looking for the greeting took from the socket, for the next read
}

// The states of a dialedSocket.
const (
	awaitingFirst = iota
	sawGreeting
	sawNoGreeting
	holdsError
)

// unmark puts the caller's options back. A listener that defers accept takes the
// marks from the first data, so that waits until a byte has been written or read.
func (s *dialedSocket) unmark() {
	if s.marked.Load() && s.marked.Swap(false) {
		_ = s.raw.Control(s.dialer.saved.restore) // a closed socket needs nothing
	}
}

// watchFirst looks for the greeting in the background, so that it never lies
// unread in the socket of a program that only writes.
func (s *dialedSocket) watchFirst() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.Load() == awaitingFirst {
		s.watch, _ = watch.Start(s.raw, watch.EachData, func(bool) { s.lookAtFirst() }) // without it, Close still drains
	}
}

func (s *dialedSocket) stopWatching() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watch.Stop()
}

// lookAtFirst reports whether it is known what the socket began with. It never waits.
func (s *dialedSocket) lookAtFirst() bool {
	if s.state.Load() == awaitingFirst {
		if closed := s.raw.Control(func(fd uintptr) { s.lookAt(fd) }); closed != nil {
			s.conclude(func() uint32 { s.err = closed; return holdsError })
		}
	}
	return s.state.Load() != awaitingFirst
}

func (s *dialedSocket) lookAt(fd uintptr) bool {
	s.conclude(func() uint32 { return s.takeGreeting(fd) })
	return s.state.Load() != awaitingFirst
}

// conclude tells the dialer, once, what find has found at the start of the socket.
func (s *dialedSocket) conclude(find func() (state uint32)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.Load() != awaitingFirst {
		return
	}
	state := find()
	if state == awaitingFirst {
		return
	}
	s.watch.Stop()
	s.unmark()
	if state != sawGreeting {
		s.part = nil
	}
	s.dialer.opened(s.part)
	s.part = nil
	s.state.Store(state)
}

func (s *dialedSocket) takeGreeting(fd uintptr) (state uint32) {
	var n int
	var err error
	if s.part == nil {
		var prefix [greetingPrefix]byte
		n, err = receiveNow(fd, prefix[:], unix.MSG_PEEK)
		if size := greetingLength(prefix[:n]); size > 0 {
			s.part = make([]byte, 0, size)
		} else if n > 0 {
			s.dialer.history.answeredPlainly()
			return sawNoGreeting
		}
	}
	if s.part != nil {
		n, err = receiveNow(fd, s.part[len(s.part):cap(s.part)], 0)
		if s.part = s.part[:len(s.part)+n]; len(s.part) == cap(s.part) {
			return sawGreeting
		}
	}
	switch err {
	case nil:
		return awaitingFirst
	case io.EOF:
		return sawNoGreeting
	}
	s.noteError(err)
	if s.err = err; !s.hungUp() {
		s.Abort() // a greeting may still be there, and must not reach the program
	}
	return holdsError
}

// heldError returns the socket's error if looking for the greeting took it. The kernel gives it only once.
func (s *dialedSocket) heldError() error {
	if s.state.Load() == holdsError && s.state.CompareAndSwap(holdsError, sawNoGreeting) {
		return s.err
	}
	return nil
}

// awaitFirst waits, until the socket's read deadline, to know what the socket began with.
func (s *dialedSocket) awaitFirst() error {
	if s.state.Load() != awaitingFirst {
		return nil
	}
	return s.raw.Read(s.lookAt)
}

func (s *dialedSocket) Read(p []byte) (int, error) {
	if err := s.awaitFirst(); err != nil {
		return 0, err
	}
	if err := s.heldError(); err != nil {
		return 0, err
	}
	return s.socket.Read(p)
}

func (s *dialedSocket) TryRead(p []byte) (int, error) {
	if !s.lookAtFirst() {
		return 0, nil
	}
	if err := s.heldError(); err != nil {
		return 0, err
	}
	return s.socket.TryRead(p)
}

func (s *dialedSocket) Write(p []byte) (int, error) {
	if err := s.heldError(); err != nil {
		return 0, err
	}
	n, err := s.socket.Write(p)
	s.wrote(n > 0, err)
	return n, err
}

func (s *dialedSocket) WriteBuffers(v *net.Buffers) (int64, error) {
	if err := s.heldError(); err != nil {
		return 0, err
	}
	n, err := s.socket.WriteBuffers(v)
	s.wrote(n > 0, err)
	return n, err
}

func (s *dialedSocket) wrote(some bool, err error) {
	if some {
		s.unmark()
	}
	if err != nil && s.state.Load() != sawGreeting {
		s.noteError(err)
	}
}

// noteError follows an error on a socket that has brought no greeting.
func (s *dialedSocket) noteError(err error) {
	if errors.Is(err, unix.ECONNRESET) && s.dialer.listener == nil {
		s.dialer.history.resetUnanswered()
	}
}

func (s *dialedSocket) Plain() *net.TCPConn {
	if s.state.Load() == sawNoGreeting {
		return s.TCPConn
	}
	return nil
}

func (s *dialedSocket) GreetingDue() time.Duration {
	if s.state.Load() == awaitingFirst {
		return s.due
	}
	return 0
}

func (s *dialedSocket) Close() error {
	s.stopWatching()
	return s.socket.Close()
}
