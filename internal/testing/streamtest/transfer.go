//go:build linux

package streamtest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/ringlane/ringlane/transport"
)

func testNettest(t *testing.T, l Link) {
	ln := l.Listen(t)
	repeats := Scale(1, 1, 10)
	if l.Options.Wait == 0 && l.Name != Net {
		repeats = Scale(2, 1, 20)
	}
	for range repeats {
		nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
			if c1, err = l.Connect(ln.Addr().String()); err != nil {
				return nil, nil, nil, err
			}
			if c2, err = ln.Accept(); err != nil {
				_ = c1.Close()
				return nil, nil, nil, err
			}
			return c1, c2, func() { _, _ = c1.Close(), c2.Close() }, l.check(c2)
		})
	}
}

func testTransfer(t *testing.T, p *Peer) {
	c := p.Link.Dial(t, p.Address)
	Must(t, SwapBytes(c, Scale(5<<20, 1<<20, 64<<20)+1))
	WantEOF(t, ReadError(c))

	c = p.Open(t, Echo)
	for _, most := range []int{1, 63, 300, 5000, 3 << 20} {
		Must(t, pass(c, c, min(200*most, Scale(3<<20, 1<<19, 16<<20)), most))
	}
}

// Both directions are kept full, so room must be announced while no data can move.
func testSmallestRing(t *testing.T, l Link) {
	l.Options.RingSize = transport.MinRingSize
	a, b := l.Pair(t)
	for _, most := range []int{16, 3000, 100_000} {
		n := min(most*Scale(2000, 200, 20_000), Scale(1<<20, 1<<18, 16<<20))
		back := Go(func() error { return pass(b, a, n, most) })
		Must(t, pass(a, b, n, most))
		Must(t, back.Wait(t))
	}
}

// Both ends send up to a whole ring before either reads, whatever room earlier reads have left
// unannounced.
func testWholeRing(t *testing.T, l Link) {
	const ring = transport.MinRingSize
	l.Options.RingSize = ring
	for _, put := range []func(Conn, []byte) error{
		func(c Conn, p []byte) error { _, err := c.Write(p); return err },
		func(c Conn, p []byte) error { _, err := c.ReadFrom(bytes.NewReader(p)); return err },
	} {
		a, b := l.Pair(t)
		for _, size := range []int{ring / 5, ring - ring/8, ring / 5, ring, ring, 1, ring} {
			data := Bytes(size, size)
			forth, back := Go(func() error { return put(a, data) }), Go(func() error { return put(b, data) })
			Must(t, errors.Join(forth.Wait(t), back.Wait(t)))
			expect(t, a, data)
			expect(t, b, data)
		}
	}
}

// Each byte is sent after a pause of about the spinning window, so that many arrive just as the
// peer goes to sleep. A lost wake-up hangs.
func testWakeUps(t *testing.T, p *Peer) {
	c, pauses := p.Open(t, Echo), rand.New(rand.NewPCG(1, 1))
	for i := range Scale(300, 40, 20_000) {
		pause := time.Duration(pauses.Int64N(int64(300*time.Microsecond) >> (i % 4 * 2)))
		for start := time.Now(); time.Since(start) < pause; {
			continue // a sleep would be too coarse
		}
		send(t, c, []byte{byte(i)})
		expect(t, c, []byte{byte(i)})
	}
}

// Each Write stays in one piece, even when it has to wait for room.
func testConcurrentWrites(t *testing.T, l Link) {
	const writers, size = 4, 50_001
	rounds := Scale(8, 2, 100)
	l.Options.RingSize = transport.MinRingSize
	a, b := l.Pair(t)
	var calls []Call
	for id := range writers {
		calls = append(calls, Go(func() (err error) {
			for i := 0; i < rounds && err == nil; i++ {
				_, err = a.Write(bytes.Repeat([]byte{byte(id)}, size))
			}
			return err
		}))
	}
	record := make([]byte, size)
	for range writers * rounds {
		_, err := io.ReadFull(b, record)
		Must(t, err)
		Equal(t, "the count of a record's own bytes", bytes.Count(record, record[:1]), size)
	}
	for _, call := range calls {
		Must(t, call.Wait(t))
	}
}

func testEmptyCalls(t *testing.T, l Link) {
	a, b := l.Pair(t)
	n, err := b.Read(nil)
	Must(t, err)
	Equal(t, "the count read", n, 0)
	reading := GoRead(b)
	send(t, a, nil)
	reading.Blocks(t)
	send(t, a, []byte{1})
	Must(t, reading.Wait(t))
}

func testAddresses(t *testing.T, p *Peer) {
	seen := map[string]bool{}
	for range 3 {
		c := p.Link.Dial(t, p.Address)
		far, err := request(c, Request{Script: Hold})
		Must(t, err)
		local := c.LocalAddr().(*net.TCPAddr)
		if local.IP.String() != p.Link.Host || local.Port == 0 || seen[local.String()] {
			t.Fatalf("the local address is %v, want a port of its own on %s", local, p.Link.Host)
		}
		seen[local.String()] = true
		Equal(t, "the peer's local address", far.Local, p.Address)
		Equal(t, "the peer's remote address", far.Remote, local.String())
		Equal(t, "the remote address", c.RemoteAddr().(*net.TCPAddr).String(), p.Address)
		defer func() {
			Must(t, c.Close())
			Equal(t, "the local address after Close", c.LocalAddr().String(), far.Remote)
			Equal(t, "the remote address after Close", c.RemoteAddr().String(), p.Address)
		}()
	}
}

func testIPv6(t *testing.T, l Link) {
	if !nettest.SupportsIPv6() {
		t.Skip("this host has no IPv6; enable it with: sysctl net.ipv6.conf.lo.disable_ipv6=0")
	}
	hosts := []string{l.Host6, l.Host}
	for _, bound := range []string{l.Host6, ""} {
		l.Host = bound
		ln := l.Listen(t)
		_, port, _ := net.SplitHostPort(ln.Addr().String())
		for _, host := range hosts {
			if bound != "" && host != bound {
				continue
			}
			address := net.JoinHostPort(host, port)
			a, b := l.Dial(t, address), l.Accept(t, ln)
			Works(t, a, b)
			Equal(t, "the accepted end's address", b.LocalAddr().String(), address)
			Equal(t, "its peer's address", b.RemoteAddr().String(), a.LocalAddr().String())
		}
	}
}
