package transport

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"syscall"
	"time"
)

const (
	defaultBacklog      = 4096
	maxBacklog          = 1 << 20
	defaultBacklogBytes = min(2<<30, math.MaxInt)
	portTries           = 8
)

// A ListenConfig holds the options for listening. The zero value works. All
// fields but Backlog, BacklogBytes and Options are as in [net.ListenConfig].
type ListenConfig struct {
	Control         func(network, address string, c syscall.RawConn) error
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Backlog bounds the connections on fast links that wait for Accept or are
	// still being set up. Past it, dialers fall back to TCP and the kernel's
	// own backlog. The default is 4096, and the limit 1,048,576.
	Backlog int

	// BacklogBytes bounds the same connections by the size of their rings, which
	// is the most memory that they can hold. The default is 2 GiB, which is
	// 1,024 shm connections of the default size.
	BacklogBytes int

	Options

	multipath *bool
}

// Listen listens on the named network: "tcp", "tcp4", "tcp6", "shm" or "rdma".
// The result is a [*Listener].
//
// On a "tcp" network, failing to set up a faster link is no error; see
// [Listener.Fallback]. A "shm" or "rdma" listener with a host and port holds
// that TCP port too, as proof of who it is, and resets plain TCP clients.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Wrap adds the faster links to a listener made elsewhere, and takes it over.
// A deadline set on l is cleared. The result is a [*Listener]. If the
// environment's settings are invalid, its Accept returns the error.
func Wrap(l *net.TCPListener) net.Listener {
	wrapped, err := new(ListenConfig).Wrap(l)
	if err != nil {
		return failedListener(l, err)
	}
	return wrapped
}

// Listen is as the function [Listen]. ctx bounds only the name lookup.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	l, err := lc.listen(ctx, network, address)
	// The kernel picks a port that is free for TCP, but it may be taken on RDMA.
	for tries := 1; tries < portTries && asksForAnyPort(address); tries++ {
		if err == nil && errors.Is(l.Fallback(), syscall.EADDRINUSE) {
			_ = l.Close()
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
		l, err = lc.listen(ctx, network, address)
	}
	if err != nil {
		return nil, setupError("listen", network, err)
	}
	return l, nil
}

func asksForAnyPort(address string) bool {
	_, port, err := net.SplitHostPort(address)
	return address == "" || err == nil && (port == "" || port == "0")
}

func (lc *ListenConfig) listen(ctx context.Context, network, address string) (*Listener, error) {
	l, err := lc.newListener(network)
	if err != nil {
		return nil, err
	}
	if handled, err := l.listenPath(address); handled {
		return l, err
	}
	plain, err := lc.netConfig().Listen(ctx, l.settings.tcp, address)
	if err != nil {
		return nil, err
	}
	socket, _ := plain.(*net.TCPListener)
	if err := l.start(socket); err != nil {
		_ = socket.Close()
		return nil, &net.OpError{Op: "listen", Addr: socket.Addr(), Err: err}
	}
	return l, nil
}

// Wrap is as the function [Wrap], with Backlog, BacklogBytes and Options applied. If it
// fails, l remains the caller's.
func (lc *ListenConfig) Wrap(l *net.TCPListener) (*Listener, error) {
	wrapped, err := lc.newListener("tcp")
	if l == nil {
		err = errors.Join(err, invalid("nil listener", "pass the result of net.ListenTCP"))
	}
	if err == nil {
		err = wrapped.start(l)
	}
	if err != nil {
		return nil, setupError("listen", "tcp", err)
	}
	return wrapped, nil
}

// MultipathTCP is as for [net.ListenConfig].
func (lc *ListenConfig) MultipathTCP() bool { return lc.netConfig().MultipathTCP() }

// SetMultipathTCP is as for [net.ListenConfig], and concerns the tcp link only.
func (lc *ListenConfig) SetMultipathTCP(use bool) { lc.multipath = &use }

func (lc *ListenConfig) netConfig() *net.ListenConfig {
	plain := &net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
	if lc.multipath != nil {
		plain.SetMultipathTCP(*lc.multipath)
	}
	return plain
}

func (lc *ListenConfig) newListener(network string) (*Listener, error) {
	s, err := lc.settle(network)
	if err != nil {
		return nil, err
	}
	backlog := lc.Backlog
	switch {
	case backlog < 0 || backlog > maxBacklog:
		return nil, invalid("Backlog %d", "use 0 for the default, or up to 1048576", backlog)
	case lc.BacklogBytes < 0:
		return nil, invalid("BacklogBytes %d", "use 0 for the default, or a positive size", lc.BacklogBytes)
	}
	return &Listener{settings: s, queue: newAcceptQueue(cmp.Or(backlog, defaultBacklog), cmp.Or(lc.BacklogBytes, defaultBacklogBytes))}, nil
}
