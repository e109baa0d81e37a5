package pubsub

import (
	"hash/maphash"
	"sort"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// This file is the publisher's side of recovery: heartbeats, which reveal a lost
// last datagram, and answers to subscribers.
//
// Every answer goes to the group and never to the asker. One repair then serves
// all who lost that datagram, subscribers on one host can share a port, and a
// forged request cannot aim traffic at a third party.

const (
	firstHeartbeat = 2 * time.Millisecond   // after the last datagram; each next one waits twice as long
	repairHoldoff  = 2 * time.Millisecond   // requests for one datagram within this time get one repair
	repairDepth    = 100 * time.Millisecond // the burst that RepairRate allows
	repairWindow   = 128                    // datagrams asked for, and repaired, per request
	maxLingers     = 10
)

// status builds a Status in b. The caller holds p.mu.
func (p *Publisher) status(b []byte) []byte {
	h := p.header(wire.Status, p.sent, p.sentMessage)
	h.Age = p.age()
	if p.ended {
		h.Flags = wire.Closing
	}
	return wire.Seal(wire.AppendOldest(h.Append(b[:0]), p.history.oldest))
}

// control writes a datagram other than fresh data, unlocking p.mu meanwhile.
func (p *Publisher) control(b []byte) {
	p.mu.Unlock()
	p.boundWrite()
	err := p.conn.write(b, p.to)
	p.mu.Lock()
	p.noteWrite(err)
}

func (p *Publisher) runHeartbeat() {
	var b []byte
	var seen uint64
	shortest := min(firstHeartbeat, p.cfg.Heartbeat)
	interval := shortest
	timer := time.NewTimer(interval)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
		case <-p.wakeHeart:
		case <-p.done:
			return
		}
		p.mu.Lock()
		if p.sent != seen && p.absent == nil {
			seen, interval = p.sent, shortest // data shows the gaps before it as well as a heartbeat would
		} else {
			p.heartSlow = true
			interval += min(interval, p.cfg.Heartbeat-interval)
			b = p.status(b)
			p.control(b)
		}
		p.mu.Unlock()
		timer.Reset(interval)
	}
}

// linger announces the end until subscribers have stopped asking for repairs, and
// then that no more will come.
func (p *Publisher) linger() {
	const announcements, farewells = 20, 3 // each is repeated, in case of loss
	p.mu.Lock()
	defer p.mu.Unlock()
	var b []byte
	start := p.age()
	for now := start; p.sent > 0 && now-max(start, p.lastRequest) < p.cfg.Linger && now-start < maxLingers*p.cfg.Linger; now = p.age() {
		b = p.status(b)
		p.control(b)
		p.mu.Unlock()
		time.Sleep(p.cfg.Linger / announcements)
		p.mu.Lock()
	}
	p.history.oldest = p.sent
	for range farewells {
		b = p.status(b)
		p.control(b)
	}
}

// repairer answers requests. All that it sends is charged to the asker's bucket and
// to a common one, and it keeps nothing per asker, so a flood costs no memory.
type repairer struct {
	*Publisher
	total      bucket
	askers     [64]bucket // shared by the addresses that hash alike
	seed       maphash.Seed
	buffer     []byte
	statusFrom time.Duration
}

func (p *Publisher) runRepairs() {
	r := repairer{
		Publisher: p, total: newBucket(p.cfg.RepairRate, repairDepth),
		seed: maphash.MakeSeed(), buffer: make([]byte, 0, p.cfg.DatagramSize),
	}
	for i := range r.askers {
		r.askers[i] = newBucket(p.cfg.RepairRate/2+1, repairDepth)
	}
	err := p.conn.serve(1, r.handle)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fail(err)
}

func (r *repairer) handle(d *wire.Datagram, from peer) {
	if d.Publisher != r.id || d.Kind != wire.Nak && d.Kind != wire.Join {
		r.conn.foreign.Add(1)
		return
	}
	hash := maphash.Comparable(r.seed, from.ip)
	if from.other != nil {
		hash = maphash.String(r.seed, from.other.String())
	}
	asker := &r.askers[hash%uint64(len(r.askers))]

	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats.Requests++
	r.lastRequest = r.age()
	if d.Kind == wire.Nak {
		r.repair(d, asker)
	} else if r.allowed(asker) {
		r.answer(r.start(d.Age), asker)
	}
}

func (r *repairer) allowed(asker *bucket) bool {
	if now := r.age(); asker.wait(now) > 0 || r.total.wait(now) > 0 {
		r.stats.Throttled++
		return false
	}
	return true
}

func (r *repairer) answer(b []byte, asker *bucket) {
	asker.take(len(b))
	r.total.take(len(b))
	r.control(b)
}

func (r *repairer) repair(nak *wire.Datagram, asker *bucket) {
	left, expired := repairWindow, false
	for i := range int(nak.Count) {
		first, end := nak.Range(i)
		if first < r.history.oldest && !expired {
			expired = true
			r.reportExpired(asker)
		}
		// The history moves on whenever the lock is released for a write.
		for next := max(first, r.history.oldest); next < min(end, r.sent) && left > 0; next = max(next+1, r.history.oldest) {
			left--
			e, now := r.history.entry(next), r.age()
			if now < e.repairFrom {
				continue
			}
			if !r.allowed(asker) {
				return
			}
			e.repairFrom = now + repairHoldoff
			r.stats.Repairs++
			b := r.buffer[:e.size]
			copy(b, r.history.datagram(next))
			wire.SetFlags(b, wire.Repair)
			r.answer(wire.Seal(b), asker)
		}
	}
}

// reportExpired tells subscribers how far back the history goes.
func (r *repairer) reportExpired(asker *bucket) {
	r.stats.Expired++
	if now := r.age(); now >= r.statusFrom && r.allowed(asker) {
		r.statusFrom = now + repairHoldoff
		r.answer(r.status(r.buffer), asker)
	}
}

// start builds the answer to a Join: the first datagram sent at the given age or
// later, as far as the history shows.
func (r *repairer) start(age time.Duration) []byte {
	h := r.header(wire.Start, 0, 0)
	h.Age = age
	if age > r.firstSend {
		oldest := r.history.oldest
		h.Sequence = oldest + uint64(sort.Search(int(r.sent-oldest), func(i int) bool {
			return wire.View(r.history.datagram(oldest+uint64(i))).Age >= age
		}))
		h.Message = r.sentMessage
		if h.Sequence < r.sent {
			d := wire.View(r.history.datagram(h.Sequence))
			h.Message, _ = d.Span()
		}
	}
	return wire.Seal(h.Append(r.buffer))
}
