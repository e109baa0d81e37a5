package pubsub

import (
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

// While a subscriber's process is paused, its receive queue can fill, and a publisher can
// start and close without one datagram getting through. This file notices that. It
// compares the number of datagrams that the kernel dropped with the number that the known
// publishers sent and we did not get. Subscriber.mu is held throughout.

const (
	// auditEvery is the longest time between ticks, and a tick that is this late shows a
	// pause. Together they are no longer than a publisher lingers by default.
	auditEvery = 250 * time.Millisecond
	// auditDelay gives the known publishers time to be heard again.
	auditDelay = time.Second
	// longestAudit ends the wait for a queue that goes on overflowing.
	longestAudit = 10 * time.Second
	// leastRun is fewer datagrams than the shortest run of a publisher sends.
	leastRun = 3
)

// tally counts the datagrams of one stream that did not arrive.
type tally struct {
	others uint64 // wire.Header.Others, without its wrapping
	sent   uint64 // all that the publisher is known to have sent
}

// skipPast leaves out what was sent before d.
func (t *tally) skipPast(d *wire.Datagram) {
	t.others = uint64(d.Others)
	t.sent = d.Sequence + t.others
}

// count returns the change that d makes in the number of datagrams that did not arrive.
func (t *tally) count(d *wire.Datagram, st *stream) int64 {
	const reordered = 1<<16 - 1024
	if step := d.Others - uint16(t.others); step < reordered {
		t.others += uint64(step)
	}
	before := t.sent
	t.sent = st.end + t.others
	if !st.tracks && (d.Kind > wire.Fragment || d.Flags&wire.Repair != 0) {
		return int64(t.sent - before) // the first release does not count these
	}
	return int64(t.sent-before) - 1
}

type audit struct {
	missed int64 // datagrams of known publishers that did not arrive

	sampled             time.Duration // when the next two were last read
	dropsThen, missThen int64
	pausedAt, resumedAt time.Duration // of the pause in hand; resumedAt is 0 if there is none
	drops               int64         // since dropsThen
	droppedAt           time.Duration // when that last changed

	nobody stream // stands in for the publishers that were not heard
}

// checkUnheard is called by each tick, with that tick's lateness.
func (s *receiver) checkUnheard(now, late time.Duration) {
	a := &s.audit
	c, ok := s.conn.PacketConn.(*transport.PacketConn)
	switch {
	case !ok || len(s.sources) > 0: // there is no count of drops, or only those who were asked send
	case late >= auditEvery:
		if a.resumedAt == 0 {
			a.pausedAt = now - late - auditEvery
		}
		a.resumedAt, a.droppedAt, a.drops = now, now, -1
	case a.resumedAt == 0:
		if now-a.sampled < auditEvery/2 {
			break
		}
		// A pause that begins within this tick must not have its drops in the sample.
		if drops := int64(c.Stats().Overflows); s.age()-now < auditEvery {
			a.sampled, a.dropsThen, a.missThen = now, drops, a.missed
		}
	default:
		s.judgePause(now, int64(c.Stats().Overflows)-a.dropsThen)
	}
}

// judgePause waits until the kernel has stopped dropping, and later datagrams have revealed
// the drops. Then it reports any that the known publishers do not explain.
func (s *receiver) judgePause(now time.Duration, drops int64) {
	a := &s.audit
	if drops != a.drops && now-a.resumedAt < longestAudit {
		a.drops, a.droppedAt = drops, now
	}
	if now-a.droppedAt < auditDelay {
		return
	}
	unexplained := a.drops-max(a.missed-a.missThen, 0) >= leastRun
	if s.conn.isUD() { // a device says only that its queue was full
		unexplained = a.drops > 0 && s.vanishedSince(a.pausedAt, a.droppedAt)
	}
	if a.resumedAt = 0; unexplained {
		s.reportLoss(&a.nobody, 0, Unheard)
	}
}

// vanishedSince reports whether a publisher was last heard within a period, and did not
// get its last word through.
func (s *receiver) vanishedSince(from, to time.Duration) bool {
	for _, st := range s.streams {
		if !st.closing && st.heard >= from && st.heard < to {
			return true
		}
	}
	return false
}
