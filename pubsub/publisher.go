package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

const (
	// packWindow separates lone messages, which the caller sends itself, from a
	// burst, which piles up while another goroutine sends. No timer is involved:
	// that goroutine takes whatever there is as soon as it runs.
	packWindow = 20 * time.Microsecond
	// paceDepth is the burst that pacing allows. It covers a timer's lateness.
	paceDepth = 4 * time.Millisecond
	// lookupPatience bounds a write that may wait for its subscriber to answer a look-up.
	lookupPatience = 250 * time.Millisecond
)

// Publisher sends messages to a group. Its methods may be called concurrently.
type Publisher struct {
	conn       endpoint
	to         peer
	cfg        PublisherConfig
	id, name   uint64
	born       time.Time
	maxBacklog int
	looksUp    bool // the destination is one subscriber on "ud"

	wakeSender, wakeHeart chan struct{}
	closing, done         chan struct{}
	workers               sync.WaitGroup

	mu      sync.Mutex
	changed sync.Cond // sending, splitting or err
	err     error     // why no more can be published
	sendErr error     // the first failed write since the last Flush
	absent  error     // a bounded write has timed out, and none has succeeded since
	closed  bool
	stats   PublisherStats

	// A message goes into the open datagram, which joins the history when it is
	// full or its turn comes. Datagrams from sent on are the backlog.
	history   history
	open      []byte
	openCount uint16
	openTopic string
	splitting bool // a long message is going in, and others must not come between
	backlog   int  // bytes

	// Whoever sets sending owns batch, pace and the backlog's bytes until it clears it.
	sending     bool
	batch       [batchSize]transport.Packet
	pace        bucket
	paceTimer   *time.Timer
	sent        uint64
	sentMessage uint64        // messages begun in the datagrams before sent
	firstSend   time.Duration // the publisher's age when it sent datagram 0
	lastSend    time.Duration

	heartSlow   bool // the heartbeat has backed off, and must be woken by the next send
	ended       bool // Close has sent the last message
	lastRequest time.Duration
}

// PublisherStats counts what a [Publisher] has done.
type PublisherStats struct {
	Messages   uint64 // accepted by Publish
	Datagrams  uint64 // sent for the first time
	SendErrors uint64 // writes that failed; their datagrams count as sent, and can be repaired
	Requests   uint64 // negative acknowledgements and joins received
	Repairs    uint64 // datagrams sent again
	Throttled  uint64 // requests cut short by RepairRate
	Expired    uint64 // requests for datagrams no longer in the history
	Rejects
}

// NewPublisher returns a publisher that sends to the given group or subscriber,
// and reads requests for repair from conn. It needs conn for itself, on an address
// that subscribers can answer. If it succeeds, it closes conn in Close. A nil cfg
// means the defaults.
func NewPublisher(conn net.PacketConn, to net.Addr, cfg *PublisherConfig) (*Publisher, error) {
	if conn == nil || to == nil {
		return nil, invalid("a publisher needs a connection and a destination")
	}
	p := &Publisher{
		conn: endpoint{PacketConn: conn}, id: rand.Uint64(), born: time.Now(), lastSend: -packWindow,
		wakeSender: make(chan struct{}, 1), wakeHeart: make(chan struct{}, 1),
		closing: make(chan struct{}), done: make(chan struct{}),
	}
	p.changed.L = &p.mu
	p.to = p.conn.peerOf(to)
	var err error
	if p.cfg, err = cmp.Or(cfg, new(PublisherConfig)).complete(conn, p.to); err != nil {
		return nil, err
	}
	if p.cfg.Name != "" {
		p.name = wire.Hash(p.cfg.Name)
	}
	p.maxBacklog = min(batchSize*p.cfg.DatagramSize, p.cfg.History/4)
	if p.cfg.Rate > 0 {
		// What Close sends unpaced, and what a message may wait behind: 10 ms.
		p.maxBacklog = min(p.maxBacklog, p.cfg.Rate/100+1)
	}
	if c, ok := conn.(*transport.PacketConn); ok {
		p.looksUp = c.Network() == "ud" && !p.to.ip.Addr().IsMulticast()
	}
	p.pace = newBucket(p.cfg.Rate, paceDepth)
	// The first heartbeat shows at once whether the destination can be reached.
	if err = conn.SetDeadline(time.Time{}); err == nil {
		err = p.conn.write(p.status(nil), p.to)
	}
	if err != nil {
		return nil, fmt.Errorf("pubsub: %w", err)
	}
	p.history = newHistory(p.cfg.History)
	p.workers.Go(p.runSender)
	p.workers.Go(p.runHeartbeat)
	p.workers.Go(p.runRepairs)
	return p, nil
}

// ID returns the number that subscribers see as [Message.Publisher].
func (p *Publisher) ID() uint64 { return p.id }

// LocalAddr returns the address that the publisher sends from.
func (p *Publisher) LocalAddr() net.Addr { return p.conn.LocalAddr() }

// Publish sends a copy of data on a topic. A lone message has left when Publish
// returns, while messages in quick succession share datagrams. Publish waits for
// the connection and for [PublisherConfig.Rate], never for a subscriber to read.
// A single subscriber on "ud" that stops answering look-ups holds it up once, for
// under a second.
//
// A write that fails for a passing reason is treated as a datagram lost on the
// way: it can be repaired, and Flush and Close report the error.
func (p *Publisher) Publish(topic string, data []byte) error {
	if err := checkTopic(topic); err != nil {
		return err
	}
	if topic == AllTopics {
		return invalid("the topic %q is for subscribing only", AllTopics)
	}
	if len(data) > MaxMessageSize {
		return fmt.Errorf("pubsub: %w: %d bytes, and the limit is %d (split the message)", syscall.EMSGSIZE, len(data), MaxMessageSize)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.err == nil && (p.splitting || p.backlog >= p.maxBacklog) {
		p.push()
	}
	if p.err != nil {
		return p.err
	}
	idle := !p.sending && !p.unsent()
	lone := idle && p.age()-p.lastSend >= packWindow // asked now, since split sends as it goes
	if wire.HeaderSize+wire.RecordSize(topic, data) <= p.cfg.DatagramSize {
		p.pack(topic, data)
	} else if err := p.split(topic, data); err != nil {
		return err
	}
	switch {
	case lone:
		p.sendAll()
		if !errors.Is(p.err, errClosed) { // a Close that came meanwhile does not undo the send
			return p.err
		}
	case idle: // otherwise whoever made it busy has seen to the sending
		signal(p.wakeSender)
	}
	return nil
}

func (p *Publisher) age() time.Duration { return time.Since(p.born) }

func (p *Publisher) unsent() bool { return p.backlog > 0 || p.open != nil }

func (p *Publisher) header(kind wire.Kind, sequence, message uint64) wire.Header {
	return wire.Header{Kind: kind, Publisher: p.id, Name: p.name, Sequence: sequence, Message: message}
}

// begin seals the open datagram and opens another.
func (p *Publisher) begin(kind wire.Kind, message uint64) {
	p.seal()
	h := p.header(kind, p.history.next, message)
	p.open = h.Append(p.history.reserve(p.cfg.DatagramSize))
}

// seal moves the open datagram, if there is one, to the backlog.
func (p *Publisher) seal() {
	if p.open == nil {
		return
	}
	wire.SetCount(p.open, p.openCount)
	p.history.commit(len(p.open))
	p.backlog += len(p.open)
	p.open, p.openCount, p.openTopic = nil, 0, ""
}

// pack adds a message that fits in one datagram.
func (p *Publisher) pack(topic string, data []byte) {
	named := topic
	if topic == p.openTopic {
		named = ""
	}
	if len(p.open)+wire.RecordSize(named, data) > cap(p.open) {
		p.begin(wire.Messages, p.stats.Messages)
		named = topic
	}
	p.open, p.openTopic = wire.AppendRecord(p.open, named, data), topic
	p.openCount++
	p.stats.Messages++
}

// split adds a message as fragments, sending as it goes.
func (p *Publisher) split(topic string, data []byte) error {
	p.splitting = true
	defer func() {
		p.splitting = false
		p.changed.Broadcast()
		signal(p.wakeSender)
	}()
	message := p.stats.Messages
	p.stats.Messages++
	for offset := 0; offset < len(data); {
		for p.err == nil && p.backlog >= p.maxBacklog {
			p.push()
		}
		if p.err != nil {
			return p.err
		}
		p.begin(wire.Fragment, message)
		p.open, offset = wire.AppendPiece(p.open, topic, data, offset)
		p.seal()
	}
	return nil
}

// push sends a batch, or else waits for a change. Like send, it unlocks p.mu meanwhile.
func (p *Publisher) push() {
	if p.sending || !p.unsent() {
		p.changed.Wait()
	} else {
		p.send()
	}
}

// sendAll returns when all that is published by now has been sent.
func (p *Publisher) sendAll() {
	end := p.history.next
	if p.open != nil {
		end++
	}
	for p.sent < end {
		p.push()
	}
}

// send writes one batch from the backlog. Nobody else may be sending.
func (p *Publisher) send() {
	p.sending = true
	now := p.awaitPace()
	if p.backlog == 0 {
		p.seal() // only now, so that it fills while others go first
	}
	batch, size := p.batch[:0], 0
	for next := p.sent; next < p.history.next && len(batch) < batchSize && (len(batch) == 0 || p.pace.wait(now) == 0); next++ {
		b := p.history.datagram(next)
		batch = append(batch, transport.Packet{Data: b})
		p.pace.take(len(b))
		size += len(b)
	}
	absent := p.absent // if so the batch is left to be repaired, and heartbeats do the waiting
	p.mu.Unlock()
	for _, d := range batch {
		wire.SetAge(d.Data, now)
		wire.Seal(d.Data)
	}
	if absent == nil {
		p.boundWrite()
		err := p.conn.writeBatch(batch, p.to)
		p.mu.Lock()
		p.noteWrite(err)
	} else {
		p.mu.Lock()
		p.noteFailure(absent)
	}

	if len(batch) > 0 {
		if p.sent == 0 {
			p.firstSend = now
		}
		last := wire.View(batch[len(batch)-1].Data)
		_, p.sentMessage = last.Span()
	}
	p.sent += uint64(len(batch))
	p.backlog -= size
	p.sending, p.lastSend = false, p.age()
	p.changed.Broadcast()
	if p.unsent() {
		signal(p.wakeSender)
	}
	if p.heartSlow {
		p.heartSlow = false
		signal(p.wakeHeart)
	}
}

// awaitPace sleeps until the rate allows a datagram, or Close is called, and
// returns the publisher's age.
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

func (p *Publisher) runSender() {
	for {
		select {
		case <-p.wakeSender:
		case <-p.done:
			return
		}
		p.mu.Lock()
		if !p.sending && p.unsent() {
			p.send()
		}
		p.mu.Unlock()
	}
}

// boundWrite keeps the next write from waiting long for a subscriber.
func (p *Publisher) boundWrite() {
	if p.looksUp {
		_ = p.conn.SetWriteDeadline(time.Now().Add(lookupPatience)) // fails only if the write does too
	}
}

// noteWrite records the outcome of a write.
func (p *Publisher) noteWrite(err error) {
	if err == nil {
		p.absent = nil
		return
	}
	if p.looksUp && errors.Is(err, os.ErrDeadlineExceeded) {
		p.absent = err
	}
	p.noteFailure(err)
}

func (p *Publisher) noteFailure(err error) {
	p.stats.SendErrors++
	if errors.Is(err, syscall.EMSGSIZE) {
		err = fmt.Errorf("%w (lower DatagramSize)", err)
		p.fail(err) // a repair would be as long, so this does not pass
	} else if errors.Is(err, net.ErrClosed) {
		p.fail(err)
	}
	if p.sendErr == nil {
		p.sendErr = fmt.Errorf("pubsub: %w", err)
	}
}

func (p *Publisher) fail(err error) {
	if p.err == nil {
		p.err = fmt.Errorf("pubsub: %w", err)
		p.changed.Broadcast()
	}
}

// Flush waits until every message published so far has been handed to the
// connection, and returns the first write error since the last Flush. Messages
// leave without it.
func (p *Publisher) Flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return cmp.Or(p.flush(), p.err)
}

func (p *Publisher) flush() error {
	p.seal()
	p.sendAll()
	err := p.sendErr
	p.sendErr = nil
	return err
}

// Stats returns the counters. It also works after Close.
func (p *Publisher) Stats() PublisherStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.stats
	s.Datagrams, s.Rejects = p.sent, p.conn.rejects()
	return s
}

// Close sends what is waiting, tells subscribers that the stream has ended, goes on
// repairing for [PublisherConfig.Linger], and closes the connection. Pending and
// later calls of Publish fail with net.ErrClosed.
func (p *Publisher) Close() error {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return errClosed
	}
	p.closed = true
	healthy := p.err == nil
	p.err = errClosed
	p.changed.Broadcast()
	close(p.closing)
	// A connection that takes nothing must not hold Close up for ever.
	const stuck = 10 * time.Second
	if !p.looksUp {
		_ = p.conn.SetWriteDeadline(time.Now().Add(maxLingers*p.cfg.Linger + stuck)) // fails only if writes do too
	}
	err := p.flush()
	p.ended = true
	p.mu.Unlock()

	if healthy {
		p.linger()
	}
	close(p.done)
	err = errors.Join(err, closeConn(p.conn.PacketConn))
	p.workers.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.history = history{}
	return err
}
