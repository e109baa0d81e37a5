//go:build linux

package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/cpu"
)

const (
	// window is the longest spin. It outlasts a gRPC server's turn-around and
	// the wake-up of a sleeping peer, without which two sleepers never return
	// to spinning.
	window = 200 * time.Microsecond
	// sharedWindow is the longest while other spinners are being served.
	sharedWindow = 10 * window
	// sparse is the mean time between waits above which sleeping costs too
	// little to be worth avoiding.
	sparse = time.Millisecond
	// maxBackoff is the most waits that go by between two tries at spinning.
	maxBackoff = 255
	// spinnersPerProc bounds the goroutines that take turns to spin.
	spinnersPerProc = 64

	// Bursts are counted in looks, of some 40 ns each. Those between yields are
	// short, because a framework's goroutines often wait behind the spinner.
	shortBurst = 8
	longBurst  = 256
	// hangBack is the pause of [Waiter.HangBack], in looks.
	hangBack = 24

	// A waiter whose last trusted waits each ended within prompt begins with a
	// long burst, and so meets its peer without the scheduler or the clock. It
	// survives two misses: the detour of one end makes the other end late, and
	// the two would otherwise keep each other on the slow path.
	prompt  = 8 * time.Microsecond
	trusted = 16
	// clockEvery is how many such waits may pass without reading the clock.
	clockEvery = 64
)

// spinners is what a process's yielding waiters know of each other.
var spinners struct {
	_      [128]byte
	count  atomic.Int32
	served atomic.Uint32 // spins that have succeeded
	_      [128]byte
}

// A Waiter remembers how one direction of a connection has fared. One
// goroutine at a time uses it.
type Waiter struct {
	policy    *Policy
	condition Condition
	woken     chan struct{} // signalled by the poller

	waits   int           // since stamp
	stamp   time.Duration // the clock when last read
	trust   int           // earned by prompt waits
	backoff int           // waits to skip after the next failure
	skip    int           // waits left to skip
	crowded bool          // the peer was last seen on this core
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
	if w.crowded && w.policy.mode != Busy && host.mayMove(clock()) {
		w.crowded = false
		return false
	}
	// A burst would only delay goroutines that are waiting for their turn.
	if w.trust >= trusted && spinners.count.Load() == 0 && w.meetPromptly() {
		return true
	}
	now := clock()
	isSparse := now-w.stamp > sparse*time.Duration(w.waits)
	w.waits, w.stamp = 0, now

	switch {
	case w.policy.mode == Busy:
		if !w.spin(now) {
			w.policy.poller.watch(w)
		}
	case isSparse, host.resting(now):
		w.trust = 0
		return false
	case w.spin(now):
		w.backoff /= 2
	default:
		w.skip = w.backoff
		w.backoff = min(2*w.backoff+1, maxBackoff)
		return false
	}
	return true
}

func (w *Waiter) meetPromptly() bool {
	if !w.awaitPeer() {
		w.trust -= trusted
		return false
	}
	w.trust = min(w.trust+1, 3*trusted)
	if w.waits >= clockEvery {
		w.waits, w.stamp, w.backoff = 0, clock(), 0
		w.crowded = w.sharesCore()
		w.policy.turns.share(w.stamp)
		if w.policy.mode != Busy { // which has cores of its own, and wants no system call
			host.offer(w.stamp, offerWhilePrompt)
			if host.resting(w.stamp) {
				w.trust = 0
			}
		}
	}
	return true
}

// awaitPeer gives the peer a moment to answer, and the core if it needs that.
func (w *Waiter) awaitPeer() bool {
	if !w.crowded {
		return w.burst(longBurst)
	}
	now := clock()
	host.offer(now, 0)
	return w.condition.Ready() && clock()-now < window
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

// HangBack pauses for about a microsecond, unless the mode is Sleep.
func (w *Waiter) HangBack() {
	if w.policy.mode != Sleep {
		for range hangBack {
			cpu.Relax()
		}
	}
}

// spin polls for at most the window, yielding between bursts.
func (w *Waiter) spin(start time.Duration) bool {
	defer spinners.count.Add(-1)
	if spinners.count.Add(1) > spinnersPerProc*w.policy.turns.procs.Load() {
		return false
	}
	end := start + window
	for now := start; now < end; {
		w.policy.turns.share(now)
		served := spinners.served.Load()
		ready := w.round(start, served)
		// Time in which others were served was not wasted. Were it held against
		// each of many busy connections, they would all take to sleeping.
		if now = clock(); spinners.served.Load() != served {
			end = min(now+window, start+sharedWindow)
		}
		if ready {
			spinners.served.Add(1)
			if (now-start < prompt || w.crowded && now < end) && w.trust < trusted {
				w.trust++
			}
			// A long absence means that the core went to a stranger, whom a
			// sleeper would have preempted on waking.
			return now < end || w.policy.mode == Busy
		}
	}
	return false
}

// round lets other goroutines run, then perhaps other threads, and then looks.
func (w *Waiter) round(start time.Duration, served uint32) bool {
	runtime.Gosched()
	if w.condition.Ready() {
		return true
	}
	now, alone := clock(), spinners.count.Load() == 1
	w.crowded = alone && w.sharesCore()
	// When a whole round of spinners has found nothing, their peers are not running.
	if spinners.served.Load() == served && (!alone || w.crowded) {
		host.offer(now, 0)
		return w.condition.Ready()
	}
	if now-start < overdue {
		host.offer(now, offerWhileYielding)
	} else {
		host.offer(now, offerWhileOverdue)
	}
	return alone && w.burst(shortBurst)
}

// sharesCore reports whether the peer probably needs this very core to answer.
func (w *Waiter) sharesCore() bool { return host.taken.Load() || w.policy.Seats.shared() }
