package message

import (
	"bufio"
	"cmp"
	"fmt"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cespare/xxhash/v2"
)

// batchWindow is how much of the ring a batch fills before it is published.
// Every link lends at least as much.
const batchWindow = 16 << 10

// A sender is the outgoing direction.
type sender struct {
	*session
	limit int // the peer's
	paths pathCounters
	lease atomic.Uint64 // odd while a draft is open; stored with mu held

	sweeping sync.Mutex // held by a sweep, so that Close can tell one from a blocked send

	mu      sync.Mutex
	window  []byte // on loan from the stream
	queued  int    // bytes of complete frames in window
	draft   space
	pooling pooling
	heap    heap
	err     error // once set, nothing more is sent
	_       [64]byte
}

// A space holds a message while it is built.
type space struct {
	bytes []byte
	home  home
	slot  int // in the pool
}

// A home is where the bytes of a draft or a message lie.
type home uint8

const (
	inRing home = iota
	inPool
	inHeap
	inCopy
)

// Send sends the bytes of p as one message, after any that are queued. The caller
// may reuse p when Send returns. Like a Write, it blocks while the peer is too far behind.
//
// If p is longer than [Conn.MaxSend], nothing is sent and the error matches
// [syscall.EMSGSIZE].
func (c *Conn) Send(p []byte) error {
	return c.sending(func(s *sender) error {
		if err := s.add(p, 0); err != nil {
			return err
		}
		return s.flush()
	})
}

// SendBatch sends the messages in order, as [Conn.Send] would. It passes many to
// the connection at once, which is several times faster for small ones. If any
// message is too large, none is sent.
func (c *Conn) SendBatch(messages [][]byte) error {
	return c.sending(func(s *sender) error {
		total := 0
		for _, p := range messages {
			if len(p) > s.limit {
				return s.tooLarge(len(p))
			}
			total += s.header + len(p)
		}
		for len(messages) > 0 {
			if err := s.add(messages[0], min(total, batchWindow)); err != nil {
				return err
			}
			n, size := s.addInWindow(messages[1:])
			total -= s.header + len(messages[0]) + size
			messages = messages[1+n:]
		}
		return s.flush()
	})
}

// Flush sends the messages that [Draft.Queue] has held back.
func (c *Conn) Flush() error { return c.sending((*sender).flush) }

// Reserve returns a draft of n bytes, in which the caller builds a message that
// can then be sent without being copied. It blocks as [Conn.Send] does. The bytes
// hold zeros or earlier data of this connection.
//
// Until the draft is sent, queued or cancelled, other sends fail with [ErrDraftOpen].
func (c *Conn) Reserve(n int) (d Draft, err error) {
	err = c.sending(func(s *sender) (err error) {
		if s.draft, err = s.reserve(n); err == nil {
			d = Draft{c, s.lease.Add(1), s.draft.bytes}
		}
		return err
	})
	return d, err
}

// sending runs f if sending is possible.
func (c *Conn) sending(f func(*sender) error) error {
	s := c.out
	s.mu.Lock()
	err := s.failure()
	switch {
	case err != nil:
	case s.drafting():
		err = ErrDraftOpen
	default:
		err = f(s)
	}
	s.mu.Unlock()
	runtime.KeepAlive(c)
	if err == nil {
		return nil
	}
	return s.opError("write", err)
}

// A Draft is a message being built in place. It may be copied; once any copy
// has been sent, queued or cancelled, all give [ErrReleased].
type Draft struct {
	conn  *Conn
	lease uint64
	bytes []byte
}

// Bytes returns the space to fill. It must not be used after the draft has ended.
func (d Draft) Bytes() ([]byte, error) {
	if d.conn == nil || d.conn.out.lease.Load() != d.lease {
		return nil, ErrReleased
	}
	return d.bytes, nil
}

// Send sends the draft's first n bytes as a message, after any that are queued.
// It ends the draft even if sending fails, unless n is out of range.
func (d Draft) Send(n int) error {
	return d.end(n, func(s *sender) error { return cmp.Or(s.finish(n), s.flush()) })
}

// Queue is like [Draft.Send], but may hold the message back until [Conn.Flush] or
// the next Send. That lets many small drafts go to the peer together.
func (d Draft) Queue(n int) error {
	return d.end(n, func(s *sender) error { return s.finish(n) })
}

// Cancel ends the draft and sends nothing.
func (d Draft) Cancel() error { return d.end(0, nil) }

// end finishes the draft with f, or cancels it if f is nil.
func (d Draft) end(n int, f func(*sender) error) error {
	if _, err := d.Bytes(); err != nil { // without waiting for a Send that is blocked
		return err
	}
	s := d.conn.out
	defer runtime.KeepAlive(d.conn)
	s.mu.Lock()
	defer s.mu.Unlock()
	if n < 0 || n > len(d.bytes) {
		return s.opError("write", fmt.Errorf("%d bytes of a draft of %d: %w (reserve enough)", n, len(d.bytes), syscall.EINVAL))
	}
	if !s.lease.CompareAndSwap(d.lease, d.lease+1) {
		return ErrReleased
	}
	var err error
	if f != nil {
		if err = s.failure(); err == nil {
			err = f(s)
		}
	}
	s.dropDraft()
	if s.closed.Load() {
		s.free()
	}
	return s.opError("write", err)
}

func (s *sender) drafting() bool { return s.lease.Load()%2 == 1 }

func (s *sender) maxInPlace() int { return s.maxLoan - s.header }

func (s *sender) failure() error {
	if s.closed.Load() {
		return net.ErrClosed
	}
	return s.err
}

// fail ends sending if err is not nil.
func (s *sender) fail(err error) error {
	if err != nil && s.err == nil {
		s.err = err
	}
	return err
}

func (s *sender) tooLarge(n int) error {
	return fmt.Errorf("%d bytes where the peer accepts %d: %w (split the message, or raise the peer's Config.MaxSize, up to 1 GiB)", n, s.limit, syscall.EMSGSIZE)
}

// add queues a copy of p. If that takes a new window, it has at least the given size.
func (s *sender) add(p []byte, window int) error {
	if len(p) > s.limit {
		return s.tooLarge(len(p))
	}
	if len(p) > s.maxInPlace() {
		return s.sendLarge(p, len(p))
	}
	body, err := s.room(len(p), window)
	if err == nil {
		copy(body, p)
		s.queue(header{length: uint32(len(p)), kind: kindBytes, sum: s.sum(p)})
	}
	return err
}

// addInWindow queues messages while they fit the window, and returns their
// number and the size of their frames. It is add, with its state in registers.
func (s *sender) addInWindow(messages [][]byte) (n, size int) {
	rest, headerSize := s.window[s.queued:], s.header
	for ; n < len(messages) && headerSize+len(messages[n]) <= len(rest); n++ {
		p := messages[n]
		wire.PutUint64(rest, plainFrame(len(p)))
		if headerSize == checkedHeader {
			wire.PutUint64(rest[plainHeader:], xxhash.Sum64(p))
		}
		rest = rest[headerSize+copy(rest[headerSize:], p):]
	}
	size = len(s.window) - s.queued - len(rest)
	s.queued += size
	return n, size
}

func (s *sender) reserve(n int) (space, error) {
	switch {
	case n < 0:
		return space{}, bufio.ErrNegativeCount
	case n > s.limit:
		return space{}, s.tooLarge(n)
	case n > s.maxInPlace():
		return s.reserveLarge(n)
	}
	body, err := s.room(n, batchWindow)
	return space{bytes: body}, err
}

// finish queues the first n bytes of the draft, or sends them if they are not in the ring.
func (s *sender) finish(n int) error {
	switch p := s.draft.bytes[:n]; s.draft.home {
	case inPool:
		return s.sendPooled(s.draft.slot, p)
	case inHeap:
		if n <= s.maxInPlace() {
			return s.add(p, 0)
		}
		return s.sendLarge(p, len(s.draft.bytes))
	default:
		s.queue(header{length: uint32(n), kind: kindBytes, sum: s.sum(p)})
		return nil
	}
}

func (s *sender) dropDraft() {
	if s.draft.home == inHeap {
		s.heap.release(len(s.draft.bytes))
	}
	s.draft = space{}
}

func (s *sender) sum(p []byte) uint64 {
	if !s.checked() {
		return 0
	}
	return xxhash.Sum64(p)
}

// room returns the place in the ring for the next frame's body of n bytes.
func (s *sender) room(n, window int) ([]byte, error) {
	if s.queued+s.header+n > len(s.window) {
		if err := s.flush(); err != nil {
			return nil, err
		}
		var err error
		if s.window, err = s.stream.Reserve(max(s.header+n, window)); err != nil {
			return nil, s.fail(err)
		}
	}
	return s.window[s.queued+s.header:][:n:n], nil
}

// queue completes the frame that room began.
func (s *sender) queue(h header) {
	h.put(s.window[s.queued:][:s.header])
	s.queued += s.header + int(h.length)
}

// flush publishes the queued frames and ends the loan of the window.
func (s *sender) flush() error {
	if s.window == nil {
		return nil
	}
	n := s.queued
	s.window, s.queued = nil, 0
	return s.fail(s.stream.Commit(n))
}

// flushForClose does not wait for a call in progress, which Close is to wake.
func (s *sender) flushForClose() error {
	s.sweeping.Lock()
	idle := s.mu.TryLock()
	s.sweeping.Unlock()
	if !idle {
		return nil
	}
	defer s.mu.Unlock()
	if s.queued == 0 || s.drafting() || s.failure() != nil {
		return nil
	}
	_ = s.conn.SetWriteDeadline(time.Now().Add(closeTimeout)) // a broken connection fails the flush too
	return s.flush()
}

func (s *sender) close() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queued > 0 {
		err = fmt.Errorf("%d bytes of queued messages were not sent: %w", s.queued, ErrDraftOpen)
	}
	s.free()
	return err
}

// free gives back all the memory of a closed sender that no draft is using.
func (s *sender) free() {
	if s.draft.home != inPool {
		s.dropPool()
	}
	s.heap.close()
	if !s.drafting() {
		s.window, s.queued = nil, 0
		_ = s.stream.Commit(0) // ends the loan, and reports the Close
	}
}
