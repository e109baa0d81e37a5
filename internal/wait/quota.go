//go:build linux

package wait

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/cpu"
)

const (
	// A process spins only while it is using less than this part of its quota.
	quotaShare = 0.95
	// The process's CPU time is read this often, and may run ahead of its share by quotaBurst.
	usageEvery = time.Millisecond
	quotaBurst = 6 * time.Millisecond
	// Spinning resumes only on a multiple of resumeEvery on the wall clock. The two ends of a
	// connection gain most if they spin at the same time, and this lets them agree without a word.
	resumeEvery = 20 * time.Millisecond
	// quotaPeriod is the usual period of a quota, and how often throttling is looked for.
	quotaPeriod = 100 * time.Millisecond
	// Throttling means that other processes draw on the same quota. The share is then cut to this
	// part of what the process was using, and regains the whole quota over the time of recovery.
	throttledCut = 0.75
	recovery     = time.Minute
)

// processQuota returns nil if the process has no CPU quota.
var processQuota = sync.OnceValue(func() *governor {
	q := cpu.ReadQuota(os.DirFS("/"))
	if q.Cores == 0 {
		return nil
	}
	return newGovernor(q.Cores, cpu.ProcessTime, q.Throttled, clock())
})

// A governor stops all spinning in the process when that would use up its CPU quota. The kernel
// stops a group that has none left for the rest of the period, which is far worse than sleeping.
type governor struct {
	next   atomic.Int64 // the clock at which to update
	closed atomic.Bool

	cores           float64
	used, throttled func() time.Duration

	mu            sync.Mutex // guards the rest
	share         float64    // in cores
	credit        time.Duration
	last, period  reading   // at the last update, and at the start of the period
	slot          time.Time // of resumeEvery, at the last update
	justCut       bool
	lastThrottled time.Duration
}

// A reading is the process's CPU time at a time on the clock.
type reading struct{ at, used time.Duration }

func newGovernor(cores float64, used, throttled func() time.Duration, now time.Duration) *governor {
	r := reading{now, used()}
	return &governor{cores: cores, used: used, throttled: throttled, share: quotaShare * cores, last: r, period: r, lastThrottled: throttled()}
}

// allows reports whether the process may spin. A nil governor always does.
func (g *governor) allows(now time.Duration) bool {
	if g == nil {
		return true
	}
	if int64(now) >= g.next.Load() && g.mu.TryLock() {
		g.next.Store(int64(now + usageEvery))
		g.update(reading{now, g.used()}, time.Now().Truncate(resumeEvery))
		g.mu.Unlock()
	}
	return !g.closed.Load()
}

func (g *governor) update(r reading, slot time.Time) {
	if elapsed := r.at - g.period.at; elapsed >= quotaPeriod {
		throttled := g.throttled()
		// Throttling that began before the last cut, or long ago, says nothing about the present share.
		if g.justCut = !g.justCut && throttled > g.lastThrottled && elapsed < 5*quotaPeriod; g.justCut {
			g.share = throttledCut * min(g.share, float64(r.used-g.period.used)/float64(elapsed))
		} else {
			g.share = min(g.share+g.cores*float64(elapsed)/float64(recovery), quotaShare*g.cores)
		}
		g.period, g.lastThrottled = r, throttled
	}
	earned := time.Duration(g.share * float64(r.at-g.last.at))
	g.credit = min(max(g.credit+earned-(r.used-g.last.used), -quotaPeriod), quotaBurst)
	g.last = r
	g.closed.Store(g.credit < 0 || g.closed.Load() && slot.Equal(g.slot))
	g.slot = slot
}
