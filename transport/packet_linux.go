package transport

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/transport/internal/datagram/ud"
)

func (cfg *PacketConfig) listenUD(ctx context.Context, address string) (datagram.Link, error) {
	host, service, err := net.SplitHostPort(cmp.Or(address, ":0"))
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "udp", service)
	if err != nil {
		return nil, err
	}
	ip, err := netip.ParseAddr(cmp.Or(host, "::"))
	if err != nil {
		ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return nil, err
		}
		// Package net prefers IPv4 as well.
		ip = ips[max(0, slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() }))]
	}
	local := netip.AddrPortFrom(ip.Unmap(), uint16(port))
	if ip.IsMulticast() {
		return nil, &net.AddrError{Err: "a group is joined with ListenMulticast", Addr: address}
	}
	config, err := cfg.ud()
	if err != nil {
		return nil, err
	}
	return ud.Listen(ctx, local, config)
}

func (cfg *PacketConfig) listenMulticastUD(ctx context.Context, group netip.AddrPort) (datagram.Link, error) {
	config, err := cfg.ud()
	if err != nil {
		return nil, err
	}
	return ud.ListenMulticast(ctx, group, config)
}

func (cfg *PacketConfig) ud() (ud.Config, error) {
	config := ud.Config{
		Interface:      cfg.Interface,
		HopLimit:       cmp.Or(cfg.HopLimit, 1),
		ReadBuffer:     cmp.Or(cfg.ReadBuffer, 1<<20),
		WriteBuffer:    cmp.Or(cfg.WriteBuffer, 256<<10),
		NoPorts:        cfg.NoPorts,
		ResolveTimeout: cmp.Or(cfg.ResolveTimeout, 10*time.Second),
		PeerLifetime:   max(cmp.Or(cfg.PeerLifetime, 5*time.Second), 100*time.Millisecond),
		MaxPeers:       cmp.Or(cfg.MaxPeers, 4096),
	}
	err := fromEnv(&config.TrafficClass, true, "RINGLANE_TRAFFIC_CLASS", parseTrafficClass)
	return config, err
}
