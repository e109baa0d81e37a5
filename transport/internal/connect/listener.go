package connect

import (
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Backlog bounds the connections that a listener holds before Accept has them.
type Backlog struct{ Conns, Bytes int }

// A Listener accepts connections on every link.
//
// It takes a connection from the kernel only for an Accept that is waiting, since
// the socket may be shared or handed over. The exceptions are those that
// [acceptQueue.expect] announces.
type Listener struct {
	*Settings
	fastLinks
	socket *net.TCPListener // nil for a socket path
	queue  *acceptQueue
	first  Failures    // at the start
	shared atomic.Bool // another process may accept on the port

	running sync.WaitGroup
	stop    func()
}

func newListener(s *Settings, b Backlog, socket *net.TCPListener) *Listener {
	l := &Listener{Settings: s, socket: socket}
	l.queue = newAcceptQueue(b, socket, func() { l.running.Go(l.acceptAhead) })
	l.stop = sync.OnceFunc(func() {
		waiting := l.queue.close()
		l.closeFastLinks()
		for _, c := range waiting {
			c.reset()
		}
	})
	return l
}

// Listen serves a TCP socket. It fails only if that leaves no link at all, and
// the socket then remains the caller's.
func Listen(s *Settings, b Backlog, socket *net.TCPListener) (*Listener, error) {
	l := newListener(s, b, socket)
	var err error
	if l.first, err = l.addFastLinks(); err != nil {
		return nil, err
	}
	if log := logger.Load(); log != nil {
		logFailures(log, socket.Addr().String(), l.first)
	}
	if s.required() {
		l.queue.expect(1) // plain clients must be turned away even with no Accept waiting
	}
	return l, nil
}

// Share notes that another process may have the socket.
func (l *Listener) Share() { l.shared.Store(true) }

// Accept waits for the next connection.
func (l *Listener) Accept() (*Conn, error) {
	for {
		c, err := l.queue.popOrTakeTurn()
		if c != nil || err != nil {
			return c, err
		}
		if c, err = l.acceptOnce(); c != nil || err != nil {
			return c, err
		}
	}
}

// acceptOnce uses a turn at the socket. It returns nothing if it was interrupted,
// or if the connection is not ready for Accept.
func (l *Listener) acceptOnce() (*Conn, error) {
	tcp, err := l.socket.AcceptTCP()
	l.queue.endTurn()
	switch {
	case err == nil:
		return l.adopt(tcp), nil
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, syscall.EMFILE) && makeRoom():
		return nil, nil
	case errors.Is(err, net.ErrClosed): // perhaps by whoever made the socket
		l.stop()
	}
	return nil, err
}

func (l *Listener) acceptAhead() {
	for l.queue.takeTurnAhead() {
		if c, err := l.acceptOnce(); c != nil {
			l.queue.push(c)
		} else if err != nil {
			l.queue.fail(err)
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// SetDeadline sets the deadline of pending and future Accepts.
func (l *Listener) SetDeadline(t time.Time) error { return l.queue.setDeadline(t) }

// Close stops listening, and resets the connections that this process holds
// and has not accepted. Those in the kernel's queue stay for whoever shares the socket.
func (l *Listener) Close() (err error) {
	if l.socket != nil {
		err = l.socket.Close()
	}
	l.stop()
	l.running.Wait()
	return err
}
