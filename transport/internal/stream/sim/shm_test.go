package sim

import "github.com/ringlane/ringlane/transport/internal/link"

// shm is a lane on which stores take no time, and only wake-ups do. It implements link.Shared.
type shm struct {
	*driver
	final        uint64 // bytes published before either end stopped
	lentUpTo     uint64
	resetOnDeath bool
	atExit       link.End // how it ended if its process has exited, which stops nothing
}

func (m *shm) other() *shm { return m.peer.medium.(*shm) }

func (m *shm) stopped() bool {
	return m.broken != nil || m.peer.broken != nil && m.other().atExit == 0
}

func (m *shm) sent() {
	if m.end.exited || m.peer.freed {
		return
	}
	if !m.stopped() {
		m.final = m.lane.Send.Published()
	} else if m.peer.stopCalled || m.w.oneIn(2) {
		return
	} else {
		m.peer.end.sawPastFinal = true
	}
	if m.taken == 0 {
		m.peer.report()
	}
	m.peer.receive(m.published())
	m.peer.wakes[link.In]++
}

func (m *shm) consumed(bool) {
	if !m.end.exited && !m.peer.freed && m.head() != m.peer.outbound.Position() {
		m.peer.credit(m.head())
		m.peer.wakes[link.Out]++
	}
}

func (m *shm) shut(end link.End) {
	if !m.stopped() {
		m.peer.peerEnd |= end
		m.peer.wakeAll()
		m.delivered = true
	}
}

func (m *shm) stopping() {
	if m.peerEnd&link.Closed == 0 {
		m.peerEnd |= m.other().atExit // Stop asks the kernel
	}
	if m.peer.broken != nil {
		return
	}
	if m.marker&link.Closed == 0 {
		m.peer.peerEnd |= link.Leaving
	}
	m.peer.wakeAll()
	m.peer.report()
}

func (m *shm) died() {
	if m.stopped() {
		m.stop()
		return
	}
	end := link.Finished | link.Closed
	if max(m.head(), m.lentUpTo) < m.inbound.Position() || m.resetOnDeath {
		end = link.Closed | link.Reset
	}
	// The peer hears nothing until the kernel hangs up for this process.
	m.peerEnd |= link.Broken
	m.broken, m.atExit = errInjected, end
	m.wakeAll()
	m.w.after(m.w.hop(), func() {
		if peer := m.peer; peer.broken == nil && peer.peerEnd&link.Closed == 0 {
			peer.peerEnd |= end
		}
		m.peer.wakeAll()
		m.peer.report()
	})
}

func (m *shm) confirmed() uint64 { return max(m.final, m.outbound.Position()) }

func (*shm) poll()  {}
func (*shm) watch() {}
func (*shm) fail()  {}
func (*shm) Trim()  {}

func (*shm) Populate(int) {}

func (m *shm) Lent(position uint64)    { m.call("Lent", func() { m.lentUpTo = position }) }
func (m *shm) ResetOnDeath(reset bool) { m.call("ResetOnDeath", func() { m.resetOnDeath = reset }) }
