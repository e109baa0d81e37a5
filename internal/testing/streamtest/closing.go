//go:build linux

package streamtest

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/transport"
)

func testAfterClose(t *testing.T, l Link) {
	a, b := l.Pair(t)
	settings := func() []error {
		return []error{
			a.SetDeadline(time.Time{}), a.SetReadDeadline(time.Time{}), a.SetWriteDeadline(time.Time{}),
			a.SetLinger(-1), a.SetNoDelay(true), a.SetKeepAlive(true), a.SetKeepAlivePeriod(time.Minute),
			a.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true}), a.SetReadBuffer(1 << 16), a.SetWriteBuffer(1 << 16),
		}
	}
	Must(t, errors.Join(settings()...))
	send(t, a, []byte("goodbye"))
	Must(t, a.SetDeadline(longAgo))
	Must(t, a.Close())

	WantOpError(t, ReadError(a), "read", net.ErrClosed)
	WantOpError(t, writeError(a), "write", net.ErrClosed)
	for _, err := range []error{a.Close(), a.CloseRead(), a.CloseWrite()} {
		WantOpError(t, err, "close", net.ErrClosed)
	}
	for _, err := range settings() {
		WantOpError(t, err, "set", net.ErrClosed)
	}
	opErr, _ := errors.AsType[*net.OpError](ReadError(a))
	Equal(t, "the error's network", opErr.Net, "tcp")
	Equal(t, "the error's source", opErr.Source.String(), a.LocalAddr().String())
	Equal(t, "the error's address", opErr.Addr.String(), a.RemoteAddr().String())

	expect(t, b, []byte("goodbye"))
	WantEOF(t, ReadError(b))
	WantEOF(t, ReadError(b))
}

func testHalfClose(t *testing.T, p *Peer) {
	size := Scale(3<<20, 1<<19, 16<<20)
	c := p.OpenWith(t, Request{Script: Reply, Seed: 3, Size: size})
	send(t, c, Bytes(4, 70_000))
	Must(t, c.CloseWrite())
	WantOpError(t, writeError(c), "write", syscall.EPIPE)
	received, err := readLine(c)
	Must(t, err)
	Equal(t, "what the peer received", received, patternDigest(4, 70_000))
	Equal(t, "the reply", digest(c), patternDigest(3, size))
}

func testShutdownWakes(t *testing.T, l Link) {
	a, b := l.Pair(t)
	reading := GoRead(a)
	reading.Blocks(t)
	Must(t, a.CloseRead())
	WantEOF(t, reading.Wait(t))
	Pass(t, a, b, 100)

	writing := fill(t, a)
	Must(t, a.CloseWrite())
	WantOpError(t, writing.Wait(t), "write", syscall.EPIPE)
	_, err := ReadPattern(b, 0, endless)
	WantEOF(t, err)
}

type countingWriter struct {
	io.Writer
	calls atomic.Int64
}

func (w *countingWriter) Write(p []byte) (int, error) {
	w.calls.Add(1)
	return w.Writer.Write(p)
}

// fill floods a connection whose peer does not read, and returns once that has stalled.
func fill(t *testing.T, w io.Writer) Call {
	t.Helper()
	counted := &countingWriter{Writer: w}
	writing := Go(func() error { return Flood(counted) })
	for before := int64(0); before == 0 || before != counted.calls.Load(); writing.Blocks(t) {
		before = counted.calls.Load()
	}
	return writing
}

func testReset(t *testing.T, l Link) {
	for name, provoke := range map[string]func(t *testing.T, closer, other Conn){
		"Linger0": func(t *testing.T, closer, _ Conn) { Must(t, closer.SetLinger(0)) },
		"Unread": func(t *testing.T, closer, other Conn) {
			send(t, other, []byte("ab"))
			expect(t, closer, []byte("a"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := l.Pair(t)
			provoke(t, a, b)
			reading := GoRead(b)
			Must(t, a.Close())
			WantOpError(t, reading.Wait(t), "read", syscall.ECONNRESET)
			WantAny(t, writeError(b), syscall.EPIPE, syscall.ECONNRESET)
			WantOpError(t, writeError(b), "write", syscall.EPIPE)
			if l.HasRings() { // TCP says it once, and then gives EOF
				WantOpError(t, ReadError(b), "read", syscall.ECONNRESET)
			}
			Must(t, b.Close())
		})
	}
	t.Run("BlockedWriter", func(t *testing.T) {
		a, b := l.Pair(t)
		writing := fill(t, b)
		Must(t, ReadError(a))
		Must(t, a.Close())
		WantOpError(t, writing.Wait(t), "write", syscall.ECONNRESET)
	})
}

// TCP takes one write before it learns that the peer is gone, and crypto/tls depends on that.
func testWriteToClosedPeer(t *testing.T, l Link) {
	a, b := l.Pair(t)
	Must(t, a.Close())
	WantEOF(t, ReadError(b))
	Must(t, writeError(b))
	WantOpError(t, Flood(b), "write", syscall.EPIPE)
	WantEOF(t, ReadError(b))
	Must(t, b.Close())
}

func testCloseWhenFull(t *testing.T, p *Peer) {
	c := p.Open(t, Hold)
	closeBlocked(t, c)
}

// closeBlocked closes c under a blocked Read and a blocked Write.
func closeBlocked(t *testing.T, c net.Conn) {
	t.Helper()
	reading, writing := GoRead(c), fill(t, c)
	Must(t, Go(c.Close).Wait(t))
	WantAny(t, reading.Wait(t), net.ErrClosed)
	WantAny(t, writing.Wait(t), net.ErrClosed)
}

func testCloseUnderTLS(t *testing.T, l Link) {
	public, key, err := ed25519.GenerateKey(nil)
	Must(t, err)
	template := &x509.Certificate{DNSNames: []string{"test"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	Must(t, err)
	leaf, err := x509.ParseCertificate(der)
	Must(t, err)
	config := &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		RootCAs:      x509.NewCertPool(), ServerName: "test", SessionTicketsDisabled: true,
	}
	config.RootCAs.AddCert(leaf)
	secure := func() (client, server *tls.Conn) {
		a, b := l.Pair(t)
		client, server = tls.Client(a, config), tls.Server(b, config)
		Works(t, client, server)
		return client, server
	}

	client, server := secure()
	Must(t, client.Close())
	WantEOF(t, ReadError(server))
	Must(t, server.Close())

	client, _ = secure()
	closeBlocked(t, client)
}

// Close races with every other call, on both ends. Exactly one Close wins, and whatever was read is right.
func testCloseRace(t *testing.T, l Link) {
	for round := range Scale(12, 4, 500) {
		a, b := l.Pair(t)
		var users, closers []Call
		for _, c := range []Conn{a, b} {
			var r io.Reader = c
			var w io.Writer = c
			if ours, ok := c.(*transport.Conn); ok && round%2 == 1 {
				r, w = peeker{ours}, reserver{ours}
			}
			users = append(users, Go(func() error { return Flood(w) }), Go(func() error {
				_, err := ReadPattern(r, 0, endless)
				return err
			}), Go(func() error { return poke(c) }))
		}
		time.Sleep(moments[round/2%len(moments)])
		for _, c := range []Conn{a, a, a, b} {
			closers = append(closers, Go(c.Close))
		}
		losers := 0
		for _, call := range closers {
			if err := call.Wait(t); err != nil {
				WantOpError(t, err, "close", net.ErrClosed)
				losers++
			}
		}
		Equal(t, "the number of Closes that failed", losers, 2)
		for _, call := range users {
			WantAny(t, call.Wait(t), net.ErrClosed, io.EOF, syscall.ECONNRESET, syscall.EPIPE)
		}
	}
}

// poke makes the calls that never wait, until c is closed.
func poke(c Conn) error {
	for {
		if ours, ok := c.(*transport.Conn); ok {
			_, _ = ours.Stats(), ours.Buffered()
		}
		if err := c.SetDeadline(time.Now().Add(time.Hour)); err != nil {
			return err
		}
		time.Sleep(10 * time.Microsecond)
	}
}

// A connection that the program has dropped is closed by the collector.
func testCollected(t *testing.T, l Link) {
	ln := l.Listen(t)
	func() {
		dropped, err := l.Connect(ln.Addr().String())
		Must(t, err)
		Must(t, dropped.SetDeadline(time.Now().Add(time.Hour)))
		send(t, dropped, Bytes(1, 20_000))
	}()
	b := l.Accept(t, ln)
	expect(t, b, Bytes(1, 20_000))
	reading := GoRead(b)
	Eventually(t, "the dropped connection to close", func() bool {
		runtime.GC()
		return len(reading) > 0
	})
	WantEOF(t, reading.Wait(t))
}
