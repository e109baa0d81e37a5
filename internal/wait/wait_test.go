//go:build linux

package wait

import (
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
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

// spins returns how many of n waits for nothing polled at all.
func spins(p *Policy, n int) (count int) {
	looked := false
	w := p.Waiter(condition(func() bool { looked = true; return false }))
	for range n {
		if looked = false; w.Wait() || looked {
			count++
		}
	}
	return count
}

func TestHopelessWaitsRarelySpin(t *testing.T) {
	leaktest.Check(t)
	const n = 2000
	most := int(n * maxCost / retryShare / maxSpin)
	if spun := spins(policy(t, Adaptive), n); spun > most {
		t.Errorf("%d of %d hopeless waits spun, want at most %d", spun, n, most)
	}
	if spun := spins(policy(t, Sleep), n); spun > 0 {
		t.Errorf("%d waits spun in Sleep mode", spun)
	}
}

func TestPromptWaitsComeToSpin(t *testing.T) {
	w := policy(t, Adaptive).Waiter(condition(func() bool { return true }))
	for deadline, run := time.Now().Add(time.Minute), 0; run < 1000; run++ {
		if !w.Wait() {
			run = 0
		}
		if time.Now().After(deadline) {
			t.Fatal("waits that end at once keep sleeping")
		}
	}
}

func TestASpinnerLeavesACrowdedCore(t *testing.T) {
	w := policy(t, Adaptive).Waiter(condition(func() bool { return true }))
	w.policy.quota, w.crowded = nil, true
	w.budget.add(maxBalance)
	last.move.Store(math.MinInt64)
	if first, second := w.Wait(), w.Wait(); first != oneCore || !second {
		t.Errorf("got %v and %v; want one sleep if there is another core, and then none", first, second)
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
