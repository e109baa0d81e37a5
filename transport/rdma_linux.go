package transport

import (
	"context"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/tcp"
)

func (s *settings) rdmaOptions() rdma.Options {
	return rdma.Options{RingSize: s.RingSize, Mode: s.waitMode(), Cores: s.PollCores, Optional: s.allowed[LinkTCP]}
}

var errPublic = reason.New(reason.Route, "the address is neither on-link nor private, so RDMA was not tried (dial the \"rdma\" network to insist)")

// offerRDMA connects over RDMA, ahead of the target's TCP connection.
func (c *choice) offerRDMA(ctx context.Context, t *target) error {
	options := c.rdmaOptions()
	if options.Optional {
		if err := rdma.Recall(t.to); err != nil {
			return err
		}
	}
	if err := rdma.CheckHost(); err != nil {
		return err
	}
	if options.Optional && !t.route.OnLink && !t.to.Addr().IsPrivate() {
		return errPublic
	}
	from := t.from
	if from.Port() == 0 {
		if err := t.bind(); err != nil {
			return err
		}
		from = netip.AddrPortFrom(from.Addr(), t.boundPort)
	}
	t.offer = &rdma.Offer{Options: options, From: from, To: t.to}
	t.offer.Patience = func() time.Duration { return c.patience(ctx, 1) }
	if t.offerErr = t.offer.Make(ctx); t.offerErr == nil {
		t.offerErr = t.offer.Mark(t.socket)
	}
	return t.offerErr
}

// confirmRDMA settles which link a socket that had an offer is on.
func (c *choice) confirmRDMA(ctx context.Context, t *target, socket *net.TCPConn) (*endpoint, error) {
	// Only now is a failure worth remembering: a server that is down, or still
	// starting, refuses TCP too, and says nothing about the one that follows it.
	defer func() {
		if t.offerErr != nil && c.allowed[LinkTCP] && ctx.Err() == nil {
			rdma.Remember(t.to, t.offerErr)
		}
	}()
	if t.offerErr == nil {
		t.offer.Patience = func() time.Duration { return c.patience(ctx, 1) }
		conn, err := t.offer.Confirm(ctx, socket)
		if t.offerErr = err; err == nil {
			return socketEndpoint(LinkRDMA, conn, socket), nil
		}
		t.failures = append(t.failures, linkError(LinkRDMA, err))
		if err = ctx.Err(); !c.allowed[LinkTCP] {
			err = c.noLink(t.failures)
		}
		if err != nil {
			_ = socket.Close()
			return nil, &net.OpError{Op: "dial", Addr: socket.RemoteAddr(), Err: err}
		}
	}
	if prefix := t.offer.Late(); prefix != nil {
		return tcpEndpoint(socket, &tcp.Late{Prefix: prefix, Size: rdma.ProofSize}), nil
	}
	return tcpEndpoint(socket, nil), nil
}

func (c *choice) withdrawOffers() {
	for _, t := range c.targets {
		if t.offer != nil {
			t.offer.Withdraw()
		}
	}
}

// rdmaQueue implements [rdma.Queue].
type rdmaQueue struct{ *Listener }

func (q rdmaQueue) Admit(size int) bool { return q.queue.admit(size) }
func (q rdmaQueue) Withdraw(size int)   { q.queue.withdraw(size) }
func (q rdmaQueue) Expect(delta int)    { q.queue.expect(delta) }

func (q rdmaQueue) Deliver(c *rdma.Conn, socket *net.TCPConn) {
	if c == nil {
		q.deliverTCP(socket)
	} else {
		q.queue.push(socketEndpoint(LinkRDMA, c, socket))
	}
}

func (l *Listener) addRDMA(address netip.AddrPort) error {
	raw, err := l.socket.SyscallConn()
	if err != nil {
		return err
	}
	var v6only int
	// The option fails on an IPv4 socket, where it does not matter.
	if err := raw.Control(func(fd uintptr) { v6only, _ = unix.GetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) }); err != nil {
		return err
	}
	fast, err := rdma.Listen(address, v6only == 1, l.settings.rdmaOptions(), rdmaQueue{l})
	if err == nil {
		l.fast, l.divert = append(l.fast, fast), fast.Divert
	}
	return err
}
