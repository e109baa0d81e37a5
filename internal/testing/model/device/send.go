//go:build linux

package device

import (
	"fmt"
	"time"

	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// A queue pair's turn ends after this much, so that others and commands get theirs.
const (
	blocksPerTurn = 256
	bytesPerTurn  = 1 << 20
)

// sending says whether the card looks at the send queue in the present state.
func (q *qp) sending() bool {
	state := q.attr.QPState
	return state == stateRTS || state == stateSendError || state == stateError
}

// hasNews says whether a doorbell record shows work that has not been fetched.
func (q *qp) hasNews(r record) bool {
	return q.sending() && uint16(r[sendWord]) != q.sendPosted ||
		q.attr.QPState == stateError && q.receiveSlots > 0 && uint16(r[receiveWord]) != q.receiveDone
}

// fetchRecord learns how much software has posted.
func (q *qp) fetchRecord() {
	r, ok := q.ctx.proc.readRecord(q.memory.record)
	if !ok {
		return
	}
	if q.receiveSlots > 0 {
		q.receivePosted = q.checkPosted("receive", uint16(r[receiveWord]), q.receiveDone, q.receiveSlots)
	}
	if q.sending() {
		q.sendPosted = q.checkPosted("send", uint16(r[sendWord]), q.sendDone, q.sendBlocks)
	}
	if q.sendPosted != q.sendDone || q.attr.QPState == stateError && q.receivePosted != q.receiveDone {
		q.schedule()
	}
}

func (q *qp) checkPosted(name string, posted, done uint16, size uint32) uint16 {
	if uint32(posted-done) > size {
		q.ctx.dev.fault("QP %#x has %d entries posted to a %s queue of %d", q.number, posted-done, name, size)
		return done
	}
	return posted
}

func (q *qp) schedule() {
	if !q.scheduled && !q.paused {
		q.scheduled = true
		q.ctx.dev.ready = append(q.ctx.dev.ready, q)
	}
}

// work takes one turn at the send queue.
func (q *qp) work() {
	dev := q.ctx.dev
	if q.attr.QPState == stateError {
		defer q.flushReceives()
	}
	pending := uint32(q.sendPosted - q.sendDone)
	if pending == 0 || !q.sending() || q.paused {
		return
	}
	// Fetch enough beyond the turn to hold its last entry whole.
	entries, ok := q.fetchEntries(min(pending, blocksPerTurn+maxSendWQE/blockSize))
	if !ok {
		return
	}
	endOfTurn := dev.counts.Bytes + bytesPerTurn
	for at := 0; at < min(len(entries), blocksPerTurn*blockSize) && dev.counts.Bytes < endOfTurn; {
		w, err := parseWQE(entries[at:], q.kind)
		if err == nil && (w.counter != q.sendDone || w.qpn != q.number) {
			err = fmt.Errorf("it calls itself entry %d of QP %#x", w.counter, w.qpn)
		}
		outcome, size := flushed, uint64(0)
		switch {
		case q.attr.QPState != stateRTS:
		case err != nil:
			dev.fault("entry %d of QP %#x is malformed: %v", q.sendDone, q.number, err)
			outcome = localOperationError
		default:
			if outcome, size = q.execute(&w); q.paused || q.ctx.proc.gone {
				return
			}
		}
		q.finish(&w, outcome, size)
		at += int(w.blocks) * blockSize
	}
	if q.sendPosted != q.sendDone {
		q.schedule()
	}
}

// fetchEntries reads the next n blocks of the send queue, which may wrap.
func (q *qp) fetchEntries(n uint32) ([]byte, bool) {
	base := q.memory.ring.addr + uint64(q.receiveSlots*q.receiveStride)
	first := uint32(q.sendDone) % q.sendBlocks
	straight := min(n, q.sendBlocks-first)
	b := make([]byte, n*blockSize)
	return b, q.ctx.proc.read(b,
		extent{base + uint64(first*blockSize), uint64(straight * blockSize)},
		extent{base, uint64((n - straight) * blockSize)})
}

// execute carries out an entry and returns its outcome and size, unless it pauses the queue.
func (q *qp) execute(w *wqe) (syndrome, uint64) {
	if w.opcode == opNop {
		return success, 0
	}
	switch card := q.ctx.card; {
	case w.opcode == opWriteImm && card.NoWriteImm:
		return localOperationError, 0
	case len(w.inline) > 0 && card.MaxInline == wire.IgnoresInline:
		return localProtectionError, 0
	case len(w.inline) > card.MaxInline && card.MaxInline > 0:
		q.ctx.dev.fault("QP %#x posted %d inline bytes to a card that takes %d", q.number, len(w.inline), card.MaxInline)
		return localOperationError, 0
	}
	var access uint32
	if w.fetches() {
		access = localWrite
	}
	local, ok := q.pd.translate(access, w.segments...)
	local.inline = w.inline
	size := local.size()
	switch {
	case !ok:
		return localProtectionError, 0
	case size > maxMessage, w.isAtomic() && size != 8, q.kind == ud && size > mtuBytes(portMTU):
		return localLengthError, 0
	case q.kind == ud:
		return q.sendDatagram(w, local), size
	case q.kind == uc:
		if peer := q.peer(); peer == nil || peer.respond(q, w, local) != success {
			q.ctx.dev.counts.Dropped++
		}
		return success, size
	}
	return q.request(w, local), size
}

// finish retires the entry at the head of the send queue. A failure completes
// it whether it was signalled or not.
func (q *qp) finish(w *wqe, outcome syndrome, size uint64) {
	dev := q.ctx.dev
	dev.counts.WorkRequests++
	if w.inline != nil {
		dev.counts.InlineRequests++
	}
	c := completion{
		opcode: cqeRequest, syndrome: outcome, qpn: q.number, userIndex: q.completionIndex(false),
		counter: q.sendDone, sendOpcode: w.opcode,
	}
	if w.fetches() {
		c.bytes = uint32(size)
	}
	if outcome != success {
		c.opcode = cqeRequestError
	}
	if outcome == success {
		q.ctx.card.counts.Bytes += size
	}
	q.sendDone += w.blocks
	q.timeouts, q.rnrNAKs = 0, 0
	if w.signalled || outcome != success {
		q.sendCQ.add(c)
	}
	if outcome == success || outcome == flushed {
		return
	}
	dev.tracef("QP %#x failed opcode %#x with syndrome %#x", q.number, w.opcode, outcome)
	if q.kind != rc {
		q.enter(stateSendError)
	} else {
		q.enter(stateError)
	}
}

// completionIndex returns the field by which software finds the queue of a completion.
func (q *qp) completionIndex(received bool) uint32 {
	switch {
	case q.ctx.cqeVersion > 0:
		return q.userIndex
	case received && q.srq != nil:
		return q.srq.number
	}
	return 0
}

// pauseFor stops the send queue for d, or until the queue pair is reset or fails.
func (q *qp) pauseFor(d time.Duration) {
	q.pauses++
	this := q.pauses
	q.paused = true
	q.ctx.dev.after(d, func() {
		if q.paused && q.pauses == this {
			q.paused = false
			q.schedule()
		}
	})
}
