//go:build linux

package ud

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// attachBest makes an attachment for the link's address. A wildcard stands for the
// first local address that has a device.
func (l *Link) attachBest(ctx context.Context) (*attachment, error) {
	candidates := []netip.Addr{l.want}
	if l.want.IsUnspecified() {
		var err error
		if candidates, err = l.localAddresses(l.want.Is4(), l.group); err != nil {
			return nil, err
		}
	}
	var first error
	for _, ip := range candidates {
		a, err := l.bind(ip)
		if err == nil {
			return a, a.open(ctx)
		}
		first = cmp.Or(first, fmt.Errorf("%v: %w", ip, err))
	}
	if l.want.IsUnspecified() && (first == nil || errors.Is(first, cm.ErrNoDevice)) || l.want.IsLoopback() {
		return nil, fmt.Errorf(`%w for %v (use the address of an interface that "rdma link" lists, or the "udp" network)`, cm.ErrNoDevice, l.want)
	}
	return nil, first
}

// bind returns an attachment, not yet open, on the port that has a local address.
func (l *Link) bind(ip netip.Addr) (_ *attachment, err error) {
	a := &attachment{link: l, cfg: &l.cfg, local: netip.AddrPortFrom(l.want, 0), self: netip.AddrPortFrom(ip, 0), zone: ip.Zone()}
	a.peers.init()
	if a.member, err = l.newID(a.memberEvent); err != nil {
		return nil, err
	}
	a.life, a.end = context.WithCancelCause(l.life)
	if err = a.member.Bind(cm.IP(a.self)); err == nil {
		a.device, err = a.member.Device()
	}
	if err == nil && a.device.Device().IWARP {
		err = fmt.Errorf("%w: %s is an iWARP device, which has no datagrams", cm.ErrNoDevice, a.device.Device().Name)
	}
	if err != nil {
		return nil, errors.Join(err, a.close())
	}
	a.port = a.member.Port()
	return a, nil
}

// gidOf returns the entry of the port's GID table that has a RoCE address.
func (a *attachment) gidOf(ip netip.Addr) (verbs.GIDEntry, error) {
	gids, err := a.device.GIDs()
	if i := slices.IndexFunc(gids, func(e verbs.GIDEntry) bool { return e.Port == a.port && e.GID.Addr() == ip.WithZone("") }); i >= 0 {
		return gids[i], nil
	}
	return verbs.GIDEntry{}, cmp.Or(err, fmt.Errorf("%w: %s does not have %v", syscall.EADDRNOTAVAIL, a.device.Device().Name, ip))
}

// interfaceMTU returns the longest datagram that fits the interface of a GID. That of
// a VLAN or macvlan can be smaller than its port's.
func interfaceMTU(gid verbs.GIDEntry) int {
	const headers = 96 // what the kernel allows for (iboe_get_mtu)
	mtu := largestMTU
	if ifi, err := net.InterfaceByIndex(gid.IfIndex); err == nil {
		for mtu > verbs.MTU256.Bytes() && mtu+headers > ifi.MTU {
			mtu /= 2
		}
	}
	return mtu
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

// listen starts answering look-ups, in place of any earlier listener, and returns
// its address. The caller holds mu.
func (l *Link) listen(first *attachment) (local netip.AddrPort, err error) {
	if l.listener != nil {
		if err := l.listener.Close(); err != nil {
			return local, err
		}
	}
	if l.listener, err = l.newID(l.listenerEvent); err != nil {
		return local, err
	}
	if err := l.listener.Bind(cm.IP(netip.AddrPortFrom(first.local.Addr(), l.local.Port()))); err != nil {
		return local, err
	}
	return netip.AddrPortFrom(first.local.Addr(), l.listener.LocalAddr().AddrPort().Port()), l.listener.Listen(0)
}

func (l *Link) listenerEvent(e cm.Event) {
	switch e.Type {
	case cm.EventConnectRequest:
		if a := l.attached.Load().serving(e.ID); a != nil {
			a.answer(e.ID)
		} else if !l.spansPorts() {
			_ = e.ID.Close() // which refuses the request
		} else {
			l.background.Go(func() { // a handler must not wait for mu
				if a, err := l.attachAt(e.ID.LocalAddr().AddrPort().Addr().Unmap()); err == nil {
					a.answer(e.ID)
				}
				_ = e.ID.Close()
			})
		}
	case cm.EventAddrChange, cm.EventDeviceRemoval:
		l.stale.Store(true)
		signal(l.changed)
	case cm.EventChannelError:
		l.end(fmt.Errorf("%w (close the connection and open another)", errors.Join(syscall.ENETRESET, e.Err)))
	}
}

// A SIDR reply's private data is this magic, which ends in a version, and our MTU
// as two big-endian bytes. Later releases may add to it.
const replyMagic = "RLUD\x01"

func (a *attachment) answer(request *cm.ID) {
	defer request.Close()
	a.peers.mu.Lock()
	mtu := a.mtu(a.link.age())
	a.peers.mu.Unlock()
	if ip := request.LocalAddr().AddrPort().Addr().Unmap(); a.roce && ip != a.self.Addr() {
		if gid, err := a.gidOf(ip); err == nil {
			mtu = min(mtu, interfaceMTU(gid))
		}
	}
	// The asker repeats its request if this answer is lost.
	_ = request.StartAccept(cm.Params{QPN: a.qp.Num(), PrivateData: binary.BigEndian.AppendUint16([]byte(replyMagic), uint16(mtu))})
}

// replyMTU returns the MTU that a SIDR reply states, or the largest if it has none.
func replyMTU(private []byte) int {
	if len(private) < len(replyMagic)+2 || string(private[:len(replyMagic)]) != replyMagic {
		return largestMTU
	}
	return max(verbs.MTU256.Bytes(), int(binary.BigEndian.Uint16(private[len(replyMagic):])))
}

func (a *attachment) samePort(id *cm.ID) bool {
	device, err := id.Device()
	return err == nil && device == a.device && id.Port() == a.port
}

// origin is how a completion names its sender.
type origin struct {
	node netip.Addr
	qpn  uint32
}

// node names the port at the other end of a path. On RoCE that is its IP address.
// InfiniBand does not carry IP addresses, so there the name is made from the LID,
// in a prefix that is never routed (RFC 6666).
func (a *attachment) node(gid verbs.GID, lid uint16) netip.Addr {
	if !a.roce {
		return netip.AddrFrom16([16]byte{0: 1, 14: byte(lid >> 8), 15: byte(lid)})
	}
	if ip := gid.Addr(); !ip.IsLinkLocalUnicast() {
		return ip
	}
	return gid.Addr().WithZone(a.zone)
}

// standInPort gives a port number to a sender that states none. The range lies
// above Linux's ephemeral ports.
func standInPort(qpn uint32) uint16 {
	const first = 61000
	return uint16(first + qpn%(1<<16-first))
}
