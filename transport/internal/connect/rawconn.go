//go:build linux

package connect

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/shared"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/watch"
)

// mirrorSize is the most bytes that a stand-in descriptor shows at once.
const mirrorSize = 32 << 10

// A rawConn implements [syscall.RawConn] on every link.
type rawConn struct{ conn *Conn }

// SyscallConn returns the connection's raw form.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return rawConn{c}, nil }

func (r rawConn) Control(f func(fd uintptr)) error {
	if r.conn.Socket != nil {
		r.conn.OwnSocket()
		return newSocket(r.conn.Socket).raw.Control(f)
	}
	if r.conn.IsClosed() {
		return net.ErrClosed
	}
	pair, err := newPair()
	if err != nil {
		return err
	}
	defer pair.Close()
	f(uintptr(pair[0]))
	return nil
}

func (r rawConn) Write(f func(fd uintptr) bool) error {
	if r.conn.IsClosed() {
		return net.ErrClosed
	}
	if !r.conn.IsPlain() {
		return ErrNotPlain
	}
	_, _, err := r.conn.WriteDirect(func() (int64, error) { return 0, newSocket(r.conn.Socket).raw.Write(f) })
	return err
}

// Read gives f the socket if that carries exactly the stream. Otherwise f gets a
// stand-in on which a read finds what a Read would: nothing, bytes, the end or a
// reset. Bytes that f takes from it are consumed from the stream.
func (r rawConn) Read(f func(fd uintptr) bool) error {
	if r.conn.IsPlain() {
		if _, ok, err := r.conn.ReadPlain(func(tcp *net.TCPConn) (int64, error) { return 0, newSocket(tcp).raw.Read(f) }); ok {
			return err
		}
	}
	for wait := false; ; wait = true {
		var done, declined bool
		var failure error
		if err := r.conn.Inspect(mirrorSize, wait, func(ready []byte, end error) (taken int) {
			taken, failure = mirror(ready, end, func(fd uintptr) { done = f(fd) })
			declined = taken == 0 && (len(ready) > 0 || end != nil)
			return taken
		}); err != nil {
			return err
		}
		if done || failure != nil {
			return failure
		}
		if declined { // f waits for something more, and a stream has no event for that
			time.Sleep(time.Millisecond)
		}
	}
}

type socketPair [2]int

func newPair() (socketPair, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return pair, reason.Syscall("socketpair", err)
	}
	return pair, nil
}

func (p socketPair) Close() error { return errors.Join(unix.Close(p[0]), unix.Close(p[1])) }

// idlePair stands in for every healthy, idle connection. Pools check one at each use.
var idlePair = shared.Resource[socketPair]{Open: newPair}

// mirror calls f with a descriptor that holds the bytes, or else the end, and returns how many f has read.
func mirror(ready []byte, end error, f func(fd uintptr)) (taken int, err error) {
	if len(ready) == 0 && end == nil {
		pair, err := idlePair.Acquire()
		if err != nil {
			return 0, err
		}
		defer idlePair.Release()
		f(uintptr(pair[0]))
		return 0, nil
	}
	pair, err := newPair()
	if err != nil {
		return 0, err
	}
	defer unix.Close(pair[0])
	if len(ready) == 0 {
		if end != io.EOF { // a socket that is closed with a byte unread resets its peer
			_, _ = unix.Write(pair[0], []byte{0})
		}
		_ = unix.Close(pair[1])
		f(uintptr(pair[0]))
		return 0, nil
	}
	defer unix.Close(pair[1])
	shown, err := unix.Write(pair[1], ready)
	if err != nil {
		return 0, reason.Syscall("write", err)
	}
	f(uintptr(pair[0]))
	left, err := unix.IoctlGetInt(pair[0], unix.SIOCINQ)
	return shown - left, err
}

// AwaitBytes waits until a socket has bytes or has ended, and returns how many it has.
func AwaitBytes(c syscall.Conn) (int64, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	var n int
	err = raw.Read(func(fd uintptr) bool {
		if n, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ); n > 0 {
			return true
		}
		ended, _ := watch.State(raw)
		return ended
	})
	return int64(n), err
}
