package pubsub

import (
	"runtime"
	"sync/atomic"

	"github.com/ringlane/ringlane/pubsub/internal/word"
)

// Locking and unlocking Publisher.mu would take a quarter of the time of a short Publish on
// "shm". So while nothing but the ring has a say in the next message, the ring is lent to a
// cheaper lock, which is released by a plain store and which nobody sleeps on. Whoever
// holds Publisher.mu, and needs the ring's tail or the count of messages, reclaims it first.

// maxQuick is the length of the longest message that is written under the loan. It bounds
// how long reclaim spins.
const maxQuick = 4096

type loan struct {
	lent bool          // Publisher.mu guards it
	free atomic.Uint64 // 1 while the ring is lent and no Publish is using it
}

// publishQuickly publishes a message and returns true, if that needs no wait and no more room.
func (w *logWriter) publishQuickly(topic string, data []byte) bool {
	if len(data) > maxQuick || !w.loan.free.CompareAndSwap(1, 0) {
		return false
	}
	done := w.ring.Append(topic, data)
	rung := done && w.ring.Rung()
	word.Store(&w.loan.free, 1)
	if rung {
		w.mu.Lock()
		w.wakeSleepers()
		w.mu.Unlock()
	}
	return done
}

// lend lets publishQuickly use the ring. The caller holds w.mu, and has just published.
func (w *logWriter) lend() {
	w.loan.lent = true
	word.Store(&w.loan.free, 1)
}

// reclaim ends the loan, if there is one. The caller holds w.mu.
func (w *logWriter) reclaim() {
	if w.loan.lent {
		for !w.loan.free.CompareAndSwap(1, 0) {
			runtime.Gosched()
		}
		w.loan.lent, w.stats.Messages = false, w.ring.Tail().Sequence
	}
}
