//go:build linux

package shm

import (
	"container/list"
	"errors"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// maxSilent bounds the clients that have connected but not said hello. One
	// more pushes out the oldest, so they cannot keep a good client waiting.
	maxSilent = 128
	// helloTimeout is how long such a client may stay.
	helloTimeout = 10 * time.Second
	// retryPause is the wait after accept has failed for lack of resources.
	retryPause = 20 * time.Millisecond
)

// A Queue takes a listener's new connections.
type Queue interface {
	// Admit reserves a place for rings of that size, if there is one, until Withdraw.
	Admit(size int) bool
	Withdraw(size int)
	// Deliver hands over a connection, whose owner calls release when it is closed.
	Deliver(c *Conn, release func())
}

// A Listener accepts shared-memory connections in the background.
type Listener struct {
	socket  socket
	address netip.AddrPort // invalid for a path
	path    string         // a file to remove at Close
	options Options
	queue   Queue
	running sync.WaitGroup

	mu     sync.Mutex
	silent list.List // of socket, oldest first
}

// Listen adds shared memory to the listening TCP socket with the given
// descriptor and address.
func Listen(tcp int, address netip.AddrPort, o Options, q Queue) (*Listener, error) {
	var st unix.Stat_t
	if err := unix.Fstat(tcp, &st); err != nil {
		return nil, reason.Syscall("fstat", err)
	}
	name := rendezvous(uint32(st.Ino))
	l, err := listen(&Listener{address: address, options: o, queue: q}, name)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, reason.New(reason.Untrusted, "another listener holds the socket name %s: %w (wrap a listening socket only once)", name, err)
	}
	return l, err
}

// ListenPath listens on a socket path.
func ListenPath(path string, o Options, q Queue) (*Listener, error) {
	if err := checkPath(path); err != nil {
		return nil, err
	}
	l := &Listener{options: o, queue: q}
	if path[0] != '@' {
		l.path = path
	}
	l, err := listen(l, path)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, reason.New(reason.Failed, "%w (stop the other listener, or remove the file if it is left over)", err)
	}
	return l, err
}

func listen(l *Listener, name string) (*Listener, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		return nil, errors.Join(reason.Syscall("bind", err), unix.Close(fd))
	}
	if err = unix.Listen(fd, 1<<16); err != nil {
		err = errors.Join(reason.Syscall("listen", err), unix.Close(fd))
	} else {
		l.socket, err = adopt(fd)
	}
	if err != nil {
		l.unlink()
		return nil, err
	}
	l.running.Go(l.serve)
	return l, nil
}

func (l *Listener) unlink() {
	if l.path != "" {
		_ = os.Remove(l.path) // someone else may have
	}
}

// Close stops the listener; nothing is delivered after it returns.
func (l *Listener) Close() error {
	l.unlink()
	err := l.socket.file.Close()
	l.running.Wait()
	return err
}

func (l *Listener) serve() {
	defer l.evict(0)
	for {
		var fd int
		var acceptErr error
		if l.socket.raw.Read(func(listening uintptr) bool {
			fd, _, acceptErr = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(acceptErr, unix.EAGAIN)
		}) != nil {
			return
		}
		if acceptErr != nil {
			time.Sleep(retryPause) // meanwhile dialers time out and use TCP
			continue
		}
		sock, err := adopt(fd)
		if err != nil {
			continue
		}
		if m, ok := receive(fd); ok {
			l.answer(sock, m)
		} else {
			l.await(sock)
		}
	}
}

// await waits, off the accepting goroutine, for a hello that has not come yet.
func (l *Listener) await(sock socket) {
	l.evict(maxSilent - 1)
	_ = sock.file.SetReadDeadline(time.Now().Add(helloTimeout))
	l.mu.Lock()
	entry := l.silent.PushBack(sock)
	l.mu.Unlock()
	l.running.Go(func() {
		var m message
		err := sock.raw.Read(func(fd uintptr) (ok bool) {
			m, ok = receive(int(fd))
			return ok
		})
		l.mu.Lock()
		l.silent.Remove(entry)
		l.mu.Unlock()
		if err != nil {
			_ = sock.file.Close()
			return
		}
		_ = sock.file.SetReadDeadline(time.Time{})
		l.answer(sock, m)
	})
}

// evict sends the oldest silent clients away, until keep are left.
func (l *Listener) evict(keep int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.silent.Len() > keep {
		if sock, ok := l.silent.Remove(l.silent.Front()).(socket); ok {
			_ = sock.file.SetReadDeadline(longAgo)
		}
	}
}

// A message is a client's first: its bytes and descriptors.
type message struct {
	bytes     []byte
	fds       []int
	truncated bool // a descriptor did not fit in the process or the buffer
}

// receive reports false if there is no message yet. An honest hello comes whole.
func receive(fd int) (message, bool) {
	b, control := make([]byte, helloSize), make([]byte, unix.CmsgSpace(4))
	n, controlLen, flags, _, err := unix.Recvmsg(fd, b, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return message{}, !errors.Is(err, unix.EAGAIN)
	}
	m := message{bytes: b[:n], truncated: flags&unix.MSG_CTRUNC != 0}
	parts, _ := unix.ParseSocketControlMessage(control[:controlLen])
	for _, part := range parts {
		fds, _ := unix.ParseUnixRights(&part)
		m.fds = append(m.fds, fds...)
	}
	return m, true
}

// answer accepts or refuses a client, and takes over its socket and descriptors.
func (l *Listener) answer(sock socket, m message) {
	file, h, v := l.examine(m)
	if v == accepted {
		if v = l.admit(sock, file, h); v == accepted {
			return
		}
	}
	send(sock, v)
	_ = sock.file.Close()
}

func send(sock socket, v verdict) {
	// The application may have closed the connection already; the dialer then
	// wakes on the hang-up, and goes by the claim.
	_ = sock.raw.Control(func(fd uintptr) { _ = unix.Send(int(fd), v.encode(), unix.MSG_NOSIGNAL) })
}

// examine checks a hello and its file.
func (l *Listener) examine(m message) (*mmap.File, hello, verdict) {
	h, v := parseHello(m.bytes)
	switch {
	case v != accepted:
	case m.truncated && len(m.fds) == 0:
		v = refusedResources
	case len(m.fds) != 1:
		v = refusedMalformed
	case !l.serves(h):
		v = refusedAddress
	}
	if v != accepted {
		for _, fd := range m.fds {
			_ = unix.Close(fd)
		}
		return nil, h, v
	}
	file, err := mmap.AdoptFile(m.fds[0])
	if err != nil {
		return nil, h, refusedMalformed
	}
	if file.Size() != h.fileSize() {
		_ = file.Close()
		return nil, h, refusedMalformed
	}
	return file, h, accepted
}

// serves reports whether a TCP connection with the hello's addresses could
// have come from this host to this listener. Servers trust RemoteAddr.
func (l *Listener) serves(h hello) bool {
	if !l.address.IsValid() {
		return h.from == loopback && h.to == netip.AddrPortFrom(loopback, 0)
	}
	bound, to := l.address.Addr(), h.to.Addr()
	matches := bound == to || bound.IsUnspecified() && (bound.Is6() || to.Is4())
	return matches && h.to.Port() == l.address.Port() && h.from.Is4() == to.Is4() && isLocal(h.from) && isLocal(to)
}

func isLocal(ip netip.Addr) bool {
	r, err := hostnet.RouteTo(ip)
	return err == nil && r.Local && !ip.IsUnspecified()
}

// admit finds room for a connection and accepts it. It closes the file, and
// takes over the socket unless it refuses.
func (l *Listener) admit(sock socket, file *mmap.File, h hello) verdict {
	if !l.queue.Admit(2 * h.ring) {
		_ = file.Close()
		return refusedBacklog
	}
	seg, err := mapSegment(file, h.geometry)
	_ = file.Close()
	if err == nil {
		if err = l.accept(sock, seg, h); err != nil {
			_ = seg.mapping.Close()
		}
	}
	if l.queue.Withdraw(2 * h.ring); err != nil {
		return refusedResources
	}
	send(sock, accepted)
	return accepted
}

// accept claims the segment. Unless it fails, it takes over that and the socket.
func (l *Listener) accept(sock socket, seg *segment, h hello) error {
	port, ok := ports.take()
	if !ok {
		return unix.EADDRNOTAVAIL
	}
	release := func() { ports.give(port) }
	s, err := open(seg, listener, sock, l.options)
	if err == nil && seg.claim().CompareAndSwap(claimPending, claimAccepted|uint32(port)) {
		l.queue.Deliver(&Conn{Stream: s, Local: h.to, Remote: netip.AddrPortFrom(h.from, port)}, release)
		return nil
	}
	if release(); err == nil {
		_ = s.Close() // the dialer has given up
	}
	return err
}
