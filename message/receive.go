package message

import (
	"errors"
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"
)

// lookahead bounds the bytes borrowed at once. They go back to the sender
// together, so more would make it wait for room.
const lookahead = 32 << 10

// The garbage collector cannot free a ring or a shared buffer, so a message that
// lies in one keeps it for good if the program closes the connection without
// releasing that message. Such messages are therefore copied where that is cheap.
const (
	// firstCopies is how many receives copy, unless the program calls Release before.
	firstCopies = 8
	// smallCopy is the size up to which Receive always copies.
	smallCopy = 512
)

// A receiver is the incoming direction.
type receiver struct {
	*session
	limit int
	paths pathCounters
	// lease names the messages now lent, and is 0 if there are none. It is
	// stored with mu held.
	lease atomic.Uint64

	mu        sync.Mutex
	lastLease uint64
	window    []byte // on loan from the stream
	taken     int    // bytes of window that have been dealt with
	copies    int    // receives left that copy
	private   []byte // holds the copies
	holding   home   // where the lent messages lie
	lastLarge int    // the size of the last message that the stream carried in pieces
	invited   *invitation
	inlet     *inlet
	heap      heap
	assembly  assembly
	err       error // once set, nothing more is received
	_         [64]byte
}

// A Message is a handle to a received message. It is valid until it is released,
// by [Message.Release] or by the next receive. The handle may be copied; after the
// release, every copy returns [ErrReleased].
type Message struct {
	conn  *Conn
	lease uint64
	bytes []byte
	// At 40 bytes it would be copied in overlapping parts, and each copy of a
	// copy would stall the processor.
	_ uint64
}

// Bytes returns the message's contents. The caller may modify them, but must not
// use them after the message has been released.
func (m Message) Bytes() ([]byte, error) {
	if m.conn == nil || m.conn.in.lease.Load() != m.lease {
		return nil, ErrReleased
	}
	return m.bytes, nil
}

// Len returns the message's size, even after its release.
func (m Message) Len() int { return len(m.bytes) }

// Release lets the connection reuse the message's memory. It also releases the
// other messages of the same batch. It works after [Conn.Close] too.
func (m Message) Release() error {
	if _, err := m.Bytes(); err != nil { // without waiting for a Receive that is blocked
		return err
	}
	r := m.conn.in
	defer runtime.KeepAlive(m.conn)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lease.Load() != m.lease {
		return ErrReleased
	}
	r.copies = 0
	r.release()
	r.discard()
	return nil
}

// Receive releases the previous message, then waits for the next one and returns
// it. After the peer's last message it returns [io.EOF]. If the stream ends in
// the middle of a message, the error matches [io.ErrUnexpectedEOF].
func (c *Conn) Receive() (Message, error) {
	var one [1]Message
	_, err := c.ReceiveBatch(one[:])
	return one[0], err
}

// ReceiveBatch is like [Conn.Receive], but after the first message it also stores
// those that have already arrived, up to len(messages). It returns how many it
// stored, which is 0 only if there is an error or messages is empty. The messages
// of a batch are released together.
func (c *Conn) ReceiveBatch(messages []Message) (int, error) {
	r := c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	r.release()
	if len(messages) == 0 {
		return 0, nil
	}
	r.holding = inRing
	p, err := r.next()
	if err != nil {
		return 0, r.opError("read", err)
	}
	r.lastLease++
	r.lease.Store(r.lastLease)
	messages[0] = Message{conn: c, lease: r.lastLease, bytes: p}
	n := 1
	if r.holding == inRing {
		n += r.takeInWindow(c, messages[1:])
		if r.copies > 0 || n == 1 && len(p) <= smallCopy {
			r.copyOut(messages[:n])
		}
	}
	if r.copies > 0 || r.holding == inPool {
		r.copies = max(r.copies-1, 0)
		r.discard()
	}
	return n, nil
}

// copyOut moves messages from the window to Go memory.
func (r *receiver) copyOut(messages []Message) {
	b := r.private[:0]
	for i := range messages {
		at := len(b)
		b = append(b, messages[i].bytes...)
		messages[i].bytes = b[at:len(b):len(b)]
	}
	if r.holding = inCopy; cap(b) <= 2*smallCopy {
		r.private = b
	}
}

// release takes back the lent messages. Those in the window stay there until
// it is used up, which saves a store to the shared cursor for each.
func (r *receiver) release() {
	if r.lease.Load() == 0 {
		return
	}
	r.lease.Store(0)
	switch r.holding {
	case inHeap:
		r.heap.release(r.lastLarge)
	case inPool:
		r.inlet.release()
	}
	if r.invited != nil && r.copies == 0 && !r.closed.Load() {
		r.answer()
	}
	if r.closed.Load() {
		r.free()
	}
}

// discard consumes what has been dealt with, and ends the loan of the window.
func (r *receiver) discard() {
	if r.window != nil {
		_, _ = r.stream.Discard(r.taken) // peeked bytes can always be consumed, until Close
		r.window, r.taken = nil, 0
	}
}

// peek returns the next n bytes, waiting for them.
func (r *receiver) peek(n int) ([]byte, error) {
	if len(r.window)-r.taken < n {
		r.discard()
		p, err := r.stream.Peek(n)
		if more := min(r.stream.Buffered(), lookahead, r.maxLoan); err == nil && more > n {
			p, err = r.stream.Peek(more)
		}
		if err != nil {
			if err == io.EOF && (len(p) > 0 || r.assembly.begun) {
				err = io.ErrUnexpectedEOF
			}
			return nil, err
		}
		r.window = p
	}
	return r.window[r.taken:][:n:n], nil
}

// fail ends receiving.
func (r *receiver) fail(err error) error {
	r.err = err
	return err
}

// takeInWindow lends the next messages while they are intact, and whole in the
// window, and returns their number. It leaves everything else to next.
func (r *receiver) takeInWindow(c *Conn, messages []Message) (n int) {
	rest, headerSize := r.window[r.taken:], r.header
	for ; n < len(messages) && len(rest) >= headerSize; n++ {
		length := wire.Uint64(rest) ^ plainFrame(0) // huge for any other kind or flags
		if length > uint64(min(len(rest)-headerSize, r.limit)) {
			break
		}
		p := rest[headerSize:][:length:length]
		if headerSize == checkedHeader && xxhash.Sum64(p) != wire.Uint64(rest[plainHeader:]) {
			break
		}
		m := &messages[n]
		m.conn, m.lease, m.bytes = c, r.lastLease, p
		rest = rest[headerSize+len(p):]
	}
	r.taken = len(r.window) - len(rest)
	return n
}

func (r *receiver) intact(p []byte, sum uint64) bool { return !r.checked() || xxhash.Sum64(p) == sum }

// next waits for a message. An error from the stream leaves it able to go on.
func (r *receiver) next() ([]byte, error) {
	if r.closed.Load() {
		return nil, net.ErrClosed
	}
	for r.err == nil {
		var p []byte
		var sum uint64
		var err error
		if r.assembly.inPiece {
			p, sum, err = r.finishPiece()
		} else {
			p, sum, err = r.readFrame()
		}
		switch {
		case err == errIncomplete:
		case err != nil:
			return nil, err
		case r.intact(p, sum):
			return p, nil
		default:
			r.err = ErrChecksum
		}
	}
	return nil, r.err
}

// errIncomplete means that a step went well, but did not end a message.
var errIncomplete = errors.New("incomplete message")

// readFrame deals with one frame, or begins to if it is a piece of a large message.
func (r *receiver) readFrame() (message []byte, sum uint64, err error) {
	b, err := r.peek(r.header)
	if err != nil {
		return nil, 0, err
	}
	h := parseHeader(b)
	switch {
	case h.kind != kindBytes:
		if h.length > maxControlBody {
			return nil, 0, r.fail(violation("a frame of kind %d with %d bytes", h.kind, h.length))
		}
	case r.assembly.begun || h.flags&flagMore != 0 || uint64(h.length) > uint64(min(r.maxLoan-r.header, r.limit)):
		return nil, 0, r.beginPiece(h)
	}
	if b, err = r.peek(r.header + int(h.length)); err != nil {
		return nil, 0, err
	}
	body := b[r.header:]
	switch {
	case h.kind == kindBytes:
		r.taken += len(b)
		return body, h.sum, nil
	case h.kind == kindPooled && r.inlet != nil && len(body) >= pooledBody && !r.assembly.begun:
		r.taken += len(b)
		message, err = r.borrow(wire.Uint32(body), wire.Uint32(body[4:]))
		return message, h.sum, err
	case h.kind == kindInvite && len(body) >= invitePrefix && !r.assembly.begun:
		r.taken += len(b)
		r.noteInvitation(body)
		return nil, 0, errIncomplete
	case h.kind >= kindOptional:
		r.taken += len(b)
		return nil, 0, errIncomplete
	}
	return nil, 0, r.fail(violation("an unexpected frame of kind %d with %d bytes", h.kind, h.length))
}

// settleForClose ends the loan of the window, unless a message lies in it. The
// stream counts bytes on loan as read, so they cause no reset either way. It does
// not wait for a Receive in progress.
func (r *receiver) settleForClose() {
	if r.mu.TryLock() {
		defer r.mu.Unlock()
		if !r.lendsWindow() {
			r.discard()
		}
	}
}

func (r *receiver) lendsWindow() bool { return r.lease.Load() != 0 && r.holding == inRing }

func (r *receiver) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free()
}

// free gives back all the memory of a closed receiver that no message is using.
func (r *receiver) free() {
	if !r.lendsWindow() {
		r.window, r.taken, r.assembly = nil, 0, assembly{}
		_, _ = r.stream.Discard(0) // ends the loan, and reports the Close
	}
	if r.lease.Load() == 0 || r.holding != inPool {
		r.dropInlet()
	} else {
		r.inlet.cancel()
	}
	r.heap.close()
}
