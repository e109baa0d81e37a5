//go:build linux

package cm

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
)

// Locks nest in this order: Channel.delivering, ID.serving, ID.mu, migration,
// Channel.exclusion, Channel.io, and last Channel.mu or ID.inboxMu.

// Channel is an event channel: one descriptor and one goroutine that serve any
// number of ids.
type Channel struct {
	kernel kernel.Kernel
	done   chan struct{} // closed when the goroutine and its workers have ended

	delivering sync.Mutex     // held while an event is served, so that handlers run one at a time
	thread     threadMark     // set while a handler runs
	workers    sync.WaitGroup // see ID.prepare
	working    chan struct{}  // holds a value for each worker that is in the kernel

	// io is held shared across each use of file together with the change to ids
	// that follows from it. So whoever holds it exclusively finds every id that
	// the kernel has on file listed in ids.
	exclusion sync.Mutex // held with io when that is exclusive; enough to read file
	io        sync.RWMutex
	file      kernel.CM // nil after Close

	mu      sync.Mutex
	ids     map[uint64]*ID // by the uid of the id, and by that of each of its groups
	ready   []*ID          // at least one entry for each event in an inbox that is not paused
	failure error          // why no more ids are taken: ErrClosed, or a broken descriptor
	closing bool
}

// lastUID numbers ids and groups for the kernel, which repeats the number in
// their events. Unlike the kernel's own handles a uid is never reused, so a late
// event cannot be taken for a newer id's. Zero would mean "no events".
var lastUID atomic.Uint64

// Open opens an event channel. Most programs need only one.
func Open() (*Channel, error) {
	k := kernel.Current()
	file, err := k.OpenCM(false)
	if err != nil {
		return nil, opError("open", Addr{}, openError(err))
	}
	c := &Channel{kernel: k, file: file, ids: make(map[uint64]*ID), done: make(chan struct{}), working: make(chan struct{}, maxWorking)}
	go c.dispatch()
	return c, nil
}

// Close closes the channel and every id on it. Unless a handler calls it, it
// returns after the last handler has. Closing again does nothing.
func (c *Channel) Close() error {
	c.mu.Lock()
	first := !c.closing
	c.closing, c.failure = true, ErrClosed
	c.mu.Unlock()

	var errs []error
	if first {
		for _, id := range c.members() {
			errs = append(errs, id.closeOn(c))
		}
		resume := c.exclude()
		errs = append(errs, opError("close", Addr{}, c.file.Close()))
		c.file = nil
		resume()
	}
	if !c.thread.isCaller() {
		<-c.done
	}
	return errors.Join(errs...)
}

// members returns the ids on the channel.
func (c *Channel) members() []*ID {
	c.mu.Lock()
	defer c.mu.Unlock()
	ids := make([]*ID, 0, len(c.ids))
	for uid, id := range c.ids {
		if uid == id.uid {
			ids = append(ids, id)
		}
	}
	return ids
}

// register directs the events of uid to id.
func (c *Channel) register(uid uint64, id *ID) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failure == nil {
		c.ids[uid] = id
	}
	return c.failure
}

func (c *Channel) unregister(uid uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.ids, uid)
}

// use calls f with the descriptor. If the process has changed its credentials,
// use replaces the descriptor and calls f again.
func (c *Channel) use(f func(kernel.CM) error) error {
	for {
		file, stale, err := c.try(f)
		if !stale {
			return err
		}
		if err := c.reopen(file); err != nil {
			return err
		}
	}
}

// exclude stops all use of the descriptor, the wait for events included, until
// resume is called.
func (c *Channel) exclude() (resume func()) {
	c.exclusion.Lock()
	c.setDeadline(time.Unix(1, 0))
	c.io.Lock()
	c.setDeadline(time.Time{})
	return func() {
		c.io.Unlock()
		c.exclusion.Unlock()
	}
}

func (c *Channel) setDeadline(t time.Time) {
	if c.file != nil {
		_ = c.file.SetReadDeadline(t) // fails only on a dead descriptor, where nothing waits
	}
}

// A failure to read an event is often a passing lack of memory.
const (
	readAttempts = 5
	readPause    = 10 * time.Millisecond
)

// dispatch is the channel's goroutine.
func (c *Channel) dispatch() {
	defer close(c.done)
	defer c.workers.Wait()
	defer c.serveReady()
	for failures := 0; ; {
		c.serveReady()
		switch err := c.use(c.receive); {
		case err == nil, errors.Is(err, os.ErrDeadlineExceeded):
			failures = 0
		case errors.Is(err, ErrClosed):
			return
		case failures == readAttempts:
			c.fail(err)
			return
		default:
			time.Sleep(readPause << failures)
			failures++
		}
	}
}

// receive waits for one event, unless others were posted while io was exclusive.
func (c *Channel) receive(file kernel.CM) error {
	c.mu.Lock()
	idle := len(c.ready) == 0
	c.mu.Unlock()
	if !idle {
		return nil
	}
	var raw abi.UCMEventResp
	if err := file.Event(&raw); err != nil {
		return err
	}
	c.route(file, &raw)
	return nil
}

// route puts an event in the inbox of its id, or drops it if the id has been
// closed. The caller holds io.
func (c *Channel) route(file kernel.CM, raw *abi.UCMEventResp) {
	c.mu.Lock()
	id := c.ids[raw.UID]
	c.mu.Unlock()

	in := incoming{raw: *raw}
	if EventType(raw.Event) == EventConnectRequest {
		// The event brings a new kernel id. Destroying that rejects the request.
		if in.child = c.admit(id, raw.ID); in.child == nil {
			_ = destroy(file, raw.ID) // if this fails, closing the descriptor does it
			return
		}
	}
	if id != nil {
		c.post(id, in)
	}
}

func (c *Channel) post(id *ID, in incoming) {
	id.inboxMu.Lock()
	id.inbox = append(id.inbox, in)
	id.inboxMu.Unlock()

	c.mu.Lock()
	c.ready = append(c.ready, id)
	c.mu.Unlock()
}

func (c *Channel) serveReady() {
	for {
		c.mu.Lock()
		ready := c.ready
		c.ready = nil
		c.mu.Unlock()
		if len(ready) == 0 {
			return
		}
		for _, id := range ready {
			id.serve(c)
		}
	}
}

// fail tells every id that no more events will come.
func (c *Channel) fail(err error) {
	err = fmt.Errorf("the event channel cannot be read, so close it and open another: %w", err)
	defer c.exclude()()
	c.mu.Lock()
	if c.failure == nil {
		c.failure = err
	}
	c.mu.Unlock()
	for _, id := range c.members() {
		c.post(id, incoming{failure: err})
	}
}

// destroy destroys a kernel id. The reply counts the events that were read for
// it, which librdmacm must then wait out. Here they are dropped instead: by
// route, which no longer knows the uid, or by ID.serve.
func destroy(file kernel.CM, handle uint32) error {
	req := abi.UCMDestroyID{ID: handle}
	var resp abi.UCMDestroyIDResp
	return file.Command(abi.RDMA_USER_CM_CMD_DESTROY_ID, abi.Bytes(&req), abi.Bytes(&resp))
}

// A threadMark tells whether the caller is the goroutine that is inside mark.
// Go names no goroutines, but one that is locked to its thread has the thread's id.
type threadMark struct{ tid atomic.Int64 }

// mark sets m to the calling goroutine, which must be locked to its thread.
func (m *threadMark) mark()  { m.tid.Store(int64(unix.Gettid())) }
func (m *threadMark) clear() { m.tid.Store(0) }

func (m *threadMark) isCaller() bool {
	if m.tid.Load() == 0 {
		return false
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return m.tid.Load() == int64(unix.Gettid())
}
