//go:build linux

package shm

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A Socket is a Unix stream socket in Go's network poller.
type Socket struct {
	file    *os.File
	raw     syscall.RawConn
	backlog int32  // wake-ups that may lie unread
	dir     string // the shared directory in which it was found, if any
	inode   uint64 // of the socket file in Options.Dir that it was reached through, or 0
}

// wakeBacklog allows for the peer's send buffer. A socket stops being writable,
// and so stops waking writers, when a quarter of that is in flight, and each
// byte counts as about 1 KiB.
var wakeBacklog = sync.OnceValue(func() int32 {
	if !signalsEveryByte() {
		return 0
	}
	return int32(min(drainEvery, hostnet.Sysctl("net/core/wmem_default", 212992)[0]/(8<<10)))
})

// signalsEveryByte reports whether a byte makes an edge on a socket that has
// unread ones. On Linux it does; on gVisor before 2024 it does not.
func signalsEveryByte() bool {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(pair[0])
	defer unix.Close(pair[1])
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(set)
	events := []unix.EpollEvent{{Events: unix.EPOLLIN | unix.EPOLLET}}
	_ = unix.EpollCtl(set, unix.EPOLL_CTL_ADD, pair[0], &events[0]) // a failure shows as no edge
	edges := 0
	for range 2 {
		sendWake(uintptr(pair[1]))
		if n, _ := unix.EpollWait(set, events, 0); n == 1 {
			edges++
		}
	}
	return edges == 2
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return -1, reason.Syscall("socket", err)
	}
	return fd, nil
}

// adopt takes over a non-blocking descriptor, and closes it on failure.
func adopt(fd int) (*Socket, error) {
	file := os.NewFile(uintptr(fd), "ringlane")
	raw, err := file.SyscallConn()
	if err == nil {
		// NewFile keeps quiet if the poller has no room for the descriptor.
		err = file.SetDeadline(time.Time{})
	}
	if err != nil {
		return nil, errors.Join(reason.New(reason.Limit, "add a socket to the poller: %w (raise fs.epoll.max_user_watches)", err), file.Close())
	}
	return &Socket{file: file, raw: raw, backlog: wakeBacklog()}, nil
}

// Connect connects to a socket path, or to an abstract name that begins with "@".
func Connect(ctx context.Context, name string) (*Socket, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	// A full queue cannot be waited for without blocking a thread.
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: name}); err == nil {
			return adopt(fd)
		}
		if !errors.Is(err, unix.EAGAIN) {
			return nil, errors.Join(reason.Syscall("connect", err), unix.Close(fd))
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, errors.Join(Unanswered(ctx), unix.Close(fd))
		}
	}
}

// Unanswered returns the error of a handshake whose context has ended.
func Unanswered(ctx context.Context) error {
	return reason.New(reason.Timeout, "the listener did not answer: %w (it may be stopped or overloaded; see Options.HandshakeTimeout)", ctx.Err())
}

// Close closes the socket, and wakes whoever sleeps on it.
func (s *Socket) Close() { _ = s.file.Close() } // only a second Close fails

// PeerUser returns the user at the other end.
func (s *Socket) PeerUser() (uid uint32, err error) {
	var cred *unix.Ucred
	if closed := s.raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); closed != nil {
		return 0, closed
	}
	if err != nil {
		return 0, reason.Syscall("getsockopt", err)
	}
	return cred.Uid, nil
}

// Ask sends a hello with a file, and returns an answer of the size given, or
// less if none comes. It may leave the socket's deadline set, which costs the
// first sleep one needless wake-up.
func (s *Socket) Ask(ctx context.Context, hello []byte, file *mmap.File, size int) (answer []byte, err error) {
	_ = s.raw.Control(func(fd uintptr) {
		err = unix.Sendmsg(int(fd), hello, unix.UnixRights(file.Fd()), nil, unix.MSG_NOSIGNAL)
	})
	// A listener that has refused already may have hung up; its answer says why.
	if err != nil && !errors.Is(err, unix.EPIPE) {
		return nil, reason.Syscall("sendmsg", err)
	}
	defer context.AfterFunc(ctx, func() { _ = s.file.SetReadDeadline(longAgo) })()
	answer = make([]byte, size)
	n, _ := io.ReadAtLeast(s.file, answer, 1) // an honest answer comes whole
	return answer[:n], nil
}

// Answer sends the answer to a hello. A dialer that misses it sees a hang-up.
func (s *Socket) Answer(b []byte) {
	_ = s.raw.Control(func(fd uintptr) { _ = unix.Send(int(fd), b, unix.MSG_NOSIGNAL) })
}
