//go:build linux

package device

import (
	"bytes"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

const (
	firstEphemeralPort = 32768
	ephemeralPorts     = 61000 - firstEphemeralPort
	maxBacklog         = 1024
	hopLimit           = 64
	packetLifetime     = 16 // 4.096 µs << 16
)

type portKey struct{ space, port uint16 }

func parseSockaddr(b []byte, size uint16) (netip.AddrPort, error) {
	port := be.Uint16(b[2:])
	switch family := native.Uint16(b); {
	case family == unix.AF_INET && size == unix.SizeofSockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port), nil
	case family == unix.AF_INET6 && size == unix.SizeofSockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[8:])), port), nil
	case family == unix.AF_IB:
		return netip.AddrPort{}, refuse(unix.ENODEV, "AF_IB does not work on RoCE")
	default:
		return netip.AddrPort{}, refuse(unix.EINVAL, "an address of family %d and %d bytes", family, size)
	}
}

func putSockaddr(b []byte, a netip.AddrPort) (size uint16) {
	if !a.Addr().IsValid() {
		return 0
	}
	be.PutUint16(b[2:], a.Port())
	if a.Addr().Is4() {
		native.PutUint16(b, unix.AF_INET)
		copy(b[4:], a.Addr().AsSlice())
		return unix.SizeofSockaddrInet4
	}
	native.PutUint16(b, unix.AF_INET6)
	copy(b[8:], a.Addr().AsSlice())
	return unix.SizeofSockaddrInet6
}

func (id *cmID) serviceID(port uint16) uint64 { return uint64(id.space)<<16 | uint64(port) }

func (id *cmID) putSockaddrIB(b []byte, a netip.AddrPort) (size uint16) {
	raw := a.Addr().As16()
	native.PutUint16(b, unix.AF_IB)
	be.PutUint16(b[2:], defaultPKey)
	copy(b[8:], raw[:])
	be.PutUint64(b[24:], id.serviceID(a.Port()))
	return 48
}

func (id *cmID) bindCommand(req *abi.UCMBind, _ []byte) error {
	addr, err := parseSockaddr(req.Addr[:], req.AddrSize)
	if err != nil {
		return err
	}
	return id.bind(addr)
}

func (id *cmID) bind(addr netip.AddrPort) error {
	d, ip := id.dev, addr.Addr()
	card := d.cardWith(ip)
	switch {
	case id.state != idIdle:
		return refuse(unix.EINVAL, "already bound")
	case ip.IsUnspecified():
	case card == nil:
		return refuse(unix.EADDRNOTAVAIL, "%v is not an address of the device", ip)
	case !card.present:
		return refuse(unix.ENODEV, "the device has been removed")
	}
	if addr.Port() == 0 {
		port, ok := d.freePort(id.space)
		if !ok {
			return refuse(unix.EADDRNOTAVAIL, "no port is free")
		}
		addr = netip.AddrPortFrom(ip, port)
	}
	if err := id.checkPort(addr, id.reuse); err != nil {
		return err
	}
	key := portKey{id.space, addr.Port()}
	d.ports[key] = append(d.ports[key], id)
	id.local, id.holdsPort, id.card, id.state = addr, true, card, idBound
	return nil
}

func (d *device) freePort(space uint16) (uint16, bool) {
	for range ephemeralPorts {
		d.nextPort = (d.nextPort + 1) % ephemeralPorts
		if port := firstEphemeralPort + d.nextPort; d.ports[portKey{space, port}] == nil {
			return port, true
		}
	}
	return 0, false
}

// oneFamily says whether the id's binding leaves the other address family alone.
func (id *cmID) oneFamily(ip netip.Addr) bool { return ip.Is4() || id.v6Only }

// checkPort follows cma_check_port.
func (id *cmID) checkPort(addr netip.AddrPort, reuse bool) error {
	ip := addr.Addr()
	for _, other := range id.dev.ports[portKey{id.space, addr.Port()}] {
		theirs := other.local.Addr()
		switch {
		case other == id, reuse && other.reuse:
		case ip.Is4() != theirs.Is4() && id.oneFamily(ip) && other.oneFamily(theirs):
		case ip.IsUnspecified() || theirs.IsUnspecified():
			return refuse(unix.EADDRNOTAVAIL, "%v overlaps %v", addr, other.local)
		case ip == theirs:
			return refuse(unix.EADDRINUSE, "%v is bound", addr)
		}
	}
	return nil
}

func (id *cmID) releasePort() {
	if !id.holdsPort {
		return
	}
	id.holdsPort = false
	ports, key := id.dev.ports, portKey{id.space, id.local.Port()}
	if ports[key] = without(ports[key], id); len(ports[key]) == 0 {
		delete(ports, key)
	}
}

func (id *cmID) listen(req *abi.UCMListen, _ []byte) error {
	if id.state == idIdle {
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
			return err
		}
	}
	if id.state != idBound {
		return refuse(unix.EINVAL, "cannot listen in state %d", id.state)
	}
	if err := id.checkPort(id.local, false); err != nil {
		return err
	}
	id.state, id.reuse, id.backlog = idListening, false, req.Backlog
	if req.Backlog == 0 || req.Backlog > maxBacklog {
		id.backlog = maxBacklog
	}
	return nil
}

// findListener returns the id that listens where this one is going, or nil.
func (id *cmID) findListener() *cmID {
	to := id.remote.Addr()
	bound := id.dev.ports[portKey{id.space, id.remote.Port()}]
	i := slices.IndexFunc(bound, func(l *cmID) bool {
		ip := l.local.Addr()
		return l.state == idListening && (ip == to && l.card == id.dev.cardWith(to) || ip.IsUnspecified() && (ip.Is4() == to.Is4() || !l.oneFamily(ip)))
	})
	if i < 0 {
		return nil
	}
	return bound[i]
}

func (id *cmID) resolveAddr(req *abi.UCMResolveAddr, _ []byte) error {
	to, err := parseSockaddr(req.DstAddr[:], req.DstSize)
	if err != nil {
		return err
	}
	wildcard, loopback := netip.IPv6Unspecified(), netip.IPv6Loopback()
	if to.Addr().Is4() {
		wildcard, loopback = netip.IPv4Unspecified(), netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if id.state == idIdle {
		from := netip.AddrPortFrom(wildcard, 0)
		if req.SrcSize > 0 {
			from, err = parseSockaddr(req.SrcAddr[:], req.SrcSize)
		}
		if err == nil {
			err = id.bind(from)
		}
		if err != nil {
			return err
		}
	}
	if id.state != idBound || id.local.Addr().Is4() != to.Addr().Is4() {
		return refuse(unix.EINVAL, "cannot resolve %v from %v in state %d", to, id.local, id.state)
	}
	if to.Addr().IsUnspecified() {
		to = netip.AddrPortFrom(loopback, to.Port())
	}
	card, from := id.card, id.local.Addr()
	if card == nil {
		card, from = id.dev.routeSource(to.Addr())
	}
	if card == nil || !card.present || id.dev.cardWith(to.Addr()) == nil && !to.Addr().IsMulticast() {
		id.report(cmAddrError, -int32(unix.ENODEV), abi.UCMEventResp{})
		return nil
	}
	id.local, id.remote, id.card, id.state = netip.AddrPortFrom(from, id.local.Port()), to, card, idAddrResolved
	id.announce(cmAddrResolved)
	return nil
}

// routeSource is the routing table: an address is reached from the first address
// of its own card, and a group from that of the first card. The card is nil if there is no route.
func (d *device) routeSource(to netip.Addr) (*card, netip.Addr) {
	c := d.cardWith(to)
	if to.IsMulticast() {
		c = d.cards[0]
	}
	if c != nil {
		if g, ok := c.findGID(func(g gid) bool { return !g.foreign() && g.addr.Is4() == to.Is4() }); ok {
			return c, g.addr
		}
	}
	return nil, netip.Addr{}
}

func (id *cmID) resolveRoute(req *abi.UCMResolveRoute, _ []byte) error {
	if id.state != idAddrResolved || req.TimeoutMs == 0 {
		return refuse(unix.EINVAL, "cannot resolve a route in state %d within %d ms", id.state, req.TimeoutMs)
	}
	if id.card.InfiniBand && id.card.unmanaged {
		id.report(cmRouteError, -int32(unix.ETIMEDOUT), abi.UCMEventResp{})
		return nil
	}
	id.state = idRouteResolved
	id.announce(cmRouteResolved)
	return nil
}

// setPath takes only the path that a query would give, apart from its service id and flow label.
func (id *cmID) setPath(entry []byte) error {
	if id.state != idAddrResolved || len(entry) != pathEntrySize || native.Uint32(entry) != primaryPath {
		return refuse(unix.EINVAL, "cannot take a path of %d bytes in state %d", len(entry), id.state)
	}
	if got, want := entry[8:], id.path(); !bytes.Equal(got[8:44], want[8:44]) || !bytes.Equal(got[48:], want[48:]) {
		return refuse(unix.ENOSYS, "paths other than %x are not modelled", want)
	}
	id.state = idRouteResolved
	id.announce(cmRouteResolved)
	return nil
}

// flowLabel is the same from both ends.
func (id *cmID) flowLabel() uint32 {
	return uint32(id.local.Port()) * uint32(id.remote.Port()) % 0xfffff
}

func (id *cmID) routeTo(addr netip.Addr) abi.AHAttr {
	source, _ := id.card.gidOf(id.local.Addr())
	return abi.AHAttr{IsGlobal: 1, PortNum: portNumber, GRH: abi.GlobalRoute{
		DGID: addr.As16(), SGIDIndex: source.index, HopLimit: hopLimit, TrafficClass: id.tos, FlowLabel: id.flowLabel(),
	}}
}

func (id *cmID) query(req *abi.UCMQuery, out []byte) error {
	var resp abi.UCMQueryAddrResp
	if id.card != nil {
		resp = abi.UCMQueryAddrResp{NodeGUID: id.card.wireGUID(), PortNum: portNumber, Pkey: defaultPKey, IbdevIndex: id.card.index}
	}
	switch req.Option {
	case abi.RDMA_USER_CM_QUERY_ADDR:
		resp.SrcSize, resp.DstSize = putSockaddr(resp.SrcAddr[:], id.local), putSockaddr(resp.DstAddr[:], id.remote)
	case abi.RDMA_USER_CM_QUERY_GID:
		resp.SrcSize, resp.DstSize = id.putSockaddrIB(resp.SrcAddr[:], id.local), id.putSockaddrIB(resp.DstAddr[:], id.remote)
	case abi.RDMA_USER_CM_QUERY_PATH:
		return id.queryPath(out)
	default:
		return refuse(unix.ENOSYS, "no query %d", req.Option)
	}
	return reply(out, resp)
}

func (id *cmID) queryPath(out []byte) error {
	if id.state < idRouteResolved {
		return reply(out, abi.UCMQueryPathResp{})
	}
	if err := reply(out, abi.UCMQueryPathResp{NumPaths: 1}); err != nil {
		return err
	}
	if room := out[8:]; len(room) >= pathEntrySize {
		copy(room, append(native.AppendUint64(nil, primaryPath), id.path()...))
	}
	return nil
}

// An entry is 8 bytes that begin with flags, and a path record.
const (
	pathEntrySize = 72
	primaryPath   = abi.IB_PATH_GMP | abi.IB_PATH_PRIMARY | abi.IB_PATH_BIDIRECTIONAL
)

func (id *cmID) path() []byte {
	const exactly, reversible, rate100 = 2 << 6, 1 << 7, 16
	path, to, from := make([]byte, pathEntrySize-8), id.remote.Addr().As16(), id.local.Addr().As16()
	be.PutUint64(path, id.serviceID(id.remote.Port()))
	copy(path[8:], to[:])
	copy(path[24:], from[:])
	be.PutUint32(path[44:], id.flowLabel()<<8|hopLimit)
	path[48], path[49] = id.tos, reversible
	be.PutUint16(path[50:], defaultPKey)
	path[54], path[55], path[56] = exactly|id.card.pathMTU(), exactly|rate100, exactly|packetLifetime
	return path
}
