package transport

import (
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/connect"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// A Conn is a stream on any link. Every [net.Conn] that this package dials or
// accepts on its own networks is a *Conn. Its methods may be called concurrently.
//
// # Loans
//
// Reserve and Peek lend a slice of the connection's buffers. The garbage
// collector cannot see a slice of shared or registered memory, so a loan follows
// fixed rules:
//
//   - There is one loan per direction. It ends at the next call in that
//     direction. After Close, only Commit and Discard end it.
//   - A loan stays valid if the connection changes link or is closed. Close never
//     waits for it, and a lent slice never faults or shows another connection's
//     bytes. A loan that is never ended keeps its own pages for good.
//   - The peer can alter peeked bytes at any time. Copy what must stay as checked.
type Conn struct {
	stream  *stream.Stream // conn's, one load nearer
	conn    *connect.Conn
	network string
	cleanup runtime.Cleanup
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
	_ syscall.Conn  = (*Conn)(nil)
)

// newConn hands a connection to the program. Nothing else refers to the result,
// so one that the program drops is collected, and closed as package net does.
func newConn(inner *connect.Conn, network string) *Conn {
	connect.Register(inner, keepInspectable())
	c := &Conn{stream: inner.Stream, conn: inner, network: network}
	c.cleanup = runtime.AddCleanup(c, func(inner *connect.Conn) {
		go inner.Close() // it may linger, and nobody is left to tell
	}, inner)
	return c
}

// result gives an error the form that package net does. It also keeps c from
// being collected, and so closed, in the middle of a call.
func (c *Conn) result(op string, err error) error {
	runtime.KeepAlive(c)
	if err == nil {
		return nil
	}
	return c.opError(op, err)
}

func (c *Conn) opError(op string, err error) error {
	if _, wrapped := err.(*net.OpError); wrapped || err == io.EOF { //nolint:errorlint // only the outermost form matters
		return err
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.conn.Local, Addr: c.conn.Remote, Err: err}
}

// Link returns the link that the connection is on now or, once either end has
// closed, the last one that it was on. If a fast link is being set up, Link waits
// for the outcome, for at most [Options.HandshakeTimeout].
func (c *Conn) Link() Link {
	c.conn.Settle()
	return Link(c.stream.Link())
}

// Fallback says why a dialed connection is not on a faster link. It joins one
// [*LinkError] for each such link, fastest first, and waits as [Conn.Link] does.
// It is nil on shm. For an accepted connection, where the choice is the dialer's,
// it has only a link that this end has refused or lost.
func (c *Conn) Fallback() error { return joinLinkErrors(c.Fallbacks()) }

// Fallbacks returns the parts of [Conn.Fallback].
func (c *Conn) Fallbacks() []*LinkError {
	c.conn.Settle()
	return linkErrors(c.conn.Failures())
}

// A Route says which way a connection's bytes go.
type Route struct {
	Link Link `json:"link"`
	// RingSize is the size of each direction's ring, or 0 on tcp.
	RingSize int `json:"ring_size,omitzero"`

	// Device and Port are the RDMA device and its port. Local and Remote are the
	// addresses that RDMA uses, which differ from the connection's on a
	// [Options.Fabric]. All four are set only on rdma.
	Device string     `json:"device,omitzero"`
	Port   int        `json:"port,omitzero"`
	Local  netip.Addr `json:"local,omitzero"`
	Remote netip.Addr `json:"remote,omitzero"`

	// TrafficClass is this end's [Options.TrafficClass], on rdma.
	TrafficClass uint8 `json:"traffic_class,omitzero"`

	// Dir is set on shm if the two ends met in a directory and not in their
	// network namespace: [Options.Dir], or that of a socket path.
	Dir string `json:"dir,omitzero"`
}

// Route describes the link that [Conn.Link] returns, and waits as that does.
func (c *Conn) Route() Route {
	c.conn.Settle()
	return routeOf(c.conn)
}

func routeOf(c *connect.Conn) Route {
	r := c.Route()
	return Route{
		Link: Link(r.Kind), RingSize: r.Ring, Dir: r.Dir,
		Device: r.Device, Port: r.Port, Local: r.Local, Remote: r.Remote, TrafficClass: r.TrafficClass,
	}
}

// Read reads up to len(p) bytes into p. It waits until there is at least one, and
// returns [io.EOF] once the peer has closed and all of its bytes have been read.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.stream.Read(p)
	return n, c.result("read", err)
}

// Write writes all of p, and waits while the peer has no room. The bytes of
// concurrent Writes do not mix. If Write returns an error, such as a timeout,
// exactly the bytes that it counts have been sent.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.stream.Write(p)
	return n, c.result("write", err)
}

// WriteBuffers writes all of the buffers as one Write would: no other write comes
// between them, and on tcp they take one system call. Like [net.Buffers.WriteTo],
// it removes from v what it has written.
//
// Use it in place of v.WriteTo(c). That can do the same only for package net's
// own connections, and makes one Write for each buffer on any other.
func (c *Conn) WriteBuffers(v *net.Buffers) (int64, error) {
	n, err := c.stream.WriteBuffers(v)
	return n, c.result("writev", err)
}

// Close ends the connection and wakes blocked calls, which return [net.ErrClosed].
//
// Bytes that were written reach the peer even if the process exits at once. On
// rdma, Close waits for the peer's device to have them, within the linger; if
// that runs out, it returns an error and the peer sees a reset. As on TCP, closing
// with bytes unread resets the connection. Bytes that Peek has shown count as read.
func (c *Conn) Close() error {
	if !c.conn.IsClosed() {
		c.cleanup.Stop()
	}
	return c.result("close", c.conn.Close())
}

// CloseWrite ends the sending half. The peer reads what was written and then
// [io.EOF], and can go on writing.
func (c *Conn) CloseWrite() error { return c.result("close", c.stream.CloseWrite()) }

// CloseRead ends the receiving half: reads return [io.EOF] in place of waiting. The peer is not told.
func (c *Conn) CloseRead() error { return c.result("close", c.stream.CloseRead()) }

// LocalAddr returns the address of this end's TCP socket, as a [*net.TCPAddr]
// that the caller must not modify.
func (c *Conn) LocalAddr() net.Addr { return c.conn.Local }

// RemoteAddr returns the address of the peer's TCP socket, as a [*net.TCPAddr]
// that the caller must not modify. A connection on a socket path has no such
// socket: its addresses are on 127.0.0.1, with a port that only tells dialers apart.
func (c *Conn) RemoteAddr() net.Addr { return c.conn.Remote }

// SetDeadline sets the read and the write deadline. After that time, pending and
// future calls fail with an error that matches [os.ErrDeadlineExceeded]. Setting a
// later deadline makes the connection usable again, and the zero time means none.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline sets the deadline of pending and future reads. The zero time means none.
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.result("set", c.stream.SetReadDeadline(t))
}

// SetWriteDeadline sets the deadline of pending and future writes. The zero time means none.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.result("set", c.stream.SetWriteDeadline(t))
}

// SetLinger says what Close does with bytes that the peer has not yet received.
//
// If seconds is negative, which is the default, they are delivered. Close waits,
// for up to 10 seconds, only for those that the kernel cannot send by itself. If
// seconds is positive, Close waits for at most that long. If it is 0, Close
// discards them and resets the connection, and so does the exit of the process.
func (c *Conn) SetLinger(seconds int) error { return c.result("set", c.stream.SetLinger(seconds)) }

// SetNoDelay says whether the TCP socket sends small writes at once, which is the
// default, or waits to combine them. The fast links never wait.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetNoDelay(noDelay) })
}

// SetKeepAlive says whether the TCP socket sends keep-alive probes; see [Conn.SetKeepAliveConfig].
func (c *Conn) SetKeepAlive(enable bool) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetKeepAlive(enable) })
}

// SetKeepAlivePeriod sets how long the TCP socket is idle before it sends a keep-alive probe.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetKeepAlivePeriod(d) })
}

// SetKeepAliveConfig configures the TCP socket's keep-alive probes. They go on
// while the connection is on a fast link, and end it if the peer's host has died.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetKeepAliveConfig(config) })
}

// SetReadBuffer sets the size of the TCP socket's receive buffer. For the fast
// links, see [Options.RingSize].
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetReadBuffer(bytes) })
}

// SetWriteBuffer sets the size of the TCP socket's send buffer. For the fast
// links, see [Options.RingSize].
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetWriteBuffer(bytes) })
}

func (c *Conn) configure(set func(*net.TCPConn) error) error {
	switch {
	case c.conn.IsClosed():
		return c.result("set", net.ErrClosed)
	case c.conn.Socket == nil:
		return nil
	}
	return c.result("set", set(c.conn.Socket))
}

// SyscallConn gives access to the connection's descriptor.
//
// Control gets the TCP socket, for its options only. Read gets a descriptor on
// which a read or a poll finds what [Conn.Read] would: nothing, bytes, the end or
// a reset. So the check that a connection pool makes of an idle connection works
// on every link. Write fails with [errors.ErrUnsupported] unless the connection is
// known to be plain TCP for life.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return nil, c.result("raw-control", err)
	}
	return rawConn{c, raw}, nil
}

type rawConn struct {
	conn *Conn
	raw  syscall.RawConn
}

func (r rawConn) Control(f func(fd uintptr)) error {
	return r.conn.result("raw-control", r.raw.Control(f))
}

func (r rawConn) Read(f func(fd uintptr) bool) error { return r.conn.result("raw-read", r.raw.Read(f)) }

func (r rawConn) Write(f func(fd uintptr) bool) error {
	return r.conn.result("raw-write", r.raw.Write(f))
}

// File returns a copy of the TCP socket, which the caller must close. It fails
// with [errors.ErrUnsupported] unless the connection is known to be plain TCP for
// life, since the copy would miss the bytes on a fast link.
func (c *Conn) File() (*os.File, error) {
	if !c.stream.IsPlain() && !c.conn.IsClosed() || c.conn.Socket == nil {
		return nil, c.result("file", connect.ErrNotPlain)
	}
	f, err := c.conn.Socket.File()
	return f, c.result("file", err)
}

// MultipathTCP reports whether the connection's socket uses Multipath TCP.
func (c *Conn) MultipathTCP() (bool, error) {
	if c.conn.Socket == nil {
		return false, nil
	}
	uses, err := c.conn.Socket.MultipathTCP()
	return uses, c.result("multipathtcp", err)
}
