//go:build linux

package stream

import (
	"bufio"
	"errors"

	"io"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// errSwallow stands for TCP's habit of accepting one write to a peer that has
// closed. Programs rely on it: crypto/tls reports a failed goodbye as an error.
var errSwallow = errors.New("write to a closed peer")

// writable is the condition that a writer waits for.
type writable Stream

func (s *writable) Ready() bool {
	s.Link.Poll()
	n, err := s.Send.Free(s.out.need)
	return n >= s.out.need || err != nil || s.out.stop.Load() != 0 || s.Link.Peer()&^Finished != 0
}

// enterWrite begins a call that sends, which ends any loan.
func (s *Stream) enterWrite() {
	s.out.mu.Lock()
	s.out.lent = false
}

// writeError returns why nothing more can be sent, if so.
func (s *Stream) writeError(stop uint32) error {
	if stop != 0 {
		return firstError(stopError(stop), syscall.EPIPE)
	}
	end := s.Link.Peer()
	if end&^Finished == 0 {
		return nil
	}
	switch {
	case end&^Broken == Finished|Closed && !s.writeFailed:
		return errSwallow
	case end == Broken:
		return s.Link.Err()
	case end&Finished == 0 && !s.writeFailed:
		s.writeFailed = true
		return syscall.ECONNRESET
	}
	return syscall.EPIPE
}

// swallow settles a write of n bytes that met errSwallow.
func (s *Stream) swallow(n int) error {
	s.writeFailed = s.writeFailed || n > 0
	if n > s.Send.Size() {
		return syscall.EPIPE
	}
	return nil
}

// room waits until need bytes are free, and returns how many are. It looks for
// as many as want.
func (s *Stream) room(need, want int) (int, error) {
	for stalled := false; ; stalled = true {
		if err := s.writeError(s.out.stop.Load()); err != nil {
			return 0, err
		}
		free, err := s.Send.Free(want)
		if err != nil {
			return 0, s.corrupt()
		}
		if free >= need {
			return free, nil
		}
		if !stalled {
			s.out.stalls.Add(1)
		}
		// Waiting for a good stretch keeps a full ring from moving in crumbs,
		// with both cursors' cache lines changing hands for each. More than is
		// wanted may never come.
		s.block(&s.out, max(need, min(want, s.Chunk, s.MaxLoan)))
	}
}

// Write is as for [net.Conn].
func (s *Stream) Write(p []byte) (int, error) {
	s.enterWrite()
	n, err := s.write(p)
	s.leave(&s.out)
	return n, err
}

func (s *Stream) write(p []byte) (int, error) {
	for n := 0; ; {
		want := min(len(p)-n, s.Chunk)
		free, err := s.room(min(want, 1), want)
		if err != nil {
			if !errors.Is(err, errSwallow) {
				return n, err
			}
			if err = s.swallow(len(p)); err != nil {
				return n, err
			}
			return len(p), nil
		}
		if want = min(want, free); want > 0 {
			_, _ = s.Send.Write(p[n : n+want]) // cannot fail: there is room
			s.sent()
		}
		if n += want; n == len(p) {
			return n, nil
		}
	}
}

func (s *Stream) sent() {
	s.Link.Sent()
	if !s.awaitsTrim && s.Send.Position()-s.trimmedAt > trimAbove {
		s.scheduleTrim()
	}
}

// Reserve lends n bytes of the send ring.
func (s *Stream) Reserve(n int) ([]byte, error) {
	s.enterWrite()
	defer s.leave(&s.out)
	if n < 0 {
		return nil, bufio.ErrNegativeCount
	}
	if n > s.MaxLoan {
		return nil, bufio.ErrBufferFull
	}
	if _, err := s.room(n, n); err != nil && !errors.Is(err, errSwallow) {
		return nil, err
	}
	p, err := s.Send.Reserve(n)
	if err != nil { // the peer closed on a full ring
		return nil, syscall.EPIPE
	}
	s.out.lent, s.out.need = true, n
	return p, nil
}

// Commit sends the first n reserved bytes. It never waits, so it ignores the deadline.
func (s *Stream) Commit(n int) error {
	s.out.mu.Lock()
	defer s.leave(&s.out)
	reserved := 0
	if s.out.lent {
		reserved, s.out.lent = s.out.need, false
	}
	stop := s.out.stop.Load() &^ stopExpired
	if stop&stopClosed == 0 && (n < 0 || n > reserved) {
		return reason.Commit(n, reserved)
	}
	if err := s.writeError(stop); err != nil {
		if errors.Is(err, errSwallow) {
			return s.swallow(n)
		}
		return err
	}
	if n > 0 {
		_ = s.Send.Commit(n)
		s.sent()
	}
	return nil
}

// Fill lets r, which must not wait for long, read straight into the ring. If
// that is full, it first asks how many bytes r has left, to wait for no more
// room than they need. It keeps the stream's own error apart from r's.
func (s *Stream) Fill(r io.Reader, left func() int64) (n int, writeErr, readErr error) {
	s.enterWrite()
	defer s.leave(&s.out)
	free, err := s.room(0, s.MaxLoan)
	if err == nil && free == 0 {
		want := int(min(left(), int64(s.MaxLoan)))
		if want == 0 {
			return 0, nil, io.EOF
		}
		free, err = s.room(1, want)
	}
	if errors.Is(err, errSwallow) {
		err = syscall.EPIPE
	}
	if err != nil {
		return 0, err, nil
	}
	p, _ := s.Send.Reserve(min(free, s.MaxLoan))
	if n, err = r.Read(p); n > 0 {
		_ = s.Send.Commit(n)
		s.sent()
	}
	return n, nil, err
}
