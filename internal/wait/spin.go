//go:build linux

package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/cpu"
)

const (
	// A waiter keeps a score of how prompt its peer has been. A wait that was too short to be worth a
	// sleep raises it, and a miss in the tight loop lowers it by prompt. From a score of prompt, a wait
	// begins with a tight loop of tightPolls, which lasts about minSaving. It then meets its peer
	// without the scheduler or the clock. From veryPrompt, the loop also outlasts a detour.
	prompt     = 16
	veryPrompt = 4 * prompt
	maxScore   = 8 * prompt
	tightPolls = 128
	detour     = 50 * time.Microsecond
	// settleEvery is how many waits in the tight loop may pass without a look at the clock.
	settleEvery = 64

	// A yield to other goroutines that takes longer than ranOthers was spent on their work.
	ranOthers = 20 * time.Microsecond
	// longestWait ends a spin even if all of it went to other goroutines.
	longestWait = 2 * time.Millisecond

	// hangBack is the length of [Waiter.HangBack], in pause instructions.
	hangBack = 24
)

// process is what the waiters of a process know of each other.
var process struct {
	_        [128]byte
	waits    atomic.Int64 // begun so far
	spinners atomic.Int32 // in [Waiter.spin] now
	_        [128]byte
}

// A Waiter remembers how the waits in one direction of a connection have gone. One goroutine at a
// time may use it.
type Waiter struct {
	policy    *Policy
	condition Condition
	woken     chan struct{} // signalled by the poller

	score     int  // of promptness
	unsettled int  // waits in the tight loop that the budget has not seen yet
	crowded   bool // the peer was last seen on this core
	budget    budget
	lastEnd   time.Duration // the clock at the end of the last spin
}

// Waiter returns a waiter for the condition.
func (p *Policy) Waiter(c Condition) Waiter {
	w := Waiter{policy: p, condition: c}
	if p.poller != nil {
		w.woken = make(chan struct{}, 1)
	}
	return w
}

// Wait reports whether the condition came true without sleeping. If it did not, the caller must ask
// its peer for a wake-up, check the condition again and park.
func (w *Waiter) Wait() bool {
	if w.policy.mode == Sleep {
		return false
	}
	// A tight loop would delay the goroutines that are waiting for their turn to poll.
	if w.score >= prompt && process.spinners.Load() == 0 && w.pollTightly() {
		return true
	}
	process.waits.Add(1)
	start := clock()
	if w.policy.mode == Busy {
		if ready, _ := w.spin(start, maxSpin); !ready {
			w.policy.poller.watch(w)
		}
		return true
	}
	limit := w.budget.limit(process.spinners.Load() > 0)
	if limit == 0 || !w.policy.quota.allows(start) {
		w.score = 0
		w.budget.slept(processUsage)
		return false
	}
	if w.crowded && mayMove(start) {
		w.crowded = false
		return false
	}
	lastEnd := w.lastEnd
	ready, wasted := w.spin(start, limit)
	w.budget.spun(w.lastEnd-lastEnd-wasted, wasted, ready)
	return ready
}

// pollTightly gives the peer a moment to answer, and the core if it needs that.
func (w *Waiter) pollTightly() bool {
	if !w.meetPeer() {
		w.score -= prompt
		return w.score >= veryPrompt && !w.crowded && w.outlastDetour()
	}
	w.score = min(w.score+1, maxScore)
	if w.unsettled++; w.unsettled == settleEvery {
		w.settle()
	}
	return true
}

func (w *Waiter) meetPeer() bool {
	if w.crowded {
		w.charge(yieldCore(clock()))
		return w.condition.Ready()
	}
	for range tightPolls {
		cpu.Relax()
		if w.condition.Ready() {
			return true
		}
	}
	return false
}

// outlastDetour polls for a little longer, for a peer that has been prompt for long. It has probably
// lost its core for a moment. Yielding now would wake an idle Go thread, which would take the core
// from one end or the other and cause the next such delay.
func (w *Waiter) outlastDetour() bool {
	start := clock()
	ready, took := false, time.Duration(0)
	for ; !ready && took < detour; took = clock() - start {
		ready = w.condition.Ready()
	}
	w.charge(took)
	return ready
}

// settle does, for a run of waits in the tight loop, what a spin does for each.
func (w *Waiter) settle() {
	now := clock()
	w.unsettled, w.crowded = 0, w.policy.Seats.shared()
	w.policy.turns.share(now)
	if w.policy.mode == Busy { // which has cores of its own, and makes no system call
		return
	}
	process.waits.Add(settleEvery)
	w.budget.add(settleEvery * minSaving)
	if sinceYield(now) > yieldWhilePrompt {
		w.charge(yieldCore(now))
	}
	if !w.policy.quota.allows(now) || w.crowded && mayMoveSoon(now) {
		w.score = min(w.score, prompt-1)
	}
}

// charge takes time from the budget, and ends the use of the tight loop if that spends it.
func (w *Waiter) charge(wasted time.Duration) {
	if w.budget.add(-wasted); !w.budget.spinning && w.policy.mode != Busy {
		w.score = 0
	}
}

// spin polls between yields to other goroutines, until it has wasted the limit. Time that went to
// other goroutines' work is not wasted, and spinners that share a processor share its time.
func (w *Waiter) spin(start, limit time.Duration) (ready bool, wasted time.Duration) {
	process.spinners.Add(1)
	defer process.spinners.Add(-1)
	now := start
	for !ready && wasted < limit && now-start < longestWait {
		before, waits := now, process.waits.Load()
		w.policy.turns.share(now)
		runtime.Gosched()
		ready, now = w.condition.Ready(), clock()
		if process.waits.Load() != waits || now-before > ranOthers {
			continue
		}
		spinners, procs := process.spinners.Load(), w.policy.turns.procs.Load()
		w.crowded = w.policy.Seats.shared()
		if !ready && (w.crowded || spinners > 1 || now-start > overdue && sinceYield(now) > yieldWhileOverdue) {
			now += yieldCore(now)
			ready = w.condition.Ready()
		}
		wasted += (now - before) * time.Duration(procs) / time.Duration(max(spinners, procs))
	}
	if !ready {
		wasted = max(wasted, limit)
	} else if (now-start < minSaving || w.crowded) && w.score < prompt {
		w.score += prompt / 4
	}
	w.lastEnd = now
	return ready, wasted
}

// HangBack pauses for about a microsecond, unless the mode is Sleep.
func (w *Waiter) HangBack() {
	if w.policy.mode != Sleep {
		for range hangBack {
			cpu.Relax()
		}
	}
}
