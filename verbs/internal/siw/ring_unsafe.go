//go:build linux

package siw

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
)

// A ring is a queue shared with the kernel (sw/siw/siw_qp.c). It has no shared
// indexes. The producer fills a slot and then sets its valid flag; the consumer
// clears the flag after its last use of the slot.
type ring[T abi.SIWSqe | abi.SIWRqe | abi.SIWCQE] struct {
	mapping kernel.Mapping
	slots   []T
	next    int
}

// A header is the word after a slot's 8-byte id, which holds the flag. This is
// its layout in work requests. In a completion the flags are its first byte.
type header struct {
	flags          uint16
	numSGE, opcode uint8
}

// open maps a ring of n slots that is followed by extra bytes.
func (r *ring[T]) open(file kernel.Verbs, key uint64, n uint32, extra int) (err error) {
	if n == 0 {
		return fmt.Errorf("siw: the kernel made an empty queue: %w", unix.EPROTO)
	}
	size := int(n)*int(unsafe.Sizeof(*new(T))) + extra
	if r.mapping, err = file.Map(int64(key), size, unix.PROT_READ|unix.PROT_WRITE); err == nil {
		r.slots = unsafe.Slice((*T)(unsafe.Pointer(&r.mapping.Bytes()[0])), n)
	}
	return err
}

func (r *ring[T]) slot() *T { return &r.slots[r.next] }

func (r *ring[T]) header() *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Add(unsafe.Pointer(r.slot()), 8))
}

// filled reports whether the current slot is the consumer's. The flag is in the
// first byte of either kind of header, on a little-endian machine.
func (r *ring[T]) filled() bool { return r.header().Load()&abi.SIW_WQE_VALID != 0 }

// advance passes the current slot to the other side.
func (r *ring[T]) advance(h header) {
	r.header().Store(uint32(h.flags) | uint32(h.numSGE)<<16 | uint32(h.opcode)<<24)
	r.next = (r.next + 1) % len(r.slots)
}

// trailer returns the word after the slots.
func (r *ring[T]) trailer() *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&r.mapping.Bytes()[len(r.slots)*int(unsafe.Sizeof(r.slots[0]))]))
}
