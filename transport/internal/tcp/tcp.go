// Package tcp is the link for every other peer: a kernel TCP connection, with
// loans served from buffers that exist only once they are asked for.
package tcp

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// MaxLoan is the most that Reserve and Peek lend.
const MaxLoan = 256 << 10

// minBuffer is the first size of a loan buffer.
const minBuffer = 16 << 10

// A Conn adds loans and counters to a TCP connection.
type Conn struct {
	*net.TCPConn
	mayBeLate     bool // in.late was set at first
	closed        atomic.Bool
	read, written atomic.Uint64
	buffered      atomic.Int64 // len(in.unread), for callers that do not hold in

	in struct {
		sync.Mutex
		buffer []byte
		unread []byte // within buffer
		late   *Late
		raw    syscall.RawConn // made by the first call of expired
	}
	out struct {
		sync.Mutex
		buffer   []byte
		reserved atomic.Int64
	}
}

// Late describes bytes that may yet open the stream and are not the
// application's: the proof of an RDMA handshake that the dialer gave up on.
// They come in one segment or not at all.
type Late struct {
	Prefix []byte // a secret that only the handshake's peer knows
	Size   int    // of the whole proof
}

// New takes over c. late may be nil.
func New(c *net.TCPConn, late *Late) *Conn {
	conn := &Conn{TCPConn: c, mayBeLate: late != nil}
	conn.in.late = late
	return conn
}

// Read is as for [net.Conn].
func (c *Conn) Read(p []byte) (n int, err error) {
	c.in.Lock()
	defer c.in.Unlock()
	if c.in.late != nil && len(p) > 0 {
		if err := c.fill(1); err != nil {
			return 0, err
		}
	}
	if len(c.in.unread) == 0 || c.closed.Load() {
		n, err = c.TCPConn.Read(p)
		c.read.Add(uint64(n))
		return n, err
	}
	if err := c.expired(); err != nil && len(p) > 0 {
		return 0, err
	}
	n = copy(p, c.in.unread)
	c.consume(n)
	return n, nil
}

// expired applies the read deadline to buffered bytes, as the socket does to its own.
func (c *Conn) expired() (err error) {
	if len(c.in.unread) == 0 {
		return nil
	}
	if c.in.raw == nil {
		if c.in.raw, err = c.SyscallConn(); err != nil {
			return err
		}
	}
	return errors.Unwrap(c.in.raw.Read(func(uintptr) bool { return true }))
}

func (c *Conn) consume(n int) {
	c.setUnread(c.in.unread[n:])
	c.read.Add(uint64(n))
}

func (c *Conn) setUnread(b []byte) {
	c.in.unread = b
	c.buffered.Store(int64(len(b)))
}

// fill reads until need bytes are buffered.
func (c *Conn) fill(need int) error {
	if c.closed.Load() {
		c.setUnread(nil)
		return net.ErrClosed
	}
	for len(c.in.unread) < need {
		if cap(c.in.unread) < need || len(c.in.unread) == 0 {
			c.in.buffer = grow(c.in.buffer, need)
			c.in.unread = c.in.buffer[:copy(c.in.buffer, c.in.unread)]
		}
		b := c.in.unread
		n, err := c.TCPConn.Read(b[len(b):cap(b)])
		b = b[:len(b)+n]
		if late := c.in.late; late != nil && n > 0 {
			if c.in.late = nil; len(b) >= late.Size && bytes.HasPrefix(b, late.Prefix) {
				b = b[late.Size:]
			}
		}
		if c.setUnread(b); err != nil {
			return err
		}
	}
	return nil
}

func grow(b []byte, need int) []byte {
	if len(b) >= need && b != nil {
		return b
	}
	return make([]byte, min(max(2*need, minBuffer), MaxLoan))
}

func checkLoan(n int) error {
	if n < 0 {
		return bufio.ErrNegativeCount
	}
	if n > MaxLoan {
		return bufio.ErrBufferFull
	}
	return nil
}

// Peek lends the next n bytes. With fewer, it also returns why.
func (c *Conn) Peek(n int) ([]byte, error) {
	if err := checkLoan(n); err != nil {
		return nil, err
	}
	c.in.Lock()
	defer c.in.Unlock()
	if err := c.expired(); err != nil {
		return nil, err
	}
	err := c.fill(n)
	n = min(n, len(c.in.unread))
	return c.in.unread[:n:n], err
}

// Discard skips n bytes.
func (c *Conn) Discard(n int) (int, error) {
	if n < 0 {
		return 0, bufio.ErrNegativeCount
	}
	c.in.Lock()
	defer c.in.Unlock()
	for left := n; ; {
		if err := c.fill(min(left, 1)); err != nil {
			return n - left, err
		}
		step := min(left, len(c.in.unread))
		c.consume(step)
		if left -= step; left == 0 {
			return n, nil
		}
	}
}

// Buffered returns how many bytes have been taken from the kernel but not read.
func (c *Conn) Buffered() int {
	if c.closed.Load() {
		return 0
	}
	return int(c.buffered.Load())
}

// Write is as for [net.Conn].
func (c *Conn) Write(p []byte) (int, error) {
	c.endLoan()
	n, err := c.TCPConn.Write(p)
	c.written.Add(uint64(n))
	return n, err
}

func (c *Conn) endLoan() (reserved int) {
	if c.out.reserved.Load() == 0 {
		return 0
	}
	return int(c.out.reserved.Swap(0))
}

// Reserve lends n bytes to fill and commit.
func (c *Conn) Reserve(n int) ([]byte, error) {
	c.out.Lock()
	defer c.out.Unlock()
	c.endLoan()
	if err := checkLoan(n); err != nil {
		return nil, err
	}
	if c.closed.Load() {
		return nil, net.ErrClosed
	}
	c.out.buffer = grow(c.out.buffer, n)
	c.out.reserved.Store(int64(n))
	return c.out.buffer[:n:n], nil
}

// Commit writes the first n reserved bytes.
func (c *Conn) Commit(n int) error {
	c.out.Lock()
	defer c.out.Unlock()
	reserved := c.endLoan()
	if c.closed.Load() {
		return net.ErrClosed
	}
	if n < 0 || n > reserved {
		return reason.Commit(n, reserved)
	}
	if n == 0 {
		return nil
	}
	_, err := c.Write(c.out.buffer[:n])
	return err
}

// ReadFrom is as for [net.TCPConn], and keeps its use of sendfile and splice.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	c.endLoan()
	n, err := c.TCPConn.ReadFrom(r)
	c.written.Add(uint64(n))
	return n, err
}

// WriteTo is as for [net.TCPConn].
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	return c.copyWith(w, func(socket *net.TCPConn) (int64, error) { return io.Copy(w, socket) })
}

// Splice copies from c to dst inside the kernel.
func (c *Conn) Splice(dst *Conn) (int64, error) {
	return c.copyWith(dst, func(socket *net.TCPConn) (int64, error) { return dst.ReadFrom(socket) })
}

// copyWith writes what is buffered to w, and leaves the rest to copyRest.
func (c *Conn) copyWith(w io.Writer, copyRest func(*net.TCPConn) (int64, error)) (int64, error) {
	first, err := c.flush(w)
	if err != nil {
		return int64(first), err
	}
	rest, err := copyRest(c.TCPConn)
	c.read.Add(uint64(rest))
	return int64(first) + rest, err
}

func (c *Conn) flush(w io.Writer) (int, error) {
	c.in.Lock()
	defer c.in.Unlock()
	need := 0
	if c.in.late != nil {
		need = 1
	}
	if err := c.fill(need); err != nil && err != io.EOF {
		return 0, err
	}
	if len(c.in.unread) == 0 {
		return 0, nil
	}
	n, err := w.Write(c.in.unread)
	n = min(max(n, 0), len(c.in.unread))
	if c.consume(n); err == nil && len(c.in.unread) > 0 {
		err = io.ErrShortWrite
	}
	return n, err
}

// Close is as for [net.Conn]. Buffered bytes count as unread, and so cause a reset.
func (c *Conn) Close() error {
	// A late proof left in the kernel would cause one too, and lose what is
	// still to be sent. A call that has the lock is reading it already.
	if c.mayBeLate && c.in.TryLock() {
		defer c.in.Unlock()
		if c.in.late != nil && c.CloseRead() == nil && c.SetReadDeadline(time.Time{}) == nil {
			_ = c.fill(1) // after CloseRead it cannot wait
		}
	}
	if !c.closed.Swap(true) && c.buffered.Load() > 0 {
		_ = c.SetLinger(0) // at worst the peer sees a clean end
	}
	return c.TCPConn.Close()
}

// MaxLoanSize returns [MaxLoan].
func (c *Conn) MaxLoanSize() int { return MaxLoan }

// Bytes returns how many bytes have been read and written.
func (c *Conn) Bytes() (read, written uint64) { return c.read.Load(), c.written.Load() }

// Waits returns zeros: the kernel does the waiting.
func (c *Conn) Waits() (stalls, sleeps uint64) { return 0, 0 }
