//go:build linux

package rdma

import (
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/verbs"
)

const (
	// flushTimeout bounds the wait for a failed queue pair to flush its receives.
	// That takes microseconds on a card.
	flushTimeout = 100 * time.Millisecond
	flushPause   = 20 * time.Microsecond
	// discardTimeout bounds a failed handshake's wait for its teardown. Soft-RoCE
	// can take most of a minute when a packet is stuck in a queue.
	discardTimeout = time.Second
)

// ending is how far a driver has got from its stop to its teardown.
type ending struct {
	err         error // why it has stopped, or nil
	stopCalled  bool
	tearingDown bool
	gone        bool     // the kernel's objects are destroyed
	whenGone    []func() // to call then
}

func (d *driver) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.err
}

func (d *driver) Stop(released func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopCalled {
		return
	}
	d.stopCalled = true
	d.stop(net.ErrClosed)
	d.startTeardown()
	switch {
	case released == nil:
	case d.gone:
		go released()
	default:
		d.whenGone = append(d.whenGone, released)
	}
}

// event handles the connection manager's news. Stopping can wait for the
// device, so it does not run on the goroutine that all ids share.
func (d *driver) event(e cm.Event) {
	switch {
	case e.Err != nil:
		go d.fail(e.Err)
	case e.Type == cm.EventDisconnected:
		go d.fail(errDisconnected)
	}
}

// fail stops the lane for a cause seen outside it.
func (d *driver) fail(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stop(cause)
}

// stop ends all use of the queues. Only the first call counts.
func (d *driver) stop(cause error) {
	if d.err != nil {
		return
	}
	d.err = brokenError(cause)
	// Until the lane is open, its objects belong to the handshake.
	if d.running {
		d.running = false
		d.drain()
		d.startTeardown() // at once, since removing a device waits for it
	}
	if d.watchdog.timer != nil {
		d.watchdog.timer.Stop()
	}
	d.peer.Or(uint32(link.Broken))
	d.wakeAll()
	d.report()
}

// drain takes in every write that the device has acknowledged, or ever will. A
// writer that has had a credit relies on that: once its end marker is
// acknowledged, it resends nothing.
func (d *driver) drain() {
	_ = d.takeCompletions() // the lane has its error already
	if !d.flow.Receiving() || d.receivesEnd {
		return
	}
	if d.qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState) != nil {
		_ = d.takeCompletions() // the device is gone, and acknowledges nothing more
		return
	}
	for deadline := time.Now().Add(flushTimeout); ; time.Sleep(flushPause) {
		late := time.Now().After(deadline)
		if err := d.takeCompletions(); d.receivesEnd || late || errors.Is(err, verbs.ErrDeviceRemoved) {
			return
		}
	}
}

func (d *driver) startTeardown() {
	if !d.tearingDown {
		d.tearingDown = true
		go d.teardown()
	}
}

// teardown destroys the kernel's objects.
func (d *driver) teardown() {
	if d.id != nil {
		_ = d.id.Close() // tells the peer; the kernel forgets the id whatever it reports
	}
	for _, c := range slices.Backward(d.closers) {
		closeWithRetries(c)
	}
	d.locked.Store(0)

	d.mu.Lock()
	calls := d.whenGone
	d.gone, d.whenGone = true, nil
	d.mu.Unlock()
	for _, f := range calls {
		f()
	}
}

// closeWithRetries closes an object that nothing depends on any more. A driver
// short of memory can refuse even that, and the object would then hold its pages
// and its device for good, so it is asked again for about a minute.
func closeWithRetries(c io.Closer) {
	for pause := time.Millisecond; pause < time.Minute; pause *= 2 {
		if err := c.Close(); err == nil || errors.Is(err, verbs.ErrClosed) {
			return
		}
		time.Sleep(pause)
	}
}

// afterTeardown calls f once the kernel's objects are destroyed, which may be now.
func (d *driver) afterTeardown(f func()) {
	d.mu.Lock()
	gone := d.gone
	if !gone {
		d.whenGone = append(d.whenGone, f)
	}
	d.mu.Unlock()
	if gone {
		f()
	}
}

// Free unmaps the rings as soon as the device can no longer touch them.
func (d *driver) Free(lent [2][]byte) (release [2]func()) {
	if d.policy != nil {
		d.policy.Close()
	}
	if d.memory == nil {
		return release
	}
	unmap := sync.OnceValue(func() [2]func() { return link.Unmap(d.memory, lent) })
	d.afterTeardown(func() { unmap() })
	for i, b := range lent {
		if len(b) == 0 {
			continue
		}
		release[i] = func() {
			d.afterTeardown(func() {
				if f := unmap()[i]; f != nil {
					f()
				}
			})
		}
	}
	return release
}

// Discard stops and frees a lane that no stream has used, and waits briefly until
// its memory is unpinned.
func Discard(d link.Driver) {
	released := make(chan struct{})
	d.Stop(func() { close(released) })
	d.Free([2][]byte{})
	select {
	case <-released:
	case <-time.After(discardTimeout):
	}
}
