package transport

import (
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/transport/internal/tcp"
)

// A carrier is a connection on one link: a ring stream or kernel TCP.
type carrier interface {
	io.ReadWriteCloser
	CloseRead() error
	CloseWrite() error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
	SetLinger(seconds int) error

	Reserve(n int) ([]byte, error)
	Commit(n int) error
	Peek(n int) ([]byte, error)
	Discard(n int) (int, error)
	Buffered() int
	MaxLoanSize() int

	Bytes() (read, written uint64)
	Waits() (stalls, sleeps uint64)
}

// A Conn is a stream on any link. Every [net.Conn] that this package dials or
// accepts is a *Conn. Its methods may be called concurrently.
//
// # Loans
//
// The garbage collector cannot see a slice of a ring, so Reserve and Peek lend
// under fixed rules:
//
//   - There is one loan per direction. It ends at the next call in that
//     direction; Commit and Discard end it even after Close.
//   - Close never waits for a loan, and a lent slice never faults or shows
//     another connection's bytes. The price is that a loan never ended keeps
//     the connection's memory for good.
//   - The peer can alter peeked bytes at any time. Copy what must stay as checked.
type Conn struct {
	*endpoint
	cleanup runtime.Cleanup
}

// An endpoint is all of a Conn that others may refer to, so that a Conn which
// its user has dropped can be collected, and closed as package net does.
type endpoint struct {
	carrier       carrier
	link          Link
	network       string
	local, remote *net.TCPAddr
	socket        *net.TCPConn // nil on shm; on rdma it only keeps watch
	fallback      []*LinkError
	release       func() // may be nil
	closed        atomic.Bool
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

// socketEndpoint returns an endpoint that goes by a TCP socket's addresses.
func socketEndpoint(link Link, c carrier, socket *net.TCPConn) *endpoint {
	e := &endpoint{carrier: c, link: link, socket: socket}
	e.local, _ = socket.LocalAddr().(*net.TCPAddr)
	e.remote, _ = socket.RemoteAddr().(*net.TCPAddr)
	return e
}

func tcpEndpoint(socket *net.TCPConn, late *tcp.Late) *endpoint {
	return socketEndpoint(LinkTCP, tcp.New(socket, late), socket)
}

// open hands an endpoint to the user.
func (e *endpoint) open(network string) *Conn {
	e.network = network
	totals.add(e)
	c := &Conn{endpoint: e}
	c.cleanup = runtime.AddCleanup(c, func(e *endpoint) {
		go e.close() // it may linger, and nobody is left to tell
	}, e)
	return c
}

func (e *endpoint) close() error {
	first := !e.closed.Swap(true)
	err := e.carrier.Close()
	if first {
		totals.remove(e)
		if e.release != nil {
			e.release()
		}
	}
	return err
}

// ringBytes returns the size of the connection's two rings, each twice its longest loan.
func (e *endpoint) ringBytes() int {
	if e.link == LinkTCP {
		return 0
	}
	return 4 * e.carrier.MaxLoanSize()
}

// reset ends a connection that no user will see.
func (e *endpoint) reset() {
	_ = e.carrier.SetLinger(0)
	_ = e.close()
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

func (e *endpoint) opError(op string, err error) error {
	if _, wrapped := err.(*net.OpError); wrapped || err == io.EOF { //nolint:errorlint // only the outermost form matters
		return err
	}
	return &net.OpError{Op: op, Net: e.network, Source: e.local, Addr: e.remote, Err: err}
}

// Link returns the link that the connection runs on.
func (c *Conn) Link() Link { return c.link }

// Fallback says why a dialed connection is not on a faster link. It joins one
// [*LinkError] for each link passed over, fastest first. It is nil on shm, and
// for accepted connections, where the choice was the dialer's.
func (c *Conn) Fallback() error { return joinLinkErrors(c.fallback) }

// Fallbacks returns the parts of [Conn.Fallback].
func (c *Conn) Fallbacks() []*LinkError { return slices.Clone(c.fallback) }

func joinLinkErrors(parts []*LinkError) error {
	if len(parts) == 1 {
		return parts[0]
	}
	errs := make([]error, len(parts))
	for i, part := range parts {
		errs[i] = part
	}
	return errors.Join(errs...)
}

// Read reads up to len(p) bytes, waiting for at least one.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.carrier.Read(p)
	return n, c.result("read", err)
}

// Write writes all of p, waiting while the peer has no room.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.carrier.Write(p)
	return n, c.result("write", err)
}

// Close ends the connection and wakes blocked calls. Bytes already written
// reach the peer even if the process exits at once. On rdma that means waiting
// for the peer's device, never its program, within the linger; if that runs
// out, Close says so and the peer sees a reset.
func (c *Conn) Close() error {
	if !c.closed.Load() {
		c.cleanup.Stop()
	}
	return c.result("close", c.close())
}

// CloseWrite ends the sending half: the peer reads what was written, then EOF.
func (c *Conn) CloseWrite() error { return c.result("close", c.carrier.CloseWrite()) }

// CloseRead ends the receiving half: reads give EOF in place of waiting.
func (c *Conn) CloseRead() error { return c.result("close", c.carrier.CloseRead()) }

// LocalAddr returns a [*net.TCPAddr], which the caller must not modify.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns a [*net.TCPAddr], which the caller must not modify. On shm
// the dialer's port tells connections apart, but is no real TCP port.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline sets the read and write deadlines, as for [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline sets the deadline of pending and future reads.
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.result("set", c.carrier.SetReadDeadline(t))
}

// SetWriteDeadline sets the deadline of pending and future writes.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.result("set", c.carrier.SetWriteDeadline(t))
}

// SetLinger is as for [net.TCPConn]: with 0, Close resets the connection. On
// rdma a positive value bounds Close's wait, which is otherwise 10 seconds.
func (c *Conn) SetLinger(seconds int) error { return c.result("set", c.carrier.SetLinger(seconds)) }

// SetNoDelay is as for [net.TCPConn]. The fast links never delay.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetNoDelay(noDelay) })
}

// SetKeepAlive is as for [net.TCPConn]; see [Conn.SetKeepAliveConfig].
func (c *Conn) SetKeepAlive(enable bool) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetKeepAlive(enable) })
}

// SetKeepAlivePeriod is as for [net.TCPConn]; see [Conn.SetKeepAliveConfig].
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetKeepAlivePeriod(d) })
}

// SetKeepAliveConfig is as for [net.TCPConn]. On rdma it bounds the time to
// notice a dead host while idle. On shm a peer's death is seen at once.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetKeepAliveConfig(config) })
}

// SetReadBuffer is as for [net.TCPConn]. On the fast links it changes nothing;
// see [Options.RingSize].
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetReadBuffer(bytes) })
}

// SetWriteBuffer is as [Conn.SetReadBuffer], for sending.
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.configure(func(s *net.TCPConn) error { return s.SetWriteBuffer(bytes) })
}

func (c *Conn) configure(set func(*net.TCPConn) error) error {
	switch {
	case c.closed.Load():
		return c.result("set", net.ErrClosed)
	case c.socket == nil:
		return nil
	}
	err := set(c.socket)
	if c.link == LinkRDMA && errors.Is(err, net.ErrClosed) { // the socket went with the link
		return nil
	}
	return c.result("set", err)
}
