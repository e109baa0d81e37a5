//go:build linux

package ud

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/verbs"
)

// receiver is the receive queue. Each slot is posted, arrived, lent or spent.
type receiver struct {
	queue
	waiter   wait.Waiter
	posted   int
	arrived  []verbs.WC // polled, and not yet read
	lent     []int
	spent    []int // to be posted again
	requests [maxBatch]verbs.RecvWR
}

// arrival is the condition that a reader polls before it sleeps.
type arrival struct{ *Link }

func (a arrival) Ready() bool {
	a.rx.mu.Lock()
	defer a.rx.mu.Unlock()
	return a.pollReceives() != nil || len(a.rx.arrived) > 0 || a.usable(&a.rx.deadline) != nil
}

type closeFunc func()

func (f closeFunc) Close() error {
	f()
	return nil
}

func (l *Link) initReceiver() error {
	policy, err := wait.NewPolicy(wait.Adaptive, wait.Cores{})
	if err != nil {
		return err
	}
	l.objects = append(l.objects, closeFunc(policy.Close))
	l.rx.waiter = policy.Waiter(arrival{l})
	return l.postAll()
}

// postAll fills an empty receive queue.
func (l *Link) postAll() error {
	r := &l.rx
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
	return l.postSpent()
}

func (l *Link) postSpent() error {
	r := &l.rx
	for len(r.spent) > 0 {
		batch := r.spent[:min(len(r.spent), maxBatch)]
		for i, slot := range batch {
			r.requests[i] = verbs.RecvWR{ID: uint64(slot), SGL: r.sgl(i, slot, r.slotSize)}
		}
		n, err := l.qp.PostRecv(r.requests[:len(batch)])
		r.posted, r.spent = r.posted+n, slices.Delete(r.spent, 0, n)
		if err != nil {
			return err
		}
	}
	return nil
}

// pollReceives takes every completion at once, which shows whether the device ran out of slots.
func (l *Link) pollReceives() error {
	r := &l.rx
	if len(r.arrived) > 0 {
		return nil
	}
	n, err := r.cq.Poll(r.completions)
	r.arrived, r.posted = r.completions[:n], r.posted-n
	if n > 0 && r.posted == 0 && r.arrived[n-1].Status == verbs.Success {
		l.counters.Overflows.Add(1)
	}
	return err
}

// Read receives one datagram into b.
func (l *Link) Read(b []byte) (datagram.Packet, error) {
	ps := [1]datagram.Packet{{Data: b}}
	_, err := l.read(ps[:], false)
	return ps[0], err
}

// ReadBatch copies datagrams out of their slots.
func (l *Link) ReadBatch(ps []datagram.Packet) (int, error) { return l.read(ps, false) }

// BorrowBatch lends up to half of the slots, so that the device keeps the others.
func (l *Link) BorrowBatch(ps []datagram.Packet) (int, error) {
	return l.read(ps[:min(len(ps), l.rx.slots/2)], true)
}

func (l *Link) read(ps []datagram.Packet, lend bool) (int, error) {
	r := &l.rx
	r.turn.Lock()
	defer r.turn.Unlock()
	for armed := false; ; {
		if err := l.usable(&r.deadline); err != nil {
			return 0, err
		}
		n, failed, err := l.take(ps, lend)
		if failed {
			err = l.revive()
		}
		switch {
		case n > 0:
			return n, nil // an error will show again
		case err != nil:
		case armed: // and take has looked again since
			armed, err = false, l.await(r.wake, &r.deadline)
		case !r.waiter.Wait():
			armed, err = true, r.cq.Arm()
		}
		if err != nil {
			return 0, err
		}
	}
}

// take ends the last loan and reads what has arrived. It also reports
// whether a receive has failed.
func (l *Link) take(ps []datagram.Packet, lend bool) (n int, failed bool, err error) {
	r := &l.rx
	r.mu.Lock()
	defer r.mu.Unlock()
	r.spent, r.lent = append(r.spent, r.lent...), r.lent[:0]
	// Slots are posted again only afterwards, so a flood of strays cannot keep us here.
	for n == 0 {
		if err = l.pollReceives(); err != nil || len(r.arrived) == 0 {
			break
		}
		now := l.age()
		for ; len(r.arrived) > 0 && n < len(ps); r.arrived = r.arrived[1:] {
			wc, slot := &r.arrived[0], int(r.arrived[0].ID)
			payload, from := l.inspect(wc, r.slot(slot), now)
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
		err = l.postSpent()
	}
	return n, failed, err
}

// inspect returns a datagram's payload and sender, or no sender if it is dropped.
func (l *Link) inspect(wc *verbs.WC, buffer []byte, now time.Duration) ([]byte, netip.AddrPort) {
	if wc.Status != verbs.Success {
		if wc.Status != verbs.Flushed {
			l.counters.Failed.Add(1)
		}
		return nil, netip.AddrPort{}
	}
	var grh verbs.GRH
	var err error
	if wc.Flags&verbs.WCHasGRH != 0 || l.roce {
		grh, err = verbs.ParseGRH(buffer)
	}
	hasPorts := wc.Flags&verbs.WCHasImm != 0 && !l.cfg.NoPorts
	fromPort, toPort := uint16(wc.Imm>>16), uint16(wc.Imm)
	if !hasPorts {
		fromPort = 0
	}
	to, ours := grh.Dst.Addr(), l.local
	wanted := !l.roce || ours.Addr().IsUnspecified() || to == ours.Addr().WithZone("")
	if to.IsMulticast() {
		ours, wanted = l.group.addr, grh.Dst == l.group.gid
	}
	switch {
	case err != nil || wc.Len < verbs.GRHSize || int(wc.Len) > len(buffer) || !wanted || hasPorts && toPort != ours.Port():
		l.counters.Strays.Add(1)
	case to.IsMulticast() && wc.SrcQPN == l.qp.Num() && grh.Src == l.group.source:
		l.counters.Looped.Add(1)
	default:
		from := origin{l.node(grh.Src, wc.SLID), wc.SrcQPN}
		return buffer[verbs.GRHSize:wc.Len:wc.Len], l.learn(from, fromPort, wc, buffer, now)
	}
	return nil, netip.AddrPort{}
}
