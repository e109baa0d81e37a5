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

	"github.com/ringlane/ringlane/internal/handover"
	"github.com/ringlane/ringlane/message/internal/pool"
)

// MaxSize is the largest message, 1 GiB.
const MaxSize = 1 << 30

// closeTimeout bounds the sending of queued messages at Close.
const closeTimeout = 10 * time.Second

var (
	// ErrReleased means that a [Draft] or a [Message] is no longer the caller's.
	ErrReleased = errors.New("message: the handle has been released (copy the bytes to keep them)")
	// ErrDraftOpen means that sending has to wait for a [Draft] to be finished.
	ErrDraftOpen = errors.New("message: a draft is open (send, queue or cancel it first)")
	// ErrChecksum means that a message was altered on its way. It ends receiving.
	ErrChecksum = errors.New("checksum mismatch (the sender wrote to a message after sending it, or memory or the network is faulty)")
)

// Config holds the settings of one end. The zero value works.
type Config struct {
	// MaxSize is the largest message that this end accepts; 0 means [MaxSize].
	// The peer learns it, and refuses to send more.
	MaxSize int
	// Checksum has every message in both directions checked with xxhash, if
	// either end sets it. That finds accidents, not forgery.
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
	link    handover.Link   // nil on a link without rings
	files   handover.Files  // nil unless negotiated
	remote  handover.Remote // likewise
	header  int             // the length of a frame's header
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

// Open takes over a connection, and waits until the peer has called Open too,
// ctx ends or the connection's deadline passes. If it fails, it closes conn.
func Open(ctx context.Context, conn net.Conn, config Config) (*Conn, error) {
	if conn == nil || ctx == nil {
		return nil, fmt.Errorf("message: open: %w (pass a context and a connection)", syscall.EINVAL)
	}
	return open(ctx, &session{conn: conn, stream: streamOf(conn), link: handover.Of(conn)}, config)
}

func open(ctx context.Context, s *session, config Config) (*Conn, error) {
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
	c.cleanup = runtime.AddCleanup(c, func(halves Conn) {
		go func() { _ = halves.close() }() // it may linger, and nobody is left to tell
	}, *c)
	return c, nil
}

// negotiate exchanges hellos, and returns the largest message that the peer accepts.
func (s *session) negotiate(limit int, checksum bool) (int, error) {
	ours := hello{maxSize: uint32(limit), nonce: rand.Uint64()}
	if checksum {
		ours.features |= featureChecksum
	}
	files, _ := s.link.(handover.Files)
	remote, _ := s.link.(handover.Remote)
	switch {
	case files != nil && pool.Supported():
		files.KeepFiles()
		ours.features, ours.token = ours.features|featureShared, files.Token()
	case remote != nil:
		ours.features, ours.token = ours.features|featureRemote, remote.Token()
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
	if both := ours.features & theirs.features; ours.token == theirs.token {
		if both&featureShared != 0 {
			s.files = files
		}
		if both&featureRemote != 0 {
			s.remote = remote
		}
	}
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

// Close sends what is queued, closes the connection and wakes blocked calls.
// Messages already sent still arrive. If queued ones could not be sent, within
// 10 seconds or because a draft is open, it says so.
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

// CloseWrite sends what is queued and ends the sending half: the peer receives
// every message, then [io.EOF].
func (c *Conn) CloseWrite() error {
	half, ok := c.out.conn.(interface{ CloseWrite() error })
	if !ok {
		return c.out.opError("close", fmt.Errorf("%T has no CloseWrite: %w (use Close)", c.out.conn, errors.ErrUnsupported))
	}
	return c.sending(func(s *sender) error {
		err := cmp.Or(s.flush(), half.CloseWrite())
		s.err = cmp.Or[error](s.err, syscall.EPIPE)
		return err
	})
}

// NetConn returns the underlying connection, for its addresses, link and
// counters. Reading or writing it corrupts the messages.
func (c *Conn) NetConn() net.Conn { return c.in.conn }

// SetDeadline sets the deadlines of both directions.
func (c *Conn) SetDeadline(t time.Time) error { return c.in.conn.SetDeadline(t) }

// SetReadDeadline bounds the waiting of pending and future receives. One that
// times out loses nothing, and the next goes on where it stopped.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.in.conn.SetReadDeadline(t) }

// SetWriteDeadline bounds the waiting of pending and future sends. As with
// crypto/tls, one that times out ends sending, since part of it may have gone.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.out.conn.SetWriteDeadline(t) }

// MaxInPlace returns the size of the largest message that is built in the send ring.
func (c *Conn) MaxInPlace() int { return min(c.out.maxInPlace(), c.out.limit) }

// MaxSend returns the size of the largest message that the peer accepts.
func (c *Conn) MaxSend() int { return c.out.limit }

// Paths counts the messages too large for the ring, by how they crossed.
type Paths struct {
	Shared uint64 // in a buffer that both ends map
	Pulled uint64 // by RDMA READ, wholly or in part
	Copied uint64 // through the stream
}

// Stats counts a connection's large messages.
type Stats struct{ Sent, Received Paths }

// Stats returns the connection's counters. It works after Close too.
func (c *Conn) Stats() Stats { return Stats{c.out.paths.load(), c.in.paths.load()} }

type pathCounters struct{ shared, pulled, copied atomic.Uint64 }

func (p *pathCounters) load() Paths { return Paths{p.shared.Load(), p.pulled.Load(), p.copied.Load()} }

func (p *pathCounters) countPieces(pulled bool) {
	if pulled {
		p.pulled.Add(1)
	} else {
		p.copied.Add(1)
	}
}
