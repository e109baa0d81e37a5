//go:build linux

package conformance

import (
	"context"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

// expectNoEvent waits briefly. A slow device can make it miss a fault, never invent one.
func (r *rig) expectNoEvent(what string, ch *verbs.CompChannel) {
	ctx, cancel := context.WithTimeout(r.ctx, 20*time.Millisecond)
	defer cancel()
	_, err := ch.Wait(ctx)
	r.refused("waiting for an event "+what, err, context.DeadlineExceeded)
}

// deliver sends an empty message that makes a completion at the receiver.
func deliver(from, to *end, flags verbs.SendFlags) {
	to.recv(0)
	from.do(verbs.SendWR{Op: verbs.OpSend, Flags: flags}, verbs.WCSend)
}

func checkCompletionEvents(r *rig) {
	ch, err := r.device.CreateCompChannel()
	r.own(ch, err)
	var senders, receivers [2]*end
	for i := range senders {
		senders[i], receivers[i] = r.end(options{}), r.end(options{channel: ch})
		connect(senders[i], receivers[i])
	}
	var wcs [1]verbs.WC
	for round := range 10 { // more than the four values of a ConnectX arming sequence number, each
		a, b := senders[round%2], receivers[round%2]
		r.must(b.cq.Arm())
		deliver(a, b, 0)
		r.expectEvent(ch, b.cq)
		n, err := b.cq.Poll(wcs[:])
		r.must(err)
		r.require(n == 1 && b.cq.UserData() == b, "an event came without its completion or user data")
	}
	deliver(senders[0], receivers[0], 0)
	r.expectNoEvent("of a CQ that was not armed again", ch)

	// The event of a CQ that is closed before it is read must vanish.
	b := receivers[1]
	r.must(b.cq.Arm())
	deliver(senders[1], b, 0)
	r.must(b.qp.Close())
	r.must(b.cq.Close())
	r.expectNoEvent("of a closed CQ", ch)
}

func checkSolicitedEvents(r *rig) {
	a, b := r.pair(options{})
	r.must(b.cq.ArmSolicited())
	deliver(a, b, 0)
	r.expectNoEvent("of an unsolicited message", b.channel)
	deliver(a, b, verbs.Solicited)
	r.expectEvent(b.channel, b.cq)
}

func checkSRQ(r *rig) {
	r.need(r.device.Attr().MaxSRQ > 0, "shared receive queues")
	events := r.device.Subscribe()
	r.own(events, nil)
	pd := r.newPD()
	mr := r.newMR(pd, 4096, verbs.LocalWrite)
	srq, err := pd.CreateSRQ(verbs.SRQConfig{MaxWR: 8, UserData: r})
	r.own(srq, err)
	var senders, receivers [2]*end
	for i := range senders {
		senders[i], receivers[i] = r.end(options{}), r.end(options{pd: pd, srq: srq})
		connect(senders[i], receivers[i])
	}
	_, err = receivers[0].qp.PostRecv([]verbs.RecvWR{{}})
	r.refused("a receive on a queue pair with an SRQ", err, verbs.ErrInvalid)
	r.refused("closing an SRQ in use", srq.Close(), verbs.ErrInUse)

	for round := range 5 { // enough to reuse every slot
		for id := range 8 {
			_, err := srq.PostRecv([]verbs.RecvWR{{ID: uint64(id), SGL: []verbs.SGE{mr.SGE(id*16, 16)}}})
			r.must(err)
		}
		if round == 0 {
			r.must(srq.SetLimit(4))
			limit, err := srq.Limit()
			r.must(err)
			r.equal("the SRQ's limit", uint32(limit), 4)
		}
		for id := range 8 {
			want := senders[id%2].fill(0, 16)
			senders[id%2].do(verbs.SendWR{Op: verbs.OpSend, SGL: senders[id%2].sgl(0, 16)}, verbs.WCSend)
			receivers[id%2].expect(uint64(id), verbs.WCRecv)
			r.sameBytes("a receive from an SRQ", mr.Bytes()[id*16:][:16], want)
		}
	}
	for {
		e, err := events.Next(r.ctx)
		r.require(err == nil, "no SRQ limit event: %w", err)
		if e.SRQ == srq {
			r.require(e.Kind == verbs.EventSRQLimit && e.UserData == r, "the SRQ's event is %v, or lacks its user data", e.Kind)
			break
		}
	}
	capacity, _ := srq.Cap()
	n, err := srq.PostRecv(make([]verbs.RecvWR, 4*capacity))
	r.refused("overfilling an SRQ", err, verbs.ErrQueueFull)
	r.require(n >= capacity, "the SRQ took %d requests, not its %d", n, capacity)
}
