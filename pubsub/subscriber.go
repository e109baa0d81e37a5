package pubsub

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// Subscriber receives messages. It reads its connection and asks for repairs in
// the background, whether or not Receive is being called.
//
// A datagram passes three stages: its publisher's stream holds it until all
// before it have come (stream.go), it waits in the ready queue, and Receive
// unpacks it. One budget, the Buffer, covers all three.
type Subscriber struct {
	conn   endpoint
	cfg    SubscriberConfig
	born   time.Time
	topics topicSet

	wakeReceiver, wakeTimer chan struct{}
	done                    chan struct{}
	workers                 sync.WaitGroup
	closed                  atomic.Bool
	received, filtered      atomic.Uint64

	mu      sync.Mutex
	err     error // why the connection cannot be read
	stats   SubscriberStats
	streams map[uint64]*stream
	ready   list
	used    int           // bytes of Buffer
	pending int           // those of them that streams hold
	horizon time.Duration // a new stream is wanted from this time on
	timerAt time.Duration // when the timer next looks at the streams
	former  []*stream     // the latest to give up their places, oldest first

	receiving atomic.Bool // guards cursor
	cursor    cursor
}

// cursor is Receive's place in the datagram that it is unpacking.
type cursor struct {
	item    *item
	records wire.Records
	next    Message // but for its Data; an empty Topic is one not subscribed to
	whole   []byte  // a long message, put together
}

// SubscriberStats counts what a [Subscriber] has seen. Once all is received,
// Received, Filtered and Lost add up to what was published since it joined.
type SubscriberStats struct {
	Received uint64 // messages returned by Receive
	Filtered uint64 // messages on other topics
	Lost     uint64 // messages reported, or about to be, in a LossError

	Datagrams  uint64 // that held messages, duplicates included
	Duplicates uint64 // datagrams dropped because they had come before, or were repairs for others
	Repaired   uint64 // datagrams whose first copy to arrive was a repair
	Overflows  uint64 // datagrams dropped for want of Buffer
	Refused    uint64 // datagrams of publishers beyond MaxPublishers
	Requests   uint64 // negative acknowledgements and joins sent
	SendErrors uint64 // requests that could not be written
	Restarts   uint64 // publishers that took over from an earlier run
	Rejects

	Publishers int // remembered now, including those that have ended
	Buffered   int // bytes of Buffer in use now
}

// NewSubscriber returns a subscriber to the given topics, of which there must be
// at least one. It reads conn, which has usually joined a group, and needs it for
// itself. If it succeeds, it closes conn in Close. A nil cfg means the defaults.
//
// The subscriber gets what is published from now on.
func NewSubscriber(conn net.PacketConn, cfg *SubscriberConfig, topics ...string) (*Subscriber, error) {
	if conn == nil || len(topics) == 0 {
		return nil, invalid("a subscriber needs a connection and a topic (AllTopics is every one)")
	}
	s := &Subscriber{
		conn: endpoint{PacketConn: conn}, born: time.Now(), streams: map[uint64]*stream{},
		topics:       topicSet{byHash: map[uint64][]string{}, interned: map[string]string{}},
		wakeReceiver: make(chan struct{}, 1), wakeTimer: make(chan struct{}, 1), done: make(chan struct{}),
	}
	var err error
	if s.cfg, err = cmp.Or(cfg, new(SubscriberConfig)).complete(); err != nil {
		return nil, err
	}
	if err := s.Subscribe(topics...); err != nil {
		return nil, err
	}
	if err := conn.SetDeadline(time.Time{}); err != nil {
		return nil, fmt.Errorf("pubsub: %w", err)
	}
	s.workers.Go(s.runReader)
	s.workers.Go(s.runTimer)
	return s, nil
}

// Subscribe adds topics. It takes effect for messages that arrive afterwards.
func (s *Subscriber) Subscribe(topics ...string) error { return s.topics.set(topics, true) }

// Unsubscribe removes topics, and drops their waiting messages but for the rest of
// the datagram being read. Removing AllTopics leaves those subscribed to by name.
func (s *Subscriber) Unsubscribe(topics ...string) error { return s.topics.set(topics, false) }

// LocalAddr returns the address of the subscriber's connection.
func (s *Subscriber) LocalAddr() net.Addr { return s.conn.LocalAddr() }

func (s *Subscriber) age() time.Duration { return time.Since(s.born) }

// Receive waits for the next message. Only one goroutine at a time may call it.
//
// It can be called again after a [*LossError], and after the context's error.
// Any other error is final: net.ErrClosed after Close, or the connection's failure.
func (s *Subscriber) Receive(ctx context.Context) (Message, error) {
	if s.receiving.Swap(true) {
		return Message{}, invalid("Receive is already running (call it from one goroutine)")
	}
	defer s.receiving.Store(false)
	c := &s.cursor
	for !s.closed.Load() {
		if c.records.Next() {
			if c.records.NewTopic {
				c.next.Topic = s.topics.name(c.records.Topic)
			}
			c.next.Data = c.records.Data
		} else if whole, err := s.advance(ctx); err != nil {
			return Message{}, err
		} else if !whole {
			continue
		}
		m := c.next
		c.next.Sequence++
		if m.Topic == "" {
			s.filtered.Add(1)
			continue
		}
		if st := c.item.stream; st.restarted {
			m.Restarted, st.restarted = true, false
		}
		s.received.Add(1)
		return m, nil
	}
	return Message{}, errClosed
}

// advance moves the cursor to the next item, and reports whether that completes a
// long message.
func (s *Subscriber) advance(ctx context.Context) (whole bool, err error) {
	c := &s.cursor
	if err := s.take(ctx); err != nil {
		return false, err
	}
	it := c.item
	if it.loss != nil {
		return false, it.loss
	}
	c.next.Publisher, c.next.Sequence = it.Publisher, it.Message
	if it.Kind == wire.Messages {
		c.records = wire.Records{Rest: it.Body}
		return false, nil
	}
	// Fragments are queued only when all have come, so Total is no empty promise.
	piece := it.Piece()
	if piece.Offset == 0 {
		c.next.Topic = s.topics.name(piece.Topic)
		c.whole = slices.Grow(c.whole[:0], piece.Total)
	}
	c.whole = append(c.whole, piece.Data...)
	c.next.Data = slices.Clip(c.whole)
	return len(c.whole) == piece.Total, nil
}

// take frees the cursor's item and waits for the next.
func (s *Subscriber) take(ctx context.Context) error {
	c := &s.cursor
	for {
		if err := ctx.Err(); err != nil {
			return err
		}
		s.mu.Lock()
		if c.item != nil {
			c.item.stream.queued--
			s.free(c.item)
		}
		if c.item = s.ready.pop(); c.item != nil {
			c.next.From = c.item.stream.addr
			if c.item.stream.lastLoss == c.item.loss {
				c.item.stream.lastLoss = nil // it is the caller's now, and must not grow
			}
		}
		err := s.err
		s.mu.Unlock()
		if c.item != nil {
			return nil
		}
		if s.closed.Load() {
			return errClosed
		}
		if err != nil {
			return err
		}
		select {
		case <-s.wakeReceiver:
		case <-ctx.Done():
		}
	}
}

func (s *Subscriber) free(it *item) {
	s.used -= it.cost()
	it.free()
}

func (s *Subscriber) runReader() {
	err := s.conn.serve(batchSize, s.handle)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = fmt.Errorf("pubsub: %w", err)
	for _, st := range s.streams {
		s.giveUp(st, Unanswered)
		st.silent = true
	}
	signal(s.wakeReceiver)
}

// Stats returns the counters. It also works after Close.
func (s *Subscriber) Stats() SubscriberStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Received, stats.Filtered, stats.Rejects = s.received.Load(), s.filtered.Load(), s.conn.rejects()
	stats.Publishers, stats.Buffered = len(s.streams), s.used
	return stats
}

// Close closes the connection and drops the messages that are waiting. A pending
// Receive returns net.ErrClosed. The last message's Data stays valid.
func (s *Subscriber) Close() error {
	if s.closed.Swap(true) {
		return errClosed
	}
	close(s.done)
	err := closeConn(s.conn.PacketConn)
	s.workers.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for it := s.ready.pop(); it != nil; it = s.ready.pop() {
		s.free(it)
	}
	clear(s.streams)
	s.former = nil
	signal(s.wakeReceiver)
	return err
}
