//go:build linux

package shm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// ServePath listens on a socket file. It replaces one that nobody listens on any more.
func ServePath(path string, handle func(*Caller)) (*Server, error) {
	unlock := lockDir(filepath.Dir(path))
	defer unlock()
	sock, err := listen(path)
	if errors.Is(err, unix.EADDRINUSE) && removeIfStale(path) {
		sock, err = listen(path)
	}
	if err != nil {
		return nil, err
	}
	// The program may change its working directory, and a successor may replace the file.
	absolute, _ := filepath.Abs(path)
	ours, _ := os.Lstat(absolute)
	sock.dir = filepath.Dir(absolute)
	return serve(sock, func() {
		if now, err := os.Lstat(absolute); err == nil && os.SameFile(now, ours) {
			_ = os.Remove(absolute) // the next listener removes a file that stays
		}
	}, handle), nil
}

// ConnectPath is [Connect] for a name that may be a socket file, whose directory the two ends then share.
func ConnectPath(ctx context.Context, path string) (*Socket, error) {
	sock, err := Connect(ctx, path)
	if err == nil && path[0] != '@' {
		sock.dir, _ = filepath.Abs(filepath.Dir(path))
	}
	return sock, err
}

func byDescriptor(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }

// openSocket returns a handle on the file itself, if that is a socket, and its inode number.
func openSocket(path string) (*os.File, uint64, error) {
	file, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, 0, err
	}
	var info unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &info); err != nil || info.Mode&unix.S_IFMT != unix.S_IFSOCK {
		_ = file.Close()
		return nil, 0, reason.New(reason.Untrusted, "%s is not a socket", path)
	}
	return file, info.Ino, nil
}

// removeIfStale removes a socket file that has no listener, and reports whether it did.
func removeIfStale(path string) bool {
	file, _, err := openSocket(path)
	if err != nil {
		return false
	}
	defer file.Close()
	fd, err := newSocket()
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return errors.Is(unix.Connect(fd, &unix.SockaddrUnix{Name: byDescriptor(file)}), unix.ECONNREFUSED) && os.Remove(path) == nil
}

// lockDir keeps listeners that start together from taking each other's new
// sockets for stale ones. It gives up on a lock that someone holds for long.
func lockDir(dir string) (unlock func()) {
	d, err := os.Open(dir)
	if err != nil {
		return func() {}
	}
	for range 200 {
		if !errors.Is(unix.Flock(int(d.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
			break
		}
		time.Sleep(5 * time.Millisecond)
	}
	return func() { _ = d.Close() }
}
