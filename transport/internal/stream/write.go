package stream

import (
	"net"
	"syscall"

	"github.com/ringlane/ringlane/internal/race"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// writable is the condition that a writer on a lane waits for.
type writable Lane

func (l *writable) Ready() bool {
	out := &l.stream.out
	l.Poll()
	n, err := l.Send.Free(out.need)
	return n >= out.need || err != nil || out.interrupted() || (*Lane)(l).peerEnding()
}

// peerEnding reports whether the peer has given the writer a reason to leave the lane.
func (l *Lane) peerEnding() bool { return l.Peer()&^link.Finished != 0 }

// enterWrite begins a call that sends, which ends any loan.
func (s *Stream) enterWrite() {
	race.Sending()
	s.out.mu.Lock()
	s.out.reclaim()
}

func (out *outbound) reclaim() {
	if out.lent != nil && !out.closed() {
		out.endLoan()
	}
}

// checkWrite returns an error if nothing more can be sent.
func (s *Stream) checkWrite() error {
	if err := s.check(&s.out.side); err != nil {
		return err
	}
	if s.out.stop.Load()&stopShut != 0 {
		return syscall.EPIPE
	}
	return nil
}

// Write is as for [net.Conn].
func (s *Stream) Write(p []byte) (n int, err error) {
	race.Sending()
	out := &s.out
	out.mu.Lock()
	// This is writeRing for the usual case, with no call that it can do without.
	if l := out.lane; l != nil && len(p) > 0 && len(p) <= l.Chunk && out.lent == nil && out.stop.Load() == 0 && (l.calm() || !l.peerEnding()) {
		n, _ = l.Send.Write(p) // what does not fit, or fails, takes the long way
		if n > 0 && (!l.calm() || l.Signals.PeerAsleep[link.In].Load() != 0) {
			s.sent(l)
		}
	}
	if n == 0 || n < len(p) {
		out.reclaim()
		var rest int
		rest, err = s.write(p[n:])
		n += rest
	}
	s.leave(&out.side)
	return n, err
}

func (s *Stream) write(p []byte) (n int, err error) {
	for {
		var step int
		if l := s.out.lane; l != nil {
			step, err = s.writeRing(l, p[n:])
		} else {
			step, err = s.writeOffLane(p[n:], nil)
		}
		if n += step; err != nil || n == len(p) {
			return n, err
		}
	}
}

// WriteBuffers writes all of the buffers, with no other write between them. It
// consumes what it has written.
func (s *Stream) WriteBuffers(v *net.Buffers) (total int64, err error) {
	s.enterWrite()
	defer s.leave(&s.out.side)
	for consumeBuffers(v, 0); len(*v) > 0 && err == nil; {
		var n int
		if l := s.out.lane; l != nil {
			n, err = s.gatherIntoRing(l, *v)
		} else {
			n, err = s.writeOffLane((*v)[0], (*v)[1:])
		}
		consumeBuffers(v, n)
		total += int64(n)
	}
	if total == 0 && err == nil {
		err = s.checkWrite()
	}
	return total, err
}

// consumeBuffers removes n bytes from the front of v, and any empty buffers after them.
func consumeBuffers(v *net.Buffers, n int) {
	for len(*v) > 0 && len((*v)[0]) <= n {
		n -= len((*v)[0])
		(*v)[0], *v = nil, (*v)[1:]
	}
	if n > 0 {
		(*v)[0] = (*v)[0][n:]
	}
}

// writeRing sends the start of p on the mounted lane, or finds that the lane has gone.
func (s *Stream) writeRing(l *Lane, p []byte) (int, error) {
	want := min(len(p), l.Chunk)
	free, err := s.awaitRoom(l, min(want, 1), want)
	if want = min(want, free); want > 0 {
		if len(p) > l.Chunk && l.shared != nil {
			l.shared.Populate(len(p))
		}
		_, _ = l.Send.Write(p[:want]) // cannot fail: there is room
		s.sent(l)
	}
	return want, err
}

// gatherIntoRing is writeRing for several buffers, which it publishes together.
func (s *Stream) gatherIntoRing(l *Lane, v net.Buffers) (int, error) {
	want := 0
	for _, b := range v {
		if want += len(b); want >= l.Chunk {
			want = l.Chunk
			break
		}
	}
	free, err := s.awaitRoom(l, 1, want)
	if want = min(want, free); want > 0 {
		room, _ := l.Send.Reserve(want)
		for i := 0; len(room) > 0; i++ {
			room = room[copy(room, v[i]):]
		}
		_ = l.Send.Commit(want)
		s.sent(l)
	}
	return want, err
}

// sent follows each publication in a lane.
func (s *Stream) sent(l *Lane) {
	l.Sent()
	if l.peerEnding() {
		s.recoverWrite(l)
	}
}

// recoverWrite follows a write into a lane that was ending. On shm the program
// may exit as soon as its call returns, so the bytes go to the socket first.
func (s *Stream) recoverWrite(l *Lane) {
	s.advance(l)
	s.out.stop.Or(stopChanged) // whoever ended the lane may not have told this side yet
	for s.checkWrite() == nil && l.shared != nil && s.out.awaitsLane() {
		<-s.out.wake
	}
}

// awaitsLane reports whether the bytes of the last lane are still to be settled or resent.
func (out *outbound) awaitsLane() bool {
	return out.lane == nil && out.unsettled || out.resending.Load() != nil
}

// awaitRoom waits until need bytes are free in the mounted lane, and returns how
// many are. It looks for as many as want. It returns 0 if the lane has gone.
func (s *Stream) awaitRoom(l *Lane, need, want int) (int, error) {
	out := &s.out
	for stalled := false; ; stalled = true {
		if l.peerEnding() {
			s.advance(l)
			out.stop.Or(stopChanged) // whoever began the end may not have told this side yet
		}
		if out.stop.Load() != 0 {
			if err := s.checkWrite(); err != nil || out.lane != l {
				return 0, err
			}
		}
		free, err := l.Send.Free(want)
		if err != nil {
			return 0, s.abort(errCorrupt)
		}
		if free >= need {
			return free, nil
		}
		if !stalled {
			out.stalls.Add(1)
		}
		// Waiting for a good stretch keeps a full ring from moving in crumbs,
		// with both cursors' cache lines changing hands for each.
		if out.need = max(need, min(want, l.Chunk)); !l.waiters[link.Out].Wait() {
			s.watchStall(l)
			out.sleeps.Add(1)
			l.Sleep(link.Out, (*writable)(l))
		}
	}
}

// writeOffLane takes one step for a write of p and then more, while no lane is
// mounted. It waits for the last lane's bytes, moves onto a new lane, or writes
// to the socket.
func (s *Stream) writeOffLane(p []byte, more net.Buffers) (int, error) {
	out := &s.out
	if err := s.checkWrite(); err != nil || out.lane != nil {
		return 0, err
	}
	if failure := s.failure.Load(); failure != nil {
		return 0, *failure
	}
	if err := out.refusal; err != nil {
		out.refusal = syscall.EPIPE
		return 0, err
	}
	if len(p) == 0 && (out.awaitsLane() || len(out.record) > 0) {
		return 0, nil
	}
	if out.awaitsLane() {
		<-out.wake
		return 0, nil
	}
	if l := out.current; l != nil && !out.used && len(p) > 0 && !l.peerEnding() && l.PeerReady() {
		if len(out.record) > 0 {
			return s.writeSocket(nil, nil)
		}
		n := s.board(l, p)
		if l.peerEnding() {
			s.recoverWrite(l)
		}
		return n, nil
	}
	return s.writeSocket(p, more)
}

// writeSocket writes any record that is owed, then p, then more. It returns how
// many of the program's bytes it wrote, and no error if it was interrupted.
func (s *Stream) writeSocket(p []byte, more net.Buffers) (n int, err error) {
	out := &s.out
	if len(out.record) == 0 && len(more) == 0 {
		n, err = s.socket.Write(p)
	} else {
		out.vector = append(append(out.vector[:0], out.record, p), more...)
		out.unwritten = out.vector
		var written int64
		written, err = s.socket.WriteBuffers(&out.unwritten)
		clear(out.vector)
		ours := min(int(written), len(out.record))
		out.record, out.put, n = out.record[ours:], out.put+uint64(ours), int(written)-ours
		out.unsealed = out.unsealed || ours > 0
	}
	s.wroteToSocket(n)
	return n, s.writeError(err)
}

func (s *Stream) wroteToSocket(n int) {
	s.out.put, s.out.offset = s.out.put+uint64(n), s.out.offset+uint64(n)
	s.out.bytes.Add(uint64(n))
	s.worked(n)
}

func (s *Stream) writeError(err error) error {
	switch {
	case err == nil:
		return nil
	case isInterrupt(err):
		_ = s.socket.SetWriteDeadline(noDeadline) // before the caller looks at why
		return s.checkWrite()
	}
	return s.socketFailed(err)
}

// Reserve lends n bytes to fill and commit: of the send ring if it can, and otherwise of a buffer.
func (s *Stream) Reserve(n int) ([]byte, error) {
	out := &s.out
	s.enterWrite()
	defer s.leave(&out.side)
	if err := s.checkLoan(n); err != nil {
		return nil, err
	}
	if l := out.lane; l != nil && n <= l.Ring/2 {
		if _, err := s.awaitRoom(l, n, n); err != nil {
			return nil, err
		}
		if out.lane == l {
			out.lent, _ = l.Send.Reserve(n) // cannot fail: there is room
			out.lender = l
			return out.lent, nil
		}
	}
	if err := s.checkWrite(); err != nil {
		return nil, err
	}
	if len(out.buffer) < n || out.buffer == nil {
		out.buffer = make([]byte, min(max(2*n, minBuffer), s.maxLoan))
	}
	out.lent = out.buffer[:n:n]
	return out.lent, nil
}

// Commit sends the first n reserved bytes. If they are in the ring it never
// waits, and so ignores the deadline. Otherwise it is a Write.
func (s *Stream) Commit(n int) error {
	race.Sending()
	out := &s.out
	out.mu.Lock()
	defer s.leave(&out.side)
	defer out.endLoan()
	switch {
	case out.closed():
		return net.ErrClosed
	case n < 0 || n > len(out.lent):
		return reason.Commit(n, len(out.lent))
	case n == 0:
		return nil
	}
	if l := out.lender; l != nil && l == out.lane && out.stop.Load()&(stopShut|stopChanged) == 0 && !l.peerEnding() {
		_ = l.Send.Commit(n)
		out.endLoan()
		if s.sent(l); out.stop.Load()&stopDormant != 0 {
			s.resumeUpkeep()
		}
		return nil
	}
	p := out.lent[:n]
	if out.lender != nil {
		p = append([]byte(nil), p...) // writing may reuse the ring, or free it
		out.endLoan()
	}
	_, err := s.write(p)
	return err
}
