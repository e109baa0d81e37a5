//go:build linux

package shm

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A socket is a Unix stream socket in Go's network poller.
type socket struct {
	fd      int // valid until file is closed
	file    *os.File
	raw     syscall.RawConn
	backlog int32 // wake-ups that may lie unread
}

// wakeBacklog allows for the peer's send buffer. A socket stops being writable,
// and so stops waking writers, when a quarter of that is in flight, and each
// byte counts as about 1 KiB.
var wakeBacklog = sync.OnceValue(func() int32 {
	return int32(min(drainEvery, hostnet.Sysctl("net/core/wmem_default", 212992)[0]/(8<<10)))
})

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return -1, reason.Syscall("socket", err)
	}
	return fd, nil
}

// adopt takes over a non-blocking descriptor, and closes it on failure.
func adopt(fd int) (socket, error) {
	file := os.NewFile(uintptr(fd), "ringlane")
	raw, err := file.SyscallConn()
	if err == nil {
		// NewFile keeps quiet if the poller has no room for the descriptor.
		err = file.SetDeadline(time.Time{})
	}
	if err != nil {
		return socket{}, errors.Join(reason.New(reason.Limit, "add a socket to the poller: %w (raise fs.epoll.max_user_watches)", err), file.Close())
	}
	return socket{fd: fd, file: file, raw: raw, backlog: wakeBacklog()}, nil
}

// IsPath reports whether an address names a socket file or an abstract socket
// rather than a host and port.
func IsPath(address string) bool {
	return strings.Contains(address, "/") || strings.HasPrefix(address, "@")
}

// rendezvous returns the abstract name that belongs to a listening TCP socket.
func rendezvous(inode uint32) string { return "@ringlane/" + strconv.FormatUint(uint64(inode), 10) }

func checkPath(path string) error {
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return reason.New(reason.Unsupported, "the socket path is %d bytes long: %w (use at most %d)", len(path), unix.EINVAL, limit)
	}
	return nil
}
