//go:build linux

package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// DefaultBacklog is the backlog of a listener that names none.
const DefaultBacklog = 1024

// backlog counts a listener's unanswered requests. The kernel's own limit counts
// only unread events, and the channel reads each one at once.
type backlog struct {
	limit     atomic.Int64 // zero unless listening
	waiting   atomic.Int64
	overflows atomic.Uint64
}

// Bind gives the id a local address. Port 0 picks a free port, which LocalAddr
// then shows. A specific address also gives the id its device. The IPv6 wildcard
// takes IPv4 too, subject to SetIPv6Only.
func (id *ID) Bind(addr Addr) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.failure != nil {
		return opError("bind", addr, id.failure)
	}
	if err := id.bind(addr); err != nil {
		return opError("bind", addr, id.bindError(addr, err))
	}
	return opError("bind", addr, id.refresh())
}

func (id *ID) bind(addr Addr) (err error) {
	req := abi.UCMBind{ID: id.handle}
	if req.AddrSize, err = addr.encode(&req.Addr); err != nil {
		return err
	}
	return inOrder(id.command(abi.RDMA_USER_CM_CMD_BIND, abi.Bytes(&req), nil), "an id is bound once, before it resolves or listens")
}

func (id *ID) bindError(addr Addr, err error) error {
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return portInUse(err)
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("%w (ports below 1024 need CAP_NET_BIND_SERVICE)", err)
	case !errors.Is(err, unix.EADDRNOTAVAIL) || addr.isIB:
		return routeError(addr, err)
	case addr.ip.Port() != 0 && id.canBind(addr.ip.Addr()):
		// A clash with a wildcard has the errno of a foreign address (cma_check_port).
		return portInUse(err)
	default:
		return fmt.Errorf("%w (it must be an address of this host, with a port free)", err)
	}
}

// canBind reports whether some port of ip can be bound.
func (id *ID) canBind(ip netip.Addr) bool {
	probe, err := id.channel.newID(Config{PortSpace: id.space})
	if err != nil {
		return false
	}
	probe.mu.Lock()
	defer probe.mu.Unlock()
	err = probe.bind(IP(netip.AddrPortFrom(ip, 0)))
	_, _ = probe.release() // the caller has a better error to report
	return err == nil
}

// Listen makes a bound id a listener. Each request arrives as an
// [EventConnectRequest]. At most backlog of them, or [DefaultBacklog] if it is
// zero, wait to be accepted, rejected or closed; any more are rejected at once.
func (id *ID) Listen(backlog int) error {
	return id.do("listen", func() error {
		if backlog < 0 {
			return invalid("the backlog %d is negative", backlog)
		}
		if id.backlog.limit.Load() != 0 {
			return invalid("the id is already listening")
		}
		id.backlog.limit.Store(int64(cmp.Or(backlog, DefaultBacklog)))
		// The kernel drops silently what exceeds its backlog, so it gets the largest.
		req := abi.UCMListen{ID: id.handle}
		err := id.command(abi.RDMA_USER_CM_CMD_LISTEN, abi.Bytes(&req), nil)
		if err == nil {
			return id.refresh()
		}
		id.backlog.limit.Store(0)
		if errors.Is(err, unix.EADDRINUSE) || errors.Is(err, unix.EADDRNOTAVAIL) {
			return portInUse(err)
		}
		return inOrder(err, "only an id that is bound and not connecting can listen")
	})
}

// Overflows returns how many requests a listener has rejected for a full backlog.
func (id *ID) Overflows() uint64 { return id.backlog.overflows.Load() }

// NextRequest waits for a listener's next request and returns its new id, which
// the caller accepts or rejects, and closes in the end. It skips the listener's
// other events, unless they report a failure.
func (id *ID) NextRequest(ctx context.Context) (*ID, Peer, error) {
	if id.backlog.limit.Load() == 0 {
		return nil, Peer{}, id.do("next request", func() error { return invalid("the id is not listening") })
	}
	for {
		event, err := id.NextEvent(ctx)
		if err := cmp.Or(err, event.Err); err != nil {
			return nil, Peer{}, err
		}
		if event.Type == EventConnectRequest {
			return event.ID, event.Peer, nil
		}
	}
}

// admit makes an ID for the kernel id of a request, or returns nil if there is
// no listener or no room. The caller holds io and not the listener's mu.
func (c *Channel) admit(listener *ID, handle uint32) *ID {
	if listener == nil {
		return nil
	}
	b := &listener.backlog
	if b.waiting.Load() >= b.limit.Load() {
		b.overflows.Add(1)
		return nil
	}
	child := &ID{uid: lastUID.Add(1), handle: handle, space: listener.space, qpType: listener.qpType, channel: c}
	child.phase, child.heldIn = phaseRequested, b
	b.waiting.Add(1)
	if c.register(child.uid, child) != nil {
		b.waiting.Add(-1)
		return nil
	}
	return child
}

// adopt completes the id of a request. The caller holds the listener's mu.
func (id *ID) adopt(listener *ID, peer Peer) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.failure != nil {
		return id.failure
	}
	id.context, id.handler = listener.context, listener.handler
	id.responderResources, id.initiatorDepth = peer.ResponderResources, peer.InitiatorDepth
	if listener.qp != nil {
		id.listenerQPN = listener.qp.Num()
	}
	if err := id.refresh(); err != nil {
		return err
	}
	// The kernel gives a request's addresses no scope.
	if ip := id.local.ip.Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
		zone := listener.local.ip.Addr().Zone()
		if zone == "" {
			zone = interfaceWith(ip)
		}
		id.local, id.remote = id.local.withZone(zone), id.remote.withZone(zone)
	}
	return nil
}

// leaveBacklog frees the place of a request that has been answered.
func (id *ID) leaveBacklog() {
	if id.heldIn != nil {
		id.heldIn.waiting.Add(-1)
		id.heldIn = nil
	}
}
