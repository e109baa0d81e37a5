//go:build linux

package stream

import (
	"errors"
	"syscall"
)

// Written returns the position after the last byte sent.
func (s *Stream) Written() uint64 {
	s.out.mu.Lock()
	defer s.leave(&s.out)
	return s.Send.Position()
}

// AwaitRead waits until the peer has read to a position.
func (s *Stream) AwaitRead(position uint64) error {
	s.enterWrite()
	defer s.leave(&s.out)
	need := s.Send.Size() - int(min(s.Send.Position()-position, uint64(s.Send.Size())))
	_, err := s.room(need, need)
	if err == nil || s.out.stop.Load()&stopClosed != 0 {
		return err
	}
	if free, _ := s.Send.Free(need); free >= need { // it read that far before it ended
		return nil
	}
	if errors.Is(err, errSwallow) {
		return syscall.EPIPE
	}
	return err
}

// CountAsRead says that the next n bytes have reached the program, though they
// are still on loan. Close then has no reason to reset over them.
func (s *Stream) CountAsRead(n int) { s.delivered.Store(int64(n)) }

// Hold runs f unless the stream is closed, and keeps the link's memory meanwhile.
func (s *Stream) Hold(f func()) {
	s.memory.Lock()
	defer s.memory.Unlock()
	if s.memory.users > 0 {
		f()
	}
}
