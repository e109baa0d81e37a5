package pubsub

import (
	"hash/maphash"
	"sort"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

// This file is the sender's side of recovery: heartbeats, which reveal a lost last
// datagram, and answers to subscribers.
//
// A forged request must not aim traffic at a third party. A publisher with a group
// therefore answers to the group and never to the asker. One repair then also serves all
// who lost that datagram, and subscribers on one host can share a port. A publisher
// without a group answers only an asker who has proved its address with a cookie.

const (
	firstHeartbeat = 2 * time.Millisecond   // after the last datagram; each next one waits twice as long
	repairHoldoff  = 2 * time.Millisecond   // a group's requests for one datagram within this time get one repair
	repairDepth    = 100 * time.Millisecond // the burst that RepairRate allows
	repairWindow   = 128                    // datagrams asked for, and repaired, per request
	maxLingers     = 10
)

// status starts a Status in b. The caller holds p.mu, here and throughout this file.
func (p *sender) status(b []byte) []byte {
	h := p.header(wire.Status, p.sent, p.sentMessage)
	h.Age = p.age()
	if p.ended {
		h.Flags |= wire.Closing
	}
	return wire.AppendOldest(h.Append(b[:0]), p.history.oldest)
}

// stamp counts a datagram other than fresh data, and seals it.
func (p *sender) stamp(b []byte) []byte {
	p.others++
	wire.SetOthers(b, p.others)
	return wire.Seal(b)
}

// outbox is one goroutine's memory for datagrams other than fresh data.
type outbox struct {
	b       []byte
	batch   [1]transport.Packet
	targets []*target
}

// control writes o.b to one target or, if that is nil, to all. It unlocks p.mu meanwhile.
func (p *sender) control(o *outbox, to *target) {
	if o.targets = append(o.targets[:0], to); to == nil {
		o.targets = p.appendTargets(o.targets[:0])
	}
	o.batch[0].Data = p.stamp(o.b)
	p.mu.Unlock()
	failures, err := p.transmit(o.batch[:], o.targets, false)
	p.mu.Lock()
	p.noteFailures(failures, err)
}

func (p *sender) announce(o *outbox, flags wire.Flags) {
	o.b = p.status(o.b)
	wire.AddFlags(o.b, flags)
	p.control(o, nil)
}

// poll asks lossless subscribers how far they have got.
func (p *sender) poll() { p.announce(&p.pollBox, wire.Poll) }

func (p *sender) runHeartbeat() {
	var o outbox
	var seen uint64
	var expired time.Duration
	shortest := min(firstHeartbeat, p.cfg.Heartbeat)
	interval := shortest
	timer := time.NewTimer(interval)
	defer timer.Stop()
	expiry := time.NewTicker(awayAfter / 3)
	defer expiry.Stop()
	for {
		select {
		case <-timer.C:
		case <-p.wakeHeart:
		case <-expiry.C:
			p.regrow()
			p.mu.Lock()
			// After a pause of this process, the reports that came meanwhile are still unread.
			if now := p.age(); now-expired < awayAfter*2/3 {
				p.expire()
			}
			expired = p.age()
			p.mu.Unlock()
			continue
		case <-p.done:
			return
		}
		p.mu.Lock()
		if group := p.path.group; p.sent != seen && (group == nil || !group.absent.Load()) {
			seen, interval = p.sent, shortest // data shows the gaps before it as well as a heartbeat would
		} else {
			p.heartSlow = true
			interval += min(interval, p.cfg.Heartbeat-interval)
			p.announce(&o, 0)
		}
		p.mu.Unlock()
		timer.Reset(interval)
	}
}

// linger announces the end until subscribers have stopped asking for repairs, and
// then that no more will come. It takes p.mu itself.
func (p *sender) linger() {
	const announcements, farewells = 20, 3 // each is repeated, in case of loss
	p.mu.Lock()
	defer p.mu.Unlock()
	var o outbox
	start := p.age()
	for now := start; p.sent > 0 && now-max(start, p.lastRequest) < p.cfg.Linger && now-start < maxLingers*p.cfg.Linger; now = p.age() {
		p.announce(&o, 0)
		p.mu.Unlock()
		time.Sleep(p.cfg.Linger / announcements)
		p.mu.Lock()
	}
	p.history.oldest = p.sent
	for range farewells {
		p.announce(&o, 0)
	}
}

// repairer answers requests. All that it sends is charged to the asker's bucket and to a
// common one. The buckets are shared, so a flood from many addresses costs no memory.
type repairer struct {
	*sender
	total      bucket
	askers     [64]bucket // shared by the addresses that hash alike
	seed       maphash.Seed
	cookies    cookies
	out        outbox
	statusFrom time.Duration

	// Of the request in hand:
	asker *bucket
	to    *target
}

func (p *sender) runRepairs() {
	r := repairer{
		sender: p, total: newBucket(p.cfg.RepairRate, repairDepth), seed: maphash.MakeSeed(),
		cookies: newCookies(), out: outbox{b: make([]byte, 0, p.cfg.DatagramSize)},
	}
	for i := range r.askers {
		r.askers[i] = newBucket(p.cfg.RepairRate/2+1, repairDepth)
	}
	err := p.conn.serve(1, r.handle)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fail(err)
}

// handle takes one datagram from the connection. It takes p.mu itself.
func (r *repairer) handle(d *wire.Datagram, from peer) {
	if d.Kind != wire.Nak && d.Kind != wire.Join {
		r.conn.foreign.Add(1)
		return
	}
	report, reported := d.Report()
	if r.path.group == nil && reported {
		if !r.proven(d, &report, from) {
			return
		}
	} else if r.path.group == nil || d.Publisher != r.id {
		r.conn.foreign.Add(1)
		return
	}
	hash := maphash.Comparable(r.seed, from.ip)
	if from.other != nil {
		hash = maphash.String(r.seed, from.other.String())
	}
	r.asker, r.to = &r.askers[hash%uint64(len(r.askers))], r.path.group

	r.mu.Lock()
	defer r.mu.Unlock()
	var subscriber *remote
	if reported {
		var arrived bool
		if subscriber, arrived = r.heardFrom(&report, from); r.to == nil {
			if subscriber == nil {
				return
			}
			if r.to = subscriber.target; arrived || report.Flags&wire.Hello != 0 {
				r.answer(r.status(r.out.b))
			}
		}
		if d.Kind == wire.Nak && d.Count == 0 {
			return
		}
	}
	r.stats.Requests++
	r.lastRequest = r.age()
	if d.Kind == wire.Nak {
		r.repair(d)
	} else if r.allowed() {
		h := r.start(d.Age, report.Flags&wire.Replay != 0)
		if subscriber != nil {
			subscriber.message = max(subscriber.message, h.Message)
		}
		r.answer(h.Append(r.out.b[:0]))
	}
}

// proven reports whether a request has a valid cookie. Unless it has the latest, the
// answer is one Challenge, which is shorter than the request. The caller does not hold p.mu.
func (r *repairer) proven(d *wire.Datagram, report *wire.Report, from peer) bool {
	now := r.age() + cookieEpoch // keeps the epoch before from being negative
	cookie := r.cookies.make(report.Subscriber, from, now)
	if d.Publisher == r.id && report.Cookie == cookie {
		return true
	}
	if report.Flags&wire.Leaving == 0 {
		h := r.header(wire.Challenge, d.Sequence, 0)
		r.out.b = wire.Seal(wire.AppendChallenge(h.Append(r.out.b[:0]), report.Subscriber, cookie))
		r.boundWrite()
		_ = r.conn.write(r.out.b, from) // the subscriber asks again
	}
	return d.Publisher == r.id && report.Cookie == r.cookies.make(report.Subscriber, from, now-cookieEpoch)
}

func (r *repairer) allowed() bool {
	if now := r.age(); r.asker.wait(now) > 0 || r.total.wait(now) > 0 {
		r.stats.Throttled++
		return false
	}
	return true
}

func (r *repairer) answer(b []byte) {
	r.asker.take(len(b))
	r.total.take(len(b))
	r.out.b = b
	r.control(&r.out, r.to)
}

func (r *repairer) repair(nak *wire.Datagram) {
	left, expired := repairWindow, false
	for i := range int(nak.Count) {
		first, end := nak.Range(i)
		if first < r.history.oldest && !expired {
			expired = true
			r.reportExpired()
		}
		// The history moves on whenever the lock is released for a write.
		for next := max(first, r.history.oldest); next < min(end, r.sent) && left > 0; next = max(next+1, r.history.oldest) {
			left--
			e, now := r.history.entry(next), r.age()
			if r.path.group != nil && now < e.repairFrom {
				continue
			}
			if !r.allowed() {
				return
			}
			e.repairFrom = now + repairHoldoff
			r.stats.Repairs++
			r.out.b = append(r.out.b[:0], r.history.datagram(next)...)
			wire.AddFlags(r.out.b, wire.Repair)
			r.answer(r.out.b)
		}
	}
}

// reportExpired tells subscribers how far back the history goes.
func (r *repairer) reportExpired() {
	r.stats.Expired++
	if now := r.age(); (r.path.group == nil || now >= r.statusFrom) && r.allowed() {
		r.statusFrom = now + repairHoldoff
		r.answer(r.status(r.out.b))
	}
}

// start returns the answer to a Join: the first datagram sent at the given age or later,
// as far as the history shows, or else for a replay the oldest.
func (r *repairer) start(age time.Duration, replay bool) wire.Header {
	h := r.header(wire.Start, 0, 0)
	h.Age = age
	if replay || age > r.firstSend {
		oldest := r.history.oldest
		h.Sequence = oldest + uint64(sort.Search(int(r.sent-oldest), func(i int) bool {
			return replay || wire.View(r.history.datagram(oldest+uint64(i))).Age >= age
		}))
		h.Message = r.sentMessage
		if h.Sequence < r.sent {
			d := wire.View(r.history.datagram(h.Sequence))
			h.Message, _ = d.Span()
		}
	}
	return h
}
