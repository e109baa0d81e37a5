//go:build linux

package shm

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/watch"
)

const (
	// chunk is the most that a writer copies before the reader may begin.
	chunk = 32 << 10
	// pagingStep is the most of a ring that gets its pages at once.
	pagingStep = 4 * chunk
	// drainEvery is how many wake-ups may lie unread in the socket. Reading
	// each one would cost a system call here and a needless wake-up there.
	drainEvery = 16
)

var errStopped = errors.New("the lane has been stopped")

// A driver implements [link.Shared].
//
// A sleeper sets its flag and then checks the ring; its peer moves a cursor and
// then checks the flag. All four accesses are sequentially consistent, so at
// least one of the two sees the other. The same holds for an end that sets
// Leaving and then loads the peer's cursor, against a peer that publishes and
// then loads the end.
//
// A wake-up is one byte on the socket. Go's poller is edge-triggered and
// reports all that a socket is ready for, so each byte, read or not, wakes
// both a goroutine waiting to read the socket and one waiting to write it.
// That lets the two directions sleep on one descriptor, with no system call
// of their own.
type driver struct {
	segment   *segment
	role      role
	own, peer flags
	receive   *ring.Reader
	send      *ring.Writer
	paged     int // how much of the send ring Populate has dealt with; the writer's
	socket    *Socket
	policy    *wait.Policy
	state     atomic.Uint32 // stateGone and stateStopped

	mu      sync.Mutex
	watch   *watch.Watch
	changed func()
	// While watching is set, the watch reports wake-ups. That lasts until bytes have come after watchedFrom.
	watching    atomic.Bool
	watchedFrom uint64

	sleepers  [2]sleeper
	undrained atomic.Int32 // wake-ups asked for since the last drain
	// reading is held by the reader while it sleeps. Draining the socket under
	// it would leave nothing readable to report, and lose its wake-up.
	reading sync.Mutex
}

const (
	stateGone    = 1 << iota // the socket has hung up
	stateStopped             // by this end
)

type sleeper struct {
	parked    atomic.Bool
	condition link.Condition
	asked     bool
	step      func(fd uintptr) bool
}

func newDriver(seg *segment, r role, sock *Socket) (d *driver, err error) {
	d = &driver{segment: seg, role: r, own: seg.flags(r), peer: seg.flags(r.peer()), socket: sock}
	d.sleepers[link.In].step = func(fd uintptr) bool { return d.step(link.In, fd) }
	d.sleepers[link.Out].step = func(fd uintptr) bool { return d.step(link.Out, fd) }
	d.receive, d.send, err = seg.rings(r)
	return d, err
}

// open makes a lane of a segment and a socket. It takes over the segment, and
// the socket unless it fails.
func open(seg *segment, r role, sock *Socket, o link.Options) (*link.Lane, error) {
	d, err := newDriver(seg, r, sock)
	if err == nil {
		d.policy, err = wait.NewPolicy(wait.Mode(o.Wait), wait.Cores{Chosen: o.Cores})
	}
	if err != nil {
		return nil, errors.Join(err, seg.mapping.Close())
	}
	d.policy.Seats = wait.Seats{Own: d.own.cpu, Peer: d.peer.cpu}
	if d.watch, err = watch.Start(sock.raw, watch.Hangup, d.socketEvent); err != nil {
		d.Free([2][]byte{})
		return nil, err
	}
	route := link.Route{Kind: link.SHM, Ring: seg.Ring, Dir: sock.dir}
	signals := &link.Signals{State: &d.state, PeerEnd: d.peer.end, PeerAsleep: d.peer.asleep}
	return &link.Lane{Driver: d, Route: route, Signals: signals, Receive: d.receive, Send: d.send, Chunk: min(chunk, seg.Ring/2)}, nil
}

// Offer makes the dialer's end of a lane on a new file, which the caller sends
// and then closes. It takes the socket over.
func Offer(sock *Socket, g Geometry, o link.Options) (*link.Lane, *mmap.File, error) {
	file, err := mmap.NewFile("ringlane", g.FileSize())
	if err != nil {
		sock.Close()
		return nil, nil, err
	}
	var l *link.Lane
	seg, err := mapSegment(file, g)
	if err == nil {
		l, err = open(seg, dialer, sock, o)
	}
	if err != nil {
		sock.Close()
		return nil, nil, errors.Join(err, file.Close())
	}
	return l, file, nil
}

// Claim returns the word of a lane by which the first release's handshake settles who has the connection.
func Claim(l *link.Lane) *atomic.Uint32 { return word(l.Driver.(*driver).segment.bytes) }

// Discard releases a lane that no stream has taken.
func Discard(l *link.Lane) {
	l.Stop(func() {})
	l.Free([2][]byte{})
}

func (d *driver) Start(changed func()) {
	d.mu.Lock()
	d.changed = changed
	d.watching.Store(true)
	d.own.asleep[link.In].Store(1)
	d.own.ready.Store(1)
	d.watch.Change(watch.EachData) // which reports a hang-up that came earlier, too
	d.mu.Unlock()
}

func (d *driver) Watch() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.state.Load() != 0 || d.sleepers[link.In].parked.Load() {
		return
	}
	_ = d.socket.raw.Control(func(fd uintptr) { d.expectWake(link.Out, fd) }) // the lane has not stopped
	if !d.watching.Swap(true) {
		_, d.watchedFrom = d.receive.Cursors()
		d.watch.Change(watch.EachData)
	}
	d.own.asleep[link.In].Store(1)
}

// socketEvent follows the socket's hang-up, and each wake-up while the driver is watching.
func (d *driver) socketEvent(hungUp bool) {
	d.mu.Lock()
	if d.state.Load()&stateStopped != 0 {
		d.mu.Unlock()
		return
	}
	_, arrived := d.receive.Cursors()
	if hungUp {
		d.state.Or(stateGone)
	} else if d.watching.Load() && arrived != d.watchedFrom {
		d.watching.Store(false)
		d.watch.Change(watch.Hangup)
	}
	changed := d.changed
	d.mu.Unlock()
	if changed != nil {
		changed()
	}
}

func (d *driver) PeerReady() bool { return d.peer.ready.Load() != 0 }

func (d *driver) Poll()  {}
func (d *driver) Hurry() {}

func (d *driver) Sent() {
	if asleep := d.peer.asleep[link.In]; asleep.Load() != 0 {
		d.wake(asleep)
	}
}

// Consumed wakes a writer once a quarter of the ring is free. A socket does at a third.
func (d *driver) Consumed() {
	if asleep := d.peer.asleep[link.Out]; asleep.Load() != 0 && d.receive.Len() <= d.segment.Ring/4*3 {
		d.wake(asleep)
	}
}

func (d *driver) wake(asleep *atomic.Uint32) {
	if asleep.Swap(0) != 0 {
		_ = d.socket.raw.Control(sendWake) // fails only after Stop
	}
}

func (d *driver) Peer() link.End {
	state := d.state.Load()
	end := link.End(d.peer.end.Load()) & (link.Broken - 1)
	if state == 0 {
		return end
	}
	if state&stateGone != 0 && end&(link.Closed|link.Leaving) == 0 {
		end = d.endAtExit(end)
	}
	if state&stateStopped != 0 {
		end |= link.Broken
	}
	return end
}

// endAtExit returns the end of a peer whose process has gone without Close. All
// that it wrote is in the ring, so the outcome is what its kernel gives a TCP socket.
func (d *driver) endAtExit(end link.End) link.End {
	read, written := d.send.Cursors()
	if read != written && d.peer.lent.Load() != written || end&link.Reset != 0 || d.peer.abortive.Load() != 0 {
		return end | link.Closed | link.Reset
	}
	return link.Finished | link.Closed
}

func (d *driver) Err() error { return errStopped }

func (d *driver) Waiter(c link.Condition) link.Waiter {
	w := d.policy.Waiter(c)
	return &w
}

func (d *driver) Sleep(direction link.Direction, c link.Condition) {
	s := &d.sleepers[direction]
	s.condition, s.asked = c, false
	s.parked.Store(true)
	if direction == link.In {
		d.reading.Lock()
		if d.socket.raw.Read(s.step) != nil {
			_ = d.socket.file.SetReadDeadline(time.Time{})
		}
		d.reading.Unlock()
	} else if d.socket.raw.Write(s.step) != nil {
		_ = d.socket.file.SetWriteDeadline(time.Time{})
	}
	s.parked.Store(false)
	// The flag may also be serving the watch.
	if asleep := d.own.asleep[direction]; asleep.Load() != 0 && (direction == link.Out || !d.watching.Load()) {
		asleep.Store(0)
	}
}

// step runs before parking and after each wake-up, and reports whether to stop.
func (d *driver) step(direction link.Direction, fd uintptr) bool {
	s := &d.sleepers[direction]
	if s.asked && s.condition.Ready() {
		return true
	}
	s.asked = true
	d.expectWake(direction, fd)
	d.own.asleep[direction].Store(1)
	return s.condition.Ready()
}

// expectWake keeps room in the socket for one more wake-up. Only the sleeping reader passes link.In.
func (d *driver) expectWake(direction link.Direction, fd uintptr) {
	if d.undrained.Add(1) <= d.socket.backlog {
		return
	}
	if direction == link.In {
		d.drain(fd)
	} else if d.reading.TryLock() { // otherwise the reader wakes too, and drains
		d.drain(fd)
		d.reading.Unlock()
	}
}

func (d *driver) drain(fd uintptr) {
	d.undrained.Store(0)
	drainWakes(fd)
	if d.watching.Load() { // that may have taken the watch's wake-up
		go d.socketEvent(false)
	}
}

var longAgo = time.Unix(1, 0)

func (d *driver) Interrupt(direction link.Direction) {
	if !d.sleepers[direction].parked.Load() {
		return
	}
	set := (*os.File).SetReadDeadline
	if direction == link.Out {
		set = (*os.File).SetWriteDeadline
	}
	_ = set(d.socket.file, longAgo) // fails only after Stop, which wakes sleepers too
}

func (d *driver) Shut(end link.End) {
	d.own.end.Or(uint32(end))
	d.wake(d.peer.asleep[link.In])
	d.wake(d.peer.asleep[link.Out])
}

// Delivered is always true: the peer's mapping outlives this process.
func (d *driver) Delivered() bool { return true }

func (d *driver) Confirmed() uint64 {
	d.own.final.CompareAndSwap(0, d.send.Position()+1)
	final := d.own.final.Load() - 1
	// The reader may have consumed bytes that were published just after it left.
	if read, _ := d.send.Cursors(); int64(read-final) > 0 {
		return read
	}
	return final
}

func (d *driver) Stop(released func()) {
	_, hungUp := watch.State(d.socket.raw)
	d.mu.Lock()
	if d.state.Load()&stateStopped != 0 {
		d.mu.Unlock()
		return
	}
	if hungUp {
		d.state.Or(stateGone)
	}
	d.state.Or(stateStopped) // before the peer can answer with a final cursor of ours
	d.own.end.Or(uint32(link.Leaving))
	_, arrived := d.receive.Cursors()
	d.peer.final.CompareAndSwap(0, arrived+1)
	d.mu.Unlock()

	d.watch.Stop()
	d.socket.Close()
	released()
}

func (d *driver) Locked() int { return 0 }

func (d *driver) Free(lent [2][]byte) [2]func() {
	d.policy.Close()
	return link.Unmap(d.segment.mapping, lent)
}

// Populate takes pages with one system call, which costs less than a page fault for each.
func (d *driver) Populate(n int) {
	if d.paged == d.segment.Ring {
		return
	}
	parts, err := d.send.Spare()
	at := parts[0][0]
	if read, written := d.send.Cursors(); read == written { // an empty ring goes back to its first page
		at = 0
	}
	if err == nil && at+chunk > d.paged {
		from := max(at, d.paged) &^ (os.Getpagesize() - 1)
		d.paged = min(at+min(n, pagingStep), d.segment.Ring)
		_ = unix.Madvise(d.segment.sendRing(d.role).Data[from:d.paged], unix.MADV_POPULATE_WRITE) // before Linux 5.14 the faults do it
	}
}

func (d *driver) Trim() {
	d.paged = 0
	parts, err := d.send.Spare()
	if err != nil || strictMemory() {
		return
	}
	data, page := d.segment.sendRing(d.role).Data, os.Getpagesize()
	if parts[0][0] == parts[1][1] && parts[0][1] == d.segment.Ring { // it is empty, so no page is partly in use
		parts = [2][2]int{{0, d.segment.Ring}}
	}
	for _, part := range parts {
		if from, to := (part[0]+page-1)&^(page-1), part[1]&^(page-1); from < to {
			_ = mmap.Release(data[from:to]) // at worst the pages stay
		}
	}
}

func (d *driver) Lent(position uint64) { d.own.lent.Store(position) }

func (d *driver) ResetOnDeath(reset bool) {
	if reset {
		d.own.abortive.Store(1)
	} else {
		d.own.abortive.Store(0)
	}
}
