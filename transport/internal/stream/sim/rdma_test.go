package sim

import (
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// A packet is one work request. One with no field set is a probe.
type packet struct {
	data   []byte
	credit uint64
	marker link.End
}

// rdma is a lane over a reliable connection. A packet is acknowledged by the
// peer's card, then gets a completion, and then is polled; each takes time.
type rdma struct {
	*driver
	cut         bool     // the network drops everything
	onWire      []packet // sent by this end
	acked       []packet // from the peer, with no completion yet
	completions []packet
	creditSent  uint64
	lag         time.Duration // added to the time that a completion takes
	creditsLate bool          // so late that none arrives
	watched     bool
}

func (m *rdma) other() *rdma { return m.peer.medium.(*rdma) }

func (m *rdma) post(p packet) {
	if m.broken != nil {
		return
	}
	m.onWire = append(m.onWire, p)
	m.w.after(m.w.hop(), m.arrive)
}

// arrive brings this end's oldest packet to the peer's card.
func (m *rdma) arrive() {
	w, peer := m.w, m.other()
	p := m.onWire[0]
	m.onWire = m.onWire[1:]
	if m.cut = m.cut || m.broken != nil && w.oneIn(2); m.cut || peer.broken != nil {
		m.retriesRunOut()
		return
	}
	peer.acked = append(peer.acked, p)
	w.after(w.hop()+peer.lag, peer.complete)
	if p.marker != 0 && w.faults > 0 && w.oneIn(8) {
		w.faults--
		w.doomed = w.doomed || w.forLife
		peer.fail()
	}
	w.after(w.hop(), func() {
		switch {
		case peer.cut && peer.broken == nil:
			m.retriesRunOut()
		case m.broken == nil && p.marker != 0 && p.marker == m.marker:
			m.end.logf("has marker %#x acknowledged on %v", p.marker, m.driver)
			m.delivered = true
			m.report()
		}
	})
}

func (m *rdma) retriesRunOut() {
	m.w.after(pick(m.w, m.w.hop(), 500*time.Millisecond), func() { m.breakDown("its retries have run out") })
}

func (m *rdma) breakDown(why string) {
	if m.broken == nil {
		m.end.logf("loses %v: %s", m.driver, why)
		m.stop()
		m.report()
	}
}

// complete puts the oldest acknowledged packet in the completion queue.
func (m *rdma) complete() {
	if len(m.acked) == 0 {
		return
	}
	p := m.acked[0]
	m.acked, m.completions = m.acked[1:], append(m.completions, p)
	m.wakeAll()
	if m.watched || p.marker != 0 || len(p.data) > 0 && m.inbound.Position() == 0 {
		m.watched = false
		m.w.after(m.w.hop(), func() {
			m.poll()
			m.report()
		})
	}
}

func (m *rdma) poll() {
	for _, p := range m.completions {
		switch {
		case p.marker != 0:
			m.end.logf("sees marker %#x on %v", p.marker, m.driver)
			m.peerEnd |= p.marker
		case p.credit != 0:
			m.credit(p.credit)
		default:
			m.receive(p.data)
		}
	}
	m.completions = nil
}

func (m *rdma) sent() {
	for p := m.published(); len(p) > 0; {
		// A large write is cut into packets, though never inside the cut.
		n := min(len(p), pick(m.w, 64, 100, len(p)))
		m.post(packet{data: p[:n]})
		p = p[n:]
	}
}

func (m *rdma) consumed(urgent bool) {
	if owed := m.head() - m.creditSent; owed > 0 && !m.creditsLate && (urgent || owed >= uint64(m.lane.Ring/4)) {
		m.creditSent += owed
		m.post(packet{credit: m.creditSent})
	}
}

func (m *rdma) watch() {
	if m.poll(); m.outbound.Position() < m.taken {
		m.post(packet{})
	}
	m.watched = true
}

func (m *rdma) shut(end link.End) { m.post(packet{marker: end}) }

func (m *rdma) confirmed() uint64 {
	m.poll()
	return m.outbound.Position()
}

// stopping flushes the queue pair, and sends a disconnect that may be lost.
func (m *rdma) stopping() {
	m.acked, m.completions = nil, append(m.completions, m.acked...)
	if m.poll(); m.w.bare {
		m.w.after(time.Second, func() { m.other().breakDown("its keep-alive has failed") })
	} else if !m.cut && !m.w.oneIn(3) {
		m.w.after(m.w.hop()+m.w.hop(), func() { m.other().breakDown("the peer has disconnected") })
	}
}

func (m *rdma) fail() {
	switch w := m.w; {
	case m.broken != nil:
	case w.oneIn(3):
		m.end.logf("has its packets on %v dropped", m.driver)
		m.cut = true
		m.other().cut = m.other().cut || w.oneIn(2)
	case w.cardsDie:
		m.killCard()
	default:
		m.breakDown("its queue pair has failed")
	}
}

// killCard loses the packets that have been acknowledged and have no completion.
func (m *rdma) killCard() {
	for _, p := range m.acked {
		m.w.doomed = m.w.doomed || p.marker != 0 || len(p.data) > 0
	}
	m.acked, m.cut = nil, true
	m.breakDown("its card has died")
}

func (m *rdma) died() { m.stop() }
