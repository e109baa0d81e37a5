//go:build linux

package ud

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A standIn is the socket that a link gives to libraries which ask for one, as
// quic-go does of any connection with a SyscallConn method. They read it with system
// calls of their own, so each datagram is passed to it over the IPv6 loopback, where
// any process may choose a packet's source address. Nothing leaves the host that way.
type standIn struct {
	link   *Link
	socket *net.UDPConn
	raw    syscall.RawConn
	addr   unix.SockaddrInet6

	reading sync.Mutex // held throughout Read; guards buffer
	buffer  [largestMTU]byte

	// A sender whose port or zone cannot be reproduced is shown under an alias.
	mu      sync.Mutex
	aliases map[netip.AddrPort]uint16         // from a sender to the port of its alias
	senders map[netip.AddrPort]netip.AddrPort // from an alias to its sender
}

// SyscallConn returns the link's stand-in socket, which is made by the first call.
func (l *Link) SyscallConn() (syscall.RawConn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return nil, net.ErrClosed
	}
	if s := l.standIn.Load(); s != nil {
		return s, nil
	}
	socket, err := net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback})
	if err != nil {
		return nil, fmt.Errorf(`the stand-in socket of a "ud" connection: %w (enable IPv6 on lo, or hide this method with struct{ net.PacketConn }{c})`, err)
	}
	s := &standIn{link: l, socket: socket, aliases: map[netip.AddrPort]uint16{}, senders: map[netip.AddrPort]netip.AddrPort{}}
	s.raw, _ = socket.SyscallConn() // fails only for a nil socket
	s.addr = unix.SockaddrInet6{Addr: netip.IPv6Loopback().As16(), Port: socket.LocalAddr().(*net.UDPAddr).Port}
	l.standIn.Store(s)
	return s, nil
}

// Control gives f the socket. Its options do not affect the link.
func (s *standIn) Control(f func(fd uintptr)) error {
	return s.raw.Control(func(fd uintptr) {
		f(fd)
		// This option would report the loopback address as ours.
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 0)
	})
}

// Write fails, since what is written to the socket would go out as UDP.
func (s *standIn) Write(func(fd uintptr) bool) error {
	return fmt.Errorf(`%w: the stand-in socket of a "ud" connection cannot send (use WriteTo or WriteMsgUDP)`, errors.ErrUnsupported)
}

// Read passes the link's datagrams to the socket, one at a time, until f is content.
func (s *standIn) Read(f func(fd uintptr) bool) error {
	s.reading.Lock()
	defer s.reading.Unlock()
	for {
		var done bool
		if err := s.raw.Control(func(fd uintptr) { done = f(fd) }); done || err != nil {
			return err
		}
		p, err := s.link.Read(s.buffer[:])
		if err != nil {
			return err
		}
		// Control keeps the socket open meanwhile, so that no ICMP error goes to the sender.
		if closed := s.raw.Control(func(uintptr) { err = s.pass(p.Data, p.Addr) }); closed != nil || err != nil {
			return errors.Join(closed, err)
		}
		// The kernel may deliver it a moment later, or lose it.
		_ = s.socket.SetReadDeadline(time.Now().Add(time.Second))
		if err := s.raw.Read(f); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
}

// pass sends b to the socket, with from as its source. It holds that port only meanwhile.
func (s *standIn) pass(b []byte, from netip.AddrPort) error {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil //nolint:nilerr // a process that is out of descriptors loses the datagram, and not the connection
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	if !s.bind(fd, from) {
		return nil
	}
	source := unix.Inet6Pktinfo{Addr: asIPv6(from.Addr(), 0).Addr().As16(), Ifindex: 1} // lo
	return os.NewSyscallError("sendmsg", unix.Sendmsg(fd, b, unix.PktInfo6(&source), &s.addr, 0))
}

// bind gives a socket the sender's port or, if that is taken or privileged, the port of an alias.
func (s *standIn) bind(fd int, from netip.AddrPort) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	port, known := s.aliases[from]
	if !known {
		port = from.Port()
	}
	if other, taken := s.senders[asIPv6(from.Addr(), port)]; taken && other != from ||
		unix.Bind(fd, &unix.SockaddrInet6{Addr: s.addr.Addr, Port: int(port)}) != nil {
		if unix.Bind(fd, &unix.SockaddrInet6{Addr: s.addr.Addr}) != nil {
			return false
		}
		name, _ := unix.Getsockname(fd)
		bound, ok := name.(*unix.SockaddrInet6)
		if !ok {
			return false
		}
		port = uint16(bound.Port)
	}
	shown := asIPv6(from.Addr(), port)
	if other, taken := s.senders[shown]; taken {
		return other == from
	}
	if port == from.Port() && from.Addr().Zone() == "" {
		return true // unalias needs no entry for it
	}
	if len(s.senders) >= s.link.cfg.MaxPeers {
		clear(s.senders)
		clear(s.aliases)
	}
	s.aliases[from], s.senders[shown] = port, from
	return true
}

// nat64 stands for IPv4, since the kernel does not take an IPv4-mapped source.
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// asIPv6 returns the address that the socket shows for ip, without any zone.
func asIPv6(ip netip.Addr, port uint16) netip.AddrPort {
	if ip.Is4() {
		b := nat64.Addr().As16()
		copy(b[12:], ip.AsSlice())
		ip = netip.AddrFrom16(b)
	}
	return netip.AddrPortFrom(ip.WithZone(""), port)
}

// unalias returns the sender that the stand-in socket has shown as addr, or else addr.
func (l *Link) unalias(addr netip.AddrPort) netip.AddrPort {
	s := l.standIn.Load()
	if s == nil {
		return addr
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if sender, ok := s.senders[asIPv6(addr.Addr(), addr.Port())]; ok && addr.Addr().Is6() {
		return sender
	}
	if nat64.Contains(addr.Addr()) {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(addr.Addr().AsSlice()[12:])), addr.Port())
	}
	return addr
}
