package pubsub

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// This file keeps a sender's roster, from the reports that subscribers send.

const (
	// A subscriber reports at least once a second. After awayAfter it is no longer
	// counted or sent copies, and after forgetAfter it is forgotten.
	awayAfter   = 3 * time.Second
	forgetAfter = 10 * time.Second
	// startGrace is roster.grace. It outlasts a connecting subscriber's lastHello.
	startGrace = 250 * time.Millisecond
	// cookieEpoch is how often cookies change. Those of the epoch before still count.
	cookieEpoch = 30 * time.Second
)

// remote is a subscriber on a datagram network.
type remote struct {
	member
	target *target
	heard  time.Duration
	left   bool // it has closed, and is remembered so that a late report does not bring it back
}

// heardFrom records a report, and returns its subscriber, or nil if that one has left
// or has no place. It also reports whether the subscriber was absent until now.
func (p *sender) heardFrom(report *wire.Report, from peer) (r *remote, arrived bool) {
	if r = p.remotes[report.Subscriber]; r == nil {
		if len(p.remotes) >= maxSubscribers && !p.forgetAbsent() {
			p.stats.Refused++
			return nil, false
		}
		r = &remote{member: member{id: report.Subscriber, lossless: report.Flags&wire.Lossless != 0}}
		p.remotes[r.id] = r
		p.roster.members = append(p.roster.members, &r.member)
	}
	r.heard = p.age()
	if !r.left && report.Flags&wire.Leaving != 0 {
		r.left, r.present = true, false
		p.roster.remove(&r.member)
	}
	if r.left {
		return nil, false
	}
	if r.target == nil || !r.target.is(from) {
		r.target, r.addr = &target{peer: from}, from.addr()
	}
	r.target.absent.Store(false)
	if arrived = !r.present; arrived {
		p.roster.welcome(&r.member)
	}
	r.note(min(report.Next, p.history.next), min(report.Message, p.stats.Messages), report.Progress, p.history.oldest)
	if need := p.roster.need; need != 0 && !p.needed(need) {
		signal(p.roster.unblocked)
	}
	return r, arrived
}

// expire takes note of subscribers that have gone silent. One that the publisher would
// wait for may only be paused, so it is kept until it has been dropped.
func (p *sender) expire() {
	now := p.age()
	for _, r := range p.remotes {
		r.present = r.present && now-r.heard < awayAfter
		if now-r.heard > forgetAfter && (r.left || p.cfg.MaxStall == 0 || !r.protected()) {
			p.forget(r)
		}
	}
}

// forgetAbsent makes room in a full roster, and reports whether it could.
func (p *sender) forgetAbsent() bool {
	var oldest *remote
	for _, r := range p.remotes {
		if !r.present && (oldest == nil || r.heard < oldest.heard) {
			oldest = r
		}
	}
	if oldest == nil {
		return false
	}
	if !oldest.left && p.cfg.MaxStall > 0 && oldest.protected() {
		p.drop(&oldest.member)
	}
	p.forget(oldest)
	return true
}

func (p *sender) forget(r *remote) {
	delete(p.remotes, r.id)
	p.roster.remove(&r.member)
}

// cookies proves that a subscriber receives at the address that its requests come from.
// A cookie is a keyed hash of that address, so nothing is stored for a forged request.
type cookies struct {
	mac hash.Hash
	b   []byte
}

func newCookies() cookies { return cookies{mac: hmac.New(sha256.New, []byte(rand.Text()))} }

func (c *cookies) make(subscriber uint64, from peer, age time.Duration) uint64 {
	c.b = binary.BigEndian.AppendUint64(c.b[:0], subscriber)
	c.b = binary.BigEndian.AppendUint64(c.b, uint64(age/cookieEpoch))
	if from.other != nil {
		c.b = append(c.b, from.other.String()...)
	} else {
		c.b = from.ip.AppendTo(c.b)
	}
	c.mac.Reset()
	c.mac.Write(c.b)
	c.b = c.mac.Sum(c.b[:0])
	return binary.BigEndian.Uint64(c.b)
}
