package pubsub

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/pubsub/internal/shmlog"
)

// A subscriber on "shm" that has nothing to read goes through up to three stages:
//
//  1. It spins, for as long as package wait finds that spinning pays.
//  2. If a busy log has many readers, it naps on a timer and looks again. A wake-up costs
//     the publisher a system call for each sleeper, while a nap costs it nothing, and takes
//     about as long as waiting for one's turn to be woken.
//  3. It asks its publishers for a wake-up, and sleeps.

const (
	// manyReaders is the least number of a log's readers at which they nap.
	manyReaders = 5
	// Each nap is twice as long as the one before.
	firstNap = 100 * time.Microsecond
	lastNap  = 800 * time.Microsecond
	// smallBatch is the number of bytes under which a batch shows that the reader is close
	// on the writer's heels.
	smallBatch = 4096
)

// logWaiter is how a logReader waits. Subscriber.receiving guards it.
type logWaiter struct {
	reader    *logReader
	policy    *wait.Policy
	spinner   wait.Waiter
	own, peer atomic.Uint32 // the CPUs of this subscriber and of its latest publisher
	timer     kernelTimer

	crowd  bool // the latest log has many readers
	sparse bool // the last sleep outlasted all the naps
	fills  int  // small batches since the last wait
}

func (w *logWaiter) open(r *logReader) (err error) {
	if err := w.timer.open(); err != nil {
		return err
	}
	if w.policy, err = wait.NewPolicy(wait.Adaptive, wait.Cores{}); err != nil {
		w.timer.close()
		return err
	}
	w.policy.Seats = wait.Seats{Own: &w.own, Peer: &w.peer}
	w.reader, w.spinner = r, w.policy.Waiter(r)
	return nil
}

func (w *logWaiter) close() {
	w.policy.Close()
	w.timer.close()
}

// filled takes note of a batch.
func (w *logWaiter) filled(log *shmlog.Reader) {
	if w.fills++; log.Batched() >= smallBatch {
		w.fills = 0
	}
	w.crowd = log.Readers() >= manyReaders
	if core := log.Core(); core != w.peer.Load() {
		w.peer.Store(core)
	}
}

// beforeLook pauses if the reader is close behind a busy writer. Each look takes a cache
// line from the writer, which then stalls to get it back.
func (w *logWaiter) beforeLook() {
	if w.fills > 1 {
		w.spinner.HangBack()
	}
}

// wait returns when the reader may have something to do, or the context has ended.
func (w *logWaiter) wait(ctx context.Context) {
	r := w.reader
	if w.fills = 0; len(r.active) > 0 && (w.spinner.Wait() || w.crowd && !w.sparse && w.nap(ctx)) {
		return
	}
	for _, st := range r.active {
		st.log.Sleep()
	}
	if r.Ready() {
		return
	}
	start := r.age()
	select {
	case <-r.wakeReceiver:
	case <-ctx.Done():
	}
	w.sparse = r.age()-start > lastNap
}

// nap reports whether there was something to do after one of the naps.
func (w *logWaiter) nap(ctx context.Context) bool {
	for d := firstNap; d <= lastNap && ctx.Err() == nil; d *= 2 {
		if w.timer.sleep(d) && w.reader.Ready() {
			return true
		}
	}
	return false
}
