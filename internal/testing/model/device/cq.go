//go:build linux

package device

import (
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// The words of a CQ's doorbell record.
const (
	consumedWord = 0
	armWord      = 1

	indexMask = 1<<24 - 1 // both hold a 24-bit consumer index

	// neverArmed is stored in the arm word of a new CQ. The first arming may well
	// be all zeros, and must be told from none if its doorbell is overwritten.
	neverArmed = 1<<32 - 1
)

// Opcodes of completion entries.
const (
	cqeRequest       = 0
	cqeWriteImm      = 1
	cqeSend          = 2
	cqeSendImm       = 3
	cqeRequestError  = 13
	cqeResponseError = 14
)

// A syndrome says why a work request failed.
type syndrome uint8

const (
	success              syndrome = 0x00
	localLengthError     syndrome = 0x01
	localOperationError  syndrome = 0x02
	localProtectionError syndrome = 0x04
	flushed              syndrome = 0x05
	remoteInvalidRequest syndrome = 0x12
	remoteAccessError    syndrome = 0x13
	remoteOperationError syndrome = 0x14
	retriesExceeded      syndrome = 0x15
	rnrRetriesExceeded   syndrome = 0x16
)

// vendorSyndromes holds the further detail that a card gives for some failures.
var vendorSyndromes = map[syndrome]uint8{retriesExceeded: 0x81}

// A completion is the content of a completion entry.
type completion struct {
	opcode     uint8
	syndrome   syndrome
	solicited  bool
	qpn        uint32
	userIndex  uint32
	counter    uint16 // which work queue entry
	sendOpcode uint8
	bytes      uint32
	immediate  uint32
	sourceQP   uint32
	hasGRH     bool
}

const cqeSize = 64

func (c *completion) encode(owner uint8) (b [cqeSize]byte) {
	be.PutUint32(b[32:], c.userIndex)
	be.PutUint32(b[56:], uint32(c.sendOpcode)<<24|c.qpn)
	be.PutUint16(b[60:], c.counter)
	b[63] = c.opcode<<4 | owner
	if c.syndrome != success {
		b[54], b[55] = vendorSyndromes[c.syndrome], uint8(c.syndrome)
		return b
	}
	be.PutUint32(b[24:], c.sourceQP)
	be.PutUint32(b[36:], c.immediate)
	be.PutUint32(b[44:], c.bytes)
	if c.hasGRH {
		b[24] |= 1 << 4
	}
	if c.solicited {
		b[63] |= 2
	}
	return b
}

type cq struct {
	ctx        *context
	number     uint32
	userHandle uint64
	uar        *uar
	channel    *completionChannel // or nil
	memory     queueMemory
	entries    uint32
	vector     uint32
	stride     uint64
	users

	produced  uint32
	consumed  uint32 // as last fetched
	solicited uint32 // produced, just after the last solicited or failed entry
	overrun   bool

	lastArm       uint32 // the arm word as last fetched
	armed         bool
	onlySolicited bool
	firedSequence int // the sequence number of the arming that last fired, or -1

	completionsReported, asyncReported uint32
}

// createCQ follows mlx5_ib_create_cq and create_cq_user (hw/mlx5/cq.c).
func (ctx *context) createCQ(req abi.CreateCQ, c *call) (resp abi.CreateCQResp, err error) {
	driver := abi.Decode[abi.MLX5CreateCQ](c.in[1])
	const knownFlags = abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX
	switch {
	case req.CompVector >= uint32(ctx.card.Vectors):
		return resp, refuse(unix.EINVAL, "no completion vector %d", req.CompVector)
	case req.CQE >= maxCQSize:
		return resp, refuse(unix.EINVAL, "%d entries", req.CQE)
	case len(c.in[1]) < 22 || driver.CQESize != 64 && driver.CQESize != 128:
		return resp, refuse(unix.EINVAL, "entries of %d bytes", driver.CQESize)
	case driver.Flags&^knownFlags != 0 || driver.CQECompEn != 0 || driver.Reserved0 != 0 || driver.Reserved1 != 0:
		return resp, refuse(unix.EINVAL, "unknown flags, compression or reserved fields")
	case len(c.out[1]) < 4:
		return resp, refuse(unix.EFAULT, "no room for the CQ's number")
	}
	q := &cq{
		ctx: ctx, number: ctx.dev.number(), userHandle: req.UserHandle, vector: req.CompVector,
		entries: ceilPow2(req.CQE + 1), stride: uint64(driver.CQESize), lastArm: neverArmed, firedSequence: -1,
	}
	if req.CompChannel >= 0 {
		if q.channel, _ = ctx.proc.files.get(uint32(req.CompChannel)).(*completionChannel); q.channel == nil {
			return resp, refuse(unix.EBADF, "%d is not a completion channel", req.CompChannel)
		}
	}
	if q.uar, err = ctx.uarFor(driver.Flags != 0, uint32(driver.UARPageIndex)); err != nil {
		return resp, err
	}
	q.memory = queueMemory{extent{driver.BufAddr, uint64(q.entries) * q.stride}, driver.DBAddr}
	if err := ctx.pinQueue(q.memory); err != nil {
		return resp, err
	}
	ctx.proc.write(be.AppendUint32(nil, neverArmed), extent{q.memory.record + 4*armWord, 4})
	q.uar.cqs[q.number] = q
	ctx.dev.counts.Live.CQs++
	ctx.card.counts.CQs[q.vector]++
	native.PutUint32(c.out[1], q.number)
	return abi.CreateCQResp{CQHandle: ctx.objects.add(q), CQE: q.entries - 1}, nil
}

func (ctx *context) destroyCQ(req abi.DestroyCQ) (abi.DestroyCQResp, error) {
	q, err := destroy[*cq](ctx, req.CQHandle)
	if err != nil {
		return abi.DestroyCQResp{}, err
	}
	return abi.DestroyCQResp{CompEventsReported: q.completionsReported, AsyncEventsReported: q.asyncReported}, nil
}

func (q *cq) release() {
	if q.channel != nil {
		q.channel.withdraw(&q.completionsReported)
	}
	q.ctx.async.withdraw(&q.asyncReported)
	delete(q.uar.cqs, q.number)
	q.ctx.unpinQueue(q.memory)
	q.ctx.dev.counts.Live.CQs--
	q.ctx.card.counts.CQs[q.vector]--
}

// add writes a completion entry, and fires the CQ if it is armed for it.
func (q *cq) add(c completion) {
	if q.overrun || !q.hasRoom() {
		return
	}
	counts := &q.ctx.dev.counts
	switch {
	case c.syndrome == flushed:
		counts.FlushedCompletions++
	case c.syndrome != success:
		counts.ErrorCompletions++
	case c.opcode == cqeRequest:
		counts.SignalledCompletions++
	default:
		counts.ReceiveCompletions++
	}
	entry := c.encode(uint8(q.produced / q.entries & 1))
	// A 128-byte slot has the entry in its second half. The byte that passes
	// ownership is stored last.
	at := q.memory.ring.addr + uint64(q.produced%q.entries+1)*q.stride - cqeSize
	q.ctx.proc.write(entry[:], extent{at, cqeSize - 1}, extent{at + cqeSize - 1, 1})
	q.produced++
	urgent := c.solicited || c.syndrome != success
	if urgent {
		q.solicited = q.produced
	}
	if q.armed && (urgent || !q.onlySolicited) {
		q.fire()
	}
}

func (q *cq) hasRoom() bool {
	if (q.produced-q.consumed)&indexMask < q.entries {
		return true
	}
	r, ok := q.ctx.proc.readRecord(q.memory.record)
	if q.consumed = r[consumedWord]; !ok || (q.produced-q.consumed)&indexMask < q.entries {
		return ok
	}
	dev := q.ctx.dev
	dev.tracef("CQ %#x overran its %d entries", q.number, q.entries)
	dev.counts.Overruns++
	q.overrun = true
	q.ctx.async.pushAsync(q.userHandle, eventCQError, &q.asyncReported)
	dev.after(0, func() { // not in the middle of a work request
		for _, user := range dev.qps {
			if user.sendCQ == q || user.receiveCQ == q {
				user.failWith(eventQPFatal)
			}
		}
	})
	return false
}

// fetchArm acts on a request for an event. The card ignores one that repeats
// the sequence number of the last event, and fires at once if it has written
// entries beyond the index in the request.
func (q *cq) fetchArm() {
	r, ok := q.ctx.proc.readRecord(q.memory.record)
	if !ok || r[armWord] == neverArmed {
		return
	}
	if r[armWord] != q.lastArm {
		q.ctx.dev.counts.Arms++
	}
	q.lastArm = r[armWord]
	if q.sequence() == q.firedSequence {
		return
	}
	q.onlySolicited = q.lastArm&(1<<24) != 0 && (!q.armed || q.onlySolicited)
	q.armed = true
	unseen := (q.produced - q.lastArm) & indexMask
	if unseen > 0 && (!q.onlySolicited || q.produced-q.solicited < unseen) {
		q.fire()
	}
}

func (q *cq) sequence() int { return int(q.lastArm >> 28 & 3) }

func (q *cq) fire() {
	q.armed, q.firedSequence = false, q.sequence()
	q.ctx.dev.counts.CompletionEvents++
	if q.channel != nil {
		q.channel.push(event{data: abi.Bytes(&abi.CompEventDesc{CQHandle: q.userHandle}), reported: &q.completionsReported})
	}
}
