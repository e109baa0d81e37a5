package message

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// MaxSize is the largest message, 1 GiB.
const MaxSize = 1 << 30

// closeTimeout bounds the sending of queued messages at Close.
const closeTimeout = 10 * time.Second

var (
	// ErrReleased is returned by the methods of a [Draft] that has been sent,
	// queued or cancelled, and of a [Message] that has been released.
	ErrReleased = errors.New("message: the handle has been released (copy the bytes to keep them)")
	// ErrDraftOpen is returned by a call that would send while a [Draft] is open. Nothing has been sent.
	ErrDraftOpen = errors.New("message: a draft is open (send, queue or cancel it first)")
	// ErrChecksum is returned by a receive when the message differs from what was
	// sent; see [Config.Checksum]. Every later receive returns it too.
	ErrChecksum = errors.New("checksum mismatch (the sender wrote to a message after sending it, or memory or the network is faulty)")
)

// Config holds the settings of one end. The zero value gives the defaults.
type Config struct {
	// MaxSize is the size of the largest message that this end accepts. Zero
	// means [MaxSize]. The peer learns the limit in [Open], and its attempts to
	// send more fail.
	MaxSize int
	// Checksum adds an xxhash checksum to every message. If either end sets it,
	// it applies in both directions. It detects accidents, not forgery.
	Checksum bool
}

// A Conn carries messages, in order, over a connection that it owns.
type Conn struct {
	out     *sender
	in      *receiver
	cleanup runtime.Cleanup
}

// A session is what the two directions share.
type session struct {
	conn    net.Conn
	stream  stream
	pools   bool // the peer takes invitations to buffer pools
	header  int  // the length of a frame's header
	maxLoan int
	closed  atomic.Bool
}

func (s *session) checked() bool { return s.header == checkedHeader }

// opError gives an error the form that package net does.
func (s *session) opError(op string, err error) error {
	if _, wrapped := err.(*net.OpError); wrapped || err == nil || err == io.EOF { //nolint:errorlint // only the outermost form matters
		return err
	}
	return &net.OpError{Op: op, Net: "message", Source: s.conn.LocalAddr(), Addr: s.conn.RemoteAddr(), Err: err}
}

// Open starts to exchange messages on conn. Both ends must call it. It returns
// when the peer has done so, ctx ends, or a deadline set on conn passes; ctx has
// no effect afterwards.
//
// The result owns conn, which must not be read, written or closed directly.
// If Open fails, it closes conn.
func Open(ctx context.Context, conn net.Conn, config Config) (*Conn, error) {
	if conn == nil || ctx == nil {
		return nil, fmt.Errorf("message: open: %w (pass a context and a connection)", syscall.EINVAL)
	}
	s := &session{conn: conn, stream: streamOf(conn)}
	if config.MaxSize < 0 || config.MaxSize > MaxSize {
		_ = s.conn.Close()
		return nil, s.opError("open", fmt.Errorf("MaxSize %d: %w (use 0 for the default, or up to 1 GiB)", config.MaxSize, syscall.EINVAL))
	}
	limit := cmp.Or(config.MaxSize, MaxSize)
	stop := context.AfterFunc(ctx, func() { _ = s.conn.Close() })
	peerLimit, err := s.negotiate(limit, config.Checksum)
	if !stop() {
		err = fmt.Errorf("no hello from the peer: %w (call message.Open on both ends)", ctx.Err())
	}
	if err != nil {
		_ = s.conn.Close()
		_, _ = s.stream.Discard(0) // ends the loan of the hello
		return nil, s.opError("open", err)
	}
	c := &Conn{out: &sender{session: s, limit: peerLimit}, in: &receiver{session: s, limit: limit}}
	if _, lends := conn.(*transport.Conn); lends {
		c.in.copies = firstCopies
	}
	c.cleanup = runtime.AddCleanup(c, func(halves Conn) {
		go func() { _ = halves.close() }() // it may linger, and nobody is left to tell
	}, *c)
	return c, nil
}

// negotiate exchanges hellos, and returns the largest message that the peer accepts.
func (s *session) negotiate(limit int, checksum bool) (int, error) {
	ours := hello{features: featurePools, maxSize: uint32(limit), nonce: rand.Uint64()}
	if checksum {
		ours.features |= featureChecksum
	}
	written := make(chan error, 1)
	go func() { // a connection may have no buffer at all
		_, err := s.stream.Write(ours.encode())
		written <- err
	}()
	theirs, err := s.readHello()
	if err == nil && theirs.nonce == ours.nonce {
		err = fmt.Errorf("the peer echoed our hello: %w (call message.Open on both ends)", syscall.EPROTO)
	}
	if err != nil {
		_ = s.conn.Close()
	}
	if err = cmp.Or(err, <-written); err != nil {
		return 0, err
	}

	s.header, s.maxLoan = plainHeader, s.stream.MaxLoan()
	if (ours.features|theirs.features)&featureChecksum != 0 {
		s.header = checkedHeader
	}
	s.pools = theirs.features&featurePools != 0
	return int(min(theirs.maxSize, MaxSize)), nil
}

func (s *session) readHello() (hello, error) {
	b, err := s.stream.Peek(helloPrefix)
	var n int
	if err == nil {
		n, err = helloLength(b)
	}
	if err == nil {
		b, err = s.stream.Peek(n)
	}
	if err == io.EOF {
		err = fmt.Errorf("the peer closed before its hello: %w (call message.Open on both ends)", io.ErrUnexpectedEOF)
	}
	if err != nil {
		return hello{}, err
	}
	h := parseHello(b)
	_, err = s.stream.Discard(n)
	return h, err
}

// Close sends the queued messages and closes the connection. Blocked calls
// return an error that matches [net.ErrClosed]. Messages that have been sent
// still arrive, even if the process exits at once.
//
// Close returns an error if queued messages could not be sent, either within 10
// seconds or because a draft is open. It does not release a [Message] or end a
// [Draft], since another goroutine may be using them.
func (c *Conn) Close() error {
	if !c.in.closed.Load() {
		c.cleanup.Stop()
	}
	return c.close()
}

func (c *Conn) close() error {
	flushErr := c.out.flushForClose()
	if c.in.closed.Swap(true) {
		return c.in.opError("close", net.ErrClosed)
	}
	c.in.settleForClose()
	err := c.in.conn.Close()
	c.in.close()
	return c.in.opError("close", cmp.Or(flushErr, c.out.close(), err))
}

// CloseWrite sends the queued messages and shuts down the sending side. The peer
// receives every message and then [io.EOF], and can still send. If the underlying
// connection has no CloseWrite method, the error matches [errors.ErrUnsupported].
func (c *Conn) CloseWrite() error {
	half, ok := c.out.conn.(interface{ CloseWrite() error })
	if !ok {
		return c.out.opError("close", fmt.Errorf("%T has no CloseWrite: %w (use Close)", c.out.conn, errors.ErrUnsupported))
	}
	return c.sending(func(s *sender) error {
		err := cmp.Or(s.flush(), half.CloseWrite())
		s.err = cmp.Or[error](s.err, syscall.EPIPE)
		s.dropPool()
		return err
	})
}

// NetConn returns the underlying connection, for its addresses, link and
// counters. Reading from it or writing to it corrupts the messages.
func (c *Conn) NetConn() net.Conn { return c.in.conn }

// SetDeadline calls both [Conn.SetReadDeadline] and [Conn.SetWriteDeadline].
func (c *Conn) SetDeadline(t time.Time) error { return c.in.conn.SetDeadline(t) }

// SetReadDeadline sets the time after which blocked and future receives fail with
// an error that matches [os.ErrDeadlineExceeded]. The zero time means no deadline.
// A receive that times out loses nothing: the next one continues where it stopped.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.in.conn.SetReadDeadline(t) }

// SetWriteDeadline sets the time after which blocked and future sends fail with
// an error that matches [os.ErrDeadlineExceeded]. The zero time means no deadline.
// Part of a message may have been sent by then, so as with crypto/tls, all
// later sends fail too.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.out.conn.SetWriteDeadline(t) }

// MaxInPlace returns the size of the largest message that is built directly in
// the connection's send buffer. [Stats] calls anything above it a large message.
func (c *Conn) MaxInPlace() int { return min(c.out.maxInPlace(), c.out.limit) }

// MaxSend returns the size of the largest message that the peer accepts.
func (c *Conn) MaxSend() int { return c.out.limit }

// Paths counts messages larger than [Conn.MaxInPlace] by the way they travelled.
type Paths struct {
	Shared uint64 // in a buffer that both processes map
	Pulled uint64 // by RDMA, from the sender's buffer straight into the receiver's
	Copied uint64 // through the stream
}

// Stats counts a connection's large messages.
type Stats struct{ Sent, Received Paths }

// Stats returns the connection's counters. It works after Close too.
func (c *Conn) Stats() Stats { return Stats{c.out.paths.load(), c.in.paths.load()} }

type pathCounters struct{ shared, pulled, copied atomic.Uint64 }

func (p *pathCounters) load() Paths { return Paths{p.shared.Load(), p.pulled.Load(), p.copied.Load()} }

func (p *pathCounters) countPooled(link transport.Link) {
	if link == transport.LinkSHM {
		p.shared.Add(1)
	} else {
		p.pulled.Add(1)
	}
}
