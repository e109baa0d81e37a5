package pubsub

import (
	"slices"
	"time"
)

// This file shares a receiver's Buffer among its streams. Subscriber.mu is held throughout.
//
// A full Buffer loses nothing by itself. A stream whose next message does not fit drops
// what arrives, asks for nothing, and waits in a queue. When Receive has made room, that
// room is set aside for the stream as its credit, and it asks the publisher again.

// stuckAfter is how long a stream that gets no further may keep room that others wait for.
const stuckAfter = time.Second

type budget struct {
	used    int       // bytes of Buffer: the ready queue, what streams hold, and their credits
	early   int       // those of them in datagrams that came early
	waiting []*stream // in the order of their arrival; each has a need
}

// spare returns what can be given to a stream out of turn. While streams wait, a quarter of
// the Buffer is kept free, so that they resume with room for more than one datagram.
func (s *receiver) spare() int {
	if len(s.waiting) == 0 {
		return s.cfg.Buffer - s.used
	}
	return s.cfg.Buffer - s.cfg.Buffer/4 - s.used - s.waiting[0].need
}

// claim charges the cost of st's next message, or else makes st wait and returns false.
func (s *receiver) claim(st *stream, cost int) bool {
	if st.need > 0 {
		return false
	}
	granted := st.credit >= cost
	s.withdraw(st)
	if !granted && cost > s.spare() {
		st.need = cost
		s.waiting = append(s.waiting, st)
		return false
	}
	s.used += cost
	return true
}

// withdraw takes st out of the queue, and takes back its credit.
func (s *receiver) withdraw(st *stream) {
	if st.need > 0 {
		s.waiting = slices.DeleteFunc(s.waiting, func(other *stream) bool { return other == st })
	}
	s.used -= st.credit
	st.need, st.credit = 0, 0
}

// roomForEarly charges the cost of a datagram that came before its turn, if there is room.
// Such datagrams get half the Buffer at most.
func (s *receiver) roomForEarly(st *stream, cost int) bool {
	spare := s.spare()
	if st.partial != nil { // finishing that message is what makes room for those who wait
		spare = s.cfg.Buffer - s.used
	}
	if cost > spare || s.early+cost > s.cfg.Buffer/2 || len(st.early) >= maxRuns {
		return false
	}
	s.used += cost
	s.early += cost
	return true
}

func (s *receiver) freeEarly(it *item) {
	s.used -= it.cost()
	s.early -= it.cost()
	it.free()
}

// relieve gives the room that there is to the streams that wait.
func (s *receiver) relieve(now time.Duration) {
	for len(s.waiting) > 0 {
		st := s.waiting[0]
		need := st.need
		// When Receive has nothing left, waiting for it would not make more room.
		if s.spare() < 0 && (s.ready.head != nil || !s.evictEarly(need)) {
			return
		}
		s.withdraw(st)
		s.used += need
		st.credit, st.advanced, st.request.due = need, now, now
		s.settle(st, st.next, now)
	}
}

// evictEarly drops early datagrams, which can be asked for again, until need bytes are
// free. If that would not be enough, it drops none and returns false.
func (s *receiver) evictEarly(need int) bool {
	if s.used-s.early+need > s.cfg.Buffer {
		return false
	}
	for _, st := range s.streams {
		for len(st.early) > 0 && s.used+need > s.cfg.Buffer {
			r := st.early.remove(len(st.early) - 1)
			for it := r.pop(); it != nil; it = r.pop() {
				s.freeEarly(it)
			}
			st.overflowed = true
		}
	}
	return true
}

// evictStuck takes room back from a stream that gets no further, if others wait for it. A
// lossless stream keeps its unfinished message, since the publisher may not have all of it.
func (s *receiver) evictStuck(st *stream, now time.Duration) {
	if len(s.waiting) == 0 || st.need > 0 || now-st.advanced < stuckAfter {
		return
	}
	s.withdraw(st)
	if st.partial != nil && !st.protected && s.ready.head == nil {
		s.lose(st, st.nextMessage+1, Overflow)
	}
}
