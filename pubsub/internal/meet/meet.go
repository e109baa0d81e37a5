//go:build linux

// Package meet lets the publishers and subscribers of one "shm" address find each
// other, with no daemon and in any order.
//
// Each participant listens on a Unix socket of its own, and then connects to every
// socket of the other side. Since both listen first, of any two at least one finds
// the other. For a name the sockets are abstract and numbered, and vanish with
// their processes. For a path they are files in that directory, which also works
// between network namespaces.
package meet

import (
	"errors"
	"fmt"
	"iter"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// MaxName is the length in bytes of the longest name.
	MaxName = 80
	// MaxPerRole is how many participants of one role can meet under a name.
	MaxPerRole = 1024

	abstractPrefix = "@ringlane-pubsub/"
)

// Role is the kind of a participant. Lossless subscribers have their own, so that a
// new publisher knows to wait for them without having to ask.
type Role string

// The roles.
const (
	Publisher  Role = "pub"
	Subscriber Role = "sub"
	Lossless   Role = "all"
)

// A Place is one participant's socket, and its way to those of the others. Close
// must not run concurrently with Visit or Sweep.
type Place struct {
	*net.UnixListener
	name string
	dir  *directory // nil for a name
}

// Open starts to listen at an address, which is a directory if it contains a slash
// and otherwise a name.
func Open(address string, role Role) (*Place, error) {
	if address = strings.TrimSpace(address); strings.Contains(address, "/") {
		return openDirectory(address, role)
	}
	p := &Place{name: strings.TrimPrefix(address, "@")}
	if p.name == "" || len(p.name) > MaxName {
		return nil, fmt.Errorf(`%w: the address must be a name of 1 to %d bytes, such as "prices", or the path of a directory`, unix.EINVAL, MaxName)
	}
	for socket := range p.numbered(role) {
		var err error
		if p.UnixListener, err = listen(socket); err == nil {
			return p, nil
		} else if !errors.Is(err, unix.EADDRINUSE) {
			return nil, err
		}
	}
	return nil, fmt.Errorf("%w: %d others of this kind use the name (meet in a directory instead)", unix.EADDRINUSE, MaxPerRole)
}

func listen(socket string) (*net.UnixListener, error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return nil, errors.Unwrap(err) // the socket's name means nothing to the caller
	}
	l.SetUnlinkOnClose(false)
	return l, nil
}

func (p *Place) numbered(role Role) iter.Seq[string] {
	prefix := abstractPrefix + p.name + "/" + string(role)
	return func(yield func(string) bool) {
		for i := 0; i < MaxPerRole && yield(prefix+strconv.Itoa(i)); i++ {
		}
	}
}

// Visit connects to each participant of a role, and passes the connection to f,
// which owns it. It never waits for a participant, even a stopped one.
func (p *Place) Visit(role Role, f func(*net.UnixConn) error) (err error) {
	sockets := p.numbered(role)
	if p.dir != nil {
		if sockets, err = p.dir.sockets(role); err != nil {
			return err
		}
	}
	fd := -1 // one socket serves for every attempt until one succeeds
	defer func() {
		if fd >= 0 {
			unix.Close(fd)
		}
	}()
	for socket := range sockets {
		if fd < 0 {
			if fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
				return fmt.Errorf("socket: %w (raise ulimit -n)", err)
			}
		}
		switch err := unix.Connect(fd, &unix.SockaddrUnix{Name: socket}); err {
		case nil:
		case unix.ECONNREFUSED, unix.ENOENT, unix.EPROTOTYPE, unix.EAGAIN: // gone, or stopped with thousands waiting
			continue
		default:
			return fmt.Errorf("connect to another participant: %w (every one must be allowed to write to the directory)", err)
		}
		file := os.NewFile(uintptr(fd), socket)
		c, err := net.FileConn(file)
		fd = -1
		if file.Close(); err != nil {
			return fmt.Errorf("%w (raise ulimit -n)", err)
		}
		if err := f(c.(*net.UnixConn)); err != nil {
			return err
		}
	}
	return nil
}

// Sweep removes the socket files of participants that have died.
func (p *Place) Sweep() {
	if p.dir != nil {
		p.dir.sweep()
	}
}

// Withdraw stops listening, and makes a pending Accept return net.ErrClosed.
func (p *Place) Withdraw() {
	if p.dir != nil {
		_ = os.Remove(p.dir.path(p.name)) // someone may have emptied the directory
	}
	p.UnixListener.Close()
}

// Close withdraws, sweeps, and releases the directory.
func (p *Place) Close() {
	if p.Withdraw(); p.dir != nil {
		p.dir.sweep()
		p.dir.file.Close()
	}
}
