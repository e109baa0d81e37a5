//go:build linux

package rdma

import "time"

// A lane that TCP can replace must notice a dead path within about a second. The
// device's own retries are not enough: a card may round its timeout up, and iWARP
// retries for as long as TCP does. So while some write is unacknowledged, a timer
// posts a fence and waits for it.
const (
	// ackTimeout rounds up to 134 ms, so the device's seven tries take 0.94 s.
	ackTimeout   = 130 * time.Millisecond
	watchdogTick = 250 * time.Millisecond
	// silentTicks is how many ticks a fence may take, with nothing else completing.
	// Ticks are counted so that a pause of this host counts as one.
	silentTicks = 3
)

type watchdog struct {
	idle    bool // the next post starts the timer; never set on a fixed lane
	timer   *time.Timer
	batches uint64 // the driver's count at the last tick
	silent  int
}

func (d *driver) startWatchdog() {
	w := &d.watchdog
	w.idle = false
	if w.timer == nil {
		w.timer = time.AfterFunc(watchdogTick, d.checkPath)
	} else {
		w.timer.Reset(watchdogTick)
	}
}

func (d *driver) checkPath() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.progress()
	w := &d.watchdog
	switch {
	case !d.flow.Fencing() && d.flow.Acknowledged():
		w.idle = true
		return
	case !d.flow.Fencing():
		w.silent = 0
		d.flow.Fence()
		d.progress()
	case w.batches != d.batches:
		w.silent = 0
	default:
		w.silent++
	}
	w.batches = d.batches
	if w.silent >= silentTicks {
		d.stop(errSilent)
	}
	if d.running {
		d.startWatchdog()
	}
}
