//go:build linux

package streamtest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"github.com/cespare/xxhash/v2"
)

// period is prime, so bytes left from a ring's earlier lap never look like the right ones.
const period = 131071

const endless = math.MaxInt

var block = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// A pattern is an endless stream of random bytes that costs no more than a copy to make.
type pattern struct{ at int }

func newPattern(seed int) *pattern { return &pattern{at: seed * 7919 % period} }

func (p *pattern) Read(b []byte) (int, error) {
	for rest := b; len(rest) > 0; {
		n := copy(rest, block()[p.at:])
		rest, p.at = rest[n:], (p.at+n)%period
	}
	return len(b), nil
}

func (p *pattern) next(n int) []byte {
	b := make([]byte, n)
	_, _ = p.Read(b)
	return b
}

// Bytes returns the first n bytes of a seed's pattern.
func Bytes(seed, n int) []byte { return newPattern(seed).next(n) }

// CopyPattern writes n bytes of a seed's pattern, in pieces of random sizes up to most.
func CopyPattern(w io.Writer, seed, n, most int) (written int, err error) {
	source, sizes, buffer := newPattern(seed), rand.New(rand.NewPCG(uint64(seed), 0)), make([]byte, most)
	for written < n && err == nil {
		piece := buffer[:min(n-written, 1+sizes.IntN(most>>sizes.IntN(3)+1), most)]
		_, _ = source.Read(piece)
		var step int
		step, err = w.Write(piece)
		written += step
	}
	return written, err
}

var errMismatch = errors.New("wrong bytes")

// ReadPattern reads and checks up to n bytes of a seed's pattern. If there are fewer, it returns why.
func ReadPattern(r io.Reader, seed, n int) (read int, err error) {
	source, got, want := newPattern(seed), make([]byte, min(n, 50_000)), make([]byte, min(n, 50_000))
	for read < n && err == nil {
		var step int
		step, err = r.Read(got[:min(len(got), n-read)])
		if _, _ = source.Read(want[:step]); !bytes.Equal(got[:step], want[:step]) {
			return read, fmt.Errorf("%w in the %d after offset %d", errMismatch, step, read)
		}
		read += step
	}
	return read, err
}

// digest consumes r, and describes its length, its hash and how it ended.
func digest(r io.Reader) string {
	hash := xxhash.New()
	n, err := io.CopyBuffer(hash, struct{ io.Reader }{r}, make([]byte, 64<<10))
	if err == nil {
		err = io.EOF
	}
	return fmt.Sprintf("%d bytes, hash %016x, then %v", n, hash.Sum64(), err)
}

func patternDigest(seed, n int) string { return digest(limited(newPattern(seed), n)) }

func limited(r io.Reader, n int) io.Reader { return io.LimitReader(r, int64(n)) }

// Pass checks that n bytes written to w come out of r. With an echoing peer the two are one connection.
func Pass(t testing.TB, w io.Writer, r io.Reader, n int) {
	t.Helper()
	Must(t, pass(w, r, n, 64<<10))
}

func pass(w io.Writer, r io.Reader, n, most int) error {
	seed := n + most
	writer := Go(func() error {
		_, err := CopyPattern(w, seed, n, min(most, n))
		return err
	})
	if read, err := ReadPattern(r, seed, n); err != nil {
		return fmt.Errorf("after %d bytes of %d: %w", read, n, err)
	}
	return <-writer
}

// Works checks that bytes cross in both directions.
func Works(t testing.TB, a, b net.Conn) {
	t.Helper()
	Pass(t, a, b, 100)
	Pass(t, b, a, 101)
}

func send(t testing.TB, w io.Writer, b []byte) {
	t.Helper()
	n, err := w.Write(b)
	Must(t, err)
	Equal(t, "the count written", n, len(b))
}

func expect(t testing.TB, r io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(r, got)
	Must(t, err)
	wantBytes(t, got, want)
}

func wantBytes(t testing.TB, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes %.16x, want %d bytes %.16x", len(got), got, len(want), want)
	}
}
