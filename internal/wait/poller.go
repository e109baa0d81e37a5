//go:build linux

package wait

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/cpu"
)

// Cores says where a poller may run.
type Cores struct {
	// Chosen lists the cores that the user wants pollers on.
	Chosen []int
	// Near lists the cores close to the device. With none chosen, one poller
	// runs on the last of these that the process may use, or else on the last
	// of all that it may use.
	Near []int
}

// A poller is a thread on one core that watches the conditions of parked
// callers. It never sleeps while it has one to watch.
type poller struct {
	core  int
	turns *turns
	users int // guarded by pollers

	mu       sync.Mutex
	arrivals []*Waiter
	arrived  atomic.Bool
	work     chan struct{} // signalled on arrival, closed after the last user
	done     chan struct{}
}

var pollers struct {
	sync.Mutex
	byCore map[int]*poller
}

// CheckCores returns an error unless this process may run on all the cores.
func CheckCores(cores []int) error {
	_, err := Cores{Chosen: cores}.candidates()
	return err
}

func (c Cores) candidates() ([]int, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, fmt.Errorf("read the CPU affinity: %w", err)
	}
	for _, core := range c.Chosen {
		if core < 0 || !allowed.IsSet(core) {
			return nil, fmt.Errorf("this process may not run on core %d: %w (choose from Cpus_allowed_list in /proc/self/status)", core, unix.EINVAL)
		}
	}
	if len(c.Chosen) > 0 {
		return c.Chosen, nil
	}
	for _, core := range slices.Backward(c.Near) {
		if allowed.IsSet(core) {
			return []int{core}, nil
		}
	}
	last := -1
	for left := allowed.Count(); left > 0; {
		if last++; allowed.IsSet(last) {
			left--
		}
	}
	return []int{last}, nil
}

// acquirePoller returns the least used poller on the cores.
func acquirePoller(cores Cores, t *turns) (*poller, error) {
	candidates, err := cores.candidates()
	if err != nil {
		return nil, err
	}
	pollers.Lock()
	defer pollers.Unlock()
	users := func(core int) int {
		if p := pollers.byCore[core]; p != nil {
			return p.users
		}
		return 0
	}
	core := slices.MinFunc(candidates, func(a, b int) int { return users(a) - users(b) })
	p := pollers.byCore[core]
	if p == nil {
		p = &poller{core: core, turns: t, work: make(chan struct{}, 1), done: make(chan struct{})}
		pinned := make(chan error)
		go p.run(pinned)
		if err := <-pinned; err != nil {
			return nil, err
		}
		if pollers.byCore == nil {
			pollers.byCore = map[int]*poller{}
		}
		pollers.byCore[core] = p
	}
	p.users++
	return p, nil
}

func (p *poller) release() {
	pollers.Lock()
	defer pollers.Unlock()
	if p.users--; p.users == 0 {
		delete(pollers.byCore, p.core)
		close(p.work)
		<-p.done
	}
}

// watch parks the caller until its condition holds.
func (p *poller) watch(w *Waiter) {
	p.add(w)
	<-w.woken
}

func (p *poller) add(w *Waiter) {
	p.mu.Lock()
	p.arrivals = append(p.arrivals, w)
	p.arrived.Store(true)
	p.mu.Unlock()
	select {
	case p.work <- struct{}{}:
	default:
	}
}

func (p *poller) run(pinned chan<- error) {
	defer close(p.done)
	unpin, err := Pin(p.core)
	if pinned <- err; err != nil {
		return
	}
	defer unpin()
	var watched []*Waiter
	for range p.work {
		for watched = p.admit(watched); len(watched) > 0; watched = p.admit(watched) {
			before := len(watched)
			if watched = slices.DeleteFunc(watched, wakeIfReady); len(watched) < before {
				// The woken goroutine is queued on this processor.
				runtime.Gosched()
			}
			cpu.Relax()
			p.turns.share(clock())
		}
	}
}

func (p *poller) admit(watched []*Waiter) []*Waiter {
	if !p.arrived.Load() {
		return watched
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.arrived.Store(false)
	watched = append(watched, p.arrivals...)
	clear(p.arrivals)
	p.arrivals = p.arrivals[:0]
	return watched
}

// A Chore is work that a poller does for a connection with nobody waiting.
type Chore struct{ waiter Waiter }

// Chore returns a chore that polls c until it is ready, or nil unless the mode is Busy.
func (p *Policy) Chore(c Condition) *Chore {
	if p.poller == nil {
		return nil
	}
	return &Chore{Waiter{policy: p, condition: c}}
}

// Start hands the chore to the poller. It must be done before the policy is closed.
func (c *Chore) Start() { c.waiter.policy.poller.add(&c.waiter) }

func wakeIfReady(w *Waiter) bool {
	if !w.condition.Ready() {
		return false
	}
	if w.woken != nil {
		w.woken <- struct{}{}
	}
	return true
}

// Pin keeps the calling goroutine on one core until it calls unpin.
func Pin(core int) (unpin func(), err error) {
	runtime.LockOSThread()
	var before, only unix.CPUSet
	if core >= 0 {
		only.Set(core)
	}
	if err = unix.SchedGetaffinity(0, &before); err == nil {
		err = unix.SchedSetaffinity(0, &only)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return nil, fmt.Errorf("pin a thread to core %d: %w (choose from Cpus_allowed_list in /proc/self/status)", core, err)
	}
	return func() {
		// A thread that cannot be restored stays locked, and ends with its goroutine.
		if unix.SchedSetaffinity(0, &before) == nil {
			runtime.UnlockOSThread()
		}
	}, nil
}
