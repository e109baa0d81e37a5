//go:build linux

package shm

import (
	"container/list"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// HelloSize is the size of a dialer's first message, in every version.
	HelloSize = 64
	// maxSilent bounds the clients that have connected but not said hello. One
	// more pushes out the oldest, so they cannot keep a good client waiting.
	maxSilent = 128
	// helloTimeout is how long such a client may stay.
	helloTimeout = 10 * time.Second
	// retryPause is the wait after accept has failed for lack of resources.
	retryPause = 20 * time.Millisecond
)

// A Caller is a client that has said hello. Its handler owns the socket and the descriptors.
type Caller struct {
	*Socket
	Hello     []byte
	fds       []int
	truncated bool // a descriptor did not fit in the process or the buffer
}

// ErrBadFile means that a hello did not come with exactly the file that it describes.
var ErrBadFile = errors.New("the hello did not come with a sealed memory file of its size")

// Open makes the listener's end of a lane from the caller's file, which must
// have the geometry's size. If it succeeds, the lane has the socket.
func (c *Caller) Open(g Geometry, o link.Options) (*link.Lane, error) {
	file, err := c.takeFile(g)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	seg, err := mapSegment(file, g)
	if err != nil {
		return nil, err
	}
	return open(seg, listener, c.Socket, o)
}

func (c *Caller) takeFile(g Geometry) (*mmap.File, error) {
	switch {
	case c.truncated && len(c.fds) == 0:
		return nil, reason.Syscall("recvmsg", unix.EMFILE)
	case len(c.fds) != 1:
		return nil, ErrBadFile
	}
	file, err := mmap.AdoptFile(c.fds[0])
	if c.fds = nil; err != nil {
		return nil, ErrBadFile
	}
	if file.Size() != g.FileSize() {
		_ = file.Close()
		return nil, ErrBadFile
	}
	return file, nil
}

// Dismiss sends a refusal and releases all that the caller brought.
func (c *Caller) Dismiss(answer []byte) {
	c.Answer(answer)
	c.Close()
	for _, fd := range c.fds {
		_ = unix.Close(fd)
	}
	c.fds = nil
}

// A Server accepts clients on a Unix socket in the background.
type Server struct {
	socket  *Socket
	handle  func(*Caller)
	unlink  func() // removes the socket's file; may be nil
	running sync.WaitGroup

	mu     sync.Mutex
	silent list.List // of *Socket, oldest first
}

// Serve listens on an abstract name, which begins with "@". Calls of handle must be brief.
func Serve(name string, handle func(*Caller)) (*Server, error) {
	sock, err := listen(name)
	if err != nil {
		return nil, err
	}
	return serve(sock, nil, handle), nil
}

func listen(name string) (*Socket, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		return nil, errors.Join(reason.Syscall("bind", err), unix.Close(fd))
	}
	if err := unix.Listen(fd, 1<<16); err != nil {
		return nil, errors.Join(reason.Syscall("listen", err), unix.Close(fd))
	}
	return adopt(fd)
}

func serve(sock *Socket, unlink func(), handle func(*Caller)) *Server {
	s := &Server{socket: sock, handle: handle, unlink: unlink}
	s.running.Go(s.accept)
	return s
}

// Close stops the server. No handler begins after it has returned.
func (s *Server) Close() error {
	if s.unlink != nil {
		s.unlink()
	}
	s.socket.Close()
	s.running.Wait()
	return nil
}

func (s *Server) accept() {
	defer s.evict(0)
	for {
		var fd int
		var acceptErr error
		if s.socket.raw.Read(func(listening uintptr) bool {
			fd, _, acceptErr = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(acceptErr, unix.EAGAIN)
		}) != nil {
			return
		}
		if acceptErr != nil {
			time.Sleep(retryPause) // meanwhile connections stay on TCP
			continue
		}
		sock, err := adopt(fd)
		if err != nil {
			continue
		}
		sock.dir, sock.inode = s.socket.dir, s.socket.inode
		if c := (&Caller{Socket: sock}); c.receive(uintptr(fd)) {
			s.handle(c)
		} else {
			s.await(c)
		}
	}
}

// await waits, off the accepting goroutine, for a hello that has not come yet.
func (s *Server) await(c *Caller) {
	s.evict(maxSilent - 1)
	_ = c.file.SetReadDeadline(time.Now().Add(helloTimeout))
	s.mu.Lock()
	entry := s.silent.PushBack(c.Socket)
	s.mu.Unlock()
	s.running.Go(func() {
		err := c.raw.Read(c.receive)
		s.mu.Lock()
		s.silent.Remove(entry)
		s.mu.Unlock()
		if err != nil {
			c.Close()
			return
		}
		_ = c.file.SetReadDeadline(time.Time{})
		s.handle(c)
	})
}

// evict sends the oldest silent clients away, until keep are left.
func (s *Server) evict(keep int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.silent.Len() > keep {
		if sock, ok := s.silent.Remove(s.silent.Front()).(*Socket); ok {
			_ = sock.file.SetReadDeadline(longAgo)
		}
	}
}

// receive reports false if there is no message yet. An honest hello comes whole.
func (c *Caller) receive(fd uintptr) bool {
	b, control := make([]byte, HelloSize), make([]byte, unix.CmsgSpace(4))
	n, controlLen, flags, _, err := unix.Recvmsg(int(fd), b, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return !errors.Is(err, unix.EAGAIN)
	}
	c.Hello, c.truncated = b[:n], flags&unix.MSG_CTRUNC != 0
	parts, _ := unix.ParseSocketControlMessage(control[:controlLen])
	for _, part := range parts {
		fds, _ := unix.ParseUnixRights(&part)
		c.fds = append(c.fds, fds...)
	}
	return true
}
