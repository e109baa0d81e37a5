//go:build linux

package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/cpu"
)

// The kernel may queue a thread behind a spinner for milliseconds, and the answer may depend on
// that very thread. This file is about letting it run.

const (
	// sched_yield is called rarely while things go well: it usually just runs an idle Go thread
	// that has no work, and that the next call of Gosched then pays to wake again.
	yieldWhilePrompt  = 250 * time.Microsecond
	overdue           = 100 * time.Microsecond
	yieldWhileOverdue = 20 * time.Microsecond

	// moveEvery is how often a spinner that shares a core with its peer sleeps once. The kernel
	// looks for an idle core when it wakes a thread, but is slow to move one that is running.
	moveEvery = time.Millisecond
)

// last holds the clock at the process's last sched_yield, and at its last sleep in order to move.
var last struct {
	_           [128]byte
	yield, move atomic.Int64
	_           [128]byte
}

var oneCore = runtime.NumCPU() == 1

// yieldCore lets other threads run on this core, and returns how long that took.
func yieldCore(now time.Duration) time.Duration {
	last.yield.Store(int64(now))
	_, _ = unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0)
	return clock() - now
}

func sinceYield(now time.Duration) time.Duration { return now - time.Duration(last.yield.Load()) }

func mayMoveSoon(now time.Duration) bool { return !oneCore && int64(now-moveEvery) >= last.move.Load() }

// mayMove reports whether it is time to sleep, in the hope of waking on another core.
func mayMove(now time.Duration) bool {
	if !mayMoveSoon(now) {
		return false
	}
	last.move.Store(int64(now))
	return true
}

// Seats are words in shared memory in which the two ends of a connection record the core that they
// last spun on, counting from 1. On a busy host the kernel puts both ends on one core, and there
// polling only keeps the other end from answering.
//
// The peer's word is a hint: a wrong one costs time and nothing else.
type Seats struct{ Own, Peer *atomic.Uint32 }

// shared records this end's core, and reports whether the peer probably needs it in order to answer.
func (s Seats) shared() bool {
	if s.Own == nil {
		return oneCore
	}
	seat := uint32(cpu.Core() + 1)
	if s.Own.Load() != seat { // a needless store would take the cache line from the peer
		s.Own.Store(seat)
	}
	return seat != 0 && s.Peer.Load() == seat
}
