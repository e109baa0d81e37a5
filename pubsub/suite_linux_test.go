package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/pubsub"
)

// The suite runs on every network, with 5% of the datagrams lost in each direction.
var suite = []struct {
	name string
	run  func(*testing.T, venue)
}{
	{"pauses and a kill", testPausesAndAKill},
	{"stalled subscriber", testStalledSubscriber},
	{"killed lossless subscriber", testKilledLosslessSubscriber},
	{"late joiners", testLateJoiners},
	{"killed publisher", testKilledPublisher},
	{"slow reader", testSlowReader},
	{"roster", testRoster},
	{"patterns", testPatterns},
	{"long messages", testLongMessages},
	{"close", testCloseEndsAStall},
}

// quickInLab is how many of the suite's tests the lab runs unless a long run is asked for.
const quickInLab = 4

func TestSuite(t *testing.T) {
	leaktest.Check(t)
	var wg sync.WaitGroup // these mostly wait, so more run at once than t.Parallel would allow
	defer wg.Wait()
	for _, m := range hostModes {
		wg.Go(func() {
			for _, c := range suite {
				t.Run(m.name+"/"+c.name, func(t *testing.T) {
					v := m.venue(t)
					if v.Network != "shm" {
						v.Loss = 0.05
					}
					c.run(t, v)
				})
			}
		})
	}
}

func TestLabSuite(t *testing.T) {
	labtest.Need(t)
	for _, guest := range []labtest.Guest{labtest.Self, labtest.Peer} {
		guest.Netem(t, "loss 5%")
	}
	for _, m := range labModes {
		t.Run(m.name, func(t *testing.T) {
			for i, c := range suite {
				t.Run(c.name, func(t *testing.T) {
					if i >= quickInLab {
						labtest.NeedLong(t)
					}
					t.Parallel()
					c.run(t, m.venue(t))
				})
			}
		})
	}
}

const (
	smallHistory = 64 << 10
	lap          = 2000 // messages of mixed sizes that are more than smallHistory or the least Buffer hold
)

// background publishes messages of mixed sizes, and returns a function that waits for that.
func background(t *testing.T, p *pubsub.Publisher, first, end uint64) (wait func()) {
	done := make(chan error, 1)
	go func() { done <- publish(p, first, end, mixed) }()
	return func() {
		t.Helper()
		check(t, <-done)
	}
}

func testPausesAndAKill(t *testing.T, v venue) {
	const count = 4 * lap
	lossless := errand{venue: v, Count: count, Lossless: true}.start(t, subscriberRole)
	ordinary := errand{venue: v, Count: count}.start(t, subscriberRole)
	victim := errand{venue: v, Count: count}.start(t, subscriberRole)
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience})
	check(t, p.WaitForSubscribers(patient(t), 3))
	check(t, publish(p, 0, lap, mixed))

	lossless.Signal(syscall.SIGSTOP)
	ordinary.Signal(syscall.SIGSTOP)
	victim.Kill()
	wait := background(t, p, lap, count)
	await(t, "the publisher to stand still", func() bool {
		before := p.Stats()
		time.Sleep(100 * time.Millisecond)
		return before.Messages == p.Stats().Messages && (before.Stalls > 0 || before.Messages == count)
	})
	if stats := p.Stats(); stats.Messages == count || stats.Stalls == 0 {
		t.Fatalf("the publisher did not wait: %+v", stats)
	}
	lossless.Signal(syscall.SIGCONT)
	wait()
	got, repaired := outcome(t, lossless)
	if got.received != count || p.Stats().Dropped != 0 || (repaired == 0) != (v.Network == "shm") {
		t.Errorf("lossless: %+v after %d repairs; %+v", got, repaired, p.Stats())
	}
	ordinary.Signal(syscall.SIGCONT)
	if got, _ := outcome(t, ordinary); got.received+got.lost != count || got.received == 0 || got.lost == 0 {
		t.Errorf("ordinary: %+v", got)
	}
}

// awaitDrop returns a configuration, and a function that waits for it to drop a subscriber.
func awaitDrop(t *testing.T, maxStall time.Duration) (pubsub.PublisherConfig, func() pubsub.SubscriberInfo) {
	drops := make(chan pubsub.SubscriberInfo, 100)
	cfg := pubsub.PublisherConfig{History: smallHistory, MaxStall: maxStall, OnDrop: func(s pubsub.SubscriberInfo) { drops <- s }}
	return cfg, func() (s pubsub.SubscriberInfo) {
		select {
		case s = <-drops:
		case <-patient(t).Done():
			t.Fatal("the publisher was not told of a drop")
		}
		return s
	}
}

func testStalledSubscriber(t *testing.T, v venue) {
	const count, maxStall = 4 * lap, 200 * time.Millisecond
	cfg, dropped := awaitDrop(t, maxStall)
	s, p := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 64 << 10}, "t"), v.publisher(t, cfg)
	check(t, p.WaitForSubscribers(patient(t), 1))
	start := time.Now()
	check(t, publish(p, 0, count, mixed))
	if info := dropped(); info.ID != s.ID() || !info.Dropped || info.Lag == 0 || time.Since(start) < maxStall || p.Stats().Dropped != 1 {
		t.Errorf("after %v: %+v, %+v", time.Since(start), info, p.Stats())
	}
	if got, err := consume(patient(t), s, 0, count, mixed); err != nil || got.lost == 0 || got.cause != pubsub.Dropped {
		t.Errorf("%+v, %v", got, err)
	}
	await(t, "the subscriber to be waited for again", func() bool {
		list := p.Subscribers()
		return len(list) == 1 && !list[0].Dropped
	})
	check(t, publish(p, count, 2*count, mixed))
	dropped()
}

func testKilledLosslessSubscriber(t *testing.T, v venue) {
	victim := errand{venue: v, Count: 1 << 40, Lossless: true}.start(t, subscriberRole)
	cfg, dropped := awaitDrop(t, 200*time.Millisecond)
	p := v.publisher(t, cfg)
	check(t, p.WaitForSubscribers(patient(t), 1))
	victim.Kill()
	check(t, publish(p, 0, 2*lap, mixed))
	if info := dropped(); !info.Lossless || p.Stats().Dropped != 1 {
		t.Errorf("%+v, %+v", info, p.Stats())
	}
}

// receiveMessage passes over reports of silence, which a busy host can cause at any time.
func receiveMessage(t *testing.T, s *pubsub.Subscriber) pubsub.Message {
	t.Helper()
	for ctx := patient(t); ; {
		m, err := s.Receive(ctx)
		if loss, ok := errors.AsType[*pubsub.LossError](err); !ok || loss.Cause != pubsub.Silent || loss.Count != 0 {
			check(t, err)
			return m
		}
	}
}

func testKilledPublisher(t *testing.T, v venue) {
	timeout := time.Second
	if labtest.In() {
		timeout = 6 * time.Second // outlasts the repetition of a lost look-up
	}
	s := v.subscriber(t, pubsub.SubscriberConfig{Timeout: timeout}, "t")
	first := errand{venue: v, Count: 1, Name: "prices"}.start(t, publisherRole)
	m := receiveMessage(t, s)
	first.Kill()
	expectLoss(t, s, 1, 0, pubsub.Silent)
	errand{venue: v, Count: 1, Name: "prices"}.start(t, publisherRole)
	if next := receiveMessage(t, s); m.Restarted || !next.Restarted || next.Sequence != 0 || next.Publisher == m.Publisher {
		t.Errorf("%+v, and then %+v", m, next)
	}
}

// A subscriber that reads, however slowly, is making progress.
func testSlowReader(t *testing.T, v venue) {
	const count, slow = 3 * lap, 60
	maxStall := time.Second
	if labtest.In() {
		maxStall = patience
	}
	s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 64 << 10}, "t")
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: maxStall})
	check(t, p.WaitForSubscribers(patient(t), 1))
	wait := background(t, p, 0, count)
	for i := range uint64(slow) { // longer than MaxStall, and far less than makes room for the publisher
		expectAll(t, s, i, i+1, mixed)
		time.Sleep(20 * time.Millisecond)
	}
	expectAll(t, s, slow, count, mixed)
	wait()
}

func testLateJoiners(t *testing.T, v venue) {
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience, Heartbeat: 20 * time.Millisecond})
	check(t, publish(p, 0, 2*lap, mixed))
	time.Sleep(300 * time.Millisecond) // makes them old
	live := v.subscriber(t, pubsub.SubscriberConfig{}, "t")
	replay := v.subscriber(t, pubsub.SubscriberConfig{Replay: true}, "t")
	both := v.subscriber(t, pubsub.SubscriberConfig{Replay: true, Lossless: true}, "t")
	oldest := receiveMessage(t, replay).Sequence
	if held := 2*lap - oldest; held < smallHistory/128 || held > lap {
		t.Errorf("a replay began %d messages from the end", held)
	}
	expectAll(t, replay, oldest+1, 2*lap, mixed)
	check(t, p.WaitForSubscribers(patient(t), 3))

	check(t, publish(p, 2*lap, 2*lap+1, mixed))
	for ctx := patient(t); ; {
		m, err := live.Receive(ctx)
		if err == nil && m.Sequence == 2*lap {
			break
		} else if v.Network == "shm" || ctx.Err() != nil { // elsewhere a delayed first datagram widens the join
			t.Fatalf("a subscriber without Replay got number %d, %v", m.Sequence, err)
		}
	}
	wait := background(t, p, 2*lap+1, 4*lap)
	first := receiveMessage(t, both).Sequence
	if first > oldest+lap/10 {
		t.Errorf("a lossless replay began at %d, and another at %d", first, oldest)
	}
	expectAll(t, both, first+1, 4*lap, mixed)
	wait()
}

func testRoster(t *testing.T, v venue) {
	p := v.publisher(t, pubsub.PublisherConfig{History: 1 << 20, Heartbeat: 20 * time.Millisecond})
	soon, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := p.WaitForSubscribers(soon, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("waiting for nobody: %v", err)
	}
	ordinary, lossless := v.subscriber(t, pubsub.SubscriberConfig{}, "t"), v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
	check(t, p.WaitForSubscribers(patient(t), 2))
	check(t, publish(p, 0, 500, mixed))
	expectAll(t, ordinary, 0, 500, mixed)
	expectAll(t, lossless, 0, 123, mixed)
	has := func(s *pubsub.Subscriber, lag uint64) bool {
		return slices.ContainsFunc(p.Subscribers(), func(info pubsub.SubscriberInfo) bool {
			return info.ID == s.ID() && info.Lag == lag && info.Lossless == (s == lossless) && info.Addr != nil
		})
	}
	await(t, "the lags", func() bool { return has(ordinary, 0) && has(lossless, 500-123) })
	check(t, ordinary.Close())
	await(t, "one to leave", func() bool { return len(p.Subscribers()) == 1 })

	// Without a MaxStall, even a lossless subscriber is not waited for.
	if check(t, publish(p, 0, 1500, fixed(1000))); p.Stats().Stalls != 0 {
		t.Errorf("%+v", p.Stats())
	}
}

func testPatterns(t *testing.T, v venue) {
	s, p := v.subscriber(t, pubsub.SubscriberConfig{}), v.publisher(t, pubsub.PublisherConfig{History: 1 << 20})
	check(t, p.WaitForSubscribers(patient(t), 1))
	say(t, p, "md.eq.EARLY", "before the first subscription")
	check(t, s.SubscribePattern("md.eq.*", "md.fx.>", "*.*.ACME"))
	check(t, s.Subscribe("news.*"))
	if err := s.SubscribePattern("bonds", "md.>.x"); !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), "last token") {
		t.Errorf("a malformed pattern: %v", err)
	}
	expect(t, s, "md.eq.EARLY", "before the first subscription")
	sent := []string{"md.eq", "+md.eq.ACME", "md.eq.ACME.bid", "bonds", "news.today", "+news.*", "md.fx", "+md.fx.EUR", "+md.fx.EUR.USD"}
	for _, size := range []int{1, 40_000} {
		data := strings.Repeat("x", size)
		for _, topic := range sent {
			check(t, p.Publish(strings.TrimPrefix(topic, "+"), []byte(data)))
		}
		for i, topic := range sent {
			if topic, wanted := strings.CutPrefix(topic, "+"); wanted && int(expect(t, s, topic, data).Sequence-1)%len(sent) != i {
				t.Errorf("the message on %q has the wrong number", topic)
			}
		}
	}
	check(t, s.UnsubscribePattern("md.eq.*"))
	say(t, p, "md.eq.GLOBEX", "no longer")
	say(t, p, "md.eq.ACME", "still")
	expect(t, s, "md.eq.ACME", "still")
	if stats := s.Stats(); stats.Received != 10 || stats.Filtered != 11 {
		t.Errorf("%+v", stats)
	}
}

// Messages are built in place, and take up to nearly all of the history.
func testLongMessages(t *testing.T, v venue) {
	const count = 24
	size := func(i uint64) int { return int(i * 7919 * 31 % (smallHistory - 100)) }
	s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 128 << 10}, "t")
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience})
	check(t, p.WaitForSubscribers(patient(t), 1))
	done, abandon := make(chan error, 1), errors.New("abandoned")
	go func() {
		var err error
		for i := uint64(0); i < count && err == nil; i++ {
			if got := p.PublishFunc("t", 100, func([]byte) (int, error) { return 100, abandon }); got != abandon {
				err = fmt.Errorf("an abandoned message gave %w", got)
				break
			}
			err = p.PublishFunc("t", size(i)+50, func(b []byte) (int, error) { return len(payload(b, i, size(i))), nil })
		}
		done <- errors.Join(err, p.Close()) // which has no Linger, but loses nothing
	}()
	expectAll(t, s, 0, count, size)
	check(t, <-done)
}

func testCloseEndsAStall(t *testing.T, v venue) {
	s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true, Buffer: 64 << 10}, "t")
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience})
	check(t, p.WaitForSubscribers(patient(t), 1))
	errs := make(chan error)
	for range 2 {
		go func() { errs <- publish(p, 0, 1<<40, mixed) }()
	}
	go func() { errs <- p.WaitForSubscribers(t.Context(), 2) }()
	await(t, "a stall", func() bool { return p.Stats().Stalls > 0 })
	closed := make(chan error)
	go func() { closed <- p.Close() }()
	for range 3 {
		if err := <-errs; !errors.Is(err, net.ErrClosed) {
			t.Errorf("a pending call: %v", err)
		}
	}
	check(t, s.Close())
	if check(t, <-closed); p.Stats().Dropped != 0 {
		t.Errorf("a subscriber that closed was dropped: %+v", p.Stats())
	}
}
