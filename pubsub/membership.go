package pubsub

import (
	"slices"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// This file decides which streams a receiver follows, and where each one starts.

// streamOf returns the stream that d belongs to, starting one if need be, or nil
// if d is to be dropped. The caller holds s.mu.
func (s *receiver) streamOf(d *wire.Datagram, from peer, now time.Duration) *stream {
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
	if i := slices.IndexFunc(s.former, func(st *stream) bool { return st.id == d.Publisher }); i >= 0 {
		return s.resume(s.former[i], from)
	}
	st := &stream{
		id: d.Publisher, name: d.Name, from: from, addr: from.addr(), started: now - d.Age, advanced: now, cause: Expired,
		tracks: d.Flags&wire.Tracks != 0, protected: s.cfg.Lossless && d.Flags&wire.Waits != 0,
	}
	horizon := s.horizon
	st.restarted = s.retire(st)
	if !s.admit(st) {
		return nil
	}
	if st.restarted {
		s.stats.Restarts++
	}
	// The stream is wanted from when we began to listen, and its first datagrams
	// since then may be lost. If the publisher is younger than that, it is wanted
	// from 0. Otherwise only the publisher knows where it stood at that age. A
	// delay on the way makes the age too early, which is the harmless direction.
	st.replaying = s.cfg.Replay && d.Sequence > 0
	if age := d.Age - (now - horizon); age > 0 && d.Sequence > 0 {
		st.tally.skipPast(d)
		// A publisher of the first release cannot be asked for its oldest datagram, but
		// tells it to whoever asks for an older one.
		if st.tracks || !st.replaying {
			st.joinAge = age
			st.next = d.Sequence
			st.nextMessage, _ = d.Span()
		}
	}
	return st
}

// join takes the publisher's answer to where the stream starts.
func (s *receiver) join(st *stream, start *wire.Datagram) {
	switch {
	case start.Sequence < st.next:
		st.next, st.nextMessage = start.Sequence, min(st.nextMessage, start.Message)
	case start.Sequence > st.next && st.protected:
		// The history has moved on since we first heard the stream. A lossless one
		// starts where the publisher has begun to wait for us, and so has no gap.
		for len(st.early) > 0 && st.early[0].first < start.Sequence {
			s.freeEarly(st.early.pop())
		}
		st.next, st.nextMessage = start.Sequence, max(st.nextMessage, start.Message)
		st.learn(st.next, st.nextMessage)
	}
	st.joinAge, st.request, st.report.due = 0, request{}, 0
}

// admit gives st a place, and reports whether there was one.
func (s *receiver) admit(st *stream) bool {
	if len(s.streams) >= s.cfg.MaxPublishers && !s.forgetOne() {
		s.stats.Refused++
		return false
	}
	s.streams[st.id] = st
	return true
}

// resume takes back a former stream where it left off, or returns nil if there is no place.
func (s *receiver) resume(st *stream, from peer) *stream {
	if !s.admit(st) {
		return nil
	}
	s.former = slices.DeleteFunc(s.former, func(other *stream) bool { return other == st })
	st.from, st.addr = from, from.addr()
	return st
}

// retire ends the earlier runs of a new stream's publisher, so that what is left
// of them is delivered first, and reports whether there were any. Runs can be heard
// in either order, since one that is closing lingers.
func (s *receiver) retire(st *stream) (found bool) {
	for _, old := range s.streams {
		if old.name == st.name && old.started <= st.started && (st.name != 0 || old.from.is(st.from)) {
			s.giveUp(old, Expired)
			old.closing, found = true, true
		}
	}
	return found
}

// forgetOne makes room for a stream by setting aside the one that ended longest
// ago. It may be heard again, and must not then be delivered twice.
func (s *receiver) forgetOne() bool {
	var oldest *stream
	for _, st := range s.streams {
		ended := st.silent || st.closing && !st.missing()
		if ended && st.queued == 0 && !st.holding() && (oldest == nil || st.heard < oldest.heard) {
			oldest = st
		}
	}
	if oldest == nil {
		return false
	}
	delete(s.streams, oldest.id)
	s.horizon = max(s.horizon, oldest.heard) // for when it has left s.former too
	if len(s.former) == maxFormer {
		s.former = slices.Delete(s.former, 0, 1)
	}
	oldest.early = nil // it is empty, but may have grown
	s.former = append(s.former, oldest)
	return true
}
