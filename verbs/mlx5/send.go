//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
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

// immMasks lets immediate data through for the operations that have it.
var immMasks = [8]uint32{provider.OpWriteImm: math.MaxUint32, provider.OpSendImm: math.MaxUint32}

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

	typ          provider.QPType
	cap          provider.QPCap
	atomics      bool
	commonInline uint      // the most that appendCommon takes
	control      [8]uint64 // the opcode and QPN in a control segment's first half, by provider.Opcode
	flags        [8]uint64 // the flags in its second half, by provider.SendFlags

	_      [lineSize]byte // Poll reads the fields above; posts write those below
	block  uint32         // blocks used so far
	posted uint32         // requests posted so far
	last   uint32         // offset of the newest entry
	_      [lineSize]byte
}

// sizeSendQueue returns the number of blocks for a queue of at least c's sizes, and raises those to match.
func sizeSendQueue(c *provider.QPCap, typ provider.QPType, limits *abi.MLX5AllocUcontextResp) (blocks int, err error) {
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
	blocks = powerOfTwo(max(c.MaxSendWR, 1) * entry)
	if blocks > int(limits.MaxSendWqebb) {
		return 0, invalid("the send queue holds at most %d requests of this size, not %d; lower MaxSendWR, MaxInline or MaxSendSGE",
			int(limits.MaxSendWqebb)/entry, c.MaxSendWR)
	}
	c.MaxSendWR = blocks / entry
	c.MaxInline = min(max(entry*blockSize-header-inlineHeader, 0), maxInline)
	return blocks, nil
}

func (s *sendQueue) configure(qpn uint32, cfg provider.QPConfig, actual provider.QPCap, atomics bool) {
	s.typ, s.cap, s.atomics = cfg.Type, actual, atomics
	s.commonInline = uint(min(actual.MaxInline, maxCommonInline))
	for op, code := range opcodes {
		s.control[op] = uint64(code)<<32 | uint64(qpn<<8)
	}
	for f := range provider.SendFlags(len(s.flags)) {
		if f&provider.Fence != 0 {
			s.flags[f] |= controlFence << 32
		}
		if f&provider.Signaled != 0 || cfg.SignalAll {
			s.flags[f] |= controlSignaled << 32
		}
		if f&provider.Solicited != 0 {
			s.flags[f] |= controlSolicited << 32
		}
	}
}

func (q *qp) PostSend(wrs []provider.SendWR) (n int, err error) {
	s := &q.send
	if room := s.cap.MaxSendWR - int(s.posted-atomic.LoadUint32(s.completed)); len(wrs) > room {
		wrs, err = wrs[:max(room, 0)], provider.ErrQueueFull
	}
	if n = s.appendCommon(wrs); n < len(wrs) {
		var refusal error
		if n, refusal = s.appendRest(wrs, n); refusal != nil {
			err = refusal
		}
	}
	if n == 0 {
		return 0, err
	}

	// The record says how far the queue is filled, and the doorbell repeats the
	// first 8 bytes of the last entry.
	if r := s.register; r.half == 0 {
		mmap.Ring(s.record, s.filled(), word[uint64](r.mem), binary.NativeEndian.Uint64(s.ring[s.last:]))
	} else {
		s.ringBlueFlame(n == 1)
	}
	return n, err
}

// appendRest adds wrs[n:] up to the first invalid request, and returns the index that it reached.
func (s *sendQueue) appendRest(wrs []provider.SendWR, n int) (int, error) {
	for n < len(wrs) {
		if err := s.check(&wrs[n]); err != nil {
			return n, err
		}
		s.append(&wrs[n])
		n += 1 + s.appendCommon(wrs[n+1:])
	}
	return n, nil
}

func (s *sendQueue) filled() uint32 { return bigEndian(s.block & 0xffff) }

// ringBlueFlame pushes all of a lone entry if it fits, and otherwise rings as usual.
func (s *sendQueue) ringBlueFlame(lone bool) {
	r, last := s.register, s.ring[s.last:]
	half := r.mem[r.next:]
	r.next = r.half - r.next
	size := int(last[7]) * segmentSize
	if !lone || size == segmentSize || size > r.half {
		mmap.Ring(s.record, s.filled(), word[uint64](half), binary.NativeEndian.Uint64(last))
		return
	}
	size = (size + blockSize - 1) &^ (blockSize - 1)
	head := last[:min(size, len(last))]
	mmap.RingBurst(s.record, s.filled(), half, head, s.ring[:size-len(head)])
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

// append adds a valid request to the ring. Bytes that the card ignores keep what they held.
func (s *sendQueue) append(wr *provider.SendWR) {
	ring, mask := s.ring, len(s.ring)-1
	start := int(s.block) * blockSize & mask
	e := (*[blockSize]byte)(ring[start:])

	size := segmentSize
	switch {
	case s.typ == provider.UD:
		putAddress((*[avSize]byte)(e[16:]), &wr.Dest)
		size += avSize
	case wr.Op != provider.OpSend && wr.Op != provider.OpSendImm:
		putRemote(e, wr)
		size += segmentSize
	}
	switch wr.Op {
	case provider.OpCompareSwap:
		be.PutUint64(e[32:], wr.Swap)
		be.PutUint64(e[40:], wr.CompareAdd)
		size += segmentSize
	case provider.OpFetchAdd:
		be.PutUint64(e[32:], wr.CompareAdd)
		size += segmentSize
	}

	for i := range wr.SGL {
		if sge := &wr.SGL[i]; sge.Length != 0 { // the card takes 0 to mean 2 GiB
			putData(ring[(start+size)&mask:], sge)
			size += segmentSize
		}
	}
	if inline := wr.Inline; len(inline) > 0 {
		segment := ring[(start+size)&mask:]
		be.PutUint32(segment, uint32(len(inline))|inlineFlag)
		copy(ring, inline[copy(segment[inlineHeader:], inline):])
		size += roundUp(inlineHeader+len(inline), segmentSize)
	}

	s.putControl(e, wr, s.block, uint32(size/segmentSize))
	s.last, s.block, s.posted = uint32(start), s.block+uint32(roundUp(size, blockSize)/blockSize), s.posted+1
	s.sent[start/blockSize] = sent{wr.ID, s.posted}
}

func (s *sendQueue) putControl(e *[blockSize]byte, wr *provider.SendWR, block, segments uint32) {
	op := wr.Op & 7
	be.PutUint64(e[0:], uint64(uint16(block))<<40|s.control[op]|uint64(segments))
	be.PutUint64(e[8:], s.flags[wr.Flags&7]|uint64(wr.Imm&immMasks[op]))
}

func putRemote(e *[blockSize]byte, wr *provider.SendWR) {
	be.PutUint64(e[16:], wr.RemoteAddr)
	be.PutUint64(e[24:], uint64(wr.RKey)<<32)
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
