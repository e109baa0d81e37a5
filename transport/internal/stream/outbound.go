package stream

import (
	"errors"
	"net"
	"sync/atomic"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// outbound is the sending direction.
type outbound struct {
	side

	offset uint64 // the program's bytes, apart from those through side.lane
	put    uint64 // bytes given to the socket or to a resend, ours included
	record []byte // owed to the socket, in front of its next bytes
	// unsealed says that the peer may have seen no end marker before the record, or has
	// a part of it. A FIN in the record's place would then mean that the stream was cut off.
	unsealed bool
	// uncredited says that only the peer's device vouches for the bytes before the record.
	uncredited bool

	// current is the oldest lane that this side has not let go of. The direction
	// moves onto it once, and is unsettled from then until it has left again.
	current   *Lane
	used      bool
	unsettled bool
	cut       cut
	start     uint64 // the ring's position after the cut

	resending atomic.Pointer[resend] // it has the socket until it is done
	ending    link.End               // what CloseWrite or Close has asked for
	fin       chan struct{}          // made by CloseWrite, and closed once its FIN has gone
	refusal   error                  // what the next write gets, after the peer's reset
	finError  error
	drained   chan struct{} // closed for Close once every byte is with the peer or the kernel
	wake      chan struct{} // made with the first lane, and signalled with each reason to stop

	vector, unwritten net.Buffers // kept here so that a vectored write allocates nothing

	buffer []byte // what Reserve lends when it cannot lend the ring
	stall  stall
	_      [64]byte
}

// updateOutbound moves the direction off lanes that are ending, and sends the FIN when it is due.
func (s *Stream) updateOutbound() {
	out := &s.out
	if r := out.resending.Load(); r != nil && isClosed(r.done) {
		if out.resending.Store(nil); r.tookReset && out.refusal == nil {
			out.refusal = syscall.ECONNRESET
		}
	}
	for {
		if out.current == nil {
			if out.current, out.used = s.takeArrival(&out.side), false; out.current == nil {
				break
			}
			if l := out.current; l.bare {
				out.used, out.unsettled = true, true
				s.mount(&out.side, l, l.Send.Position())
			}
		}
		if !s.steer(out.current) {
			break
		}
		s.revealGap(out.current)
		out.noteReset(out.current)
		out.current.letGo(&out.side)
		out.current = nil
	}
	if out.ending&link.Finished != 0 && len(out.record) > 0 && out.unsealed {
		s.startResend(out.record)
		out.record = nil
	}
	if out.unsettled || out.resending.Load() != nil {
		return
	}
	if s.failure.Load() != nil {
		s.socket.Abort() // nothing was resent, so no FIN may overtake the reset that abort is about to send
	}
	if out.ending != endReset {
		s.expose(false)
	}
	if out.fin != nil {
		if out.ending == link.Finished {
			out.finError = s.socket.CloseWrite()
		}
		close(out.fin)
		out.fin = nil
	}
	if out.drained != nil && out.current == nil {
		close(out.drained)
		out.drained = nil
	}
}

// steer sends the end marker that is due in a lane, and settles the direction
// once it is known how much the peer has. It reports whether the lane is down.
func (s *Stream) steer(l *Lane) bool {
	out := &s.out
	end := out.ending
	if end&link.Closed == 0 && l.leaving.Load() {
		end = endLeave
	}
	delivered := false
	if end != 0 {
		s.unmountOut()
		out.used = true
		l.use(func() {
			l.shutOnce(end)
			delivered = l.Delivered()
		})
		if end&link.Closed != 0 {
			s.end(l, errEnded, end == endReset && !l.bare)
		} else {
			s.advance(l)
		}
	}
	down := l.down.Load()
	if out.unsettled && (down || delivered) {
		s.unmountOut()
		s.settle(l, delivered || down && l.delivered, down && l.final&endReset != 0)
	}
	return down
}

// revealGap sends the record at once if a lane has gone down with bytes that were
// acknowledged and never credited. Should the peer's device have died with them,
// the peer then resets the connection, and does not wait for them for ever.
func (s *Stream) revealGap(l *Lane) {
	out := &s.out
	if out.uncredited && len(out.record) > 0 && out.ending == 0 && l.final&endReset == 0 && l.Confirmed() != l.Send.Position() {
		s.startResend(out.record)
		out.record = nil
	}
	out.uncredited = false
}

// noteReset makes writes fail once the peer has reset the connection in a lane.
// The socket's own reset may come later or, if the peer has died on shm, never.
func (out *outbound) noteReset(l *Lane) {
	switch {
	case l.bare || l.final&link.Reset == 0:
	case l.final&link.Finished != 0:
		out.refusal = syscall.EPIPE
	default:
		out.refusal = syscall.ECONNRESET
	}
}

func (s *Stream) unmountOut() {
	if l := s.out.lane; l != nil {
		s.out.offset += s.unmount(&s.out.side, l.Send.Position())
		s.out.stall.stop()
	}
}

// board moves the direction onto a lane with the start of p, and returns how much of p that took.
func (s *Stream) board(l *Lane, p []byte) int {
	out := &s.out
	if l.shared == nil {
		s.expose(true)
	}
	out.used, out.unsettled = true, true
	out.cut = cut{offset: out.offset, socket: out.put, first: p[0]}
	// The ring is empty. Should the peer have corrupted it, the next write finds out.
	header := out.cut.encode()
	_, _ = l.Send.Write(header[:])
	out.start = l.Send.Position()
	s.mount(&out.side, l, out.start)
	n, _ := l.Send.Write(p[:min(len(p), l.Chunk)])
	l.Sent()
	return n
}

// settle ends the direction's use of a lane. It works out from where the stream
// must go on on the socket, and starts a resend if that is not its end.
func (s *Stream) settle(l *Lane, delivered, peerClosed bool) {
	out := &s.out
	out.unsettled = false
	if l.bare || peerClosed || out.ending == endReset || s.failure.Load() != nil {
		return
	}
	from, end := l.Confirmed(), l.Send.Position()
	cutConfirmed := int64(from-out.start) >= 0
	switch {
	case !cutConfirmed:
		from = out.start
	case delivered && l.shared == nil:
		out.uncredited, from = from != end, end
	}
	var owed []byte
	if cutConfirmed {
		owed = out.cut.appendRecord(owed, out.cut.offset+(from-out.start))
	}
	if from == end {
		out.record, out.unsealed = owed, !delivered && l.shared == nil
		return
	}
	owed, err := l.Send.AppendFrom(owed, from)
	if err != nil {
		_ = s.abort(errCorrupt)
		return
	}
	s.startResend(owed)
}

func (s *Stream) startResend(owed []byte) {
	s.expose(true)
	s.out.put += uint64(len(owed))
	r := &resend{pings: make(chan chan struct{}, 1), done: make(chan struct{})}
	s.out.resending.Store(r)
	go s.resend(r, owed)
}

// A resend writes to the socket what a lane may have lost. It has a goroutine of
// its own, since the program may be busy reading, or away.
type resend struct {
	pings chan chan struct{}
	done  chan struct{}
	// tookReset says, once done is closed, that the kernel's one report of a reset went to the resend.
	tookReset bool
}

func (s *Stream) resend(r *resend, owed []byte) {
	for len(owed) > 0 {
		// Interrupts are meant for the program's calls, which leave the socket alone meanwhile.
		_ = s.socket.SetWriteDeadline(noDeadline)
		select {
		case answer := <-r.pings:
			close(answer)
		default:
		}
		n, err := s.socket.Write(owed)
		if owed = owed[n:]; err != nil && !isInterrupt(err) {
			r.tookReset = errors.Is(s.socketFailed(err), syscall.ECONNRESET)
			break
		}
	}
	close(r.done)
	s.notify(&s.out.side)
}

// sync returns once the resend has taken note of every error that it has met so far.
func (r *resend) sync(socket Socket) {
	answer := make(chan struct{})
	select {
	case r.pings <- answer:
	case <-r.done:
		return
	}
	_ = socket.SetWriteDeadline(longAgo)
	select {
	case <-answer:
	case <-r.done:
	}
}
