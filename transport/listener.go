package transport

import (
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/connect"
)

// A Listener accepts connections on every link. Its methods may be called
// concurrently. Its socket may be shared with other processes, or handed over to one.
type Listener struct {
	inner   *connect.Listener // nil if failure is set
	failure error
	network string
	address net.Addr
	socket  *net.TCPListener // nil for a socket path
	release func()           // may be nil
	closed  atomic.Bool
}

func newListener(inner *connect.Listener, socket *net.TCPListener, address net.Addr) *Listener {
	return &Listener{inner: inner, network: inner.Network, address: address, socket: socket, release: keepInspectable()}
}

func failedListener(socket *net.TCPListener, err error) *Listener {
	l := &Listener{failure: err, network: "tcp", address: &net.TCPAddr{}, socket: socket}
	if socket != nil {
		l.address = socket.Addr()
	}
	return l
}

// Accept waits for the next connection, which is a [*Conn].
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn is Accept with a precise type.
func (l *Listener) AcceptConn() (*Conn, error) {
	if l.failure != nil {
		return nil, l.failed("accept")
	}
	c, err := l.inner.Accept()
	if err != nil {
		return nil, l.opError("accept", err)
	}
	return newConn(c, l.network), nil
}

func (l *Listener) failed(op string) error {
	if l.closed.Load() {
		return l.opError(op, net.ErrClosed)
	}
	return l.opError(op, l.failure)
}

func (l *Listener) opError(op string, err error) error {
	if _, wrapped := err.(*net.OpError); wrapped || err == nil { //nolint:errorlint // only the outermost form matters
		return err
	}
	return &net.OpError{Op: op, Net: l.network, Addr: l.address, Err: err}
}

// Close stops listening and wakes blocked Accepts, which return [net.ErrClosed].
// Accepted connections are unaffected. Those that wait in the kernel's queue stay
// there if another process has the socket too, and are otherwise reset.
func (l *Listener) Close() error {
	switch {
	case l.closed.Swap(true):
		return l.opError("close", net.ErrClosed)
	case l.inner != nil:
		if l.release != nil {
			defer l.release()
		}
		return l.inner.Close()
	case l.socket != nil:
		return l.socket.Close()
	}
	return nil
}

// Addr returns a [*net.TCPAddr], or a [*net.UnixAddr] for a socket path.
func (l *Listener) Addr() net.Addr { return l.address }

// SetDeadline sets the deadline of pending and future Accepts. The zero time means none.
func (l *Listener) SetDeadline(t time.Time) error {
	if l.failure != nil {
		return l.failed("set")
	}
	return l.opError("set", l.inner.SetDeadline(t))
}

var errPathListener = invalid("a listener on a path has no TCP socket", "listen on a host and port")

// SyscallConn gives access to the listening TCP socket. Only its Control method works.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	if l.socket == nil {
		return nil, l.opError("raw-control", errPathListener)
	}
	return l.socket.SyscallConn()
}

// File returns a copy of the listening TCP socket, to pass to another process,
// which gives it to [FileListener]. The caller must close the copy.
func (l *Listener) File() (*os.File, error) {
	if l.socket == nil {
		return nil, l.opError("file", errPathListener)
	}
	if l.inner != nil {
		l.inner.Share()
	}
	return l.socket.File()
}

// Fallback says why the listener does not offer every link at present. It joins
// one [*LinkError] for each that is missing, or is nil. The first call in a
// process may wait for the self-test of an RDMA device.
func (l *Listener) Fallback() error {
	if l.inner == nil {
		return nil
	}
	return joinLinkErrors(linkErrors(l.inner.Failures()))
}
