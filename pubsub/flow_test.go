package pubsub_test

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

func TestStallsThatOverlapCostOneMaxStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const maxStall, stalled = 5 * time.Second, 3
		n := new(network)
		for i := range stalled { // they stop at different places
			n.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 64<<10 + i<<14}, "t")
		}
		p := n.publisher(t, "p", pubsub.PublisherConfig{History: 64 << 10, MaxStall: maxStall})
		check(t, p.WaitForSubscribers(t.Context(), stalled))
		start := time.Now()
		check(t, publish(p, 0, 1000, fixed(1000)))
		// Those that do not read are not waited for again, though they move past what they lose.
		time.Sleep(time.Second)
		check(t, publish(p, 1000, 2000, fixed(1000)))
		if took := time.Since(start) - time.Second; took < maxStall || took > maxStall*(stalled+1) || p.Stats().Dropped != stalled {
			t.Errorf("took %v; %+v", took, p.Stats())
		}
	})
}

func TestLosslessSubscriberOutlastsItsOwnTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 3000
		n := &network{loss: 0.05, reorder: 0.05, duplicate: 0.05, seed: 5}
		s := n.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 64 << 10, Timeout: 10 * time.Second}, "t")
		// It does not wait for the subscriber, which was there first.
		p := n.publisher(t, "p", pubsub.PublisherConfig{History: 64 << 10, MaxStall: time.Hour})
		published := make(chan error)
		go func() { published <- publish(p, 0, count, fixed(100)) }()
		time.Sleep(time.Minute)
		expectAll(t, s, 0, count, fixed(100))
		check(t, <-published)
	})
}

// Whatever the faults, and however the streams compete for the buffer, nothing is lost.
func TestLosslessStreamsShareASmallBuffer(t *testing.T) {
	t.Parallel()
	const publishers, count = 5, 150
	size := func(i uint64) int { return int(i * i * 7919 % 100_000 >> (i % 12)) }
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				n := &network{loss: float64(seed) / 20, reorder: 0.1, duplicate: 0.1, seed: seed}
				s := n.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 128 << 10}, "t")
				var wg sync.WaitGroup
				defer wg.Wait()
				for i := range publishers {
					p := n.publisher(t, name(fmt.Sprint(i)), pubsub.PublisherConfig{History: 64 << 10, MaxStall: time.Second})
					wg.Go(func() {
						if err := publish(p, 0, count, size); err != nil {
							t.Error(err)
						}
					})
				}
				for i, next := 0, map[uint64]uint64{}; i < publishers*count; i++ {
					m, err := s.Receive(patient(t))
					if want := next[m.Publisher]; err != nil || m.Sequence != want || string(m.Data) != string(payload(nil, want, size(want))) {
						t.Fatalf("seed %d: got number %d, %v; want %d", seed, m.Sequence, err, want)
					}
					if next[m.Publisher]++; s.Stats().Buffered > 128<<10 {
						t.Fatalf("%+v", s.Stats())
					}
					time.Sleep(20 * time.Millisecond)
				}
			})
		})
	}
}

// Their histories are too short to help, so the Buffer must hold them all at once. The
// proportions are those of two messages of 32 MiB, and 100 of 1 MiB, in the default Buffer.
func TestLongMessagesSideBySide(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ publishers, size int }{{2, 2 << 20}, {100, 64 << 10}} {
		synctest.Test(t, func(t *testing.T) {
			n := new(network)
			s := n.subscriber(t, pubsub.SubscriberConfig{Buffer: 8 << 20}, "t")
			n.setDrop(func(d wire.Datagram) bool { return d.Kind == wire.Nak })
			var wg sync.WaitGroup
			defer wg.Wait()
			for i := range c.publishers {
				p := n.publisher(t, name(fmt.Sprint(i)), pubsub.PublisherConfig{History: 64 << 10, Rate: c.size, DatagramSize: 4000})
				wg.Go(func() {
					if err := publish(p, 0, 2, fixed(c.size)); err != nil {
						t.Error(err)
					}
				})
			}
			for range 2 * c.publishers {
				if m, err := s.Receive(patient(t)); err != nil || len(m.Data) != c.size {
					t.Fatalf("%+v: %d bytes, %v", c, len(m.Data), err)
				}
			}
		})
	}
}

func TestOtherTopicsTakeNoBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count, size = 400, 200
		n := new(network)
		s := n.subscriber(t, pubsub.SubscriberConfig{Buffer: 256 << 10}, "t")
		p := n.publisher(t, "p", pubsub.PublisherConfig{DatagramSize: 8952, History: 1 << 20})
		n.setDrop(func(d wire.Datagram) bool { return d.Kind == wire.Nak })
		other := make([]byte, 50_000)
		for i := range count {
			check(t, p.Publish("t", other[:size]))
			for range 10 {
				check(t, p.Publish("other", other[:size]))
			}
			if i%20 == 0 {
				check(t, p.Publish("other", other))
			}
		}
		check(t, p.Flush())
		synctest.Wait()
		if stats := s.Stats(); stats.Buffered > 2*count*size || stats.Overflows > 0 || stats.Filtered != 10*count+count/20 {
			t.Errorf("%d bytes are wanted; %+v", count*size, stats)
		}
		for range count {
			expect(t, s, "t", string(other[:size]))
		}
	})
}

// narrow is a connection whose path refuses long datagrams.
type narrow struct {
	*node
	limit, longest atomic.Int64
}

func (c *narrow) WriteTo(b []byte, to net.Addr) (int, error) {
	if int64(len(b)) > c.limit.Load() {
		return 0, syscall.EMSGSIZE
	}
	c.longest.Store(max(c.longest.Load(), int64(len(b))))
	return c.node.WriteTo(b, to)
}

func TestPathThatShrinksAndRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 5000
		n := &network{loss: 0.1, reorder: 0.1, seed: 6}
		c := &narrow{node: n.node("p", false)}
		c.limit.Store(9000)
		p, err := pubsub.NewPublisher(c, group, &pubsub.PublisherConfig{DatagramSize: 4000, History: 1 << 20, Linger: -1})
		check(t, err)
		defer p.Close()
		check(t, publish(p, 0, 20, fixed(size)))
		time.Sleep(time.Second)

		// What the history holds is now too long as well.
		c.limit.Store(600)
		s := n.subscriber(t, pubsub.SubscriberConfig{Replay: true}, "t")
		check(t, publish(p, 20, 40, fixed(size)))
		expectAll(t, s, 0, 40, fixed(size))

		c.limit.Store(9000)
		time.Sleep(time.Minute)
		c.longest.Store(0)
		check(t, publish(p, 40, 60, fixed(size)))
		if expectAll(t, s, 40, 60, fixed(size)); c.longest.Load() != 4000 {
			t.Errorf("the longest datagram has %d bytes", c.longest.Load())
		}
	})
}

// hiccups is a connection whose every other read fails.
type hiccups struct {
	*node
	reads int
}

func (c *hiccups) ReadFrom(b []byte) (int, net.Addr, error) {
	if c.reads++; c.reads%2 == 1 {
		errs := []error{syscall.ECONNREFUSED, syscall.EHOSTUNREACH, syscall.ENETDOWN, syscall.EMSGSIZE, syscall.ENOBUFS}
		return 0, nil, &net.OpError{Op: "read", Err: errs[c.reads%len(errs)]}
	}
	return c.node.ReadFrom(b)
}

func TestPassingReadErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{loss: 0.1, seed: 7}
		s, err := pubsub.NewSubscriber(&hiccups{node: n.node("s", true)}, nil, "t")
		check(t, err)
		defer s.Close()
		p, err := pubsub.NewPublisher(&hiccups{node: n.node("p", false)}, group, &pubsub.PublisherConfig{History: 1 << 20})
		check(t, err)
		defer p.Close()
		check(t, publish(p, 0, 100, fixed(1000)))
		expectAll(t, s, 0, 100, fixed(1000))
	})
}

// FuzzPublisher feeds in requests with valid checksums and arbitrary contents.
func FuzzPublisher(f *testing.F) {
	f.Add(uint8(1), uint64(0), (&wire.Report{Flags: wire.Lossless, Next: 1 << 63}).Append(wire.AppendRange(nil, 0, 5)))
	f.Add(uint8(0x80), uint64(5), (&wire.Report{Flags: wire.Lossless | wire.Replay}).Append(nil))
	f.Fuzz(func(t *testing.T, count uint8, age uint64, body []byte) {
		synctest.Test(t, func(t *testing.T) {
			n := new(network)
			s := n.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
			p := n.publisher(t, "p", pubsub.PublisherConfig{History: 64 << 10, MaxStall: time.Second})
			check(t, publish(p, 0, 50, fixed(1000)))
			h := wire.Header{Kind: wire.Nak + wire.Kind(count>>7), Publisher: p.ID(), Count: uint16(count & 0x7f), Age: time.Duration(age)}
			inject(t, n.node("c", false), wire.Seal(append(h.Append(nil), body...)), p.LocalAddr())
			synctest.Wait()
			check(t, publish(p, 50, 150, fixed(1000)))
			expectAll(t, s, 0, 150, fixed(1000))
		})
	})
}
