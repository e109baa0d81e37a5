//go:build linux

package cm

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

// PortSpace is a range of port numbers, separate from each other's and from
// those of the kernel's own TCP and UDP.
type PortSpace uint16

// The port spaces.
const (
	PortSpaceTCP   PortSpace = abi.RDMA_PS_TCP   // reliable connections
	PortSpaceUDP   PortSpace = abi.RDMA_PS_UDP   // unreliable datagrams
	PortSpaceIPoIB PortSpace = abi.RDMA_PS_IPOIB // datagrams that IP over InfiniBand can receive
	PortSpaceIB    PortSpace = abi.RDMA_PS_IB    // the caller's choice of queue pair
)

func (s PortSpace) String() string {
	switch s {
	case PortSpaceTCP:
		return "tcp"
	case PortSpaceUDP:
		return "udp"
	case PortSpaceIPoIB:
		return "ipoib"
	case PortSpaceIB:
		return "ib"
	default:
		return fmt.Sprintf("port space %#x", uint16(s))
	}
}

// ServiceID returns the InfiniBand service id that stands for a port of s.
func (s PortSpace) ServiceID(port uint16) uint64 { return uint64(s)<<16 | uint64(port) }

// Addr is an IP address with a port, or a native InfiniBand address. The zero
// value is no address. Addrs can be compared.
type Addr struct {
	ip   netip.AddrPort
	ib   IBAddr
	isIB bool
}

// IBAddr is a native InfiniBand (AF_IB) address. RoCE and iWARP do not take them.
type IBAddr struct {
	GID       verbs.GID
	PKey      uint16
	FlowInfo  uint32
	ServiceID uint64 // see [PortSpace.ServiceID]
	// ServiceIDMask has the bits of ServiceID that count. Zero lets Bind choose
	// the whole id, and stands for all bits if ServiceID is not zero.
	ServiceIDMask uint64
	ScopeID       uint64
}

// IP returns the address of an IPv4 or IPv6 port. An IPv4-mapped address
// becomes IPv4. A link-local IPv6 address needs its zone.
func IP(a netip.AddrPort) Addr {
	return Addr{ip: netip.AddrPortFrom(a.Addr().Unmap(), a.Port())}
}

// IB returns a native InfiniBand address.
func IB(a IBAddr) Addr { return Addr{ib: a, isIB: true} }

// AddrPort returns the IP address and port, which are zero unless a has them.
func (a Addr) AddrPort() netip.AddrPort { return a.ip }

// IB returns the InfiniBand address, and whether a is one.
func (a Addr) IB() (IBAddr, bool) { return a.ib, a.isIB }

// IsValid reports whether a is an address.
func (a Addr) IsValid() bool { return a.isIB || a.ip.IsValid() }

// Network returns "rdma", which makes Addr a [net.Addr].
func (Addr) Network() string { return "rdma" }

func (a Addr) String() string {
	switch {
	case a.isIB:
		return fmt.Sprintf("[%v]:%#x", a.ib.GID, a.ib.ServiceID)
	case a.ip.IsValid():
		return a.ip.String()
	default:
		return "<no address>"
	}
}

// A sockaddr is a struct sockaddr_storage. The family and the scope are in host
// order and all else is big-endian.
type sockaddr = [128]byte

// The kernel wants each family's exact size.
const (
	sizeofSockaddrIPv4 = unix.SizeofSockaddrInet4
	sizeofSockaddrIPv6 = unix.SizeofSockaddrInet6
	sizeofSockaddrIB   = 48
)

var native, be = binary.NativeEndian, binary.BigEndian

// encode stores a in b and returns its size.
func (a Addr) encode(b *sockaddr) (uint16, error) {
	ip := a.ip.Addr()
	switch {
	case a.isIB:
		mask := a.ib.ServiceIDMask
		if mask == 0 && a.ib.ServiceID != 0 {
			mask = ^mask
		}
		native.PutUint16(b[:], unix.AF_IB)
		be.PutUint16(b[2:], a.ib.PKey)
		be.PutUint32(b[4:], a.ib.FlowInfo)
		copy(b[8:], a.ib.GID[:])
		be.PutUint64(b[24:], a.ib.ServiceID)
		be.PutUint64(b[32:], mask)
		native.PutUint64(b[40:], a.ib.ScopeID)
		return sizeofSockaddrIB, nil
	case ip.Is4():
		native.PutUint16(b[:], unix.AF_INET)
		be.PutUint16(b[2:], a.ip.Port())
		copy(b[4:], ip.AsSlice())
		return sizeofSockaddrIPv4, nil
	case ip.Is6():
		scope, err := scopeOf(ip)
		native.PutUint16(b[:], unix.AF_INET6)
		be.PutUint16(b[2:], a.ip.Port())
		copy(b[8:], ip.AsSlice())
		native.PutUint32(b[24:], scope)
		return sizeofSockaddrIPv6, err
	default:
		return 0, invalid("an address is needed; make one with cm.IP or cm.IB")
	}
}

func scopeOf(ip netip.Addr) (uint32, error) {
	zone := ip.Zone()
	if zone == "" {
		if ip.IsLinkLocalUnicast() {
			return 0, invalid("a link-local address needs its interface, as in fe80::1%%eth0")
		}
		return 0, nil
	}
	if ifi, err := net.InterfaceByName(zone); err == nil {
		return uint32(ifi.Index), nil
	}
	index, err := strconv.ParseUint(zone, 10, 32)
	if err != nil {
		return 0, invalid("there is no network interface %q", zone)
	}
	return uint32(index), nil
}

// decodeAddr returns no address for an unknown family, as in an unbound id.
func decodeAddr(b *sockaddr) Addr {
	switch native.Uint16(b[:]) {
	case unix.AF_INET:
		return IP(netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), be.Uint16(b[2:])))
	case unix.AF_INET6:
		ip := netip.AddrFrom16([16]byte(b[8:]))
		if scope := native.Uint32(b[24:]); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(zoneOf(scope))
		}
		return IP(netip.AddrPortFrom(ip, be.Uint16(b[2:])))
	case unix.AF_IB:
		return IB(IBAddr{
			PKey:          be.Uint16(b[2:]),
			FlowInfo:      be.Uint32(b[4:]),
			GID:           verbs.GID(b[8:24]),
			ServiceID:     be.Uint64(b[24:]),
			ServiceIDMask: be.Uint64(b[32:]),
			ScopeID:       native.Uint64(b[40:]),
		})
	default:
		return Addr{}
	}
}

func zoneOf(scope uint32) string {
	if ifi, err := net.InterfaceByIndex(int(scope)); err == nil {
		return ifi.Name
	}
	return strconv.FormatUint(uint64(scope), 10)
}

// withZone puts a link-local IPv6 address on an interface.
func (a Addr) withZone(zone string) Addr {
	if ip := a.ip.Addr(); ip.IsLinkLocalUnicast() {
		return IP(netip.AddrPortFrom(ip.WithZone(zone), a.ip.Port()))
	}
	return a
}

// interfaceWith names the first interface that has ip, or none if that cannot be told.
func interfaceWith(ip netip.Addr) string {
	interfaces, _ := net.Interfaces()
	for _, ifi := range interfaces {
		addrs, _ := ifi.Addrs()
		for _, addr := range addrs {
			if prefix, ok := addr.(*net.IPNet); ok && prefix.IP.Equal(ip.AsSlice()) {
				return ifi.Name
			}
		}
	}
	return ""
}
