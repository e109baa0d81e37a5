package stream

import (
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
)

const (
	// defaultLinger bounds Close unless SetLinger says otherwise.
	defaultLinger = 10 * time.Second
	// teardownTimeout bounds Close's wait for the kernel to destroy a lane's
	// objects. Soft-RoCE can take most of a minute when a packet is stuck in a queue.
	teardownTimeout = 2 * time.Second
	// pollEvery is the longest that a waiting Close leaves the socket undrained.
	pollEvery = 20 * time.Millisecond
)

// Close wakes pending calls and ends the connection. It waits, within the
// linger, until the bytes that were written are safe from this process's exit.
func (s *Stream) Close() error {
	in, out := &s.in, &s.out
	if s.halt(&out.side, stopClosed)&stopClosed != 0 {
		return net.ErrClosed
	}
	s.halt(&in.side, stopClosed)
	in.deadline.close()
	out.deadline.close()

	linger := s.lingerTime()
	limit := time.Now().Add(linger)
	unread, _ := s.hasUnread()
	reset := unread || linger == 0
	drained, err := s.drain(reset, linger)

	if reset || !drained {
		s.resetAtClose()
	} else if s.awaitsStray() {
		s.closeAfterStray(limit)
		return nil
	}
	return firstError(err, s.closeSocket())
}

// resetAtClose makes the socket end with a reset, whatever the lanes do meanwhile.
func (s *Stream) resetAtClose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.linger = 0
	_ = s.applyLinger() // fails only after Close
}

func firstError(a, b error) error {
	if a != nil {
		return a
	}
	return b
}

func (s *Stream) lingerTime() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.linger < 0 {
		return defaultLinger
	}
	return time.Duration(min(s.linger, 1<<31-1)) * time.Second
}

// hasUnread reports whether bytes of the peer's program have arrived that ours
// has not seen, and otherwise whether the peer's direction has ended. It drops
// the bytes that are Ringlane's own, which must not cause a reset.
func (s *Stream) hasUnread() (unread, ended bool) {
	in := &s.in
	in.mu.Lock()
	defer s.leave(&in.side)
	s.unmountIn()
	seen := len(in.lent) - len(in.held)                               // bytes on loan count as read
	if seen < 0 || !s.hadLane.Load() && s.socket.GreetingDue() == 0 { // the kernel knows the rest
		return seen < 0, false
	}
	var b [4 << 10]byte
	for {
		n, l, err := s.fetch(b[:], false)
		if l == nil {
			return n > 0, err != nil
		}
		l.Poll()
		if have := l.Receive.Len(); have > seen || !l.exhausted() {
			return have > seen, false
		}
		// The program has peeked at all that is left in this lane, and nothing can overwrite it now.
		have, _ := l.Receive.Buffered(l.Ring)
		in.got += uint64(have)
		g := in.legs[0]
		g.complete, seen = true, 0
		s.dropLane(g)
	}
}

// drain ends the sending direction, and waits until no byte depends on this process.
// It reports whether that came about. If not, a FIN would cut the stream short.
func (s *Stream) drain(reset bool, linger time.Duration) (bool, error) {
	out := &s.out
	out.mu.Lock() // the end must follow the last byte, so a Write in progress leaves first
	if s.newest() == nil {
		s.leave(&out.side)
		return true, nil
	}
	drained := make(chan struct{})
	if out.ending, out.drained = endClose, drained; reset {
		out.ending = endReset
	}
	out.stop.Or(stopChanged)
	s.update(&out.side)
	s.leave(&out.side)

	l := s.newest()
	if reset && !l.bare {
		return false, nil
	}
	for limit := time.Now().Add(linger); !waitFor(drained, min(time.Until(limit), pollEvery)); {
		// The peer may be blocked in a resend of its own, or in a write that nobody will read.
		if unread, _ := s.hasUnread(); unread && !l.bare {
			return false, nil
		}
		if !time.Now().Before(limit) {
			if s.abandon(l, errEnded); reset {
				return false, nil
			}
			return false, fmt.Errorf("the peer has not taken the last bytes after %v: %w (check the network, or raise SetLinger)", linger, syscall.ETIMEDOUT)
		}
	}
	if l.bare && !reset && l.final&endReset == 0 && !l.delivered && l.cause == errEnded {
		return false, fmt.Errorf("the peer's device has not acknowledged the last bytes: %w (check the network and the peer's host)", syscall.ETIMEDOUT)
	}
	return true, nil
}

func waitFor(c <-chan struct{}, limit time.Duration) bool {
	if isClosed(c) {
		return true
	}
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-c:
		return true
	case <-timer.C:
		return false
	}
}

// awaitsStray reports whether bytes of ours may still arrive and destroy bytes
// of the program's. Data that reaches a closed socket resets the connection,
// which discards all that the socket has not delivered.
func (s *Stream) awaitsStray() bool {
	return s.socket.GreetingDue() > 0 || s.resendDue()
}

func (s *Stream) resendDue() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().Before(s.strayUntil)
}

// closeAfterStray keeps the socket open and drained until its bytes have been
// acknowledged. It returns once nothing of ours is expected, and leaves the rest
// of the linger to a goroutine, in case something comes all the same.
func (s *Stream) closeAfterStray(limit time.Time) {
	atRisk := s.socket.Unacknowledged() > 0 // a FIN alone is not worth a wait
	_ = s.socket.CloseWrite()               // a failure shows as the end, below
	greetingDue := time.Now().Add(s.socket.GreetingDue())
	pause := 100 * time.Microsecond
	await := func(expected func() bool) (finished bool) {
		for {
			before := s.socketBytesTaken()
			unread, ended := s.hasUnread()
			if unread {
				s.resetAtClose()
			}
			if unread || ended || s.socket.Unacknowledged() == 0 || time.Now().After(limit) {
				return true
			}
			if s.socketBytesTaken() == before && !expected() {
				return false
			}
			time.Sleep(pause)
			pause = min(2*pause, pollEvery)
		}
	}
	if await(func() bool {
		return atRisk && (s.resendDue() || s.socket.GreetingDue() > 0 && time.Now().Before(greetingDue))
	}) {
		_ = s.closeSocket()
		return
	}
	go func() {
		await(func() bool { return true })
		_ = s.closeSocket()
	}()
}

func (s *Stream) socketBytesTaken() uint64 {
	s.in.mu.Lock()
	defer s.leave(&s.in.side)
	return s.in.taken
}

// closeSocket closes the socket and lets go of the lanes.
func (s *Stream) closeSocket() error {
	in := &s.in
	l := s.newest()
	if l == nil {
		return bareError(s.socket.Close())
	}
	s.abandon(l, errEnded)
	// A resend that has arrived since Close began must not be taken for unread bytes.
	unread, _ := s.hasUnread()
	if unread {
		s.resetAtClose()
	}
	in.mu.Lock()
	s.updateInbound()
	for _, g := range in.legs {
		if g.lane != nil {
			s.dropLane(g)
		}
	}
	in.legs, in.ended = nil, io.EOF
	in.endRelief()
	s.leave(&in.side)

	err := bareError(s.socket.Close())
	waitFor(l.stopped, teardownTimeout)
	return err
}

// CloseWrite ends the sending direction: the peer reads what was written, and then EOF.
func (s *Stream) CloseWrite() error {
	out := &s.out
	s.halt(&out.side, stopShut)
	out.mu.Lock()
	if out.closed() {
		s.leave(&out.side)
		return net.ErrClosed
	}
	if out.ending = link.Finished; out.fin == nil {
		out.fin = make(chan struct{})
	}
	fin := out.fin
	out.stop.Or(stopChanged)
	s.update(&out.side)
	err := out.finError
	s.leave(&out.side)
	if !s.hadLane.Load() {
		return bareError(err)
	}
	// On TCP the FIN is on its way by now, and a reset that follows cannot overtake it.
	if !s.newest().bare {
		waitFor(fin, leaveTimeout)
	}
	return nil // the socket may have ended for reasons of ours
}

// CloseRead makes reads give EOF in place of waiting. As with TCP on Linux, the peer is not told.
func (s *Stream) CloseRead() error {
	if plain := s.socket.Plain(); plain != nil {
		return bareError(plain.CloseRead())
	}
	if s.halt(&s.in.side, stopShut)&stopClosed != 0 {
		return net.ErrClosed
	}
	return nil
}

// SetLinger is as for [net.TCPConn].
func (s *Stream) SetLinger(seconds int) error {
	if s.out.closed() {
		return net.ErrClosed
	}
	s.mu.Lock()
	s.linger = seconds
	l, err := s.lane, s.applyLinger()
	s.mu.Unlock()
	if l != nil && l.shared != nil {
		l.use(func() { l.shared.ResetOnDeath(seconds == 0) })
	}
	return bareError(err)
}

// WillReset reports whether the linger makes Close reset the connection.
func (s *Stream) WillReset() bool { return s.lingerTime() == 0 }
