package pubsub

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/race"
	"github.com/ringlane/ringlane/pubsub/internal/topics"
	"github.com/ringlane/ringlane/pubsub/internal/word"
)

// maxFormer bounds the ended streams that are remembered beyond MaxPublishers.
const maxFormer = 1024

// Subscriber receives messages from any number of publishers. One goroutine at a time
// may call Receive, and the other methods may be called concurrently.
type Subscriber struct {
	// One of these two does the work.
	packets *receiver
	logs    *logReader

	cfg    SubscriberConfig
	id     uint64
	born   time.Time
	addr   net.Addr
	topics topics.Set

	wakeReceiver, wakeTimer chan struct{}
	done                    chan struct{}
	workers                 sync.WaitGroup
	closed                  atomic.Bool
	received, filtered      atomic.Uint64

	receiving atomic.Uint64 // a lock, which is 1 during Receive; guards names, and Receive's place in packets or logs
	names     topics.Namer

	mu    sync.Mutex // also guards the rest of packets and logs
	stats SubscriberStats
}

// SubscriberStats counts what a [Subscriber] has seen. When nothing is left to receive,
// Received, Filtered and Lost add up to what was published since it joined. On "shm"
// the counters of datagrams and requests stay 0.
type SubscriberStats struct {
	Received uint64 // messages returned by Receive
	Filtered uint64 // messages on other topics
	Lost     uint64 // messages reported, or about to be, in a LossError

	Datagrams  uint64 // that held messages, duplicates included
	Duplicates uint64 // datagrams dropped because they had come before, or were repairs for others
	Repaired   uint64 // datagrams whose first copy to arrive was a repair
	Overflows  uint64 // datagrams dropped because the Buffer was full; they are asked for again
	Refused    uint64 // datagrams, or logs on "shm", of publishers beyond MaxPublishers or the process's resources
	Requests   uint64 // negative acknowledgements and joins sent
	SendErrors uint64 // requests that could not be written
	Restarts   uint64 // publishers that took over from an earlier run
	Rejects

	Publishers int // remembered now, including some that have ended
	Buffered   int // bytes of Buffer in use now
}

func newSubscriber(cfg *SubscriberConfig, topics []string) (s *Subscriber, err error) {
	s = &Subscriber{
		id: rand.Uint64(), born: time.Now(),
		wakeReceiver: make(chan struct{}, 1), wakeTimer: make(chan struct{}, 1), done: make(chan struct{}),
	}
	s.names.Set = &s.topics
	if s.cfg, err = cmp.Or(cfg, new(SubscriberConfig)).complete(); err != nil {
		return nil, err
	}
	return s, s.Subscribe(topics...)
}

// Subscribe adds topics, for messages that arrive afterwards. Each is matched
// literally, except for [AllTopics]. If any is empty or too long, Subscribe adds none
// and returns an error.
func (s *Subscriber) Subscribe(topics ...string) error { return s.setNames(topics, true) }

// Unsubscribe removes topics that were added by name. Receive returns no more messages
// on them, including those that are waiting, unless AllTopics or a pattern still matches
// them. Removing AllTopics leaves the other subscriptions in place.
func (s *Subscriber) Unsubscribe(topics ...string) error { return s.setNames(topics, false) }

func (s *Subscriber) setNames(names []string, on bool) error {
	for _, name := range names {
		if err := checkTopic(name); err != nil {
			return err
		}
	}
	s.topics.SetNames(names, on)
	return nil
}

// SubscribePattern adds the topics that match any of the patterns, for messages that
// arrive afterwards. As in NATS, topics and patterns consist of tokens with dots between
// them. The token "*" matches any one token, and a final ">" matches one or more:
// "md.eq.*" matches "md.eq.ACME", and "md.>" also matches "md.fx.EUR.USD". A message that
// matches several subscriptions is received once.
//
// A pattern is malformed if it has an empty token, white space, a wildcard inside a
// token, or a ">" before its end. SubscribePattern then adds none and returns an error.
func (s *Subscriber) SubscribePattern(patterns ...string) error { return s.setPatterns(patterns, true) }

// UnsubscribePattern removes patterns, each spelled as it was given to SubscribePattern.
// Topics that another subscription matches are still received.
func (s *Subscriber) UnsubscribePattern(patterns ...string) error {
	return s.setPatterns(patterns, false)
}

func (s *Subscriber) setPatterns(patterns []string, on bool) error {
	for _, pattern := range patterns {
		if pattern == "" || len(pattern) > MaxTopicLength {
			return invalid("a pattern has 1 to %d bytes, not %d", MaxTopicLength, len(pattern))
		}
		if err := topics.CheckPattern(pattern); err != nil {
			return invalid("the pattern %q is malformed: %v", pattern, err)
		}
	}
	s.topics.SetPatterns(patterns, on)
	return nil
}

// ID returns the number that publishers see as [SubscriberInfo.ID].
func (s *Subscriber) ID() uint64 { return s.id }

// LocalAddr returns the address of the subscriber's connection. On "shm" that is the
// name or path that it was given.
func (s *Subscriber) LocalAddr() net.Addr { return s.addr }

func (s *Subscriber) age() time.Duration { return time.Since(s.born) }

// Receive waits for the next message on a subscribed topic. Only one goroutine at a time
// may call it, and the subscriber must have been given a topic or a pattern.
//
// If messages were lost, Receive returns a [*LossError] in their place. If the context
// ends, it returns the context's error. After either of these it can be called again.
// After Close it returns net.ErrClosed. If the connection fails for good, it returns the
// messages that had arrived, and then that failure.
func (s *Subscriber) Receive(ctx context.Context) (m Message, err error) {
	err = s.receive(ctx, &m) // Receive is inlined, so the message is built in the caller's frame
	return m, err
}

func (s *Subscriber) receive(ctx context.Context, m *Message) (err error) {
	if !s.receiving.CompareAndSwap(0, 1) {
		if s.closed.Load() {
			return errClosed
		}
		return invalid("Receive is already running (call it from one goroutine)")
	}
	defer word.Store(&s.receiving, 0)
	switch {
	case s.topics.Untouched() && !s.closed.Load():
		err = invalid("nothing is subscribed to (call Subscribe or SubscribePattern first; AllTopics is every topic)")
	case s.logs != nil:
		err = s.logs.receive(ctx, m)
	default:
		err = s.packets.receive(ctx, m)
	}
	race.Received()
	return err
}

// Stats returns the counters. It also works after Close.
func (s *Subscriber) Stats() SubscriberStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Received, stats.Filtered = s.received.Load(), s.filtered.Load()
	if r := s.packets; r != nil {
		stats.Rejects, stats.Publishers, stats.Buffered = r.conn.rejects(), len(r.streams), r.used
	}
	return stats
}

// Close tells publishers not to wait for this subscriber any more, closes the connection
// and drops the messages that are waiting. A pending Receive returns net.ErrClosed. The
// Data of the last message stays valid.
func (s *Subscriber) Close() error {
	if s.closed.Swap(true) {
		return errClosed
	}
	close(s.done)
	signal(s.wakeReceiver)
	if s.logs != nil {
		s.logs.close()
		return nil
	}
	return s.packets.close()
}
