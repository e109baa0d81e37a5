package transport

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// requiredPatience is the wait for an answer when there is no TCP to fall back to.
const requiredPatience = 30 * time.Second

// patience returns how long to wait for one answer on a fast link. It leaves
// at least half of the dial's time to TCP.
func (s *settings) patience(ctx context.Context, timeouts int) time.Duration {
	patience := min(s.HandshakeTimeout, time.Hour) * time.Duration(timeouts)
	if !s.allowed[LinkTCP] {
		return max(patience, requiredPatience)
	}
	if deadline, ok := ctx.Deadline(); ok {
		return min(patience, time.Until(deadline)/2)
	}
	return patience
}

// addFastLinks offers shm and rdma beside the listener's TCP socket.
func (l *Listener) addFastLinks() {
	bound, _ := l.address.(*net.TCPAddr)
	address := netip.AddrPortFrom(bound.AddrPort().Addr().Unmap(), uint16(bound.Port))
	add := func(link Link, listen func(netip.AddrPort) error) {
		err := errDisabled
		if l.settings.allowed[link] {
			err = listen(address)
		}
		if err != nil {
			l.fallback = append(l.fallback, linkError(link, err))
		}
	}
	add(LinkSHM, l.addSHM)
	add(LinkRDMA, l.addRDMA)
}

// A choice is one dial's search for the best link.
//
// Package net resolves the name, orders the addresses and races their
// families, and calls the choice just before it connects each socket. So the
// fast links are tried for exactly the addresses that TCP would be, in its order.
type choice struct {
	*settings
	user   net.Dialer // as the caller configured it
	binds  bool       // the choice binds LocalAddr, in place of package net
	cancel context.CancelFunc

	mu       sync.Mutex // held for the whole of an attempt
	finished bool
	shm      *endpoint
	targets  []*target
}

// A target is one address that a dial has tried.
type target struct {
	from, to  netip.AddrPort
	route     hostnet.Route
	socket    syscall.RawConn
	failures  []*LinkError
	boundPort uint16 // chosen by bind, or 0
	offer     *rdma.Offer
	offerErr  error // why the offer failed
}

var errChosen = errors.New("another link has connected")

func (s *settings) dial(ctx context.Context, d *net.Dialer, address string) (*endpoint, error) {
	if s.isPath(address) {
		return s.dialPath(ctx, address)
	}
	attempts, cancel := context.WithCancel(ctx)
	defer cancel()
	c := &choice{settings: s, user: *d, cancel: cancel}
	d.Control, d.ControlContext = nil, c.attempt
	c.takeOverBinding(d)

	socket, err := s.dialTCP(traceContext{attempts}, d, address)
	cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finished = true
	defer c.withdrawOffers()

	switch {
	case c.shm != nil:
		if socket != nil { // the other family won the race too
			_ = socket.Close()
		}
		return c.shm, nil
	case err != nil:
		return nil, err
	}
	return c.finish(ctx, socket)
}

// takeOverBinding makes the choice bind a LocalAddr without a port, because an
// RDMA offer names the port before package net would have picked it.
func (c *choice) takeOverBinding(d *net.Dialer) {
	local, _ := d.LocalAddr.(*net.TCPAddr)
	if local == nil || local.Port != 0 || local.Zone != "" || !c.allowed[LinkRDMA] {
		return
	}
	family := "tcp6"
	if local.IP.To4() != nil {
		family = "tcp4"
	}
	switch {
	case local.IP == nil || local.IP.IsUnspecified():
	case c.tcp == "tcp" || c.tcp == family:
		c.tcp, c.binds = family, true
	default:
		return // package net reports the mismatch
	}
	d.LocalAddr = nil
}

// attempt tries the fast links for one address. Unless it returns an error,
// package net goes on to connect the socket.
func (c *choice) attempt(ctx context.Context, network, address string, socket syscall.RawConn) error {
	if err := c.userControl(ctx, network, address, socket); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.finished || c.shm != nil {
		return errChosen
	}
	t, obstacle := c.newTarget(network, address, socket)
	c.targets = append(c.targets, t)
	try := func(link Link, connect func() error) bool {
		err := obstacle
		if !c.allowed[link] {
			err = errDisabled
		} else if err == nil {
			err = connect()
		}
		if err != nil {
			t.failures = append(t.failures, linkError(link, err))
		}
		return err == nil
	}
	if c.binds {
		if err := t.bind(); err != nil {
			return err
		}
	}
	if try(LinkSHM, func() (err error) { c.shm, err = c.dialSHM(ctx, t); return err }) {
		c.cancel()
		return errChosen
	}
	offered := try(LinkRDMA, func() error { return c.offerRDMA(ctx, t) })
	if !offered && !c.allowed[LinkTCP] {
		return c.noLink(t.failures)
	}
	return ctx.Err()
}

func (c *choice) userControl(ctx context.Context, network, address string, socket syscall.RawConn) error {
	switch {
	case c.user.ControlContext != nil:
		return c.user.ControlContext(ctx, network, address, socket)
	case c.user.Control != nil:
		return c.user.Control(network, address, socket)
	}
	return nil
}

// newTarget finds where an address leads. An error rules out the fast links.
func (c *choice) newTarget(network, address string, socket syscall.RawConn) (*target, error) {
	t := &target{socket: socket, to: destination(network, address)}
	if local, _ := c.user.LocalAddr.(*net.TCPAddr); local != nil {
		t.from = netip.AddrPortFrom(local.AddrPort().Addr().Unmap(), uint16(local.Port))
	}
	switch {
	case !c.allowed[LinkSHM] && !c.allowed[LinkRDMA]:
		return t, errDisabled
	case t.to.Addr().Zone() != "" || t.from.Addr().Zone() != "":
		return t, reason.New(reason.Unsupported, "%w: the address has a zone (use one that is not link-local)", errors.ErrUnsupported)
	case (c.user.Control != nil || c.user.ControlContext != nil) && isSteered(socket):
		return t, reason.New(reason.Unsupported, "%w: Dialer.Control steers the socket by mark or device, which only TCP obeys (leave those unset)", errors.ErrUnsupported)
	}
	var err error
	if t.route, err = hostnet.RouteTo(t.to.Addr()); err != nil {
		return t, reason.New(reason.Route, "%w", err)
	}
	if from := t.from.Addr(); !from.IsValid() || from.IsUnspecified() {
		t.from = netip.AddrPortFrom(t.route.Source, t.from.Port())
	}
	return t, nil
}

// destination returns where the kernel takes a connection to the numeric
// address: an unspecified host means this one.
func destination(network, address string) netip.AddrPort {
	host, portText, _ := net.SplitHostPort(address)
	port, _ := strconv.ParseUint(portText, 10, 16)
	ip, err := netip.ParseAddr(host)
	if ip = ip.Unmap(); err != nil || ip.IsUnspecified() {
		if ip = netip.IPv6Loopback(); network == "tcp4" {
			ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
	}
	return netip.AddrPortFrom(ip, uint16(port))
}

func isSteered(socket syscall.RawConn) (steered bool) {
	_ = socket.Control(func(fd uintptr) {
		mark, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK)
		device, _ := unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		steered = mark != 0 || device != ""
	})
	return steered
}

// bind binds the socket to the target's source IP, and learns its port.
func (t *target) bind() (err error) {
	if t.boundPort != 0 {
		return nil
	}
	var address unix.Sockaddr
	if ip := t.from.Addr(); ip.Is4() {
		address = &unix.SockaddrInet4{Addr: ip.As4()}
	} else {
		address = &unix.SockaddrInet6{Addr: ip.As16()}
	}
	if closed := t.socket.Control(func(fd uintptr) {
		if err = unix.Bind(int(fd), address); err == nil {
			address, err = unix.Getsockname(int(fd))
		}
	}); closed != nil {
		return closed
	}
	if err != nil {
		return reason.Syscall("bind", err)
	}
	switch address := address.(type) {
	case *unix.SockaddrInet4:
		t.boundPort = uint16(address.Port)
	case *unix.SockaddrInet6:
		t.boundPort = uint16(address.Port)
	}
	return nil
}

// finish turns the connected socket into an rdma connection, or a tcp one.
func (c *choice) finish(ctx context.Context, socket *net.TCPConn) (*endpoint, error) {
	e := tcpEndpoint(socket, nil)
	// Package net may have tried one address twice; the last try counts.
	t := c.targets[len(c.targets)-1]
	for _, tried := range c.targets {
		if tried.to.Addr().WithZone("") == e.remote.AddrPort().Addr().Unmap().WithZone("") {
			t = tried
		}
	}
	if t.offer != nil {
		var err error
		if e, err = c.confirmRDMA(ctx, t, socket); err != nil {
			return nil, err
		}
	}
	e.fallback = t.failures
	return e, nil
}
