//go:build linux

package wait

import (
	"math/rand/v2"
	"testing"
	"time"
)

const micro = time.Microsecond

// A simulated waiter works on each message and then waits for the next, on a clock of its own.
type simulated struct {
	budget
	work, sleepCost time.Duration
	used            usage
}

// run returns the CPU time of n messages as a multiple of what sleeping would have used, and the
// share of the waits that slept.
func (s *simulated) run(n int, wait func(i int) time.Duration) (cost, slept float64) {
	before := s.used.cpu
	for i := range n {
		s.used.cpu += s.work
		s.used.waits++
		took, limit := wait(i), s.limit(false)
		s.used.at += s.work + took
		if limit == 0 {
			s.slept(func() usage { return s.used })
		} else {
			s.spun(s.work, min(took, limit), took <= limit)
			s.used.cpu += min(took, limit)
		}
		if took > limit {
			s.used.cpu += s.sleepCost
			slept++
		}
	}
	return float64(s.used.cpu-before) / float64(time.Duration(n)*(s.work+s.sleepCost)), slept / float64(n)
}

func steady(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }

func TestSpinningNeverCostsMuchMoreThanSleeping(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, work := range []time.Duration{0, 20 * micro, 150 * micro, time.Millisecond} {
		for _, sleepCost := range []time.Duration{minSaving, 50 * micro} {
			for mean := micro; mean < 20*time.Millisecond; mean += mean / 2 {
				for name, wait := range map[string]func(int) time.Duration{
					"steady": steady(mean),
					"random": func(int) time.Duration { return time.Duration(rng.ExpFloat64() * float64(mean)) },
					"bursts": func(i int) time.Duration { return []time.Duration{micro, micro, micro, 4 * mean}[i%4] },
				} {
					s := simulated{work: work, sleepCost: sleepCost}
					if cost, _ := s.run(2000, wait); cost > 1.6 {
						t.Errorf("%s waits of %v, work of %v and sleeps of %v: %.2f times the cost of sleeping", name, mean, work, sleepCost, cost)
					}
				}
			}
		}
	}
}

func TestSparseWaitsNeverSpin(t *testing.T) {
	s := simulated{work: 20 * micro, sleepCost: 50 * micro}
	if cost, _ := s.run(1000, steady(time.Millisecond)); cost != 1 {
		t.Errorf("%.2f times the cost of sleeping", cost)
	}
}

func TestTheBudgetFollowsTheTraffic(t *testing.T) {
	s := simulated{work: 30 * micro, sleepCost: 40 * micro}
	rarePause := func(i int) time.Duration {
		if i%200 == 0 {
			return time.Second
		}
		return 40 * micro
	}
	for _, step := range []struct {
		name            string
		wait            func(int) time.Duration
		sleepCost       time.Duration
		atLeast, atMost float64 // of the waits sleep
	}{
		{"a peer as fast as we are", steady(40 * micro), 40 * micro, 0, 0.02},
		{"the same with pauses", rarePause, 40 * micro, 0, 0.02},
		{"a slow peer", steady(200 * micro), 40 * micro, 0.9, 1},
		{"a fast peer again", steady(40 * micro), 40 * micro, 0, 0.02},
		{"sleeping has become cheap", steady(60 * micro), 5 * micro, 0.5, 1},
	} {
		s.sleepCost = step.sleepCost
		if _, slept := s.run(20000, step.wait); slept < step.atLeast || slept > step.atMost {
			t.Errorf("%s: %.3f of the waits slept, want %v to %v", step.name, slept, step.atLeast, step.atMost)
		}
	}
}

// underQuota simulates half a minute of a process that uses 0.4 cores when it sleeps and 2 when it
// spins, in a group with 1.5 cores of which others take some. It returns the shares of the time for
// which the process spun and for which the group was throttled.
func underQuota(others float64) (spun, throttled float64) {
	const cores, length = 1.5, 30 * time.Second
	var used, inPeriod, stopped, spinning time.Duration
	g := newGovernor(cores, func() time.Duration { return used }, func() time.Duration { return stopped }, 0)
	for now := time.Duration(0); now < length; now += usageEvery {
		if now%quotaPeriod == 0 {
			inPeriod = 0
		}
		if float64(inPeriod) >= cores*float64(quotaPeriod) {
			stopped += usageEvery
			continue
		}
		rate := 0.4
		if g.update(reading{now, used}, time.Time{}.Add(now).Truncate(resumeEvery)); !g.closed.Load() {
			rate, spinning = 2, spinning+usageEvery
		}
		used += time.Duration(rate * float64(usageEvery))
		inPeriod += time.Duration((rate + others) * float64(usageEvery))
	}
	return float64(spinning) / float64(length), float64(stopped) / float64(length)
}

func TestSpinningStaysWithinAQuota(t *testing.T) {
	if spun, throttled := underQuota(0); spun < 0.4 || throttled > 0 {
		t.Errorf("alone in its group, a process spun for %.3f of the time and was throttled for %.3f", spun, throttled)
	}
	if spun, throttled := underQuota(0.7); spun < 0.1 || throttled > 0.005 {
		t.Errorf("beside others, a process spun for %.3f of the time and was throttled for %.3f", spun, throttled)
	}
}
