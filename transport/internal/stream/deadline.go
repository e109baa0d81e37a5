package stream

import (
	"net"
	"sync"
	"time"
)

// A deadline reports its expiry through a callback, so that calls need not
// read the clock. Servers push deadlines forward on every request; the timer
// is then left alone, and set again when it fires early.
type deadline struct {
	changed func(expired bool)

	mu      sync.Mutex
	when    time.Time // zero if there is none
	firesAt time.Time // zero if the timer is not running
	timer   *time.Timer
	expired bool
	closed  bool
}

func (d *deadline) set(t time.Time) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return net.ErrClosed
	}
	d.when = t
	d.update()
	return nil
}

func (d *deadline) fire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.firesAt = time.Time{}
	if !d.closed {
		d.update()
	}
}

func (d *deadline) update() {
	expired := false
	if !d.when.IsZero() {
		left := time.Until(d.when)
		if expired = left <= 0; !expired && (d.firesAt.IsZero() || d.when.Before(d.firesAt)) {
			d.firesAt = d.when
			if d.timer == nil {
				d.timer = time.AfterFunc(left, d.fire)
			} else {
				d.timer.Reset(left)
			}
		}
	}
	if expired != d.expired {
		d.expired = expired
		d.changed(expired)
	}
}

func (d *deadline) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	if d.timer != nil {
		d.timer.Stop()
	}
}
