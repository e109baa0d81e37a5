package transport

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A Listener accepts connections on every link. Its methods may be called
// concurrently.
type Listener struct {
	settings *settings
	address  net.Addr
	socket   *net.TCPListener // nil for a socket path
	queue    *acceptQueue
	fallback []*LinkError
	fast     []io.Closer
	// divert takes a TCP connection that belongs to a faster link's handshake.
	divert func(*net.TCPConn) bool

	accepting sync.WaitGroup
	stopOnce  sync.Once
	closed    atomic.Bool
}

func failedListener(socket *net.TCPListener, err error) *Listener {
	l := &Listener{settings: &settings{network: "tcp"}, address: &net.TCPAddr{}, socket: socket, queue: newAcceptQueue(0, 0)}
	if socket != nil {
		l.address = socket.Addr()
	}
	l.queue.close(err)
	return l
}

// start serves a TCP socket. It fails only if that leaves no link at all.
func (l *Listener) start(socket *net.TCPListener) error {
	l.socket, l.address = socket, socket.Addr()
	_ = socket.SetDeadline(time.Time{}) // the queue keeps the deadline; a closed socket shows in Accept
	l.addFastLinks()
	if !l.settings.allowed[LinkTCP] {
		if len(l.fast) == 0 {
			return l.settings.noLink(l.fallback)
		}
		l.queue.expect(1) // plain clients must be turned away even with no Accept waiting
	}
	if log := logger.Load(); log != nil {
		logFallbacks(log, l.address.String(), l.fallback)
	}
	l.accepting.Go(l.acceptTCP)
	return nil
}

// noLink returns the failures of the links that were allowed.
func (s *settings) noLink(failures []*LinkError) error {
	var tried []*LinkError
	for _, f := range failures {
		if s.allowed[f.Link] {
			tried = append(tried, f)
		}
	}
	return joinLinkErrors(tried)
}

// acceptTCP takes connections from the kernel only as they are wanted, so that
// the rest wait in its backlog and cost this process nothing.
func (l *Listener) acceptTCP() {
	for l.queue.awaitDemand() {
		socket, err := l.socket.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed): // perhaps by whoever made the socket
			l.stop()
			return
		case err != nil:
			if !l.queue.fail(err) {
				time.Sleep(10 * time.Millisecond)
			}
		case l.divert != nil && l.divert(socket):
		default:
			l.deliverTCP(socket)
		}
	}
}

func (l *Listener) deliverTCP(socket *net.TCPConn) {
	e := tcpEndpoint(socket, nil)
	if l.settings.allowed[LinkTCP] {
		l.queue.push(e)
	} else {
		e.reset()
	}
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
	e, err := l.queue.pop()
	if err != nil {
		return nil, l.opError("accept", err)
	}
	return e.open(l.settings.network), nil
}

func (l *Listener) opError(op string, err error) error {
	if _, wrapped := err.(*net.OpError); wrapped || err == nil { //nolint:errorlint // only the outermost form matters
		return err
	}
	return &net.OpError{Op: op, Net: l.settings.network, Addr: l.address, Err: err}
}

// Close stops listening, wakes blocked Accepts and resets the connections that
// were not accepted yet. Accepted ones are unaffected.
func (l *Listener) Close() error {
	if l.closed.Swap(true) {
		return l.opError("close", net.ErrClosed)
	}
	var err error
	if l.socket != nil {
		err = l.socket.Close()
	}
	l.stop()
	l.accepting.Wait()
	return err
}

func (l *Listener) stop() {
	l.stopOnce.Do(func() {
		waiting := l.queue.close(net.ErrClosed)
		for _, link := range l.fast {
			_ = link.Close() // only a second Close fails
		}
		for _, e := range waiting {
			e.reset()
		}
	})
}

// Addr returns a [*net.TCPAddr], or a [*net.UnixAddr] for a socket path.
func (l *Listener) Addr() net.Addr { return l.address }

// SetDeadline sets the deadline of pending and future Accepts; zero means none.
func (l *Listener) SetDeadline(t time.Time) error { return l.opError("set", l.queue.setDeadline(t)) }

// SyscallConn gives access to the TCP socket, as for [net.TCPListener].
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	if l.socket == nil {
		return nil, l.opError("raw-control", invalid("a listener on a path has no TCP socket", "listen on a host and port"))
	}
	return l.socket.SyscallConn()
}

// Fallback says why the listener does not offer every link. It joins one
// [*LinkError] for each that is missing, or is nil.
func (l *Listener) Fallback() error { return joinLinkErrors(l.fallback) }
