package pubsub

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// Dial returns a publisher that sends to address. A nil cfg means the defaults.
//
// The network is "shm", or one of those of [transport.ListenPacket]. On "shm" the address
// is a name such as "prices", which the processes of one network namespace share, or the
// path of a directory, which is created if need be. On the other networks it is a
// multicast group such as "239.1.2.3:7400", or the address of a single subscriber.
//
// Subscribers [Listen] at the same address, before or after Dial is called.
func Dial(network, address string, cfg *PublisherConfig) (*Publisher, error) {
	if network == "shm" {
		return startLogWriter(address, cfg)
	}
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
	conn, err := open(cfg.Packet, network, net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, 0)))
	if err != nil {
		return nil, err
	}
	p, err := startSender(conn, to, cfg)
	return p, closeOnError(conn, err)
}

// Listen returns a subscriber that receives at address. A nil cfg means the defaults.
//
// The network and the address are those that publishers pass to [Dial]: on "shm" a name or
// a directory, and otherwise a multicast group or an address of this host.
//
// The subscriber gets the messages on the given topics that are published from now on. If
// no topic is given, it keeps all messages until the first call of Subscribe or
// SubscribePattern, so that none is missed in between.
func Listen(network, address string, cfg *SubscriberConfig, topics ...string) (*Subscriber, error) {
	if network == "shm" {
		return startLogReader(address, cfg, topics)
	}
	at, err := resolve(network, address)
	if err != nil {
		return nil, err
	}
	return listen(network, at, cfg, topics)
}

func listen(network string, at *net.UDPAddr, cfg *SubscriberConfig, topics []string) (*Subscriber, error) {
	if cfg == nil {
		cfg = new(SubscriberConfig)
	}
	conn, err := open(cfg.Packet, network, at)
	if err != nil {
		return nil, err
	}
	s, err := startReceiver(conn, cfg, topics)
	return s, closeOnError(conn, err)
}

// Bind returns a publisher for a network without multicast. It listens at a local address
// such as ":7400", and sends a copy of its stream to each subscriber that names that
// address in [Connect] or [Subscriber.AddPublisher]. A nil cfg means the defaults.
//
// A subscriber must first prove that it receives at its own address, so a forged request
// cannot direct the stream at anyone else. On "shm" Bind is the same as [Dial].
func Bind(network, address string, cfg *PublisherConfig) (*Publisher, error) {
	if network == "shm" {
		return startLogWriter(address, cfg)
	}
	if cfg == nil {
		cfg = new(PublisherConfig)
	}
	at, err := resolve(network, address)
	if err != nil {
		return nil, err
	}
	if at.IP.IsMulticast() {
		return nil, invalid("Bind needs an address of this host, not the group %v (use Dial for a group)", at)
	}
	conn, err := open(cfg.Packet, network, at)
	if err != nil {
		return nil, err
	}
	p, err := startSender(conn, nil, cfg)
	return p, closeOnError(conn, err)
}

// Connect returns a subscriber to the publisher that has called [Bind] at address, such
// as "10.0.0.1:7400". An address without a host means this host. The other arguments are
// as for [Listen], and on "shm" Connect is the same as Listen.
//
// Connect does not wait for the publisher, which may start or restart later. Use
// [Subscriber.AddPublisher] to receive from further publishers.
func Connect(network, address string, cfg *SubscriberConfig, topics ...string) (*Subscriber, error) {
	if network == "shm" {
		return startLogReader(address, cfg, topics)
	}
	to, err := resolve(network, address)
	if err != nil {
		return nil, err
	}
	if to.IP == nil || to.IP.IsUnspecified() {
		if to.IP = net.IPv4(127, 0, 0, 1); network == "udp6" {
			to.IP = net.IPv6loopback
		}
	}
	if err := checkPublisherAddr(to); err != nil {
		return nil, err
	}
	local, err := sourceFor(to, nil)
	if err != nil {
		return nil, fmt.Errorf("pubsub: no way to reach %v: %w (add a route)", to, err)
	}
	at := new(net.UDPAddr) // any address, since later publishers may be on other networks
	if network == "ud" {   // where the address picks the device
		at = net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	s, err := listen(network, at, cfg, topics)
	if err != nil {
		return nil, err
	}
	if err := s.AddPublisher(to); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// NewPublisher is like [Dial] on a connection that the caller has opened. The publisher
// sends to the given group or subscriber, and reads requests for repair from conn, so
// subscribers must be able to answer conn's address. Nothing else may use conn. If
// NewPublisher succeeds, Close closes conn.
func NewPublisher(conn net.PacketConn, to net.Addr, cfg *PublisherConfig) (*Publisher, error) {
	if conn == nil || to == nil {
		return nil, invalid("a publisher needs a connection and a destination (NewBoundPublisher needs no destination)")
	}
	return startSender(conn, to, cfg)
}

// NewBoundPublisher is like [Bind] on a connection that the caller has opened. Nothing
// else may use conn. If NewBoundPublisher succeeds, Close closes conn.
func NewBoundPublisher(conn net.PacketConn, cfg *PublisherConfig) (*Publisher, error) {
	if conn == nil {
		return nil, invalid("a publisher needs a connection")
	}
	return startSender(conn, nil, cfg)
}

// NewSubscriber is like [Listen] on a connection that the caller has opened, and that has
// usually joined a group. Nothing else may use conn. If NewSubscriber succeeds, Close
// closes conn.
func NewSubscriber(conn net.PacketConn, cfg *SubscriberConfig, topics ...string) (*Subscriber, error) {
	if conn == nil {
		return nil, invalid("a subscriber needs a connection")
	}
	return startReceiver(conn, cfg, topics)
}

// minPeerLifetime is the least Packet.PeerLifetime that is used. With less, most requests
// on "ud" would wait for a look-up, and one lost look-up would stop repairs for seconds.
const minPeerLifetime = time.Second

// open opens a connection at a local address, or as a member of a group.
func open(cfg transport.PacketConfig, network string, at *net.UDPAddr) (conn *transport.PacketConn, err error) {
	if cfg.PeerLifetime > 0 {
		cfg.PeerLifetime = max(cfg.PeerLifetime, minPeerLifetime)
	}
	if at.IP.IsMulticast() {
		conn, err = cfg.ListenMulticast(context.Background(), network, at)
	} else {
		conn, err = cfg.ListenPacket(context.Background(), network, at.String())
	}
	if _, unknown := errors.AsType[net.UnknownNetworkError](err); unknown {
		return nil, fmt.Errorf(`pubsub: %w; pubsub also has "shm"`, err)
	} else if err != nil {
		return nil, fmt.Errorf("pubsub: %w", err)
	}
	return conn, nil
}

func closeOnError(conn net.PacketConn, err error) error {
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	return nil
}

func resolve(network, address string) (*net.UDPAddr, error) {
	if network != "udp4" && network != "udp6" {
		network = "udp" // package transport judges the name
	}
	a, err := net.ResolveUDPAddr(network, address)
	if err != nil {
		return nil, fmt.Errorf("pubsub: %w (use a form such as 239.1.2.3:7400; only the network \"shm\" takes a name or a path)", err)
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
