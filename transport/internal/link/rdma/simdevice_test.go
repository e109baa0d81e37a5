//go:build linux

package rdma

import (
	"bytes"
	"fmt"

	"github.com/ringlane/ringlane/verbs"
)

// A simDevice is one side's queues. Requests execute in order but at any later
// time, reading the send ring only then, and the two kinds of completion reach
// the queue with independent delays. Whatever a card would refuse is a fault.
type simDevice struct {
	world          *world
	peer           *simDevice
	send, receive  []byte // the rings
	slots, entries int

	wire         []verbs.SendWR
	acks, inward []verbs.WC // on their way to the queue
	queue        []verbs.WC
	busySlots    []uint64
	receives     int
	armed, event bool
}

func (d *simDevice) PostSend(wrs []verbs.SendWR) (int, error) {
	for i, wr := range wrs {
		if len(d.busySlots) == d.slots {
			return i, verbs.ErrQueueFull
		}
		wr.Inline, wr.SGL = bytes.Clone(wr.Inline), append([]verbs.SGE(nil), wr.SGL...)
		d.wire, d.busySlots = append(d.wire, wr), append(d.busySlots, wr.ID)
	}
	return len(wrs), nil
}

func (d *simDevice) PostRecv(wrs []verbs.RecvWR) (int, error) {
	d.receives += len(wrs)
	return len(wrs), nil
}

func (d *simDevice) Arm() error {
	d.world.interleave(d)
	d.armed = true
	return nil
}

func (d *simDevice) Poll(wcs []verbs.WC) (int, error) {
	d.world.interleave(d)
	n := copy(wcs, d.queue)
	d.queue = d.queue[n:]
	for _, wc := range wcs[:n] {
		for freed := wc.Op == verbs.WCRecvImm; !freed; d.busySlots = d.busySlots[1:] {
			freed = d.busySlots[0] == wc.ID
		}
	}
	return n, nil
}

func (d *simDevice) execute() {
	wr := d.wire[0]
	d.wire = d.wire[1:]
	payload := wr.Inline
	for _, e := range wr.SGL {
		payload = d.send[e.Addr:][:e.Length]
	}
	if copy(d.peer.receive[wr.RemoteAddr:], payload) < len(payload) {
		d.world.fail("a write ran past the peer's ring")
	}
	if wr.Op == verbs.OpWriteImm {
		if d.peer.receives--; d.peer.receives < 0 {
			d.world.fail("receiver not ready")
		}
		d.peer.inward = append(d.peer.inward, verbs.WC{Op: verbs.WCRecvImm, Imm: wr.Imm, Len: uint32(len(payload))})
	}
	if wr.Flags&verbs.Signaled != 0 {
		d.acks = append(d.acks, verbs.WC{Op: verbs.WCWrite, ID: wr.ID})
	}
}

func (d *simDevice) complete(from *[]verbs.WC) {
	d.queue, *from = append(d.queue, (*from)[0]), (*from)[1:]
	if len(d.queue) > d.entries {
		d.world.fail(fmt.Sprint("more than ", d.entries, " completions"))
	}
	d.event, d.armed = d.event || d.armed, false
}

// moves returns what the device can do next.
func (d *simDevice) moves() []move {
	return []move{
		{func() bool { return len(d.wire) > 0 }, d.execute},
		{func() bool { return len(d.acks) > 0 }, func() { d.complete(&d.acks) }},
		{func() bool { return len(d.inward) > 0 }, func() { d.complete(&d.inward) }},
	}
}
