package pubsub

import (
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// This file is the subscriber's side of recovery: when to ask, and when to give up.

const (
	reorderDelay = time.Millisecond       // a gap may close by itself within this time
	firstRetry   = 4 * time.Millisecond   // doubles with each request that gets no answer
	lastRetry    = 100 * time.Millisecond // well within a publisher's default Linger
	writeTimeout = time.Second            // keeps one unreachable publisher from blocking requests to others
)

// request is the state of a stream's negative acknowledgements.
type request struct {
	due   time.Duration // when to ask next; 0 if nothing is missing
	asked time.Duration // when the last request left; 0 once it is answered
	tries int           // requests since the last answer
	last  uint64        // the last datagram asked for
	rtt   time.Duration // smoothed time to an answer
}

// answered notes the arrival of a repair that was needed.
func (r *request) answered(sequence uint64, now time.Duration) {
	if r.asked != 0 {
		r.rtt += (now - r.asked - r.rtt) / 4
	}
	r.asked, r.tries = 0, 0
	if sequence == r.last {
		r.due = 0 // the window has been served, so what is still missing can be asked for
	}
}

// schedule makes sure that the timer asks for what st is missing. The caller holds s.mu.
func (s *Subscriber) schedule(st *stream, now time.Duration) {
	r := &st.request
	if !st.missing() {
		*r = request{rtt: r.rtt}
		return
	}
	if r.due == 0 {
		r.due = now + reorderDelay
	}
	// A time in the past would look to tick like a pause of the process.
	if due := max(r.due, now); due < s.timerAt {
		s.timerAt = due
		signal(s.wakeTimer)
	}
}

// outgoing is a request that is ready to be written.
type outgoing struct {
	to     peer
	size   int
	buffer [minDatagram]byte
}

func (s *Subscriber) runTimer() {
	var out []outgoing
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
		case <-s.wakeTimer:
		case <-s.done:
			return
		}
		s.mu.Lock()
		out = s.tick(out[:0], s.age())
		timer.Reset(s.timerAt - s.age())
		s.mu.Unlock()
		for i := range out {
			_ = s.conn.SetWriteDeadline(time.Now().Add(writeTimeout)) // fails only if the write does too
			if err := s.conn.write(out[i].buffer[:out[i].size], out[i].to); err != nil {
				s.mu.Lock()
				s.stats.SendErrors++
				s.timerAt = max(s.timerAt, s.age()) // waiting for the write was no pause
				s.mu.Unlock()
			}
		}
	}
}

// tick applies the timeouts, and appends the requests that are due.
func (s *Subscriber) tick(out []outgoing, now time.Duration) []outgoing {
	timeout := s.cfg.Timeout
	// Time during which this process did not run says nothing about publishers.
	paused := now - s.timerAt
	s.timerAt = now + max(timeout/8, time.Millisecond)
	for _, st := range s.streams {
		if paused > timeout/4 {
			st.heard, st.advanced = min(now, st.heard+paused), min(now, st.advanced+paused)
		}
		switch {
		case st.silent:
		case now-st.heard > timeout && st.closing:
			st.silent = true
			s.giveUp(st, Expired)
		case now-st.heard > timeout:
			st.silent = true
			s.giveUp(st, Silent)
			s.report(st, 0)
			st.cause = Expired
		case !st.missing():
		case now-st.advanced > timeout:
			s.giveUp(st, Unanswered)
		case now-st.heard > timeout/4: // probably gone; its next datagram restarts the asking
		default:
			if st.request.due <= now {
				out = append(out, outgoing{to: st.from})
				o := &out[len(out)-1]
				o.size = len(st.ask(o.buffer[:0], now))
				s.stats.Requests++
			}
			s.timerAt = min(s.timerAt, st.request.due)
		}
	}
	return out
}

// ask builds the stream's next request in b, and sets the time of the one after.
func (st *stream) ask(b []byte, now time.Duration) []byte {
	r := &st.request
	r.asked = now // timing from an earlier request would take its loss for delay
	r.due = now + min(lastRetry, max(firstRetry, 2*r.rtt)<<min(r.tries, 8))
	r.tries++
	if st.joinAge != 0 {
		h := wire.Header{Kind: wire.Join, Publisher: st.id, Age: st.joinAge}
		return wire.Seal(h.Append(b))
	}
	h := wire.Header{Kind: wire.Nak, Publisher: st.id}
	b = h.Append(b)
	first, left := st.next, uint64(repairWindow)
	for i := 0; first < st.end && left > 0 && h.Count < wire.MaxRanges; i++ {
		after := run{first: st.end, end: st.end}
		if i < len(st.early) {
			after = st.early[i]
		}
		count := min(after.first-first, left)
		b = wire.AppendRange(b, first, uint16(count))
		h.Count++
		r.last, left, first = first+count-1, left-count, after.end
	}
	wire.SetCount(b, h.Count)
	return wire.Seal(b)
}
