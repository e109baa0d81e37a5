//go:build linux

package ud

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// deadline is a time that sleepers can select on. Moving one that has not passed
// allocates nothing, since callers do that for every datagram.
type deadline struct {
	expired atomic.Bool

	mu    sync.Mutex
	at    time.Time
	timer *time.Timer
	c     chan struct{} // closed when the deadline passes; made when first asked for
}

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.at = t
	d.update()
}

// update brings everything in line with d.at. A timer that fires late, for an
// earlier value, therefore does no harm.
func (d *deadline) update() {
	left := time.Until(d.at)
	expired := !d.at.IsZero() && left <= 0
	if was := d.expired.Swap(expired); was && !expired {
		d.c = nil
	} else if !was && expired && d.c != nil {
		close(d.c)
	}
	switch pending := !d.at.IsZero() && !expired; {
	case pending && d.timer == nil:
		d.timer = time.AfterFunc(left, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.update()
		})
	case pending:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
}

func (d *deadline) done() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.c == nil {
		if d.c = make(chan struct{}); d.expired.Load() {
			close(d.c)
		}
	}
	return d.c
}

// check returns why a call must fail at once, if it must.
func (d *deadline) check(life context.Context) error {
	if life.Err() != nil {
		return context.Cause(life)
	}
	if d.expired.Load() {
		return os.ErrDeadlineExceeded
	}
	return nil
}

// await sleeps until c is ready, or the call must fail.
func (d *deadline) await(life context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-d.done():
		return os.ErrDeadlineExceeded
	case <-life.Done():
		return context.Cause(life)
	}
}
