//go:build linux

package shm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/handover"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

var (
	errNoFile   = fmt.Errorf("the peer named a descriptor that it did not send (it is faulty or hostile): %w", unix.EPROTO)
	errTooMany  = fmt.Errorf("the peer sent more descriptors than it may (it is faulty or hostile): %w", unix.EPROTO)
	errFileLost = fmt.Errorf("a descriptor from the peer could not be received: %w (raise ulimit -n)", unix.EMFILE)
)

// An inbox holds the descriptors that came with wake-ups. Until it is wanted,
// draining the socket discards them.
type inbox struct {
	wanted atomic.Bool

	mu  sync.Mutex
	fds []int
	err error // once set, nothing more is kept
}

// drain empties the socket of what an honest peer can have sent. Each call of
// recvmsg stops after a descriptor.
func (in *inbox) drain(fd uintptr) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for range handover.MaxFiles + 2 {
		m, ok := receive(int(fd))
		if !ok || len(m.bytes) == 0 {
			return
		}
		switch in.fds = append(in.fds, m.fds...); {
		case in.err != nil:
			in.fail(in.err)
		case len(m.fds) > 1 || len(in.fds) > handover.MaxFiles:
			in.fail(errTooMany)
		case m.truncated:
			in.fail(errFileLost)
		case len(m.fds) == 0 && len(m.bytes) < helloSize:
			return
		}
	}
}

// fail is called with mu held.
func (in *inbox) fail(err error) {
	for _, fd := range in.fds {
		_ = unix.Close(fd)
	}
	in.fds, in.err = nil, err
}

func (in *inbox) close() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.fail(net.ErrClosed)
}

func (in *inbox) take() (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.fds) == 0 {
		if in.err != nil {
			return -1, in.err
		}
		return -1, errNoFile
	}
	fd := in.fds[0]
	in.fds = in.fds[1:]
	return fd, nil
}

// files implements [handover.Files].
type files struct {
	*stream.Stream
	link *link
}

// Handover returns the descriptor passing of a stream, or nil if it is on another link.
func Handover(s *stream.Stream) handover.Link {
	if l, ok := s.Link.(*link); ok {
		return files{s, l}
	}
	return nil
}

// Token is chosen by the first end to ask.
func (f files) Token() (token uint64) {
	f.Hold(func() {
		shared := f.link.segment.token()
		shared.CompareAndSwap(0, rand.Uint32()|1)
		token = uint64(shared.Load())
	})
	return token
}

func (f files) KeepFiles() { f.link.inbox.wanted.Store(true) }

func (f files) SendFile(fd int) (err error) {
	if f.link.socket.raw.Control(func(socket uintptr) {
		err = unix.Sendmsg(int(socket), []byte{0}, unix.UnixRights(fd), nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	}) != nil {
		return net.ErrClosed
	}
	if err != nil {
		return reason.Syscall("sendmsg", err)
	}
	return nil
}

func (f files) ReceiveFile() (int, error) {
	fd, err := f.link.inbox.take()
	if !errors.Is(err, errNoFile) {
		return fd, err
	}
	if f.link.socket.raw.Control(f.link.inbox.drain) != nil {
		return -1, net.ErrClosed
	}
	return f.link.inbox.take()
}
