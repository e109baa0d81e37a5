package ring

import "github.com/ringlane/ringlane/internal/cpu"

// A Reader is the consuming side of a ring.
type Reader struct {
	view
	position uint64 // the true head
	seenTail uint64 // tail when last loaded; loading it costs a cache miss
	_        padding
}

// NewReader returns the reader of the ring in m.
func NewReader(m Memory) (*Reader, error) {
	v, err := m.view()
	if err != nil {
		return nil, err
	}
	return &Reader{view: v, position: m.Start, seenTail: m.Start}, nil
}

// Position returns Start plus the number of bytes consumed.
func (r *Reader) Position() uint64 { return r.position }

// Buffered returns how many bytes can be read. It looks at the writer's cursor
// only if fewer than want are known to be there.
func (r *Reader) Buffered(want int) (int, error) {
	if n := r.known(); n >= want {
		return n, nil
	}
	return r.refresh()
}

func (r *Reader) known() int { return int(r.seenTail - r.position) }

func (r *Reader) refresh() (int, error) {
	// Fetch the payload's line alongside the cursor's, not after it.
	cpu.Prefetch(&r.data[r.offset(r.seenTail)])
	tail := r.tail.Load()
	if tail-r.seenTail > r.size-uint64(r.known()) {
		return 0, ErrCorrupt
	}
	if r.seenTail = tail; r.sharedOrigin != nil {
		r.origin = r.sharedOrigin.Load()
	}
	return r.known(), nil
}

// Read moves up to len(p) bytes into p. An empty ring gives [ErrEmpty].
func (r *Reader) Read(p []byte) (int, error) {
	n, err := r.Buffered(1)
	if err != nil || len(p) == 0 {
		return 0, err
	}
	if n == 0 {
		return 0, ErrEmpty
	}
	p = p[:min(n, len(p))]
	if first := copy(p, r.data[r.offset(r.position):r.size]); first < len(p) {
		copy(p[first:], r.data)
	}
	r.release(len(p))
	return len(p), nil
}

// Peek lends the next n bytes until the next Read, Peek or Discard. A writer
// that misbehaves can change them meanwhile.
func (r *Reader) Peek(n int) ([]byte, error) {
	if n < 0 || n > r.MaxLoan() {
		return nil, ErrRange
	}
	if err := r.need(n); err != nil {
		return nil, err
	}
	at := r.offset(r.position)
	if at+n > int(r.size) && !r.mirrored {
		copy(r.data[r.size:at+n], r.data)
	}
	return r.data[at : at+n : at+n], nil
}

// Discard consumes the next n bytes, or none if the ring holds fewer.
func (r *Reader) Discard(n int) error {
	if n < 0 {
		return ErrRange
	}
	if err := r.need(n); err != nil {
		return err
	}
	r.release(n)
	return nil
}

func (r *Reader) need(n int) error {
	buffered, err := r.Buffered(n)
	if err == nil && buffered < n {
		return ErrEmpty
	}
	return err
}

func (r *Reader) release(n int) {
	r.position += uint64(n)
	r.head.Store(r.position)
}
