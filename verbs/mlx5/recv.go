//go:build linux && (amd64 || arm64)

package mlx5

import (
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs/provider"
)

// endOfList ends a scatter list that is shorter than its entry. Its key is never valid.
var endOfList = provider.SGE{LKey: 0x100}

// A recvQueue is a ring of scatter lists, which the card completes in order.
// posted-*completed never exceeds len(ids). Only Poll stores *completed, after
// reading the id. The card looks at the record when a message arrives, so there is no doorbell.
type recvQueue struct {
	ring      []byte
	ids       []uint64
	stride    int
	maxSGE    int
	record    *uint32
	completed *uint32

	_      [lineSize]byte // Poll reads the fields above; posts write this one
	posted uint32
	_      [lineSize]byte
}

// sizeRecvQueue returns the bytes per entry for a queue of at least c's sizes, and raises those to match.
func sizeRecvQueue(c *provider.QPCap, limits *abi.MLX5AllocUcontextResp) (stride int, err error) {
	stride = powerOfTwo(max(c.MaxRecvSGE, 1) * segmentSize)
	// The send queue follows, and must start on a block.
	depth := max(powerOfTwo(max(c.MaxRecvWR, 1)), blockSize/stride)
	if stride > int(limits.MaxRQDescSz) || depth > int(limits.MaxRecvWR) {
		return 0, invalid("a receive queue holds at most %d requests of %d scatter-gather entries; lower MaxRecvWR (%d) or MaxRecvSGE (%d)",
			limits.MaxRecvWR, limits.MaxRQDescSz/segmentSize, c.MaxRecvWR, c.MaxRecvSGE)
	}
	c.MaxRecvWR, c.MaxRecvSGE = depth, stride/segmentSize
	return stride, nil
}

func (q *qp) PostRecv(wrs []provider.RecvWR) (n int, err error) {
	r := &q.recv
	for room := len(r.ids) - int(r.posted-atomic.LoadUint32(r.completed)); n < len(wrs); n++ {
		if n >= room {
			err = provider.ErrQueueFull
			break
		}
		wr := &wrs[n]
		if _, err = wr.Check(r.maxSGE); err != nil {
			break
		}
		slot := int(r.posted) & (len(r.ids) - 1)
		putScatterList(r.ring[slot*r.stride:][:r.stride], wr.SGL)
		r.ids[slot] = wr.ID
		r.posted++
	}
	if n > 0 {
		mmap.Publish(r.record, bigEndian(r.posted&0xffff))
	}
	return n, err
}

func putScatterList(segments []byte, sgl []provider.SGE) {
	for i := range sgl {
		if sgl[i].Length != 0 { // the card takes 0 to mean 2 GiB
			putData(segments, &sgl[i])
			segments = segments[segmentSize:]
		}
	}
	if len(segments) > 0 {
		putData(segments, &endOfList)
	}
}

// complete returns the id of the oldest receive, and frees it.
func (r *recvQueue) complete() uint64 {
	oldest := *r.completed
	id := r.ids[int(oldest)&(len(r.ids)-1)]
	storeRelease(r.completed, oldest+1)
	return id
}
