package pubsub

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/ringlane/ringlane/transport"
)

// Dial returns a publisher that sends to address, which is a multicast group such
// as "239.1.2.3:7400", or the address of a single subscriber. The network is one
// of those of [transport.ListenPacket]. A nil cfg means the defaults.
func Dial(network, address string, cfg *PublisherConfig) (*Publisher, error) {
	if cfg == nil {
		cfg = new(PublisherConfig)
	}
	to, err := resolve(network, address)
	if err != nil {
		return nil, err
	}
	local, err := sourceFor(to, cfg.Packet.Interface)
	if err != nil {
		return nil, fmt.Errorf("pubsub: no way to reach %v: %w (add a route, or set Packet.Interface)", to, err)
	}
	conn, err := cfg.Packet.ListenPacket(context.Background(), network, netip.AddrPortFrom(local, 0).String())
	if err != nil {
		return nil, fmt.Errorf("pubsub: %w", err)
	}
	p, err := NewPublisher(conn, to, cfg)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return p, nil
}

// Listen returns a subscriber to the given topics at address, which is a multicast
// group or a local address. The network is one of those of
// [transport.ListenPacket]. A nil cfg means the defaults.
func Listen(network, address string, cfg *SubscriberConfig, topics ...string) (*Subscriber, error) {
	if cfg == nil {
		cfg = new(SubscriberConfig)
	}
	at, err := resolve(network, address)
	if err != nil {
		return nil, err
	}
	var conn *transport.PacketConn
	if at.IP.IsMulticast() {
		conn, err = cfg.Packet.ListenMulticast(context.Background(), network, at)
	} else {
		conn, err = cfg.Packet.ListenPacket(context.Background(), network, at.String())
	}
	if err != nil {
		return nil, fmt.Errorf("pubsub: %w", err)
	}
	s, err := NewSubscriber(conn, cfg, topics...)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return s, nil
}

func resolve(network, address string) (*net.UDPAddr, error) {
	if network != "udp4" && network != "udp6" {
		network = "udp" // package transport judges the name
	}
	a, err := net.ResolveUDPAddr(network, address)
	if err != nil {
		return nil, fmt.Errorf("pubsub: %w (use a form such as 239.1.2.3:7400)", err)
	}
	if a.IP == nil && network == "udp4" {
		a.IP = net.IPv4zero
	}
	return a, nil
}

// sourceFor returns the local address from which to send. Binding to it picks the
// RDMA device, and keeps the publisher from listening on other networks.
func sourceFor(to *net.UDPAddr, ifi *net.Interface) (netip.Addr, error) {
	if ifi == nil || !to.IP.IsMulticast() {
		probe, err := net.DialUDP("udp", nil, to) // consults the routing table, and sends nothing
		if err != nil {
			return netip.Addr{}, err
		}
		defer probe.Close()
		return probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
	}
	addrs, err := ifi.Addrs()
	if err != nil {
		return netip.Addr{}, err
	}
	var linkLocal netip.Addr
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.String())
		if err != nil || prefix.Addr().Is4() != (to.IP.To4() != nil) {
			continue
		}
		if !prefix.Addr().IsLinkLocalUnicast() {
			return prefix.Addr(), nil
		}
		linkLocal = prefix.Addr().WithZone(ifi.Name)
	}
	if !linkLocal.IsValid() {
		return netip.Addr{}, fmt.Errorf("interface %q has no address of that family", ifi.Name)
	}
	return linkLocal, nil
}
