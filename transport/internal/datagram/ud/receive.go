//go:build linux

package ud

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/verbs"
)

// receiver is the receive queue. Each slot is posted, arrived, lent or spent.
type receiver struct {
	queue
	posted   int
	arrived  []verbs.WC // polled, and not yet read
	lent     []int
	spent    []int // to be posted again
	requests [maxBatch]verbs.RecvWR
}

func (a *attachment) hasArrivals() bool {
	a.rx.mu.Lock()
	defer a.rx.mu.Unlock()
	a.failOn(a.pollReceives())
	return len(a.rx.arrived) > 0 && a.life.Err() == nil
}

// postAll fills an empty receive queue.
func (a *attachment) postAll() error {
	r := &a.rx
	r.posted, r.spent = 0, r.spent[:0]
	held := make([]bool, r.slots)
	for _, slot := range r.lent {
		held[slot] = true
	}
	for _, wc := range r.arrived {
		held[wc.ID] = true
	}
	for slot := range r.slots {
		if !held[slot] {
			r.spent = append(r.spent, slot)
		}
	}
	return a.postSpent()
}

func (a *attachment) postSpent() error {
	r := &a.rx
	for len(r.spent) > 0 {
		batch := r.spent[:min(len(r.spent), maxBatch)]
		for i, slot := range batch {
			r.requests[i] = verbs.RecvWR{ID: uint64(slot), SGL: r.sgl(i, slot, r.slotSize)}
		}
		n, err := a.qp.PostRecv(r.requests[:len(batch)])
		r.posted, r.spent = r.posted+n, slices.Delete(r.spent, 0, n)
		if err != nil {
			return err
		}
	}
	return nil
}

// pollReceives takes every completion at once, which shows whether the device ran out of slots.
func (a *attachment) pollReceives() error {
	r := &a.rx
	if len(r.arrived) > 0 {
		return nil
	}
	n, err := r.cq.Poll(r.completions)
	r.arrived, r.posted = r.completions[:n], r.posted-n
	if n > 0 && r.posted == 0 && r.arrived[n-1].Status == verbs.Success {
		a.link.counters.Overflows.Add(1)
	}
	return err
}

// receive reads what has arrived, without waiting. It lends at most half of the
// slots, so that the device keeps the others.
func (a *attachment) receive(ps []datagram.Packet, lend bool) int {
	if a.life.Err() != nil {
		return 0
	}
	if lend {
		ps = ps[:min(len(ps), a.rx.slots/2)]
	}
	n, failed, err := a.take(ps, lend)
	if failed {
		err = a.revive()
	}
	a.failOn(err)
	return n
}

// take ends the last loan and reads what has arrived. It also reports
// whether a receive has failed.
func (a *attachment) take(ps []datagram.Packet, lend bool) (n int, failed bool, err error) {
	r := &a.rx
	r.mu.Lock()
	defer r.mu.Unlock()
	r.spent, r.lent = append(r.spent, r.lent...), r.lent[:0]
	// Slots are posted again only afterwards, so a flood of strays cannot keep us here.
	for n == 0 {
		if err = a.pollReceives(); err != nil || len(r.arrived) == 0 {
			break
		}
		now := a.link.age()
		for ; len(r.arrived) > 0 && n < len(ps); r.arrived = r.arrived[1:] {
			wc, slot := &r.arrived[0], int(r.arrived[0].ID)
			payload, from := a.inspect(wc, r.slot(slot), now)
			failed = failed || wc.Status != verbs.Success
			switch p := &ps[n]; {
			case !from.IsValid():
			case lend:
				*p = datagram.Packet{Data: payload, Addr: from}
				r.lent = append(r.lent, slot)
				n++
				continue
			default:
				p.Data = p.Data[:copy(p.Data[:cap(p.Data)], payload)]
				p.Addr, p.Truncated = from, len(p.Data) < len(payload)
				n++
			}
			r.spent = append(r.spent, slot)
		}
	}
	if err == nil {
		err = a.postSpent()
	}
	return n, failed, err
}

// inspect returns a datagram's payload and sender, or no sender if it is dropped.
func (a *attachment) inspect(wc *verbs.WC, buffer []byte, now time.Duration) ([]byte, netip.AddrPort) {
	if wc.Status != verbs.Success {
		if wc.Status != verbs.Flushed {
			a.link.counters.Failed.Add(1)
		}
		return nil, netip.AddrPort{}
	}
	var grh verbs.GRH
	var err error
	if wc.Flags&verbs.WCHasGRH != 0 || a.roce {
		grh, err = verbs.ParseGRH(buffer)
	}
	hasPorts := wc.Flags&verbs.WCHasImm != 0 && !a.cfg.NoPorts
	fromPort, toPort := uint16(wc.Imm>>16), uint16(wc.Imm)
	if !hasPorts {
		fromPort = 0
	}
	to, ours := grh.Dst.Addr(), a.local
	wanted := !a.roce || ours.Addr().IsUnspecified() || to == ours.Addr().WithZone("")
	if to.IsMulticast() {
		ours, wanted = a.group.addr, grh.Dst == a.group.gid
	}
	switch {
	case err != nil || wc.Len < verbs.GRHSize || int(wc.Len) > len(buffer) || !wanted || hasPorts && toPort != ours.Port():
		a.link.counters.Strays.Add(1)
	case to.IsMulticast() && wc.SrcQPN == a.qp.Num() && grh.Src == a.group.source:
		a.link.counters.Looped.Add(1)
	default:
		from := origin{a.node(grh.Src, wc.SLID), wc.SrcQPN}
		return buffer[verbs.GRHSize:wc.Len:wc.Len], a.learn(from, fromPort, wc, buffer, now)
	}
	return nil, netip.AddrPort{}
}
