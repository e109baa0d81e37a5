//go:build linux

package stream

import (
	"bufio"
	"io"
	"net"
	"syscall"
)

// readable is the condition that a reader waits for.
type readable Stream

func (s *readable) Ready() bool {
	s.Link.Poll()
	n, err := s.Receive.Buffered(s.in.need)
	return n >= s.in.need || err != nil || s.in.stop.Load() != 0 || s.Link.Peer() != 0
}

// enterRead begins a call that receives, which ends any loan.
func (s *Stream) enterRead() {
	s.in.mu.Lock()
	s.in.lent = false
}

// fill waits for need bytes. It returns how many there are, and an error if
// that is fewer.
func (s *Stream) fill(need int) (int, error) {
	if err := stopError(s.in.stop.Load()); err != nil {
		return 0, err
	}
	if n, _ := s.Receive.Buffered(0); n >= need {
		return n, nil
	}
	s.hangBack()
	for n, _ := s.Receive.Buffered(need); n < need; n, _ = s.Receive.Buffered(need) {
		s.Link.Poll()
		// The peer's end is loaded before its cursor, which is final by then.
		stop, end := s.in.stop.Load(), s.Link.Peer()
		n, err := s.Receive.Buffered(need)
		switch {
		case err != nil:
			return 0, s.corrupt()
		case n >= need:
			return n, nil
		case stop&^stopShut != 0:
			return n, stopError(stop)
		case stop != 0, end&Finished != 0:
			return n, io.EOF
		case end&Broken != 0:
			return n, s.Link.Err()
		case end != 0:
			return n, syscall.ECONNRESET
		}
		s.block(&s.in, need)
	}
	return s.Receive.Buffered(need)
}

// trickle is the batch of bytes below which a reader is on its writer's heels.
const trickle = 2 << 10

// hangBack comes before a look at the writer's cursor. Each look takes that
// cache line from the writer, and stalls its next write. So a reader that is
// getting small batches, and not answering them, lets the next one grow.
func (s *Stream) hangBack() {
	read, written := s.Receive.Position(), s.Send.Published()
	if s.SharedCursors && written == s.lastLook.written && read-s.lastLook.read < trickle {
		s.in.waiter.HangBack()
	}
	s.lastLook.read, s.lastLook.written = read, written
}

// Read is as for [net.Conn].
func (s *Stream) Read(p []byte) (n int, err error) {
	s.enterRead()
	if len(p) == 0 {
		err = stopError(s.in.stop.Load() & stopClosed)
	} else if _, err = s.fill(1); err == nil {
		n, _ = s.Receive.Read(p) // cannot fail: fill has seen the bytes
		s.Link.Consumed()
	}
	s.leave(&s.in)
	return n, err
}

// Buffered returns how many bytes can be read without waiting.
func (s *Stream) Buffered() int {
	s.memory.Lock()
	defer s.memory.Unlock()
	if s.in.stop.Load()&stopClosed != 0 {
		return 0
	}
	s.Link.Poll()
	return s.Receive.Len()
}

// Peek lends the next n bytes. With fewer, it also returns why.
func (s *Stream) Peek(n int) ([]byte, error) {
	s.enterRead()
	defer s.leave(&s.in)
	if n < 0 {
		return nil, bufio.ErrNegativeCount
	}
	if n > s.MaxLoan {
		return nil, bufio.ErrBufferFull
	}
	have, err := s.fill(n)
	if n = min(n, have); n == 0 || s.in.stop.Load()&stopClosed != 0 {
		return nil, firstError(err, stopError(s.in.stop.Load()&stopClosed))
	}
	p, _ := s.Receive.Peek(n)
	s.in.lent = true
	return p, err
}

func firstError(a, b error) error {
	if a != nil {
		return a
	}
	return b
}

// Discard skips n bytes. The deadline applies only if it has to wait for them,
// so that bytes once peeked can always be consumed.
func (s *Stream) Discard(n int) (int, error) {
	s.enterRead()
	defer s.leave(&s.in)
	if n < 0 {
		return 0, bufio.ErrNegativeCount
	}
	if s.in.stop.Load()&stopClosed != 0 {
		return 0, net.ErrClosed
	}
	for left := n; left > 0; {
		have, _ := s.Receive.Buffered(1)
		if have == 0 {
			var err error
			if have, err = s.fill(1); err != nil {
				return n - left, err
			}
		}
		have = min(have, left)
		s.consume(have)
		left -= have
	}
	return n, nil
}

// consume releases n bytes that are known to be there.
func (s *Stream) consume(n int) {
	_ = s.Receive.Discard(n)
	s.Link.Consumed()
}

// Drain waits for bytes and hands them to w straight from the ring. Other
// reads wait meanwhile, but Close does not. It keeps the stream's own error
// apart from w's.
func (s *Stream) Drain(w io.Writer) (n int, readErr, writeErr error) {
	s.enterRead()
	defer s.leave(&s.in)
	have, err := s.fill(1)
	if err != nil {
		return 0, err, nil
	}
	p, _ := s.Receive.Peek(min(have, s.MaxLoan))
	// Whoever gets the bytes may answer, and have the stream closed, before Write returns.
	s.CountAsRead(len(p))
	n, err = w.Write(p)
	s.consume(n)
	s.CountAsRead(0)
	return n, nil, err
}
