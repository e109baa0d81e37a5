package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/transport/internal/datagram/udp"
)

// PacketConfig holds the options of a [PacketConn]. The zero value works.
type PacketConfig struct {
	// Interface carries multicast, and on "ud" also confines a wildcard address
	// to that interface's device. Nil leaves the choice to the system.
	Interface *net.Interface
	// HopLimit is the time to live of multicast datagrams, up to 255. Zero means
	// 1, which keeps them on the local network.
	HopLimit int
	// ReadBuffer and WriteBuffer size the queues, in bytes, up to 1 GiB. On UDP
	// zero asks for 4 MiB, which Linux lowers to net.core.rmem_max and wmem_max.
	// On "ud" they are locked memory, a datagram takes a whole MTU of it, and
	// zero means 1 MiB for reading and 256 KiB for writing.
	ReadBuffer, WriteBuffer int

	// Fragment lets UDP split a datagram that exceeds the path's MTU, as package
	// net does, instead of refusing it. Systems other than Linux always do.
	Fragment bool
	// Control is called on a UDP socket before it is bound, as in net.ListenConfig.
	Control func(network, address string, c syscall.RawConn) error

	// NoPorts makes "ud" talk to programs that do not use this package. The
	// immediate data then holds the sender's queue pair number, as rdma-core's
	// tools expect, instead of the two ports, and is ignored on receipt.
	NoPorts bool
	// ResolveTimeout bounds one look-up of a "ud" destination. Zero means 10 s.
	ResolveTimeout time.Duration
	// PeerLifetime is how long "ud" trusts what it knows of a silent peer, and so
	// how long datagrams can go astray after that peer restarts. Zero means 5 s,
	// and less than 100 ms counts as 100 ms.
	PeerLifetime time.Duration
	// MaxPeers bounds the peers that "ud" remembers for each device port; the least
	// recently used is forgotten first. Zero means 4,096.
	MaxPeers int
}

// ListenPacket opens a datagram connection on a local address. The network is
// "udp", "udp4" or "udp6" for the kernel's UDP, or "ud" for RDMA unreliable
// datagrams. The result is always a [*PacketConn]. It can send to a multicast
// group without joining it.
func ListenPacket(network, address string) (net.PacketConn, error) {
	return asNetPacketConn(new(PacketConfig).ListenPacket(context.Background(), network, address))
}

// ListenMulticast opens a datagram connection that receives what is sent to
// group, on the networks of [ListenPacket]. A nil ifi leaves the interface to the
// system. Any number of connections on a host may join one group and port, and
// each gets every datagram, including those it sent itself.
func ListenMulticast(network string, ifi *net.Interface, group *net.UDPAddr) (net.PacketConn, error) {
	cfg := PacketConfig{Interface: ifi}
	return asNetPacketConn(cfg.ListenMulticast(context.Background(), network, group))
}

// ListenPacket is the function [ListenPacket] with lc's Control, as in
// [net.ListenConfig]. The other options of datagrams are in [PacketConfig].
func (lc *ListenConfig) ListenPacket(ctx context.Context, network, address string) (net.PacketConn, error) {
	cfg := PacketConfig{Control: lc.Control}
	return asNetPacketConn(cfg.ListenPacket(ctx, network, address))
}

// asNetPacketConn keeps a nil pointer from becoming a non-nil interface.
func asNetPacketConn(c *PacketConn, err error) (net.PacketConn, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}

// ListenPacket is the function [ListenPacket] with options. The context bounds
// the set-up only.
func (cfg *PacketConfig) ListenPacket(ctx context.Context, network, address string) (*PacketConn, error) {
	return cfg.open(network, nil, func() (datagram.Link, error) {
		if network == "ud" {
			return cfg.listenUD(ctx, address)
		}
		return udp.Listen(ctx, network, address, cfg.udp())
	})
}

// ListenMulticast is the function [ListenMulticast] with options. The context
// bounds the set-up only.
func (cfg *PacketConfig) ListenMulticast(ctx context.Context, network string, group *net.UDPAddr) (*PacketConn, error) {
	if group == nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: fmt.Errorf("%w: no group given", syscall.EINVAL)}
	}
	return cfg.open(network, group, func() (datagram.Link, error) {
		if !group.IP.IsMulticast() || group.Port < 1 || group.Port > 65535 {
			return nil, fmt.Errorf("%w: a group needs a multicast address and a port, such as 239.1.2.3:7400", syscall.EINVAL)
		}
		cfg := *cfg
		if group.Zone != "" && cfg.Interface == nil {
			var err error
			if cfg.Interface, err = net.InterfaceByName(group.Zone); err != nil {
				return nil, fmt.Errorf("zone %q: %w", group.Zone, err)
			}
		}
		addr := netip.AddrPortFrom(group.AddrPort().Addr().Unmap().WithZone(""), uint16(group.Port))
		if network == "ud" {
			return cfg.listenMulticastUD(ctx, addr)
		}
		return udp.ListenMulticast(ctx, network, addr, cfg.udp())
	})
}

func (cfg *PacketConfig) open(network string, addr net.Addr, listen func() (datagram.Link, error)) (*PacketConn, error) {
	var link datagram.Link
	err := cfg.check(network)
	if err == nil {
		link, err = listen()
	}
	if network != "ud" && errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w (choose another port, or port 0 for any free one)", err)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: addr, Err: err}
	}
	c := &PacketConn{link: link, network: network, local: net.UDPAddrFromAddrPort(link.LocalAddr())}
	if network == "ud" { // package net sees to a socket
		c.cleanup = runtime.AddCleanup(c, func(link datagram.Link) {
			go link.Close() // it may linger, and nobody is left to tell
		}, link)
	}
	return c, nil
}

func (cfg *PacketConfig) check(network string) error {
	switch network {
	case "udp", "udp4", "udp6", "ud":
	default:
		return fmt.Errorf(`%w (datagrams use "udp", "udp4", "udp6" or "ud")`, net.UnknownNetworkError(network))
	}
	switch {
	case cfg.HopLimit < 0 || cfg.HopLimit > 255:
		return fmt.Errorf("%w: HopLimit is %d and must be from 0 to 255", syscall.EINVAL, cfg.HopLimit)
	case min(cfg.ReadBuffer, cfg.WriteBuffer) < 0 || max(cfg.ReadBuffer, cfg.WriteBuffer) > 1<<30:
		return fmt.Errorf("%w: ReadBuffer and WriteBuffer must be from 0 to 1 GiB", syscall.EINVAL)
	case cfg.ResolveTimeout < 0 || cfg.PeerLifetime < 0 || cfg.MaxPeers < 0:
		return fmt.Errorf("%w: ResolveTimeout, PeerLifetime and MaxPeers must not be negative", syscall.EINVAL)
	}
	return nil
}

func (cfg *PacketConfig) udp() udp.Config {
	return udp.Config{
		Interface:   cfg.Interface,
		HopLimit:    cmp.Or(cfg.HopLimit, 1),
		ReadBuffer:  cmp.Or(cfg.ReadBuffer, 4<<20),
		WriteBuffer: cmp.Or(cfg.WriteBuffer, 4<<20),
		Fragment:    cfg.Fragment,
		Control:     cfg.Control,
	}
}
