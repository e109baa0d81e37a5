package stream

import (
	"io"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// inbound is the receiving direction. The stream is the socket's bytes, with a
// leg put in at each cut.
type inbound struct {
	side

	legs  []*leg // in order; only the last can be up, or lack its cut
	got   uint64 // the offset of the next byte to fetch, apart from those through side.lane
	next  uint64 // the offset of the socket's next byte; less than got during a resend
	taken uint64 // bytes used from the socket, ours included
	early []byte // read from the socket, and not yet used
	ended error  // what the socket gave after early

	held     []byte       // fetched, and not yet consumed; it lies within buffer
	heldLen  atomic.Int64 // len(held), for callers that do not hold mu
	buffer   []byte
	relieved bool          // see [Stream.relieve]
	first    [1]byte       // stands in for buffer until there is one
	small    []byte        // the copy that a small Peek lends
	exported chan struct{} // non-nil while a copy uses the side without its lock
	lastLook struct{ read, written uint64 }
	_        [64]byte // the two sides run on different cores
}

// A leg is the part of the stream that came through one lane.
type leg struct {
	lane *Lane // nil once its ring has been read to the end
	cut
	known     bool // the cut has arrived
	entered   bool // the reader has reached it
	complete  bool // the ring is known to hold all that the peer wrote there
	stopWatch func()
}

// updateInbound takes in new lanes and their cuts, and lets go of lanes that are used up.
func (s *Stream) updateInbound() {
	in := &s.in
	for l := s.takeArrival(&in.side); l != nil; l = s.takeArrival(&in.side) {
		in.legs = append(in.legs, &leg{lane: l, known: l.bare})
	}
	s.learnCuts()
	for _, g := range in.legs {
		if g.known && g.lane != nil && g.lane.down.Load() {
			s.finishLeg(g)
		}
	}
}

// learnCuts reads the cuts that have arrived, and reports whether there were
// any. It drops the legs of lanes that have ended without one.
func (s *Stream) learnCuts() (learnt bool) {
	s.in.legs = slices.DeleteFunc(s.in.legs, func(g *leg) bool {
		if g.known {
			return false
		}
		l := g.lane
		l.Poll()
		over := l.exhausted()
		var b [cutSize]byte
		if n, err := l.Receive.Buffered(cutSize); n < cutSize {
			if over = over || err != nil; over {
				l.letGo(&s.in.side)
			}
			if err != nil {
				_ = s.abort(errCorrupt)
			}
			return over
		}
		_, _ = l.Receive.Read(b[:]) // cannot fail: the bytes are there
		l.Hurry()                   // from now on the writer may leave with a resume record
		g.cut, g.known, learnt = parseCut(&b), true, true
		return false
	})
	return learnt
}

// exhausted reports whether the receive ring will get no more bytes. Callers
// ask before they look at the ring, whose cursor is final by then.
func (l *Lane) exhausted() bool { return l.down.Load() || l.Peer()&link.Finished != 0 }

// finishLeg lets go of the leg's lane if its ring has been read to the end.
func (s *Stream) finishLeg(g *leg) bool {
	l := g.lane
	if !l.exhausted() {
		return false
	}
	if n, _ := l.Receive.Buffered(1); n > 0 {
		return false
	}
	g.complete = l.shared != nil || l.bare || l.Peer()&link.Finished != 0
	s.dropLane(g)
	return true
}

func (s *Stream) dropLane(g *leg) {
	if s.in.lane == g.lane {
		s.unmountIn()
	}
	if g.stopWatch != nil {
		g.stopWatch()
	}
	g.lane.letGo(&s.in.side)
	g.lane = nil
}

func (s *Stream) unmountIn() {
	if l := s.in.lane; l != nil {
		s.in.got += s.unmount(&s.in.side, l.Receive.Position())
	}
}

func (in *inbound) dropFirstLeg() { in.legs = slices.Delete(in.legs, 0, 1) }

// fetch finds the stream's next bytes. If they are on the socket it reads some
// into p. If they are, or will be, in a lane it returns that. Unless it may wait,
// it returns nothing at all when the socket has no bytes. No lane is mounted.
func (s *Stream) fetch(p []byte, wait bool) (int, *Lane, error) {
	in := &s.in
	for {
		if !wait {
			s.update(&in.side)
		} else if err := s.check(&in.side); err != nil {
			return 0, nil, err
		}
		room, beforeCut := p, false
		if len(in.legs) > 0 && in.legs[0].known {
			g := in.legs[0]
			if beforeCut = in.taken < g.socket; !beforeCut {
				l, progress, err := s.follow(g, wait)
				if !progress {
					return 0, l, err
				}
				continue
			}
			room = p[:min(uint64(len(p)), g.socket-in.taken)]
		}

		n, again, err := s.takeFromSocket(room, wait)
		repeated := int(min(uint64(n), in.got-in.next))
		in.taken, in.next = in.taken+uint64(n), in.next+uint64(n)
		switch {
		case n > repeated:
			if in.got = in.next; repeated > 0 {
				copy(p, p[repeated:n])
			}
			return n - repeated, nil, nil
		case err == io.EOF && (beforeCut || in.next != in.got):
			return 0, nil, errCutOff
		case n == 0 && !again:
			return 0, nil, err
		}
	}
}

// follow takes a step through a leg whose cut the socket has reached. It reports
// whether there was progress; if not, the lane and the error are those of fetch.
func (s *Stream) follow(g *leg, wait bool) (_ *Lane, progress bool, _ error) {
	in := &s.in
	switch {
	case in.taken > g.socket:
		// The cut came late. The writer has left the lane, and its bytes have simply resumed.
		// If it left by CloseWrite, the lane still serves the other direction.
		if l := g.lane; l != nil {
			go s.socketSpoke(l)
			s.dropLane(g)
		}
		in.dropFirstLeg()
	case !g.entered:
		if in.next != g.offset || in.got != g.offset {
			return nil, false, s.abort(errOffset)
		}
		g.entered = true
		s.watchSocket(g)
	case g.lane != nil:
		if l := g.lane; !s.finishLeg(g) {
			return l, false, nil
		}
	default:
		progress, err := s.resume(g, wait)
		return nil, progress, err
	}
	return nil, true, nil
}

// watchSocket makes sure that a reader on the leg's lane hears of a writer that has lost it.
func (s *Stream) watchSocket(g *leg) {
	l := g.lane
	if l == nil || l.down.Load() {
		return
	}
	spoke := func() { go s.socketSpoke(l) }
	if len(s.in.early) > 0 || s.in.ended != nil {
		spoke()
		return
	}
	var err error
	if g.stopWatch, err = s.socket.Watch(spoke); err != nil {
		s.abandon(l, err)
	}
}

// resume reads from the socket at which offset the stream goes on after a leg.
func (s *Stream) resume(g *leg, wait bool) (progress bool, err error) {
	in := &s.in
	offset, size, ok := g.parseResume(in.early)
	if !ok {
		var b [recordSize]byte
		n, err := s.readSocket(b[len(in.early):], wait)
		if err == io.EOF && (!g.complete || len(in.early) > 0) {
			err = errCutOff
		}
		in.early = append(in.early, b[len(in.early):][:n]...)
		return err == nil && (n > 0 || s.mayWait(wait)), s.shutError(n, wait, err)
	}
	if offset < g.offset || offset > in.got {
		return false, s.abort(errOffset)
	}
	in.early, in.taken, in.next = in.early[size:], in.taken+uint64(size), offset
	in.dropFirstLeg()
	return true, nil
}

// takeFromSocket returns the socket's next bytes, or asks its caller to look at the legs again.
func (s *Stream) takeFromSocket(p []byte, wait bool) (n int, again bool, err error) {
	in := &s.in
	if len(in.early) > 0 {
		n = copy(p, in.early)
		if in.early = in.early[n:]; len(in.early) == 0 {
			in.early = nil
		}
		return n, false, nil
	}
	n, err = s.readSocket(p, wait)
	// On shm a writer may leave a lane before the reader has seen its cut. What
	// it then writes to the socket must not be taken for the bytes before the cut.
	if in.stop.Load()&stopChanged != 0 || len(in.legs) > 0 && !in.legs[0].known {
		s.updateInbound()
		if len(in.legs) > 0 && in.legs[0].known {
			in.early = slices.Clone(p[:n])
			return 0, true, nil
		}
	}
	return n, n == 0 && err == nil && s.mayWait(wait), s.shutError(n, wait, err)
}

// mayWait reports whether a read may wait on the socket.
func (s *Stream) mayWait(wait bool) bool { return wait && s.in.stop.Load()&stopShut == 0 }

// shutError turns a read that found nothing after CloseRead into the end.
func (s *Stream) shutError(n int, wait bool, err error) error {
	if n == 0 && err == nil && wait && !s.mayWait(wait) {
		return errShut
	}
	return err
}

// readSocket reads once. It returns 0 and no error if it was interrupted, or
// would have had to wait and may not.
func (s *Stream) readSocket(p []byte, wait bool) (n int, err error) {
	in := &s.in
	if failure := s.failure.Load(); failure != nil {
		return 0, *failure
	}
	if in.ended != nil {
		return 0, in.ended
	}
	if s.mayWait(wait) {
		n, err = s.socket.Read(p)
	} else {
		n, err = s.socket.TryRead(p)
	}
	switch {
	case err == nil:
		if n > 0 {
			s.worked(n)
		}
		return n, nil
	case isInterrupt(err):
		_ = s.socket.SetReadDeadline(noDeadline) // before the caller looks at why
		return 0, nil
	case err != io.EOF:
		err = s.socketFailed(err)
	case s.hadLane.Load():
		err = s.endOrReset()
	}
	if s.hadLane.Load() {
		in.ended = err
	}
	return 0, err
}

// endOrReset says what the socket's end means for a stream that has had a lane.
func (s *Stream) endOrReset() error {
	// A resend in the background may have been the one to hear of a reset.
	if r := s.out.resending.Load(); r != nil {
		r.sync(s.socket)
	}
	// A peer that has died on shm may have left bytes unread.
	if l := s.newest(); l != nil {
		s.advance(l)
	}
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	if s.wasReset.Load() {
		return syscall.ECONNRESET
	}
	return io.EOF
}
