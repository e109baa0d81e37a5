//go:build linux

package conformance

import (
	"cmp"
	"errors"

	"github.com/ringlane/ringlane/verbs"
)

const (
	allAccess = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
	qkey      = 0x01234567
)

// options describe an end. The zero value is an RC queue pair with room to spare.
type options struct {
	typ           verbs.QPType
	memory, depth int
	entries       int                // of the CQ
	channel       *verbs.CompChannel // nil for one of its own
	pd            *verbs.PD          // likewise
	srq           *verbs.SRQ
	noRNRRetry    bool
	impatient     bool // give up on silence after two seconds, not eight
}

// An end is a queue pair with its own CQ and memory.
type end struct {
	*rig
	options
	cq  *verbs.CQ
	mr  *verbs.MR
	mem []byte
	qp  *verbs.QP
}

func (r *rig) newPD() *verbs.PD {
	pd, err := r.device.AllocPD()
	r.own(pd, err)
	return pd
}

func (r *rig) newMR(pd *verbs.PD, size int, access verbs.Access) *verbs.MR {
	if !r.device.Attr().Atomics {
		access &^= verbs.RemoteAtomic
	}
	mr, err := pd.AllocMR(size, access)
	r.own(mr, err)
	return mr
}

// end returns an end in StateReset.
func (r *rig) end(o options) *end {
	e := &end{rig: r, options: o}
	r.need(!r.iwarp() || o.typ == 0, "unreliable queue pairs")
	var err error
	if e.channel == nil {
		e.channel, err = r.device.CreateCompChannel()
		r.own(e.channel, err)
	}
	if e.pd == nil {
		e.pd = r.newPD()
	}
	if r.loop == (loop{}) {
		r.findLoop(e.pd)
	}
	e.depth = cmp.Or(o.depth, 32)
	e.mr = r.newMR(e.pd, cmp.Or(o.memory, 64<<10), allAccess)
	e.mem = e.mr.Bytes()
	e.cq, err = r.device.CreateCQ(verbs.CQConfig{Entries: cmp.Or(o.entries, 4*e.depth), Channel: e.channel, UserData: e})
	r.own(e.cq, err)
	sges := min(4, r.device.Attr().MaxSGE)
	cfg := verbs.QPConfig{Type: o.typ, SendCQ: e.cq, SRQ: o.srq, UserData: e}
	for _, inline := range []int{maxProbedInline, 128, 96, 64, 32, 0} { // no query gives the limit
		cfg.Cap = verbs.QPCap{MaxSendWR: e.depth, MaxRecvWR: e.depth, MaxSendSGE: sges, MaxRecvSGE: sges, MaxInline: inline}
		if e.qp, err = e.pd.CreateQP(cfg); err == nil || errors.Is(err, verbs.ErrLockedMemory) {
			break
		}
	}
	r.own(e.qp, err)
	return e
}

// pair returns two ends that are ready to send to each other.
func (r *rig) pair(o options) (a, b *end) {
	a, b = r.end(o), r.end(o)
	connect(a, b)
	return a, b
}

func (r *rig) readDepth() uint8 {
	limits := r.device.Attr()
	return uint8(min(4, limits.MaxInitiatorDepth, limits.MaxResponderResources))
}

func (e *end) attrFor(peer *end) verbs.QPAttr {
	const psn = 1<<24 - 8 // wraps within most checks
	depth := e.readDepth()
	attr := verbs.QPAttr{
		Port: e.path.Port, QKey: qkey, Access: verbs.RemoteWrite, Path: e.path, PathMTU: e.mtu, DestQPN: peer.qp.Num(),
		SendPSN: psn, RecvPSN: psn, Timeout: 18, RetryCount: 6, RNRRetry: 7, MinRNRTimer: 12,
		InitiatorDepth: depth, ResponderResources: depth,
	}
	if e.qp.Type() == verbs.RC {
		attr.Access |= verbs.RemoteRead
		if e.device.Attr().Atomics {
			attr.Access |= verbs.RemoteAtomic
		}
	}
	if e.impatient {
		attr.Timeout = 16
	}
	if e.noRNRRetry {
		attr.RNRRetry = 0
	}
	return attr
}

func (e *end) sgl(offset, length int) []verbs.SGE { return []verbs.SGE{e.mr.SGE(offset, length)} }

// fill puts random bytes into the end's memory and returns them.
func (e *end) fill(offset, length int) []byte {
	b := e.random(length)
	copy(e.mem[offset:], b)
	return b
}

// target aims a request at the end's memory.
func (e *end) target(offset int, wr verbs.SendWR) verbs.SendWR {
	wr.RemoteAddr, wr.RKey = e.mr.Addr()+uint64(offset), e.mr.RKey()
	return wr
}

func (e *end) recv(id uint64, sgl ...verbs.SGE) {
	_, err := e.qp.PostRecv([]verbs.RecvWR{{ID: id, SGL: sgl}})
	e.must(err)
}

// post posts one signalled request.
func (e *end) post(wr verbs.SendWR) {
	wr.Flags |= verbs.Signaled
	_, err := e.qp.PostSend([]verbs.SendWR{wr})
	e.must(err)
}

// do posts a request and waits for its success.
func (e *end) do(wr verbs.SendWR, op verbs.WCOp) verbs.WC {
	e.post(wr)
	return e.expect(wr.ID, op)
}

// next waits for a completion. It leaves stray events on the channel.
func (e *end) next() verbs.WC {
	var wcs [1]verbs.WC
	for armed := false; ; armed = !armed {
		n, err := e.cq.Poll(wcs[:])
		e.must(err)
		switch {
		case n == 1:
			e.equal("the completion's queue pair", wcs[0].QPN, e.qp.Num())
			return wcs[0]
		case armed:
			_, err := e.channel.Wait(e.ctx)
			e.require(err == nil, "no completion: %w", err)
		default:
			e.must(e.cq.Arm())
		}
	}
}

func (e *end) expect(id uint64, op verbs.WCOp) verbs.WC {
	wc := e.next()
	e.require(wc.Status == verbs.Success, "%v failed with vendor error %#x: %w", op, wc.VendorErr, wc.Status)
	e.require(wc.ID == id && wc.Op == op, "request %d (%v) completed, not %d (%v)", wc.ID, wc.Op, id, op)
	return wc
}

// expectFailure requires that a request fails in one of the given ways.
func (e *end) expectFailure(what string, id uint64, want ...verbs.Status) {
	wc := e.next()
	for _, s := range want {
		if wc.ID == id && wc.Status == s {
			return
		}
	}
	e.require(false, "%s: request %d ended with %s (vendor error %#x), not request %d with %s",
		what, wc.ID, wc.Status.Name(), wc.VendorErr, id, want[0].Name())
}

func (e *end) expectNothing() {
	var wcs [1]verbs.WC
	n, err := e.cq.Poll(wcs[:])
	e.must(err)
	e.require(n == 0, "an unexpected completion: %+v", wcs[0])
}
