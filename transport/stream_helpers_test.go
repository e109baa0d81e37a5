//go:build linux

package transport_test

import (
	"errors"
	"fmt"
	"net"
	"os"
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

// wantReason checks that err, which may join several, gives a reason for a link, with a cure.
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

// nextSpoiledPort starts apart from that of another test process.
var nextSpoiledPort = 10_000 + os.Getpid()%32*500

// spoiledAddress returns a free address for a test that makes RDMA fail there. The process
// remembers that, so the port is used once, and is below those that other listeners are given.
func spoiledAddress(host string) string {
	for {
		nextSpoiledPort++
		address := net.JoinHostPort(host, fmt.Sprint(nextSpoiledPort))
		if ln, err := net.Listen("tcp", address); !errors.Is(err, syscall.EADDRINUSE) {
			if err == nil {
				_ = ln.Close()
			}
			return address
		}
	}
}

func listenPlain(t *testing.T, host string) *net.TCPListener {
	t.Helper()
	ln, err := net.Listen("tcp", spoiledAddress(host))
	st.Must(t, err)
	return st.Keep(t, ln.(*net.TCPListener))
}
