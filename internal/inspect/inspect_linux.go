package inspect

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	prefix = "@ringlane/inspect/"
	// writeTimeout bounds how long one client can keep the others waiting.
	writeTimeout = 5 * time.Second
	// maxReport is enough for a million connections.
	maxReport = 1 << 30
)

type server struct {
	listener *net.UnixListener
	running  sync.WaitGroup
}

// Serve answers each client with what report writes, until the result is closed.
func Serve(report func(io.Writer) error) (io.Closer, error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: prefix + rand.Text()})
	if err != nil {
		return nil, err
	}
	s := &server{listener: l}
	s.running.Go(func() {
		for {
			c, err := l.AcceptUnix()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(100 * time.Millisecond) // out of descriptors
				continue
			}
			if peer, err := credentials(c); err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid()) {
				_ = c.SetDeadline(time.Now().Add(writeTimeout))
				_ = report(c) // the client sees a report that is cut short
			}
			_ = c.Close()
		}
	})
	return s, nil
}

func (s *server) Close() error {
	defer s.running.Wait()
	return s.listener.Close()
}

func credentials(c *net.UnixConn) (cred *unix.Ucred, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return cred, errors.Join(closed, err)
}

// ErrNoReport means that the process runs, and serves no report.
var ErrNoReport = errors.New("it has no Ringlane listener or connection open, is of the first release, or has RINGLANE_INSPECT=off")

// Fetch returns the report of a process. For one in another network namespace it needs root.
func Fetch(ctx context.Context, pid int) ([]byte, error) {
	name, err := find(pid)
	if err != nil {
		return nil, err
	}
	c, err := dialIn(ctx, pid, name)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })()
	report, err := io.ReadAll(io.LimitReader(c, maxReport))
	switch {
	case err != nil:
		return nil, fmt.Errorf("process %d did not answer: %w (it may be stopped)", pid, err)
	case len(report) == 0:
		return nil, fmt.Errorf("process %d refused: %w (run as its user or as root)", pid, os.ErrPermission)
	}
	return report, nil
}

// find returns the name of the socket that the process itself holds. Anyone can take such a name.
func find(pid int) (string, error) {
	dir := fmt.Sprintf("/proc/%d/", pid)
	descriptors, err := os.ReadDir(dir + "fd")
	switch {
	case errors.Is(err, os.ErrNotExist):
		return "", fmt.Errorf("there is no process %d (pgrep NAME lists them)", pid)
	case err != nil:
		return "", fmt.Errorf("%w (run as the process's user or as root)", err)
	}
	held := map[string]bool{}
	for _, d := range descriptors {
		target, _ := os.Readlink(dir + "fd/" + d.Name()) // it may have been closed since
		held[target] = true
	}
	table, err := os.ReadFile(dir + "net/unix")
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) == 8 && strings.HasPrefix(fields[7], prefix) && held["socket:["+fields[6]+"]"] {
			return fields[7], nil
		}
	}
	return "", fmt.Errorf("process %d: %w", pid, ErrNoReport)
}

// dialIn connects to an abstract name in the network namespace of a process.
func dialIn(ctx context.Context, pid int, name string) (c net.Conn, err error) {
	theirs, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, fmt.Errorf("%w (run as the process's user or as root)", err)
	}
	defer theirs.Close()
	own, ownErr := os.Stat("/proc/self/ns/net")
	other, otherErr := theirs.Stat()
	var entering sync.WaitGroup
	entering.Go(func() {
		if ownErr != nil || otherErr != nil || !os.SameFile(own, other) {
			runtime.LockOSThread() // for good: the thread ends with this goroutine
			if err = unix.Setns(int(theirs.Fd()), unix.CLONE_NEWNET); err != nil {
				err = fmt.Errorf("enter the network namespace of process %d: %w (run as root, or inside its container)", pid, err)
				return
			}
		}
		c, err = new(net.Dialer).DialContext(ctx, "unix", name)
	})
	entering.Wait()
	return c, err
}
