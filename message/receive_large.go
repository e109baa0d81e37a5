package message

import (
	"fmt"
	"io"
	"syscall"

	"github.com/ringlane/ringlane/internal/handover"
	"github.com/ringlane/ringlane/message/internal/pool"
)

// firstBuffer is all that a peer can make us allocate without sending anything.
// From there a buffer doubles each time that it is full.
const firstBuffer = 64 << 10

// An assembly is a message that arrives in pieces, perhaps over several calls.
type assembly struct {
	begun  bool
	pulled bool
	bytes  []byte

	inPiece bool
	header  header // of the current piece
	left    int
	region  handover.Region // the rest of a remote piece
	frame   int             // bytes to discard once that has been pulled
}

func (r *receiver) tooLarge(size uint64) error {
	return r.fail(fmt.Errorf("the peer sent %d bytes where this end accepts %d (it is faulty or hostile): %w", size, r.limit, syscall.EMSGSIZE))
}

func (r *receiver) borrowShared(h header, size, slot uint32) ([]byte, error) {
	if uint64(size) > uint64(r.limit) {
		return nil, r.tooLarge(uint64(size))
	}
	if slot >= pool.Slots {
		return nil, r.fail(violation("a message in buffer %d", slot))
	}
	if h.flags&flagNew != 0 {
		fd, err := r.files.ReceiveFile()
		if err == nil {
			err = r.shared.Adopt(int(slot), fd, r.limit)
		}
		if err != nil {
			return nil, r.fail(err)
		}
	}
	p, ok := r.shared.Borrow(int(slot), int(size))
	if !ok {
		return nil, r.fail(violation("a message of %d bytes in a buffer that is missing or smaller", size))
	}
	r.slot = int(slot) + 1
	r.paths.shared.Add(1)
	return p, nil
}

// beginPiece notes a piece of the given size, whose frame, or header if the
// bytes follow in the stream, is next in the window.
func (r *receiver) beginPiece(h header, size uint32, frame int) error {
	a := &r.assembly
	if total := uint64(len(a.bytes)) + uint64(size); total > uint64(r.limit) {
		return r.tooLarge(total)
	}
	if !a.begun {
		a.begun, a.bytes = true, r.heap.take()
	}
	a.inPiece, a.header, a.left = true, h, int(size)
	if h.kind == kindRemote {
		a.pulled, a.frame = true, frame // reading it would tell the peer to revoke the key
	} else {
		r.taken += frame
	}
	r.discard()
	return errIncomplete
}

func (r *receiver) finishPiece() (message []byte, sum uint64, err error) {
	a := &r.assembly
	more := a.header.flags&flagMore != 0
	for a.left > 0 {
		have := len(a.bytes)
		if have == cap(a.bytes) {
			most := have + a.left
			if more {
				most = r.limit
			}
			a.bytes = r.heap.grow(a.bytes, min(max(2*have, firstBuffer), most))
		}
		n, err := r.fetch(a.bytes[have:min(cap(a.bytes), have+a.left)])
		if a.bytes, a.left = a.bytes[:have+n], a.left-n; err != nil && a.left > 0 {
			return nil, 0, err
		}
	}
	if a.inPiece = false; a.header.kind == kindRemote {
		_, _ = r.stream.Discard(a.frame) // it has been peeked
		r.remote.Acknowledge()
	}
	if more {
		return nil, 0, errIncomplete
	}
	r.paths.countPieces(a.pulled)
	message, sum = a.bytes[:len(a.bytes):len(a.bytes)], a.header.sum
	*a = assembly{}
	return message, sum, nil
}

// fetch gets the next bytes of the current piece.
func (r *receiver) fetch(p []byte) (n int, err error) {
	if a := &r.assembly; a.header.kind == kindRemote {
		n, err = r.remote.Pull(p, a.region)
		a.region.Address += uint64(n)
	} else if n, err = r.stream.Read(p); err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}
