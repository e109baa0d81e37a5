package pubsub

import (
	"net"
	"slices"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// This file is the receiver's side of unicast: it asks publishers for their streams.

const (
	// While a publisher is not heard, it is asked again at intervals that double.
	firstHello = 5 * time.Millisecond
	lastHello  = 200 * time.Millisecond
)

// source is an address at which a publisher may be bound. Its index in receiver.sources
// goes into each request and comes back in a Challenge, since a host with several
// addresses may answer from another.
type source struct {
	peer
	publisher, cookie uint64 // from the last Challenge
	due, interval     time.Duration
}

// AddPublisher asks the publisher at addr, which was made by [Bind] or
// [NewBoundPublisher], to send its messages to this subscriber. It does not wait for an
// answer. The subscriber keeps asking until it is closed, so the publisher may start or
// restart later. Adding an address twice has no effect.
//
// The subscriber's own address must not be a multicast group's. On "shm", where
// subscribers find all publishers by themselves, AddPublisher returns an error.
func (s *Subscriber) AddPublisher(addr net.Addr) error {
	if s.packets == nil {
		return invalid(`a subscriber on "shm" finds its publishers by itself`)
	}
	if err := checkPublisherAddr(addr); err != nil {
		return err
	}
	r := s.packets
	to := r.conn.peerOf(addr)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed.Load():
		return errClosed
	case slices.ContainsFunc(r.sources, func(src *source) bool { return src.is(to) }):
		return nil
	case len(r.sources) >= s.cfg.MaxPublishers:
		return invalid("the subscriber already has %d publishers (raise MaxPublishers)", len(r.sources))
	}
	r.sources = append(r.sources, &source{peer: to})
	r.wakeAt(0, s.age())
	return nil
}

func checkPublisherAddr(addr net.Addr) error {
	u, isUDP := addr.(*net.UDPAddr)
	if addr == nil || isUDP && (u == nil || u.IP == nil || u.IP.IsMulticast() || u.Port < 1 || u.Port > 65535) {
		return invalid("a publisher's address needs a unicast host and a port, such as 10.0.0.1:7400, not %v (use Listen for a group)", addr)
	}
	return nil
}

// greetSources asks the publishers that are not being heard. The caller holds s.mu,
// here and below.
func (s *receiver) greetSources(out *outgoings, now time.Duration) {
	for i, src := range s.sources {
		st := s.streams[src.publisher]
		if st != nil && !st.closing && !st.silent {
			src.interval = 0
			continue // the stream's reports keep it coming
		}
		if src.due <= now {
			h := wire.Header{Kind: wire.Nak, Publisher: src.publisher, Sequence: uint64(i)}
			report := s.reportOn(st, src.cookie)
			report.Flags |= wire.Hello
			out.finish(report.Append(h.Append(out.add(src.peer))))
			src.interval = min(max(2*src.interval, firstHello), lastHello)
			src.due = now + src.interval
		}
		s.timerAt = min(s.timerAt, src.due)
	}
}

// challenged takes a publisher's cookie.
func (s *receiver) challenged(d *wire.Datagram, now time.Duration) {
	subscriber, cookie := d.Challenge()
	if subscriber != s.id || d.Sequence >= uint64(len(s.sources)) {
		s.conn.foreign.Add(1)
		return
	}
	src := s.sources[d.Sequence]
	if src.publisher != d.Publisher {
		src.due, src.interval = 0, 0
		s.wakeAt(0, now)
	}
	src.publisher = d.Publisher
	for _, other := range s.sources { // one publisher may have several addresses
		if other.publisher == d.Publisher {
			other.cookie = cookie
		}
	}
}

// cookieFor returns the index and the cookie of a publisher's source, or zeros.
func (s *receiver) cookieFor(publisher uint64) (index, cookie uint64) {
	for i, src := range s.sources {
		if src.publisher == publisher {
			return uint64(i), src.cookie
		}
	}
	return 0, 0
}
