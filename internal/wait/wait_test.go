//go:build linux

package wait

import (
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
)

type condition func() bool

func (c condition) Ready() bool { return c() }

func policy(t *testing.T, mode Mode, cores ...int) *Policy {
	t.Helper()
	p, err := NewPolicy(mode, Cores{Chosen: cores})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

// spins returns how many of n waits for nothing, a pause apart, looked at all.
func spins(p *Policy, n int, pause time.Duration) (count int) {
	looked := false
	w := p.Waiter(condition(func() bool { looked = true; return false }))
	for range n {
		time.Sleep(pause)
		if looked = false; w.Wait() || looked {
			count++
		}
	}
	return count
}

func TestSpinningStopsWhenItDoesNotPay(t *testing.T) {
	leaktest.Check(t)
	if n := spins(policy(t, Adaptive), 5000, 0); n > 5000/100 || n == 0 && quotaAllowsSpinning() {
		t.Errorf("%d of 5000 hopeless waits spun", n)
	}
	if n := spins(policy(t, Adaptive), 20, 2*sparse); n > 0 {
		t.Errorf("%d sparse waits spun", n)
	}
	if n := spins(policy(t, Sleep), 100, 0); n > 0 {
		t.Errorf("%d waits spun in Sleep mode", n)
	}
}

func TestABusyHostStopsSpinningForAWhile(t *testing.T) {
	var o offers
	at := time.Hour
	lose := func(after time.Duration) {
		at += after + 2*timeSlice
		o.lost(at-2*timeSlice, at)
	}
	for _, step := range []struct {
		after time.Duration
		rests bool
	}{{0, false}, {2 * lossesApart, false}, {lossesApart / 2, true}, {rest + lossesApart/2, true}, {2 * rest, false}} {
		if lose(step.after); o.resting(at) != step.rests || o.resting(at+rest) {
			t.Fatalf("%v after the last loss: resting is %v, and after a rest %v", step.after, o.resting(at), o.resting(at+rest))
		}
	}

	host.restEnd.Store(math.MaxInt64)
	defer host.restEnd.Store(0)
	if n := spins(policy(t, Adaptive), 1000, 0); n > 0 {
		t.Errorf("%d waits spun during a rest", n)
	}
}

func TestASpinnerLeavesACrowdedCore(t *testing.T) {
	if oneCore || !quotaAllowsSpinning() {
		t.Skip("needs two cores")
	}
	w := policy(t, Adaptive).Waiter(condition(func() bool { return true }))
	w.trust, w.crowded = trusted, true
	host.moved.Store(math.MinInt64)
	if w.Wait() || !w.Wait() {
		t.Error("want one sleep, and then none")
	}
}

func TestSeatsTellWhetherACoreIsShared(t *testing.T) {
	var a, b atomic.Uint32
	ours, theirs := Seats{Own: &a, Peer: &b}, Seats{Own: &b, Peer: &a}
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	for core, left := 0, allowed.Count(); left > 0; core++ {
		if !allowed.IsSet(core) {
			continue
		}
		left--
		unpin, err := Pin(core)
		if err != nil {
			t.Fatal(err)
		}
		if ours.shared() || !theirs.shared() || !ours.shared() || a.Load() != uint32(core+1) {
			t.Errorf("on core %d the seats are %d and %d", core, a.Load(), b.Load())
		}
		unpin()
	}
}

func TestBusyWaitsEndOnThePinnedPoller(t *testing.T) {
	leaktest.Check(t)
	cores, err := Cores{}.candidates()
	if err != nil {
		t.Fatal(err)
	}
	p := policy(t, Busy, cores[0])
	w := p.Waiter(condition(func() bool {
		var set unix.CPUSet
		return unix.SchedGetaffinity(0, &set) == nil && set.Count() == 1 && set.IsSet(cores[0])
	}))
	if !w.Wait() {
		t.Error("a busy wait gave up")
	}
	done := make(chan struct{})
	p.Chore(condition(func() bool { close(done); return true })).Start()
	<-done
	for _, core := range []int{-1, 1 << 20} {
		if CheckCores([]int{core}) == nil {
			t.Errorf("core %d was accepted", core)
		}
	}
}

// With every processor spinning, a turn must bring a ready socket's reader back.
func TestTurnsRunTheNetworkPoller(t *testing.T) {
	leaktest.Check(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	turns := policy(t, Busy).turns
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	defer w.Close()
	var reads atomic.Int32
	go func() {
		for b := make([]byte, 1); ; reads.Add(1) {
			if _, err := r.Read(b); err != nil {
				return
			}
		}
	}()
	const rounds = 200
	taken := 0
	for round := range int32(rounds) {
		_, _ = w.Write([]byte{0})
		for ; reads.Load() == round; taken++ {
			turns.next.Store(0)
			turns.share(clock())
			runtime.Gosched()
		}
	}
	// Left to the runtime's monitor, each round would take thousands of yields.
	if taken > 10*rounds {
		t.Errorf("%d reads took %d turns", rounds, taken)
	}
}

func TestQuota(t *testing.T) {
	for want, files := range map[float64]map[string]string{
		math.Inf(1): {"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/cpu.max": "max 100000\n"},
		0.5:         {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "400000 100000\n", "sys/fs/cgroup/a/cpu.max": "50000 100000\n"},
		1.5: {
			"proc/self/cgroup":                    "4:memory:/x\n3:cpu,cpuacct:/docker/x\n",
			"sys/fs/cgroup/cpu/cpu.cfs_quota_us":  "150000\n",
			"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
		},
	} {
		root := fstest.MapFS{}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := Quota(root); got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func FuzzQuota(f *testing.F) {
	f.Add("0::/../a\n", "-1 100000")
	f.Fuzz(func(t *testing.T, groups, limit string) {
		if q := Quota(fstest.MapFS{"proc/self/cgroup": {Data: []byte(groups)}, "sys/fs/cgroup/cpu.max": {Data: []byte(limit)}}); !(q > 0) {
			t.Errorf("quota %v", q)
		}
	})
}
