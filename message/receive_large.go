package message

import (
	"bytes"
	"fmt"
	"io"
	"syscall"

	"github.com/ringlane/ringlane/internal/side"
)

// A peer can make us allocate firstBuffer bytes without sending anything. A
// buffer that is full grows by a factor of up to growth.
const (
	firstBuffer = 64 << 10
	growth      = 8
)

// pagingStep is how much of a new buffer gets its pages at once. They are still
// in the core's cache when they are filled, and the sender is not kept waiting.
const pagingStep = 128 << 10

// An assembly is a message that the stream carries in pieces, perhaps over several calls.
type assembly struct {
	begun bool
	bytes []byte
	paged int // how much of its capacity has been given pages

	inPiece bool
	header  header // of the current piece
	left    int
}

// An invitation is a pool that the sender has offered.
type invitation struct {
	capacity uint32
	side     []byte
}

func (r *receiver) tooLarge(size uint64) error {
	return r.fail(fmt.Errorf("the peer sent %d bytes where this end accepts %d (it is faulty or hostile): %w", size, r.limit, syscall.EMSGSIZE))
}

// noteInvitation drops the pool, which no later frame names, and keeps the offer of a new one.
func (r *receiver) noteInvitation(body []byte) {
	r.dropInlet()
	r.invited, r.lastLarge = &invitation{wire.Uint32(body), bytes.Clone(body[invitePrefix:])}, 0
}

// answer takes up the invitation, if the connection and the message after it allow that.
func (r *receiver) answer() {
	offer := r.invited
	r.invited = nil
	if offer.capacity == 0 || offer.capacity > uint32(largestPool(r.lastLarge)) {
		return
	}
	place, err := side.Locate(r.conn)
	if err != nil {
		return
	}
	if guest, err := place.Accept(offer.side); err == nil {
		r.inlet = newInlet(guest, int(offer.capacity))
	}
}

func (r *receiver) dropInlet() {
	if r.inlet != nil {
		r.inlet.close()
		r.inlet = nil
	}
}

func (r *receiver) borrow(size, slot uint32) ([]byte, error) {
	if uint64(size) > uint64(r.limit) {
		return nil, r.tooLarge(uint64(size))
	}
	p, ok := r.inlet.borrow(slot, size)
	if !ok {
		return nil, r.fail(violation("a message of %d bytes in buffer %d, which is missing or smaller", size, slot))
	}
	r.holding = inPool
	r.paths.countPooled(r.inlet.link)
	return p, nil
}

// beginPiece notes a piece whose header is next in the window.
func (r *receiver) beginPiece(h header) error {
	a := &r.assembly
	if total := uint64(len(a.bytes)) + uint64(h.length); total > uint64(r.limit) {
		return r.tooLarge(total)
	}
	if !a.begun {
		a.begun, a.bytes = true, r.heap.take()
		a.paged = cap(a.bytes)
	}
	a.inPiece, a.header, a.left = true, h, int(h.length)
	r.taken += r.header
	r.discard()
	return errIncomplete
}

func (r *receiver) finishPiece() (message []byte, sum uint64, err error) {
	a := &r.assembly
	more := a.header.flags&flagMore != 0
	for a.left > 0 {
		have := len(a.bytes)
		if have == cap(a.bytes) {
			final := have + a.left
			if more {
				final = r.limit
			}
			// What waits in the stream has been sent too, and may save the smaller buffers.
			a.bytes, a.paged = r.heap.grow(a.bytes, nextCapacity(have+r.stream.Buffered(), final)), have
		}
		end := min(cap(a.bytes), have+a.left)
		if have == a.paged {
			a.paged = min(end, have+pagingStep)
			populate(a.bytes[have:a.paged])
		}
		n, err := r.stream.Read(a.bytes[have:min(end, a.paged)])
		if a.bytes, a.left = a.bytes[:have+n], a.left-n; err != nil && a.left > 0 {
			if err == io.EOF {
				err = io.ErrUnexpectedEOF
			}
			return nil, 0, err
		}
	}
	if a.inPiece = false; more {
		return nil, 0, errIncomplete
	}
	r.paths.copied.Add(1)
	message, sum = a.bytes[:len(a.bytes):len(a.bytes)], a.header.sum
	r.holding, r.lastLarge = inHeap, len(message)
	*a = assembly{}
	return message, sum, nil
}

// nextCapacity returns what a full buffer grows to, once some bytes have arrived. The
// steps are counted back from the final size, so that together they copy only a seventh of it.
func nextCapacity(arrived, final int) int {
	for final > firstBuffer && (final+growth-1)/growth > arrived {
		final = (final + growth - 1) / growth
	}
	return final
}
