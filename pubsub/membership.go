package pubsub

import (
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// streamOf returns the stream that d belongs to, starting one if need be, or nil
// if d is to be dropped. The caller holds s.mu.
func (s *Subscriber) streamOf(d *wire.Datagram, from peer, now time.Duration) *stream {
	if st := s.streams[d.Publisher]; st != nil {
		if st.from.ip != from.ip {
			st.from, st.addr = from, from.addr()
		}
		return st
	}
	// Answers to other subscribers tell of the past, not of where the stream is now.
	if d.Kind == wire.Start {
		return nil
	}
	if d.Flags&wire.Repair != 0 {
		s.stats.Duplicates++
		return nil
	}
	st := &stream{id: d.Publisher, name: d.Name, from: from, addr: from.addr(), advanced: now, cause: Expired}
	horizon := s.horizon
	st.restarted = s.retire(st)
	if len(s.streams) >= s.cfg.MaxPublishers && !s.forgetOne() {
		s.stats.Refused++
		return nil
	}
	if st.restarted {
		s.stats.Restarts++
	}
	// The stream is wanted from when we began to listen, and its first datagrams
	// since then may be lost. If the publisher is younger than that, it is wanted
	// from 0. Otherwise only the publisher knows where it stood at that age. A
	// delay on the way makes the age too early, which is the harmless direction.
	if age := d.Age - (now - horizon); age > 0 && d.Sequence > 0 {
		st.joinAge = age
		st.next = d.Sequence
		st.nextMessage, _ = d.Span()
	}
	s.streams[st.id] = st
	return st
}

// retire ends the earlier runs of a new stream's publisher, so that what is left
// of them is delivered first, and reports whether there were any.
func (s *Subscriber) retire(st *stream) (found bool) {
	for _, old := range s.streams {
		if old.name == st.name && (st.name != 0 || sameAddress(old, st)) {
			s.giveUp(old, Expired)
			old.closing, found = true, true
		}
	}
	return found
}

func sameAddress(a, b *stream) bool {
	if a.from.other == nil || b.from.other == nil {
		return a.from.ip.IsValid() && a.from.ip == b.from.ip
	}
	return a.from.other.String() == b.from.other.String()
}

// forgetOne makes room for a stream by dropping the one that ended longest ago.
// Ended streams are kept until then, in case they are heard again.
func (s *Subscriber) forgetOne() bool {
	var oldest *stream
	for _, st := range s.streams {
		ended := st.silent || st.closing && !st.missing()
		if ended && st.queued == 0 && st.pending == 0 && (oldest == nil || st.heard < oldest.heard) {
			oldest = st
		}
	}
	if oldest == nil {
		return false
	}
	delete(s.streams, oldest.id)
	s.horizon = max(s.horizon, oldest.heard) // should it return, it is not delivered over again
	return true
}
