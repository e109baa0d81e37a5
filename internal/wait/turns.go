//go:build linux

package wait

import (
	"errors"
	"fmt"
	"os"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// turnEvery bounds how long spinners keep the network poller from running.
	turnEvery = 100 * time.Microsecond
	// checkEvery is the time between checks once they keep finding an idle
	// processor. A check takes about 2 µs, and would show in the tail latency.
	checkEvery = time.Millisecond
)

// turns gives the network poller its turn. Go runs yielded goroutines before
// it polls the network, so while spinners occupy every processor each socket
// in the process would wait some 10 ms for the runtime's monitor.
//
// So when no processor is idle, one spinner parks in the poller on an event
// that is already due, and the rest park behind it. The run queues drain, the
// poller runs, and it returns that spinner along with every ready socket.
type turns struct {
	next    atomic.Int64 // the clock at which the next turn is due
	pausing atomic.Bool
	procs   atomic.Int32 // GOMAXPROCS at the last turn
	pause   sync.RWMutex // held for writing during a pause

	keeper   sync.Mutex // guards the rest
	samples  [2]metrics.Sample
	interval time.Duration
	event    *os.File
	raw      syscall.RawConn
	step     func(fd uintptr) bool
	fired    bool
}

func newTurns() (*turns, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("create an event descriptor: %w (raise ulimit -n)", err)
	}
	t := &turns{event: os.NewFile(uintptr(fd), "eventfd")}
	if t.raw, err = t.event.SyscallConn(); err != nil {
		return nil, errors.Join(err, t.event.Close())
	}
	t.samples[0].Name = "/sched/goroutines/running:goroutines"
	t.samples[1].Name = "/sched/gomaxprocs:threads"
	t.step = t.fireOnce
	t.saturated()
	return t, nil
}

func (t *turns) Close() error { return t.event.Close() }

// share takes or waits out a turn if one is due.
func (t *turns) share(now time.Duration) {
	if t.pausing.Load() {
		t.pause.RLock()
		t.pause.RUnlock() //nolint:staticcheck // only the waiting matters
		return
	}
	if int64(now) < t.next.Load() || !t.keeper.TryLock() {
		return
	}
	if t.saturated() {
		t.pause.Lock()
		t.pausing.Store(true)
		t.fired = false
		_ = t.raw.Read(t.step) // fails only once closed, when nobody spins
		t.pausing.Store(false)
		t.pause.Unlock()
		now, t.interval = clock(), 0
	}
	t.interval = min(max(2*t.interval, turnEvery), checkEvery)
	t.next.Store(int64(now + t.interval))
	t.keeper.Unlock()
}

// saturated reports whether every processor is running a goroutine. An idle
// one would be waiting in the poller already.
func (t *turns) saturated() bool {
	metrics.Read(t.samples[:])
	running, procs := t.samples[0].Value.Uint64(), t.samples[1].Value.Uint64()
	t.procs.Store(int32(procs))
	return running >= procs
}

var one = [8]byte{1}

// fireOnce makes the event due and asks to park; called again, it is done.
// Each write is a new edge, so the counter never needs reading.
func (t *turns) fireOnce(fd uintptr) bool {
	if t.fired {
		return true
	}
	t.fired = true
	_, err := unix.Write(int(fd), one[:])
	return err != nil
}
