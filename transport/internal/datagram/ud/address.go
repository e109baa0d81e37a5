//go:build linux

package ud

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// chooseDevice binds the member id. A queue pair lives on one port of one device,
// so a wildcard stands for the first local address that has one.
func (l *Link) chooseDevice(ip netip.Addr, group netip.AddrPort) error {
	candidates := []netip.Addr{ip}
	if ip.IsUnspecified() {
		var err error
		if candidates, err = l.localAddresses(ip.Is4(), group); err != nil {
			return err
		}
	}
	var first error
	for _, ip := range candidates {
		err := l.bindMember(ip)
		if err == nil {
			return nil
		}
		first = cmp.Or(first, fmt.Errorf("%v: %w", ip, err))
	}
	if ip.IsUnspecified() && (first == nil || errors.Is(first, cm.ErrNoDevice)) || ip.IsLoopback() {
		return fmt.Errorf(`%w for %v (use the address of an interface that "rdma link" lists, or the "udp" network)`, cm.ErrNoDevice, ip)
	}
	return first
}

func (l *Link) bindMember(ip netip.Addr) error {
	id, err := l.newID(l.memberEvent)
	if err != nil {
		return err
	}
	if err = id.Bind(cm.IP(netip.AddrPortFrom(ip, 0))); err == nil {
		l.device, err = id.Device()
	}
	if err != nil {
		return errors.Join(err, id.Close())
	}
	l.member, l.port, l.self, l.zone = id, id.Port(), netip.AddrPortFrom(ip, 0), ip.Zone()
	if l.zone != "" {
		return nil
	}
	gids, err := l.device.GIDs()
	if i := slices.IndexFunc(gids, func(e verbs.GIDEntry) bool { return e.GID.Addr() == ip }); i >= 0 {
		if ifi, err := net.InterfaceByIndex(gids[i].IfIndex); err == nil {
			l.zone = ifi.Name
		}
	}
	return err
}

// localAddresses lists the addresses that a wildcard may stand for, best first.
func (l *Link) localAddresses(only4 bool, group netip.AddrPort) ([]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	if l.cfg.Interface != nil {
		interfaces = []net.Interface{*l.cfg.Interface}
	}
	var ips []netip.Addr
	for _, ifi := range interfaces {
		addrs, _ := ifi.Addrs() // an interface that has just gone offers none
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			ip := prefix.Addr()
			if err != nil || ifi.Flags&net.FlagUp == 0 || only4 && ip.Is6() || group.Addr().Is6() && ip.Is4() {
				continue
			}
			if ip.IsLinkLocalUnicast() {
				ip = ip.WithZone(ifi.Name)
			}
			ips = append(ips, ip)
		}
	}
	routed := routeSource(group)
	rank := func(ip netip.Addr) int {
		return slices.Index([]bool{ip == routed, ip.IsGlobalUnicast(), !ip.IsLoopback(), true}, true)
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return rank(a) - rank(b) })
	return ips, nil
}

// routeSource returns the address that the routing table would send from, if any.
func routeSource(to netip.AddrPort) netip.Addr {
	if !to.IsValid() {
		return netip.Addr{}
	}
	probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to)) // sends nothing
	if err != nil {
		return netip.Addr{}
	}
	defer probe.Close()
	return probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

// listen starts answering look-ups.
func (l *Link) listen(local netip.AddrPort) error {
	id, err := l.newID(l.answer)
	if err != nil {
		return err
	}
	if err := id.Bind(cm.IP(local)); err != nil {
		return err
	}
	l.local = netip.AddrPortFrom(local.Addr(), id.LocalAddr().AddrPort().Port())
	l.self = netip.AddrPortFrom(l.self.Addr(), l.local.Port())
	return id.Listen(0)
}

// A SIDR reply's private data is this magic, which ends in a version, and our MTU
// as two big-endian bytes. Later releases may add to it.
const replyMagic = "RLUD\x01"

func (l *Link) answer(e cm.Event) {
	if e.Type != cm.EventConnectRequest {
		return
	}
	defer e.ID.Close() // which refuses the request, unless it was accepted
	if !l.sameDevice(e.ID) {
		return
	}
	l.peers.mu.Lock()
	mtu := l.mtu(l.age())
	l.peers.mu.Unlock()
	// The asker repeats its request if this answer is lost.
	_ = e.ID.StartAccept(cm.Params{QPN: l.qp.Num(), PrivateData: binary.BigEndian.AppendUint16([]byte(replyMagic), uint16(mtu))})
}

// replyMTU returns the MTU that a SIDR reply states, or the largest if it has none.
func replyMTU(private []byte) int {
	if len(private) < len(replyMagic)+2 || string(private[:len(replyMagic)]) != replyMagic {
		return largestMTU
	}
	return max(verbs.MTU256.Bytes(), int(binary.BigEndian.Uint16(private[len(replyMagic):])))
}

func (l *Link) sameDevice(id *cm.ID) bool {
	device, err := id.Device()
	return err == nil && device == l.device && id.Port() == l.port
}

// origin is how a completion names its sender.
type origin struct {
	node netip.Addr
	qpn  uint32
}

// node names the port at the other end of a path. On RoCE that is its IP address.
// InfiniBand does not carry IP addresses, so there the name is made from the LID,
// in a prefix that is never routed (RFC 6666).
func (l *Link) node(gid verbs.GID, lid uint16) netip.Addr {
	if !l.roce {
		return netip.AddrFrom16([16]byte{0: 1, 14: byte(lid >> 8), 15: byte(lid)})
	}
	if ip := gid.Addr(); !ip.IsLinkLocalUnicast() {
		return ip
	}
	return gid.Addr().WithZone(l.zone)
}

// standInPort gives a port number to a sender that states none. The range lies
// above Linux's ephemeral ports.
func standInPort(qpn uint32) uint16 {
	const first = 61000
	return uint16(first + qpn%(1<<16-first))
}
