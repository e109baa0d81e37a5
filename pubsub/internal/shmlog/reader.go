//go:build linux

package shmlog

import (
	"errors"
	"sync/atomic"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/pubsub/internal/word"
)

const (
	// batchSize is how much a reader copies at a time, unless one record is longer.
	batchSize = 16 << 10
	// copyStep keeps each call of copy under 1 MiB. From there up it bypasses the caches,
	// and the subscriber would have to fetch its own copy back from memory.
	copyStep = 256 << 10
	// maxTorn is how many copies in a row may be overwritten before a reader stops
	// chasing the oldest record, and goes to a recent one.
	maxTorn = 3
)

// ErrCorrupt means that a peer has sent or written something that the format does not allow.
var ErrCorrupt = errors.New("malformed log")

// A Buffer holds the records that were last copied. Readers that are used in turn
// can share one. The zero value is ready for use.
type Buffer struct{ b []byte }

func (b *Buffer) sized(n int) []byte {
	if cap(b.b) < n {
		b.b = make([]byte, max(n+n/8, batchSize))
	}
	return b.b[:n]
}

// A Reader follows a log. One goroutine at a time may use it, but Tail, LastBeat,
// Ended and NoteProgress may be called concurrently with anything except Close.
type Reader struct {
	mappings []*mmap.Mapping
	header   *header
	bell     *bell
	slot     *slot
	ring     []byte
	wake     func() // wakes the writer

	at     Mark   // the next record to return
	batch  []byte // a copy of part of the ring
	next   int    // the index in batch of the next record
	lapped bool   // the position has jumped, so the sequence number will too
	torn   int
	fence  atomic.Uint32
}

// Accept tells the writer that the log is being followed, and by whom.
func (r *Reader) Accept(subscriber uint64) {
	r.slot.id.Store(subscriber)
	r.wake()
}

// Batched returns how many copied bytes Next has yet to go through.
func (r *Reader) Batched() int { return len(r.batch) - r.next }

// At returns the reader's place.
func (r *Reader) At() Mark { return r.at }

// Tail returns the position after the newest record.
func (r *Reader) Tail() uint64 { return r.header.tail.Load() }

// Ready reports whether Fill has something to do.
func (r *Reader) Ready() bool { return r.header.tail.Load() != r.at.Position }

// Fill copies the next records into buffer, for Next to return. For a long record
// it first calls wanted, and skips the record if that returns false. If records were
// overwritten before they were read, it moves past them and returns how many.
//
// Fill does a bounded amount of work whatever the writer does, and so may copy nothing.
func (r *Reader) Fill(buffer *Buffer, wanted func(topic []byte) bool) (lost uint64, err error) {
	r.batch, r.next = nil, 0
	defer r.release()
	tail, expired, oldest := r.header.tail.Load(), r.header.expired.Load(), r.header.oldest.Load()
	if oldest > r.at.Position {
		if r.torn >= maxTorn {
			oldest = max(oldest, r.header.recent.Load())
		}
		if oldest%align != 0 || max(oldest, expired) >= maxCounter {
			return 0, ErrCorrupt
		}
		lost = max(expired, r.at.Sequence) - r.at.Sequence
		r.at, r.lapped = Mark{oldest, r.at.Sequence + lost}, true
		tail = r.header.tail.Load()
	} else if tail-r.at.Position > uint64(len(r.ring)) {
		return 0, ErrCorrupt
	}
	if tail < r.at.Position || tail%align != 0 {
		return lost, ErrCorrupt
	}
	if tail == r.at.Position {
		return lost, nil
	}
	offset := int(r.at.Position % uint64(len(r.ring)))
	written := r.ring[offset:][:min(tail-r.at.Position, uint64(len(r.ring)-offset))]
	b := r.copyOut(buffer, written[:min(len(written), batchSize)])
	if b == nil {
		return lost, nil
	}
	topic, data := lengths(b)
	if topic == 0 {
		if r.at.Position += uint64(len(written)); offset+len(written) != len(r.ring) {
			return lost, ErrCorrupt
		}
		return lost, nil
	}
	if data > maxData || RecordSize(topic, int(data)) > len(written) {
		return lost, ErrCorrupt
	}
	if sequence := le.Uint64(b[8:]); sequence != r.at.Sequence {
		if !r.lapped || sequence < r.at.Sequence || sequence >= maxCounter {
			return lost, ErrCorrupt
		}
		lost, r.at.Sequence = lost+sequence-r.at.Sequence, sequence
	}
	if size := RecordSize(topic, int(data)); size > len(b) {
		if !wanted(b[recordHeader:][:topic]) {
			r.at = Mark{r.at.Position + uint64(size), r.at.Sequence + 1}
			return lost, nil
		}
		first := le.Uint64(b)
		if b = r.copyOut(buffer, written[:size]); b == nil {
			return lost, nil
		}
		if le.Uint64(b) != first || le.Uint64(b[8:]) != r.at.Sequence {
			return lost, ErrCorrupt
		}
	}
	r.batch, r.lapped, r.torn = b, false, 0
	return lost, nil
}

// copyOut copies bytes that start at the reader's position. It returns nil if the
// writer may have overwritten some of them meanwhile.
func (r *Reader) copyOut(buffer *Buffer, from []byte) []byte {
	b := buffer.sized(len(from))
	for at := 0; at < len(b); at += copyStep {
		copy(b[at:min(at+copyStep, len(b))], from[at:])
	}
	r.fence.Store(0) // on arm64, keeps the loads above before the one below
	if r.header.oldest.Load() > r.at.Position {
		r.torn++
		return nil
	}
	return b
}

func lengths(record []byte) (topic int, data uint32) {
	first := le.Uint64(record)
	return int(uint8(first >> 32)), uint32(first)
}

// Next returns the next record that Fill has copied, or a nil topic if there is
// none. The slices point into Fill's buffer.
func (r *Reader) Next() (topic, data []byte, sequence uint64) {
	b := r.batch[r.next:]
	if len(b) < recordHeader {
		return nil, nil, 0
	}
	// Whatever is not a whole record in its turn is left for Fill to judge.
	t, d := lengths(b)
	start := uint64(recordHeader + padded(t))
	end := start + uint64(d)
	size := (end + align - 1) &^ (align - 1)
	if sequence = le.Uint64(b[8:]); t == 0 || size > uint64(len(b)) || sequence != r.at.Sequence {
		return nil, nil, 0
	}
	r.at = Mark{r.at.Position + size, sequence + 1}
	if r.next += int(size); r.next == len(r.batch) {
		r.release()
	} else {
		word.Store(&r.slot.sequence, sequence+1)
	}
	return b[recordHeader : recordHeader+t], b[start:end:end], sequence
}

// release tells the writer how far the reader has got, and wakes it if it waits for that.
func (r *Reader) release() {
	if r.slot.position.Load() == r.at.Position && r.slot.sequence.Load() == r.at.Sequence {
		return
	}
	word.Store(&r.slot.sequence, r.at.Sequence)
	r.slot.position.Store(r.at.Position)
	if at := r.slot.wakeAt.Load(); at != 0 && at <= r.at.Position && r.slot.wakeAt.CompareAndSwap(at, 0) {
		r.wake()
	}
}

// Sleep asks the writer for a wake-up at its next record. The caller must check
// Ready once more before it blocks.
func (r *Reader) Sleep() {
	if r.slot.asleep.Load() == 0 {
		r.slot.asleep.Store(1)
		r.bell.rung.Store(1)
	}
}

// NoteProgress tells the writer how many messages the subscriber has returned in
// all, so that one that is busy with other logs is not taken for stalled.
func (r *Reader) NoteProgress(messages uint64) { r.slot.progress.Store(messages) }

// LastBeat returns the time of the writer's last heartbeat, on the clock of [Now].
func (r *Reader) LastBeat() uint64 { return r.header.beat.Load() }

// Ended reports whether the writer has closed in good order.
func (r *Reader) Ended() bool { return r.header.closed.Load() != 0 }

// Readers returns how many readers the log has.
func (r *Reader) Readers() uint32 { return r.header.readers.Load() }

// Core returns the CPU that the writer has lately run on, counting from 1.
func (r *Reader) Core() uint32 { return r.header.core.Load() }

// Close tells the writer that the reader is leaving, and releases the log.
func (r *Reader) Close() {
	if r.slot != nil {
		r.slot.left.Store(1)
	}
	for _, m := range r.mappings {
		m.Close()
	}
}
