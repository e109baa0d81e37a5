//go:build linux

package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/cpu"
)

const (
	// window is the longest spin. It outlasts a gRPC server's turn-around and
	// the wake-up of a sleeping peer, without which two sleepers never return
	// to spinning.
	window = 200 * time.Microsecond
	// sparse is the mean time between waits above which sleeping costs too
	// little to be worth avoiding.
	sparse = time.Millisecond
	// firstBurst is the number of looks before the first yield, about a
	// microsecond: a peer that answers at once is met without the scheduler.
	firstBurst = 48
	// laterBurst is the number of looks between yields.
	laterBurst = 16
	// coreCheck is how long a spin lasts before it offers its core to another
	// thread, in case that is what the peer is waiting for.
	coreCheck = 20 * time.Microsecond
	// switched is the least time that sched_yield takes when another thread ran.
	switched = 1200 * time.Nanosecond
	// clockEvery is how many short waits may pass without reading the clock.
	clockEvery = 64
	// maxBackoff is the most waits that go by between two tries at spinning.
	maxBackoff = 255
	// spinnersPerProc bounds the goroutines that take turns to spin.
	spinnersPerProc = 64
)

// spinners counts the goroutines that are past their first burst.
var spinners struct {
	_ [128]byte
	atomic.Int32
	_ [128]byte
}

// A Waiter remembers how one direction of a connection has fared. One
// goroutine at a time uses it.
type Waiter struct {
	policy    *Policy
	condition Condition
	woken     chan struct{} // signalled by the poller

	waits      int           // since stamp
	stamp      time.Duration // the clock when last read
	paying     bool          // the last spin succeeded
	sharesCore bool          // the last spin succeeded by giving up the core
	backoff    int           // waits to skip after the next failure, halved
	skip       int           // waits left to skip
}

// Waiter returns a waiter for the condition.
func (p *Policy) Waiter(c Condition) Waiter {
	w := Waiter{policy: p, condition: c}
	if p.poller != nil {
		w.woken = make(chan struct{}, 1)
	}
	return w
}

// Wait reports whether the condition came true without sleeping. If not, the
// caller must ask for a wake-up, look again and park.
func (w *Waiter) Wait() bool {
	if w.policy.mode == Sleep {
		return false
	}
	w.waits++
	if w.skip > 0 {
		w.skip--
		return false
	}
	// A burst would only delay goroutines that are waiting for their turn.
	if w.paying && !w.sharesCore && spinners.Load() == 0 && w.burst(firstBurst) {
		if w.waits >= clockEvery {
			w.waits, w.stamp = 0, clock()
			w.backoff /= 2
			w.policy.turns.share(w.stamp)
		}
		return true
	}
	now := clock()
	isSparse := now-w.stamp > sparse*time.Duration(w.waits)
	w.waits, w.stamp = 0, now

	if w.policy.mode == Busy {
		if w.paying = true; !w.spin(now) {
			w.policy.poller.watch(w)
		}
		return true
	}
	if isSparse {
		w.paying = false
		return false
	}
	if w.paying = w.spin(now); w.paying {
		w.backoff /= 2
	} else {
		w.skip = w.backoff
		w.backoff = min(2*w.backoff+1, maxBackoff)
	}
	return w.paying
}

func (w *Waiter) burst(looks int) bool {
	for range looks {
		cpu.Relax()
		if w.condition.Ready() {
			return true
		}
	}
	return false
}

// spin polls for at most the window, yielding between bursts.
func (w *Waiter) spin(start time.Duration) bool {
	defer spinners.Add(-1)
	if spinners.Add(1) > spinnersPerProc*w.policy.turns.procs.Load() {
		return false
	}
	offerCore := start + coreCheck
	for now := start; now-start < window; now = clock() {
		w.policy.turns.share(now)
		if w.sharesCore || now > offerCore {
			before := clock()
			yieldCore()
			after := clock()
			ready := w.condition.Ready()
			w.sharesCore = ready && after-before > switched
			if ready {
				// A long absence means that the core went to a stranger, whom
				// a sleeper would have preempted on waking.
				return after-start < window
			}
			offerCore = after + coreCheck
		}
		runtime.Gosched()
		if w.condition.Ready() || spinners.Load() == 1 && w.burst(laterBurst) {
			return true
		}
	}
	return false
}

func yieldCore() { _, _ = unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
