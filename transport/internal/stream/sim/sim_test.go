package sim

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
)

// seedsVariable names the seeds to run in place of the usual ones, as in 5000-5999.
const seedsVariable = "RINGLANE_SIM_SEEDS"

func TestRandomPrograms(t *testing.T) {
	first, last := uint64(1), uint64(2000)
	switch chosen := os.Getenv(seedsVariable); {
	case chosen != "":
		if _, err := fmt.Sscanf(chosen, "%d-%d", &first, &last); err != nil {
			t.Fatalf("%s is %q; give a range such as 5000-5999", seedsVariable, chosen)
		}
	case labtest.Long() && labtest.Race:
		last = 10_000
	case labtest.Long():
		last = 200_000
	case labtest.Race:
		last = 500
	}
	reached := simulate(t, first, last, (*world).improvise)
	t.Logf("%+v", reached)
	if last-first >= 499 && !t.Failed() && min(reached.laneBytes, reached.resends, reached.cleanEnds, reached.resets, reached.loans) == 0 {
		t.Error("the runs no longer reach every kind of event")
	}
}

// simulate runs a play with each seed, until one fails.
func simulate(t *testing.T, first, last uint64, play func(*world)) (reached tally) {
	// On one processor goroutines take turns where the seed says, or nearly.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	running := watchProgress(t)
	for seed := first; seed <= last && !t.Failed(); seed++ {
		running.Store(seed)
		synctest.Test(t, func(t *testing.T) {
			if err := newWorld(seed, &reached).run(play); err != nil {
				t.Errorf("seed %d: %v", seed, err)
			}
		})
	}
	return reached
}

// watchProgress ends the process, with all stacks, if the seed that is stored in
// its result stops changing. Fake time stands still while a goroutine spins or
// waits for a mutex. It counts ticks, so that a suspended process does not fail.
func watchProgress(t *testing.T) *atomic.Uint64 {
	var running atomic.Uint64
	go func() {
		for last, ticks := running.Load(), 0; t.Context().Err() == nil; ticks++ {
			time.Sleep(100 * time.Millisecond)
			if seed := running.Load(); seed != last {
				last, ticks = seed, 0
			}
			if ticks == 200 {
				debug.SetTraceback("all")
				panic(fmt.Sprintf("--- FAIL: seed %d spins or deadlocks", last))
			}
		}
	}()
	return &running
}
