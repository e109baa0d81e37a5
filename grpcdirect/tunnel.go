package grpcdirect

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// A tunnelConn is the connection that grpc-go gets in place of one that became
// a session. It carries HTTP/2 as the session's stream 0. So grpc-go goes on
// managing the connection's state, and makes the calls that only it can make.
type tunnelConn struct {
	s      *session
	unread []byte

	mu    sync.Mutex
	timer *time.Timer
}

func (c *tunnelConn) Read(p []byte) (n int, err error) {
	for len(c.unread) == 0 {
		if c.unread, err = c.s.tunnel.next(context.Background()); err != nil {
			return 0, err
		}
	}
	n = copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *tunnelConn) Write(p []byte) (n int, err error) {
	s := c.s
	s.mu.Lock()
	defer s.mu.Unlock()
	for chunk := range slices.Chunk(p, wire.MaxWhole) {
		b := newBlock(len(chunk))
		b.data = append(b.data, chunk...)
		if !s.tunnel.send(context.Background(), encoded{block: b}, 0) {
			return n, net.ErrClosed
		}
		n += len(chunk)
	}
	s.side.needReader()
	s.flushNow()
	return n, nil
}

// Close closes only the tunnel. The session lasts until its direct calls have ended.
func (c *tunnelConn) Close() error {
	_ = c.SetDeadline(time.Time{})
	s := c.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.tunnel.closed {
		s.post(wire.Cancel, wire.Tunnel)
		s.tunnel.close(net.ErrClosed)
	}
	return nil
}

// SetDeadline closes the tunnel at t. grpc-go sets a deadline only to give a connection up.
func (c *tunnelConn) SetDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer != nil {
		c.timer.Stop()
	}
	if !t.IsZero() {
		c.timer = time.AfterFunc(time.Until(t), func() { c.Close() })
	}
	return nil
}

func (c *tunnelConn) SetReadDeadline(t time.Time) error  { return c.SetDeadline(t) }
func (c *tunnelConn) SetWriteDeadline(t time.Time) error { return c.SetDeadline(t) }
func (c *tunnelConn) LocalAddr() net.Addr                { return c.s.conn.LocalAddr() }
func (c *tunnelConn) RemoteAddr() net.Addr               { return c.s.conn.RemoteAddr() }

// A resumedConn gives grpc-go a stock peer's connection as if the search for a
// hello had not happened.
type resumedConn struct {
	net.Conn
	unread []byte // read during the search
	skip   int    // how much of grpc-go's output, the preface, has been sent for it
}

func (c *resumedConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *resumedConn) Write(p []byte) (int, error) {
	if c.skip == 0 {
		return c.Conn.Write(p)
	}
	skipped := min(c.skip, len(p))
	if c.skip -= skipped; skipped == len(p) {
		return skipped, nil
	}
	n, err := c.Conn.Write(p[skipped:])
	return skipped + n, err
}
