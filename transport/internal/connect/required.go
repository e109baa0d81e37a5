//go:build linux

package connect

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/legacy"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// requiredTimeout bounds the setting up of a connection that has no TCP to fall back to.
const requiredTimeout = 30 * time.Second

// dialRequired dials where only a fast link will do. The first release's
// listeners would take a TCP connection for a client of their own, so it first
// finds out, for each address in turn, which release listens there.
func dialRequired(ctx context.Context, s *Settings, d *net.Dialer, address string) (*Conn, error) {
	if s.Network == "shm" && legacy.IsPath(address) {
		return dialPath(ctx, s, address)
	}
	addresses, err := resolve(ctx, s, d, address)
	var first error
	for _, to := range addresses {
		var c *Conn
		if c, err = s.newTarget(to).dialRequired(ctx, d); err == nil {
			return c, nil
		}
		if _, wrapped := err.(*net.OpError); !wrapped { //nolint:errorlint // only the outermost form matters
			err = &net.OpError{Op: "dial", Source: d.LocalAddr, Addr: net.TCPAddrFromAddrPort(to), Err: err}
		}
		if first = cmp.Or(first, err); ctx.Err() != nil {
			break
		}
	}
	return nil, cmp.Or(first, err)
}

var errTurnedAway = reason.New(reason.Limit, "%w: the listener reset the connection; its backlog may be full (call Accept sooner, or raise ListenConfig.Backlog and BacklogBytes)", syscall.ECONNREFUSED)

var errResolved = errors.New("the address has been noted")

// resolve returns the addresses that package net would dial, in its order.
func resolve(ctx context.Context, s *Settings, d *net.Dialer, address string) (addresses []netip.AddrPort, err error) {
	lister := net.Dialer{Resolver: d.Resolver, LocalAddr: d.LocalAddr, FallbackDelay: -1}
	lister.SetMultipathTCP(false)
	lister.Control = func(network, address string, _ syscall.RawConn) error {
		addresses = append(addresses, destination(network, address))
		return errResolved
	}
	// The context's values are hidden, since a trace would hear of these as failed connections.
	bare, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	if ctx.Err() != nil {
		bare = ctx
	}
	if _, err = lister.DialContext(bare, s.TCP, address); len(addresses) > 0 {
		return addresses, nil
	}
	if opErr, ok := errors.AsType[*net.OpError](err); ok && ctx.Err() != nil && bare != ctx {
		opErr.Err = ctx.Err()
	}
	return nil, err
}

func (t *target) dialRequired(ctx context.Context, d *net.Dialer) (*Conn, error) {
	if t.ruledOut.all() {
		return nil, t.only(t.ruledOut)
	}
	c, failures, greets := t.dialFirstRelease(ctx, d)
	if c != nil {
		return c, nil
	}
	timeout := t.attemptTimeout()
	if !greets {
		if ctx.Err() != nil {
			return nil, t.unanswered(ctx)
		}
		if !t.Fabric.IsSet() && t.Dir == "" {
			return nil, t.only(failures)
		}
		timeout = attemptTimeouts * min(t.HandshakeTimeout, time.Hour) // the listener may be a plain one
	}

	single := *d
	single.SetMultipathTCP(false)
	tcp, t, err := dialMarked(ctx, t.Settings, &single, t.to.String())
	if greets && errors.Is(err, syscall.ECONNRESET) {
		return nil, t.only(t.obstacles(errTurnedAway))
	}
	if err != nil {
		return nil, err
	}
	if t.ruledOut.all() {
		_ = tcp.Close()
		return nil, t.only(t.ruledOut)
	}
	dl := t.newDialer(tcp)
	if t.listener != nil {
		t.listener.queue.expect(1)
		defer t.listener.queue.expect(-1)
	}
	until := time.Now().Add(timeout)
	answered := dl.awaitFirst(ctx, until)
	dl.awaitTry(ctx.Done(), func() time.Time { return until.Add(timeout) })
	if dl.conn.Link() != link.TCP {
		return dl.conn, nil
	}
	failures = dl.conn.Failures()
	turnedAway := dl.socket.state.Load() == holdsError
	dl.discard()
	switch {
	case greets && turnedAway:
		return nil, t.only(t.obstacles(errTurnedAway))
	case greets && !answered, ctx.Err() != nil:
		return nil, t.unanswered(ctx)
	}
	return nil, t.only(failures)
}

func (s *Settings) unanswered(ctx context.Context) error {
	cause := cmp.Or(ctx.Err(), context.DeadlineExceeded)
	return s.only(s.obstacles(reason.New(reason.Timeout, "the listener did not answer: %w (it may be stopped, or not calling Accept)", cause)))
}
