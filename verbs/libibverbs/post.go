//go:build linux

package libibverbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/verbs/provider"
)

// maxChain is the most requests that go to the library in one call.
const maxChain = 1024

// A chain is a linked list of C requests of type W. Its memory grows to fit
// the longest batch so far, and is reused.
type chain[W any] struct {
	post  fastCall
	queue cptr
	wrs   []W
	sges  []provider.SGE // laid out as struct ibv_sge
	bad   cptr
}

// reset makes room, so that nothing moves once addresses have been taken.
func (c *chain[W]) reset(requests, maxSGE int) {
	c.wrs = slices.Grow(c.wrs[:0], requests+1)
	c.sges = slices.Grow(c.sges[:0], requests*max(maxSGE, 1))
}

// following returns the address that the request after the next one added will have.
func (c *chain[W]) following() cptr { return ref(&c.wrs[:len(c.wrs)+2][len(c.wrs)+1]) }

// list copies a scatter-gather list. Empty entries are left out, since some
// cards take a length of zero to mean 2 GiB.
func (c *chain[W]) list(sgl ...provider.SGE) (cptr, uint32) {
	first := len(c.sges)
	for _, s := range sgl {
		if s.Length > 0 {
			c.sges = append(c.sges, s)
		}
	}
	if len(c.sges) == first {
		return 0, 0
	}
	return ref(&c.sges[first]), uint32(len(c.sges) - first)
}

// submit posts the chain, whose last link must be zero, and returns how much of it was taken.
func (c *chain[W]) submit() (int, error) {
	c.bad = 0
	err := errnoOf(c.post.call(c.queue, ref(&c.wrs[0]), ref(&c.bad)))
	if err == nil {
		return len(c.wrs), nil
	}
	n := len(c.wrs) // if none is named, the doorbell failed after all were queued
	for i := range c.wrs {
		if ref(&c.wrs[i]) == c.bad {
			n = i
		}
	}
	if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.ENOSPC) {
		return n, provider.ErrQueueFull
	}
	return n, fmt.Errorf("libibverbs: post: %w", err)
}

type recvQueue struct {
	chain  chain[ibvRecvWr]
	maxSGE int
}

func newRecvQueue(post, queue cptr, maxSGE int) recvQueue {
	return recvQueue{chain[ibvRecvWr]{post: fastCall{f: function(post)}, queue: queue}, maxSGE}
}

func (q *recvQueue) PostRecv(wrs []provider.RecvWR) (n int, err error) {
	for c := &q.chain; n < len(wrs) && err == nil; {
		batch := wrs[n:min(n+maxChain, len(wrs))]
		c.reset(len(batch), q.maxSGE)
		for i := range batch {
			if _, err = batch[i].Check(q.maxSGE); err != nil {
				break
			}
			w := ibvRecvWr{wrId: batch[i].ID, next: c.following()}
			w.sgList, w.numSge = c.list(batch[i].SGL...)
			c.wrs = append(c.wrs, w)
		}
		if len(c.wrs) > 0 {
			c.wrs[len(c.wrs)-1].next = 0
			taken, postErr := c.submit()
			if n += taken; postErr != nil {
				err = postErr
			}
		}
	}
	return n, err
}

type sendQueue struct {
	chain   chain[ibvSendWr]
	typ     provider.QPType
	size    provider.QPCap
	handles *sync.RWMutex
	inline  []byte // copies, since a caller's bytes may be on its stack
}

func newSendQueue(p *pd, queue cptr, typ provider.QPType, size provider.QPCap) sendQueue {
	c := chain[ibvSendWr]{post: fastCall{f: function(p.ops.postSend)}, queue: queue}
	return sendQueue{chain: c, typ: typ, size: size, handles: &p.handles}
}

func (q *sendQueue) PostSend(wrs []provider.SendWR) (n int, err error) {
	if q.typ == provider.UD {
		q.handles.RLock()
		defer q.handles.RUnlock()
	}
	for c := &q.chain; n < len(wrs) && err == nil; {
		batch := wrs[n:min(n+maxChain, len(wrs))]
		c.reset(len(batch), q.size.MaxSendSGE)
		q.inline = slices.Grow(q.inline[:0], len(batch)*q.size.MaxInline)
		for i := 0; i < len(batch) && err == nil; i++ {
			err = q.add(&batch[i])
		}
		if len(c.wrs) > 0 {
			c.wrs[len(c.wrs)-1].next = 0
			taken, postErr := c.submit()
			if n += taken; postErr != nil {
				err = postErr
			}
		}
	}
	return n, err
}

func (q *sendQueue) add(wr *provider.SendWR) error {
	length, err := wr.Check(q.typ, &q.size)
	if err != nil {
		return err
	}
	c := &q.chain
	w := ibvSendWr{
		wrId: wr.ID, next: c.following(), opcode: uint32(wr.Op), immData: bits.ReverseBytes32(wr.Imm),
		sendFlags: uint32(wr.Flags & (provider.Fence | provider.Signaled | provider.Solicited)),
	}
	switch {
	case q.typ == provider.UD:
		if wr.Dest.AV.PD.Load() == 0 { // closed since package verbs looked
			return fmt.Errorf("libibverbs: post: %w: the address handle is closed", provider.ErrInvalid)
		}
		w.wr = [4]uint64{binary.NativeEndian.Uint64(wr.Dest.AV.Data[:]), uint64(wr.Dest.QKey)<<32 | uint64(wr.Dest.QPN)}
	case wr.Op == provider.OpCompareSwap || wr.Op == provider.OpFetchAdd:
		w.wr = [4]uint64{wr.RemoteAddr, wr.CompareAdd, wr.Swap, uint64(wr.RKey)}
	default:
		w.wr = [4]uint64{wr.RemoteAddr, uint64(wr.RKey)}
	}
	if len(wr.Inline) > 0 {
		start := len(q.inline)
		q.inline = append(q.inline, wr.Inline...)
		w.sendFlags |= ibvSendInline
		w.sgList, w.numSge = c.list(provider.SGE{Addr: uint64(ref(&q.inline[start])), Length: length})
	} else {
		w.sgList, w.numSge = c.list(wr.SGL...)
	}
	c.wrs = append(c.wrs, w)
	return nil
}
