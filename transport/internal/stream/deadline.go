package stream

import (
	"net"
	"sync"
	"time"
)

// A deadline reports its expiry as a reason to stop, so that calls need not
// read the clock. Servers push deadlines forward on every request; the timer
// is then left alone, and set again when it fires early.
type deadline struct {
	mu      sync.Mutex
	when    time.Time // zero if there is none
	firesAt time.Time // zero if the timer is not running
	timer   *time.Timer
	expired bool
	closed  bool
}

func (s *Stream) setDeadline(of *side, t time.Time) error {
	d := &of.deadline
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return net.ErrClosed
	}
	d.when = t
	s.updateDeadline(of)
	return nil
}

func (s *Stream) fireDeadline(of *side) {
	d := &of.deadline
	d.mu.Lock()
	defer d.mu.Unlock()
	d.firesAt = time.Time{}
	if !d.closed {
		s.updateDeadline(of)
	}
}

func (s *Stream) updateDeadline(of *side) {
	d, expired := &of.deadline, false
	if !d.when.IsZero() {
		left := time.Until(d.when)
		if expired = left <= 0; !expired && (d.firesAt.IsZero() || d.when.Before(d.firesAt)) {
			d.firesAt = d.when
			if d.timer == nil {
				d.timer = time.AfterFunc(left, func() { s.fireDeadline(of) })
			} else {
				d.timer.Reset(left)
			}
		}
	}
	if expired == d.expired {
		return
	}
	if d.expired = expired; expired {
		s.halt(of, stopExpired)
	} else {
		of.stop.And(^stopExpired)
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
