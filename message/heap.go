package message

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"
)

// idleAfter holds a duration that tests change, if it is not zero.
var idleAfter atomic.Int64

// idleTime returns the least time for which a large buffer is kept without being needed.
func idleTime() time.Duration { return cmp.Or(time.Duration(idleAfter.Load()), 2*time.Second) }

// needs reports whether a message of n bytes is a reason to keep a buffer.
func needs(n, capacity int) bool { return n > capacity/4 }

// A heap keeps one direction's buffer for large messages that the stream carries.
// It is not shared, so a buffer never shows one connection's bytes to another.
type heap struct {
	mu     sync.Mutex // against sweep
	buffer []byte
	held   bool
	needed bool        // since the last sweep
	stale  bool        // it was not needed, but held, at the last sweep
	sweeps *time.Timer // nil unless a sweep is due
}

// take returns an empty buffer, which may have no capacity.
func (h *heap) take() []byte {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.held = true
	return h.buffer[:0]
}

// grow replaces the buffer taken with a copy of b that has the given capacity.
func (h *heap) grow(b []byte, capacity int) []byte {
	grown := make([]byte, capacity)
	prepare(grown)
	grown = grown[:copy(grown, b)]
	h.mu.Lock()
	defer h.mu.Unlock()
	h.buffer = grown
	return grown
}

// release gives back the buffer taken, of which n bytes were used.
func (h *heap) release(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.held = false
	if needs(n, cap(h.buffer)) {
		h.needed, h.stale = true, false
	}
	if h.stale {
		h.drop()
	} else if h.sweeps == nil && h.buffer != nil {
		h.sweeps = time.AfterFunc(idleTime(), h.sweep)
	}
}

func (h *heap) sweep() {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.sweeps == nil: // closed
	case h.needed:
		h.needed = false
		h.sweeps.Reset(idleTime())
	case h.held:
		h.stale, h.sweeps = true, nil
	default:
		h.drop()
		h.sweeps = nil
	}
}

// drop frees the buffer's pages at once: a program that allocates little may not
// collect garbage for minutes.
func (h *heap) drop() {
	discardPages(h.buffer[:cap(h.buffer)])
	h.buffer, h.stale = nil, false
}

// close leaves the buffer to the garbage collector, even if it is held.
func (h *heap) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sweeps != nil {
		h.sweeps.Stop()
	}
	h.buffer, h.sweeps = nil, nil
}
