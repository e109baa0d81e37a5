package pubsub

import (
	"slices"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// maxFormer bounds the ended streams that are remembered beyond MaxPublishers.
const maxFormer = 1024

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
	if i := slices.IndexFunc(s.former, func(st *stream) bool { return st.id == d.Publisher }); i >= 0 {
		return s.resume(s.former[i], from)
	}
	st := &stream{id: d.Publisher, name: d.Name, from: from, addr: from.addr(), started: now - d.Age, advanced: now, cause: Expired}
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
	if age := d.Age - (now - horizon); age > 0 && d.Sequence > 0 {
		st.joinAge = age
		st.next = d.Sequence
		st.nextMessage, _ = d.Span()
	}
	return st
}

// admit gives st a place, and reports whether there was one.
func (s *Subscriber) admit(st *stream) bool {
	if len(s.streams) >= s.cfg.MaxPublishers && !s.forgetOne() {
		s.stats.Refused++
		return false
	}
	s.streams[st.id] = st
	return true
}

// resume takes back a former stream where it left off, or returns nil if there is no place.
func (s *Subscriber) resume(st *stream, from peer) *stream {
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
func (s *Subscriber) retire(st *stream) (found bool) {
	for _, old := range s.streams {
		if old.name == st.name && old.started <= st.started && (st.name != 0 || sameAddress(old, st)) {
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

// forgetOne makes room for a stream by setting aside the one that ended longest
// ago. It may be heard again, and must not then be delivered twice.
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
	s.horizon = max(s.horizon, oldest.heard) // for when it has left s.former too
	if len(s.former) == maxFormer {
		s.former = slices.Delete(s.former, 0, 1)
	}
	oldest.early = nil // it is empty, but may have grown
	s.former = append(s.former, oldest)
	return true
}
