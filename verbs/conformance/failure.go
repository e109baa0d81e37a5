//go:build linux

package conformance

import (
	"io"

	"github.com/ringlane/ringlane/verbs"
)

func checkQueries(r *rig) {
	attr := r.device.Attr()
	r.require(attr.GUID == r.device.Device().GUID, "the GUID is %v, and %v in sysfs", attr.GUID, r.device.Device().GUID)
	r.require(min(attr.Ports, attr.MaxQP, attr.MaxQPWR, attr.MaxSGE, attr.MaxCQE, attr.MaxPD) > 0, "a limit is zero: %+v", attr)
	_, err := r.device.QueryPort(0)
	r.refused("a query of port 0", err, verbs.ErrInvalid)

	a, b := r.pair(options{})
	want := a.attrFor(b)
	got, err := a.qp.Query()
	r.must(err)
	r.require(got.State == verbs.StateRTS, "a connected queue pair is in state %v", got.State)
	// On iWARP the kernel chooses the attributes.
	r.require(r.iwarp() || got.DestQPN == want.DestQPN && got.PathMTU == want.PathMTU &&
		got.InitiatorDepth == want.InitiatorDepth && got.ResponderResources == want.ResponderResources &&
		got.Timeout == want.Timeout && got.RetryCount == want.RetryCount && got.RNRRetry == want.RNRRetry &&
		got.MinRNRTimer == want.MinRNRTimer && (!want.Path.Global || got.Path.DGID == want.Path.DGID),
		"the queue pair reports %+v after it was given %+v", got, want)
	size := a.qp.Cap()
	r.require(min(size.MaxSendWR, size.MaxRecvWR) >= a.depth && a.cq.Cap() >= 4*a.depth, "queues are smaller than asked for: %+v", size)
}

// checkInvalidRequests requires that a bad request ends its batch and harms nothing.
func checkInvalidRequests(r *rig) {
	a, b := r.end(options{}), r.end(options{})
	good := b.target(0, verbs.SendWR{ID: 1, Op: verbs.OpWrite, Flags: verbs.Signaled, SGL: a.sgl(0, 8)})
	_, err := a.qp.PostSend([]verbs.SendWR{good})
	r.refused("a send in RESET", err, verbs.ErrInvalid)
	_, err = a.qp.PostRecv([]verbs.RecvWR{{}})
	r.refused("a receive in RESET", err, verbs.ErrInvalid)
	connect(a, b)

	size := a.qp.Cap()
	for what, bad := range map[string]verbs.SendWR{
		"an unknown operation":       {Op: 99},
		"too many entries":           {SGL: make([]verbs.SGE, size.MaxSendSGE+1)},
		"too much inline data":       {Inline: make([]byte, size.MaxInline+1)},
		"inline data and entries":    {Inline: []byte{1}, SGL: a.sgl(0, 1)},
		"an inline read":             {Op: verbs.OpRead, Inline: []byte{1}},
		"an entry beyond its region": {SGL: a.sgl(len(a.mem)-1, 2)},
		"a short atomic":             {Op: verbs.OpFetchAdd, SGL: a.sgl(0, 4)},
		"an unaligned atomic":        {Op: verbs.OpFetchAdd, SGL: a.sgl(0, 8), RemoteAddr: 4},
	} {
		n, err := a.qp.PostSend([]verbs.SendWR{good, bad, good})
		r.refused("a request with "+what, err, verbs.ErrInvalid)
		r.equal("the number posted before "+what, uint32(n), 1)
		a.expect(1, verbs.WCWrite)
	}
	for what, sgl := range map[string][]verbs.SGE{
		"too many entries":           make([]verbs.SGE, size.MaxRecvSGE+1),
		"an entry beyond its region": a.sgl(-1, 2),
	} {
		n, err := a.qp.PostRecv([]verbs.RecvWR{{}, {SGL: sgl}, {}})
		r.refused("a receive with "+what, err, verbs.ErrInvalid)
		r.equal("the number posted before "+what, uint32(n), 1)
	}
	good.ID = 2
	a.do(good, verbs.WCWrite)
}

func checkRemoteProtection(r *rig) {
	for what, request := range map[string]func(b *end) (*verbs.MR, int){
		"past the region's end": func(b *end) (*verbs.MR, int) { return b.mr, len(b.mem) - 4 },
		"to a read-only region": func(b *end) (*verbs.MR, int) { return r.newMR(b.pd, 64, verbs.RemoteRead), 0 },
		"with another PD's key": func(*end) (*verbs.MR, int) { return r.newMR(r.newPD(), 64, allAccess), 0 },
		"to a closed region": func(b *end) (*verbs.MR, int) {
			r.must(b.mr.Close())
			return b.mr, 0
		},
	} {
		a, b := r.pair(options{memory: 4096, depth: 4})
		mr, offset := request(b)
		wr := verbs.SendWR{ID: 1, Op: verbs.OpWrite, SGL: a.sgl(0, 8), RemoteAddr: mr.Addr() + uint64(offset), RKey: mr.RKey()}
		a.fill(0, 8)
		b.recv(3)
		_, err := a.qp.PostSend([]verbs.SendWR{wr, {ID: 2, Op: verbs.OpSend}}) // failures complete even unsignalled
		r.must(err)
		if r.iwarp() { // a write completes when TCP has taken it, so only the target can tell
			b.expectFailure("the receive after a write "+what, 3, verbs.Flushed)
		} else {
			a.expectFailure("a write "+what, 1, verbs.RemoteAccessError)
			a.expectFailure("the request after a failure", 2, verbs.Flushed)
		}
		r.sameBytes("a refused write", mr.Bytes(), make([]byte, len(mr.Bytes())))
	}
}

func checkLocalProtection(r *rig) {
	a, b := r.pair(options{})
	b.fill(8, 8)
	a.post(b.target(0, verbs.SendWR{ID: 1, Op: verbs.OpWrite, SGL: b.sgl(8, 8)}))
	// Soft-RoCE gives the second status in Linux 6.1, and the third in 6.12.
	a.expectFailure("a write from another PD's region", 1, verbs.LocalProtectionError, verbs.LocalQPError, verbs.Flushed)
	r.sameBytes("a refused write", b.mem[:8], make([]byte, 8))
}

func checkReceiverNotReady(r *rig) {
	r.need(!r.iwarp(), "waiting for a receive to be posted")
	a, _ := r.pair(options{noRNRRetry: true})
	a.post(verbs.SendWR{ID: 1, Op: verbs.OpSend})
	a.expectFailure("a send with no receive and no retry", 1, verbs.RNRRetryExceeded)

	a, b := r.pair(options{})
	a.post(verbs.SendWR{ID: 2, Op: verbs.OpSend})
	b.recv(3)
	a.expect(2, verbs.WCSend)
	b.expect(3, verbs.WCRecv)
}

func checkShortReceive(r *rig) {
	a, b := r.pair(options{})
	a.fill(0, 64)
	b.recv(1, b.mr.SGE(0, 16))
	a.post(verbs.SendWR{ID: 2, Op: verbs.OpSend, SGL: a.sgl(0, 64)})
	// The second status of each is Soft-RoCE's.
	b.expectFailure("a receive that is too short", 1, verbs.LocalLengthError, verbs.LocalQPError)
	if !r.iwarp() { // there the send has completed already
		a.expectFailure("a send that is too long", 2, verbs.RemoteInvalidRequest, verbs.RemoteOperationError)
	}
	r.sameBytes("a refused send", b.mem[16:64], make([]byte, 48))
}

func checkFlushAndReset(r *rig) {
	a, b := r.pair(options{})
	deliver(a, b, 0)
	b.expect(0, verbs.WCRecv)
	for id := range uint64(3) {
		b.recv(id, b.mr.SGE(0, 8))
	}
	r.must(b.qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
	for id := range uint64(3) {
		b.expectFailure("a receive in the error state", id, verbs.Flushed)
	}
	if r.iwarp() { // its queue pairs are not used twice
		return
	}
	for _, e := range []*end{a, b} {
		r.must(e.qp.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState))
	}
	connect(a, b)
	sendAllSizes(a, b)
}

func checkClosingOrder(r *rig) {
	a, _ := r.pair(options{})
	for what, c := range map[string]io.Closer{"PD": a.pd, "CQ": a.cq, "channel": a.channel} {
		r.refused("closing a "+what+" in use", c.Close(), verbs.ErrInUse)
	}
	for _, c := range []io.Closer{a.mr, a.qp, a.cq, a.channel, a.pd} {
		r.must(c.Close())
		r.refused("a second close", c.Close(), verbs.ErrClosed)
	}
	for what, err := range map[string]error{
		"PostSend":   second(a.qp.PostSend(make([]verbs.SendWR, 1))),
		"PostRecv":   second(a.qp.PostRecv(make([]verbs.RecvWR, 1))),
		"Query":      second(a.qp.Query()),
		"Poll":       second(a.cq.Poll(make([]verbs.WC, 1))),
		"Arm":        a.cq.Arm(),
		"Wait":       second(a.channel.Wait(r.ctx)),
		"RegisterMR": second(a.pd.RegisterMR(a.mem, 0)),
		"CreateQP":   second(r.newPD().CreateQP(verbs.QPConfig{SendCQ: a.cq})),
	} {
		r.refused(what+" after Close", err, verbs.ErrClosed)
	}
}

func second[T any](_ T, err error) error { return err }
