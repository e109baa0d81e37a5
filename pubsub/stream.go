package pubsub

import (
	"net"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// stream is what a receiver knows of one run of one publisher. Subscriber.mu
// guards it, and is held throughout this file. Times are the subscriber's age.
type stream struct {
	id, name  uint64
	from      peer
	addr      net.Addr
	tracks    bool // the publisher wants reports; the first release does not
	protected bool // it waits for us

	// Datagrams before next have been dealt with, and those before end are known to
	// exist. Every message before nextMessage has been queued, filtered or counted
	// as lost, exactly once; those before endMessage are known to exist.
	next, end               uint64
	nextMessage, endMessage uint64
	floor                   uint64 // datagrams before this that are not held will never come

	early    runs   // datagrams from next on
	partial  *item  // message nextMessage, as far as its fragments have come
	unwanted uint64 // 1 more than the number of the latest long message on another topic
	size     int    // the cost of the largest datagram lately

	// See buffer.go.
	need, credit int
	overflowed   bool // something that is still missing was dropped for want of room

	queued   int           // items in the ready queue or under the cursor
	enqueued uint64        // messages that have gone into the ready queue
	taken    atomic.Uint64 // those of them that Receive has dealt with

	cause    Cause      // of the latest skip, for when its size becomes known
	lastLoss *LossError // the stream's last queued item, if that is a loss

	started  time.Duration // when the run began, late by the least delay of its datagrams
	heard    time.Duration // the last datagram
	advanced time.Duration // the last time that next moved, or nothing was missing
	joinAge  time.Duration // if not 0, the stream is held until Start tells where it stood at this age
	request  request
	report   reporting
	tally    tally

	replaying bool // it has yet to find its oldest message, and what has expired until then is no loss
	closing   bool // the publisher has said where the stream ends, or has been replaced
	silent    bool // it has timed out since it was last heard
	restarted bool // Receive has yet to say so; only Receive touches this once items are queued
}

// missing reports whether the stream has not caught up with its publisher.
func (st *stream) missing() bool { return st.next < st.end || st.joinAge != 0 }

// holding reports whether the stream has a part of the Buffer, outside the ready queue.
func (st *stream) holding() bool { return len(st.early) > 0 || st.partial != nil || st.credit > 0 }

// handle takes one datagram from the connection. It takes s.mu itself.
func (s *receiver) handle(d *wire.Datagram, from peer) {
	if d.Kind == wire.Part {
		if d = s.joiners[d.Publisher%uint64(len(s.joiners))].Add(d); d == nil {
			return
		}
	}
	if d.Kind == wire.Nak || d.Kind == wire.Join {
		s.conn.foreign.Add(1)
		return
	}
	if d.Kind == wire.Messages {
		s.scratch.keepWanted(d, &s.topics)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.age()
	if d.Kind == wire.Challenge {
		s.challenged(d, now)
		return
	}
	data := d.Kind == wire.Messages || d.Kind == wire.Fragment
	if data {
		s.stats.Datagrams++
	}
	st := s.streamOf(d, from, now)
	if st == nil {
		return
	}
	st.started, st.heard, st.silent = min(st.started, now-d.Age), now, false
	if !st.missing() {
		st.advanced = now
	}
	next := st.next
	switch {
	case data:
		s.accept(st, d, now)
	case d.Kind == wire.Status:
		s.takeStatus(st, d)
	case st.joinAge != 0 && d.Age == st.joinAge:
		s.join(st, d)
	}
	s.audit.missed += st.tally.count(d, st)
	s.settle(st, next, now)
	s.relieve(now)
}

// settle delivers what st can, and schedules its requests. Before, st.next was next.
func (s *receiver) settle(st *stream, next uint64, now time.Duration) {
	s.drain(st, false)
	if !st.missing() {
		if st.closing || st.partial == nil {
			// No later datagram is at hand to show what a skip, or an early Close, has cost.
			s.lose(st, st.endMessage, st.cause)
		}
		s.withdraw(st)
		st.overflowed = false
	}
	if st.next != next {
		st.advanced = now
		s.moved(st, now)
	}
	s.schedule(st, now)
}

func (st *stream) learn(end, endMessage uint64) {
	st.end, st.endMessage = max(st.end, end), max(st.endMessage, endMessage)
}

func (s *receiver) takeStatus(st *stream, d *wire.Datagram) {
	st.learn(d.Sequence, d.Message)
	st.closing = st.closing || d.Flags&wire.Closing != 0
	st.polled(d.Flags)
	if d.Oldest() <= st.next || st.joinAge != 0 && st.protected && !st.closing {
		return
	}
	st.floor, st.joinAge = max(st.floor, d.Oldest()), 0
	switch {
	case st.protected:
		st.cause = Dropped
	case st.overflowed:
		st.cause = Overflow
	default:
		st.cause = Expired
	}
}

// accept takes a datagram that holds messages. If it is a Messages, s.scratch has what is wanted of it.
func (s *receiver) accept(st *stream, d *wire.Datagram, now time.Duration) {
	if _, held := st.early.find(d.Sequence); held || d.Sequence < st.next {
		s.stats.Duplicates++
		return
	}
	if d.Sequence >= st.end {
		st.closing = false // a publisher that we took for replaced is still at work
	}
	_, endMessage := d.Span()
	st.learn(d.Sequence+1, endMessage)
	if d.Flags&wire.Repair != 0 {
		s.stats.Repaired++
		st.request.answered(d.Sequence, now)
	}
	it := &s.scratch
	if d.Kind == wire.Fragment {
		it = &item{Datagram: *d}
		if piece := d.Piece(); piece.Offset == 0 && !wants(&s.topics, piece.Topic.Name) {
			st.unwanted = d.Message + 1
		}
		if st.unwanted == d.Message+1 {
			it.Body = nil
		}
	}
	st.size = max(st.size-st.size/16, itemCost(len(it.Body)))
	switch {
	case d.Sequence == st.next && st.joinAge == 0 && s.deliver(st, it, false, false):
	case s.roomForEarly(st, itemCost(len(it.Body))):
		st.early.insert(it.clone())
	default: // it is asked for again, when there is room
		s.stats.Overflows++
		st.overflowed = true
	}
}

// drain delivers the early datagrams whose turn has come, and passes over those that will
// never come. It stops at a message that the Buffer has no room for or, with force, loses it.
func (s *receiver) drain(st *stream, force bool) {
	for st.joinAge == 0 {
		switch {
		case len(st.early) > 0 && st.early[0].first == st.next:
			if !s.deliver(st, st.early[0].head, true, force) {
				return
			}
			s.freeEarly(st.early.pop())
		case st.next < st.floor:
			if st.next = st.floor; len(st.early) > 0 {
				st.next = min(st.next, st.early[0].first)
			}
			s.dropPartial(st)
		default:
			return
		}
	}
}

// giveUp accounts for everything known of st, and leaves it holding nothing.
func (s *receiver) giveUp(st *stream, cause Cause) {
	s.withdraw(st)
	st.floor, st.joinAge, st.cause = st.end, 0, cause
	s.drain(st, true)
	s.lose(st, st.endMessage, cause)
}

func (s *receiver) dropPartial(st *stream) {
	if st.partial != nil {
		s.used -= st.partial.cost()
		st.partial.free()
		st.partial = nil
	}
}

// deliver takes what it needs from the datagram whose turn it is, and advances st.next.
// It returns false if the Buffer has no room. A held datagram is in the Buffer already.
// Whatever its numbers claim, no message is queued twice, out of order, or incomplete.
func (s *receiver) deliver(st *stream, it *item, held, force bool) bool {
	s.lose(st, it.Message, st.cause)
	count := uint64(1)
	if it.Kind == wire.Messages {
		count = uint64(it.Count)
	}
	switch {
	case it.Message < st.nextMessage: // the rest of a message that is lost or unwanted
	case it.Kind == wire.Fragment && len(it.Body) > 0:
		if !s.assemble(st, it, force) {
			return false
		}
	default:
		s.dropPartial(st)
		if len(it.Body) > 0 {
			if cost := itemCost(len(it.Body)); held {
				s.used += cost
			} else if !s.claim(st, cost) {
				return false
			}
			s.enqueue(st, it.clone())
		}
		s.filtered.Add(count - uint64(it.wanted))
		st.nextMessage, st.replaying = st.nextMessage+count, false
	}
	st.next++
	st.polled(it.Flags)
	return true
}

// assemble adds a fragment to its message. The first one claims room for all of it, so
// that a message which has been begun can always be finished.
func (s *receiver) assemble(st *stream, it *item, force bool) bool {
	piece := it.Piece()
	if piece.Offset == 0 {
		s.dropPartial(st)
		switch cost := itemCost(piece.Total); {
		case cost > s.cfg.Buffer, force && s.used+cost > s.cfg.Buffer:
			s.lose(st, it.Message+1, Overflow)
			return true
		case force:
			s.used += cost
		case !s.claim(st, cost):
			return false
		}
		whole := newItem(piece.Total)
		whole.Header, whole.total, whole.wanted = it.Header, piece.Total, 1
		whole.topic = append(whole.topic, piece.Topic.Name...)
		st.partial, st.replaying = whole, false
	}
	whole := st.partial
	if whole == nil || piece.Offset != len(whole.Body) || piece.Total != whole.total {
		s.lose(st, it.Message+1, st.cause)
		return true
	}
	if whole.Body = append(whole.Body, piece.Data...); len(whole.Body) == whole.total {
		s.enqueue(st, whole)
		st.partial = nil
		st.nextMessage++
	}
	return true
}

// enqueue hands an item, whose cost has been charged, to Receive.
func (s *receiver) enqueue(st *stream, it *item) {
	it.stream, st.lastLoss = st, it.loss
	st.queued++
	st.enqueued += uint64(it.wanted)
	if s.ready.head == nil {
		signal(s.wakeReceiver)
	}
	s.ready.push(it)
}

// lose reports the messages before end that are not accounted for yet.
func (s *receiver) lose(st *stream, end uint64, cause Cause) {
	if end <= st.nextMessage {
		return
	}
	s.dropPartial(st)
	if older := st.started < s.horizon; st.replaying && older && (cause == Expired || cause == Dropped) {
		st.nextMessage = end
	} else {
		s.reportLoss(st, end-st.nextMessage, cause)
	}
}

// reportLoss queues a loss. That must work when the Buffer is full, so it overdraws;
// but losses with nothing between them merge, which bounds the overdraft.
func (s *receiver) reportLoss(st *stream, count uint64, cause Cause) {
	if st.lastLoss == nil {
		it := newItem(0)
		it.loss = &LossError{Publisher: st.id, From: st.addr, First: st.nextMessage, Cause: cause}
		s.used += it.cost()
		s.enqueue(st, it)
	}
	if cause == Silent {
		st.lastLoss.Cause = Silent
	}
	st.lastLoss.Count += count
	st.nextMessage += count
	s.stats.Lost += count
}
