//go:build linux

package connect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/lanes"
	"github.com/ringlane/ringlane/transport/internal/legacy"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

const (
	// Dial waits greetingWait and greetingTrips round trips for the greeting and the first lane.
	greetingWait  = 20 * time.Millisecond
	greetingTrips = 4
	// resetWait is how long it waits at a local listener of the first release,
	// which resets the connection if it takes no plain TCP.
	resetWait = 200 * time.Millisecond
)

// A target is one address of a dial, and how the dial begins there.
type target struct {
	*Settings
	to       netip.AddrPort
	route    hostnet.Route
	ruledOut Failures // the links that cannot be used, whatever the listener offers

	history     *history
	listener    *Listener // if it is in this process
	eager, wait bool
	putOff      Failures // why it is not eager, if the listener is known
	saved       callersOptions
	earlier     *target // of the same dial
}

var (
	errRemote    = reason.New(reason.Route, "the address is not this host's (shared memory needs one host, and one network namespace or Options.Dir)")
	errPublic    = reason.New(reason.Route, "the address is neither on-link nor private, so RDMA was not tried (name the fabric in Options.Fabric, or dial the \"rdma\" network)")
	errZone      = reason.New(reason.Unsupported, "%w: the address has a zone (use one that is not link-local)", errors.ErrUnsupported)
	errMultipath = reason.New(reason.Unsupported, "%w: an MPTCP socket cannot be marked (leave Dialer.SetMultipathTCP off)", errors.ErrUnsupported)
)

// newTarget finds out which fast links could reach an address.
func (s *Settings) newTarget(to netip.AddrPort) *target {
	t := &target{Settings: s, to: to, ruledOut: s.obstacles(nil)}
	if t.ruledOut.all() {
		return t
	}
	err := errZone
	if to.Addr().Zone() == "" {
		t.route, err = routeTo(to.Addr())
	}
	if err != nil {
		t.ruledOut.fill(err)
		return t
	}
	if t.ruledOut[link.SHM] == nil && !t.route.Local && s.Dir == "" {
		t.ruledOut[link.SHM] = errRemote
	}
	if t.ruledOut[link.RDMA] == nil {
		near := t.route.OnLink || to.Addr().IsPrivate() || s.Fabric.IsSet() || s.required()
		if t.ruledOut[link.RDMA] = rdma.CheckHost(); t.ruledOut[link.RDMA] == nil && !near {
			t.ruledOut[link.RDMA] = errPublic
		}
	}
	return t
}

// mark decides how eager the dial is, and marks its socket if a fast link is possible.
func (t *target) mark(fd uintptr, d *net.Dialer) {
	callerHadIt := d.Control != nil || d.ControlContext != nil
	if d.MultipathTCP() {
		t.ruledOut = t.obstacles(errMultipath)
	} else if callerHadIt && !t.ruledOut.all() && isSteered(fd) {
		t.ruledOut = t.obstacles(errSteered)
	}
	if t.ruledOut.all() {
		return
	}
	key := historyKey{address: t.to, dir: t.Dir}
	if t.Fabric.IsSet() {
		key.fabric = fmt.Sprint(t.Fabric)
	}
	if t.route.Local {
		if t.listener = findListener(t.to); t.listener != nil {
			key.listener = t.listener.serial
		}
	}
	now := time.Now()
	if t.history = histories.get(key); !t.fixed() && t.history.isPlain(now) {
		t.ruledOut.fill(errPlain)
		return
	}
	if t.eager, t.wait, t.putOff = t.history.plan(now); t.fixed() {
		t.eager, t.wait = true, t.wait || t.required() || !t.history.isSilent()
	}
	m := markedLater
	if t.eager {
		m = markedEager
	}
	var err error
	if t.saved, err = setMarks(fd, t.to.Addr(), m, callerHadIt); err != nil {
		t.ruledOut.fill(err)
	}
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

func addrPort(a *net.TCPAddr) netip.AddrPort {
	return netip.AddrPortFrom(a.AddrPort().Addr().Unmap(), uint16(a.Port))
}

func callersControl(ctx context.Context, d *net.Dialer, network, address string, raw syscall.RawConn) error {
	switch {
	case d.ControlContext != nil:
		return d.ControlContext(ctx, network, address, raw)
	case d.Control != nil:
		return d.Control(network, address, raw)
	}
	return nil
}

// Dial connects as d does, and gets the connection onto a fast link if it can.
func Dial(ctx context.Context, s *Settings, d *net.Dialer, address string) (*Conn, error) {
	if s.required() {
		return dialRequired(ctx, s, d, address)
	}
	tcp, t, err := dialMarked(ctx, s, d, address)
	if err != nil {
		if t != nil && errors.Is(err, syscall.ECONNRESET) {
			if c := t.dialAfterReset(ctx, d); c != nil {
				return c, nil
			}
		}
		return nil, err
	}
	if t.ruledOut.all() {
		c := plainConn(tcp, s)
		c.Dialed, c.failures = true, t.ruledOut
		process.passedOver(c)
		return c, nil
	}
	dl := t.newDialer(tcp)
	dl.begin(ctx)
	if t.wait && dl.socket.state.Load() == holdsError {
		if c := t.dialAfterReset(ctx, d); c != nil {
			dl.discard()
			return c, nil
		}
	}
	return dl.conn, nil
}

// dialMarked makes the TCP connection. Package net resolves the name, orders
// the addresses and races their families; each socket is only marked on its way.
func dialMarked(ctx context.Context, s *Settings, d *net.Dialer, address string) (*net.TCPConn, *target, error) {
	var tried targets
	marking := *d
	marking.Control, marking.ControlContext = nil, func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		if err := callersControl(ctx, d, network, address, raw); err != nil {
			return err
		}
		t := s.newTarget(destination(network, address))
		tried.add(t)
		return raw.Control(func(fd uintptr) {
			lanes.Opened(fd)
			t.mark(fd, d)
		})
	}
	c, err := marking.DialContext(ctx, s.TCP, address)
	// The last try is for lanes that another dial has shed since this one failed.
	for freed := true; freed && errors.Is(err, syscall.EMFILE); {
		freed = lanes.Shed()
		c, err = marking.DialContext(ctx, s.TCP, address)
	}
	if err != nil {
		return nil, tried.last(netip.Addr{}), err
	}
	tcp, _ := c.(*net.TCPConn)
	remote, _ := tcp.RemoteAddr().(*net.TCPAddr)
	return tcp, tried.last(addrPort(remote).Addr()), nil
}

// targets lists the addresses that one dial has tried, perhaps two at a time.
type targets struct {
	mu     sync.Mutex
	newest *target
}

func (l *targets) add(t *target) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t.earlier, l.newest = l.newest, t
}

// last returns the last try at an address, or else the last of all, which may be nil.
func (l *targets) last(at netip.Addr) *target {
	l.mu.Lock()
	defer l.mu.Unlock()
	for t := l.newest; t != nil; t = t.earlier {
		if t.to.Addr().WithZone("") == at.WithZone("") {
			return t
		}
	}
	return l.newest
}

func (t *target) newDialer(tcp *net.TCPConn) *dialer {
	d := &dialer{target: t, conn: newConn(tcp), expected: t.eager}
	d.socket.socket, d.socket.dialer = newSocket(tcp), d
	d.socket.marked.Store(true)
	c := d.conn
	c.Dialed, c.role, c.failures = true, d, t.ruledOut
	for kind, err := range t.putOff {
		if c.failures[kind] == nil && !t.eager {
			c.failures[kind] = err
		}
	}
	c.failures.fill(errNoGreeting)
	c.Stream = stream.New(&d.socket, t.maxLoan(), d)
	if t.eager {
		d.first = make(chan struct{})
		d.socket.due = min(greetingWait+greetingTrips*d.socket.roundTrip(), max(t.HandshakeTimeout, greetingWait))
		c.account.graceUntil = c.Opened.Add(t.grace())
		d.joinProcess()
	}
	return d
}

// begin waits a little for the greeting and the first lane, and leaves the rest to the background.
func (d *dialer) begin(ctx context.Context) {
	if !d.eager {
		return
	}
	until := d.conn.Opened.Add(d.socket.due)
	if d.wait && hasTime(ctx, until) && (d.listener == nil || d.listener.queue.isAccepting()) && !d.awaitFirst(ctx, until) && ctx.Err() == nil {
		d.awaitReset(ctx, d.noteSilence())
	}
	d.socket.watchFirst()
	if d.FixedLink {
		until = d.conn.Opened.Add(d.attemptTimeout())
	}
	if d.wait && (hasTime(ctx, until) || d.FixedLink) {
		d.awaitTry(ctx.Done(), func() time.Time { return until })
	}
	d.mu.Lock()
	decided := d.trying == nil && (!d.expected || isClosed(d.first))
	d.mu.Unlock()
	if decided {
		d.conn.mu.Lock()
		d.conn.account.graceUntil = time.Time{}
		d.conn.mu.Unlock()
		d.countOnce()
	}
}

// hasTime reports whether a wait would leave most of the dial's time to its caller.
func hasTime(ctx context.Context, until time.Time) bool {
	deadline, limited := ctx.Deadline()
	return !limited || 4*time.Until(until) <= time.Until(deadline)
}

// awaitFirst reports whether the socket's first bytes, or its end, came in time.
func (d *dialer) awaitFirst(ctx context.Context, until time.Time) bool {
	_ = d.socket.SetReadDeadline(until)
	stop := context.AfterFunc(ctx, func() { _ = d.socket.SetReadDeadline(time.Unix(1, 0)) })
	_ = d.socket.awaitFirst()
	// An interrupt that comes late costs the stream's first read one retry.
	stop()
	_ = d.socket.SetReadDeadline(time.Time{})
	if !d.socket.lookAtFirst() {
		return false
	}
	if d.socket.state.Load() == sawNoGreeting && d.listener == nil {
		d.history.remember(&d.history.silentUntil)
	}
	return true
}

// noteSilence follows a wait that brought nothing. It returns what kind of listener there is, if that is local.
func (d *dialer) noteSilence() legacy.Release {
	if d.listener != nil {
		return legacy.Greeter
	}
	if !d.route.Local {
		d.history.remember(&d.history.silentUntil)
		return legacy.Plain
	}
	local, _ := legacy.FindLocal(addrPort(d.conn.Local).Addr(), d.to, d.route.Interface)
	if local.Release == legacy.Greeter {
		d.history.remember(&d.history.slowUntil)
		return legacy.Greeter
	}
	d.history.remember(&d.history.silentUntil)
	if local.Release == legacy.First || d.Dir == "" && d.ruledOut[link.RDMA] != nil { // a listener without shm holds no name
		d.mu.Lock()
		d.expected = false
		d.mu.Unlock()
	}
	return local.Release
}
