package stream

import (
	"io"
	"net"
	"os"
)

// Fill lets r, which must not wait for long, read straight into the send ring or
// a buffer, and sends the result. left returns how many bytes r has, so that Fill
// waits for no more room than they need. It keeps the stream's own error apart from r's.
func (s *Stream) Fill(r io.Reader, left func() int64) (n int, writeErr, readErr error) {
	out := &s.out
	s.enterWrite()
	defer s.leave(&out.side)
	if l := out.lane; l != nil {
		free, err := s.awaitRoom(l, 0, l.Ring/2)
		if err == nil && free == 0 && out.lane == l {
			want := int(min(left(), int64(l.Ring/2)))
			if want == 0 {
				return 0, nil, io.EOF
			}
			free, err = s.awaitRoom(l, 1, want)
		}
		if err != nil || free == 0 {
			return 0, err, nil
		}
		p, _ := l.Send.Reserve(min(free, l.Ring/2))
		if n, err = r.Read(p); n > 0 {
			_ = l.Send.Commit(n)
			s.sent(l)
		}
		return n, nil, err
	}
	if err := s.checkWrite(); err != nil {
		return 0, err, nil
	}
	if size := min(4*minBuffer, s.maxLoan); len(out.buffer) < size {
		out.buffer = make([]byte, size)
	}
	if n, readErr = r.Read(out.buffer); n > 0 {
		n, writeErr = s.write(out.buffer[:n])
	}
	return n, writeErr, readErr
}

// Drain waits for bytes and hands them to w, straight from the ring if they are
// in one. Other reads wait meanwhile, but Close does not. It keeps the stream's
// own error apart from w's.
func (s *Stream) Drain(w io.Writer) (n int, readErr, writeErr error) {
	in := &s.in
	s.enterRead()
	defer s.leave(&in.side)
	if in.lane == nil && len(in.held) == 0 && !in.closed() && len(in.legs) == 0 {
		in.makeRoom(2 * minBuffer) // a copy is worth larger reads
	}
	have, err := s.fill(1)
	if err != nil {
		return 0, readError(err), nil
	}
	if in.lane != nil {
		have = min(have, in.lane.Ring/2)
	}
	p := s.lend(have)
	s.export(func() { n, err = w.Write(p) })
	n = min(max(n, 0), len(p))
	if in.endLoan(); !in.closed() {
		s.consume(n)
	} else {
		in.bytes.Add(uint64(n))
	}
	if err == nil && n < len(p) {
		err = io.ErrShortWrite
	}
	return n, nil, err
}

// export runs f without the receiving side's lock, but keeps other reads out.
func (s *Stream) export(f func()) {
	in := &s.in
	done := make(chan struct{})
	in.exported = done
	s.leave(&in.side)
	defer func() {
		in.mu.Lock()
		in.exported = nil
		close(done)
	}()
	f()
}

// IsPlain reports whether the stream is certain to stay on its socket, with no byte of ours there.
func (s *Stream) IsPlain() bool { return s.socket.Plain() != nil }

// ReadPlain lets f read from the socket of a plain stream, and counts the bytes
// that f reports. It returns false, without calling f, while Peek has bytes buffered.
func (s *Stream) ReadPlain(f func(*net.TCPConn) (int64, error)) (n int64, ok bool, err error) {
	in := &s.in
	s.enterRead()
	defer s.leave(&in.side)
	if len(in.held) > 0 {
		return 0, false, nil
	}
	_ = s.socket.SetReadDeadline(noDeadline) // an old interrupt; a new one shows below
	if err := s.check(&in.side); err != nil {
		return 0, true, err
	}
	s.export(func() { n, err = f(s.socket.Plain()) })
	in.bytes.Add(uint64(n))
	if isInterrupt(err) && in.closed() {
		err = net.ErrClosed
	}
	return n, true, err
}

// WriteDirect lets f write to the socket by means of its own, and counts the
// bytes that f reports. Unless the stream is plain, a change of link may
// interrupt f as a deadline does. It returns false, without calling f, if the
// next bytes do not belong on the socket or must follow bytes of ours.
func (s *Stream) WriteDirect(f func() (int64, error)) (n int64, ok bool, err error) {
	out := &s.out
	s.enterWrite()
	defer s.leave(&out.side)
	if out.resending.Load() != nil {
		return 0, false, nil
	}
	_ = s.socket.SetWriteDeadline(noDeadline) // as in ReadPlain
	if err := s.checkWrite(); err != nil {
		return 0, true, err
	}
	if !s.IsPlain() && (out.put == 0 || out.current != nil || out.awaitsLane() || len(out.record) > 0 || s.failure.Load() != nil) {
		return 0, false, nil
	}
	n, err = f()
	s.wroteToSocket(int(n))
	return n, true, s.writeError(err)
}

// Inspect calls f with up to limit bytes that can be read at once, and with the
// error that would follow them if that is known. With wait it first waits for
// either. It consumes as many bytes as f returns.
func (s *Stream) Inspect(limit int, wait bool, f func(ready []byte, end error) int) error {
	in := &s.in
	s.enterRead()
	defer s.leave(&in.side)
	if err := s.check(&in.side); err != nil {
		return err
	}
	var have int
	var end error
	if wait {
		// Any other error is the stream's end, which the socket reports only once.
		if have, end = s.fill(1); end == net.ErrClosed || end == os.ErrDeadlineExceeded {
			return end
		}
	} else {
		have, end = s.available()
	}
	var ready []byte
	if have > 0 {
		ready = s.lend(min(have, limit, s.maxLoan))
	}
	var n int
	s.export(func() { n = f(ready, readError(end)) })
	if in.endLoan(); !in.closed() && n > 0 {
		s.consume(n)
	}
	return nil
}

// available is fill(1) without the waiting.
func (s *Stream) available() (int, error) {
	in := &s.in
	for len(in.held) == 0 {
		if l := in.lane; l != nil {
			l.Poll()
			exhausted := l.exhausted()
			if n, _ := l.Receive.Buffered(1); n > 0 || !exhausted {
				return n, nil
			}
		}
		if progress, err := s.gather(1, false); !progress {
			return 0, err
		}
	}
	return len(in.held), nil
}
