package ring_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/ringlane/ringlane/ring"
)

func open(t testing.TB, m ring.Memory) (*ring.Reader, *ring.Writer) {
	t.Helper()
	if err := m.Reset(); err != nil {
		t.Fatal(err)
	}
	r, err := ring.NewReader(m)
	if err != nil {
		t.Fatal(err)
	}
	w, err := ring.NewWriter(m)
	if err != nil {
		t.Fatal(err)
	}
	return r, w
}

func heap(t testing.TB, size int) ring.Memory {
	t.Helper()
	m, err := ring.Heap(size)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// stream sends seeded bytes through m with every kind of call, concurrently.
func stream(t *testing.T, m ring.Memory, total int) {
	t.Helper()
	r, w := open(t, m)
	want := make([]byte, total)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(want)
	done := make(chan error, 1)
	go func() { done <- produce(w, want) }()

	rng := rand.New(rand.NewPCG(3, 4))
	got := make([]byte, total)
	for at := 0; at < total; {
		n := min(1+rng.IntN(m.Size/2), total-at)
		var err error
		if rng.IntN(2) == 0 {
			n, err = r.Read(got[at : at+n])
		} else {
			var p []byte
			if p, err = r.Peek(n); err == nil {
				err = r.Discard(len(p[:copy(got[at:], p)]))
			}
		}
		switch {
		case err == nil:
			at += n
		case errors.Is(err, ring.ErrEmpty):
			runtime.Gosched()
		default:
			t.Fatal(err)
		}
	}
	if err := <-done; err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(got, want) || r.Position() != m.Start+uint64(total) || w.Position() != r.Position() {
		t.Errorf("bytes equal: %v; positions %d and %d", bytes.Equal(got, want), r.Position(), w.Position())
	}
}

func produce(w *ring.Writer, rest []byte) error {
	rng := rand.New(rand.NewPCG(1, 2))
	for len(rest) > 0 {
		n := min(1+rng.IntN(w.Size()/2), len(rest))
		var err error
		if rng.IntN(2) == 0 {
			n, err = w.Write(rest[:n])
		} else {
			var p []byte
			p, err = w.Reserve(n)
			if n = copy(p, rest); err == nil {
				err = w.Commit(n)
			}
		}
		rest = rest[n:]
		if errors.Is(err, ring.ErrFull) {
			runtime.Gosched()
		} else if err != nil {
			return err
		}
	}
	return nil
}

func TestStreamAcrossEveryWrap(t *testing.T) {
	for _, size := range []int{2, 16, 1024} {
		for _, start := range []uint64{0, math.MaxUint32 - 100, math.MaxInt64 - 100, math.MaxUint64 - 100} {
			m := heap(t, size)
			m.Start = start
			stream(t, m, 300*size)
		}
	}
}

func TestRewinding(t *testing.T) {
	m := heap(t, 16<<10)
	m.Rewinds, m.Start = true, math.MaxUint64-5000
	stream(t, m, 300*m.Size)

	m = heap(t, 16<<10)
	m.Rewinds = true
	r, w := open(t, m)
	got := make([]byte, 100)
	for i := range 1000 {
		want := bytes.Repeat([]byte{byte(i) | 1}, len(got))
		_, _ = w.Write(want)
		if _, err := r.Read(got); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("message %d: %v, %v", i, got, err)
		}
	}
	if beyond := m.Data[4096:]; bytes.Count(beyond, []byte{0}) != len(beyond) {
		t.Error("requests that were each read at once left the first page")
	}
	if err := w.Advance(1); !errors.Is(err, ring.ErrRange) {
		t.Errorf("Advance: %v", err)
	}
}

func TestBadCounts(t *testing.T) {
	r, w := open(t, heap(t, 16))
	second := func(_ []byte, err error) error { return err }
	for i, c := range []struct{ got, want error }{
		{second(w.Reserve(-1)), ring.ErrRange},
		{second(w.Reserve(17)), ring.ErrRange},
		{second(w.Reserve(4)), nil},
		{w.Commit(5), ring.ErrRange},
		{w.Commit(1), ring.ErrRange}, // the failed Commit ended the reservation
		{second(r.Peek(1)), ring.ErrEmpty},
		{w.Advance(-1), ring.ErrRange},
		{w.Advance(10), nil},
		{w.Advance(7), ring.ErrFull},
		{second(w.Reserve(7)), ring.ErrFull},
		{second(r.Peek(17)), ring.ErrRange},
		{r.Discard(-1), ring.ErrRange},
		{r.Discard(11), ring.ErrEmpty},
		{r.Discard(10), nil},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("step %d: got %v, want %v", i, c.got, c.want)
		}
	}
}

func TestBadMemory(t *testing.T) {
	cursors, data := make([]byte, 256), make([]byte, 64)
	for _, m := range []ring.Memory{
		{},
		{Cursors: cursors, Data: data, Size: 48},
		{Cursors: cursors, Data: data, Size: 128},
		{Cursors: cursors[:16], Data: data, Size: 64, Rewinds: true},
		{Cursors: cursors[:8], Data: data, Size: 64},
		{Cursors: cursors[1:17], Data: data, Size: 64},
	} {
		_, readErr := ring.NewReader(m)
		if _, writeErr := ring.NewWriter(m); readErr == nil || writeErr == nil {
			t.Errorf("accepted size %d with %d bytes of cursors", m.Size, len(m.Cursors))
		}
	}
}

// FuzzCursors lets a peer store any cursors in a ring that holds bytes 4 to 10.
func FuzzCursors(f *testing.F) {
	for _, v := range []uint64{0, 3, 4, 10, 11, 20, 21, math.MaxUint64} {
		f.Add(v, v)
	}
	f.Fuzz(func(t *testing.T, tail, head uint64) {
		m := heap(t, 16)
		r, w := open(t, m)
		if err := errors.Join(w.Advance(10), r.Discard(4)); err != nil {
			t.Fatal(err)
		}
		if _, err := w.Free(16); err != nil {
			t.Fatal(err)
		}
		binary.NativeEndian.PutUint64(m.Cursors, tail)
		binary.NativeEndian.PutUint64(m.Cursors[len(m.Cursors)/2:], head)
		if n, err := r.Buffered(16); errors.Is(err, ring.ErrCorrupt) != (tail < 10 || tail > 20) || n > 16 {
			t.Errorf("tail %d: %d buffered, %v", tail, n, err)
		}
		if n, err := w.Free(16); errors.Is(err, ring.ErrCorrupt) != (head < 4 || head > 10) || n > 16 {
			t.Errorf("head %d: %d free, %v", head, n, err)
		}
	})
}

func TestNoAllocation(t *testing.T) {
	r, w := open(t, heap(t, 256))
	p := make([]byte, 100)
	if n := testing.AllocsPerRun(100, func() {
		_, _ = w.Write(p)
		_, _ = w.Reserve(100)
		_ = w.Commit(100)
		_, _ = r.Read(p)
		_, _ = r.Peek(100)
		_ = r.Discard(100)
	}); n != 0 || r.Position() != 101*200 {
		t.Errorf("%v allocations for %d bytes", n, r.Position())
	}
}

func Example() {
	m, err := ring.Heap(4096)
	if err != nil {
		log.Fatal(err)
	}
	w, _ := ring.NewWriter(m)
	r, _ := ring.NewReader(m)

	p, _ := w.Reserve(16)
	_ = w.Commit(copy(p, "in place"))

	p, _ = r.Peek(8)
	fmt.Printf("%s\n", p)
	_ = r.Discard(8)
	// Output: in place
}
