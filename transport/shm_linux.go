package transport

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// localPatience is how many handshake timeouts a local listener gets.
const localPatience = 4

func (s *settings) shmOptions() shm.Options {
	return shm.Options{RingSize: s.RingSize, Mode: s.waitMode(), Cores: s.PollCores}
}

func (s *settings) waitMode() wait.Mode {
	return [...]wait.Mode{WaitAdaptive: wait.Adaptive, WaitBusy: wait.Busy, WaitSleep: wait.Sleep}[s.Wait]
}

func (s *settings) checkCores() error {
	if s.Wait != WaitBusy {
		return nil
	}
	return wait.CheckCores(s.PollCores)
}

func shmEndpoint(c *shm.Conn) *endpoint {
	return &endpoint{carrier: c.Stream, link: LinkSHM, local: net.TCPAddrFromAddrPort(c.Local), remote: net.TCPAddrFromAddrPort(c.Remote)}
}

func (s *settings) isPath(address string) bool { return s.network == "shm" && shm.IsPath(address) }

func (s *settings) dialPath(ctx context.Context, path string) (*endpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, s.patience(ctx, localPatience))
	defer cancel()
	c, err := shm.DialPath(ctx, path, s.shmOptions())
	if err != nil {
		return nil, &net.OpError{Op: "dial", Addr: &net.UnixAddr{Net: "unix", Name: path}, Err: linkError(LinkSHM, err)}
	}
	return shmEndpoint(&c), nil
}

var errRemote = reason.New(reason.Route, "the address is not this host's (shared memory needs one host and network namespace, or a socket path)")

func (s *settings) dialSHM(ctx context.Context, t *target) (*endpoint, error) {
	switch {
	case !t.route.Local:
		return nil, errRemote
	case t.from.Port() != 0:
		return nil, reason.New(reason.Unsupported, "%w: shared memory binds no source port (leave the port of Dialer.LocalAddr 0)", errors.ErrUnsupported)
	}
	ctx, cancel := context.WithTimeout(ctx, s.patience(ctx, localPatience))
	defer cancel()
	c, err := shm.Dial(ctx, t.from.Addr(), t.to, t.route.Interface, s.shmOptions())
	if err != nil {
		return nil, err
	}
	return shmEndpoint(&c), nil
}

// shmQueue implements [shm.Queue].
type shmQueue struct{ *acceptQueue }

func (q shmQueue) Admit(size int) bool { return q.admit(size) }
func (q shmQueue) Withdraw(size int)   { q.withdraw(size) }

func (q shmQueue) Deliver(c *shm.Conn, release func()) {
	e := shmEndpoint(c)
	e.release = release
	q.push(e)
}

func (l *Listener) listenPath(address string) (handled bool, err error) {
	if !l.settings.isPath(address) {
		return false, nil
	}
	l.address = &net.UnixAddr{Net: "unix", Name: address}
	fast, err := shm.ListenPath(address, l.settings.shmOptions(), shmQueue{l.queue})
	if err != nil {
		return true, l.opError("listen", linkError(LinkSHM, err))
	}
	l.fast = append(l.fast, fast)
	return true, nil
}

func (l *Listener) addSHM(address netip.AddrPort) error {
	raw, err := l.socket.SyscallConn()
	if err != nil {
		return err
	}
	var fast *shm.Listener
	if closed := raw.Control(func(fd uintptr) {
		fast, err = shm.Listen(int(fd), address, l.settings.shmOptions(), shmQueue{l.queue})
	}); closed != nil {
		return closed
	}
	if err == nil {
		l.fast = append(l.fast, fast)
	}
	return err
}
