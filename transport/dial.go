package transport

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/connect"
)

// A Dialer holds the options for connecting. The zero value works, and its
// methods may be called concurrently. All fields but Options have the meaning
// that they have in [net.Dialer], and apply to the connection's TCP socket.
type Dialer struct {
	Timeout         time.Duration
	Deadline        time.Time
	LocalAddr       net.Addr
	FallbackDelay   time.Duration
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	Resolver        *net.Resolver
	// Control and ControlContext run on the TCP socket before it connects. If they
	// give it a mark or a hop limit, or bind it to a device, it stays on tcp.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	Options

	multipath *bool
}

// Dial connects to the address on the named network.
//
// On "tcp", "tcp4" and "tcp6" it makes a TCP connection, as [net.Dial] does, and
// moves that to a faster link if the listener has one. On "shm" and "rdma" it
// gives that link or an error. For all of these the result is a [*Conn]. Any
// other network, such as "unix" or "udp", is passed on to package net.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialTimeout is like [Dial], but gives up after the timeout, which includes the name lookup.
func DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	return (&Dialer{Timeout: timeout}).Dial(network, address)
}

// DialContext is like [Dial] but gives up when ctx ends. Once connected, ctx
// has no effect.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial connects to the address on the named network, with d's options. See the function [Dial].
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is like [Dialer.Dial], but gives up when ctx ends. Once connected, ctx has no effect.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if belongsToNet(network) && ctx != nil {
		plain := d.netDialer()
		plain.Timeout, plain.Deadline = d.Timeout, d.Deadline
		return plain.DialContext(ctx, network, address)
	}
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

// MultipathTCP reports whether dials use Multipath TCP.
func (d *Dialer) MultipathTCP() bool { return d.netDialer().MultipathTCP() }

// SetMultipathTCP says whether dials use Multipath TCP, where the system has it.
// Such a connection stays on tcp. The setting is ignored where only fast links are allowed.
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
	c, err := connect.Dial(ctx, s, d.netDialer(), address)
	if err != nil {
		return nil, setupError("dial", network, err)
	}
	return newConn(c, network), nil
}

// setupError gives the error of a dial or a listen the form that package net does.
func setupError(op, network string, err error) error {
	opErr, ok := err.(*net.OpError) //nolint:errorlint // only the outermost form matters
	if !ok {
		opErr = &net.OpError{Op: op, Err: err}
	}
	if none, ok := opErr.Err.(*connect.NoLinkError); ok { //nolint:errorlint // package connect does not wrap it
		opErr.Err = joinLinkErrors(linkErrors(none.Failures))
	}
	opErr.Net = network
	return opErr
}
