//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A qp's mapping holds, in order:
//
//	receive entries, send blocks    read by the card, which fixes this layout
//	two completion counts           written by Poll, read by the posts
//	ids of the requests             written by the posts, read by Poll
//
// A post and the Poll that completes it are ordered through the card. The race
// detector cannot see that, but it ignores mapped memory.
type qp struct {
	*uverbs.QP
	send sendQueue
	recv recvQueue

	ctx            *context
	mem            queueMemory
	cap            provider.QPCap
	index          uint32 // in ctx.qps
	sendCQ, recvCQ *cq
	srq            *srq // may be nil
}

func (p *pd) CreateQP(cfg provider.QPConfig) (provider.QP, error) {
	c := p.ctx
	q := &qp{ctx: c, cap: cfg.Cap, sendCQ: cfg.SendCQ.(*cq), recvCQ: cfg.RecvCQ.(*cq)}
	q.srq, _ = cfg.SRQ.(*srq)
	blocks, err := sizeSendQueue(&q.cap, cfg.Type, &c.limits)
	if err != nil {
		return nil, err
	}
	stride := 0
	if q.srq == nil {
		if stride, err = sizeRecvQueue(&q.cap, &c.limits); err != nil {
			return nil, err
		}
	}
	if err := q.allocate(blocks, stride); err != nil {
		return nil, err
	}
	q.index = c.qps.reserve()
	q.send.register = c.doorbells.take()

	req := abi.MLX5CreateQP{
		BufAddr: q.mem.bufferAddress(), DBAddr: q.mem.recordAddress(),
		SQWQECount: uint32(blocks), RQWQECount: uint32(q.cap.MaxRecvWR), RQWQEShift: uint32(max(bits.Len(uint(stride))-1, 0)),
		Flags: abi.MLX5_QP_FLAG_UAR_PAGE_INDEX, BfregIndex: q.send.register.uar, Uidx: q.index,
	}
	var resp abi.MLX5CreateQPResp
	cfg.Cap.MaxInline = q.cap.MaxInline
	if q.QP, err = p.NewQP(cfg, uverbs.Driver{Req: abi.Bytes(&req), Resp: abi.Bytes(&resp)}); err != nil {
		return nil, errors.Join(err, q.free())
	}
	q.cap.MaxInline = min(q.cap.MaxInline, q.QP.Cap().MaxInline)
	q.send.configure(q.Num(), cfg, q.cap, c.atomics)
	c.qps.set(q)
	return q, nil
}

func (q *qp) allocate(blocks, stride int) (err error) {
	receives := q.cap.MaxRecvWR
	shared := roundUp(receives*stride+blocks*blockSize, lineSize)
	if q.mem, err = q.ctx.records.newQueue(shared + 2*lineSize + blocks*sentSize + receives*8); err != nil {
		return err
	}
	rings, private := q.mem.mapping.Bytes()[:shared], q.mem.mapping.Bytes()[shared:]
	q.recv.ring = carve[byte](&rings, receives*stride)
	q.send.ring = carve[byte](&rings, blocks*blockSize)
	q.recv.completed = word[uint32](carve[byte](&private, lineSize))
	q.send.completed = word[uint32](carve[byte](&private, lineSize))
	q.send.sent = carve[sent](&private, blocks)
	q.recv.ids = carve[uint64](&private, receives)
	q.recv.stride, q.recv.maxSGE = stride, q.cap.MaxRecvSGE
	q.recv.record, q.send.record = &q.mem.record[recordRecv], &q.mem.record[recordSend]
	return nil
}

func (q *qp) Cap() provider.QPCap { return q.cap }

func (q *qp) Modify(attr *provider.QPAttr, mask provider.QPAttrMask) error {
	if err := q.QP.Modify(attr, mask); err != nil {
		return err
	}
	if mask&provider.AttrState != 0 && attr.State == provider.StateReset {
		q.purge()
		q.send.block, q.send.posted, *q.send.completed = 0, 0, 0
		q.recv.posted, *q.recv.completed = 0, 0
		*q.mem.record = record{}
	}
	return nil
}

func (q *qp) Close() error {
	if err := q.QP.Close(); err != nil {
		return err
	}
	q.purge()
	return q.free()
}

// purge drops the completions of a QP that the card has finished with.
func (q *qp) purge() {
	q.recvCQ.purge(q)
	if q.sendCQ != q.recvCQ {
		q.sendCQ.purge(q)
	}
}

func (q *qp) free() error {
	q.ctx.qps.release(q.index)
	q.ctx.doorbells.release(q.send.register)
	return q.mem.free()
}

// storeRelease stores v after all earlier accesses, as other processors see
// them. amd64 needs no instruction for that, and its atomic store is costly.
func storeRelease(p *uint32, v uint32) {
	if runtime.GOARCH == "amd64" {
		*p = v
	} else {
		atomic.StoreUint32(p, v)
	}
}

// A qpTable finds a QP from the index that the card copies into its completions.
// Readers take no lock: growing the table replaces it.
type qpTable struct {
	slots atomic.Pointer[[]atomic.Pointer[qp]]

	mu     sync.Mutex
	taken  []bool
	lowest int // no index below it is free
}

// reserve returns the lowest free index. Cards have fewer QPs than its 24 bits can count.
func (t *qpTable) reserve() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.lowest < len(t.taken) && t.taken[t.lowest] {
		t.lowest++
	}
	if n := len(t.taken); t.lowest == n {
		grown := make([]atomic.Pointer[qp], max(2*n, 8))
		for i := range n {
			grown[i].Store(t.get(uint32(i)))
		}
		t.slots.Store(&grown)
		t.taken = append(t.taken, make([]bool, len(grown)-n)...)
	}
	t.taken[t.lowest] = true
	return uint32(t.lowest)
}

func (t *qpTable) set(q *qp) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.slots.Load())[q.index].Store(q)
}

func (t *qpTable) release(index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.slots.Load())[index].Store(nil)
	t.taken[index], t.lowest = false, min(t.lowest, int(index))
}

// get returns nil if no QP has the index.
func (t *qpTable) get(index uint32) *qp {
	if slots := t.slots.Load(); slots != nil && int(index) < len(*slots) {
		return (*slots)[index].Load()
	}
	return nil
}
