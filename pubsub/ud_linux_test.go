package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/pubsub"
)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestUDOnModel(t *testing.T) {
	leaktest.Check(t)
	model.Start(t)
	const count = 10_000
	p, subs := onLoopback(t, "ud", pubsub.PublisherConfig{}, 3)
	for i, got := range fanOut(t, p, subs, count, mixed) {
		if got.received != count {
			t.Errorf("subscriber %d: %+v", i, got)
		}
	}
}

func TestUDSubscriberThatDoesNotAnswer(t *testing.T) {
	leaktest.Check(t)
	m := model.Start(t)
	s, err := pubsub.Listen("ud", "127.0.0.1:0", &pubsub.SubscriberConfig{Timeout: patience}, "t")
	check(t, err)
	defer s.Close()
	cfg := pubsub.PublisherConfig{Linger: -1}
	cfg.Packet.PeerLifetime, cfg.Packet.ResolveTimeout = time.Second, patience
	p, err := pubsub.Dial("ud", s.LocalAddr().String(), &cfg)
	check(t, err)
	defer p.Close()

	const count = 2000 // too many to wait for each
	m.Cut()
	time.Sleep(cfg.Packet.PeerLifetime * 11 / 10) // makes the next write wait for a look-up
	for i := range uint64(count) {
		if err := publish(p, i, i+1, fixed(8)); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal(err)
		}
	}
	if stats := p.Stats(); stats.SendErrors == 0 {
		t.Errorf("%+v", stats)
	}
	m.Mend()
	expectAll(t, s, 0, count, fixed(8))
	await(t, "writes to resume", func() bool { return errors.Join(p.Publish("t", nil), p.Flush()) == nil })
}

// Each look-up can be lost too, so a lifetime this short must not bring one for each request.
func TestLabShortPeerLifetime(t *testing.T) {
	labtest.Need(t)
	labtest.Self.Netem(t, "loss 5%")
	v := labModes[0].venue(t)
	v.PeerLifetime = time.Nanosecond
	labtest.Peer.Netem(t, "loss 5%")
	s := errand{venue: v, Count: 3 * lap}.start(t, subscriberRole)
	check(t, publish(v.publisher(t, pubsub.PublisherConfig{History: 1 << 20}), 0, 3*lap, mixed))
	if got, repaired := outcome(t, s); got.lost > 0 || repaired == 0 {
		t.Errorf("%+v after %d repairs", got, repaired)
	}
}

const labGroup = "239.255.74.3:7400"

// subscribers runs three on a network, and prints how a number of messages fared with each.
var subscribers = proctest.Register("subscribers", func(args []string) error {
	count, err := strconv.ParseUint(args[1], 10, 64)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var wg sync.WaitGroup
	errs := make([]error, 3)
	for i := range errs {
		s, err := pubsub.Listen(args[0], labGroup, &pubsub.SubscriberConfig{Timeout: patience}, "t")
		if err != nil {
			return err
		}
		wg.Go(func() {
			got, err := consume(ctx, s, 0, count, mixed)
			stats := s.Stats()
			fmt.Println(got.received, got.lost, stats.Repaired, stats.Duplicates)
			errs[i] = errors.Join(err, s.Close())
		})
	}
	fmt.Println("ready")
	wg.Wait()
	return errors.Join(errs...)
})

func TestLabLossReorderingAndDuplication(t *testing.T) {
	labtest.Need(t)
	for _, guest := range []labtest.Guest{labtest.Self, labtest.Peer} {
		guest.Netem(t, "delay 2ms loss 5% reorder 25% duplicate 5%")
	}
	for _, c := range []struct {
		name, network string
		count         uint64
		history       int
	}{
		{"UD", "ud", 100_000, 0},
		{"UD with a short history", "ud", 20_000, 64 << 10},
		{"UDP", "udp", 20_000, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			peer := labtest.Peer.Start(t, labtest.Unprivileged(subscribers.Cmd(c.network, fmt.Sprint(c.count))))
			peer.Expect("ready")
			ifi, err := net.InterfaceByName(labtest.Interface)
			check(t, err)
			cfg := pubsub.PublisherConfig{History: c.history, Rate: 4 << 20, Linger: -1}
			cfg.Packet.Interface = ifi
			p, err := pubsub.Dial(c.network, labGroup, &cfg)
			check(t, err)
			defer p.Close()
			check(t, publish(p, 0, c.count/2, mixed))
			if c.history > 0 { // with no pause, the repairs may keep up with a slow publisher
				peer.Signal(syscall.SIGSTOP)
			}
			check(t, publish(p, c.count/2, c.count/2+2*lap, mixed))
			peer.Signal(syscall.SIGCONT)
			check(t, publish(p, c.count/2+2*lap, c.count, mixed))
			for range 3 {
				var received, lost, repaired, duplicates uint64
				_, err := fmt.Sscan(peer.Line(), &received, &lost, &repaired, &duplicates)
				check(t, err)
				t.Logf("%d received, %d lost, %d datagrams repaired, %d duplicates", received, lost, repaired, duplicates)
				if received+lost != c.count || (lost == 0) != (c.history == 0) || c.history == 0 && min(repaired, duplicates) == 0 {
					t.Error("which is not what this history should give")
				}
			}
			peer.Success()
			t.Logf("%+v", p.Stats())
		})
	}
}
