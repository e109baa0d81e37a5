package sim

import (
	"bytes"
	"fmt"
	"time"

	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/link"
)

// poison fills memory that has been freed.
const poison = 0xdb

// A medium is what differs between the links. Its methods are called with the world's lock held.
type medium interface {
	poll()
	sent()
	consumed(urgent bool)
	watch()
	shut(link.End)
	confirmed() uint64
	stopping() // this end is about to stop
	fail()     // the link fails, if it can
	died()     // this end's process exits
}

// A driver is one end of a lane, and implements link.Driver. Each end has memory
// of its own, also on shm, so that a process that has exited can reach nobody.
type driver struct {
	w      *world
	end    *end
	peer   *driver
	id     int
	medium medium
	lane   *link.Lane

	memory   [2]ring.Memory
	inbound  *ring.Writer // the link's side of the receive ring
	outbound *ring.Reader // and of the send ring
	taken    uint64       // of the send ring, by the link

	changed   func()
	peerEnd   link.End
	marker    link.End
	delivered bool
	broken    error // why it has stopped, or nil
	wakes     [2]int

	stopCalled, freed bool
	lent              [2][]byte // kept at Free, and not yet released
	callbacks         int       // counts up to 0
}

func (w *world) newLane(kind link.Kind) (pair [2]*driver) {
	w.tally.lanes++
	size := w.ring << w.rand.IntN(2)
	for i := range pair {
		d := &driver{w: w, end: w.ends[i], id: len(w.drivers)/2 + 1}
		for direction := range d.memory {
			d.memory[direction] = must(ring.Heap(size))
		}
		in, out := d.memory[link.In], d.memory[link.Out]
		d.inbound, d.outbound = must(ring.NewWriter(in)), must(ring.NewReader(out))
		d.lane = &link.Lane{
			Route: link.Route{Kind: kind, Ring: size}, Chunk: size / pick(w, 2, 8),
			Receive: must(ring.NewReader(in)), Send: must(ring.NewWriter(out)),
		}
		if kind == link.SHM {
			m := &shm{driver: d}
			d.medium, d.lane.Driver = m, m
		} else {
			d.medium, d.lane.Driver, w.usedRDMA = &rdma{driver: d}, d, true
		}
		pair[i] = d
	}
	pair[0].peer, pair[1].peer = pair[1], pair[0]
	w.drivers = append(w.drivers, pair[:]...)
	return pair
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (d *driver) String() string {
	return fmt.Sprintf("lane %d (%s)", d.id, [...]string{link.SHM: "shm", link.RDMA: "rdma"}[d.lane.Kind])
}

// call runs the body of a method that must not be called after Free.
func (d *driver) call(name string, f func()) {
	d.w.enter()
	defer d.w.leave()
	if d.freed {
		d.w.failf("%s calls %s on %v after Free", d.end.name, name, d)
		return
	}
	f()
}

// published returns the bytes of the send ring that the link has not yet taken.
func (d *driver) published() (p []byte) {
	m := d.memory[link.Out]
	for end := d.lane.Send.Published(); d.taken < end; d.taken++ {
		p = append(p, m.Data[d.taken%uint64(m.Size)])
	}
	return p
}

func (d *driver) receive(p []byte) {
	if _, err := d.inbound.Write(p); err != nil {
		d.w.failf("%v overruns the ring of %s: %v", d, d.end.name, err)
	}
	d.w.tally.laneBytes += len(p)
}

// credit frees the send ring up to a position.
func (d *driver) credit(position uint64) {
	if err := d.outbound.Discard(int(position - d.outbound.Position())); err != nil {
		d.w.failf("%s gets an impossible credit on %v: %v", d.end.name, d, err)
	}
}

func (d *driver) head() uint64 {
	head, _ := d.inbound.Cursors()
	return head
}

// report calls the stream, soon.
func (d *driver) report() {
	if f := d.changed; f != nil {
		time.AfterFunc(d.w.hop(), f)
	}
}

func (d *driver) wakeAll() {
	d.wakes[link.In]++
	d.wakes[link.Out]++
}

func (d *driver) stop() {
	if d.broken == nil {
		d.medium.stopping()
		d.broken = errInjected
		d.peerEnd |= link.Broken
		d.wakeAll()
	}
}

func (d *driver) Start(changed func()) {
	d.call("Start", func() {
		d.changed = changed
		d.report()
	})
}

func (d *driver) PeerReady() (ready bool) {
	// A queue pair can take writes before its stream has it.
	d.call("PeerReady", func() { ready = d.peer.changed != nil || d.lane.Kind == link.RDMA && d.id%2 == 1 })
	return ready
}

func (d *driver) Poll() {
	d.call("Poll", func() {
		if !d.w.oneIn(8) { // a driver may leave the work to another caller
			d.medium.poll()
		}
	})
}

func (d *driver) Sent()     { d.call("Sent", d.medium.sent) }
func (d *driver) Consumed() { d.call("Consumed", func() { d.medium.consumed(false) }) }
func (d *driver) Hurry()    { d.call("Hurry", func() { d.medium.consumed(true) }) }
func (d *driver) Watch()    { d.call("Watch", d.medium.watch) }

type waiter struct{ link.Condition }

func (w waiter) Wait() bool { return w.Ready() }
func (waiter) HangBack()    {}

func (*driver) Waiter(c link.Condition) link.Waiter { return waiter{c} }

func (d *driver) Sleep(direction link.Direction, c link.Condition) {
	var wakes int
	d.call("Sleep", func() {
		wakes = d.wakes[direction]
		d.medium.poll()
		d.medium.consumed(direction == link.In)
	})
	if c.Ready() {
		return
	}
	d.call("Sleep", func() {
		for d.wakes[direction] == wakes {
			d.w.changed.Wait()
		}
	})
}

func (d *driver) Interrupt(direction link.Direction) {
	d.w.enter()
	defer d.w.leave()
	d.wakes[direction]++
}

func (d *driver) Peer() (end link.End) {
	d.call("Peer", func() { end = d.peerEnd })
	return end
}

func (d *driver) Err() error {
	d.w.enter()
	defer d.w.leave()
	return d.broken
}

func (d *driver) Shut(end link.End) {
	d.call("Shut", func() {
		if d.marker&(link.Closed|link.Leaving) != 0 {
			d.w.failf("%s sends marker %#x on %v after its last, %#x", d.end.name, end, d, d.marker)
		}
		d.end.logf("sends marker %#x on %v", end, d)
		d.marker, d.delivered = end, false
		d.medium.shut(end)
	})
}

func (d *driver) Delivered() (delivered bool) {
	d.call("Delivered", func() { delivered = d.delivered })
	return delivered
}

func (d *driver) Confirmed() (position uint64) {
	d.call("Confirmed", func() {
		if !d.stopCalled && !d.delivered && d.marker == link.Finished {
			d.w.failf("%s calls Confirmed on %v too early", d.end.name, d)
		}
		if position = d.medium.confirmed(); position < d.lane.Send.Published() && !d.delivered {
			d.w.tally.resends++
		}
		d.end.logf("finds %d of %d confirmed on %v", position, d.lane.Send.Published(), d)
	})
	return position
}

func (d *driver) Stop(released func()) {
	d.w.enter()
	defer d.w.leave()
	if !d.stopCalled {
		d.end.logf("stops %v", d)
		d.stopCalled = true
		d.stop()
		time.AfterFunc(d.w.hop(), released)
	}
}

func (*driver) Locked() int { return 0 }

func (d *driver) Free(lent [2][]byte) (release [2]func()) {
	d.call("Free", func() {
		if !d.stopCalled {
			d.w.failf("%s frees %v before Stop", d.end.name, d)
		}
		d.freed = true
		for direction, m := range d.memory {
			kept := bytes.Clone(lent[direction])
			spoil(m.Data)
			spoil(m.Cursors)
			if copy(lent[direction], kept) == 0 {
				continue
			}
			d.w.tally.loans++
			d.lent[direction] = lent[direction]
			release[direction] = func() {
				d.w.enter()
				defer d.w.leave()
				spoil(lent[direction])
				d.lent[direction] = nil
			}
		}
	})
	return release
}

func spoil(b []byte) {
	for i := range b {
		b[i] = poison
	}
}

func (d *driver) checkEnd() {
	switch {
	case !d.freed || d.callbacks != 0:
		d.w.failf("%s has leaked %v", d.end.name, d)
	case d.lent[link.In] != nil || d.lent[link.Out] != nil:
		d.w.failf("%s has leaked a loan of %v", d.end.name, d)
	}
	for _, m := range d.memory {
		for _, b := range [][]byte{m.Data, m.Cursors} {
			if d.changed != nil && bytes.Count(b, []byte{poison}) != len(b) {
				d.w.failf("%s has written to %v after Free", d.end.name, d)
			}
		}
	}
}
