package transfer

import (
	"bytes"
	"io"
)

const (
	readBuffer = 64 << 10
	// shortRead is how far the reader reads ahead while frames are large, since it
	// has to copy whatever data that brings in.
	shortRead = 512
)

// A reader is the one goroutine that reads a peer's stream. It never waits for the
// writer or the program, so two ends that both send cannot deadlock.
type reader struct {
	*Peer
	buffer []byte
	unread []byte // within buffer
	large  bool   // the last data was read in place
}

func (p *Peer) readFrames() {
	r := reader{Peer: p, buffer: make([]byte, readBuffer)}
	for {
		b, err := r.take(headerSize)
		if err == nil {
			if err = r.handle(parseHeader(b)); err == io.EOF {
				err = errPeerClosed
			}
		}
		if err != nil {
			p.fail(err)
			return
		}
	}
}

// fill reads until n bytes are buffered.
func (r *reader) fill(n int) error {
	have := len(r.unread)
	if have >= n {
		return nil
	}
	copy(r.buffer, r.unread)
	limit := len(r.buffer)
	if r.large {
		limit = max(n, shortRead)
	}
	got, err := io.ReadAtLeast(r.conn, r.buffer[have:limit], n-have)
	r.unread = r.buffer[:have+got]
	if err == io.ErrUnexpectedEOF || err == io.EOF && have > 0 {
		err = errPeerClosed
	}
	r.large = r.large && got < shortRead // a run of small frames may have begun
	return err
}

// take returns the next n bytes, which are valid until the next read.
func (r *reader) take(n int) ([]byte, error) {
	if err := r.fill(n); err != nil {
		return nil, err
	}
	b := r.unread[:n]
	r.unread = r.unread[n:]
	return b, nil
}

func (r *reader) handle(h header) error {
	switch {
	case h.length > maxPiece:
		return violation("a frame of kind %d with %d bytes", h.kind, h.length)
	case h.kind == kindRead:
		return r.serveRead(h)
	case h.kind == kindWrite:
		return r.serveWrite(h)
	case h.kind == kindReply:
		return r.handleReply(h)
	}
	body, err := r.body(h)
	switch {
	case err != nil || h.kind >= kindOptional:
		return err
	case h.kind == kindAttach:
		return r.serveAttach(h)
	case h.kind == kindAsk:
		return r.serveAsk(h)
	case h.kind == kindFence:
		return r.serveFence(h)
	case h.kind == kindNotice:
		return r.noticeArrived(body)
	case h.kind == kindNoticed:
		return r.noticesAcknowledged(h.number)
	case h.kind == kindRevoke:
		r.mu.Lock()
		defer r.mu.Unlock()
		r.forget(h.token)
		return nil
	}
	return violation("a frame of kind %d", h.kind)
}

// body reads the body of a frame that is not data.
func (r *reader) body(h header) ([]byte, error) {
	if h.length > maxBody {
		return nil, violation("a frame of kind %d with %d bytes", h.kind, h.length)
	}
	return r.take(int(h.length))
}

// A destination is where data goes: part of a region that a peer writes, or else
// the local memory of the oldest request.
type destination struct {
	region *Region
	offset uint64
	job    *job // while it is borrowed
}

// borrow returns the destination's memory, or nil if it may no longer be touched.
func (r *reader) borrow(d *destination) []byte {
	if d.region != nil {
		if !d.region.hold() {
			return nil
		}
		return d.region.memory.Bytes[d.offset:]
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.stream.sent.front()
	if d.job = q.job; d.job == nil {
		return nil
	}
	d.job.pending++
	return d.job.bytesOf(q.piece)
}

func (r *reader) giveBack(d *destination) {
	if d.region != nil {
		d.region.release()
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.complete(d.job)
}

// receive reads n bytes of data. If the destination goes away, it skips the rest and returns false.
func (r *reader) receive(d destination, n int) (whole bool, err error) {
	r.large = r.direct && n >= 2*directSize
	for at := 0; at < n && err == nil; {
		inPlace := r.direct && len(r.unread) == 0 && n-at >= directSize
		if inPlace {
			r.reading.open()
		} else if err := r.fill(1); err != nil {
			return false, err
		}
		memory := r.borrow(&d)
		if memory == nil {
			_ = r.reading.close(nil)
			return false, r.skip(n - at)
		}
		var got int
		if inPlace {
			got, err = io.ReadFull(r.conn, memory[at:n])
			err = r.reading.close(err)
		} else {
			got = copy(memory[at:n], r.unread)
			r.unread = r.unread[got:]
		}
		r.giveBack(&d)
		at += got
	}
	if err == io.ErrUnexpectedEOF {
		err = errPeerClosed
	}
	return err == nil, err
}

func (r *reader) skip(n int) error {
	for ; n > 0; n -= readBuffer {
		if _, err := r.take(min(n, readBuffer)); err != nil {
			return err
		}
	}
	return nil
}

// handleReply takes the reply to the oldest request.
func (r *reader) handleReply(h header) (err error) {
	r.mu.Lock()
	var q request
	expected := r.stream.sent.len() > 0
	if expected {
		q = *r.stream.sent.front()
	}
	r.mu.Unlock()

	var body []byte
	switch {
	case !expected:
		return violation("a reply to no request")
	case q.need != RemoteRead || h.code != statusOK:
		body, err = r.body(h)
	case int64(h.length) != q.piece.Length:
		return violation("%d bytes in reply to a read of %d", h.length, q.piece.Length)
	default:
		_, err = r.receive(destination{}, int(h.length))
	}
	if err == nil && q.call != nil && q.call.remote != nil && h.code == statusOK {
		err = r.granted(q.call.remote, body)
	}
	if err == nil {
		r.answered(statusError(h.code, body), body)
	}
	return err
}

// answered ends the oldest request.
func (p *Peer) answered(outcome error, body []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &p.stream
	q := s.sent.pop()
	if s.bytes -= q.piece.Length; s.calls.len()+s.jobs.len() > 0 {
		s.output.Signal()
	}
	switch c := q.call; {
	case c != nil:
		if c.remote != nil {
			delete(p.attaching, c.remote.handle)
		}
		c.err, c.body = outcome, bytes.Clone(body)
		close(c.done)
		if c.header.kind == kindFence {
			p.settle()
		}
	case q.job == nil:
		if q.need == RemoteWrite {
			p.settle()
		}
	case outcome != nil:
		q.job.pending--
		p.abort(q.job, outcome)
		p.tend()
	default:
		p.stats.Streamed += uint64(q.piece.Length)
		p.complete(q.job)
	}
}

func (p *Peer) settle() {
	if p.unsettled.Add(-1) == 0 {
		p.tend()
	}
}
