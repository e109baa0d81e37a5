//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// DirPrefix begins the name of each socket that Ringlane makes in a shared directory.
const DirPrefix = "ringlane-"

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

// ServeDir listens on a new socket in a directory that several users may share.
// It first removes the sockets that killed processes have left there.
func ServeDir(dir, name string, handle func(*Caller)) (*Server, error) {
	d, err := os.Open(dir)
	if err != nil {
		return nil, dirError(err)
	}
	defer d.Close()
	unlock := lockDir(dir)
	defer unlock()
	names, _ := d.Readdirnames(-1) // what cannot be listed stays
	for _, old := range names {
		if strings.HasPrefix(old, DirPrefix) {
			removeIfStale(filepath.Join(dir, old))
		}
	}

	// Going through the descriptor keeps the address short, however long dir is.
	sock, err := listen(byDescriptor(d) + "/" + name)
	if err != nil {
		return nil, dirError(fmt.Errorf("%s: %w", dir, err))
	}
	path, _ := filepath.Abs(filepath.Join(dir, name))
	unlink := func() { _ = os.Remove(path) } // the next listener removes a file that stays
	file, err := openSocket(path)
	if err == nil {
		// Anyone may connect: a lane is given only to one who holds a connection's secret.
		err = errors.Join(os.Chmod(byDescriptor(file), 0o666), file.Close())
	}
	if err != nil {
		unlink()
		sock.Close()
		return nil, dirError(err)
	}
	sock.dir = dir
	return serve(sock, unlink, handle), nil
}

// ConnectDir connects to a socket in a shared directory. It follows no link that has been put in its place.
func ConnectDir(ctx context.Context, dir, name string) (*Socket, error) {
	file, err := openSocket(filepath.Join(dir, name))
	if errors.Is(err, os.ErrNotExist) {
		return nil, reason.New(reason.Route, "the listener's socket is not in %s (give both ends one directory in Options.Dir; they must be on one host)", dir)
	}
	if err != nil {
		return nil, dirError(err)
	}
	defer file.Close()
	sock, err := Connect(ctx, byDescriptor(file))
	if err == nil {
		sock.dir = dir
	}
	return sock, err
}

// ConnectPath is [Connect] for a name that may be a socket file, whose directory the two ends then share.
func ConnectPath(ctx context.Context, path string) (*Socket, error) {
	sock, err := Connect(ctx, path)
	if err == nil && path[0] != '@' {
		sock.dir, _ = filepath.Abs(filepath.Dir(path))
	}
	return sock, err
}

func dirError(err error) error {
	return fmt.Errorf("%w (Options.Dir must be a directory that this user can read and write)", err)
}

func byDescriptor(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }

// openSocket returns a handle on the file itself, if that is a socket.
func openSocket(path string) (*os.File, error) {
	file, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || info.Mode().Type() != os.ModeSocket {
		_ = file.Close()
		return nil, reason.New(reason.Untrusted, "%s is not a socket", path)
	}
	return file, nil
}

// removeIfStale removes a socket file that has no listener, and reports whether it did.
func removeIfStale(path string) bool {
	file, err := openSocket(path)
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
