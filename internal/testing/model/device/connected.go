//go:build linux

package device

import "time"

// Two outcomes of an attempt that the requester answers by trying again. They
// are the syndromes that it reports when it gives up.
const (
	noAnswer = retriesExceeded
	notReady = rnrRetriesExceeded
)

// request makes one attempt at an entry of an RC queue pair, and pauses the
// queue if there is to be another. A message moves whole or not at all.
func (q *qp) request(w *wqe, local buffer) syndrome {
	dev, a := q.ctx.dev, &q.attr
	if q.timeouts > a.RetryCnt {
		return retriesExceeded
	}
	outcome, peer := noAnswer, q.peer()
	packets := uint32(max(1, (local.size()+mtuBytes(a.PathMTU)-1)/mtuBytes(a.PathMTU)))
	if peer != nil {
		if outcome = peer.respond(q, w, local); peer.ctx.proc.gone {
			outcome = noAnswer
		}
	}
	switch outcome {
	case success:
		a.SQPSN = (a.SQPSN + packets) & psnMask
		peer.attr.RQPSN = a.SQPSN
	case noAnswer:
		dev.counts.Timeouts++
		q.timeouts++
		if a.Timeout == 0 {
			q.paused = true // for ever
		} else {
			q.pauseFor(4096 * time.Nanosecond << a.Timeout)
		}
	case notReady:
		dev.counts.RNR++
		const forEver = 7
		if a.RNRRetry == forEver || q.rnrNAKs < a.RNRRetry {
			q.rnrNAKs++
			q.pauseFor(rnrDelay(peer.attr.MinRNRTimer))
		}
	}
	return outcome
}

// peer returns the queue pair that would take q's next packet and answer q, or nil.
func (q *qp) peer() *qp {
	dev := q.ctx.dev
	p := dev.qps[q.attr.DestQPNum]
	if p == nil || !q.reaches(p) || p.kind != q.kind || !p.receiving() {
		return nil
	}
	ours, _ := q.ctx.card.gidAt(q.attr.Dest.SGIDIndex)
	theirs, _ := p.ctx.card.gidAt(p.attr.Dest.SGIDIndex)
	if p.attr.DestQPNum != q.number || q.kind == rc && p.attr.RQPSN != q.attr.SQPSN || ours.kind != theirs.kind ||
		addrOfGID(q.attr.Dest.DGID) != theirs.addr || addrOfGID(p.attr.Dest.DGID) != ours.addr {
		dev.tracef("QP %#x and QP %#x disagree on numbers, addresses or sequence numbers", q.number, p.number)
		return nil
	}
	return p
}

// rnrDelay decodes the timer of a receiver-not-ready NAK: 0.01, 0.02, 0.03,
// 0.04, 0.06, 0.08 ms and so on up, with 0 for the longest, 655.36 ms.
func rnrDelay(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch {
	case code == 0:
		return unit << 16
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	}
	return 3 * unit << (code/2 - 1)
}

// respond does the responder's part of a request from another queue pair, and
// returns the outcome as the requester learns it.
func (q *qp) respond(from *qp, w *wqe, theirs buffer) syndrome {
	if q.attr.QPState == stateRTR && !q.established {
		q.established = true
		q.report(eventEstablished)
	}
	size := theirs.size()
	if mtu := min(q.attr.PathMTU, from.attr.PathMTU); q.attr.PathMTU != from.attr.PathMTU && size > mtuBytes(mtu) {
		return q.nak(remoteInvalidRequest)
	}
	if w.opcode == opSend || w.opcode == opSendImm {
		return q.respondToSend(w, theirs)
	}

	access := uint32(remoteWrite)
	switch {
	case w.isAtomic():
		access = remoteAtomic
	case w.opcode == opRead:
		access = remoteRead
	}
	if q.attr.QPAccessFlags&access == 0 || w.fetches() && q.attr.MaxDestRDAtomic == 0 || w.isAtomic() && w.remote.addr%8 != 0 {
		return q.nak(remoteInvalidRequest)
	}
	ours := buffer{proc: q.ctx.proc}
	if size > 0 { // the key of an empty transfer is not checked
		var ok bool
		if ours, ok = q.pd.translate(access, segment{w.remote.addr, size, w.remote.key}); !ok {
			return q.nak(remoteAccessError)
		}
	}

	dev := q.ctx.dev
	var moved bool
	switch w.opcode {
	case opWrite:
		moved = dev.move(ours, theirs)
	case opRead:
		moved = dev.move(theirs, ours)
	case opWriteImm:
		r, ok := q.takeReceive()
		if !ok {
			return notReady
		}
		if moved = dev.move(ours, theirs); moved {
			q.completeReceive(r, arrival(w, size))
		} else {
			q.returnReceive(r)
		}
	default:
		moved = dev.atomic(w, ours, theirs)
	}
	if !moved {
		return noAnswer // one of the processes is exiting
	}
	return success
}

func (q *qp) respondToSend(w *wqe, message buffer) syndrome {
	r, ok := q.takeReceive()
	if !ok {
		return notReady
	}
	c := arrival(w, message.size())
	if c.syndrome = q.scatter(r, message); message.proc.gone {
		q.returnReceive(r)
		return noAnswer
	}
	q.completeReceive(r, c)
	switch c.syndrome {
	case success:
		return success
	case localLengthError:
		return remoteInvalidRequest
	}
	return remoteOperationError
}

// returnReceive undoes takeReceive for a message whose sender died in the middle of it.
func (q *qp) returnReceive(r receive) {
	if q.srq != nil {
		q.srq.next = r.counter
		q.srq.taken--
	} else {
		q.receiveDone--
	}
}

// nak refuses a request. On RC that fails the responder too.
func (q *qp) nak(reason syndrome) syndrome {
	if q.kind != rc {
		return reason
	}
	if reason == remoteAccessError {
		q.failWith(eventQPAccessError)
	} else {
		q.failWith(eventQPRequestError)
	}
	return reason
}

// atomic applies an atomic operation to a word and returns its old value. The
// driver has the card treat both as host-endian. It is atomic among the card's
// own operations, not against the processors.
func (d *device) atomic(w *wqe, word, result buffer) bool {
	old := make([]byte, 8)
	if !word.proc.read(old, word.extents...) {
		return false
	}
	value := native.Uint64(old)
	if w.opcode == opFetchAdd || value == w.compare {
		if w.opcode == opCompareSwap {
			value = 0
		}
		word.proc.write(native.AppendUint64(nil, value+w.swapOrAdd), word.extents...)
	}
	return d.move(result, buffer{inline: old})
}
