package udp

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
)

// control runs f on the descriptor behind c.
func control(c syscall.RawConn, f func(socket) error) error {
	var ferr error
	if err := c.Control(func(fd uintptr) { ferr = f(socket(fd)) }); err != nil {
		return bare(err)
	}
	return ferr
}

// configure sets the options before the socket is bound.
func (l *Link) configure(s socket) error {
	// The sizes are requests. Linux lowers one that is too large, while other
	// systems refuse it and keep their default.
	_ = syscall.SetsockoptInt(s, syscall.SOL_SOCKET, syscall.SO_RCVBUF, l.cfg.ReadBuffer)
	_ = syscall.SetsockoptInt(s, syscall.SOL_SOCKET, syscall.SO_SNDBUF, l.cfg.WriteBuffer)
	if l.ipv6 {
		// For the IPv4 traffic of a dual-stack socket. Not every system allows
		// it, and the interface may have no IPv4 address.
		_ = l.configureFamily(s, false)
	}
	return l.configureFamily(s, l.ipv6)
}

func (l *Link) configureFamily(s socket, ipv6 bool) error {
	level, hops := syscall.IPPROTO_IP, syscall.IP_MULTICAST_TTL
	if ipv6 {
		level, hops = syscall.IPPROTO_IPV6, syscall.IPV6_MULTICAST_HOPS
	}
	if err := syscall.SetsockoptInt(s, level, hops, l.cfg.HopLimit); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	if err := configureSystem(s, ipv6, l.cfg.Fragment); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	return setInterface(s, ipv6, l.cfg.Interface)
}

// setInterface chooses where multicast leaves; nil leaves that to the routing table.
func setInterface(s socket, ipv6 bool, ifi *net.Interface) error {
	if ifi == nil {
		return nil
	}
	if ipv6 {
		return os.NewSyscallError("setsockopt", syscall.SetsockoptInt(s, syscall.IPPROTO_IPV6, syscall.IPV6_MULTICAST_IF, ifi.Index))
	}
	ip, err := interfaceIPv4(ifi)
	if err != nil {
		return err
	}
	return os.NewSyscallError("setsockopt", syscall.SetsockoptInet4Addr(s, syscall.IPPROTO_IP, syscall.IP_MULTICAST_IF, ip))
}

func join(s socket, group netip.Addr, ifi *net.Interface) (err error) {
	if group.Is4() {
		req := syscall.IPMreq{Multiaddr: group.As4()}
		if ifi != nil {
			if req.Interface, err = interfaceIPv4(ifi); err != nil {
				return err
			}
		}
		err = syscall.SetsockoptIPMreq(s, syscall.IPPROTO_IP, syscall.IP_ADD_MEMBERSHIP, &req)
	} else {
		req := syscall.IPv6Mreq{Multiaddr: group.As16()}
		if ifi != nil {
			req.Interface = uint32(ifi.Index)
		}
		err = syscall.SetsockoptIPv6Mreq(s, syscall.IPPROTO_IPV6, syscall.IPV6_JOIN_GROUP, &req)
	}
	if err != nil {
		return fmt.Errorf("join the group: %w (name an interface that is up, or add a route for the group)", err)
	}
	return nil
}

func interfaceIPv4(ifi *net.Interface) ([4]byte, error) {
	addrs, err := ifi.Addrs()
	if err != nil {
		return [4]byte{}, bare(err)
	}
	for _, a := range addrs {
		if n, ok := a.(*net.IPNet); ok && n.IP.To4() != nil {
			return [4]byte(n.IP.To4()), nil
		}
	}
	return [4]byte{}, fmt.Errorf("%w: interface %q has no IPv4 address (give it one, or choose another)", syscall.EADDRNOTAVAIL, ifi.Name)
}
