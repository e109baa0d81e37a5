//go:build linux

package rdma

import (
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
)

// A driver implements [link.Driver]. Whoever calls it drives the device. The
// completion queue is armed, so that the device's goroutine steps in, only while
// a caller sleeps, something waits to be sent, or the stream has asked for news.
type driver struct {
	peer     atomic.Uint32 // a link.End
	ready    atomic.Bool   // the peer can take our writes; stored with mu held
	locked   atomic.Int64
	sleepers [2]struct {
		parked atomic.Bool
		wake   chan struct{}
	}
	// A caller that spins polls the queue, so arming is put off until it stops.
	spinners atomic.Int32
	armLater atomic.Bool

	resources

	mu sync.Mutex
	queues
	flow     flow.Flow
	inbound  *ring.Writer // the device's side of the receive ring
	outbound *ring.Reader // and of the send ring
	running  bool         // between open and stop
	armed    bool
	chore    *wait.Chore // nil unless a busy poller makes background progress
	hasChore bool
	watchdog watchdog
	ending

	changed     func() // nil before Start
	awaitsKey   bool   // the peer's first immediate is the key of its ring
	awaitsBytes bool   // call changed when bytes arrive
	watched     bool   // call changed when anything arrives
	probed      uint64 // the send position at the last probe of an idle lane
	delivered   bool   // as last reported
}

func newDriver() *driver {
	d := &driver{}
	for i := range d.sleepers {
		d.sleepers[i].wake = make(chan struct{}, 1)
	}
	return d
}

func (d *driver) Start(changed func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.changed = changed
	d.awaitsBytes = d.inbound.Len() == 0
	d.progress()
	d.report() // covers all that came before
}

// report calls changed, outside the driver's lock and methods.
func (d *driver) report() {
	if d.changed != nil {
		go d.changed()
	}
}

func (d *driver) PeerReady() bool {
	if !d.ready.Load() {
		d.Poll()
	}
	return d.ready.Load()
}

func (d *driver) Poll() {
	// Whoever has the lock is polling too, and Sleep checks again under it.
	if d.mu.TryLock() {
		d.progress()
		d.mu.Unlock()
	}
}

// Sent posts first, so that polling adds nothing to the latency. The rest is
// progress, without its second flush if no completion has come.
func (d *driver) Sent() {
	d.mu.Lock()
	if pending, batches := d.flush(), d.batches; d.running {
		if d.reap(); d.batches != batches || !d.running {
			pending = d.flush()
		}
		if d.needsEvent(pending) {
			d.progress()
		}
	}
	d.mu.Unlock()
}

func (d *driver) Consumed() {
	d.mu.Lock()
	if d.flush() {
		d.progress()
	}
	d.mu.Unlock()
}

func (d *driver) Hurry() {
	d.mu.Lock()
	defer d.mu.Unlock()
	consumed, _ := d.inbound.Cursors()
	d.flow.Hurry(consumed)
	d.progress()
}

func (d *driver) Watch() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.watched = true
	// The peer's end may have died since it acknowledged bytes that it has not read.
	// One probe is enough for them: its completion wakes the stream, which would ask again.
	if _, written := d.outbound.Cursors(); written != d.probed && d.flow.Uncredited() && !d.flow.Fencing() {
		d.probed = written
		d.flow.Fence()
	}
	d.progress()
}

func (d *driver) Peer() link.End { return link.End(d.peer.Load()) }

func (d *driver) Locked() int { return int(d.locked.Load()) }

func (d *driver) Shut(end link.End) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if end&link.Reset != 0 {
		end |= link.Closed
	}
	if end&link.Leaving != 0 && !d.flow.MayLeave {
		d.stop(errCannotLeave)
	}
	if d.running || d.flow.Peer()&flow.Closed != 0 {
		d.flow.End(flow.End(end))
	}
	d.checkDelivered()
	d.progress()
}

func (d *driver) checkDelivered() {
	was := d.delivered
	d.delivered = d.flow.Delivered()
	if d.delivered && !was {
		d.report()
	}
}

func (d *driver) Delivered() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.progress()
	return d.delivered
}

func (d *driver) Confirmed() uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.progress()
	return d.flow.Credited()
}

// progress takes completions and posts what they allow. If work is left over, or
// the stream has asked for news, it arranges to be called again without the program.
func (d *driver) progress() {
	for d.running {
		if d.reap(); !d.needsEvent(d.flush()) {
			return
		}
		d.arm() // which misses completions that are already there, so poll again
	}
}

// needsEvent reports whether the queue must be armed, since nobody else would take the next completion.
func (d *driver) needsEvent(pending bool) bool {
	if pending && d.chore != nil {
		d.startChore()
		pending = false
	}
	return (pending || d.awaitsBytes || d.watched) && !d.armed && !d.leaveToSpinner()
}

// leaveToSpinner reports whether a caller is spinning, and will call progress when it stops.
func (d *driver) leaveToSpinner() bool {
	if d.spinners.Load() == 0 {
		return false
	}
	d.armLater.Store(true)
	return d.spinners.Load() != 0
}

// arm asks for an event at the next completion.
func (d *driver) arm() {
	if d.armed || !d.running {
		return
	}
	d.armed = true
	if err := d.cq.Arm(); err != nil {
		d.stop(err)
	}
}

// notified handles the event. Sleepers that are not satisfied arm again.
func (d *driver) notified() {
	d.mu.Lock()
	d.armed = false
	d.progress()
	d.mu.Unlock()
	d.wakeAll()
}

func (d *driver) startChore() {
	if !d.hasChore {
		d.hasChore = true
		d.chore.Start()
	}
}

// backlog is the condition on which a busy poller makes progress.
type backlog driver

func (b *backlog) Ready() bool {
	d := (*driver)(b)
	if !d.mu.TryLock() {
		return false
	}
	defer d.mu.Unlock()
	d.progress()
	d.hasChore = d.flush()
	return !d.hasChore
}

// A waiter tells its driver when a caller is spinning.
type waiter struct {
	wait.Waiter
	driver *driver
}

func (d *driver) Waiter(c link.Condition) link.Waiter {
	return &waiter{d.policy.Waiter(c), d}
}

func (w *waiter) Wait() bool {
	w.driver.spinners.Add(1)
	ready := w.Waiter.Wait()
	w.driver.endSpin()
	return ready
}

func (d *driver) endSpin() {
	if d.spinners.Add(-1) == 0 && d.armLater.Load() {
		d.mu.Lock()
		d.armLater.Store(false)
		d.progress()
		d.mu.Unlock()
	}
}

func (d *driver) Sleep(direction link.Direction, c link.Condition) {
	if !d.prepareToSleep(direction, c) {
		<-d.sleepers[direction].wake
	}
	d.sleepers[direction].parked.Store(false)
}

// prepareToSleep asks for a wake-up, and reports whether there is no need of it.
func (d *driver) prepareToSleep(direction link.Direction, c link.Condition) bool {
	d.sleepers[direction].parked.Store(true)
	d.mu.Lock()
	d.arm()
	d.progress()
	d.mu.Unlock()
	return c.Ready()
}

func (d *driver) Interrupt(direction link.Direction) {
	if s := &d.sleepers[direction]; s.parked.Load() {
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

func (d *driver) wakeAll() {
	d.Interrupt(link.In)
	d.Interrupt(link.Out)
}
