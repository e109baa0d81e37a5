package pubsub_test

import (
	"net"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

// onLoopback returns a publisher and subscribers on a group that stays on this host.
func onLoopback(t testing.TB, network string, cfg pubsub.PublisherConfig, subscribers int) (*pubsub.Publisher, []*pubsub.Subscriber) {
	t.Helper()
	lo, err := net.InterfaceByName("lo")
	check(t, err)
	free, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	address := (&net.UDPAddr{IP: net.IPv4(239, 255, 74, 1), Port: free.LocalAddr().(*net.UDPAddr).Port}).String()
	check(t, free.Close())
	cfg.Packet.Interface, cfg.Linger = lo, -1
	var subs []*pubsub.Subscriber
	for range subscribers {
		s, err := pubsub.Listen(network, address, &pubsub.SubscriberConfig{Timeout: patience, Packet: transport.PacketConfig{Interface: lo}}, "t")
		check(t, err)
		t.Cleanup(func() { s.Close() })
		subs = append(subs, s)
	}
	p, err := pubsub.Dial(network, address, &cfg)
	check(t, err)
	t.Cleanup(func() { p.Close() })
	return p, subs
}

func TestUDPMulticast(t *testing.T) {
	leaktest.Check(t)
	const count = 20_000
	size := func(i uint64) int { return mixed(i) + int(i/(count-1))<<22 }
	p, subs := onLoopback(t, "udp", pubsub.PublisherConfig{}, 3)
	for i, got := range fanOut(t, p, subs, count, size) {
		if got.received != count {
			t.Errorf("subscriber %d: %+v", i, got)
		}
	}
}

func TestPlainUDPConns(t *testing.T) {
	leaktest.Check(t)
	var conns [2]net.PacketConn
	for i := range conns {
		var err error
		conns[i], err = net.ListenPacket("udp", "127.0.0.1:0")
		check(t, err)
	}
	s, err := pubsub.NewSubscriber(conns[0], &pubsub.SubscriberConfig{Timeout: patience}, "t")
	check(t, err)
	defer s.Close()
	p, err := pubsub.NewPublisher(conns[1], s.LocalAddr(), &pubsub.PublisherConfig{Linger: -1})
	check(t, err)
	defer p.Close()
	check(t, publish(p, 0, 10_000, mixed))
	expectAll(t, s, 0, 10_000, mixed)
}
