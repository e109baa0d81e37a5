//go:build linux

package device

import (
	"errors"
	"fmt"
	"net/netip"
)

const (
	blockSize   = 64 // a send queue counts in blocks
	segmentSize = 16

	addressVectorSize = 48
	inlineFlag        = 1 << 31
	endOfListKey      = 0x100 // ends a receive's segments early
)

// Opcodes of send queue entries.
const (
	opNop         = 0x00
	opWrite       = 0x08
	opWriteImm    = 0x09
	opSend        = 0x0a
	opSendImm     = 0x0b
	opRead        = 0x10
	opCompareSwap = 0x11
	opFetchAdd    = 0x12
)

// A segment names registered memory.
type segment struct {
	addr, size uint64
	key        uint32
}

func parseSegment(b []byte) segment {
	s := segment{size: uint64(be.Uint32(b)), key: be.Uint32(b[4:]), addr: be.Uint64(b[8:])}
	if s.size == 0 {
		s.size = 1 << 31 // which is why software must leave empty segments out
	}
	return s
}

func parseReceive(b []byte) (segments []segment) {
	for ; len(b) >= segmentSize && be.Uint32(b[4:]) != endOfListKey; b = b[segmentSize:] {
		segments = append(segments, parseSegment(b))
	}
	return segments
}

// An addressVector says where a datagram goes.
type addressVector struct {
	qkey, qpn    uint32
	sourcePort   uint16 // of the UDP header
	mac          [6]byte
	trafficClass uint8
	hopLimit     uint8
	sourceIndex  uint8
	flowLabel    uint32
	destination  netip.Addr
}

// A wqe is a decoded send queue entry.
type wqe struct {
	opcode               uint8
	counter              uint16
	qpn                  uint32
	blocks               uint16
	signalled, solicited bool
	immediate            uint32

	remote             segment // without its size
	swapOrAdd, compare uint64
	av                 addressVector

	segments []segment
	inline   []byte // part of the parsed bytes; nil if there is no inline segment
}

func (w *wqe) isAtomic() bool { return w.opcode == opCompareSwap || w.opcode == opFetchAdd }

// fetches says whether the entry's own segments are written to.
func (w *wqe) fetches() bool { return w.opcode == opRead || w.isAtomic() }

var errShortWQE = errors.New("it ends inside a segment")

// parseWQE decodes the entry at the start of b, which holds one block or more.
// The fields of the control segment are valid even with an error, and blocks
// is at least 1 and within b.
func parseWQE(b []byte, kind transport) (wqe, error) {
	size := int(b[7]&0x3f) * segmentSize
	w := wqe{
		counter: be.Uint16(b[1:]), opcode: b[3], qpn: be.Uint32(b[4:]) >> 8,
		blocks:    uint16(max(1, (min(size, len(b))+blockSize-1)/blockSize)),
		signalled: b[11]&0x08 != 0, solicited: b[11]&0x02 != 0, immediate: be.Uint32(b[12:]),
	}
	switch {
	case size == 0 || size > len(b):
		return w, fmt.Errorf("it claims %d bytes, and the doorbell record covers %d", size, len(b))
	case b[0] != 0 || b[7]&0xc0 != 0 || b[9] != 0 || b[10] != 0:
		return w, fmt.Errorf("reserved bits are set in its control segment %x", b[:segmentSize])
	case w.opcode == opNop:
		return w, nil
	}
	rest, err := w.parseHeaders(b[segmentSize:size], kind)
	if err != nil {
		return w, err
	}
	return w, w.parseData(rest)
}

// parseHeaders decodes what lies between the control segment and the data.
func (w *wqe) parseHeaders(b []byte, kind transport) (rest []byte, err error) {
	sends := w.opcode == opSend || w.opcode == opSendImm
	writes := w.opcode == opWrite || w.opcode == opWriteImm
	switch {
	case sends && kind == ud:
		return w.av.parse(b)
	case sends:
		return b, nil
	case kind == ud, kind == uc && !writes, !writes && !w.fetches():
		return nil, fmt.Errorf("opcode %#x does not suit the queue pair", w.opcode)
	case len(b) < segmentSize, w.isAtomic() && len(b) < 2*segmentSize:
		return nil, errShortWQE
	}
	w.remote = segment{addr: be.Uint64(b), key: be.Uint32(b[8:])}
	if b = b[segmentSize:]; w.isAtomic() {
		w.swapOrAdd, w.compare = be.Uint64(b), be.Uint64(b[8:])
		b = b[segmentSize:]
	}
	return b, nil
}

func (av *addressVector) parse(b []byte) (rest []byte, err error) {
	if len(b) < addressVectorSize {
		return nil, errShortWQE
	}
	if b[8]&0x80 == 0 {
		return nil, errors.New("its address vector is not marked as the long form")
	}
	*av = addressVector{
		qkey: be.Uint32(b), qpn: be.Uint32(b[8:]) & 0xffffff, sourcePort: be.Uint16(b[14:]),
		mac: [6]byte(b[20:]), trafficClass: b[26], hopLimit: b[27],
		sourceIndex: uint8(be.Uint32(b[28:]) >> 20), flowLabel: be.Uint32(b[28:]) & 0xfffff,
		destination: addrOfGID([16]byte(b[32:])),
	}
	return b[addressVectorSize:], nil
}

func (w *wqe) parseData(b []byte) error {
	if len(b) > 0 && be.Uint32(b)&inlineFlag != 0 {
		end := 4 + int(be.Uint32(b)&^inlineFlag)
		switch {
		case w.fetches():
			return errors.New("a read or atomic has inline data")
		case end > len(b) || len(b)-end >= segmentSize:
			return fmt.Errorf("%d inline bytes do not match the %d that remain", end-4, len(b)-4)
		}
		w.inline = b[4:end]
		return nil
	}
	for ; len(b) > 0; b = b[segmentSize:] {
		w.segments = append(w.segments, parseSegment(b))
	}
	return nil
}
