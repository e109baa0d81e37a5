//go:build linux

package streamtest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"
)

// WantNoAccept checks that the listener has no connection to give.
func WantNoAccept(t testing.TB, ln Listener) {
	t.Helper()
	Must(t, ln.SetDeadline(time.Now().Add(20*time.Millisecond)))
	c, err := ln.Accept()
	if err == nil {
		t.Fatalf("accepted a connection too many, from %v on %s", Keep(t, c).RemoteAddr(), LinkOf(c))
	}
	WantTimeout(t, err, "accept")
	Must(t, ln.SetDeadline(time.Time{}))
}

// Dials do not wait for Accept, and one that has closed already is still accepted, with its bytes.
func testOneAcceptPerDial(t *testing.T, l Link) {
	ln := l.Listen(t)
	var dials []Call
	count := Scale(16, 4, 16) // after more short connections, new ones would stay on TCP
	for id := range count {
		dials = append(dials, Go(func() error {
			c, err := l.Connect(ln.Addr().String())
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(c, id)
			return errors.Join(err, c.Close())
		}))
	}
	for _, dial := range dials {
		Must(t, dial.Wait(t))
	}
	seen := map[string]bool{}
	for range count {
		c := l.Accept(t, ln)
		id, err := readLine(c)
		Must(t, err)
		WantEOF(t, ReadError(c))
		seen[id] = true
	}
	Equal(t, "the number of distinct clients", len(seen), count)
	WantNoAccept(t, ln)
}

func acceptError(ln net.Listener) error {
	c, err := ln.Accept()
	if err == nil {
		_ = c.Close()
	}
	return err
}

func testListenerClose(t *testing.T, l Link) {
	ln := l.Listen(t)
	address := ln.Addr().(*net.TCPAddr).String()
	_, err := l.listen(address)
	WantOpError(t, err, "listen", syscall.EADDRINUSE)

	a, b := l.pairOn(t, ln)
	var accepts []Call
	for range 3 {
		accepts = append(accepts, Go(func() error { return acceptError(ln) }))
	}
	accepts[0].Blocks(t)
	Must(t, ln.Close())
	for _, accept := range accepts {
		WantOpError(t, accept.Wait(t), "accept", net.ErrClosed)
	}
	WantOpError(t, acceptError(ln), "accept", net.ErrClosed)
	WantOpError(t, ln.Close(), "close", net.ErrClosed)
	WantAny(t, ln.SetDeadline(time.Time{}), net.ErrClosed)
	Equal(t, "the address after Close", ln.Addr().String(), address)
	Works(t, a, b)

	// The port is free at once, on the same link, although a connection still uses it.
	ln, err = l.listen(address)
	Must(t, err)
	Keep(t, ln)
	unaccepted := []Conn{l.Dial(t, address), l.Dial(t, address), l.Dial(t, address)}
	Must(t, ln.Close())
	for _, c := range unaccepted {
		WantOpError(t, ReadError(c), "read", syscall.ECONNRESET)
	}
	_, err = l.Connect(address)
	WantOpError(t, err, "dial", syscall.ECONNREFUSED)
}

func testListenerDeadline(t *testing.T, l Link) {
	ln := l.Listen(t)
	WantNoAccept(t, ln)

	first, second := Go(func() error { return acceptError(ln) }), Go(func() error { return acceptError(ln) })
	first.Blocks(t)
	Must(t, ln.SetDeadline(longAgo))
	WantTimeout(t, first.Wait(t), "accept")
	WantTimeout(t, second.Wait(t), "accept")

	a := l.Dial(t, ln.Addr().String())
	WantTimeout(t, acceptError(ln), "accept")
	Must(t, ln.SetDeadline(time.Time{}))
	Works(t, a, l.Accept(t, ln))
}

func testServeEnds(t *testing.T, l Link) {
	ln := l.Listen(t)
	server := Keep(t, &http.Server{Handler: http.NotFoundHandler()})
	serving := Go(func() error { return server.Serve(ln) })
	c := l.Dial(t, ln.Addr().String())
	fmt.Fprint(c, "GET / HTTP/1.1\r\nHost: test\r\n\r\n")
	Equal(t, "the status", readStatus(t, c), http.StatusNotFound)
	Must(t, server.Shutdown(context.Background()))
	WantAny(t, serving.Wait(t), http.ErrServerClosed)
	WantEOF(t, ReadError(c))
}

// Plain clients are accepted without sending a byte, see none of ours, and hold nobody up.
func testPlainClients(t *testing.T, l Link) {
	ln := l.Listen(t)
	plain, kernel := Loopback(Net), Loopback(TCP)
	if l.Name == Net {
		kernel = plain
	}
	for _, first := range []string{"", "R", "RLsh\x01\x00", string(Bytes(5, 200))} {
		client := plain.Dial(t, ln.Addr().String())
		send(t, client, []byte(first))
		server := kernel.Accept(t, ln)
		a, b := l.pairOn(t, ln)
		Works(t, a, b)

		send(t, server, []byte("220 ready\n"))
		expect(t, client, []byte("220 ready\n"))
		expect(t, server, []byte(first))
		Works(t, client, server)
		Must(t, server.Close())
		WantEOF(t, ReadError(client))
	}
	WantNoAccept(t, ln)
}
