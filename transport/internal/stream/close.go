//go:build linux

package stream

import (
	"net"
	"time"
)

// Close wakes pending calls, tells the peer and releases the link. The rings
// stay mapped until the last call has returned and the last loan has ended.
func (s *Stream) Close() error {
	if s.halt(&s.out, stopClosed)&stopClosed != 0 {
		return net.ErrClosed
	}
	s.halt(&s.in, stopClosed)
	s.in.deadline.close()
	s.out.deadline.close()

	// The end must follow the last byte, so a Write in progress leaves first.
	s.out.mu.Lock()
	linger := time.Duration(s.linger.Load())
	s.Link.Poll()
	// A reader clears delivered after it consumes, so that is loaded first.
	if delivered := int(s.delivered.Load()); linger == 0 || s.Receive.Len() > delivered {
		s.Link.Shut(Closed | Reset)
	} else {
		s.Link.Shut(Finished | Closed)
	}
	s.leave(&s.out)

	err := s.Link.Close(linger)
	s.retire(&s.in)
	s.release()
	return err
}

// retire lets go of the rings for a closed side, unless they are lent. If the
// side is in use, its user calls retire on leaving.
func (s *Stream) retire(d *side) {
	// Callers that fail to get mu must not be missed by one that has it only
	// to look, so those who look take turns.
	s.memory.Lock()
	retiring := false
	if d.mu.TryLock() {
		retiring = !d.retired && !d.lent
		d.retired = d.retired || retiring
		d.mu.Unlock()
	}
	s.memory.Unlock()
	if retiring {
		s.release()
	}
}

func (s *Stream) release() {
	s.memory.Lock()
	s.memory.users--
	last := s.memory.users == 0
	if last {
		s.snapshot()
	}
	s.memory.Unlock()
	if last {
		s.Link.Free()
		s.Policy.Close()
	}
}

// CloseWrite ends the outgoing direction: the peer reads what was written and then EOF.
func (s *Stream) CloseWrite() error {
	s.halt(&s.out, stopShut)
	s.out.mu.Lock()
	defer s.leave(&s.out)
	if s.out.stop.Load()&stopClosed != 0 {
		return net.ErrClosed
	}
	s.Link.Shut(Finished)
	return nil
}

// CloseRead makes reads give EOF in place of waiting. As with TCP on Linux,
// the peer is not told.
func (s *Stream) CloseRead() error {
	if s.halt(&s.in, stopShut)&stopClosed != 0 {
		return net.ErrClosed
	}
	return nil
}

// SetLinger is as for [net.TCPConn].
func (s *Stream) SetLinger(seconds int) error {
	if s.out.stop.Load()&stopClosed != 0 {
		return net.ErrClosed
	}
	linger := DefaultLinger
	if seconds >= 0 {
		linger = time.Duration(min(seconds, 1<<31-1)) * time.Second
	}
	s.Hold(func() {
		if s.linger.Store(int64(linger)); s.ResetOnDeath != nil {
			s.ResetOnDeath(linger == 0)
		}
	})
	return nil
}
