//go:build linux

package shm

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/hangup"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

const (
	// chunk is the most that a writer copies before the reader may begin.
	chunk = 32 << 10
	// drainEvery is how many wake-ups may lie unread in the socket. Reading
	// each one would cost a system call here and a needless wake-up there.
	drainEvery = 16
)

// Options are the settings of one end.
type Options struct {
	RingSize int // used by the dialer only
	Mode     wait.Mode
	Cores    []int
}

// A link implements [stream.Link].
//
// A sleeper sets its flag and then looks at the ring; its peer moves a cursor
// and then looks at the flag. All four accesses are sequentially consistent,
// so at least one of the two sees the other.
//
// A wake-up is one byte on the socket. Go's poller is edge-triggered and
// reports all that a socket is ready for, so each byte, read or not, wakes
// both a goroutine waiting to read the socket and one waiting to write it.
// That lets the two directions sleep on one descriptor, with no system call
// of their own.
type link struct {
	segment   *segment
	own, peer flags
	receive   *ring.Reader
	send      *ring.Writer
	socket    socket
	watch     hangup.Watch
	gone      atomic.Bool // the socket hung up

	sleepers  [2]sleeper
	undrained atomic.Int32 // wake-ups asked for since the last drain
	// reading is held by the reader while it sleeps. Draining the socket under
	// it would leave nothing readable to report, and lose its wake-up.
	reading sync.Mutex
	inbox   inbox
}

type sleeper struct {
	parked    atomic.Bool
	condition wait.Condition
	asked     bool
	step      func(fd uintptr) bool
}

func newLink(seg *segment, r role, sock socket) (l *link, err error) {
	l = &link{segment: seg, own: seg.flags(r), peer: seg.flags(r.peer()), socket: sock}
	l.sleepers[stream.In].step = func(fd uintptr) bool { return l.step(stream.In, fd) }
	l.sleepers[stream.Out].step = func(fd uintptr) bool { return l.step(stream.Out, fd) }
	l.receive, l.send, err = seg.rings(r)
	return l, err
}

// open makes a stream of a segment and a socket. If it fails, both remain the caller's.
func open(seg *segment, r role, sock socket, o Options) (*stream.Stream, error) {
	l, err := newLink(seg, r, sock)
	if err != nil {
		return nil, err
	}
	policy, err := wait.NewPolicy(o.Mode, wait.Cores{Chosen: o.Cores})
	if err != nil {
		return nil, err
	}
	policy.Seats = wait.Seats{Own: l.own.seat, Peer: l.peer.seat}
	if l.watch, err = hangup.Start(sock.fd, l.hungUp); err != nil {
		policy.Close()
		return nil, err
	}
	config := stream.Config{Link: l, Receive: l.receive, Send: l.send, MaxLoan: seg.ring / 2, Chunk: chunk, Policy: policy, SharedCursors: true}
	config.ResetOnDeath = l.resetOnDeath
	if !strictMemory() {
		config.TrimSend = func() { _ = mmap.Release(seg.sendRing(r).Data[:seg.ring]) } // at worst the pages stay
	}
	return stream.New(config), nil
}

func (l *link) hungUp() {
	l.gone.Store(true)
	l.Interrupt(stream.In)
	l.Interrupt(stream.Out)
}

func (l *link) resetOnDeath(reset bool) {
	if reset {
		l.own.abortive.Store(1)
	} else {
		l.own.abortive.Store(0)
	}
}

func (l *link) Poll() {}

func (l *link) Sent() {
	if asleep := l.peer.asleep[stream.In]; asleep.Load() != 0 {
		l.wake(asleep)
	}
}

func (l *link) Consumed() {
	if asleep := l.peer.asleep[stream.Out]; asleep.Load() != 0 && l.receive.Len() <= l.segment.ring/2 {
		l.wake(asleep)
	}
}

func (l *link) wake(asleep *atomic.Uint32) {
	if asleep.Swap(0) != 0 {
		_ = l.socket.raw.Control(sendWake) // fails only after Close
	}
}

func (l *link) Peer() stream.End {
	gone := l.gone.Load()
	end := stream.End(l.peer.end.Load()) & (stream.Finished | stream.Closed | stream.Reset)
	if !gone || end&stream.Closed != 0 {
		return end
	}
	// The peer's process ended without Close. All that it wrote is in the
	// ring, so the outcome is the one that its kernel would give a TCP socket.
	if l.send.Len() > 0 || end&stream.Reset != 0 || l.peer.abortive.Load() != 0 {
		return end | stream.Closed | stream.Reset
	}
	return stream.Finished | stream.Closed
}

func (l *link) Err() error { return nil }

func (l *link) Sleep(d stream.Direction, c wait.Condition) {
	s := &l.sleepers[d]
	s.condition, s.asked = c, false
	s.parked.Store(true)
	if d == stream.In {
		l.reading.Lock()
		if l.socket.raw.Read(s.step) != nil {
			_ = l.socket.file.SetReadDeadline(time.Time{})
		}
		l.reading.Unlock()
	} else if l.socket.raw.Write(s.step) != nil {
		_ = l.socket.file.SetWriteDeadline(time.Time{})
	}
	s.parked.Store(false)
	if asleep := l.own.asleep[d]; asleep.Load() != 0 {
		asleep.Store(0)
	}
}

// step runs before parking and after each wake-up, and reports whether to stop.
func (l *link) step(d stream.Direction, fd uintptr) bool {
	s := &l.sleepers[d]
	if s.asked && s.condition.Ready() {
		return true
	}
	s.asked = true
	if l.undrained.Add(1) > l.socket.backlog {
		if d == stream.In {
			l.drain(fd)
		} else if l.reading.TryLock() { // otherwise the reader wakes too, and drains
			l.drain(fd)
			l.reading.Unlock()
		}
	}
	l.own.asleep[d].Store(1)
	return s.condition.Ready()
}

func (l *link) drain(fd uintptr) {
	l.undrained.Store(0)
	if l.inbox.wanted.Load() {
		l.inbox.drain(fd)
	} else {
		drainWakes(fd)
	}
}

var longAgo = time.Unix(1, 0)

func (l *link) Interrupt(d stream.Direction) {
	if !l.sleepers[d].parked.Load() {
		return
	}
	set := (*os.File).SetReadDeadline
	if d == stream.Out {
		set = (*os.File).SetWriteDeadline
	}
	_ = set(l.socket.file, longAgo) // fails only after Close, which wakes sleepers too
}

func (l *link) Shut(end stream.End) {
	l.own.end.Or(uint32(end))
	l.wake(l.peer.asleep[stream.In])
	l.wake(l.peer.asleep[stream.Out])
}

// Close has nothing to wait for: the peer's mapping outlives this process.
func (l *link) Close(time.Duration) error {
	l.watch.Stop()
	l.inbox.close()
	return l.socket.file.Close()
}

func (l *link) Free() { _ = l.segment.mapping.Close() }
