package pubsub_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/pubsub/internal/meet"
	"github.com/ringlane/ringlane/pubsub/internal/shmlog"
)

func eachPlace(t *testing.T, run func(*testing.T, venue)) {
	for _, m := range hostModes[:2] {
		t.Run(m.name, func(t *testing.T) {
			leaktest.Check(t)
			run(t, m.venue(t))
		})
	}
}

func TestShmStartsInAnyOrder(t *testing.T) {
	eachPlace(t, func(t *testing.T, v venue) {
		const each = 8
		var pubs [each]*pubsub.Publisher
		var subs [each]*pubsub.Subscriber
		var errs [2 * each]error
		var wg sync.WaitGroup
		for i := range each {
			wg.Go(func() { pubs[i], errs[i] = v.dial(pubsub.PublisherConfig{History: smallHistory}) })
			wg.Go(func() { subs[i], errs[each+i] = v.listen(pubsub.SubscriberConfig{Lossless: i%2 == 0}, "t") })
		}
		wg.Wait()
		check(t, errors.Join(errs[:]...))
		for _, p := range pubs {
			if check(t, p.WaitForSubscribers(patient(t), each)); len(p.Subscribers()) != each {
				t.Errorf("%+v", p.Subscribers())
			}
			check(t, errors.Join(p.Publish("t", []byte("once")), p.Close()))
		}
		say(t, v.publisher(t, pubsub.PublisherConfig{}), "t", "last")
		for _, s := range subs {
			from := map[uint64]bool{}
			for range each + 1 {
				from[receiveMessage(t, s).Publisher] = true
			}
			if check(t, s.Close()); len(from) != each+1 {
				t.Errorf("messages came from %d publishers", len(from))
			}
		}
	})
}

func TestShmStoppedSubscriberGetsAPublisherThatHasGone(t *testing.T) {
	eachPlace(t, func(t *testing.T, v venue) {
		s := errand{venue: v, Count: lap}.start(t, subscriberRole)
		s.Signal(syscall.SIGSTOP)
		p := v.publisher(t, pubsub.PublisherConfig{})
		check(t, errors.Join(publish(p, 0, lap, mixed), p.Close()))
		s.Signal(syscall.SIGCONT)
		if got, _ := outcome(t, s); got.received != lap {
			t.Errorf("%+v", got)
		}
	})
}

func TestShmStoppedPublisherIsSilent(t *testing.T) {
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{Timeout: 200 * time.Millisecond}, "t")
	p := errand{venue: v, Count: 1}.start(t, publisherRole)
	receiveMessage(t, s)
	p.Signal(syscall.SIGSTOP)
	expectLoss(t, s, 1, 0, pubsub.Silent)
}

func TestShmEarlierRunComesFirst(t *testing.T) {
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{}, "t")
	for run := range 2 {
		p := v.publisher(t, pubsub.PublisherConfig{Name: "prices"})
		check(t, errors.Join(p.WaitForSubscribers(patient(t), 1), publish(p, 0, lap, mixed)))
		if run == 0 {
			check(t, p.Close())
		}
	}
	expectAll(t, s, 0, lap, mixed)
	if m := receiveMessage(t, s); !m.Restarted || m.Sequence != 0 || m.From.Network() != "shm" || m.From.String() != v.Address {
		t.Errorf("%+v", m)
	}
}

func TestShmLeavesNothingBehind(t *testing.T) {
	eachPlace(t, func(t *testing.T, v venue) {
		traces := func() int {
			sockets, err := os.ReadFile("/proc/net/unix")
			check(t, err)
			files, _ := filepath.Glob(v.Address + "/*")
			return len(files) + bytes.Count(sockets, []byte("/"+v.Address+"/"))
		}
		s, p := errand{venue: v, Count: 2}.start(t, subscriberRole), errand{venue: v, Count: 1}.start(t, publisherRole)
		await(t, "their sockets", func() bool { return traces() >= 2 })
		s.Signal(syscall.SIGSTOP)
		p.Kill()
		s.Kill()
		if filepath.IsAbs(v.Address) { // the next to come removes the dead ones' names
			check(t, v.subscriber(t, pubsub.SubscriberConfig{}, "t").Close())
		}
		if traces() != 0 {
			t.Errorf("%d sockets are left", traces())
		}

		// So does a survivor.
		survivor := v.subscriber(t, pubsub.SubscriberConfig{}, "t")
		p = errand{venue: v, Count: 1}.start(t, publisherRole)
		receiveMessage(t, survivor)
		p.Kill()
		await(t, "only the survivor's socket to be left", func() bool { return traces() == 1 })
	})
}

func TestShmDirectoryJoinsNetworkNamespaces(t *testing.T) {
	v := venue{Network: "shm", Address: filepath.Join(t.TempDir(), strings.Repeat("long ", 30), "prices")}
	s := proctest.Start(t, errand{venue: v, Count: lap}.cmd(t, subscriberRole).Under("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork"))
	s.Expect("ready")
	check(t, publish(v.publisher(t, pubsub.PublisherConfig{}), 0, lap, mixed))
	if got, _ := outcome(t, s); got.received != lap {
		t.Errorf("%+v", got)
	}
}

// The publisher laps its subscribers all the time, often in the middle of a message.
func TestShmNoTornMessage(t *testing.T) {
	t.Parallel()
	for _, size := range []func(uint64) int{mixed, func(i uint64) int { return int(i * 7919 % 40_000) }} {
		v := shmName(t)
		subs := []*pubsub.Subscriber{v.subscriber(t, pubsub.SubscriberConfig{}, "t"), v.subscriber(t, pubsub.SubscriberConfig{}, "t")}
		count := uint64(100_000_000 / (size(3) + 1000))
		for _, got := range fanOut(t, v.publisher(t, pubsub.PublisherConfig{History: smallHistory}), subs, count, size) {
			if got.received == 0 || got.lost > 0 && got.cause != pubsub.Expired {
				t.Errorf("%+v", got)
			}
		}
	}
}

func TestShmLongestMessage(t *testing.T) {
	t.Parallel()
	v := shmName(t)
	s, p := v.subscriber(t, pubsub.SubscriberConfig{}, "t"), v.publisher(t, pubsub.PublisherConfig{})
	check(t, publish(p, 0, 1, fixed(pubsub.MaxMessageSize)))
	m := receiveMessage(t, s)
	check(t, errors.Join(p.Close(), s.Close()))
	if !bytes.Equal(m.Data, payload(nil, 0, pubsub.MaxMessageSize)) {
		t.Error("the last message did not stay intact after Close")
	}
	err := v.publisher(t, pubsub.PublisherConfig{History: smallHistory}).Publish("t", make([]byte, smallHistory))
	if !errors.Is(err, syscall.EMSGSIZE) || !strings.Contains(err.Error(), "raise History") {
		t.Errorf("a message longer than the log: %v", err)
	}
}

func TestShmPacing(t *testing.T) {
	const rate, count, size = 1 << 20, 100, 1000
	p, start := shmName(t).publisher(t, pubsub.PublisherConfig{Rate: rate}), time.Now()
	check(t, publish(p, 0, count, fixed(size)))
	if took, least := time.Since(start), time.Second*count*size/rate*9/10; took < least {
		t.Errorf("took %v, and the rate allows no less than %v", took, least)
	}
}

// It takes longer than MaxStall to come round to each publisher, but is reading all the while.
func TestShmSubscriberBusyWithOtherLogs(t *testing.T) {
	const publishers, count = 3, 400
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
	var waits []func()
	for range publishers {
		waits = append(waits, background(t, v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: time.Second}), 0, lap))
	}
	for i := range publishers * lap {
		if receiveMessage(t, s); i < count {
			time.Sleep(4 * time.Millisecond)
		}
	}
	for _, wait := range waits {
		wait()
	}
}

// They are enough to nap, and take turns at being the slowest.
func TestShmManyLosslessSubscribers(t *testing.T) {
	const count = 5 * lap
	v := shmName(t)
	var subs []*pubsub.Subscriber
	for range 8 {
		subs = append(subs, v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t"))
	}
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience})
	for _, got := range fanOut(t, p, subs, count, mixed) {
		if got.received != count {
			t.Errorf("%+v; %+v", got, p.Stats())
		}
	}
}

// Short messages take a lock of their own. Long ones, stalls, heartbeats and Stats all get in its way.
func TestShmConcurrentPublishes(t *testing.T) {
	const goroutines, each = 4, 2000
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, pubsub.AllTopics)
	p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience, Heartbeat: time.Millisecond})
	size := func(i uint64) int { return int(i%50/49*5000 + i%50) }
	var wg sync.WaitGroup
	for g := range goroutines {
		wg.Go(func() {
			for i := range uint64(each) {
				if err := p.Publish(fmt.Sprint(g), payload(nil, i, size(i))); err != nil || i%100 == 0 && p.Stats().Messages <= i {
					t.Errorf("message %d: %v; %+v", i, err, p.Stats())
					return
				}
			}
		})
	}
	next := map[string]uint64{}
	for sequence := range uint64(goroutines * each) {
		m := receiveMessage(t, s)
		if i := next[m.Topic]; m.Sequence != sequence || !bytes.Equal(m.Data, payload(nil, i, size(i))) {
			t.Errorf("number %d, which is message %d on %q, is wrong", m.Sequence, i, m.Topic)
		}
		next[m.Topic]++
	}
	wg.Wait()
	check(t, p.Close())
	if err := p.Publish("t", nil); !errors.Is(err, net.ErrClosed) || p.Stats().Messages != goroutines*each {
		t.Errorf("after Close: %v; %+v", err, p.Stats())
	}
}

// Listen gives up waiting for the publisher, which then publishes before it answers.
func TestShmPublisherThatAnswersLate(t *testing.T) {
	t.Parallel()
	v := shmName(t)
	p := v.publisher(t, pubsub.PublisherConfig{})
	var s *pubsub.Subscriber
	check(t, p.PublishFunc("t", 5, func(b []byte) (int, error) {
		s = v.subscriber(t, pubsub.SubscriberConfig{}, "t")
		return copy(b, "first"), nil
	}))
	check(t, p.WaitForSubscribers(patient(t), 1))
	say(t, p, "t", "second")
	expect(t, s, "t", "first")
	expect(t, s, "t", "second")
}

func TestShmMaxPublishers(t *testing.T) {
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{MaxPublishers: 1}, "t")
	first := v.publisher(t, pubsub.PublisherConfig{})
	check(t, first.WaitForSubscribers(patient(t), 1))
	say(t, v.publisher(t, pubsub.PublisherConfig{}), "t", "second")
	await(t, "a refusal", func() bool { return s.Stats().Refused > 0 })
	check(t, first.Close())
	expect(t, s, "t", "second")
}

func TestShmCloseRacesWithEverything(t *testing.T) {
	leaktest.Check(t)
	for i := range 30 {
		v := shmName(t)
		s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
		p := v.publisher(t, pubsub.PublisherConfig{History: smallHistory, MaxStall: patience})
		errs := make(chan error)
		go func() { errs <- publish(p, 0, 1<<40, mixed) }()
		go func() {
			_, err := consume(context.Background(), s, 0, 1<<40, mixed)
			errs <- err
		}()
		time.Sleep(time.Duration(i) * 100 * time.Microsecond)
		closers := []func() error{s.Close, p.Close}
		check(t, errors.Join(closers[i%2](), closers[1-i%2]()))
		for _, err := range []error{<-errs, <-errs, p.Flush(), p.Close(), s.Close()} {
			if !errors.Is(err, net.ErrClosed) {
				t.Error(err)
			}
		}
	}
}

// fakePublisher offers a log, which the test may spoil, to the one subscriber at a venue.
func fakePublisher(t *testing.T, v venue) *shmlog.Writer {
	log, err := shmlog.Create(smallHistory)
	check(t, err)
	t.Cleanup(log.Close)
	withSubscriber(t, v, func(c *net.UnixConn) {
		slot, err := log.Offer(shmlog.NewConn(c), shmlog.Offer{Publisher: 1})
		check(t, err)
		t.Cleanup(slot.Close)
	})
	return log
}

func withSubscriber(t *testing.T, v venue, f func(*net.UnixConn)) {
	place, err := meet.Open(v.Address, meet.Publisher)
	check(t, err)
	defer place.Close()
	check(t, place.Visit(meet.Subscriber, func(c *net.UnixConn) error {
		t.Cleanup(func() { c.Close() })
		f(c)
		return nil
	}))
}

func TestShmBadPublisherHarmsOnlyItself(t *testing.T) {
	leaktest.Check(t)
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{}, "t")
	for _, greeting := range []string{"", "not an offer", "RLPL\x09 a later version"} {
		withSubscriber(t, v, func(c *net.UnixConn) { fmt.Fprint(c, greeting) })
	}
	await(t, "the rejects", func() bool { return s.Stats().Rejects == pubsub.Rejects{Corrupt: 1, Unsupported: 1} })

	log := fakePublisher(t, v)
	check(t, log.MakeRoom(1000))
	copy(log.Reserve("t", 4), "good")
	log.Commit(4)
	log.Reserve("", 8) // a record without a topic
	log.Commit(8)
	expect(t, s, "t", "good")
	expectLoss(t, s, 1, 0, pubsub.Corrupt)

	say(t, v.publisher(t, pubsub.PublisherConfig{}), "t", "unharmed")
	expect(t, s, "t", "unharmed")
}

func TestShmBadAddresses(t *testing.T) {
	leaktest.Check(t)
	file := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(file, nil, 0o600))
	for address, want := range map[string]string{"": "a name of 1 to 80", strings.Repeat("n", 81): "a name of 1 to 80", file: "must name a directory"} {
		_, dialErr := pubsub.Dial("shm", address, nil)
		_, listenErr := pubsub.Listen("shm", address, nil, "t")
		for _, err := range []error{dialErr, listenErr} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%q: %v", address, err)
			}
		}
	}
}
