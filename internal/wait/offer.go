//go:build linux

package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The kernel does not preempt a spinner for a thread that wakes on its core,
	// which may be the peer's, for milliseconds. So the core is offered this often.
	// Most offers of a yielding spinner are taken by a thread that Go woke for
	// nothing. It goes back to sleep, and the next yield pays to wake it again,
	// so those offers are rare until a wait is overdue.
	offerWhilePrompt   = 100 * time.Microsecond
	offerWhileYielding = time.Millisecond
	offerWhileOverdue  = 20 * time.Microsecond
	overdue            = 80 * time.Microsecond

	// moveEvery is how often a spinner that shares its core with its peer sleeps
	// once. The kernel looks for an idle core when it wakes a thread, but takes
	// many milliseconds to move one that is running.
	moveEvery = time.Millisecond

	// ranOthers is the least time that an offer takes when it is taken up.
	ranOthers = 1500 * time.Nanosecond
	// timeSlice is the least that it takes when a stranger with much to do gets
	// the core. A sleeper would have preempted that stranger on waking.
	timeSlice = 2 * time.Millisecond
	// After two such losses within lossesApart, nobody spins for the time of rest.
	lossesApart = 10 * time.Millisecond
	rest        = 100 * time.Millisecond
)

// host is what the process has learnt by offering its cores to other threads.
// Its times are readings of the clock.
var host offers

type offers struct {
	_       [128]byte
	last    atomic.Int64
	wary    atomic.Int64 // until when another loss begins a rest
	restEnd atomic.Int64
	moved   atomic.Int64
	// taken says that the last offer was taken up while the process has one
	// core, so that the peer probably cannot run until the next.
	taken atomic.Bool
	_     [128]byte
}

var oneCore = runtime.NumCPU() == 1

// offer lets another thread run, unless that was done within the period.
func (o *offers) offer(now, period time.Duration) {
	if period > 0 && int64(now-period) < o.last.Load() {
		return
	}
	o.last.Store(int64(now))
	_, _ = unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0)
	back := clock()
	if oneCore {
		o.taken.Store(back-now > ranOthers)
	}
	// With many spinners, the peers that got the core had as much to do for us.
	if back-now > timeSlice && spinners.count.Load() <= 1 {
		o.lost(now, back)
	}
}

// lost notes that a stranger had the core from one time to another.
func (o *offers) lost(from, to time.Duration) {
	if int64(from) < o.wary.Load() {
		to += rest
		o.restEnd.Store(int64(to))
	}
	o.wary.Store(int64(to + lossesApart))
}

// mayMove reports whether it is time to sleep, in the hope of waking on another core.
func (o *offers) mayMove(now time.Duration) bool {
	if oneCore || int64(now-moveEvery) < o.moved.Load() {
		return false
	}
	o.moved.Store(int64(now))
	return true
}

// resting reports whether the host is too busy for spinning to pay.
func (o *offers) resting(now time.Duration) bool { return int64(now) < o.restEnd.Load() }
