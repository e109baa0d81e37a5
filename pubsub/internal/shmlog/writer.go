//go:build linux

package shmlog

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/cpu"
	"github.com/ringlane/ringlane/mmap"
)

const (
	// marksPerLap sets the steps in which old records are given up. Readers load
	// header.oldest all the time, so it must change rarely.
	marksPerLap = 256
	// growth is how much more memory the ring takes at a time during its first lap.
	growth = 256 << 10
	// lookAhead is how far past the tail cache lines are fetched for writing.
	lookAhead = 1024
	// coreEvery is how many records are written between updates of header.core.
	coreEvery = 64
)

// A Mark is the start of a record.
type Mark struct{ Position, Sequence uint64 }

// A Writer appends to a log. One goroutine at a time may use it, but for Beat.
type Writer struct {
	fd       int
	bellFile *mmap.File
	mappings []*mmap.Mapping
	header   *header
	bell     *bell
	ring     []byte

	tail, oldest Mark
	offset       int    // of tail in ring
	room         int    // bytes from offset on that can be written at once
	allocated    int    // bytes of ring that have memory
	marks        []Mark // records at which oldest can stop, in order
	nextMark     uint64
	topic        int // length of the reserved record's topic
}

// Create makes an empty log whose ring has about the given size.
func Create(capacity int) (_ *Writer, err error) {
	capacity &^= align - 1
	w := &Writer{marks: make([]Mark, 0, marksPerLap+2)}
	if w.fd, err = unix.MemfdCreate("ringlane-pubsub-log", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return nil, fmt.Errorf("create the log: %w (check ulimit -n, and that seccomp allows memfd_create)", err)
	}
	defer func() {
		if err != nil {
			w.Close()
		}
	}()
	if err := unix.Ftruncate(w.fd, int64(headerSize+capacity)); err != nil {
		return nil, fmt.Errorf("size the log: %w (raise ulimit -f, or lower History)", err)
	}
	log, err := mmap.Device(w.fd, 0, headerSize+capacity, mmap.ReadWrite)
	if err != nil {
		return nil, err
	}
	w.mappings, w.ring = append(w.mappings, log), log.Bytes()[headerSize:]
	// From here on, the mapping above is the only way to change the file.
	const seals = unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	if _, err := unix.FcntlInt(uintptr(w.fd), unix.F_ADD_SEALS, seals); err != nil {
		return nil, fmt.Errorf(`make the log read-only for subscribers: %w (this needs Linux 5.1; use "udp" instead)`, err)
	}
	if err := w.allocate(0); err != nil {
		return nil, err
	}
	w.header = overlay[header](log.Bytes())
	w.Beat()
	var page *mmap.Mapping
	if w.bellFile, page, err = newPage("ringlane-pubsub-bell"); err != nil {
		return nil, err
	}
	w.mappings, w.bell = append(w.mappings, page), overlay[bell](page.Bytes())
	return w, nil
}

func newPage(name string) (*mmap.File, *mmap.Mapping, error) {
	file, err := mmap.NewFile(name, pageSize)
	if err != nil {
		return nil, nil, err
	}
	var page *mmap.Mapping
	if err = file.Allocate(); err == nil {
		page, err = file.Map()
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, page, nil
}

// allocate gives memory to the ring up to end and somewhat beyond. A lack of it is
// then an error here, and not a fault at the first store.
func (w *Writer) allocate(end int) error {
	end = min(end+growth, len(w.ring))
	var err error = unix.EINTR
	for err == unix.EINTR {
		err = unix.Fallocate(w.fd, 0, int64(w.allocated), int64(headerSize+end-w.allocated))
	}
	if err != nil {
		return fmt.Errorf("grow the log to %d bytes: %w (free memory, or lower History)", end, err)
	}
	// One call costs less than a fault for each page. Before Linux 5.14 it fails, and they fault.
	_ = unix.Madvise(w.mappings[0].Bytes()[w.allocated&^(os.Getpagesize()-1):headerSize+end], unix.MADV_POPULATE_WRITE)
	w.allocated = end
	return nil
}

// Capacity returns the size of the ring, which is that of the longest record.
func (w *Writer) Capacity() int { return len(w.ring) }

// Tail returns where the next record will be.
func (w *Writer) Tail() Mark { return w.tail }

// Oldest returns the first record that the log still holds.
func (w *Writer) Oldest() Mark { return w.oldest }

// Fits reports whether a record of the given size can be reserved now. Until it
// can, call MakeRoom.
func (w *Writer) Fits(size int) bool { return size <= w.room }

// Survivor returns what Oldest will be after MakeRoom(size).
func (w *Writer) Survivor(size int) Mark {
	end := w.tail.Position + uint64(min(size, len(w.ring)-w.offset))
	if end-w.oldest.Position <= uint64(len(w.ring)) {
		return w.oldest
	}
	for _, m := range w.marks {
		if end-m.Position <= uint64(len(w.ring)) {
			return m
		}
	}
	return w.tail
}

// MakeRoom gives up old records in favour of one of the given size. If that one
// would cross the end of the ring, MakeRoom only ends the lap, and must be called again.
func (w *Writer) MakeRoom(size int) error {
	if end := min(w.offset+size, len(w.ring)); end > w.allocated {
		if err := w.allocate(end); err != nil {
			return err
		}
	}
	if m := w.Survivor(size); m != w.oldest {
		w.oldest = m
		w.header.oldest.Store(m.Position)
		w.header.expired.Store(m.Sequence)
		w.header.oldest.Load() // on arm64, keeps the stores to the ring after those above
		kept := w.marks
		for len(kept) > 0 && kept[0].Position <= m.Position {
			kept = kept[1:]
		}
		w.marks = append(w.marks[:0], kept...)
	}
	if left := len(w.ring) - w.offset; size > left {
		le.PutUint64(w.ring[w.offset:], 0)
		w.advance(left)
	}
	w.room = min(w.allocated-w.offset, len(w.ring)-int(w.tail.Position-w.oldest.Position))
	return nil
}

func (w *Writer) advance(size int) {
	w.tail.Position += uint64(size)
	w.room -= size
	if w.offset += size; w.offset == len(w.ring) {
		w.offset = 0
	}
	w.header.tail.Store(w.tail.Position)
}

// Reserve returns the place for the data of the next record, which must fit.
// Readers see nothing of it until Commit, and a later Reserve abandons it.
func (w *Writer) Reserve(topic string, size int) []byte {
	b := w.ring[w.offset+recordHeader:]
	w.topic = copy(b, topic)
	return b[padded(w.topic):][:size:size]
}

// Commit appends the reserved record, with the first size bytes of its data.
func (w *Writer) Commit(size int) {
	b := w.ring[w.offset:][:recordHeader]
	le.PutUint64(b, uint64(size)|uint64(w.topic)<<32)
	le.PutUint64(b[8:], w.tail.Sequence)
	start := w.tail
	w.tail.Sequence++
	w.advance(RecordSize(w.topic, size))
	if w.room > lookAhead+64 {
		ahead := w.ring[w.offset+lookAhead:][:65]
		cpu.PrefetchWrite(&ahead[0])
		cpu.PrefetchWrite(&ahead[64])
	}
	if start.Position >= w.nextMark || start.Sequence%coreEvery == 0 {
		w.note(start)
	}
}

// note does what only some records need.
func (w *Writer) note(record Mark) {
	if record.Position >= w.nextMark {
		w.marks, w.nextMark = append(w.marks, record), record.Position+uint64(len(w.ring)/marksPerLap)
		w.header.recent.Store(record.Position)
	}
	if core := uint32(cpu.Core() + 1); core != w.header.core.Load() {
		w.header.core.Store(core)
	}
}

// Append is Reserve and Commit for a copy of data. It returns false if the record does not fit.
func (w *Writer) Append(topic string, data []byte) bool {
	if !w.Fits(RecordSize(len(topic), len(data))) {
		return false
	}
	copy(w.Reserve(topic, len(data)), data)
	w.Commit(len(data))
	return true
}

// Rung reports whether a reader has gone to sleep since it last returned true.
// Call it after each Commit and MakeRoom.
func (w *Writer) Rung() bool { return w.bell.rung.Load() != 0 && w.bell.rung.Swap(0) != 0 }

// Beat shows readers that the writer is alive.
func (w *Writer) Beat() { w.header.beat.Store(Now()) }

// SetReaders tells readers how many they are.
func (w *Writer) SetReaders(n int) { w.header.readers.Store(uint32(n)) }

// End tells readers that no record will follow.
func (w *Writer) End() { w.header.closed.Store(1) }

// Close releases the log. Readers can go on reading what it holds.
func (w *Writer) Close() {
	for _, m := range w.mappings {
		m.Close()
	}
	if w.bellFile != nil {
		w.bellFile.Close()
	}
	unix.Close(w.fd)
}

// A Slot is the writer's view of one reader. All that it returns is that reader's claim.
type Slot struct {
	page *mmap.Mapping
	slot *slot
}

// Progress returns the reader's place, and a number that grows while it is reading.
func (s *Slot) Progress() (at Mark, progress uint64) {
	at = Mark{s.slot.position.Load(), s.slot.sequence.Load()}
	return at, at.Sequence + s.slot.progress.Load()
}

// Subscriber returns the ID with which the reader accepted the log.
func (s *Slot) Subscriber() uint64 { return s.slot.id.Load() }

// NeedsWake reports whether the reader is asleep. If so, the caller must wake it.
func (s *Slot) NeedsWake() bool { return s.slot.asleep.Load() != 0 && s.slot.asleep.Swap(0) != 0 }

// WakeAt asks the reader for a wake-up when it has reached a position.
func (s *Slot) WakeAt(position uint64) { s.slot.wakeAt.Store(position) }

// Left reports whether the reader has closed in good order.
func (s *Slot) Left() bool { return s.slot.left.Load() != 0 }

// Close releases the slot.
func (s *Slot) Close() { s.page.Close() }
