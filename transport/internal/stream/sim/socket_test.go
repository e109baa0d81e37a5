package sim

import (
	"bytes"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

// A socket is one end of a TCP connection. It implements stream.Socket.
type socket struct {
	w    *world
	end  *end
	peer *socket

	unsent, received []byte
	wire             []func()
	sending          bool // a segment is on its way
	shut             bool // a FIN follows unsent
	finAcked         bool
	gotFIN           bool
	dead             bool  // reset, by either end
	pending          error // which the next call gets, once
	lingerZero       bool

	orphan   bool // the kernel has closed it
	released bool // the stream has
	expired  [2]bool
	watcher  *func()
}

func (s *socket) Read(p []byte) (int, error)    { return s.read(p, true) }
func (s *socket) TryRead(p []byte) (int, error) { return s.read(p, false) }

func (s *socket) read(p []byte, wait bool) (int, error) {
	s.w.enter()
	defer s.w.leave()
	for ; ; s.w.changed.Wait() {
		switch {
		case s.orphan:
			return 0, net.ErrClosed
		case wait && s.expired[0]:
			return 0, os.ErrDeadlineExceeded
		case len(s.received) > 0:
			n := copy(p, s.received)
			s.received = s.received[n:]
			s.peer.transmit()
			return n, nil
		case s.gotFIN:
			return 0, io.EOF
		case s.dead:
			return 0, s.takeError(io.EOF)
		case !wait:
			return 0, nil
		}
	}
}

func (s *socket) takeError(otherwise error) (err error) {
	if err, s.pending = s.pending, nil; err == nil {
		return otherwise
	}
	return err
}

func (s *socket) Write(p []byte) (n int, err error) {
	s.w.enter()
	defer s.w.leave()
	for ; ; s.w.changed.Wait() {
		switch {
		case s.orphan:
			return n, net.ErrClosed
		case s.expired[1]:
			return n, os.ErrDeadlineExceeded
		case s.dead || s.shut:
			return n, s.takeError(syscall.EPIPE)
		}
		if room := min(len(p)-n, s.w.buffer-len(s.unsent)); room > 0 {
			s.end.logf("socket takes %d bytes", room)
			s.unsent = append(s.unsent, p[n:n+room]...)
			n += room
			s.transmit()
		}
		if n == len(p) {
			return n, nil
		}
	}
}

func (s *socket) WriteBuffers(v *net.Buffers) (int64, error) {
	all := bytes.Join(*v, nil)
	n, err := s.Write(all)
	*v = net.Buffers{all[n:]}
	return int64(n), err
}

// transmit sends the next segment, if there is one and the peer's window is open.
func (s *socket) transmit() {
	w, peer := s.w, s.peer
	n := min(len(s.unsent), w.buffer-len(peer.received))
	fin := s.shut && !s.finAcked && n == len(s.unsent)
	if s.sending || s.dead || n == 0 && !fin {
		return
	}
	if n > 1 && w.oneIn(4) {
		n, fin = 1+w.rand.IntN(min(n-1, 12)), false
	}
	segment := s.unsent[:n]
	s.sending = true
	s.send(func() {
		switch s.sending = false; {
		case peer.dead:
			return
		case peer.orphan && n > 0:
			peer.reset("data has reached its closed socket")
			return
		}
		peer.received, s.unsent = append(peer.received, segment...), s.unsent[min(n, len(s.unsent)):]
		if fin {
			s.end.logf("FIN arrives")
			s.finAcked, peer.gotFIN = true, true
		}
		peer.tellWatcher()
		s.transmit()
	})
}

// send puts a segment on the wire, which keeps them in order.
func (s *socket) send(arrive func()) {
	s.wire = append(s.wire, arrive)
	s.w.after(s.w.hop(), func() {
		next := s.wire[0]
		s.wire = s.wire[1:]
		next()
	})
}

// reset sends an RST, and discards what this end has not sent.
func (s *socket) reset(why string) {
	if s.dead {
		return
	}
	s.end.logf("sends RST, with %d bytes unacknowledged: %s", len(s.unsent), why)
	s.dead, s.unsent, s.received = true, nil, nil
	s.send(func() {
		if peer := s.peer; !peer.dead {
			if peer.dead, peer.unsent, peer.pending = true, nil, syscall.ECONNRESET; peer.gotFIN {
				peer.pending = syscall.EPIPE
			}
			peer.tellWatcher()
		}
	})
}

// drop is the kernel's part of a close, or of an exit.
func (s *socket) drop() {
	switch {
	case s.orphan:
	case len(s.received) > 0:
		s.reset("it has closed with bytes unread")
	case s.lingerZero:
		s.reset("its linger is 0")
	default:
		s.end.logf("socket closes")
		s.shutdown()
	}
	s.orphan = true
}

// control runs f unless the socket is closed.
func (s *socket) control(f func()) error {
	s.w.enter()
	defer s.w.leave()
	if s.orphan {
		return net.ErrClosed
	}
	f()
	return nil
}

func (s *socket) Close() error {
	s.w.enter()
	defer s.w.leave()
	s.drop()
	s.released = true
	return nil
}

func (s *socket) CloseWrite() error {
	return s.control(func() {
		s.end.logf("socket is shut down")
		s.shutdown()
	})
}

func (s *socket) shutdown() {
	s.shut = true
	s.transmit()
}

func (s *socket) SetReadDeadline(t time.Time) error {
	return s.control(func() { s.expired[0] = !t.IsZero() })
}

func (s *socket) SetWriteDeadline(t time.Time) error {
	return s.control(func() { s.expired[1] = !t.IsZero() })
}

func (s *socket) SetLinger(seconds int) error {
	return s.control(func() { s.lingerZero = seconds == 0 })
}

func (s *socket) Abort() {
	_ = s.control(func() {
		s.reset("it has aborted")
		s.pending = syscall.ECONNRESET
		s.tellWatcher()
	})
}

func (s *socket) Unacknowledged() (n int) {
	_ = s.control(func() {
		if n = len(s.unsent); s.shut && !s.finAcked && !s.dead {
			n++
		}
	})
	return n
}

func (s *socket) Watch(f func()) (stop func(), err error) {
	err = s.control(func() {
		if s.watcher != nil {
			s.w.failf("%s watches its socket twice", s.end.name)
		}
		s.watcher = &f
		s.tellWatcher()
	})
	if err != nil {
		return nil, err
	}
	return func() {
		s.w.enter()
		defer s.w.leave()
		if s.watcher == &f {
			s.watcher = nil
		}
	}, nil
}

func (s *socket) tellWatcher() {
	if f := s.watcher; f != nil && (len(s.received) > 0 || s.gotFIN || s.dead) {
		s.watcher = nil
		go (*f)()
	}
}

func (*socket) Plain() *net.TCPConn        { return nil }
func (*socket) GreetingDue() time.Duration { return 0 }
