//go:build linux

package device

import (
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// The words of a queue pair's doorbell record. An SRQ has only the first.
const (
	receiveWord = 0
	sendWord    = 1
)

const noUserIndex = 0xffffff

// A transport is the type of a queue pair.
type transport uint8

const (
	rc transport = abi.IB_UVERBS_QPT_RC
	uc transport = abi.IB_UVERBS_QPT_UC
	ud transport = abi.IB_UVERBS_QPT_UD
)

type qp struct {
	ctx               *context
	pd                *pd
	sendCQ, receiveCQ *cq
	srq               *srq // or nil
	uar               *uar
	number            uint32
	userHandle        uint64
	userIndex         uint32
	kind              transport
	groups            []netip.Addr
	reported          uint32

	// The receive queue comes first in the ring, then the send queue.
	memory        queueMemory
	receiveSlots  uint32
	receiveStride uint32
	sendBlocks    uint32

	attr abi.QueryQPResp // the state and all that MODIFY_QP has set
	progress
	silent    bool   // its packets are lost
	scheduled bool   // it is in the device's ready list
	pauses    uint64 // how many there have been, to tell their timers apart
}

// progress is the part of a queue pair that a reset clears.
type progress struct {
	sendPosted, sendDone       uint16 // in blocks
	receivePosted, receiveDone uint16
	established                bool // a packet has arrived

	timeouts, rnrNAKs uint8 // of the entry at the head of the send queue
	paused            bool  // that entry waits to be tried again
}

// createQP follows create_qp (core/uverbs_cmd.c) and create_user_qp (hw/mlx5/qp.c).
func (ctx *context) createQP(req abi.CreateQP, c *call) (resp abi.CreateQPResp, err error) {
	kind := transport(req.QPType)
	if kind != rc && kind != uc && kind != ud {
		return resp, refuse(unix.EOPNOTSUPP, "queue pairs of type %d are not modelled", req.QPType)
	}
	driver := abi.Decode[abi.MLX5CreateQP](c.in[1])
	q := &qp{ctx: ctx, number: ctx.dev.number(), userHandle: req.UserHandle, userIndex: driver.Uidx, kind: kind}
	switch {
	case len(c.in[1]) < 36:
		return resp, refuse(unix.EINVAL, "%d bytes of driver data", len(c.in[1]))
	case driver.Flags&^(abi.MLX5_QP_FLAG_UAR_PAGE_INDEX|abi.MLX5_QP_FLAG_SCATTER_CQE) != 0:
		return resp, refuse(unix.EOPNOTSUPP, "flags %#x are not modelled", driver.Flags)
	case driver.Uidx > noUserIndex || (ctx.cqeVersion == 0) != (driver.Uidx == noUserIndex):
		return resp, refuse(unix.EINVAL, "user index %#x with CQE version %d", driver.Uidx, ctx.cqeVersion)
	}
	if err := q.findPartners(req); err != nil {
		return resp, err
	}
	if err := q.layOut(req, driver); err != nil {
		return resp, err
	}
	if q.uar, err = ctx.uarFor(driver.Flags&abi.MLX5_QP_FLAG_UAR_PAGE_INDEX != 0, driver.BfregIndex); err != nil {
		return resp, err
	}
	if err := ctx.pinQueue(q.memory); err != nil {
		return resp, err
	}

	if ctx.proc.pinsZeroPage(q.memory.ring) {
		ctx.dev.fault("the rings of QP %#x were pinned before they were written, so the card would read zeros", q.number)
	}
	if limit := ctx.card.MaxInline; limit > 0 {
		req.MaxInlineData = min(req.MaxInlineData, uint32(limit))
	}

	const noRegister = 1 << 31
	copy(c.out[1], abi.Bytes(&abi.MLX5CreateQPResp{BfregIndex: noRegister}))
	q.holdPartners(1)
	q.uar.qps[q.number] = q
	ctx.dev.qps[q.number] = q
	ctx.dev.counts.Live.QPs++
	ctx.card.counts.QPs++
	return abi.CreateQPResp{
		QPHandle: ctx.objects.add(q), QPN: q.number,
		MaxSendWR: req.MaxSendWR, MaxSendSGE: req.MaxSendSGE, MaxInlineData: req.MaxInlineData,
		MaxRecvWR: req.MaxRecvWR, MaxRecvSGE: req.MaxRecvSGE,
	}, nil
}

func (q *qp) findPartners(req abi.CreateQP) (err error) {
	if q.pd, err = lookup[*pd](q.ctx, req.PDHandle); err != nil {
		return err
	}
	if q.sendCQ, err = lookup[*cq](q.ctx, req.SendCQHandle); err != nil {
		return err
	}
	if q.receiveCQ, err = lookup[*cq](q.ctx, req.RecvCQHandle); err != nil {
		return err
	}
	if req.IsSRQ != 0 {
		q.srq, err = lookup[*srq](q.ctx, req.SRQHandle)
	}
	return err
}

func (q *qp) holdPartners(n users) {
	q.pd.users += n
	q.sendCQ.users += n
	q.receiveCQ.users += n
	if q.srq != nil {
		q.srq.users += n
	}
}

// layOut follows set_rq_size and set_user_buf_size.
func (q *qp) layOut(req abi.CreateQP, driver abi.MLX5CreateQP) error {
	if req.MaxRecvWR > maxQueueSize {
		return refuse(unix.EINVAL, "%d receives", req.MaxRecvWR)
	}
	// The driver gives a queue pair no receive queue unless the core request asks for one.
	if q.srq == nil && req.MaxRecvWR > 0 {
		count, shift := driver.RQWQECount, driver.RQWQEShift
		if count == 0 || count > maxQueueSize || shift < 4 || shift > uint32(bits.Len(maxReceiveWQE-1)) {
			return refuse(unix.EINVAL, "a receive queue of %d entries with a stride of 2^%d", count, shift)
		}
		if count != ceilPow2(count) {
			q.ctx.dev.fault("a receive queue of %d entries, which the driver rounds down in silence", count)
		}
		q.receiveSlots, q.receiveStride = count, 1<<shift
	}
	if q.sendBlocks = driver.SQWQECount; q.sendBlocks > maxQueueSize || bits.OnesCount32(q.sendBlocks) > 1 {
		return refuse(unix.EINVAL, "a send queue of %d blocks", q.sendBlocks)
	}
	size := q.receiveSlots*q.receiveStride + q.sendBlocks*blockSize
	q.memory = queueMemory{extent{driver.BufAddr, uint64(size)}, driver.DBAddr}
	return nil
}

func (ctx *context) destroyQP(req abi.DestroyQP) (abi.DestroyQPResp, error) {
	q, err := destroy[*qp](ctx, req.QPHandle)
	if err != nil {
		return abi.DestroyQPResp{}, err
	}
	return abi.DestroyQPResp{EventsReported: q.reported}, nil
}

func (q *qp) inUse() bool { return len(q.groups) > 0 }

func (q *qp) release() {
	ctx := q.ctx
	q.enter(stateReset)
	for len(q.groups) > 0 {
		q.leave(q.groups[0])
	}
	q.holdPartners(-1)
	ctx.async.withdraw(&q.reported)
	ctx.unpinQueue(q.memory)
	delete(q.uar.qps, q.number)
	delete(ctx.dev.qps, q.number)
	ctx.dev.counts.Live.QPs--
	ctx.card.counts.QPs--
}

func (q *qp) report(event uint32) { q.ctx.async.pushAsync(q.userHandle, event, &q.reported) }

func (ctx *context) attach(req abi.AttachMcast) (none, error) {
	q, err := lookup[*qp](ctx, req.QPHandle)
	group := addrOfGID(req.GID)
	switch {
	case err != nil:
		return none{}, err
	case q.kind != ud || !group.IsMulticast():
		return none{}, refuse(unix.EINVAL, "only a UD queue pair can attach, and only to a group")
	case !slices.Contains(q.groups, group):
		q.groups = append(q.groups, group)
		ctx.dev.groups[group] = append(ctx.dev.groups[group], q)
	}
	return none{}, nil
}

func (ctx *context) detach(req abi.DetachMcast) (none, error) {
	q, err := lookup[*qp](ctx, req.QPHandle)
	if err != nil {
		return none{}, err
	}
	group := addrOfGID(req.GID)
	if !slices.Contains(q.groups, group) {
		return none{}, refuse(unix.EINVAL, "not attached to %v", group)
	}
	q.leave(group)
	return none{}, nil
}

func (q *qp) leave(group netip.Addr) {
	groups := q.ctx.dev.groups
	q.groups = without(q.groups, group)
	if groups[group] = without(groups[group], q); len(groups[group]) == 0 {
		delete(groups, group)
	}
}

func (d *device) listQPs(c *call) {
	var list []wire.QP
	for _, number := range slices.Sorted(maps.Keys(d.qps)) {
		if q := d.qps[number]; uint64(number) > c.Args[0] {
			list = append(list, wire.QP{Number: number, Peer: q.attr.DestQPNum, Card: uint32(q.ctx.card.number), Pid: uint32(q.ctx.proc.pid)})
		}
	}
	c.value = uint64(copy(c.out[0], abi.SliceBytes(list)) / len(abi.Bytes(new(wire.QP))))
}

// reaches says whether q's packets arrive at other.
func (q *qp) reaches(other *qp) bool {
	return !q.silent && !other.silent && q.ctx.card.reaches(other.ctx.card)
}
