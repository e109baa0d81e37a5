package ring

import "github.com/ringlane/ringlane/internal/cpu"

const (
	// writeAhead is how far past its cursor a writer claims cache lines.
	writeAhead = 256
	page       = 4096
)

// A Writer is the producing side of a ring.
type Writer struct {
	view
	position uint64 // the true tail
	seenHead uint64 // head when last loaded; loading it costs a cache miss
	reserved int
	_        padding
}

// NewWriter returns the writer of the ring in m.
func NewWriter(m Memory) (*Writer, error) {
	v, err := m.view()
	if err != nil {
		return nil, err
	}
	return &Writer{view: v, position: m.Start, seenHead: m.Start}, nil
}

// Position returns Start plus the number of bytes written.
func (w *Writer) Position() uint64 { return w.position }

// Published is Position for any goroutine, read from the ring's memory and not checked.
func (w *Writer) Published() uint64 { return w.tail.Load() }

// Free returns how many bytes can be written. It looks at the reader's cursor
// only if fewer than want are known to be free.
func (w *Writer) Free(want int) (int, error) {
	if free := w.knownFree(); free >= want {
		return free, nil
	}
	return w.refresh()
}

func (w *Writer) knownFree() int { return int(w.size - (w.position - w.seenHead)) }

func (w *Writer) refresh() (int, error) {
	head := w.head.Load()
	if head-w.seenHead > w.position-w.seenHead {
		return 0, ErrCorrupt
	}
	w.seenHead = head
	return w.knownFree(), nil
}

// Write copies as much of p as fits and publishes it, ending any reservation.
// If that is not all of p, the error is [ErrFull].
func (w *Writer) Write(p []byte) (n int, err error) {
	w.reserved = 0
	free := w.knownFree()
	if free < len(p) {
		if free, err = w.refresh(); err != nil {
			return 0, err
		}
		if free == 0 {
			return 0, ErrFull
		}
		if free < len(p) {
			p, err = p[:free], ErrFull
		}
	}
	w.rewindFor(len(p))
	at := w.offset(w.position)
	w.claim(at)
	if first := copy(w.data[at:w.size], p); first < len(p) {
		copy(w.data, p[first:])
	}
	w.publish(len(p))
	return len(p), err
}

// Reserve lends the next n bytes, to be filled in place and then committed.
// They hold whatever was there before.
func (w *Writer) Reserve(n int) ([]byte, error) {
	w.reserved = 0
	if n < 0 || n > w.MaxLoan() {
		return nil, ErrRange
	}
	if err := w.need(n); err != nil {
		return nil, err
	}
	w.reserved = n
	w.rewindFor(n)
	at := w.offset(w.position)
	w.claim(at)
	return w.data[at : at+n : at+n], nil
}

// Commit publishes the first n bytes of the reservation and ends it.
func (w *Writer) Commit(n int) error {
	reserved := w.reserved
	w.reserved = 0
	if n < 0 || n > reserved {
		return ErrRange
	}
	if end := w.offset(w.position) + n; end > int(w.size) && !w.mirrored {
		copy(w.data, w.data[w.size:end])
	}
	w.publish(n)
	return nil
}

// Advance publishes n bytes that something else, such as a device, has put in
// the ring at the writer's position.
func (w *Writer) Advance(n int) error {
	w.reserved = 0
	if n < 0 || w.sharedOrigin != nil {
		return ErrRange
	}
	if err := w.need(n); err != nil {
		return err
	}
	w.publish(n)
	return nil
}

func (w *Writer) need(n int) error {
	free, err := w.Free(n)
	if err == nil && free < n {
		return ErrFull
	}
	return err
}

// rewindFor goes back to the ring's first byte if that is allowed, the ring is
// empty, and the next n bytes would enter another page. Asking only then keeps
// the cost to one cache miss per page.
func (w *Writer) rewindFor(n int) {
	if at := w.offset(w.position); at > 0 && (at-1)&(page-1)+n >= page && w.sharedOrigin != nil && w.head.Load() == w.position {
		w.origin, w.seenHead = w.position, w.position
		w.sharedOrigin.Store(w.origin)
	}
}

// claim asks for the cache lines that a write at an offset needs. A waiting reader holds both the
// payload's line and the cursor's, and the two stores would otherwise wait for them one after the
// other. A line further on, which the reader has held since the last lap, is claimed for later.
func (w *Writer) claim(at int) {
	cpu.Claim(&w.data[at], w.tail, &w.data[(at+writeAhead)&int(w.size-1)])
}

func (w *Writer) publish(n int) {
	w.position += uint64(n)
	w.tail.Store(w.position)
}

// AppendFrom appends to b the bytes that were written from a position on, so
// that they can be sent another way. The reader must not have consumed past that
// position when the writer last wrote; one that is further back than the ring's
// size, or ahead of the writer, gives [ErrRange].
func (w *Writer) AppendFrom(b []byte, position uint64) ([]byte, error) {
	n := w.position - position
	if n > w.size {
		return b, ErrRange
	}
	at := w.offset(position)
	first := min(int(n), int(w.size)-at)
	return append(append(b, w.data[at:at+first]...), w.data[:int(n)-first]...), nil
}

// Spare returns the parts of the ring's data that hold no unread byte, as pairs
// of offsets from and to. The second part is empty unless they wrap around the ring's end.
func (w *Writer) Spare() (parts [2][2]int, err error) {
	free, err := w.refresh()
	at := w.offset(w.position)
	first := min(free, int(w.size)-at)
	return [2][2]int{{at, at + first}, {0, free - first}}, err
}
