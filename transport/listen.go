package transport

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport/internal/connect"
)

const (
	defaultBacklog      = 4096
	maxBacklog          = 1 << 20
	defaultBacklogBytes = min(2<<30, math.MaxInt)
	portTries           = 8
)

// A ListenConfig holds the options for listening. The zero value works. Control,
// KeepAlive and KeepAliveConfig have the meaning that they have in [net.ListenConfig].
type ListenConfig struct {
	Control         func(network, address string, c syscall.RawConn) error
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Backlog bounds the connections that this process holds before Accept has
	// them (RINGLANE_BACKLOG). Those are the connections of a listener that takes
	// no plain TCP, and of dialers of the first release; all others wait in the
	// kernel's own backlog. The default is 4096, and the limit 1,048,576.
	Backlog int

	// BacklogBytes bounds the same connections by the size of their rings, which
	// is the most memory that they can hold (RINGLANE_BACKLOG_BYTES). The default
	// is 2 GiB, which is 1,024 shm connections of the default size.
	BacklogBytes int

	Options

	multipath *bool
}

// Listen listens on the named network.
//
// On "tcp", "tcp4" and "tcp6" it makes a TCP listener, as [net.Listen] does, that
// offers the faster links to Ringlane's dialers. Having none of them is no error;
// see [Listener.Fallback]. A "shm" or "rdma" listener with a host and port holds
// that TCP port too, but resets clients that cannot use its link. For all of
// these the result is a [*Listener]. The Unix networks are passed on to package net.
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

// FileListener returns a listener on a copy of the listening socket f, such as
// one that was inherited from systemd or from a parent process. The caller must
// close both. For a TCP socket the result is a [*Listener]; for any other it is
// that of [net.FileListener].
func FileListener(f *os.File) (net.Listener, error) {
	plain, err := net.FileListener(f)
	socket, isTCP := plain.(*net.TCPListener)
	if !isTCP {
		return plain, err
	}
	l, err := new(ListenConfig).Wrap(socket)
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return l, nil
}

// Listen listens on the named network, with lc's options. See the function
// [Listen]. ctx bounds only the name lookup.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	if belongsToNet(network) {
		return lc.netConfig().Listen(ctx, network, address)
	}
	l, err := lc.listen(ctx, network, address)
	// The kernel picks a port that is free for TCP, but dials on the "rdma" network need it on RDMA too.
	for tries := 1; tries < portTries && asksForAnyPort(address); tries++ {
		if err == nil && l.inner.RDMAPortTaken() {
			_ = l.Close()
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
		l, err = lc.listen(ctx, network, address)
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

func asksForAnyPort(address string) bool {
	_, port, err := net.SplitHostPort(address)
	return address == "" || err == nil && (port == "" || port == "0")
}

func (lc *ListenConfig) listen(ctx context.Context, network, address string) (*Listener, error) {
	s, backlog, err := lc.settleListener(network)
	if err != nil {
		return nil, setupError("listen", network, err)
	}
	if inner, isPath, err := connect.ListenPath(s, backlog, address); isPath {
		path := &net.UnixAddr{Net: "unix", Name: address}
		if err != nil {
			return nil, setupError("listen", network, &net.OpError{Op: "listen", Addr: path, Err: err})
		}
		return newListener(inner, nil, path), nil
	}
	plain, err := lc.netConfig().Listen(ctx, s.TCP, address)
	if err != nil {
		return nil, setupError("listen", network, err)
	}
	socket, _ := plain.(*net.TCPListener)
	inner, err := connect.Listen(s, backlog, socket)
	if err != nil {
		_ = socket.Close()
		return nil, setupError("listen", network, &net.OpError{Op: "listen", Addr: socket.Addr(), Err: err})
	}
	return newListener(inner, socket, socket.Addr()), nil
}

// Wrap adds the faster links to a listener made elsewhere, with lc's Backlog,
// BacklogBytes and Options, and takes it over. If it fails, l remains the caller's.
func (lc *ListenConfig) Wrap(l *net.TCPListener) (*Listener, error) {
	s, backlog, err := lc.settleListener("tcp")
	if l == nil {
		err = errors.Join(err, invalid("nil listener", "pass the result of net.ListenTCP"))
	}
	var inner *connect.Listener
	if err == nil {
		inner, err = connect.Listen(s, backlog, l)
	}
	if err != nil {
		return nil, setupError("listen", "tcp", err)
	}
	return newListener(inner, l, l.Addr()), nil
}

// MultipathTCP reports whether the listening socket takes Multipath TCP.
func (lc *ListenConfig) MultipathTCP() bool { return lc.netConfig().MultipathTCP() }

// SetMultipathTCP says whether the listening socket takes Multipath TCP, where
// the system has it. A connection that uses it stays on tcp.
func (lc *ListenConfig) SetMultipathTCP(use bool) { lc.multipath = &use }

func (lc *ListenConfig) netConfig() *net.ListenConfig {
	plain := &net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
	if lc.multipath != nil {
		plain.SetMultipathTCP(*lc.multipath)
	}
	return plain
}

func (lc *ListenConfig) settleListener(network string) (*connect.Settings, connect.Backlog, error) {
	b := connect.Backlog{Conns: lc.Backlog, Bytes: lc.BacklogBytes}
	s, err := lc.settle(network)
	err = cmp.Or(err,
		fromEnv(&b.Conns, b.Conns == 0, "RINGLANE_BACKLOG", units.ParseCount),
		fromEnv(&b.Bytes, b.Bytes == 0, "RINGLANE_BACKLOG_BYTES", units.ParseSize))
	switch {
	case err != nil:
	case b.Conns < 0 || b.Conns > maxBacklog:
		err = invalid("Backlog %d", "use 0 for the default, or up to 1048576", b.Conns)
	case b.Bytes < 0:
		err = invalid("BacklogBytes %d", "use 0 for the default, or a positive size", b.Bytes)
	}
	return s, connect.Backlog{Conns: cmp.Or(b.Conns, defaultBacklog), Bytes: cmp.Or(b.Bytes, defaultBacklogBytes)}, err
}
