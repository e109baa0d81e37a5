//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// DirPrefix begins the name of each socket that Ringlane makes in a shared directory.
	DirPrefix = "ringlane-"
	// commonDir holds the sockets if the shared directory has the sticky bit. It
	// has none itself, so any user can remove the socket of a killed process.
	commonDir = DirPrefix + "sockets"
)

// ServeDir listens on a new socket in a directory that several users may share.
// Now and when it is closed, it removes the sockets that killed processes have left.
func ServeDir(dir, name string, handle func(*Caller)) (*Server, error) {
	d, err := os.Open(dir)
	if err != nil {
		return nil, dirError(err)
	}
	defer d.Close()
	unlock := lockDir(dir)
	defer unlock()
	sweep(dir)

	// If someone has made the common directory unusable, the shared one serves.
	place := filepath.Join(dir, commonDir)
	sock, err := listenInCommonDir(d, name)
	if err != nil {
		place = dir
		if sock, err = listenIn(d, name); err != nil {
			return nil, dirError(fmt.Errorf("%s: %w", dir, err))
		}
	}
	sock.dir = dir
	dir, _ = filepath.Abs(dir) // the program may change its working directory
	path, _ := filepath.Abs(filepath.Join(place, name))
	return serve(sock, func() {
		defer lockDir(dir)()
		_ = os.Remove(path) // the next listener removes a file that stays
		sweep(dir)
	}, handle), nil
}

// listenInCommonDir fails if d is not sticky. It gives the common directory the group and permissions of d.
func listenInCommonDir(d *os.File, name string) (*Socket, error) {
	var parent unix.Stat_t
	if err := unix.Fstat(int(d.Fd()), &parent); err != nil || parent.Mode&unix.S_ISVTX == 0 {
		return nil, errors.ErrUnsupported
	}
	made := unix.Mkdirat(int(d.Fd()), commonDir, 0o700) == nil
	common, err := openCommonDir(byDescriptor(d))
	if err != nil {
		return nil, err
	}
	defer common.Close()
	if made {
		_ = common.Chown(-1, int(parent.Gid)) // fails if we are not in the group, and then our own will do
		if err := unix.Fchmod(int(common.Fd()), parent.Mode&(unix.S_ISGID|0o777)); err != nil {
			return nil, err
		}
	}
	return listenIn(common, name)
}

func openCommonDir(dir string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, commonDir), unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
}

// listenIn makes a socket that anyone may connect to: a lane is given only to one who holds a connection's secret.
func listenIn(d *os.File, name string) (*Socket, error) {
	path := byDescriptor(d) + "/" + name // short enough for a socket, however long d's name is
	sock, err := listen(path)
	if err != nil {
		return nil, err
	}
	file, inode, err := openSocket(path)
	if err == nil {
		err = errors.Join(os.Chmod(byDescriptor(file), 0o666), file.Close())
	}
	if err != nil {
		_ = os.Remove(path)
		sock.Close()
		return nil, err
	}
	sock.inode = inode
	return sock, nil
}

// sweep removes dead sockets, and the common directory if that is then empty. What
// it cannot list or remove stays for the next sweep. The caller has locked dir.
func sweep(dir string) {
	places := []string{dir}
	if common, err := openCommonDir(dir); err == nil {
		defer common.Close()
		places = append(places, byDescriptor(common))
	}
	for _, place := range places {
		entries, _ := os.ReadDir(place)
		for _, e := range entries {
			if strings.HasPrefix(e.Name(), DirPrefix) {
				removeIfStale(filepath.Join(place, e.Name()))
			}
		}
	}
	_ = unix.Rmdir(filepath.Join(dir, commonDir))
}

// ConnectDir connects to a socket in a shared directory. It follows no link that has been put in its place.
func ConnectDir(ctx context.Context, dir, name string) (*Socket, error) {
	file, inode, err := findSocket(dir, name)
	if errors.Is(err, os.ErrNotExist) {
		return nil, reason.New(reason.Route, "the listener's socket is not in %s (give both ends one directory in Options.Dir; they must be on one host)", dir)
	}
	if err != nil {
		return nil, dirError(err)
	}
	defer file.Close()
	sock, err := Connect(ctx, byDescriptor(file))
	if err == nil {
		sock.dir, sock.inode = dir, inode
	}
	return sock, err
}

func findSocket(dir, name string) (file *os.File, inode uint64, err error) {
	if common, err := openCommonDir(dir); err == nil {
		defer common.Close()
		if file, inode, err := openSocket(byDescriptor(common) + "/" + name); err == nil {
			return file, inode, nil
		}
	}
	return openSocket(filepath.Join(dir, name))
}

// key returns the key of a handshake's proofs. In a shared directory it depends on
// the socket file, so that a program which puts its own socket in the listener's
// place cannot pass a request on, and share the memory of the lane that results.
func (s *Socket) key(secret link.Secret) link.Secret {
	if s.inode == 0 {
		return secret
	}
	return link.Secret(secret.Prove(wire.AppendUint64([]byte("RLd2"), s.inode)))
}

func dirError(err error) error {
	return fmt.Errorf("%w (Options.Dir must be a directory that this user can read and write)", err)
}
