package stream

import (
	"time"
)

const (
	// tickEvery is the period of a lane's upkeep while it is in use.
	tickEvery = 100 * time.Millisecond
	// quietTickEvery is the period while it only waits to give memory back.
	quietTickEvery = time.Second

	// A send ring gives back its spare pages once trimAbove bytes have left it.
	// Faulting them in again is slow, so a ring that has moved heavyAbove bytes
	// within one tick keeps them for keepFor.
	trimAbove  = 16 << 10
	heavyAbove = 64 << 10
	keepFor    = 2 * time.Second
	// A lane that falls idle gives back even its last page, unless it has just come out of
	// a pause shorter than seldomAfter. One in regular use would only fault it in again.
	seldomAfter = 10 * time.Second

	// bulkRings is how many times its size a ring must move within one tick to be too small.
	bulkRings = 8
)

// upkeep is the state of a lane's timer, which polls the link for failures,
// notes when the lane was last used, and gives back memory. The timer stops when
// there is nothing left to do, and sets stopDormant so that the next call restarts it.
type upkeep struct {
	timer   *time.Timer
	dormant bool
	resumed bool // since the last tick
	regular bool // it has written, and then paused for less than seldomAfter

	read, written uint64 // the cursors at the last tick
	trimmed       uint64 // the peer's cursor at the last trim
	active, heavy time.Time
}

// untilTick makes the timers of all lanes fire together, so that they cost one wake-up.
func untilTick(period time.Duration) time.Duration { return period - (clock()%period+period)%period }

// startUpkeep and stopUpkeep are called with the lane's lock held.
func (l *Lane) startUpkeep() {
	l.upkeep.active = time.Now()
	l.upkeep.timer = time.AfterFunc(untilTick(tickEvery), l.tick)
}

func (l *Lane) stopUpkeep() { l.upkeep.timer.Stop() }

func (s *Stream) resumeUpkeep() {
	l := s.newest()
	s.in.stop.And(^stopDormant)
	s.out.stop.And(^stopDormant)
	l.use(func() {
		if u := &l.upkeep; u.dormant {
			u.dormant, u.resumed = false, true
			u.regular = u.written != 0 && time.Since(u.active) < seldomAfter
			u.timer.Reset(untilTick(tickEvery))
		}
	})
}

// LastUsed returns about when a byte last moved through the lane.
func (l *Lane) LastUsed() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.upkeep.resumed {
		return time.Now()
	}
	return l.upkeep.active
}

func (l *Lane) tick() {
	s, u, now := l.stream, &l.upkeep, time.Now()
	var bulk, trim, unread bool
	l.use(func() {
		l.Poll()
		read, _ := l.Receive.Cursors()
		freed, written := l.Send.Cursors()
		moved := max(read-u.read, written-u.written)
		if moved >= heavyAbove {
			u.heavy = now
		}
		bulk = moved >= bulkRings*uint64(l.Ring)
		u.read, u.written = read, written
		hasSpare := freed-u.trimmed >= trimAbove || !u.heavy.IsZero()
		trim = hasSpare && now.Sub(u.heavy) >= keepFor

		switch {
		case moved > 0:
			u.active, u.resumed = now, false
			u.timer.Reset(untilTick(tickEvery))
		case u.resumed || now.Sub(u.active) < tickEvery: // a call has begun, and may yet move bytes
			u.resumed = false
			u.timer.Reset(untilTick(tickEvery))
		case hasSpare || l.shared != nil && written-freed >= trimAbove:
			u.timer.Reset(untilTick(quietTickEvery))
			fallthrough
		default:
			u.dormant = true
			trim = trim || !hasSpare && !u.regular && freed == written && freed != u.trimmed
			s.in.stop.Or(stopDormant)
			s.out.stop.Or(stopDormant)
			if l.shared == nil || l.terms.Spills { // on shm every end is reported unasked
				l.Watch()
			}
			unread = l.terms.Spills && l.crowded()
		}
	})
	s.advance(l)
	if trim {
		s.trim(l)
	}
	if unread {
		s.relieve(l)
	}
	if bulk && s.owner != nil {
		s.owner.Bulk()
	}
}

// trim gives back the buffers, and the pages of the send ring, that hold nothing.
func (s *Stream) trim(l *Lane) {
	if in := &s.in; in.mu.TryLock() {
		if len(in.held) == 0 && in.exported == nil {
			in.held, in.buffer = nil, nil
		}
		s.leave(&in.side)
	}
	out := &s.out
	if !out.mu.TryLock() {
		return
	}
	defer s.leave(&out.side)
	if out.lent != nil {
		return
	}
	out.buffer = nil
	l.use(func() {
		l.upkeep.trimmed, _ = l.Send.Cursors()
		if l.upkeep.heavy = (time.Time{}); l.shared != nil {
			l.shared.Trim()
		}
	})
}
