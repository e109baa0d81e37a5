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

	// bulkRings is how many times its size a ring must move within one tick to be too small.
	bulkRings = 8

	// stoppedAfter is how long a writer waits for a reader that frees no room.
	stoppedAfter = 200 * time.Millisecond
	// maxSpill is the most that a blocked writer takes out of its own receive
	// ring. TCP's receive buffer grows to 6 MiB by default.
	maxSpill = 8 << 20
	// spillAfter is how long it waits before it does.
	spillAfter = time.Millisecond
)

// upkeep is the state of a lane's timer, which polls the link for failures,
// notes when the lane was last used, and gives back memory. The timer stops when
// there is nothing left to do, and sets stopDormant so that the next call restarts it.
type upkeep struct {
	timer   *time.Timer
	dormant bool
	resumed bool // since the last tick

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
	var bulk, trim bool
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
			s.in.stop.Or(stopDormant)
			s.out.stop.Or(stopDormant)
			l.Watch()
		}
	})
	s.advance(l)
	if trim {
		s.trim(l)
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

// A stall is a writer's wait for room in a lane. It may span several calls.
type stall struct {
	freed uint64 // the peer's cursor when it began
	since time.Time
	timer *time.Timer
}

func (st *stall) stop() {
	if st.since = (time.Time{}); st.timer != nil {
		st.timer.Stop()
	}
}

// watchStall comes before a writer sleeps on a full ring. A socket would have
// taken megabytes more, and programs count on that, so the writer must not wait
// for ever: it wakes on a timer, and comes here again.
func (s *Stream) watchStall(l *Lane) {
	st, now := &s.out.stall, time.Now()
	if freed, _ := l.Send.Cursors(); freed != st.freed || st.since.IsZero() {
		st.freed, st.since = freed, now
	}
	waited := now.Sub(st.since)
	pause := min(max(waited/2, spillAfter), quietTickEvery)
	switch {
	case waited >= spillAfter && s.spill(l):
		pause = spillAfter / 4
	case waited >= stoppedAfter && !l.terms.Fixed:
		l.Leave(errPeerStopped)
		return
	}
	if st.timer == nil {
		st.timer = time.AfterFunc(pause, func() { s.notify(&s.out.side) })
	} else {
		st.timer.Reset(pause)
	}
}

// spill moves the bytes of a crowded receive ring to the heap, and reports
// whether there were any. The peer may be blocked in a write of its own, and
// will read only once that has finished.
func (s *Stream) spill(l *Lane) (spilled bool) {
	in := &s.in
	if l.Receive.Len() < l.Ring/2 || !in.mu.TryLock() {
		return false
	}
	defer s.leave(&in.side)
	// Nothing may move under a loan, unless that is a copy.
	if len(in.lent) > 0 && (in.small == nil || &in.lent[0] != &in.small[0]) || in.exported != nil || in.closed() {
		return false
	}
	for len(in.held) < maxSpill {
		// Asking for more than the ring can lend makes gather copy. An error stays for the next read.
		// If it mounts a lane instead, that is a newer and larger one, and l is down.
		if progress, _ := s.gather(len(in.held)+l.Ring, false); !progress || in.lane != nil {
			break
		}
		spilled = true
	}
	return spilled
}
