package stream

import (
	"bufio"
	"errors"
	"io"
	"net"
	"time"

	"github.com/ringlane/ringlane/internal/race"
	"github.com/ringlane/ringlane/transport/internal/link"
)

const (
	// minBuffer is the first size of a buffer on the heap.
	minBuffer = 16 << 10
	// maxSmallPeek is the most that Peek copies out of a ring. Such a copy costs
	// next to nothing, and a program that never ends its loan keeps no page of the ring.
	maxSmallPeek = 512
	// trickle is the batch of bytes below which a reader is on its writer's heels. It
	// then pauses once, and again for each pauseStep bytes in the batch, up to maxPauses.
	trickle   = 16 << 10
	pauseStep = 256
	maxPauses = 4
)

var (
	noDeadline time.Time
	// errShut ends a read that would have waited after CloseRead. The program sees io.EOF.
	errShut = errors.New("the receiving half is closed")
)

// readable is the condition that a reader on a lane waits for.
type readable Lane

func (l *readable) Ready() bool {
	in := &l.stream.in
	calm := (*Lane)(l).calm()
	if !calm {
		l.Poll()
	}
	n, err := l.Receive.Buffered(in.need)
	return n >= in.need || err != nil || in.interrupted() || !calm && l.Peer() != 0
}

// enterRead begins a call that receives, which ends any loan.
func (s *Stream) enterRead() {
	s.in.mu.Lock()
	if s.in.lent != nil || s.in.exported != nil {
		s.reclaimRead()
	}
}

func (s *Stream) reclaimRead() {
	in := &s.in
	for in.exported != nil && !in.closed() {
		done := in.exported
		s.leave(&in.side)
		<-done
		in.mu.Lock()
	}
	if !in.closed() {
		in.endLoan()
	}
}

func readError(err error) error {
	if err == errShut {
		return io.EOF
	}
	return err
}

// Read is as for [net.Conn].
func (s *Stream) Read(p []byte) (n int, err error) {
	s.enterRead()
	n, err = s.read(p)
	race.Received()
	s.leave(&s.in.side)
	return n, err
}

func (s *Stream) read(p []byte) (int, error) {
	in := &s.in
	if len(p) == 0 {
		if in.closed() {
			return 0, net.ErrClosed
		}
		return 0, nil
	}
	for {
		if l := in.lane; l != nil {
			have, err := s.awaitRing(l, 1)
			if have > 0 {
				n, _ := l.Receive.Read(p) // cannot fail: the bytes are there
				if l.Signals == nil || l.Signals.PeerAsleep[link.Out].Load() != 0 {
					l.Consumed()
				}
				return n, nil
			}
			if err != nil {
				return 0, readError(err)
			}
		}
		if len(in.held) > 0 {
			if err := s.check(&in.side); err != nil {
				return 0, err
			}
			n := copy(p, in.held)
			s.consume(n)
			return n, nil
		}
		n, l, err := s.fetch(p, true)
		if l == nil {
			in.bytes.Add(uint64(n))
			return n, readError(err)
		}
		s.mount(&in.side, l, l.Receive.Position())
	}
}

// awaitRing waits until the mounted lane has need bytes, and returns how many it
// has. If they will never come through this lane, it unmounts it and returns 0.
func (s *Stream) awaitRing(l *Lane, need int) (int, error) {
	in := &s.in
	if in.stop.Load() == 0 {
		if n, _ := l.Receive.Buffered(0); n >= need {
			return n, nil
		}
		if l.shared != nil {
			s.hangBack(l)
		}
	}
	for {
		if err := s.check(&in.side); err != nil || in.lane != l {
			return 0, err
		}
		if n, _ := l.Receive.Buffered(need); n >= need {
			return n, nil
		}
		l.Poll()
		peer := l.Peer()
		if peer&^link.Finished != 0 {
			s.advance(l)
		}
		exhausted := peer&link.Finished != 0 || l.down.Load()
		switch n, err := l.Receive.Buffered(need); {
		case err != nil:
			return 0, s.abort(errCorrupt)
		case n >= need:
			return n, nil
		case exhausted:
			s.unmountIn()
			return 0, nil
		case in.stop.Load()&stopShut != 0:
			return 0, errShut
		}
		if in.need = need; !l.waiters[link.In].Wait() {
			in.sleeps.Add(1)
			l.Sleep(link.In, (*readable)(l))
		}
	}
}

// hangBack comes before a load of the writer's cursor. Each load takes that
// cache line from the writer, and stalls its next write. So a reader that is
// getting small batches, and not answering them, lets the next one grow. The
// pause follows the last batch, so only a writer that is running flat out gets a long one.
func (s *Stream) hangBack(l *Lane) {
	last := &s.in.lastLook
	read, written := l.Receive.Position(), l.Send.Published()
	if written == last.written && read-last.read < trickle {
		for range min(1+(read-last.read)/pauseStep, maxPauses) {
			l.waiters[link.In].HangBack()
		}
	}
	last.read, last.written = read, written
}

// fill waits until need bytes lie in one piece, in the mounted lane's ring or in
// held. It returns how many do, and an error if that is fewer.
func (s *Stream) fill(need int) (int, error) {
	in := &s.in
	for {
		if l := in.lane; l != nil && need <= l.Ring/2 {
			have, err := s.awaitRing(l, need)
			if have >= need && in.lane != nil {
				return have, nil
			}
			if err != nil && (in.lane == nil || in.closed()) {
				return 0, err
			}
			if err != nil {
				have, _ = l.Receive.Buffered(need)
				return have, err
			}
		}
		if err := s.check(&in.side); err != nil || len(in.held) >= need {
			return len(in.held), err
		}
		if _, err := s.gather(need, true); err != nil {
			return len(in.held), err
		}
	}
}

// gather takes one step towards having need bytes in one piece: it mounts a lane
// that can lend them, or adds to held. It reports whether it did either.
func (s *Stream) gather(need int, wait bool) (progress bool, err error) {
	in := &s.in
	s.unmountIn()
	// A lane needs no buffer, so one is made only for bytes that have come.
	room := in.first[:]
	if len(in.legs) == 0 || len(in.held) > 0 || in.buffer != nil {
		room = in.makeRoom(need)
	}
	n, l, err := s.fetch(room, wait)
	if l == nil {
		if n > 0 && in.buffer == nil {
			in.makeRoom(need)[0] = in.first[0]
		}
		in.hold(n)
		return n > 0, err
	}
	have, corrupt := l.Receive.Buffered(need)
	if corrupt != nil {
		return false, s.abort(errCorrupt)
	}
	if len(in.held) == 0 && need <= l.Ring/2 && (have >= need || !l.exhausted()) {
		s.mount(&in.side, l, l.Receive.Position())
		return true, nil
	}
	if have == 0 && wait {
		s.mount(&in.side, l, l.Receive.Position())
		have, err = s.awaitRing(l, 1)
		if s.unmountIn(); have == 0 {
			return true, err
		}
	}
	// Taking no more than is needed lets later loans come from the ring again.
	n, _ = l.Receive.Read(in.makeRoom(need)[:need-len(in.held)])
	l.Consumed()
	in.got += uint64(n)
	in.hold(n)
	return n > 0, nil
}

// makeRoom returns the free space after held, which is enough to make it need bytes long.
func (in *inbound) makeRoom(need int) []byte {
	if cap(in.held) < need || len(in.held) == 0 {
		if len(in.buffer) < need {
			in.buffer = make([]byte, max(2*need, minBuffer))
		}
		in.held = in.buffer[:copy(in.buffer, in.held)]
	}
	return in.held[len(in.held):cap(in.held)]
}

// hold adds to held the n bytes after it.
func (in *inbound) hold(n int) {
	in.held = in.held[:len(in.held)+n]
	in.heldLen.Store(int64(len(in.held)))
}

// consume releases n bytes that fill has found.
func (s *Stream) consume(n int) {
	in := &s.in
	if l := in.lane; l != nil {
		_ = l.Receive.Discard(n)
		l.Consumed()
		return
	}
	in.held = in.held[n:]
	if len(in.held) == 0 {
		if in.endRelief(); len(in.buffer) > max(2*s.maxLoan, minBuffer) {
			in.held, in.buffer = nil, nil
		}
	}
	in.heldLen.Store(int64(len(in.held)))
	in.bytes.Add(uint64(n))
}

// lend starts a loan of n bytes that fill has found.
func (s *Stream) lend(n int) []byte {
	race.Received()
	in := &s.in
	l := in.lane
	if l == nil {
		in.lent = in.held[:n:n]
		return in.lent
	}
	if l.shared != nil {
		l.shared.Lent(l.Receive.Position() + uint64(n))
	}
	p, _ := l.Receive.Peek(n)
	if n > maxSmallPeek {
		in.lent, in.lender = p, l
		return p
	}
	if in.small == nil {
		in.small = make([]byte, maxSmallPeek)
	}
	in.lent = in.small[:copy(in.small, p):n]
	return in.lent
}

// Peek lends the next n bytes. If it returns fewer, it also returns why.
func (s *Stream) Peek(n int) ([]byte, error) {
	s.enterRead()
	defer s.leave(&s.in.side)
	if err := s.checkLoan(n); err != nil {
		return nil, err
	}
	if err := s.check(&s.in.side); err != nil {
		return nil, err
	}
	have, err := s.fill(n)
	if s.in.closed() {
		return nil, net.ErrClosed
	}
	if have == 0 || n == 0 || have >= n && err != nil {
		return nil, readError(err)
	}
	if have >= n {
		return s.lend(n), nil
	}
	// A caller that gets an error rarely ends its loan, so this one is a copy.
	p := append([]byte(nil), s.lend(have)...)
	s.in.endLoan()
	return p[:have:have], readError(err)
}

func (s *Stream) checkLoan(n int) error {
	switch {
	case n < 0:
		return bufio.ErrNegativeCount
	case n > s.maxLoan:
		return bufio.ErrBufferFull
	}
	return nil
}

// Discard skips n bytes. The deadline applies only if it has to wait for them,
// so that bytes once peeked can always be consumed.
func (s *Stream) Discard(n int) (int, error) {
	in := &s.in
	s.enterRead()
	defer s.leave(&in.side)
	if in.closed() {
		if in.exported == nil {
			in.endLoan()
		}
		return 0, net.ErrClosed
	}
	if n < 0 {
		return 0, bufio.ErrNegativeCount
	}
	for left := n; left > 0; {
		have := len(in.held)
		if in.lane != nil {
			have, _ = in.lane.Receive.Buffered(1)
		}
		if have == 0 {
			var err error
			if have, err = s.fill(1); err != nil {
				return n - left, readError(err)
			}
		}
		have = min(have, left)
		s.consume(have)
		race.Received()
		left -= have
	}
	return n, nil
}

// Buffered returns how many bytes are known to be readable without waiting.
func (s *Stream) Buffered() int {
	in := &s.in
	if !in.mu.TryLock() { // a call in progress takes what there is
		return int(in.heldLen.Load())
	}
	defer s.leave(&in.side)
	if in.closed() {
		return 0
	}
	if in.lane == nil && len(in.held) == 0 && in.exported == nil && s.Link() != link.TCP {
		_, _ = s.gather(1, false) // an error stays for the next read
	}
	if l := in.lane; l != nil {
		l.Poll()
		return l.Receive.Len()
	}
	return len(in.held)
}
