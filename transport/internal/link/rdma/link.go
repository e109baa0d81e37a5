//go:build linux

package rdma

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/hangup"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/transport/internal/stream"
	"github.com/ringlane/ringlane/verbs"
)

var (
	errHungUp       = errors.New("the peer ended without closing, or its host stopped answering")
	errDisconnected = errors.New("the peer disconnected without ending the stream")
)

// A link implements [stream.Link]. Whoever calls it drives the device. The
// completion queue is armed, for the device's goroutine to step in, only while
// someone sleeps or something waits to be sent.
type link struct {
	options  Options
	memory   *mmap.Mapping
	locked   atomic.Int64
	peer     atomic.Uint32 // a stream.End
	sleepers [2]struct {
		parked atomic.Bool
		wake   chan struct{}
	}
	settled chan struct{} // signalled when Close may have waited enough
	depth   int           // RDMA READs that may be outstanding; set before any use
	pinning sync.RWMutex  // held for reading while a Region is made or closed
	destroy sync.Once
	gone    chan struct{} // closed after teardown

	mu sync.Mutex
	resources
	queues
	socket    *net.TCPConn
	watch     hangup.Watch
	running   bool // between open and stop
	down      bool
	err       error // why it is down
	gaveUp    bool  // the device ran out of tries while Close waited
	onDown    func()
	armed     bool
	closing   bool
	chore     *wait.Chore // nil unless a busy poller makes background progress
	hasChore  bool
	flow      flow.Flow
	remote    hello
	inbound   *ring.Writer // the device's side of the receive ring
	outbound  *ring.Reader // and of the send ring
	sendBytes []byte
	requests  []*request // in progress, in order
	borrowed  map[*verbs.MR]struct{}
	scratch
}

func idleLink() *link {
	l := &link{gone: make(chan struct{}), settled: make(chan struct{}, 1)}
	for d := range l.sleepers {
		l.sleepers[d].wake = make(chan struct{}, 1)
	}
	return l
}

func (l *link) Poll() {
	// Whoever has the lock is polling too, and Sleep looks again under it.
	if l.mu.TryLock() {
		l.progress()
		l.mu.Unlock()
	}
}

func (l *link) Sent() {
	l.mu.Lock()
	l.flush() // first, so that polling adds nothing to the latency
	l.progress()
	l.mu.Unlock()
}

func (l *link) Consumed() {
	l.mu.Lock()
	if l.flush() {
		l.progress()
	}
	l.mu.Unlock()
}

func (l *link) Peer() stream.End { return stream.End(l.peer.Load()) }

func (l *link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// progress takes completions and posts what they allow. If work is left over,
// it sees to it that progress goes on without the application.
func (l *link) progress() {
	for l.running {
		l.reap()
		if !l.flush() && !l.closing && len(l.requests) == 0 {
			return
		}
		if l.chore != nil {
			if l.running && !l.hasChore {
				l.hasChore = true
				l.chore.Start()
			}
			return
		}
		// Arming misses completions that are already there, so look again.
		if !l.arm() {
			return
		}
	}
}

// arm asks for an event at the next completion. It reports false if that was
// asked for already.
func (l *link) arm() bool {
	if l.armed || !l.running {
		return false
	}
	l.armed = true
	if err := l.cq.Arm(); err != nil {
		l.abandon(err)
	}
	return true
}

// notified handles the event. Sleepers that are not satisfied arm again.
func (l *link) notified() {
	l.mu.Lock()
	l.armed = false
	l.progress()
	l.mu.Unlock()
	l.wakeAll()
}

// backlog is the condition on which a busy poller makes progress.
type backlog link

func (b *backlog) Ready() bool {
	l := (*link)(b)
	if !l.mu.TryLock() {
		return false
	}
	defer l.mu.Unlock()
	l.progress()
	l.hasChore = l.running && (l.flush() || l.closing || len(l.requests) > 0)
	return !l.hasChore
}

func (l *link) Sleep(d stream.Direction, c wait.Condition) {
	if !l.lastLook(d, c) {
		<-l.sleepers[d].wake
	}
	l.sleepers[d].parked.Store(false)
}

// lastLook asks for a wake-up and reports whether there is no need of it.
func (l *link) lastLook(d stream.Direction, c wait.Condition) bool {
	l.sleepers[d].parked.Store(true)
	l.mu.Lock()
	l.arm()
	l.progress()
	l.mu.Unlock()
	return c.Ready()
}

func (l *link) Interrupt(d stream.Direction) {
	if s := &l.sleepers[d]; s.parked.Load() {
		signal(s.wake)
	}
}

func (l *link) wakeAll() {
	l.Interrupt(stream.In)
	l.Interrupt(stream.Out)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// event handles the connection manager's news.
func (l *link) event(e cm.Event) {
	switch {
	case e.Err != nil:
		l.fail(e.Err)
	case e.Type == cm.EventDisconnected:
		l.fail(errDisconnected)
	case e.Type == cm.EventDeviceRemoval:
		l.fail(verbs.ErrDeviceRemoved)
	}
}

// fail ends the link for a cause seen outside it. What the peer's device
// delivered before, an end marker included, still counts.
func (l *link) fail(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reap()
	l.abandon(cause)
}

// abandon stops the link and has its objects destroyed.
func (l *link) abandon(cause error) {
	// Before open, the objects belong to whoever is setting up.
	if opened := l.running; l.stop(cause) && opened {
		go l.teardown()
	}
}

// stop ends all use of the queues and the rings. It reports whether it was the first.
func (l *link) stop(cause error) bool {
	if l.down {
		return false
	}
	l.down, l.running = true, false
	l.gaveUp = l.closing && !l.flow.Settled() && errors.Is(cause, verbs.RetryExceeded)
	l.err = fmt.Errorf("%w: %v", unix.ECONNRESET, cause) //nolint:errorlint // callers must see a reset, whatever caused it
	l.peer.Or(uint32(stream.Broken))
	l.wakeAll()
	signal(l.settled)
	for _, r := range l.requests {
		r.done <- l.err
	}
	l.requests = nil
	if l.onDown != nil {
		go l.onDown()
	}
	return true
}

func (l *link) Shut(end stream.End) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if end&stream.Reset != 0 {
		end |= stream.Closed
	}
	l.flow.End(flow.End(end))
	l.progress()
}

func (l *link) Close(linger time.Duration) error {
	var err error
	if linger > 0 && !l.awaitSettled(linger) {
		err = fmt.Errorf("the peer's device has not taken the last bytes after %v: %w (check the network, or raise SetLinger)", linger, unix.ETIMEDOUT)
	}
	l.mu.Lock()
	if l.gaveUp {
		err = fmt.Errorf("the peer's device has not acknowledged the last bytes: %w (check the network and the peer's host)", unix.ETIMEDOUT)
	}
	l.abandon(net.ErrClosed)
	socket, watch := l.socket, l.watch
	l.mu.Unlock()

	timer := time.NewTimer(teardownPatience)
	defer timer.Stop()
	select {
	case <-l.gone:
	case <-timer.C:
	}
	if watch.Stop(); socket != nil {
		_ = socket.Close() // it carries no bytes
	}
	return err
}

// awaitSettled reports false if it gave up waiting for the end marker to arrive.
func (l *link) awaitSettled(linger time.Duration) bool {
	timer := time.NewTimer(linger)
	defer timer.Stop()
	for !l.isSettled() {
		select {
		case <-l.settled:
		case <-timer.C:
			return false
		}
	}
	return true
}

// isSettled reports whether Close need not wait, and else has settled signalled in time.
func (l *link) isSettled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closing = true
	l.progress()
	return l.down || l.flow.Settled()
}

// Free may come before teardown has finished: the device keeps its own hold on the pages.
func (l *link) Free() {
	if l.memory != nil {
		_ = l.memory.Close()
	}
}
