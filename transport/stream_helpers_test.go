//go:build linux

package transport_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

var (
	plainLink = st.Loopback(st.Net)
	tcpLink   = st.Loopback(st.TCP)
	shmLink   = st.Loopback(st.SHM)
	modelLink = st.Loopback(st.RDMA)
)

// onRingLinks runs a test on shm, and on rdma over the model.
func onRingLinks(t *testing.T, test func(*testing.T, st.Link)) {
	t.Run(st.SHM, func(t *testing.T) {
		st.CheckLeaks(t)
		test(t, shmLink)
	})
	t.Run(st.RDMA, func(t *testing.T) {
		startModel(t)
		test(t, modelLink)
	})
}

func linkNamed(t *testing.T, name string) (link transport.Link) {
	t.Helper()
	st.Must(t, link.UnmarshalText([]byte(name)))
	return link
}

// dialOn dials the "tcp" network, and checks the link that it lands on.
func dialOn(t *testing.T, d *transport.Dialer, address, link string) *transport.Conn {
	t.Helper()
	conn, err := d.Dial("tcp", address)
	st.Must(t, err)
	c := st.Keep(t, st.Ours(conn))
	if c.Link().String() != link {
		t.Fatalf("the dial landed on %v, want %s; it says: %v", c.Link(), link, c.Fallback())
	}
	return c
}

// wantReason checks that err, which may join several, gives a reason for a link, with a fix.
func wantReason(t *testing.T, err error, link string, reason transport.Reason, phrases ...string) {
	t.Helper()
	parts := []error{err}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		parts = joined.Unwrap()
	}
	for _, part := range parts {
		if e, ok := errors.AsType[*transport.LinkError](part); ok && e.Link.String() == link {
			if e.Reason != reason {
				t.Fatalf("the reason for %s is %q, want %q: %v", link, e.Reason, reason, e)
			}
			st.WantText(t, e, phrases...)
			return
		}
	}
	t.Fatalf("%q gives no reason for %s", err, link)
}

// dialError returns the error of a dial that must fail.
func dialError(t *testing.T, d *transport.Dialer, network, address string) error {
	t.Helper()
	c, err := d.Dial(network, address)
	if c != nil {
		t.Fatalf("dialing %s %s gave a connection on %s, want an error", network, address, st.LinkOf(st.Keep(t, c)))
	}
	st.WantOpError(t, err, "dial", err)
	return err
}

// listenError returns the error of a Listen that must fail.
func listenError(t *testing.T, lc *transport.ListenConfig, network, address string) error {
	t.Helper()
	ln, err := lc.Listen(t.Context(), network, address)
	if ln != nil {
		t.Fatalf("listening on %s %v worked, want an error", network, st.Keep(t, ln).Addr())
	}
	st.WantOpError(t, err, "listen", err)
	return err
}

func listenOn(t *testing.T, lc *transport.ListenConfig, network, address string) *transport.Listener {
	t.Helper()
	ln, err := lc.Listen(t.Context(), network, address)
	st.Must(t, err)
	return st.Keep(t, ln.(*transport.Listener))
}

// freeAddress returns an address that nothing listens on, for a test that needs to know it in
// advance. Its port is below those that the kernel gives out.
func freeAddress(host string) string {
	for {
		nextPort++
		address := net.JoinHostPort(host, fmt.Sprint(nextPort))
		if ln, err := net.Listen("tcp", address); !errors.Is(err, syscall.EADDRINUSE) {
			if err == nil {
				_ = ln.Close()
			}
			return address
		}
	}
}

// nextPort starts apart from that of another test process.
var nextPort = 10_000 + os.Getpid()%32*500

// onEveryLink runs a test on package net, which is the control, and on each of our links.
func onEveryLink(t *testing.T, test func(*testing.T, st.Link)) {
	for _, l := range []st.Link{plainLink, tcpLink} {
		t.Run(l.Name, func(t *testing.T) {
			st.CheckLeaks(t)
			test(t, l)
		})
	}
	onRingLinks(t, test)
}

// awaitLink keeps a connection to an echoing peer busy until it is on a link.
func awaitLink(t *testing.T, c net.Conn, link string) {
	t.Helper()
	buffer := make([]byte, 64)
	st.Eventually(t, "the connection to be on "+link, func() bool {
		for range 40 {
			st.Must(t, roundTrip(c, buffer))
		}
		return st.LinkOf(c) == link
	})
}

func roundTrip(c net.Conn, buffer []byte) error {
	if _, err := c.Write(buffer); err != nil {
		return err
	}
	_, err := io.ReadFull(c, buffer)
	return err
}

// wantMove waits until a connection has made a move.
func wantMove(t *testing.T, c net.Conn, from, to string, why transport.Reason) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("the moves were %v", st.Ours(c).Moves())
		}
	}()
	st.Eventually(t, fmt.Sprint("a move from ", from, " to ", to, " as ", why), func() bool {
		return slices.ContainsFunc(st.Ours(c).Moves(), func(m transport.Move) bool {
			return m.From.String() == from && m.To.String() == to && m.Reason == why
		})
	})
}

func listenPlain(t *testing.T, host string) *net.TCPListener {
	t.Helper()
	ln, err := net.Listen("tcp", freeAddress(host))
	st.Must(t, err)
	return st.Keep(t, ln.(*net.TCPListener))
}
