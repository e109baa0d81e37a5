//go:build linux

package stream

import (
	"sync"
	"time"
)

const (
	// trimAbove is how many bytes must pass before a ring is worth trimming.
	trimAbove = 16 << 10
	// trimEvery is how long a ring must stay idle to be trimmed.
	trimEvery = 2 * time.Second
)

// trimmer holds the streams whose send rings have pages to give back, with
// their positions at its last pass. Its timer runs only while there are any.
var trimmer struct {
	sync.Mutex
	streams map[*Stream]uint64
}

// scheduleTrim is called with out.mu held.
func (s *Stream) scheduleTrim() {
	if s.awaitsTrim = true; s.TrimSend != nil {
		watchForIdle(s, 0)
	}
}

func watchForIdle(s *Stream, position uint64) {
	trimmer.Lock()
	defer trimmer.Unlock()
	if trimmer.streams == nil {
		trimmer.streams = map[*Stream]uint64{}
		time.AfterFunc(trimEvery, trimIdle)
	}
	trimmer.streams[s] = position
}

func trimIdle() {
	trimmer.Lock()
	streams := trimmer.streams
	trimmer.streams = nil
	trimmer.Unlock()
	for s, position := range streams {
		if position, done := s.trimIfAt(position); !done {
			watchForIdle(s, position)
		}
	}
}

// trimIfAt trims the send ring if it is empty and has not moved on.
func (s *Stream) trimIfAt(before uint64) (position uint64, done bool) {
	if !s.out.mu.TryLock() {
		return 0, false
	}
	defer s.leave(&s.out)
	if s.out.stop.Load()&stopClosed != 0 {
		return 0, true
	}
	position = s.Send.Position()
	if position != before || s.out.lent || s.Send.Len() > 0 {
		return position, false
	}
	s.TrimSend()
	s.trimmedAt, s.awaitsTrim = position, false
	return position, true
}
