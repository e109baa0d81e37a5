package pubsub_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

func TestTopics(t *testing.T) {
	n := new(network)
	some, all := n.subscriber(t, pubsub.SubscriberConfig{}, "a", "c"), n.subscriber(t, pubsub.SubscriberConfig{}, pubsub.AllTopics)
	p := n.publisher(t, "p", pubsub.PublisherConfig{})
	long, longest := strings.Repeat("x", 5000), strings.Repeat("n", pubsub.MaxTopicLength)
	sent := [][2]string{{"a", "1"}, {"b", "2"}, {"b", long}, {"c", ""}, {"c", long}, {longest, "3"}, {"a", "4"}}
	for _, m := range sent {
		check(t, p.Publish(m[0], []byte(m[1])))
	}
	for i, m := range sent {
		if got := expect(t, all, m[0], m[1]); got.Sequence != uint64(i) || got.Publisher != p.ID() || got.From != p.LocalAddr() {
			t.Errorf("message %d is labelled %d from %x at %v", i, got.Sequence, got.Publisher, got.From)
		}
		if m[0] == "a" || m[0] == "c" {
			expect(t, some, m[0], m[1])
		}
	}
	if s := some.Stats(); s.Received != 4 || s.Filtered != 3 || s.Lost != 0 {
		t.Errorf("%+v", s)
	}
	check(t, some.Unsubscribe("a"))
	check(t, some.Subscribe("b"))
	say(t, p, "a", "5")
	say(t, p, "b", "6")
	expect(t, some, "b", "6")
}

// collide returns two 16-byte names with one xxhash. The hash folds each 8-byte
// word into its state reversibly, so the second word can cancel a change in the first.
func collide() (a, b string) {
	const p1, p2, p4, p5 = 0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x85ebca77c2b2ae63, 0x27d4eb2f165667c5
	inverse := func(x uint64) uint64 {
		y := x
		for range 5 {
			y *= 2 - x*y
		}
		return y
	}
	topic := func(first uint64) string {
		state := bits.RotateLeft64((p5+16)^bits.RotateLeft64(first*p2, 31)*p1, 27)*p1 + p4
		second := bits.RotateLeft64(state*inverse(p1), -31) * inverse(p2)
		return string(binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, first), second))
	}
	return topic(1), topic(2)
}

func TestHashCollision(t *testing.T) {
	a, b := collide()
	if a == b || wire.Hash(a) != wire.Hash(b) {
		t.Fatal("the topics do not collide")
	}
	n := new(network)
	one, both := n.subscriber(t, pubsub.SubscriberConfig{}, a), n.subscriber(t, pubsub.SubscriberConfig{}, a, b)
	p := n.publisher(t, "p", pubsub.PublisherConfig{})
	long := strings.Repeat("b", 3000)
	say(t, p, b, "for b")
	say(t, p, b, long)
	say(t, p, a, "for a")
	expect(t, one, a, "for a")
	expect(t, both, b, "for b")
	expect(t, both, b, long)
	expect(t, both, a, "for a")
}

func TestEverySizeAroundADatagram(t *testing.T) {
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	p := n.publisher(t, "p", pubsub.PublisherConfig{DatagramSize: 512})
	n.setDrop(func(d wire.Datagram) bool { return wire.HeaderSize+len(d.Body) > 512 })
	size := func(i uint64) int { return int(i) }
	check(t, publish(p, 0, 1500, size))
	expectAll(t, s, 0, 1500, size)
}

func TestLongestMessage(t *testing.T) {
	t.Parallel()
	n := &network{loss: 0.01, reorder: 0.01, seed: 1}
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	p := n.publisher(t, "p", pubsub.PublisherConfig{})
	if err := p.Publish("t", make([]byte, pubsub.MaxMessageSize+1)); !errors.Is(err, syscall.EMSGSIZE) {
		t.Errorf("one byte over the limit: %v", err)
	}
	check(t, publish(p, 0, 1, fixed(pubsub.MaxMessageSize)))
	expectAll(t, s, 0, 1, fixed(pubsub.MaxMessageSize))
}

func TestConcurrentPublishers(t *testing.T) {
	const publishers, goroutines, each = 3, 3, 500
	n := &network{loss: 0.05, reorder: 0.05, duplicate: 0.05, seed: 2}
	s := n.subscriber(t, pubsub.SubscriberConfig{}, pubsub.AllTopics)
	size := func(i uint64) int { return int(i%50/49*30000 + i%50) }
	var wg sync.WaitGroup
	defer wg.Wait()
	for i := range publishers {
		p := n.publisher(t, name(fmt.Sprint(i)), pubsub.PublisherConfig{})
		for g := range goroutines {
			wg.Go(func() {
				for m := range uint64(each) {
					if err := p.Publish(fmt.Sprint(i, g), payload(nil, m, size(m))); err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	next, ctx := map[string]uint64{}, patient(t)
	for range publishers * goroutines * each {
		m, err := s.Receive(ctx)
		check(t, err)
		if i := next[m.Topic]; string(m.Data) != string(payload(nil, i, size(i))) {
			t.Fatalf("message %d on %q is wrong", i, m.Topic)
		}
		next[m.Topic]++
	}
}

func TestLoneMessageLeavesAtOnce(t *testing.T) {
	p := new(network).publisher(t, "p", pubsub.PublisherConfig{})
	for i := range uint64(5) {
		check(t, p.Publish("t", nil))
		if sent := p.Stats().Datagrams; sent != i+1 {
			t.Fatalf("%d datagrams had left when Publish number %d returned", sent, i+1)
		}
		time.Sleep(time.Millisecond) // what makes the next message a lone one
	}
}

func TestLongLoneMessageLeavesAtOnce(t *testing.T) {
	for _, c := range []struct{ rate, size int }{{0, 3000}, {0, 100_000}, {1 << 20, 9000}, {1 << 20, 100_000}} {
		synctest.Test(t, func(t *testing.T) {
			p := new(network).publisher(t, "p", pubsub.PublisherConfig{Rate: c.rate, History: 1 << 20})
			check(t, p.Publish("t", make([]byte, c.size)))
			sent := p.Stats().Datagrams
			if check(t, p.Flush()); sent != p.Stats().Datagrams {
				t.Errorf("%+v: %d of %d datagrams had left when Publish returned", c, sent, p.Stats().Datagrams)
			}
		})
	}
}

// gated is a connection whose writes of messages wait for a token.
type gated struct {
	*node
	waiting, pass chan struct{}
}

func (g gated) WriteTo(b []byte, to net.Addr) (int, error) {
	if wire.View(b).Kind == wire.Messages {
		g.waiting <- struct{}{}
		<-g.pass
	}
	return g.node.WriteTo(b, to)
}

func TestBurstIsPackedAndNeedsNoFlush(t *testing.T) {
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	g := gated{n.node("p", false), make(chan struct{}, 100), make(chan struct{})}
	p, err := pubsub.NewPublisher(g, group, &pubsub.PublisherConfig{Linger: -1})
	check(t, err)
	defer p.Close()
	first := make(chan error)
	go func() { first <- p.Publish("t", payload(nil, 0, 8)) }()
	<-g.waiting
	for i := range uint64(100) {
		check(t, p.Publish("t", payload(nil, i+1, 8)))
	}
	close(g.pass)
	check(t, <-first)
	expectAll(t, s, 0, 101, fixed(8))
	if got := s.Stats().Datagrams; got != 2 {
		t.Errorf("a message and a burst of 100 took %d datagrams, want 2", got)
	}
}

func TestPacing(t *testing.T) {
	const rate, count, size = 1 << 20, 200, 1000
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	p := n.publisher(t, "p", pubsub.PublisherConfig{Rate: rate})
	start := time.Now()
	check(t, publish(p, 0, count, fixed(size)))
	if took, least := time.Since(start), time.Second*count*size/rate*9/10; took < least {
		t.Errorf("took %v, and the rate allows no less than %v", took, least)
	}
	expectAll(t, s, 0, count, fixed(size))
}

func TestCloseWakesCallers(t *testing.T) {
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	p := n.publisher(t, "p", pubsub.PublisherConfig{Rate: 1})
	errs := make(chan error)
	go func() { errs <- p.Publish("t", make([]byte, 1<<20)) }()
	await(t, "the first fragment", func() bool { return p.Stats().Datagrams > 0 })
	check(t, p.Close())
	expectLoss(t, s, 0, 1, pubsub.Expired)

	// Of two calls at once, one is refused and the other waits.
	refused := make(chan struct{})
	for range 2 {
		go func() {
			if _, err := s.Receive(context.Background()); errors.Is(err, syscall.EINVAL) {
				refused <- struct{}{}
			} else {
				errs <- err
			}
		}()
	}
	<-refused
	check(t, s.Close())
	for i, err := range []error{<-errs, <-errs, p.Publish("t", nil), p.Flush(), p.Close(), s.Close()} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("call %d: %v", i, err)
		}
	}
}

func TestReceiveSurvivesItsContext(t *testing.T) {
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	if _, err := s.Receive(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatal(err)
	}
	say(t, n.publisher(t, "p", pubsub.PublisherConfig{}), "t", "later")
	expect(t, s, "t", "later")
}

// failing is a connection whose writes of fresh messages fail.
type failing struct {
	*node
	err error
}

func (f failing) WriteTo(b []byte, to net.Addr) (int, error) {
	if d := wire.View(b); d.Kind == wire.Messages && d.Flags&wire.Repair == 0 {
		return 0, f.err
	}
	return f.node.WriteTo(b, to)
}

func TestWriteErrors(t *testing.T) {
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "t")
	p, err := pubsub.NewPublisher(failing{n.node("p", false), syscall.ENOBUFS}, group, &pubsub.PublisherConfig{Linger: -1})
	check(t, err)
	defer p.Close()
	check(t, p.Publish("t", []byte("repaired")))
	if err := p.Flush(); !errors.Is(err, syscall.ENOBUFS) || p.Stats().SendErrors != 1 {
		t.Errorf("Flush after a failed write: %v, %+v", err, p.Stats())
	}
	check(t, p.Flush())
	expect(t, s, "t", "repaired")
}

func TestConnectionFailure(t *testing.T) {
	n := new(network)
	in, out := n.node("s", true), n.node("p", false)
	s, err := pubsub.NewSubscriber(in, nil, "t")
	check(t, err)
	p, err := pubsub.NewPublisher(out, group, nil)
	check(t, err)
	say(t, p, "t", "waiting")
	await(t, "the message", func() bool { return s.Stats().Datagrams > 0 })
	check(t, errors.Join(in.Close(), out.Close()))
	await(t, "Publish to fail", func() bool { return errors.Is(p.Publish("t", nil), net.ErrClosed) })
	expect(t, s, "t", "waiting")
	if _, err := s.Receive(patient(t)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Receive: %v", err)
	}
	check(t, s.Close())
	p.Close() // it may repeat the write's error
}

func TestBadArguments(t *testing.T) {
	n := new(network)
	p := n.publisher(t, "p", pubsub.PublisherConfig{})
	errs := []error{p.Publish("", nil), p.Publish(pubsub.AllTopics, nil), p.Publish(strings.Repeat("n", 256), nil)}
	for _, cfg := range []pubsub.PublisherConfig{
		{History: 1}, {History: -1}, {Rate: -1}, {RepairRate: -1}, {Heartbeat: -1}, {MaxStall: -1},
		{DatagramSize: 511}, {DatagramSize: 65508}, {DatagramSize: 9000, History: 64 << 10},
	} {
		_, err := pubsub.NewPublisher(n.node("q", false), group, &cfg)
		errs = append(errs, err)
	}
	for _, cfg := range []pubsub.SubscriberConfig{{Buffer: 1}, {MaxPublishers: -1}, {Timeout: -1}} {
		_, err := pubsub.NewSubscriber(n.node("s", true), &cfg, "t")
		errs = append(errs, err)
	}
	_, noTopic := n.subscriber(t, pubsub.SubscriberConfig{}).Receive(patient(t))
	_, emptyTopic := pubsub.NewSubscriber(n.node("s", true), nil, "")
	_, noConn := pubsub.NewPublisher(nil, group, nil)
	_, bindGroup := pubsub.Bind("udp", "239.255.74.1:7400", nil)
	_, connectGroup := pubsub.Connect("udp", "239.255.74.1:7400", nil, "t")
	_, connectNoPort := pubsub.Connect("udp", "127.0.0.1:0", nil, "t")
	errs = append(errs, bindGroup, connectGroup, connectNoPort, p.WaitForSubscribers(patient(t), -1),
		n.subscriber(t, pubsub.SubscriberConfig{}).AddPublisher(nil), p.PublishFunc("t", 1, nil),
		p.PublishFunc("t", -1, func([]byte) (int, error) { return 0, nil }),
		p.PublishFunc("t", 1, func([]byte) (int, error) { return 2, nil }))
	for i, err := range append(errs, noTopic, emptyTopic, noConn) {
		if !errors.Is(err, syscall.EINVAL) {
			t.Errorf("case %d: %v", i, err)
		}
	}
}
