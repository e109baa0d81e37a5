//go:build linux

package meet

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	filePrefix = "ringlane-pubsub."
	// unready is the role in a socket's first name. It gets its real name only once
	// it listens, so a socket that has a real name and refuses connections is dead.
	unready Role = "new"
)

// directory is an open directory of socket files.
type directory struct{ file *os.File }

// path goes through the descriptor, because a socket's path may have only 107 bytes.
func (d *directory) path(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", d.file.Fd(), name)
}

func fileName(role Role) string { return fmt.Sprintf("%s%s.%016x", filePrefix, role, rand.Uint64()) }

func openDirectory(path string, role Role) (p *Place, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%w (a path must name a directory that this user may write to)", err)
		}
	}()
	if err := os.MkdirAll(path, 0o777); err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	p = &Place{name: fileName(role), dir: &directory{file}}
	p.dir.sweep()
	for range 10 { // another's sweep may remove the socket before it is ready
		if err = p.bind(); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return p, nil
}

// bind makes the socket file. Whoever may write to the directory may connect to it.
func (p *Place) bind() error {
	info, err := p.dir.file.Stat()
	if err != nil {
		return err
	}
	first := p.dir.path(fileName(unready))
	if p.UnixListener, err = listen(first); err != nil {
		return err
	}
	// This fails if we are not in the directory's group, and then our own will do.
	_ = os.Lchown(first, -1, int(info.Sys().(*syscall.Stat_t).Gid))
	if err = chmodSocket(first, 0o600|info.Mode()&0o022); err == nil {
		err = os.Rename(first, p.dir.path(p.name))
	}
	if err != nil {
		_ = os.Remove(first)
		p.UnixListener.Close()
	}
	return err
}

// chmodSocket changes a socket's mode, and never that of another file which a
// fellow user of the directory has linked in its place.
func chmodSocket(path string, mode fs.FileMode) error {
	file, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || info.Mode().Type() != fs.ModeSocket {
		return errors.Join(err, fs.ErrNotExist)
	}
	return os.Chmod(fmt.Sprintf("/proc/self/fd/%d", file.Fd()), mode)
}

// sockets lists the paths of a role's sockets, or of all if the role is empty.
func (d *directory) sockets(role Role) (iter.Seq[string], error) {
	entries, err := os.ReadDir(d.path(""))
	var paths []string
	for _, e := range entries {
		if e.Type() == fs.ModeSocket && strings.HasPrefix(e.Name(), filePrefix+string(role)) {
			paths = append(paths, d.path(e.Name()))
		}
	}
	return slices.Values(paths), err
}

// sweep probes with a datagram socket. A live stream socket answers EPROTOTYPE, and
// its owner notices nothing. What cannot be removed now is left for the next sweep.
func (d *directory) sweep() {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	sockets, _ := d.sockets("")
	for path := range sockets {
		if unix.Connect(fd, &unix.SockaddrUnix{Name: path}) == unix.ECONNREFUSED {
			_ = os.Remove(path)
		}
	}
}
