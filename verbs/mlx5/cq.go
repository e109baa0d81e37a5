//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"syscall"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A cq is a ring that the card fills. It marks each entry with the parity of
// its lap, last of all, so software learns of completions from the entries alone.
// The record tells the card which entries it may overwrite.
type cq struct {
	*uverbs.CQ
	ctx      *context
	mem      queueMemory
	ring     []cqe
	lapShift uint8 // log2 of len(ring)
	number   uint32
	consumed uint32        // entries polled so far
	events   atomic.Uint32 // completion events read so far
}

func (c *context) CreateCQ(cfg provider.CQConfig) (provider.CQ, error) {
	entries := powerOfTwo(cfg.Entries + 1)
	mem, err := c.records.newQueue(entries * cqeSize)
	if err != nil {
		return nil, err
	}
	buf := mem.mapping.Bytes()
	q := &cq{ctx: c, mem: mem, ring: carve[cqe](&buf, entries), lapShift: uint8(bits.TrailingZeros(uint(entries)))}
	for i := range q.ring {
		q.ring[i][cqeKindOwner] = kindInvalid << 4
	}

	req := abi.MLX5CreateCQ{
		BufAddr: mem.bufferAddress(), DBAddr: mem.recordAddress(), CQESize: cqeSize,
		Flags: abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, UARPageIndex: uint16(c.doorbells.uncached.uar),
	}
	var resp abi.MLX5CreateCQResp
	cfg.Entries = q.Cap()
	if q.CQ, err = c.NewCQ(cfg, uverbs.Driver{Req: abi.Bytes(&req), Resp: abi.Bytes(&resp)}); err != nil {
		return nil, errors.Join(err, mem.free())
	}
	q.number = resp.CQN
	return q, nil
}

func (q *cq) Cap() int     { return len(q.ring) - 1 }
func (q *cq) Close() error { return q.mem.freeAfter(q.CQ) }

func (q *cq) entry(position uint32) *cqe { return &q.ring[int(position)&(len(q.ring)-1)] }

// written returns the entry at a position, or nil if the card has not got
// there. Call mmap.Acquire before reading it.
func (q *cq) written(position uint32) *cqe {
	e := q.entry(position)
	if last := e.loadKindOwner(); last>>4 == kindInvalid || (last^position>>(q.lapShift&31))&1 != 0 {
		return nil
	}
	return e
}

func (q *cq) consume(n int) {
	q.consumed += uint32(n)
	mmap.Publish(&q.mem.record[recordConsumed], bigEndian(q.consumed&0xffffff))
}

func (q *cq) Poll(wcs []provider.WC) (int, error) {
	n := 0
	for ; n < len(wcs); n++ {
		e := q.written(q.consumed + uint32(n))
		if e == nil {
			break
		}
		mmap.Acquire()
		owner, wc := q.ctx.qps.get(e.qpIndex()), &wcs[n]
		if owner != nil && e.kind() == kindSend && owner.sendCQ == q { // the usual case, without a call
			e.describeSend(wc, owner.send.complete(e.counter()))
		} else if !q.decode(e, owner, wc) {
			return n, q.skipStray(e, n)
		}
	}
	if n > 0 {
		q.consume(n)
	}
	return n, nil
}

// skipStray consumes an entry that makes no sense, with the n before it.
func (q *cq) skipStray(e *cqe, n int) error {
	defer q.consume(n + 1)
	return fmt.Errorf("mlx5: poll: the card wrote a completion that fits no queue pair of this CQ: %w (see the kernel log; the entry was %x)", syscall.EIO, e[:])
}

// Arm tells the card how far software has polled, so that a completion that
// came after the last Poll raises an event too. The count of events lets the
// card tell a new request from a repeat of one that it has answered.
func (q *cq) Arm(solicitedOnly bool) error {
	request := q.events.Load()&3<<28 | q.consumed&0xffffff
	if solicitedOnly {
		request |= 1 << 24
	}
	doorbell := bits.ReverseBytes64(uint64(request)<<32 | uint64(q.number))
	mmap.Ring(&q.mem.record[recordArm], bigEndian(request), q.ctx.doorbells.arm, doorbell)
	return nil
}

func (q *cq) Notified() { q.events.Add(1) }

// purge removes a QP's completions, once the card can add no more of them. The
// card owns what lies beyond the newest entry, so older ones move up to close the gaps.
func (q *cq) purge(owner *qp) {
	n := 0
	for n < len(q.ring) && q.written(q.consumed+uint32(n)) != nil {
		n++
	}
	mmap.Acquire()
	var removed uint32
	for i := n - 1; i >= 0; i-- {
		position := q.consumed + uint32(i)
		switch e := q.entry(position); {
		case e.qpIndex() == owner.index:
			if owner.srq != nil && e.isReceive() {
				owner.srq.complete(e.counter())
			}
			removed++
		case removed > 0:
			to := q.entry(position + removed)
			lap := to[cqeKindOwner] & 1
			*to = *e
			to[cqeKindOwner] = to[cqeKindOwner]&^1 | lap
		}
	}
	if removed > 0 {
		q.consume(int(removed))
	}
}
