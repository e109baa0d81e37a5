package pubsub

import (
	"net"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// stream is what a subscriber knows of one run of one publisher. Subscriber.mu
// guards it, and is held throughout this file. Times are the subscriber's age.
type stream struct {
	id, name uint64
	from     peer
	addr     net.Addr

	// Datagrams before next have been dealt with, and those before end are known to
	// exist. Every message before nextMessage has been queued, filtered or counted
	// as lost, exactly once; those before endMessage are known to exist.
	next, end               uint64
	nextMessage, endMessage uint64

	early     runs // datagrams after next
	fragments list // of message nextMessage, in order
	have      int  // bytes of that message
	pending   int  // bytes of Buffer in early and fragments
	queued    int  // items in the ready queue or under the cursor

	cause    Cause      // of the latest skip, for when its size becomes known
	lastLoss *LossError // the stream's last queued item, if that is a loss

	started  time.Duration // when the run began, late by the least delay of its datagrams
	heard    time.Duration // the last datagram
	advanced time.Duration // the last time that next moved, or nothing was missing
	joinAge  time.Duration // if not 0, the stream is held until Start tells where it stood at this age
	request  request

	closing   bool // the publisher has said where the stream ends, or has been replaced
	silent    bool // it has timed out since it was last heard
	restarted bool // Receive has yet to say so; only Receive touches this once items are queued
}

// missing reports whether the stream waits for something from its publisher.
func (st *stream) missing() bool { return st.next < st.end || st.joinAge != 0 }

// handle takes one datagram from the connection.
func (s *Subscriber) handle(d *wire.Datagram, from peer) {
	if d.Kind == wire.Nak || d.Kind == wire.Join {
		s.conn.foreign.Add(1)
		return
	}
	data := d.Kind == wire.Messages || d.Kind == wire.Fragment
	unwanted := data && s.topics.unwanted(d)
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.age()
	if data {
		s.stats.Datagrams++
	}
	st := s.streamOf(d, from, now)
	if st == nil {
		return
	}
	st.started, st.heard, st.silent = min(st.started, now-d.Age), now, false
	next, idle := st.next, !st.missing()
	switch {
	case data:
		s.accept(st, d, unwanted, now)
	case d.Kind == wire.Status:
		st.learn(d.Sequence, d.Message)
		st.closing = st.closing || d.Flags&wire.Closing != 0
		if d.Oldest() > st.next {
			s.skip(st, d.Oldest(), 0, Expired)
		}
	case st.joinAge != 0 && d.Age == st.joinAge:
		if d.Sequence < st.next {
			st.next, st.nextMessage = d.Sequence, min(st.nextMessage, d.Message)
		}
		st.joinAge, st.request = 0, request{}
		s.drain(st)
	}
	if !st.missing() && (st.closing || st.fragments.head == nil) {
		// No later datagram is at hand to show what a skip, or an early Close, has cost.
		s.lose(st, st.endMessage)
	}
	if idle || st.next != next {
		st.advanced = now
	}
	s.schedule(st, now)
}

func (st *stream) learn(end, endMessage uint64) {
	st.end, st.endMessage = max(st.end, end), max(st.endMessage, endMessage)
}

// accept takes a datagram that holds messages.
func (s *Subscriber) accept(st *stream, d *wire.Datagram, unwanted bool, now time.Duration) {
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
	body := d.Body
	if unwanted {
		body = nil
	}
	cost, inTurn := itemCost(len(body)), d.Sequence == st.next && st.joinAge == 0
	switch {
	case inTurn && unwanted: // freed at once
	case s.used+cost > s.cfg.Buffer:
		// Receive has fallen behind. Asking for repairs that there is no room for
		// would only burden the publisher and the other subscribers.
		s.stats.Overflows++
		s.skip(st, d.Sequence+1, endMessage, Overflow)
		return
	case inTurn && d.Kind == wire.Messages: // goes straight to the ready queue
	case !s.makeRoom(st, cost, inTurn):
		s.stats.Overflows++
		return // it will be asked for again
	}
	it := newItem(st, &d.Header, body)
	s.used += cost
	s.hold(st, cost)
	if inTurn {
		st.next++
		s.deliver(st, it)
	} else {
		st.early.insert(it)
	}
	s.drain(st)
}

func (s *Subscriber) hold(st *stream, cost int) {
	st.pending += cost
	s.pending += cost
}

// makeRoom keeps what streams hold within half the Buffer, at the expense of
// those that have been stuck longest. It reports false if the new datagram of st
// should give way instead.
func (s *Subscriber) makeRoom(st *stream, cost int, inTurn bool) bool {
	for s.pending+cost > s.cfg.Buffer/2 {
		victim := st
		for _, other := range s.streams {
			if other.pending > 0 && (victim.pending == 0 || other.advanced < victim.advanced) {
				victim = other
			}
		}
		switch {
		case victim == st && !inTurn:
			return false
		case len(victim.early) > 0:
			s.discard(victim, victim.early.remove(len(victim.early)-1).list)
		case victim.pending > 0:
			victim.cause = Overflow
			s.lose(victim, victim.nextMessage+1)
		default:
			return true // nothing is held, and one datagram always fits
		}
	}
	return inTurn || len(st.early) < maxRuns
}

// discard frees items that st holds.
func (s *Subscriber) discard(st *stream, l list) {
	for it := l.pop(); it != nil; it = l.pop() {
		s.hold(st, -it.cost())
		s.free(it)
	}
}

// drain delivers the early datagrams whose turn has come.
func (s *Subscriber) drain(st *stream) {
	for st.joinAge == 0 && len(st.early) > 0 && st.early[0].first <= st.next {
		r := st.early.remove(0)
		st.next = r.end
		for it := r.pop(); it != nil; it = r.pop() {
			s.deliver(st, it)
		}
	}
}

// skip stops waiting for the datagrams before end, and delivers those that came.
// Messages before endMessage are accounted for; the loss of later ones shows in
// the next datagram.
func (s *Subscriber) skip(st *stream, end, endMessage uint64, cause Cause) {
	st.joinAge, st.cause = 0, cause
	for len(st.early) > 0 && st.early[0].first < end {
		st.next = st.early[0].first
		s.drain(st)
	}
	if st.next < end {
		st.next = end
		s.dropFragments(st)
	}
	s.lose(st, endMessage)
	s.drain(st)
}

// giveUp accounts for everything known of st, and leaves it holding nothing.
func (s *Subscriber) giveUp(st *stream, cause Cause) { s.skip(st, st.end, st.endMessage, cause) }

func (s *Subscriber) dropFragments(st *stream) {
	s.discard(st, st.fragments)
	st.fragments, st.have = list{}, 0
}

// deliver takes the datagram whose turn it is. Whatever its numbers claim, no
// message is queued twice, out of order, or with a piece missing.
func (s *Subscriber) deliver(st *stream, it *item) {
	s.lose(st, it.Message)
	count := uint64(1)
	if it.Kind == wire.Messages {
		count = uint64(it.Count)
	}
	switch {
	case it.Message < st.nextMessage: // the rest of a message that is lost or unwanted
		s.discard(st, list{it, it})
	case len(it.Body) == 0:
		s.dropFragments(st)
		s.discard(st, list{it, it})
		s.filtered.Add(count)
		st.nextMessage += count
	case it.Kind == wire.Messages:
		s.dropFragments(st)
		s.enqueue(st, it)
		st.nextMessage += count
	default:
		s.assemble(st, it)
	}
}

func (s *Subscriber) assemble(st *stream, it *item) {
	piece := it.Piece()
	st.fragments.push(it)
	if piece.Offset != st.have || piece.Total != st.fragments.head.Piece().Total {
		s.lose(st, it.Message+1)
		return
	}
	if st.have += len(piece.Data); st.have == piece.Total {
		for it := st.fragments.pop(); it != nil; it = st.fragments.pop() {
			s.enqueue(st, it)
		}
		st.have = 0
		st.nextMessage++
	}
}

// enqueue hands an item that st holds to Receive.
func (s *Subscriber) enqueue(st *stream, it *item) {
	s.hold(st, -it.cost())
	st.queued++
	st.lastLoss = it.loss
	if s.ready.head == nil {
		signal(s.wakeReceiver)
	}
	s.ready.push(it)
}

// lose reports the messages before end that are not accounted for yet.
func (s *Subscriber) lose(st *stream, end uint64) {
	if end > st.nextMessage {
		s.dropFragments(st)
		s.report(st, end-st.nextMessage)
	}
}

// report queues a loss. That must work when the Buffer is full, so it overdraws;
// but losses with nothing between them merge, which bounds the overdraft.
func (s *Subscriber) report(st *stream, count uint64) {
	if st.lastLoss == nil {
		it := newItem(st, &wire.Header{}, nil)
		it.loss = &LossError{Publisher: st.id, From: st.addr, First: st.nextMessage, Cause: st.cause}
		s.used += it.cost()
		s.hold(st, it.cost())
		s.enqueue(st, it)
	}
	if st.cause == Silent {
		st.lastLoss.Cause = Silent
	}
	st.lastLoss.Count += count
	st.nextMessage += count
	s.stats.Lost += count
}
