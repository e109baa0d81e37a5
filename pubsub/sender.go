package pubsub

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

// packWindow separates lone messages, which the caller sends itself, from a burst,
// which piles up while another goroutine sends. No timer is involved: that goroutine
// takes whatever there is as soon as it runs.
const packWindow = 20 * time.Microsecond

// sender is a publisher on a datagram network. A message passes these stages:
//
//  1. It is packed into the open datagram, or split into several (this file). A new
//     datagram may first have to wait for lossless subscribers (roster.go).
//  2. The datagram joins the history (history.go), where it is part of the backlog.
//  3. It is written to the group, or to each subscriber (path.go).
//  4. It is written again if a subscriber asks for it (repair.go).
type sender struct {
	*Publisher
	conn       endpoint
	path       path
	flags      wire.Flags // of every datagram
	maxBacklog int

	wakeSender, wakeHeart chan struct{}

	// Publisher.mu guards the rest.

	sendErr error // the first failed write since the last Flush
	remotes map[uint64]*remote
	pollBox outbox // belongs to whoever is stalled

	// A message goes into the open datagram, which joins the history when it is
	// full or its turn comes. Datagrams from sent on are the backlog.
	history   history
	open      []byte
	openCount uint16
	openTopic string
	backlog   int // bytes
	unpolled  int // bytes of history since the last datagram with the Poll flag

	// Whoever sets sending owns batch, targets, the pace and the backlog's bytes until it clears it.
	sending     bool
	batch       [batchSize]transport.Packet
	targets     []*target
	sent        uint64
	sentMessage uint64        // messages begun in the datagrams before sent
	others      uint16        // see wire.Header.Others
	firstSend   time.Duration // the publisher's age when it sent datagram 0
	lastSend    time.Duration

	heartSlow   bool // the heartbeat has backed off, and must be woken by the next send
	ended       bool // Close has sent the last message
	lastRequest time.Duration
}

// startSender makes a publisher on conn. If to is nil, it sends to each subscriber that asks.
func startSender(conn net.PacketConn, to net.Addr, cfg *PublisherConfig) (*Publisher, error) {
	pub, err := newPublisher(cfg)
	if err != nil {
		return nil, err
	}
	p := &sender{
		Publisher: pub, conn: endpoint{PacketConn: conn}, flags: wire.Tracks, lastSend: -packWindow,
		wakeSender: make(chan struct{}, 1), wakeHeart: make(chan struct{}, 1), remotes: map[uint64]*remote{},
	}
	pub.packets, pub.addr = p, conn.LocalAddr()
	if err := conn.SetDeadline(time.Time{}); err != nil {
		return nil, fmt.Errorf("pubsub: %w", err)
	}
	if err := p.choosePath(to); err != nil {
		return nil, err
	}
	p.maxBacklog = min(batchSize*p.cfg.DatagramSize, p.cfg.History/4)
	if p.cfg.Rate > 0 {
		// What Close sends unpaced, and what a message may wait behind: 10 ms.
		p.maxBacklog = min(p.maxBacklog, p.cfg.Rate/100+1)
	}
	if p.cfg.MaxStall > 0 {
		p.flags |= wire.Waits
		p.roster.grace = min(p.cfg.MaxStall, startGrace)
	}
	if to != nil { // the first heartbeat shows at once whether the destination can be reached
		if err := p.conn.write(p.stamp(p.status(nil)), p.path.group.peer); err != nil {
			return nil, fmt.Errorf("pubsub: %w", err)
		}
	}
	p.history = newHistory(p.cfg.History)
	p.workers.Go(p.runSender)
	p.workers.Go(p.runHeartbeat)
	p.workers.Go(p.runRepairs)
	return pub, nil
}

func (p *sender) publish(topic string, data []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.err == nil && (p.exclusive || p.backlog >= p.maxBacklog) {
		p.push()
	}
	if p.err != nil {
		return p.err
	}
	idle := !p.sending && !p.unsent()
	lone := idle && p.age()-p.lastSend >= packWindow // asked now, since split sends as it goes
	var err error
	if size := p.path.datagramSize(); wire.HeaderSize+wire.RecordSize(topic, data) <= size {
		err = p.pack(topic, data, size)
	} else {
		err = p.split(topic, data)
	}
	switch {
	case err != nil:
		return err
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

func (p *sender) unsent() bool { return p.backlog > 0 || p.open != nil }

func (p *sender) header(kind wire.Kind, sequence, message uint64) wire.Header {
	return wire.Header{Kind: kind, Flags: p.flags, Publisher: p.id, Name: p.name, Sequence: sequence, Message: message}
}

// begin seals the open datagram and opens another, of up to size bytes.
func (p *sender) begin(kind wire.Kind, message uint64, size int) error {
	p.seal()
	h := p.header(kind, p.history.next, message)
	if p.cfg.MaxStall > 0 {
		if err := p.awaitRoom(size); err != nil {
			return err
		}
		// Subscribers that keep up report several times before the history is full.
		if p.unpolled >= p.cfg.History/8 {
			h.Flags, p.unpolled = h.Flags|wire.Poll, 0
		}
	}
	p.open = h.Append(p.history.reserve(size))
	return nil
}

// awaitRoom waits until no lossless subscriber needs what a new datagram would replace.
func (p *sender) awaitRoom(size int) error {
	need := p.history.survivor(size)
	if need == p.history.oldest || !p.needed(need) {
		return nil
	}
	if !p.exclusive {
		p.exclusive = true
		defer p.endExclusive()
	}
	p.sendAll()
	p.stall(need, p.sent, firstPoll, p.poll, p.closing)
	signal(p.wakeSender) // for the caller's message, since nobody is sending any more
	return p.err
}

// seal moves the open datagram, if there is one, to the backlog.
func (p *sender) seal() {
	if p.open == nil {
		return
	}
	wire.SetCount(p.open, p.openCount)
	p.history.commit(len(p.open))
	p.backlog += len(p.open)
	p.unpolled += max(len(p.open), smallDatagram)
	p.open, p.openCount, p.openTopic = nil, 0, ""
}

// pack adds a message that fits in one datagram of the given size.
func (p *sender) pack(topic string, data []byte, size int) error {
	named := topic
	if topic == p.openTopic {
		named = ""
	}
	if len(p.open)+wire.RecordSize(named, data) > cap(p.open) {
		if err := p.begin(wire.Messages, p.stats.Messages, size); err != nil {
			return err
		}
		named = topic
	}
	p.open, p.openTopic = wire.AppendRecord(p.open, named, data), topic
	p.openCount++
	p.stats.Messages++
	return nil
}

// split adds a message as fragments, sending as it goes.
func (p *sender) split(topic string, data []byte) error {
	p.exclusive = true
	defer signal(p.wakeSender)
	defer p.endExclusive()
	message := p.stats.Messages
	for offset := 0; offset < len(data); {
		for p.err == nil && p.backlog >= p.maxBacklog {
			p.push()
		}
		if p.err != nil {
			return p.err
		}
		if err := p.begin(wire.Fragment, message, p.path.datagramSize()); err != nil {
			return err
		}
		p.stats.Messages = message + 1
		p.open, offset = wire.AppendPiece(p.open, topic, data, offset)
		p.seal()
	}
	return nil
}

// push sends a batch, or else waits for a change. Like send, it unlocks p.mu meanwhile.
func (p *sender) push() {
	if p.sending || !p.unsent() {
		p.changed.Wait()
	} else {
		p.send()
	}
}

// sendAll returns when all that is published by now has been sent.
func (p *sender) sendAll() {
	end := p.history.next
	if p.open != nil {
		end++
	}
	for p.sent < end {
		p.push()
	}
}

// send writes one batch from the backlog. Nobody else may be sending.
func (p *sender) send() {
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
	others := p.others
	p.targets = p.appendTargets(p.targets[:0])
	p.mu.Unlock()
	for _, d := range batch {
		wire.SetAge(d.Data, now)
		wire.SetOthers(d.Data, others)
		wire.Seal(d.Data)
	}
	failures, err := p.transmit(batch, p.targets, true)
	p.mu.Lock()
	p.noteFailures(failures, err)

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

func (p *sender) runSender() {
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

func (p *sender) flush() error {
	p.seal()
	p.sendAll()
	err := p.sendErr
	p.sendErr = nil
	return err
}

func (p *sender) close(healthy bool) error {
	p.boundClose()
	p.mu.Lock()
	for p.exclusive {
		p.changed.Wait()
	}
	err := p.flush()
	if healthy && p.needed(p.sent) {
		p.stall(p.sent, p.sent, firstPoll, func() { p.boundClose(); p.poll() }, nil)
	}
	p.ended = true
	p.mu.Unlock()

	if healthy {
		p.linger()
	}
	close(p.done)
	err = errors.Join(err, p.conn.close())
	p.workers.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.history, p.roster.members = history{}, nil
	clear(p.remotes)
	return err
}

// boundClose keeps a connection that takes nothing from holding Close up for ever.
func (p *sender) boundClose() {
	const stuck = 10 * time.Second
	if !p.path.looksUp {
		_ = p.conn.SetWriteDeadline(time.Now().Add(maxLingers*p.cfg.Linger + stuck)) // fails only if writes do too
	}
}
