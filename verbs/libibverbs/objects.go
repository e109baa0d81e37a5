//go:build linux

package libibverbs

import (
	"encoding/binary"
	"io"
	"math/bits"
	"runtime"
	"sync"

	"github.com/ringlane/ringlane/verbs/provider"
)

type pd struct {
	object
	ops *ibvContextOps
	// handles is held shared by UD posts, which read address handles, and
	// exclusively to free one.
	handles sync.RWMutex
}

func (c *context) AllocPD() (provider.PD, error) {
	o, err := c.newObject(c.allocPD, c.deallocPD)
	return &pd{object: o, ops: c.ops}, err
}

type mr struct{ object }

func (p *pd) RegisterMR(buf []byte, access provider.Access) (provider.MR, error) {
	addr := ref(&buf[0])
	o, err := p.newObject(p.regMR, p.deregMR, addr, uintptr(len(buf)), addr, uintptr(access))
	return &mr{o}, err
}

func (m *mr) Keys() (lkey, rkey uint32) { return at[ibvMr](m.ptr).lkey, at[ibvMr](m.ptr).rkey }

type ah struct {
	object
	pd *pd
}

func toC(a *provider.AHAttr) ibvAhAttr {
	return ibvAhAttr{
		grh:  ibvGlobalRoute{dgid: a.DGID, flowLabel: a.FlowLabel, sgidIndex: a.SGIDIndex, hopLimit: a.HopLimit, trafficClass: a.TrafficClass},
		dlid: a.DLID, sl: a.SL, srcPathBits: a.PathBits, staticRate: a.StaticRate, isGlobal: cBool[uint8](a.Global), portNum: a.Port,
	}
}

func fromC(a *ibvAhAttr) provider.AHAttr {
	return provider.AHAttr{
		DGID: a.grh.dgid, FlowLabel: a.grh.flowLabel, SGIDIndex: a.grh.sgidIndex, HopLimit: a.grh.hopLimit, TrafficClass: a.grh.trafficClass,
		DLID: a.dlid, SL: a.sl, PathBits: a.srcPathBits, StaticRate: a.staticRate, Global: a.isGlobal != 0, Port: a.portNum,
	}
}

func cBool[T uint8 | uint32 | uintptr](b bool) T {
	if b {
		return 1
	}
	return 0
}

func (p *pd) CreateAH(cfg provider.AHConfig, av *provider.AV) (io.Closer, error) {
	attr := toC(&cfg.Attr)
	defer runtime.KeepAlive(&attr)
	o, err := p.newObject(p.createAH, p.destroyAH, ref(&attr))
	binary.NativeEndian.PutUint64(av.Data[:], uint64(o.ptr))
	return &ah{o, p}, err
}

func (a *ah) Close() error {
	a.pd.handles.Lock()
	defer a.pd.handles.Unlock()
	return a.object.Close()
}

type cq struct {
	object
	poll, notify fastCall
	wcs          [32]ibvWc
}

func (c *context) CreateCQ(cfg provider.CQConfig) (provider.CQ, error) {
	var events cptr
	if ch, ok := cfg.Channel.(*channel); ok {
		events = ch.object.ptr
	}
	vector := cfg.Vector % c.vectors()
	o, err := c.newObject(c.createCQ, c.destroyCQ, uintptr(cfg.Entries), uintptr(cfg.Token), events, uintptr(vector))
	return &cq{object: o, poll: fastCall{f: function(c.ops.pollCq)}, notify: fastCall{f: function(c.ops.reqNotifyCq)}}, err
}

func (c *cq) Cap() int  { return int(at[ibvCq](c.ptr).cqe) }
func (c *cq) Notified() {}

func (c *cq) Arm(solicitedOnly bool) error {
	return errnoOf(c.notify.call(c.ptr, cBool[uintptr](solicitedOnly), 0))
}

func (c *cq) Poll(wcs []provider.WC) (n int, err error) {
	for n < len(wcs) {
		want := min(len(wcs)-n, len(c.wcs))
		result := c.poll.call(c.ptr, uintptr(want), ref(&c.wcs[0]))
		got := int(int32(result))
		if got < 0 {
			return n, errnoOf(result)
		}
		for i := range got {
			w := &c.wcs[i]
			wcs[n+i] = provider.WC{
				ID: w.wrId, Status: provider.Status(w.status), Op: provider.WCOp(w.opcode), VendorErr: w.vendorErr,
				Len: w.byteLen, Imm: bits.ReverseBytes32(w.immData), QPN: w.qpNum, SrcQPN: w.srcQp,
				Flags:     provider.WCFlags(w.wcFlags) & (provider.WCHasGRH | provider.WCHasImm),
				PKeyIndex: w.pkeyIndex, SLID: w.slid, SL: w.sl, PathBits: w.dlidPathBits,
			}
		}
		if n += got; got < want {
			break
		}
	}
	return n, nil
}

type srq struct {
	object
	recvQueue
	maxWR int
}

func (p *pd) CreateSRQ(cfg provider.SRQConfig) (provider.SRQ, error) {
	init := ibvSrqInitAttr{srqContext: uint64(cfg.Token), attr: ibvSrqAttr{maxWr: uint32(cfg.MaxWR), maxSge: uint32(cfg.MaxSGE)}}
	o, err := p.newObject(p.createSRQ, p.destroySRQ, ref(&init))
	return &srq{o, newRecvQueue(p.ops.postSrqRecv, o.ptr, int(init.attr.maxSge)), int(init.attr.maxWr)}, err
}

func (s *srq) Cap() (maxWR, maxSGE int) { return s.maxWR, s.maxSGE }

func (s *srq) SetLimit(limit int) error {
	attr := ibvSrqAttr{srqLimit: uint32(limit)}
	defer runtime.KeepAlive(&attr)
	return s.do(s.modifySRQ, s.ptr, ref(&attr), ibvSrqLimit)
}

func (s *srq) Limit() (int, error) {
	var attr ibvSrqAttr
	err := s.do(s.querySRQ, s.ptr, ref(&attr))
	return int(attr.srqLimit), err
}

type qp struct {
	object
	sendQueue
	recvQueue
}

func (p *pd) CreateQP(cfg provider.QPConfig) (provider.QP, error) {
	init := ibvQpInitAttr{
		qpContext: uint64(cfg.Token), sendCq: cfg.SendCQ.(*cq).ptr, recvCq: cfg.RecvCQ.(*cq).ptr,
		qpType: uint32(cfg.Type), sqSigAll: cBool[uint32](cfg.SignalAll),
		cap: ibvQpCap{
			maxSendWr: uint32(cfg.Cap.MaxSendWR), maxRecvWr: uint32(cfg.Cap.MaxRecvWR),
			maxSendSge: uint32(cfg.Cap.MaxSendSGE), maxRecvSge: uint32(cfg.Cap.MaxRecvSGE), maxInlineData: uint32(cfg.Cap.MaxInline),
		},
	}
	if s, ok := cfg.SRQ.(*srq); ok {
		init.srq = s.ptr
	}
	o, err := p.newObject(p.createQP, p.destroyQP, ref(&init))
	size := provider.QPCap{
		MaxSendWR: int(init.cap.maxSendWr), MaxRecvWR: int(init.cap.maxRecvWr),
		MaxSendSGE: int(init.cap.maxSendSge), MaxRecvSGE: int(init.cap.maxRecvSge), MaxInline: int(init.cap.maxInlineData),
	}
	return &qp{o, newSendQueue(p, o.ptr, cfg.Type, size), newRecvQueue(p.ops.postRecv, o.ptr, size.MaxRecvSGE)}, err
}

func (q *qp) Num() uint32         { return at[ibvQp](q.ptr).qpNum }
func (q *qp) Cap() provider.QPCap { return q.size }

func (q *qp) Modify(a *provider.QPAttr, mask provider.QPAttrMask) error {
	attr := ibvQpAttr{
		qpState: uint32(a.State), qpAccessFlags: uint32(a.Access), pkeyIndex: a.PKeyIndex, portNum: a.Port, qkey: a.QKey,
		ahAttr: toC(&a.Path), pathMtu: uint32(a.PathMTU), destQpNum: a.DestQPN, rqPsn: a.RecvPSN, sqPsn: a.SendPSN,
		timeout: a.Timeout, retryCnt: a.RetryCount, rnrRetry: a.RNRRetry, minRnrTimer: a.MinRNRTimer,
		maxRdAtomic: a.InitiatorDepth, maxDestRdAtomic: a.ResponderResources,
	}
	defer runtime.KeepAlive(&attr)
	return q.do(q.modifyQP, q.ptr, ref(&attr), uintptr(mask))
}

func (q *qp) Query() (provider.QPAttr, error) {
	var a ibvQpAttr
	var init ibvQpInitAttr
	defer runtime.KeepAlive(&init)
	err := q.do(q.queryQP, q.ptr, ref(&a), uintptr(provider.AttrAll), ref(&init))
	return provider.QPAttr{
		State: provider.QPState(a.qpState), Access: provider.Access(a.qpAccessFlags), PKeyIndex: a.pkeyIndex, Port: a.portNum, QKey: a.qkey,
		Path: fromC(&a.ahAttr), PathMTU: provider.MTU(a.pathMtu), DestQPN: a.destQpNum, RecvPSN: a.rqPsn, SendPSN: a.sqPsn,
		Timeout: a.timeout, RetryCount: a.retryCnt, RNRRetry: a.rnrRetry, MinRNRTimer: a.minRnrTimer,
		InitiatorDepth: a.maxRdAtomic, ResponderResources: a.maxDestRdAtomic,
	}, err
}

func (q *qp) AttachMulticast(group provider.GID, lid uint16) error {
	defer runtime.KeepAlive(&group)
	return q.do(q.attachMulticast, q.ptr, ref(&group), uintptr(lid))
}

func (q *qp) DetachMulticast(group provider.GID, lid uint16) error {
	defer runtime.KeepAlive(&group)
	return q.unlessGone(q.do(q.detachMulticast, q.ptr, ref(&group), uintptr(lid)))
}
