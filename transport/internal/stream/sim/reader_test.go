package sim

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
)

func isReset(err error) bool { return errors.Is(err, syscall.ECONNRESET) }

func (e *end) reader() {
	w, s := e.w, e.stream
	defer func() { e.readerDone = true }()
	if e.writesFirst {
		w.await(e.name+" cannot write what TCP would take", func() bool { return e.writerDone })
	}
	for len(w.failures) == 0 {
		deadline := e.deadline()
		w.unlocked(func() { _ = s.SetReadDeadline(deadline) })
		err := pick(w, e.plainRead, e.plainRead, e.peekAndDiscard, e.peekAndDiscard, e.drain, e.inspect)()
		if e.exited {
			return
		}
		e.logf("has read %d (%v)", e.read, err)
		if err != nil && (!errors.Is(err, os.ErrDeadlineExceeded) || deadline.IsZero()) {
			e.checkLastError(err)
			return
		}
		var counted uint64
		if w.unlocked(func() { counted = s.Counts().Read }); counted != uint64(e.read) && !e.gone() {
			w.failf("%s has read %d bytes, and counts %d", e.name, e.read, counted)
		}
		e.pause()
	}
}

// checkLastError checks the error with which the stream has ended.
func (e *end) checkLastError(err error) {
	w, peer := e.w, e.peer
	switch {
	case e.closed && errors.Is(err, net.ErrClosed):
	case err == io.EOF:
		w.tally.cleanEnds++
		if !peer.shut && !peer.gone() && !e.closed {
			w.failf("%s reads EOF from a peer that has not finished", e.name)
		}
		// A call that the peer's end has cut short may yet report bytes.
		w.await(peer.name+" goes on writing after its end", func() bool { return peer.writerDone || peer.exited })
		// The kernel reports a reset only once, and a write may have been told.
		w.await(e.name+" goes on writing", func() bool { return e.seen >= peer.written || e.writerDone || !e.socket.dead })
		if e.seen < peer.written && !e.toldOfReset {
			w.failf("%s reads EOF after %d of %d bytes", e.name, e.seen, peer.written)
		}
	case !isReset(err):
		w.failf("%s: a read fails with %v", e.name, err)
	case peer.gone() && (peer.readInTime < e.offered || peer.aborted): // as on TCP
		w.tally.resets++
	case peer.exited && (w.usedRDMA || peer.writeCutShort || peer.sawPastFinal), w.doomed: // the cases that the protocol adds
	default:
		w.failf("%s reads an error that TCP would not give: %v", e.name, err)
	}
}

// check checks bytes that come next in the stream.
func (e *end) check(p []byte) {
	if e.exited {
		return
	}
	e.seen = max(e.seen, e.read+len(p))
	if e.seen > e.peer.offered {
		e.w.failf("%s has %d bytes of %d", e.name, e.seen, e.peer.offered)
	}
	for i, b := range p {
		if b != e.peer.letter(e.read+i) {
			e.w.failf("%s reads a wrong byte at %d", e.name, e.read+i)
			return
		}
	}
}

func (e *end) consume(n int) {
	if !e.exited {
		e.read += n
	}
	if !e.gone() {
		e.readInTime = e.read
	}
}

func (e *end) plainRead() (err error) {
	p := make([]byte, e.size(4*e.w.ring))
	var n int
	if e.w.unlocked(func() { n, err = e.stream.Read(p) }); n == 0 && err == nil {
		e.w.failf("%s: Read returns nothing", e.name)
	}
	e.check(p[:n])
	e.consume(n)
	return err
}

func (e *end) peekAndDiscard() (err error) {
	w, s := e.w, e.stream
	// It asks for no byte that the peer may hold back until it gets an answer.
	want := min(e.size(s.MaxLoan()), max(e.peer.written-e.read, 1))
	var p []byte
	if w.unlocked(func() { p, err = s.Peek(want) }); len(p) > want || (len(p) < want) != (err != nil) {
		w.failf("%s: Peek(%d) returns %d bytes and %v", e.name, want, len(p), err)
	}
	if e.check(p); err != nil {
		return err
	}
	e.pause()
	if w.oneIn(4) {
		w.unlocked(func() { s.Buffered() })
	}
	e.check(p)
	n := pick(w, len(p), len(p), w.rand.IntN(len(p)+1))
	w.unlocked(func() { n, err = s.Discard(n) })
	e.consume(n)
	return err
}

// writerFunc is an io.Writer.
type writerFunc func([]byte) int

func (f writerFunc) Write(p []byte) (int, error) { return f(p), nil }

// take is a callback's work on bytes that it has been lent.
func (e *end) take(p []byte) int {
	e.w.mu.Lock()
	defer e.w.unlock()
	e.pause()
	e.check(p)
	return len(p)
}

func (e *end) drain() (err error) {
	var n int
	e.w.unlocked(func() { n, err, _ = e.stream.Drain(writerFunc(e.take)) })
	e.consume(n)
	return err
}

func (e *end) inspect() (err error) {
	limit, wait := e.size(e.w.ring), e.w.oneIn(2)
	var n int
	var end error
	e.w.unlocked(func() {
		err = e.stream.Inspect(limit, wait, func(ready []byte, after error) int {
			if n = e.take(ready); n == 0 {
				end = after
			}
			return n
		})
	})
	e.consume(n)
	if err == nil {
		return end
	}
	return err
}
