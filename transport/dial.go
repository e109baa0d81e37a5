package transport

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"
)

// A Dialer holds the options for connecting. The zero value works, and its
// methods may be called concurrently. All fields but Options are as in
// [net.Dialer].
type Dialer struct {
	Timeout  time.Duration
	Deadline time.Time
	// LocalAddr with a port other than 0 rules out shm, which binds no port.
	LocalAddr       net.Addr
	FallbackDelay   time.Duration
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	Resolver        *net.Resolver
	// Control and ControlContext run on the TCP socket before any link is
	// tried, so an error from them stops the dial on every link. A socket that
	// they mark or bind to a device stays on tcp.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	Options

	multipath *bool
}

// Dial connects to the address on the named network: "tcp", "tcp4", "tcp6",
// "shm" or "rdma". The result is a [*Conn].
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext is like [Dial] but gives up when ctx ends. Once connected, ctx
// has no effect.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial is as the function [Dial].
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is as the function [DialContext].
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := d.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// DialTCP is like DialContext for numeric addresses. A zero laddr is chosen
// automatically.
func (d *Dialer) DialTCP(ctx context.Context, network string, laddr, raddr netip.AddrPort) (*Conn, error) {
	bound := *d
	if laddr.IsValid() {
		bound.LocalAddr = net.TCPAddrFromAddrPort(laddr)
	}
	return bound.dial(ctx, network, raddr.String())
}

// MultipathTCP is as for [net.Dialer].
func (d *Dialer) MultipathTCP() bool { return d.netDialer().MultipathTCP() }

// SetMultipathTCP is as for [net.Dialer], and concerns the tcp link only.
func (d *Dialer) SetMultipathTCP(use bool) { d.multipath = &use }

func (d *Dialer) netDialer() *net.Dialer {
	plain := &net.Dialer{
		LocalAddr: d.LocalAddr, FallbackDelay: d.FallbackDelay, Resolver: d.Resolver,
		KeepAlive: d.KeepAlive, KeepAliveConfig: d.KeepAliveConfig,
		Control: d.Control, ControlContext: d.ControlContext,
	}
	if d.multipath != nil {
		plain.SetMultipathTCP(*d.multipath)
	}
	return plain
}

func (d *Dialer) dial(ctx context.Context, network, address string) (*Conn, error) {
	if ctx == nil {
		return nil, setupError("dial", network, invalid("nil context", "pass context.Background()"))
	}
	s, err := d.settle(network)
	if err != nil {
		return nil, setupError("dial", network, err)
	}
	var cancel context.CancelFunc
	if d.Timeout != 0 {
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	if !d.Deadline.IsZero() {
		ctx, cancel = context.WithDeadline(ctx, d.Deadline)
		defer cancel()
	}
	e, err := s.dial(ctx, d.netDialer(), address)
	if err != nil {
		return nil, setupError("dial", network, err)
	}
	return e.open(network), nil
}

// setupError gives the error of a dial or a listen the form that package net does.
func setupError(op, network string, err error) error {
	if opErr, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost form matters
		opErr.Net = network
		return opErr
	}
	return &net.OpError{Op: op, Net: network, Err: err}
}

// dialTCP makes the TCP connection.
func (s *settings) dialTCP(ctx context.Context, d *net.Dialer, address string) (*net.TCPConn, error) {
	c, err := d.DialContext(ctx, s.tcp, address)
	if err != nil {
		return nil, err
	}
	socket, ok := c.(*net.TCPConn)
	if !ok {
		return nil, errors.Join(net.UnknownNetworkError(s.tcp), c.Close())
	}
	return socket, nil
}
