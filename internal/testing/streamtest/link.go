//go:build linux

package streamtest

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
)

// The names of the links.
const (
	Net  = "net" // package net, the control
	TCP  = "tcp"
	SHM  = "shm"
	RDMA = "rdma"
)

// A Link says how to make connections, and which link they must land on. Both ends use the "tcp"
// network, limited to that link and TCP.
type Link struct {
	Name    string
	Options transport.Options // Links is filled in if it is nil
	Backlog int

	Host, Host6 string // where this process listens
	PeerHost    string // where a peer process listens
	// Start starts a peer process.
	Start func(testing.TB, proctest.Cmd) *proctest.Proc `json:"-"`
}

// Loopback describes the named link on this host. For rdma that takes the device model.
func Loopback(name string) Link {
	return Link{Name: name, Host: "127.0.0.1", Host6: "::1", PeerHost: "127.0.0.1", Start: proctest.Start}
}

// Lab describes rdma in the lab, with peer processes on the other guest.
func Lab() Link {
	return Link{
		Name: RDMA, Host: labtest.Self.IPv4().String(), Host6: labtest.Self.IPv6().String(),
		PeerHost: labtest.Peer.IPv4().String(), Start: labtest.Peer.Start,
	}
}

// Waiting returns the link with another wait mode.
func (l Link) Waiting(mode transport.WaitMode) Link {
	l.Options.Wait = mode
	return l
}

// HasRings reports whether the link is shm or rdma.
func (l Link) HasRings() bool { return l.Name == SHM || l.Name == RDMA }

// A Conn is what [*net.TCPConn] and [*transport.Conn] have in common.
type Conn interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	CloseRead() error
	CloseWrite() error
	SetLinger(seconds int) error
	SetNoDelay(noDelay bool) error
	SetKeepAlive(enable bool) error
	SetKeepAlivePeriod(d time.Duration) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// A Listener is what [*net.TCPListener] and [*transport.Listener] have in common.
type Listener interface {
	net.Listener
	SetDeadline(t time.Time) error
}

// LinkOf returns the name of the link that c is on.
func LinkOf(c net.Conn) string {
	if c, ok := c.(*transport.Conn); ok {
		return c.Link().String()
	}
	return Net
}

// AwaitRetry waits while c is off rdma because its path fell silent. In the lab a guest that pauses
// for a second does that to a lane, or to its set-up, and the dialer then tries again by itself.
func AwaitRetry(c net.Conn) {
	ours, ok := c.(*transport.Conn)
	if !ok || !labtest.In() {
		return
	}
	silent := func(f *transport.LinkError) bool {
		return f.Link == transport.LinkRDMA && (f.Reason == transport.ReasonTimeout || f.Reason == transport.ReasonFailed)
	}
	for deadline := time.Now().Add(Patience / 4); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if !slices.ContainsFunc(ours.Fallbacks(), silent) && ours.Stats().LastMove != transport.ReasonFailed {
			return
		}
	}
}

func (l Link) check(c net.Conn) error {
	if l.Name == RDMA {
		AwaitRetry(c)
	}
	if LinkOf(c) == l.Name {
		return nil
	}
	err := fmt.Errorf("the connection is on %s, want %s", LinkOf(c), l.Name)
	if c, ok := c.(*transport.Conn); ok && c.Fallback() != nil {
		return fmt.Errorf("%w: %w", err, c.Fallback())
	}
	return err
}

func (l Link) options() transport.Options {
	o := l.Options
	var link transport.Link
	if o.Links == nil && link.UnmarshalText([]byte(l.Name)) == nil {
		o.Links = []transport.Link{link, transport.LinkTCP}
	}
	if o.HandshakeTimeout == 0 {
		o.HandshakeTimeout = Patience // a loaded machine must not cause a fallback
	}
	return o
}

// Dialer returns a dialer with the link's options.
func (l Link) Dialer() *transport.Dialer { return &transport.Dialer{Options: l.options()} }

// ListenConfig returns a configuration with the link's options.
func (l Link) ListenConfig() *transport.ListenConfig {
	return &transport.ListenConfig{Options: l.options(), Backlog: l.Backlog}
}

func (l Link) listen(address string) (Listener, error) {
	listen := l.ListenConfig().Listen
	if l.Name == Net {
		listen = new(net.ListenConfig).Listen
	}
	network := "tcp"
	if filepath.IsAbs(address) {
		network = SHM
	}
	ln, err := listen(context.Background(), network, address)
	if err != nil {
		return nil, err
	}
	return ln.(Listener), nil
}

// Connect dials, and returns an error if that lands on another link. The caller closes the result.
func (l Link) Connect(address string) (Conn, error) {
	dial := l.Dialer().Dial
	if l.Name == Net {
		dial = net.Dial
	}
	c, err := dial("tcp", address)
	if err != nil {
		return nil, err
	}
	if err := l.check(c); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c.(Conn), nil
}

// Listen listens on a free port.
func (l Link) Listen(t testing.TB) Listener {
	t.Helper()
	ln, err := l.listen(net.JoinHostPort(l.Host, "0"))
	Must(t, err)
	return Keep(t, ln)
}

// Dial returns a connection on the link.
func (l Link) Dial(t testing.TB, address string) Conn {
	t.Helper()
	c, err := l.Connect(address)
	Must(t, err)
	return Keep(t, c)
}

// Accept returns the next connection, which must be on the link.
func (l Link) Accept(t testing.TB, ln net.Listener) Conn {
	t.Helper()
	c, err := ln.Accept()
	Must(t, err)
	Keep(t, c)
	Must(t, l.check(c))
	return c.(Conn)
}

// Pair returns both ends of a connection whose listener has closed.
func (l Link) Pair(t testing.TB) (dialed, accepted Conn) {
	t.Helper()
	ln := l.Listen(t)
	defer ln.Close()
	return l.pairOn(t, ln)
}

func (l Link) pairOn(t testing.TB, ln net.Listener) (dialed, accepted Conn) {
	t.Helper()
	return l.Dial(t, ln.Addr().String()), l.Accept(t, ln)
}

// Ours returns c with the methods that package net lacks.
func Ours(c net.Conn) *transport.Conn { return c.(*transport.Conn) }
