//go:build linux

package device

// A receive is an entry taken from a receive queue or an SRQ.
type receive struct {
	pd       *pd
	counter  uint16
	segments []segment
}

func (q *qp) receiving() bool {
	state := q.attr.QPState
	return !q.ctx.proc.gone && (state == stateRTR || state == stateRTS || state == stateSendError)
}

// takeReceive consumes the next posted receive, if there is one.
func (q *qp) takeReceive() (receive, bool) {
	if q.srq != nil {
		return q.srq.take()
	}
	if q.receivePosted == q.receiveDone {
		q.fetchReceives()
	}
	if q.receivePosted == q.receiveDone {
		return receive{}, false
	}
	entry := make([]byte, q.receiveStride)
	offset := uint32(q.receiveDone) % q.receiveSlots * q.receiveStride
	if !q.ctx.proc.read(entry, extent{q.memory.ring.addr + uint64(offset), uint64(len(entry))}) {
		return receive{}, false
	}
	q.receiveDone++
	return receive{pd: q.pd, counter: q.receiveDone - 1, segments: parseReceive(entry)}, true
}

// fetchReceives learns how many receives are posted. Sends stay unseen until their doorbell.
func (q *qp) fetchReceives() {
	if r, ok := q.ctx.proc.readRecord(q.memory.record); ok && q.receiveSlots > 0 {
		q.receivePosted = q.checkPosted("receive", uint16(r[receiveWord]), q.receiveDone, q.receiveSlots)
	}
}

// scatter puts a message in a receive's buffers.
func (q *qp) scatter(r receive, message buffer) syndrome {
	// Only the segments that the message reaches are checked.
	left := message.size()
	var used []segment
	for _, s := range r.segments {
		if s.size = min(s.size, left); s.size > 0 {
			used = append(used, s)
			left -= s.size
		}
	}
	if left > 0 {
		return localLengthError
	}
	room, ok := r.pd.translate(localWrite, used...)
	if !ok || !q.ctx.dev.move(room, message) {
		return localProtectionError
	}
	return success
}

// completeReceive reports what became of a receive. A failure fails the queue pair.
func (q *qp) completeReceive(r receive, c completion) {
	c.qpn, c.userIndex, c.counter = q.number, q.completionIndex(true), r.counter
	if c.syndrome != success {
		c.opcode = cqeResponseError
	}
	q.receiveCQ.add(c)
	if c.syndrome != success && c.syndrome != flushed {
		q.ctx.dev.tracef("QP %#x failed a receive of %d bytes with syndrome %#x", q.number, c.bytes, c.syndrome)
		q.enter(stateError)
	}
}

func (q *qp) flushReceives() {
	for ; q.receiveDone != q.receivePosted; q.receiveDone++ {
		q.completeReceive(receive{counter: q.receiveDone}, completion{syndrome: flushed})
	}
}

// arrival describes the message of an entry as its receiver's completion will.
func arrival(w *wqe, size uint64) completion {
	c := completion{opcode: cqeSend, bytes: uint32(size), solicited: w.solicited}
	switch w.opcode {
	case opSendImm:
		c.opcode, c.immediate = cqeSendImm, w.immediate
	case opWriteImm:
		c.opcode, c.immediate = cqeWriteImm, w.immediate
	}
	return c
}
