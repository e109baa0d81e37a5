//go:build linux

package rdma

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/ringlane/ringlane/verbs"
)

// simNotesKey is the local key of a simulated device's notes; that of its send ring is 0.
const simNotesKey = 1

// A simDevice is one side's queues. Requests execute in order but at any later
// time, reading their memory only then, and the two kinds of completion reach
// the queue with independent delays. Whatever a card would refuse is a fault.
type simDevice struct {
	world          *world
	peer           *simDevice
	send, receive  []byte // the rings
	notes          []byte // nil if the device has immediate data
	slots, entries int
	// local makes all but reads complete when they leave, which is before
	// they arrive, and can be before an earlier read completes.
	local bool

	unsent       []verbs.SendWR
	wire         []verbs.SendWR // with their payload inline
	acks, inward []verbs.WC     // on their way to the queue
	queue        []verbs.WC
	busySlots    []uint64
	receives     []verbs.RecvWR
	armed, event bool
	failed       bool
	flushing     bool // the first poll after a failure comes too early
}

func (d *simDevice) PostSend(wrs []verbs.SendWR) (int, error) {
	for i, wr := range wrs {
		if len(d.busySlots) == d.slots {
			return i, verbs.ErrQueueFull
		}
		wr.Inline, wr.SGL = bytes.Clone(wr.Inline), slices.Clone(wr.SGL)
		d.unsent, d.busySlots = append(d.unsent, wr), append(d.busySlots, wr.ID)
	}
	return len(wrs), nil
}

func (d *simDevice) PostRecv(wrs []verbs.RecvWR) (int, error) {
	d.receives = append(d.receives, wrs...)
	return len(wrs), nil
}

// Modify fails the queue pair. What it has taken until then still completes.
func (d *simDevice) Modify(verbs.QPAttr, verbs.QPAttrMask) error {
	for d.peer.mayArrive() && d.world.pick(2) == 0 {
		d.peer.arrive()
	}
	d.failed, d.flushing, d.unsent = true, true, nil
	d.inward = append(d.inward, verbs.WC{ID: receiveID, Status: verbs.Flushed})
	return nil
}

func (d *simDevice) Arm() error {
	d.world.interleave(d)
	d.armed = true
	return nil
}

func (d *simDevice) Poll(wcs []verbs.WC) (int, error) {
	d.world.interleave(d)
	for d.failed && !d.flushing && len(d.inward) > 0 {
		d.complete(&d.inward)
	}
	d.flushing = false
	n := copy(wcs, d.queue)
	d.queue = d.queue[n:]
	for _, wc := range wcs[:n] {
		for (wc.Op == verbs.WCWrite || wc.Op == verbs.WCRead) && wc.Status == verbs.Success && slices.Contains(d.busySlots, wc.ID) {
			d.busySlots = d.busySlots[1:]
		}
	}
	return n, nil
}

// leave puts the next request on the wire.
func (d *simDevice) leave() {
	wr := d.unsent[0]
	d.unsent = d.unsent[1:]
	for _, e := range wr.SGL {
		memory := d.send
		if e.LKey == simNotesKey {
			memory = d.notes
		}
		wr.Inline = bytes.Clone(memory[e.Addr:][:e.Length])
	}
	d.wire = append(d.wire, wr)
	if d.local && wr.Op != verbs.OpRead {
		d.acknowledge(wr)
	}
	if !d.local && d.mayArrive() {
		d.arrive()
	}
}

func (d *simDevice) mayArrive() bool { return len(d.wire)+len(d.unsent) > 0 && !d.peer.failed }

// arrive takes the next request to the peer.
func (d *simDevice) arrive() {
	if len(d.wire) == 0 {
		d.leave()
		return
	}
	wr, peer := d.wire[0], d.peer
	d.wire = d.wire[1:]
	if !d.local || wr.Op == verbs.OpRead {
		d.acknowledge(wr)
	}
	if wr.Op != verbs.OpSend && copy(peer.receive[wr.RemoteAddr:], wr.Inline) < len(wr.Inline) {
		d.world.fail("a write ran past the peer's ring")
	}
	if wr.Op != verbs.OpWriteImm && wr.Op != verbs.OpSend {
		return
	}
	if len(peer.receives) == 0 || (wr.Op == verbs.OpSend) != (d.notes != nil) {
		d.world.fail("receiver not ready, or not for this operation")
		return
	}
	wc := verbs.WC{ID: peer.receives[0].ID, Op: verbs.WCRecvImm, Imm: wr.Imm, Len: uint32(len(wr.Inline))}
	if wr.Op == verbs.OpSend {
		wc.Op, wc.Imm = verbs.WCRecv, 0
		copy(peer.notes[peer.receives[0].SGL[0].Addr:], wr.Inline)
	}
	peer.inward, peer.receives = append(peer.inward, wc), peer.receives[1:]
}

// acknowledge completes a request, if it is signalled.
func (d *simDevice) acknowledge(wr verbs.SendWR) {
	op := verbs.WCWrite
	if wr.Op == verbs.OpRead {
		op = verbs.WCRead
	}
	if wr.Flags&verbs.Signaled != 0 {
		d.acks = append(d.acks, verbs.WC{Op: op, ID: wr.ID})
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
		{func() bool { return len(d.unsent) > 0 }, d.leave},
		{func() bool { return len(d.wire) > 0 && d.mayArrive() }, d.arrive},
		{func() bool { return len(d.acks) > 0 }, func() { d.complete(&d.acks) }},
		{func() bool { return len(d.inward) > 0 }, func() { d.complete(&d.inward) }},
	}
}
