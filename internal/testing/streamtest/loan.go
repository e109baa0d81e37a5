//go:build linux

package streamtest

import (
	"bufio"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// A reserver writes through Reserve and Commit.
type reserver struct{ c *transport.Conn }

func (r reserver) Write(p []byte) (n int, err error) {
	for n < len(p) {
		// Asking for more than is needed exercises a partial Commit.
		room, err := r.c.Reserve(min(len(p)-n+7, r.c.MaxLoan()))
		if err != nil {
			return n, err
		}
		step := copy(room, p[n:])
		if err := r.c.Commit(step); err != nil {
			return n, err
		}
		n += step
	}
	return n, nil
}

// A peeker reads through Peek and Discard.
type peeker struct{ c *transport.Conn }

func (r peeker) Read(p []byte) (int, error) {
	lent, err := r.c.Peek(min(len(p), r.c.MaxLoan()))
	n, discardErr := r.c.Discard(copy(p, lent))
	if err == nil {
		err = discardErr
	}
	return n, err
}

func testLoans(t *testing.T, p *Peer) {
	p = &Peer{Link: p.Link, Address: p.Address}
	p.Link.Options.RingSize = transport.MinRingSize // so that many loans cross the ring's end
	c := Ours(p.Open(t, Echo))
	size := Scale(300_001, 100_001, 16<<20)
	Must(t, pass(reserver{c}, peeker{c}, size, 40_000))
	Must(t, pass(reserver{c}, c, size, 5000))
	Must(t, pass(c, peeker{c}, size, 5000))
}

func testLoanLimits(t *testing.T, l Link) {
	dialed, accepted := l.Pair(t)
	a, b := Ours(dialed), Ours(accepted)
	if least := min(a.MaxLoan(), b.MaxLoan()); least < 16<<10 {
		t.Fatalf("MaxLoan is %d, want at least 16 KiB", least)
	}
	for n, want := range map[int]error{-1: bufio.ErrNegativeCount, a.MaxLoan() + 1: bufio.ErrBufferFull, endless: bufio.ErrBufferFull} {
		_, err := a.Reserve(n)
		WantOpError(t, err, "write", want)
		_, err = a.Peek(n)
		WantOpError(t, err, "read", want)
	}
	_, err := a.Discard(-1)
	WantOpError(t, err, "read", bufio.ErrNegativeCount)

	// The largest loan is granted wherever the ring stands, and cannot be grown into its neighbour.
	for seed := range 3 {
		Works(t, a, b)
		want := Bytes(seed, min(a.MaxLoan(), b.MaxLoan()))
		room, err := a.Reserve(len(want))
		Must(t, err)
		Equal(t, "the capacity reserved", cap(room), copy(room, want))
		committing := Go(func() error { return a.Commit(len(want)) })
		lent, err := b.Peek(len(want))
		Must(t, err)
		wantBytes(t, lent[:cap(lent)], want)
		if b.Buffered() < len(want) {
			t.Fatalf("Buffered is %d with %d peeked", b.Buffered(), len(want))
		}
		discard(t, b, len(want))
		Equal(t, "Buffered", b.Buffered(), 0)
		Must(t, committing.Wait(t))
	}

	// Discard is not bound by MaxLoan.
	size := 2*b.MaxLoan() + 1
	writing := Go(func() error { _, err := CopyPattern(a, 0, size, 64<<10); return err })
	discard(t, b, size)
	Must(t, writing.Wait(t))
	Works(t, a, b)
}

func discard(t *testing.T, c *transport.Conn, want int) {
	t.Helper()
	n, err := c.Discard(want)
	Must(t, err)
	Equal(t, "the count discarded", n, want)
}

func testLoanEnds(t *testing.T, l Link) {
	dialed, accepted := l.Pair(t)
	a, b := Ours(dialed), Ours(accepted)
	refused := func(n int) {
		t.Helper()
		err := a.Commit(n)
		WantOpError(t, err, "write", syscall.EINVAL)
		WantText(t, err, "Reserve")
	}
	refused(1)
	for _, end := range []func(){
		func() { Must(t, a.Commit(0)) },
		func() { refused(9) },
		func() { refused(-1) },
		func() { Pass(t, a, b, 3) },
	} {
		_, err := a.Reserve(8)
		Must(t, err)
		end()
		refused(1)
	}

	// A short Peek lends what there is, says why, and consumes nothing.
	send(t, a, []byte("abc"))
	_, err := b.Peek(3)
	Must(t, err)
	peeking := Go(func() error { _, err := b.Peek(4); return err })
	peeking.Blocks(t)
	Must(t, b.SetReadDeadline(longAgo))
	WantTimeout(t, peeking.Wait(t), "read")
	discard(t, b, 1) // bytes once peeked can always be consumed
	Must(t, b.SetReadDeadline(time.Time{}))

	Must(t, a.CloseWrite())
	lent, err := b.Peek(4)
	WantEOF(t, err)
	wantBytes(t, lent, []byte("bc"))
	n, err := b.Discard(4)
	WantEOF(t, err)
	Equal(t, "the count discarded", n, 2)
}

func testLoanAcrossClose(t *testing.T, l Link) {
	ln := l.Listen(t)
	dialed, accepted := l.pairOn(t, ln)
	a, want := Ours(dialed), Bytes(6, 16<<10)
	send(t, accepted, want)
	peeked, err := a.Peek(len(want))
	Must(t, err)
	reserved, err := a.Reserve(len(want))
	Must(t, err)
	copy(reserved, want)
	Must(t, Go(a.Close).Wait(t))
	Must(t, accepted.Close())

	// Newer connections would reuse the memory, had it been released.
	for range 3 {
		c, d := l.pairOn(t, ln)
		Pass(t, c, d, 40_000)
		Pass(t, d, c, 40_001)
		_, _ = c.Close(), d.Close()
	}
	wantBytes(t, peeked, want)
	wantBytes(t, reserved, want)
	clear(reserved)

	// These end the loans; the check for leaks sees that the memory goes.
	WantOpError(t, a.Commit(1), "write", net.ErrClosed)
	wantBytes(t, peeked, want)
	_, err = a.Discard(1)
	WantOpError(t, err, "read", net.ErrClosed)
	_, err = a.Peek(1)
	WantOpError(t, err, "read", net.ErrClosed)
	_, err = a.Reserve(1)
	WantOpError(t, err, "write", net.ErrClosed)
	Equal(t, "Buffered", a.Buffered(), 0)
}
