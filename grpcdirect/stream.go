package grpcdirect

import (
	"context"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// A stream carries the messages of one call, or the tunnel's bytes, in both
// directions. One goroutine may send while another receives.
//
// A sender may begin a message, of any size, while it has credit. The receiver
// returns credit as the program takes messages. So a stream that nobody reads
// holds its window and one message at most, and never holds up the session.
type stream struct {
	session *session
	client  *clientStream // the call that the stream belongs to, on a client
	server  *serverStream // the same on a server
	id      uint32
	maxRecv int

	// Guarded by the session's lock.
	closed      bool
	sleeping    bool   // the receiver waits on wake
	started     bool   // a message has begun to arrive
	head, tail  *block // the inbox: whole messages, each after a frame header with its size and flags
	recvErr     error  // what follows the inbox; once set, later messages are dropped
	partial     *block // the message that is arriving in parts, in the same form
	partialSize int
	allowed     int64 // the peer's credit
	credit      int64
	creditGate  *gate
	wake        chan struct{}
	closing     chan struct{} // closed with the stream; made by the first who waits

	// Owned by the receiver.
	taken    *block // an earlier inbox
	offset   int    // of the next message in taken
	final    error  // recvErr, as of when taken was taken
	consumed int    // bytes not yet returned as credit
	window   int
}

// close removes the stream from its session. The receiver gets err after the
// messages that have arrived, unless it is already due another error.
func (st *stream) close(err error) {
	if st.closed {
		return
	}
	s := st.session
	st.closed, st.partial = true, nil
	if delete(s.streams, st.id); s.recent == st {
		s.recent = nil
	}
	st.endInput(err)
	if st.closing != nil {
		close(st.closing)
	}
	s.side.streamClosed(st)
}

// whenClosed returns a channel that is closed with the stream.
func (st *stream) whenClosed() <-chan struct{} {
	if st.closing == nil {
		if st.closing = make(chan struct{}); st.closed {
			close(st.closing)
		}
	}
	return st.closing
}

// send queues a message and takes its block over. It reports false if the
// stream closed or ctx ended first. The caller must then close the stream, and
// otherwise flush. It releases the lock while it waits.
func (st *stream) send(ctx context.Context, e encoded, flags wire.Flags) bool {
	s, w := st.session, &st.session.out
	if st.credit <= 0 {
		if st.creditGate == nil {
			st.creditGate = new(gate)
		}
		if !s.await(st.creditGate, func() bool { return st.credit > 0 }, ctx.Done(), st.whenClosed()) {
			return false
		}
	}
	if !w.isClear() && !s.await(&w.room, w.hasRoom, ctx.Done(), st.whenClosed()) || st.closed {
		return false
	}
	if st.credit -= int64(e.size()) + wire.MessageOverhead; st.credit <= 0 {
		flags |= wire.Starved
	}
	if e.size() > wire.MaxWhole {
		return st.sendParts(ctx, e, flags)
	}
	s.put(wire.Message, flags, st.id, e.data)
	e.free()
	return true
}

// sendParts is the rest of send for a large message. When it returns, the
// session no longer refers to lent bytes.
func (st *stream) sendParts(ctx context.Context, e encoded, flags wire.Flags) bool {
	s, w, left := st.session, &st.session.out, e.size()
	s.putUint32(wire.Start, st.id, uint32(left))
	for _, piece := range [...][]byte{e.data, e.lent} {
		for data := range slices.Chunk(piece, wire.MaxPart) {
			isClear := w.partRoom.waiting == 0 && w.hasPartRoom()
			if !isClear && !s.await(&w.partRoom, w.hasPartRoom, ctx.Done(), st.whenClosed()) || st.closed {
				return false // the queue may still refer to the block, so it is left to the collector
			}
			if left -= len(data); left > 0 {
				s.putPart(0, st.id, data, nil)
			} else {
				s.putPart(flags, st.id, data, e.block)
			}
			if left < len(e.lent) {
				s.flushAndWait()
			}
		}
	}
	return true
}

// admit accounts for a message that begins to arrive, and reports whether to keep it.
func (st *stream) admit(size int64) (bool, error) {
	switch {
	case st.recvErr != nil:
		return false, nil
	case st.partial != nil:
		return false, errors.New("a message began inside another")
	case st.allowed <= 0:
		return false, errors.New("a message was sent without credit")
	}
	if !st.started {
		if st.started = true; st.client != nil {
			st.client.headerGate.signal() // a message implies the header
		}
	}
	if size > int64(st.maxRecv) {
		st.endInput(status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d vs. %d)", size, st.maxRecv))
		return false, nil
	}
	st.allowed -= size + wire.MessageOverhead
	return true, nil
}

// receiveRun takes the Message frame that begins input, whose header is h, and
// those of this stream that follow it. It returns how many bytes it has used.
// A sender of small messages writes hundreds together, and they then cost one copy and one wake-up.
func (st *stream) receiveRun(h wire.Header, input []byte) (n int, err error) {
	n = wire.HeaderSize + int(h.Length)
	if keep, err := st.admit(int64(h.Length)); !keep {
		return n, err
	}
	// The run stops before any frame that admit would not simply accept.
	for most := uint32(min(st.maxRecv, wire.MaxWhole)); h.Flags&wire.Last == 0 && st.allowed > 0 && len(input)-n >= wire.HeaderSize; {
		next := wire.ParseHeader(input[n:])
		if next.Type != wire.Message || next.Stream != st.id || next.Length > most || int(next.Length) > len(input)-n-wire.HeaderSize {
			break
		}
		h, n = next, n+wire.HeaderSize+int(next.Length)
		st.allowed -= int64(h.Length) + wire.MessageOverhead
	}
	if st.tail == nil {
		st.link(newBlock(n))
	} else if room := cap(st.tail.data); room-len(st.tail.data) < n {
		st.link(newBlock(max(n, min(4*room, readBufferSize))))
	}
	st.tail.data = append(st.tail.data, input[:n]...)
	st.delivered(h.Flags)
	return n, nil
}

func (st *stream) receiveStart(size uint32) error {
	if size <= wire.MaxWhole {
		return errors.New("a small message came in parts")
	}
	if keep, err := st.admit(int64(size)); !keep {
		return err
	}
	st.partial, st.partialSize = newBlock(0), wire.HeaderSize+int(size)
	st.partial.data = st.partial.data[:wire.HeaderSize] // filled in with the last part's flags
	return nil
}

func (st *stream) link(b *block) {
	if st.tail == nil {
		st.head = b
	} else {
		st.tail.next = b
	}
	st.tail = b
}

// delivered follows the arrival of a whole message in the inbox.
func (st *stream) delivered(flags wire.Flags) {
	if flags&wire.Last != 0 && st.server != nil {
		st.endInput(io.EOF)
	}
	st.wakeReceiver()
}

func (st *stream) endInput(err error) {
	if st.recvErr == nil {
		st.recvErr = err
	}
	st.wakeReceiver()
}

func (st *stream) wakeReceiver() {
	if st.sleeping {
		st.sleeping = false
		st.session.waking++
		notify(st.wake)
	}
}

func (st *stream) hasInput() bool { return st.head != nil || st.recvErr != nil }

// sleep waits until the reader has something for the stream, and releases the
// lock meanwhile. It returns false if ctx ends first.
func (st *stream) sleep(ctx context.Context) (ok bool) {
	if st.wake == nil {
		st.wake = make(chan struct{}, 1)
	}
	s := st.session
	st.sleeping = true
	s.mu.Unlock()
	select {
	case <-st.wake:
		ok = true
	case <-ctx.Done():
	}
	s.mu.Lock()
	if !st.sleeping { // wakeReceiver has counted this goroutine
		if s.waking--; s.waking == 0 {
			s.flushSoon()
			s.awake.Signal()
		}
	}
	st.sleeping = false
	return ok
}

// take waits for input and hands the inbox to the receiver, whose earlier one
// must be used up. It returns false if ctx ends first.
func (st *stream) take(ctx context.Context) bool {
	for !st.hasInput() {
		if !st.session.side.awaitInput(ctx, st) && !st.hasInput() {
			return false
		}
	}
	st.taken, st.final, st.head, st.tail = st.head, st.recvErr, nil, nil
	return true
}

// next returns the next message, which lies in st.taken until the next call. It
// takes the lock itself, and only when it has used up the messages that it last took.
func (st *stream) next(ctx context.Context) ([]byte, error) {
	if b := st.taken; b != nil && st.offset == len(b.data) {
		st.taken, st.offset = b.next, 0
		b.free()
	}
	if st.taken == nil && st.final == nil {
		st.session.mu.Lock()
		ok := st.take(ctx)
		st.session.mu.Unlock()
		if !ok {
			return nil, contextStatus(ctx)
		}
	}
	if st.taken == nil {
		return nil, st.final
	}
	rest := st.taken.data[st.offset:]
	h := wire.ParseHeader(rest)
	end := wire.HeaderSize + int(h.Length)
	st.offset += end
	st.consumed += int(h.Length) + wire.MessageOverhead
	starved := h.Flags&wire.Starved != 0 && end == len(rest) && st.taken.next == nil
	if st.final == nil && (starved || st.consumed >= st.window/4) {
		st.returnCredit(starved)
	}
	return rest[wire.HeaderSize:end], nil
}

// returnCredit takes the lock itself. If the sender ran out of credit although
// the receiver has kept up, the window is what limits the stream, and it doubles.
func (st *stream) returnCredit(starved bool) {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if st.recvErr != nil {
		return
	}
	if starved && st.head == nil && !s.limits.staticWindow && st.window < maxWindow {
		more := min(st.window, maxWindow-st.window)
		st.window += more
		st.consumed += more
	}
	st.allowed += int64(st.consumed)
	s.putUint32(wire.Credit, st.id, uint32(st.consumed))
	st.consumed = 0
	s.flushNow()
}
