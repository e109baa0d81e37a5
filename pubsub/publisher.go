package pubsub

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/race"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// paceDepth is the burst that pacing allows. It covers a timer's lateness.
const paceDepth = 4 * time.Millisecond

// Publisher sends messages to subscribers. Its methods may be called concurrently.
type Publisher struct {
	// One of these two does the work. They are not behind an interface, through which
	// the caller's data would escape to the heap.
	packets *sender
	log     *logWriter

	cfg      PublisherConfig
	id, name uint64
	born     time.Time
	addr     net.Addr

	closing, done chan struct{} // closed when Close begins, and when it stops the workers
	workers       sync.WaitGroup

	mu        sync.Mutex // also guards packets and log
	changed   sync.Cond  // err, exclusive, or sender.sending
	err       error      // why no more can be published
	closed    bool
	exclusive bool // a Publish has unlocked mu while it waits, and others must not overtake it
	stats     PublisherStats
	pace      bucket
	paceTimer *time.Timer
	roster    roster
}

// PublisherStats counts what a [Publisher] has done. On "shm" the counters of
// datagrams and requests stay 0.
type PublisherStats struct {
	Messages   uint64 // accepted by Publish
	Datagrams  uint64 // sent for the first time
	SendErrors uint64 // writes that failed; their datagrams count as sent, and can be repaired
	Requests   uint64 // negative acknowledgements and joins received
	Repairs    uint64 // datagrams sent again
	Throttled  uint64 // requests cut short by RepairRate
	Expired    uint64 // requests for datagrams no longer in the history
	Rejects

	Stalls  uint64 // times that the publisher waited for lossless subscribers
	Dropped uint64 // times that it gave up on one
	Refused uint64 // attempts to join beyond the limit of 4,096 subscribers, or the process's resources
}

func newPublisher(cfg *PublisherConfig) (p *Publisher, err error) {
	p = &Publisher{id: rand.Uint64(), born: time.Now(), closing: make(chan struct{}), done: make(chan struct{})}
	if p.cfg, err = cmp.Or(cfg, new(PublisherConfig)).complete(); err != nil {
		return nil, err
	}
	if p.cfg.Name != "" {
		p.name = wire.Hash(p.cfg.Name)
	}
	p.changed.L = &p.mu
	p.pace = newBucket(p.cfg.Rate, paceDepth)
	p.roster.unblocked = make(chan struct{}, 1)
	return p, nil
}

// ID returns the number that subscribers see as [Message.Publisher].
func (p *Publisher) ID() uint64 { return p.id }

// LocalAddr returns the address that the publisher sends from. On "shm" that is the
// name or path that it was given.
func (p *Publisher) LocalAddr() net.Addr { return p.addr }

// Publish sends a copy of data on a topic. A topic has 1 to [MaxTopicLength] bytes,
// and data has at most [MaxMessageSize].
//
// Publish may wait for the connection, for [PublisherConfig.Rate] and, if there is a
// [PublisherConfig.MaxStall], for lossless subscribers. It returns net.ErrClosed if
// Close is called meanwhile.
//
// On "shm" subscribers can read the message when Publish returns. On the other
// networks a single message has been sent by then, while messages in quick succession
// are packed into datagrams that leave in the background. If a write fails, its
// datagram is repaired like one that was lost on the way, and the next Flush or Close
// returns the error. A unicast subscriber on "ud" that stops answering address
// look-ups delays Publish once, for under a second.
func (p *Publisher) Publish(topic string, data []byte) error {
	if err := checkMessage(topic, len(data)); err != nil {
		return err
	}
	race.Sending()
	switch {
	case p.log == nil:
		return p.packets.publish(topic, data)
	case p.log.publishQuickly(topic, data):
		return nil
	}
	return p.log.publish(topic, len(data), data, nil)
}

// PublishFunc is like Publish, but lets fill build the message in place. It calls
// fill once with a slice of size bytes, whose contents are arbitrary, and publishes
// the first n of them. If fill returns an error, PublishFunc publishes nothing and
// returns that error.
//
// On "shm" the slice is part of the log, so the publisher copies nothing. On the
// other networks it is a reused buffer. Fill must not keep the slice, and must not
// call the publisher's methods, which may have to wait until fill returns.
func (p *Publisher) PublishFunc(topic string, size int, fill func(b []byte) (n int, err error)) error {
	if size < 0 || fill == nil {
		return invalid("PublishFunc needs a size that is not negative, and a function")
	}
	if err := checkMessage(topic, size); err != nil {
		return err
	}
	if p.log != nil {
		return p.log.publish(topic, size, nil, fill)
	}
	scratch := newItem(size)
	defer scratch.free()
	b := scratch.Body[:size:size]
	n, err := callFill(fill, b)
	if err != nil {
		return err
	}
	return p.packets.publish(topic, b[:n])
}

func callFill(fill func([]byte) (int, error), b []byte) (int, error) {
	n, err := fill(b)
	race.Sending()
	if err == nil && (n < 0 || n > len(b)) {
		err = invalid("fill returned a length of %d for a slice of %d bytes", n, len(b))
	}
	return n, err
}

// checkMessage is small enough to be inlined.
func checkMessage(topic string, size int) error {
	if uint(len(topic)-1) < MaxTopicLength && size <= MaxMessageSize && topic != AllTopics {
		return nil
	}
	return badMessage(topic, size)
}

func badMessage(topic string, size int) error {
	if topic == AllTopics {
		return invalid("the topic %q is for subscribing only", AllTopics)
	}
	if size > MaxMessageSize {
		return fmt.Errorf("pubsub: %w: %d bytes, and the limit is %d (split the message)", syscall.EMSGSIZE, size, MaxMessageSize)
	}
	return checkTopic(topic)
}

func (p *Publisher) age() time.Duration { return time.Since(p.born) }

// endExclusive lets other calls of Publish proceed.
func (p *Publisher) endExclusive() {
	p.exclusive = false
	p.changed.Broadcast()
}

// awaitPace sleeps until the rate allows more, or Close is called, and returns the
// publisher's age. It unlocks p.mu meanwhile, and only one goroutine may be in it.
func (p *Publisher) awaitPace() time.Duration {
	now := p.age()
	wait := p.pace.wait(now)
	if wait == 0 {
		return now
	}
	if p.paceTimer == nil {
		p.paceTimer = time.NewTimer(wait)
	} else {
		p.paceTimer.Reset(wait)
	}
	p.mu.Unlock()
	select {
	case <-p.paceTimer.C:
	case <-p.closing:
	}
	p.mu.Lock()
	return p.age()
}

func (p *Publisher) fail(err error) {
	if p.err == nil {
		p.err = fmt.Errorf("pubsub: %w", err)
		p.changed.Broadcast()
		p.roster.wakeWaiters()
	}
}

// Flush waits until every message published so far has been handed to the
// connection, and returns the first write error since the last Flush. It does not
// wait for subscribers. Messages are sent promptly whether or not Flush is called.
func (p *Publisher) Flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.log != nil {
		return p.err
	}
	return cmp.Or(p.packets.flush(), p.err)
}

// Stats returns the counters. It also works after Close.
func (p *Publisher) Stats() PublisherStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.log != nil {
		p.log.reclaim()
	}
	s := p.stats
	if p.packets != nil {
		s.Datagrams, s.Rejects = p.packets.sent, p.packets.conn.rejects()
	}
	return s
}

// Close ends the stream and releases the publisher's resources. Pending and later
// calls of Publish fail with net.ErrClosed.
//
// On "shm" it returns at once, and subscribers can still read all that the log holds.
// On the other networks it sends what is waiting. If there is a MaxStall, it then waits
// until each lossless subscriber has all the messages in its buffer or is dropped.
// Finally it goes on repairing for [PublisherConfig.Linger], and closes the connection.
func (p *Publisher) Close() error {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return errClosed
	}
	if p.log != nil {
		p.log.reclaim()
	}
	healthy := p.err == nil
	p.closed, p.err = true, errClosed
	p.changed.Broadcast()
	close(p.closing)
	p.mu.Unlock()
	if p.log != nil {
		p.log.close()
		return nil
	}
	return p.packets.close(healthy)
}
