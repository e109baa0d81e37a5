// Package topics holds a subscriber's subscriptions, and matches topics against them.
package topics

import (
	"sync"
	"sync/atomic"
)

// All is the name that subscribes to every topic.
const All = "*"

// maxInterned bounds the names that a Namer remembers, since publishers choose them.
const maxInterned = 1 << 16

// A Set holds literal topics and patterns. The zero value is empty, and its
// methods may be called concurrently.
type Set struct {
	version atomic.Uint64 // counts changes

	mu       sync.RWMutex
	all      bool
	names    map[string]string // each name maps to itself, so that a match needs no allocation
	patterns node
}

// SetNames subscribes to literal topics or, if on is false, unsubscribes from them.
func (s *Set) SetNames(names []string, on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.names == nil {
		s.names = map[string]string{}
	}
	for _, name := range names {
		switch {
		case name == All:
			s.all = on
		case on:
			s.names[name] = name
		default:
			delete(s.names, name)
		}
		s.version.Add(1)
	}
}

// SetPatterns does the same for patterns, which must have passed [CheckPattern].
func (s *Set) SetPatterns(patterns []string, on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, pattern := range patterns {
		s.patterns.set(pattern, on)
		s.version.Add(1)
	}
}

// Untouched reports whether the set has never been changed.
func (s *Set) Untouched() bool { return s.version.Load() == 0 }

// Match reports whether the topic is subscribed to.
func (s *Set) Match(topic []byte) bool {
	_, ok := s.match(topic)
	return ok
}

// match also returns the topic as a string if it is subscribed to by name.
func (s *Set) match(topic []byte) (name string, ok bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if name, ok := s.names[string(topic)]; ok {
		return name, true
	}
	return "", s.all || s.patterns.match(topic)
}

// A Namer turns the topics of received messages into strings, and allocates only
// for one that it has not seen before. One goroutine at a time may use it.
type Namer struct {
	Set *Set

	version  uint64 // of Set, when last was matched
	last     []byte
	lastName string
	interned map[string]string
}

// Name returns the topic as a string, or "" if it is not subscribed to.
func (n *Namer) Name(topic []byte) string {
	if name, ok := n.Repeated(topic); ok {
		return name
	}
	n.version = n.Set.version.Load()
	n.last, n.lastName = append(n.last[:0], topic...), n.lookUp(topic)
	return n.lastName
}

// Repeated is Name for a topic that is the same as the last. It is small enough to be inlined.
func (n *Namer) Repeated(topic []byte) (name string, ok bool) {
	ok = string(topic) == string(n.last) && n.Set.version.Load() == n.version
	return n.lastName, ok
}

func (n *Namer) lookUp(topic []byte) string {
	name, ok := n.Set.match(topic)
	if !ok || name != "" {
		return name
	}
	if name, ok = n.interned[string(topic)]; !ok {
		if n.interned == nil || len(n.interned) == maxInterned {
			n.interned = map[string]string{}
		}
		name = string(topic)
		n.interned[name] = name
	}
	return name
}
