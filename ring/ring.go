// Package ring passes a stream of bytes from one writer to one reader, without
// locks or allocation, through memory that the caller supplies. The two may be
// in different processes.
//
// One goroutine at a time uses a [Writer], and one a [Reader]. Neither ever
// blocks. Each keeps its own cursor privately and checks the other's on every
// load, so a peer that scribbles on the memory causes [ErrCorrupt] or wrong
// bytes, never an access outside the ring.
package ring

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/klauspost/cpuid/v2"
)

// MaxSize is the largest capacity of a ring.
const MaxSize = 1 << 30

var (
	// ErrFull means that the ring has less room than was asked for.
	ErrFull = errors.New("ring: not enough room (wait for the reader)")
	// ErrEmpty means that the ring holds fewer bytes than were asked for.
	ErrEmpty = errors.New("ring: not enough bytes (wait for the writer)")
	// ErrRange means that a count is negative, or above what can be lent,
	// committed or discarded.
	ErrRange = errors.New("ring: count out of range (stay within MaxLoan, and within the bytes reserved or buffered)")
	// ErrCorrupt means that the other side stored an impossible cursor.
	ErrCorrupt = errors.New("ring: the other side stored an impossible cursor (discard the ring)")
)

// Memory describes the bytes that a ring lives in. Both sides need the same
// Size, Rewinds, Start and length of Cursors.
type Memory struct {
	// Cursors holds the writer's cursor at its start and the reader's in its
	// middle. It is 8-byte aligned, and a multiple of 16 bytes long; use
	// [CursorsSize] to keep the two off each other's cache lines.
	Cursors []byte
	// Data is the ring's Size bytes, followed by room for the longest loan.
	// A loan that crosses the ring's end is copied through that room.
	Data []byte
	// Size is the capacity, a power of two up to MaxSize.
	Size int
	// Mirrored says that the bytes after Size are a second view of the ring,
	// so that no loan needs a copy.
	Mirrored bool
	// Rewinds lets the writer of an empty ring go back to its first byte. Requests
	// and replies then stay on a page or two, which are cheap to keep in memory
	// and in cache. It needs 32 bytes of Cursors, and rules out [Writer.Advance].
	Rewinds bool
	// Start is the position of the first byte. Unless it is 0 and Cursors is
	// zeroed, call Reset before either side begins.
	Start uint64
}

// CursorsSize returns the best length for [Memory.Cursors] on this processor.
// Each cursor gets two cache lines, because lines are fetched in pairs.
func CursorsSize() int { return 4 * max(cpuid.CPU.CacheLine, 64) }

// Heap returns memory for a ring on the Go heap, where the race detector can
// watch it. It lends up to size bytes at once.
func Heap(size int) (Memory, error) {
	if err := checkSize(size); err != nil {
		return Memory{}, err
	}
	return Memory{Cursors: make([]byte, CursorsSize()), Data: make([]byte, 2*size), Size: size}, nil
}

// Reset empties the ring. Neither side may be in use.
func (m Memory) Reset() error {
	v, err := m.view()
	if err != nil {
		return err
	}
	v.tail.Store(m.Start)
	v.head.Store(m.Start)
	if m.Rewinds {
		v.sharedOrigin.Store(0)
	}
	return nil
}

func checkSize(size int) error {
	if size <= 0 || size > MaxSize || size&(size-1) != 0 {
		return fmt.Errorf("ring: size %d is not a power of two from 1 to %d", size, MaxSize)
	}
	return nil
}

// view is what both sides know of a ring.
//
// head and tail count bytes and may wrap; tail-head never exceeds size.
// Only the writer stores tail, after the payload, so all bytes before tail are
// complete. Only the reader stores head, after its last look at them, so all
// bytes before head may be overwritten.
//
// origin is the position that lies at the start of data. Only the writer stores
// it, and only while head equals tail, so a reader that loads it after tail has
// the one that holds for all its unread bytes. Any value is safe to use.
type view struct {
	tail, head   *atomic.Uint64
	sharedOrigin *atomic.Uint64 // nil unless the ring rewinds
	origin       uint64
	data         []byte
	size         uint64
	mirrored     bool
}

func (m Memory) view() (view, error) {
	if err := checkSize(m.Size); err != nil {
		return view{}, err
	}
	if len(m.Data) < m.Size {
		return view{}, fmt.Errorf("ring: %d bytes of data cannot hold a ring of %d", len(m.Data), m.Size)
	}
	if len(m.Cursors) == 0 || len(m.Cursors)%16 != 0 || !aligned(m.Cursors) {
		return view{}, fmt.Errorf("ring: cursors need 8-byte alignment and a multiple of 16 bytes, got %d (see CursorsSize)", len(m.Cursors))
	}
	v := view{
		tail:     word(m.Cursors),
		head:     word(m.Cursors[len(m.Cursors)/2:]),
		data:     m.Data[:min(len(m.Data), 2*m.Size)],
		size:     uint64(m.Size),
		mirrored: m.Mirrored,
	}
	if m.Rewinds {
		if len(m.Cursors) < 32 {
			return view{}, fmt.Errorf("ring: a ring that rewinds needs 32 bytes of cursors, got %d (see CursorsSize)", len(m.Cursors))
		}
		v.sharedOrigin = word(m.Cursors[8:])
	}
	return v, nil
}

// Size returns the ring's capacity.
func (v *view) Size() int { return int(v.size) }

// MaxLoan returns the most bytes that can be reserved or peeked at once.
func (v *view) MaxLoan() int { return len(v.data) - int(v.size) }

// Cursors returns the positions that the reader and the writer have published.
// Any goroutine may call it. They are not checked, and may be stale.
func (v *view) Cursors() (head, tail uint64) { return v.head.Load(), v.tail.Load() }

// Len returns the bytes between the Cursors, with the same caveats.
func (v *view) Len() int {
	head, tail := v.Cursors()
	return int(min(tail-head, v.size))
}

func (v *view) offset(position uint64) int { return int((position - v.origin) & (v.size - 1)) }

// padding keeps one side's private state off its neighbours' cache lines.
type padding [64]byte
