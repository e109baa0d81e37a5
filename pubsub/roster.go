package pubsub

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"
)

// This file is what a publisher knows of its subscribers, and how it waits for the
// lossless ones. It serves every network. A position is a datagram's sequence number,
// or a byte's position in a log. Publisher.mu is held unless a function is exported.

const (
	maxSubscribers = 4096
	// A stalled publisher polls its subscribers at intervals that double from the
	// first to the last. A subscriber that makes room does not wait to be polled. On
	// "shm" its word of that cannot be lost, so polls start at the last interval.
	firstPoll = time.Millisecond
	lastPoll  = 20 * time.Millisecond
)

// SubscriberInfo describes a subscriber, as its publisher sees it.
type SubscriberInfo struct {
	// ID is the subscriber's [Subscriber.ID].
	ID uint64
	// Addr is where its requests come from. Subscribers on one host may share it.
	Addr net.Addr
	// Lossless is the subscriber's [SubscriberConfig.Lossless].
	Lossless bool
	// Dropped reports that the publisher has stopped waiting for this subscriber,
	// and that the subscriber has not resumed reading yet.
	Dropped bool
	// Lag is the number of published messages that the subscriber has not yet
	// received, filtered out or lost. On "shm" it is current. On the other networks
	// it comes from the last report, which a busy subscriber sends every 100 ms.
	Lag uint64
}

// member is one subscriber. Its numbers are that subscriber's claims, and never fall.
type member struct {
	id       uint64
	addr     net.Addr
	lossless bool
	present  bool // it has confirmed that it joined, and has been heard lately
	dropped  bool

	position  uint64 // it needs nothing before this
	message   uint64 // it has dealt with the messages before this
	progress  uint64 // grows while its program is reading
	droppedAt uint64 // progress when it was dropped

	waited time.Duration // by the publisher, since the member last moved
}

func (m *member) protected() bool { return m.lossless && !m.dropped }

// note records a member's report. The history starts at oldest.
func (m *member) note(position, message, progress, oldest uint64) {
	if position > m.position || progress > m.progress {
		m.waited = 0
	}
	m.position, m.message, m.progress = max(m.position, position), max(m.message, message), max(m.progress, progress)
	// The position alone will not do: it also moves past losses while nobody reads.
	if m.dropped && m.progress > m.droppedAt && m.position >= oldest {
		m.dropped = false
	}
}

type roster struct {
	members []*member
	arrival chan struct{} // if not nil, it is closed when a member becomes present
	// grace is the age until which a new publisher waits as if for a lossless subscriber
	// at position 0. Those that were listening already need a moment to report.
	grace time.Duration

	need      uint64        // the position that a stall waits for
	unblocked chan struct{} // signalled when it may be over
	timer     *time.Timer
}

func (r *roster) remove(m *member) {
	r.members = slices.DeleteFunc(r.members, func(other *member) bool { return other == m })
	signal(r.unblocked)
}

func (r *roster) welcome(m *member) {
	m.present = true
	r.wakeWaiters()
}

// wakeWaiters makes pending calls of WaitForSubscribers look again.
func (r *roster) wakeWaiters() {
	if r.arrival != nil {
		close(r.arrival)
		r.arrival = nil
	}
}

// needed reports whether a subscriber that the publisher waits for is behind a position.
func (p *Publisher) needed(position uint64) bool {
	if p.cfg.MaxStall == 0 || position == 0 {
		return false
	}
	for _, m := range p.roster.members {
		if m.protected() && m.position < position {
			return true
		}
	}
	return p.roster.grace > 0 && p.age() < p.roster.grace
}

// stall waits until nothing before need is needed, or until stop is closed. The
// stream so far ends at end. It calls poll to ask subscribers for their progress, at
// once and again after interval, and unlocks p.mu while it sleeps. The caller has set
// p.exclusive, or is Close.
func (p *Publisher) stall(need, end uint64, interval time.Duration, poll func(), stop <-chan struct{}) {
	r := &p.roster
	if r.timer == nil {
		r.timer = time.NewTimer(0)
	}
	p.stats.Stalls++
	r.need = need
	defer func() { r.need = 0 }()
	longest := max(p.cfg.MaxStall/4, firstPoll)
	for last := p.age(); ; interval *= 2 {
		if poll(); !p.needed(need) {
			return
		}
		interval = min(interval, lastPoll, longest)
		r.timer.Reset(interval)
		p.mu.Unlock()
		select {
		case <-r.unblocked:
		case <-r.timer.C:
		case <-stop:
			p.mu.Lock()
			return
		}
		p.mu.Lock()
		p.refresh()
		// A long step means that this process was paused, which is no subscriber's fault.
		now := p.age()
		p.charge(min(now-last, longest), need, end)
		if last = now; !p.needed(need) {
			return
		}
	}
}

// charge counts a wait against every lossless subscriber that has something to read,
// so that several which stop together cost one MaxStall and not one each.
func (p *Publisher) charge(waited time.Duration, need, end uint64) {
	for _, m := range p.roster.members {
		if m.protected() && m.position < end {
			if m.waited += waited; m.waited >= p.cfg.MaxStall && m.position < need {
				p.drop(m)
			}
		}
	}
}

func (p *Publisher) drop(m *member) {
	m.dropped, m.droppedAt, m.waited = true, m.progress, 0
	p.stats.Dropped++
	if p.cfg.OnDrop != nil {
		go p.cfg.OnDrop(p.describe(m))
	}
}

// refresh brings the members up to date. Datagram subscribers report by themselves.
func (p *Publisher) refresh() {
	if p.log != nil {
		p.log.readSlots()
	}
}

func (p *Publisher) describe(m *member) SubscriberInfo {
	lag := p.stats.Messages - min(m.message, p.stats.Messages)
	return SubscriberInfo{ID: m.id, Addr: m.addr, Lossless: m.lossless, Dropped: m.dropped, Lag: lag}
}

// Subscribers describes the subscribers that have joined, in the order of their arrival.
//
// A subscriber leaves the list when it closes or, on "shm", when it dies. On the other
// networks one that has been silent for 3 s leaves it too, unless the publisher still
// waits for it. Subscribers of the first release are never listed.
func (p *Publisher) Subscribers() []SubscriberInfo {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refresh()
	var list []SubscriberInfo
	for _, m := range p.roster.members {
		if m.present || p.packets != nil && p.cfg.MaxStall > 0 && m.protected() {
			list = append(list, p.describe(m))
		}
	}
	return list
}

// WaitForSubscribers waits until at least n subscribers, lossless or not, have joined
// and are still there. Call it before the first Publish if they must get every message.
// If the context ends first, it returns an error that wraps the context's. If the
// publisher is closed, it returns net.ErrClosed.
func (p *Publisher) WaitForSubscribers(ctx context.Context, n int) error {
	if n < 0 || n > maxSubscribers {
		return invalid("cannot wait for %d subscribers; a publisher has from 0 to %d", n, maxSubscribers)
	}
	for {
		p.mu.Lock()
		count := 0
		for _, m := range p.roster.members {
			if m.present {
				count++
			}
		}
		if p.roster.arrival == nil {
			p.roster.arrival = make(chan struct{})
		}
		arrival, err := p.roster.arrival, p.err
		p.mu.Unlock()
		if err != nil || count >= n {
			return err
		}
		select {
		case <-arrival:
		case <-p.closing:
		case <-ctx.Done():
			return fmt.Errorf("pubsub: %d of %d subscribers have joined: %w", count, n, ctx.Err())
		}
	}
}
