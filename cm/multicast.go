//go:build linux

package cm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

// JoinMode says whether a member of a group receives.
type JoinMode uint16

// The kinds of membership.
const (
	FullMember JoinMode = abi.RDMA_MC_JOIN_FLAG_FULLMEMBER          // sends and receives
	SendOnly   JoinMode = abi.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER // draws no traffic to the port
)

// Group is an id's membership of a multicast group.
type Group struct {
	id   *ID
	uid  uint64
	addr Addr
	mode JoinMode

	// Set by the time Join returns.
	ah   verbs.AHAttr
	qkey uint32

	// Guarded by id.mu.
	joined   bool
	handle   uint32    // the kernel's name for the membership, unless byHand
	byHand   bool      // joined by joinIPv6
	socket   io.Closer // holds the membership that joinIPv6 made
	attached *verbs.QP
}

// Addr returns the group's address, without a port.
func (g *Group) Addr() Addr { return g.addr }

// AH returns the path to the group. Send along it to [verbs.MulticastQPN] with
// the group's QKey. Its DGID and DLID are what a queue pair attaches to.
func (g *Group) AH() verbs.AHAttr { return g.ah }

// QKey returns the group's Q_Key: [UDQKey], except in the IPoIB port space.
func (g *Group) QKey() uint32 { return g.qkey }

// Join makes a datagram id a member of a group: an IPv4 or IPv6 multicast
// address, whose port is ignored, or on InfiniBand a multicast GID. The id must
// be bound to a specific address or resolved, and not listening. If a queue pair
// is attached, a full member's datagrams are delivered to it.
//
// An [EventMulticastError] later means that the group has been lost; leave it
// and join again.
func (id *ID) Join(ctx context.Context, group Addr, mode JoinMode) (*Group, error) {
	if !group.isIB {
		group = IP(netip.AddrPortFrom(group.ip.Addr(), 0))
	}
	g := &Group{id: id, uid: lastUID.Add(1), addr: group, mode: mode}
	w := &waiter{answers: []EventType{EventMulticastJoin, EventMulticastError}, group: g}
	_, err := id.await(ctx, fmt.Sprint("join ", group), w, func() error {
		err := g.start()
		if err == nil && g.byHand {
			id.wake(result{}, w.is)
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, g.Leave())
	}
	return g, nil
}

// errNotSupported is the kernel's internal ENOTSUPP, which has no name in Go.
const errNotSupported = unix.Errno(524)

func (g *Group) start() (err error) {
	id := g.id
	if err := g.check(); err != nil {
		return err
	}
	req := abi.UCMJoinMcast{UID: g.uid, ID: id.handle, JoinFlags: uint16(g.mode)}
	if req.AddrSize, err = g.addr.encode(&req.Addr); err != nil {
		return err
	}
	if g.qkey, err = id.datagramQKey(); err != nil {
		return err
	}
	if err := id.channel.register(g.uid, id); err != nil {
		return err
	}
	var resp abi.UCMCreateIDResp
	err = id.command(abi.RDMA_USER_CM_CMD_JOIN_MCAST, abi.Bytes(&req), abi.Bytes(&resp))
	g.handle, g.byHand = resp.ID, errors.Is(err, errNotSupported) && g.addr.ip.Addr().Is6()
	if err != nil && !g.byHand {
		id.channel.unregister(g.uid)
		return inOrder(err, "an id that listens or has a route cannot join; use one that is only bound")
	}
	if id.groups == nil {
		id.groups = make(map[uint64]*Group)
	}
	id.groups[g.uid] = g
	if g.byHand {
		return g.joinIPv6()
	}
	return nil
}

func (g *Group) check() error {
	for _, other := range g.id.groups {
		if other.addr == g.addr {
			return explain("the id is a member already", unix.EADDRINUSE)
		}
	}
	switch {
	case !g.id.datagram():
		return invalid("only datagram ids join groups; use PortSpaceUDP")
	case !g.addr.isIB && !g.addr.ip.Addr().IsMulticast():
		return invalid("not a multicast address")
	case g.mode != FullMember && g.mode != SendOnly:
		return invalid("unknown mode %d", g.mode)
	case !g.id.device.known():
		return errNoDeviceYet
	default:
		return nil
	}
}

// onEvent handles the answer to a join, or the loss of the group.
func (g *Group) onEvent(raw *abi.UCMEventResp) (EventType, error) {
	var err error
	switch peer := g.id.decodePeer(raw); {
	case EventType(raw.Event) == EventMulticastError:
		err = errno(int32(raw.Status))
	case peer.QKey != g.qkey:
		err = wrongQKey(peer.QKey, g.qkey)
	case !g.joined:
		err = g.attach(peer.AH)
	}
	if err != nil {
		return EventMulticastError, fmt.Errorf("group %v: %w", g.addr, err)
	}
	return EventMulticastJoin, nil
}

// attach completes a join. The connection manager makes the port a member, but
// delivers to no queue pair.
func (g *Group) attach(ah verbs.AHAttr) error {
	g.ah, g.joined = ah, true
	if qp := g.id.qp; qp != nil && g.mode == FullMember {
		if err := qp.AttachMulticast(ah.DGID, ah.DLID); err != nil {
			return err
		}
		g.attached = qp
	}
	return nil
}

// joinIPv6 does what the kernel refuses to do for IPv6 on RoCE v2
// (cma_iboe_join_multicast): there a group is just an IP group, whose membership
// an ordinary socket can hold.
func (g *Group) joinIPv6() error {
	const hopLimit = 64 // as the kernel gives IPv4 groups
	source, err := g.id.ipv6Source()
	if err != nil {
		return err
	}
	group := g.addr.ip.Addr().As16()
	if g.mode == FullMember {
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return os.NewSyscallError("socket", err)
		}
		g.socket = os.NewFile(uintptr(fd), "IPv6 membership")
		request := unix.IPv6Mreq{Multiaddr: group, Interface: uint32(source.IfIndex)}
		if err := unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &request); err != nil {
			return os.NewSyscallError("IPV6_JOIN_GROUP", err)
		}
	}
	return g.attach(verbs.AHAttr{Port: source.Port, Global: true, DGID: group, SGIDIndex: uint8(source.Index), HopLimit: hopLimit})
}

// ipv6Source returns the GID of the id's own address if that is IPv6, and else
// that of an IPv6 address on the same interface, a global one by preference.
func (id *ID) ipv6Source() (verbs.GIDEntry, error) {
	if err := id.device.open(); err != nil {
		return verbs.GIDEntry{}, err
	}
	table, err := id.device.context.LocalGIDs()
	if err != nil {
		return verbs.GIDEntry{}, err
	}
	table = slices.DeleteFunc(table, func(e verbs.GIDEntry) bool {
		return e.Port != id.device.port || e.Type != verbs.GIDTypeRoCEv2
	})
	local := id.local.ip.Addr().WithZone("")
	var best verbs.GIDEntry
	if own := slices.IndexFunc(table, func(e verbs.GIDEntry) bool { return e.GID.Addr() == local }); own >= 0 {
		if local.Is6() {
			return table[own], nil
		}
		for _, e := range table {
			if e.IfIndex == table[own].IfIndex && e.GID.Addr().Is6() && !best.GID.Addr().IsGlobalUnicast() {
				best = e
			}
		}
	}
	if best.Port == 0 {
		return best, explain(fmt.Sprintf("an IPv6 group needs an IPv6 address on the interface of %v", local), unix.EADDRNOTAVAIL)
	}
	return best, nil
}

// Leave ends the membership and detaches the queue pair. No event of the group
// starts to be delivered afterwards. Leaving again does nothing.
func (g *Group) Leave() error {
	g.id.mu.Lock()
	defer g.id.mu.Unlock()
	return opError("leave", g.addr, g.release())
}

func (g *Group) release() error {
	id := g.id
	if id.groups[g.uid] == nil {
		return nil
	}
	delete(id.groups, g.uid)
	id.channel.unregister(g.uid)
	id.queue = slices.DeleteFunc(id.queue, func(e Event) bool { return e.Group == g })

	var errs []error
	if g.attached != nil {
		errs = append(errs, g.attached.DetachMulticast(g.ah.DGID, g.ah.DLID))
	}
	if g.socket != nil {
		errs = append(errs, g.socket.Close())
	}
	if !g.byHand {
		req := abi.UCMDestroyID{ID: g.handle}
		var resp abi.UCMDestroyIDResp
		errs = append(errs, id.command(abi.RDMA_USER_CM_CMD_LEAVE_MCAST, abi.Bytes(&req), abi.Bytes(&resp)))
	}
	// A queue pair that is closed, or a device that is gone, has left already.
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool {
		return errors.Is(err, verbs.ErrClosed) || errors.Is(err, ErrDeviceRemoved)
	})...)
}
