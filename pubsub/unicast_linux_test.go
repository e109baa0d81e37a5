package pubsub_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

func (n *network) bound(t testing.TB, addr name, cfg pubsub.PublisherConfig) *pubsub.Publisher {
	t.Helper()
	cfg.Linger, cfg.History = -1, 1<<20
	p, err := pubsub.NewBoundPublisher(n.node(addr, false), &cfg)
	check(t, err)
	t.Cleanup(func() { p.Close() })
	return p
}

func (n *network) connected(t testing.TB, publishers ...name) *pubsub.Subscriber {
	t.Helper()
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	for _, addr := range publishers {
		check(t, s.AddPublisher(addr))
	}
	return s
}

// request returns a request for the first datagrams of a stream.
func request(publisher uint64, report wire.Report) []byte {
	h := wire.Header{Kind: wire.Nak, Publisher: publisher, Count: 1}
	return wire.Seal(report.Append(wire.AppendRange(h.Append(nil), 0, 100)))
}

// drain empties a node's inbox, and returns the last cookie and what else there was.
func drain(t *testing.T, c *node) (cookie uint64, challengeBytes, others int) {
	synctest.Wait()
	for len(c.inbox) > 0 {
		b := (<-c.inbox).data
		d, err := wire.Parse(b)
		if check(t, err); d.Kind != wire.Challenge {
			others++
			continue
		}
		_, cookie = d.Challenge()
		challengeBytes += len(b)
	}
	return cookie, challengeBytes, others
}

func TestUnprovenAddressGetsNoStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := new(network)
		p := n.bound(t, "p", pubsub.PublisherConfig{MaxStall: time.Hour})
		check(t, publish(p, 0, 100, fixed(1000)))
		member, bystander := n.node("member", false), n.node("bystander", false)
		inject(t, member, request(0, wire.Report{Subscriber: 1}), name("p"))
		cookie, _, _ := drain(t, member)
		inject(t, member, request(p.ID(), wire.Report{Subscriber: 1, Cookie: cookie}), name("p"))
		if _, _, others := drain(t, member); others < 100 {
			t.Fatalf("an address with its own cookie got %d datagrams", others)
		}

		// These bear the bystander's address: without a cookie, with another's, and without a report.
		sent := 0
		for _, b := range [][]byte{
			request(p.ID(), wire.Report{Subscriber: 2, Flags: wire.Lossless | wire.Hello}),
			request(p.ID(), wire.Report{Subscriber: 1, Cookie: cookie}),
			wire.Seal(wire.AppendRange((&wire.Header{Kind: wire.Nak, Publisher: p.ID(), Count: 1}).Append(nil), 0, 100)),
			wire.Seal((&wire.Header{Kind: wire.Join, Publisher: p.ID()}).Append(nil)),
		} {
			inject(t, bystander, b, name("p"))
			sent += len(b)
		}
		synctest.Wait()
		check(t, publish(p, 100, 200, fixed(1000)))
		if _, answered, others := drain(t, bystander); others > 0 || answered >= sent || len(p.Subscribers()) != 1 {
			t.Errorf("%d bytes of requests brought %d bytes of challenges and %d other datagrams", sent, answered, others)
		}

		// Nor does a subscriber that has gone silent get a stream, and its cookie expires.
		time.Sleep(2 * time.Minute)
		drain(t, member)
		inject(t, member, request(p.ID(), wire.Report{Subscriber: 1, Cookie: cookie}), name("p"))
		synctest.Wait()
		check(t, publish(p, 200, 300, fixed(1000)))
		if _, _, others := drain(t, member); others > 0 || len(p.Subscribers()) != 0 {
			t.Errorf("an old cookie brought %d datagrams", others)
		}
	})
}

func TestUnicastOutlastsCookiesAndRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{loss: 0.05, seed: 4}
		s := n.connected(t, "a", "b", "a")
		time.Sleep(time.Minute) // the publishers start late
		a, b := n.bound(t, "a", pubsub.PublisherConfig{}), n.bound(t, "b", pubsub.PublisherConfig{})
		for range 5 {
			say(t, a, "t", "from a")
			expect(t, s, "t", "from a")
			say(t, b, "t", "from b")
			expect(t, s, "t", "from b")
			time.Sleep(25 * time.Second)
		}
		n.setDrop(func(wire.Datagram) bool { return true })
		check(t, a.Close()) // unheard, as in a crash
		n.setDrop(nil)
		say(t, n.bound(t, "a", pubsub.PublisherConfig{}), "t", "again")
		if !expect(t, s, "t", "again").Restarted {
			t.Error("the restart was not marked")
		}
	})
}
