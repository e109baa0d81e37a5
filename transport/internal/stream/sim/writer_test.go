package sim

import (
	"bytes"
	"errors"
	"net"
	"os"
)

func (e *end) writer() {
	w, s := e.w, e.stream
	for e.written < e.total && len(w.failures) == 0 {
		p := e.offer(e.size(e.total - e.written))
		deadline := e.deadline()
		w.unlocked(func() { _ = s.SetWriteDeadline(deadline) })
		e.writeCutShort = true
		n, err := pick(w, e.write, e.write, e.writeBuffers, e.reserveAndCommit, e.fill)(p)
		if e.exited {
			return // the call never returned
		}
		e.written += n
		e.writeCutShort = !deadline.IsZero() || e.closed || e.shut
		e.logf("has written %d (%v)", e.written, err)
		switch {
		case err == nil || errors.Is(err, os.ErrDeadlineExceeded) && !deadline.IsZero():
		case e.shut || e.closed || e.peer.gone() || w.doomed:
			e.toldOfReset = isReset(err)
			return
		default:
			w.failf("%s: a write fails for no reason: %v", e.name, err)
		}
		if e.abrupt && w.oneIn(12) {
			e.finish(pick(w, closeIt, exit))
			return
		}
		// A request must arrive with nothing behind it to push it along.
		if peer := e.peer; w.oneIn(5) && !peer.writesFirst {
			w.await(e.name+"'s bytes do not arrive", func() bool { return peer.seen >= e.written || peer.readerDone || e.gone() })
		}
		e.pause()
	}
}

// offer returns the next n bytes to write.
func (e *end) offer(n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = e.letter(e.written + i)
	}
	e.offered = max(e.offered, e.written+n)
	return p
}

func (e *end) write(p []byte) (n int, err error) {
	e.w.unlocked(func() { n, err = e.stream.Write(p) })
	if n < len(p) && err == nil {
		e.w.failf("%s: Write takes %d of %d bytes, with no error", e.name, n, len(p))
	}
	return n, err
}

func (e *end) writeBuffers(p []byte) (_ int, err error) {
	at := e.w.rand.IntN(len(p) + 1)
	v := net.Buffers{p[:at], nil, p[at:]}
	var n int64
	e.w.unlocked(func() { n, err = e.stream.WriteBuffers(&v) })
	if !bytes.Equal(bytes.Join(v, nil), p[n:]) || int(n) < len(p) && err == nil {
		e.w.failf("%s: WriteBuffers takes %d of %d bytes, and leaves the wrong ones", e.name, n, len(p))
	}
	return int(n), err
}

func (e *end) reserveAndCommit(p []byte) (n int, err error) {
	w, s := e.w, e.stream
	p = p[:min(len(p), s.MaxLoan())]
	var room []byte
	if w.unlocked(func() { room, err = s.Reserve(len(p)) }); err != nil {
		return 0, err
	}
	half := copy(room, p[:len(p)/2])
	e.pause()
	copy(room[half:], p[half:])
	n = w.rand.IntN(len(p) + 1)
	w.unlocked(func() {
		if err = s.Commit(n); err != nil {
			n = int(s.Counts().Written) - e.written
		}
	})
	return n, err
}

func (e *end) fill(p []byte) (n int, err error) {
	r := bytes.NewReader(p)
	e.w.unlocked(func() { n, err, _ = e.stream.Fill(r, func() int64 { return int64(r.Len()) }) })
	return n, err
}
