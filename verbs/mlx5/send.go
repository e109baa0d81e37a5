//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A send queue is a ring of 64-byte blocks. An entry (WQE) starts on a block, is
// made of 16-byte segments, and may run past the end of the ring into its start:
//
//	control   0: block counter<<8 | opcode   4: QPN<<8 | segments   11: flags   12: immediate
//	remote    0: address   8: rkey                                    writes, reads, atomics
//	atomic    0: swap or addend   8: compare                          atomics
//	address   3 segments; see av.go                                   UD
//	data      0: length   4: lkey   8: address                        one per SGE, or else
//	inline    0: length | inlineFlag   4: the bytes, padded
//
// All that precedes the data fits in the first block.
const (
	blockSize   = 64
	segmentSize = 16
	maxSegments = 63 // the count has six bits

	inlineHeader = 4
	inlineFlag   = 1 << 31
)

// The card's send opcodes.
const (
	opWrite       = 0x08
	opWriteImm    = 0x09
	opSend        = 0x0a
	opSendImm     = 0x0b
	opRead        = 0x10
	opCompareSwap = 0x11
	opFetchAdd    = 0x12
)

var opcodes = [8]uint8{
	provider.OpWrite: opWrite, provider.OpWriteImm: opWriteImm, provider.OpSend: opSend, provider.OpSendImm: opSendImm,
	provider.OpRead: opRead, provider.OpCompareSwap: opCompareSwap, provider.OpFetchAdd: opFetchAdd,
}

// The flags of a control segment.
const (
	controlSolicited = 0x02
	controlSignaled  = 0x08
	controlFence     = 0x80
)

var errNoAtomics = fmt.Errorf("mlx5: post: %w: the device has no atomic operations (see DeviceAttr.Atomics): %w", provider.ErrInvalid, errors.ErrUnsupported)

// sent is what Poll needs to know of an entry. It is kept under the entry's first block.
type sent struct {
	id     uint64
	posted uint32 // the queue's count of requests, this one included
}

const sentSize = 16

// A sendQueue counts requests, and is sized so that its depth of the largest fits.
// posted-*completed never exceeds the depth. Only Poll stores *completed, after
// its last use of sent, so everything up to that request may be overwritten.
type sendQueue struct {
	ring      []byte
	sent      []sent
	record    *uint32
	register  *register
	completed *uint32

	typ      provider.QPType
	cap      provider.QPCap
	qpn      uint32
	atomics  bool
	plainOps uint8    // a bit for each send and write that the type allows
	flags    [8]uint8 // control flags for each provider.SendFlags

	_      [lineSize]byte // Poll reads the fields above; posts write those below
	block  uint32         // blocks used so far
	posted uint32         // requests posted so far
	_      [lineSize]byte
}

// sizeSendQueue returns the number of blocks for a queue of at least c's sizes, and raises those to match.
func sizeSendQueue(c *provider.QPCap, typ provider.QPType, limits *abi.MLX5AllocUcontextResp) (blocks int, err error) {
	if c.MaxSendWR == 0 {
		return 0, nil
	}
	header, inlineAfter := 2*segmentSize, 2*segmentSize // control and remote
	switch typ {
	case provider.RC:
		header += segmentSize // atomic, which is never inline
	case provider.UD:
		header, inlineAfter = blockSize, blockSize
	}
	largest := int(limits.MaxSQDescSz)
	maxSGE := (min(largest, maxSegments*segmentSize) - header) / segmentSize
	maxInline := min(largest-header, maxSegments*segmentSize-inlineAfter) - inlineHeader
	if c.MaxSendSGE > maxSGE || c.MaxInline > maxInline {
		return 0, invalid("a %v send takes at most %d scatter-gather entries or %d inline bytes; lower MaxSendSGE (%d) or MaxInline (%d)",
			typ, maxSGE, maxInline, c.MaxSendSGE, c.MaxInline)
	}
	payload := c.MaxSendSGE * segmentSize
	if c.MaxInline > 0 {
		payload = max(payload, inlineHeader+c.MaxInline)
	}
	entry := roundUp(header+payload, blockSize) / blockSize
	blocks = powerOfTwo(c.MaxSendWR * entry)
	if blocks > int(limits.MaxSendWqebb) {
		return 0, invalid("the send queue holds at most %d requests of this size, not %d; lower MaxSendWR, MaxInline or MaxSendSGE",
			int(limits.MaxSendWqebb)/entry, c.MaxSendWR)
	}
	c.MaxSendWR = blocks / entry
	c.MaxInline = min(max(entry*blockSize-header-inlineHeader, 0), maxInline)
	return blocks, nil
}

func (s *sendQueue) configure(qpn uint32, cfg provider.QPConfig, actual provider.QPCap, atomics bool) {
	s.qpn, s.typ, s.cap, s.atomics = qpn, cfg.Type, actual, atomics
	s.plainOps = 1<<provider.OpSend | 1<<provider.OpSendImm
	if s.typ != provider.UD {
		s.plainOps |= 1<<provider.OpWrite | 1<<provider.OpWriteImm
	}
	for f := range provider.SendFlags(len(s.flags)) {
		if f&provider.Fence != 0 {
			s.flags[f] |= controlFence
		}
		if f&provider.Signaled != 0 || cfg.SignalAll {
			s.flags[f] |= controlSignaled
		}
		if f&provider.Solicited != 0 {
			s.flags[f] |= controlSolicited
		}
	}
}

func (q *qp) PostSend(wrs []provider.SendWR) (n int, err error) {
	s := &q.send
	if room := s.cap.MaxSendWR - int(s.posted-atomic.LoadUint32(s.completed)); len(wrs) > room {
		wrs, err = wrs[:max(room, 0)], provider.ErrQueueFull
	}
	var start, size int // of the last entry, in bytes
	for ; n < len(wrs); n++ {
		wr := &wrs[n]
		if !s.plainlyValid(wr) {
			if refusal := s.check(wr); refusal != nil {
				err = refusal
				break
			}
		}
		start, size = s.encode(wr)
	}
	if n == 0 {
		return 0, err
	}

	// The record says how far the queue is filled, and the doorbell repeats the
	// first 8 bytes of the last entry, or with BlueFlame all of a lone one.
	r, filled := s.register, bigEndian(s.block&0xffff)
	if n == 1 && size <= r.half && size > segmentSize {
		size = roundUp(size, blockSize)
		head := s.ring[start:min(start+size, len(s.ring))]
		mmap.RingBurst(s.record, filled, r.mem[r.next:], head, s.ring[:size-len(head)])
	} else {
		mmap.Ring(s.record, filled, word[uint64](r.mem[r.next:]), binary.NativeEndian.Uint64(s.ring[start:]))
	}
	if r.half != 0 {
		r.next = r.half - r.next
	}
	return n, err
}

// plainlyValid spares the usual sends and writes the full check.
func (s *sendQueue) plainlyValid(wr *provider.SendWR) bool {
	if s.plainOps>>wr.Op&1 == 0 {
		return false
	}
	if len(wr.SGL) == 0 {
		return len(wr.Inline) <= s.cap.MaxInline
	}
	return len(wr.SGL) == 1 && len(wr.Inline) == 0 && s.cap.MaxSendSGE > 0 && wr.SGL[0].Length <= provider.MaxMessage
}

func (s *sendQueue) check(wr *provider.SendWR) error {
	if _, err := wr.Check(s.typ, &s.cap); err != nil {
		return err
	}
	if !s.atomics && (wr.Op == provider.OpCompareSwap || wr.Op == provider.OpFetchAdd) {
		return errNoAtomics
	}
	return nil
}

// encode appends a valid request to the ring, and returns its offset and size
// in bytes. Bytes that the card ignores keep what they held.
func (s *sendQueue) encode(wr *provider.SendWR) (start, size int) {
	ring, block := s.ring, s.block
	mask := len(ring) - 1
	start = int(block) * blockSize & mask
	e := (*[blockSize]byte)(ring[start:])

	control := uint64(s.flags[wr.Flags&7]) << 32
	if wr.Op == provider.OpWriteImm || wr.Op == provider.OpSendImm {
		control |= uint64(wr.Imm)
	}
	be.PutUint64(e[8:], control)

	switch {
	case s.typ == provider.UD:
		putAddress((*[avSize]byte)(e[16:]), &wr.Dest)
		size = segmentSize + avSize
	case wr.Op == provider.OpSend || wr.Op == provider.OpSendImm:
		size = segmentSize
	default:
		be.PutUint64(e[16:], wr.RemoteAddr)
		be.PutUint64(e[24:], uint64(wr.RKey)<<32)
		size = 2 * segmentSize
		switch wr.Op {
		case provider.OpCompareSwap:
			be.PutUint64(e[32:], wr.Swap)
			be.PutUint64(e[40:], wr.CompareAdd)
			size += segmentSize
		case provider.OpFetchAdd:
			be.PutUint64(e[32:], wr.CompareAdd)
			size += segmentSize
		}
	}

	for i := range wr.SGL {
		if sge := &wr.SGL[i]; sge.Length != 0 { // the card takes 0 to mean 2 GiB
			putData(ring[(start+size)&mask:], sge)
			size += segmentSize
		}
	}
	inline, at := wr.Inline, (start+size)&mask
	if len(inline) > 0 {
		size += (inlineHeader + len(inline) + segmentSize - 1) &^ (segmentSize - 1)
	}

	be.PutUint64(e[0:], uint64(block&0xffff)<<40|uint64(opcodes[wr.Op&7])<<32|uint64(s.qpn<<8)|uint64(size)/segmentSize)
	s.block = block + uint32(size+blockSize-1)/blockSize
	s.posted++
	s.sent[uint(start)/blockSize] = sent{wr.ID, s.posted}

	if len(inline) > 0 {
		be.PutUint32(ring[at:], uint32(len(inline))|inlineFlag)
		if n := copy(ring[at+inlineHeader:], inline); n < len(inline) {
			copy(ring, inline[n:])
		}
	}
	return start, size
}

func putData(segment []byte, sge *provider.SGE) {
	b := (*[segmentSize]byte)(segment)
	be.PutUint64(b[0:], uint64(sge.Length)<<32|uint64(sge.LKey))
	be.PutUint64(b[8:], sge.Addr)
}

// complete returns the id of the request that starts at a block, and frees it
// and the unsignalled ones before it.
func (s *sendQueue) complete(block uint16) uint64 {
	request := s.sent[int(block)&(len(s.sent)-1)]
	storeRelease(s.completed, request.posted)
	return request.id
}
