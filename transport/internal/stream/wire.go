package stream

import (
	"encoding/binary"
	"fmt"
	"syscall"
)

var wire = binary.LittleEndian

// A cut opens each direction of a lane, and says where the socket's part ends.
//
//	0 offset   8 socket   16 first
type cut struct {
	offset uint64 // of the lane's first byte of data, in the stream
	socket uint64 // bytes written to the socket before the lane, ours included
	first  byte   // the lane's first byte of data
}

// cutSize keeps the data that follows a cut aligned to cache lines.
const cutSize = 64

func (c cut) encode() (b [cutSize]byte) {
	wire.PutUint64(b[:], c.offset)
	wire.PutUint64(b[8:], c.socket)
	b[16] = c.first
	return b
}

func parseCut(b *[cutSize]byte) cut {
	return cut{offset: wire.Uint64(b[:]), socket: wire.Uint64(b[8:]), first: b[16]}
}

// A resume record follows a lane on the socket, and gives the offset of the
// bytes after it. Its first byte differs from the lane's first, which is what
// comes in its place if the writer cannot be sure that the reader knows the cut.
//
//	0 the complement of the lane's first byte   1 offset
const recordSize = 9

func (c cut) appendRecord(b []byte, offset uint64) []byte {
	return wire.AppendUint64(append(b, ^c.first), offset)
}

// parseResume reads the start of what follows the cut's lane on the socket. It
// returns the offset at which the stream resumes and how many of the bytes were
// a record, or false if it needs more of them.
func (c cut) parseResume(b []byte) (offset uint64, size int, ok bool) {
	switch {
	case len(b) > 0 && b[0] == c.first:
		return c.offset, 0, true
	case len(b) < recordSize:
		return 0, 0, false
	}
	return wire.Uint64(b[1:]), recordSize, true
}

var (
	errCorrupt = fmt.Errorf("the peer corrupted the shared ring (it is faulty or hostile): %w", syscall.ECONNRESET)
	errOffset  = fmt.Errorf("the peer resumed the stream at an impossible offset (it is faulty or hostile): %w", syscall.ECONNRESET)
	errCutOff  = fmt.Errorf("the connection ended before all of the peer's bytes had arrived: %w", syscall.ECONNRESET)
)
