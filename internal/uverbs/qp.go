//go:build linux

package uverbs

import (
	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A QP is a provider.QP but for PostSend and PostRecv.
type QP struct {
	object
	num uint32
	cap provider.QPCap
}

// NewQP sends CREATE_QP with exactly the sizes in cfg. Its CQs and SRQ must embed this package's.
func (pd *PD) NewQP(cfg provider.QPConfig, drv Driver) (*QP, error) {
	req := abi.CreateQP{
		UserHandle: uint64(cfg.Token), PDHandle: pd.Handle, QPType: uint8(cfg.Type), SQSigAll: flag(cfg.SignalAll),
		SendCQHandle: handleOf(cfg.SendCQ), RecvCQHandle: handleOf(cfg.RecvCQ),
		MaxSendWR: uint32(cfg.Cap.MaxSendWR), MaxRecvWR: uint32(cfg.Cap.MaxRecvWR),
		MaxSendSGE: uint32(cfg.Cap.MaxSendSGE), MaxRecvSGE: uint32(cfg.Cap.MaxRecvSGE), MaxInlineData: uint32(cfg.Cap.MaxInline),
	}
	if cfg.SRQ != nil {
		req.IsSRQ, req.SRQHandle = 1, handleOf(cfg.SRQ)
	}
	r, err := call[abi.CreateQPResp](pd.ctx, abi.IB_USER_VERBS_CMD_CREATE_QP, req, drv)
	if err != nil {
		return nil, err
	}
	return &QP{object{pd.ctx, r.QPHandle}, r.QPN, provider.QPCap{
		MaxSendWR: int(r.MaxSendWR), MaxRecvWR: int(r.MaxRecvWR),
		MaxSendSGE: int(r.MaxSendSGE), MaxRecvSGE: int(r.MaxRecvSGE), MaxInline: int(r.MaxInlineData),
	}}, nil
}

// Num implements provider.QP.
func (qp *QP) Num() uint32 { return qp.num }

// Cap returns the sizes that the kernel reported.
func (qp *QP) Cap() provider.QPCap { return qp.cap }

// Modify implements provider.QP.
func (qp *QP) Modify(a *provider.QPAttr, mask provider.QPAttrMask) error {
	p := &a.Path
	return send[none](qp.ctx, abi.IB_USER_VERBS_CMD_MODIFY_QP, abi.ModifyQP{
		QPHandle: qp.Handle, AttrMask: uint32(mask),
		Dest: abi.QPDest{
			DGID: p.DGID, FlowLabel: p.FlowLabel, DLID: p.DLID, SGIDIndex: p.SGIDIndex, HopLimit: p.HopLimit, TrafficClass: p.TrafficClass,
			SL: p.SL, SrcPathBits: p.PathBits, StaticRate: p.StaticRate, IsGlobal: flag(p.Global), PortNum: p.Port,
		},
		QPState: uint8(a.State), QPAccessFlags: uint32(a.Access), PkeyIndex: a.PKeyIndex, PortNum: a.Port, Qkey: a.QKey,
		PathMTU: uint8(a.PathMTU), Timeout: a.Timeout, RetryCnt: a.RetryCount, RNRRetry: a.RNRRetry, MinRNRTimer: a.MinRNRTimer,
		RQPSN: a.RecvPSN, SQPSN: a.SendPSN, DestQPNum: a.DestQPN,
		MaxRDAtomic: a.InitiatorDepth, MaxDestRDAtomic: a.ResponderResources,
	})
}

// Query implements provider.QP.
func (qp *QP) Query() (provider.QPAttr, error) {
	req := abi.QueryQP{QPHandle: qp.Handle, AttrMask: uint32(provider.AttrAll)}
	r, err := call[abi.QueryQPResp](qp.ctx, abi.IB_USER_VERBS_CMD_QUERY_QP, req, Driver{})
	d := &r.Dest
	return provider.QPAttr{
		Path: provider.AHAttr{
			DGID: d.DGID, FlowLabel: d.FlowLabel, DLID: d.DLID, SGIDIndex: d.SGIDIndex, HopLimit: d.HopLimit, TrafficClass: d.TrafficClass,
			SL: d.SL, PathBits: d.SrcPathBits, StaticRate: d.StaticRate, Global: d.IsGlobal != 0, Port: d.PortNum,
		},
		State: provider.QPState(r.QPState), Access: provider.Access(r.QPAccessFlags), PKeyIndex: r.PkeyIndex, Port: r.PortNum, QKey: r.Qkey,
		PathMTU: provider.MTU(r.PathMTU), Timeout: r.Timeout, RetryCount: r.RetryCnt, RNRRetry: r.RNRRetry, MinRNRTimer: r.MinRNRTimer,
		RecvPSN: r.RQPSN, SendPSN: r.SQPSN, DestQPN: r.DestQPNum,
		InitiatorDepth: r.MaxRDAtomic, ResponderResources: r.MaxDestRDAtomic,
	}, err
}

// AttachMulticast implements provider.QP.
func (qp *QP) AttachMulticast(group provider.GID, lid uint16) error {
	return send[none](qp.ctx, abi.IB_USER_VERBS_CMD_ATTACH_MCAST, abi.AttachMcast{GID: group, QPHandle: qp.Handle, Mlid: lid})
}

// DetachMulticast implements provider.QP.
func (qp *QP) DetachMulticast(group provider.GID, lid uint16) error {
	return destroy[none](qp.ctx, abi.IB_USER_VERBS_CMD_DETACH_MCAST, abi.DetachMcast{GID: group, QPHandle: qp.Handle, Mlid: lid})
}

// Close sends DESTROY_QP.
func (qp *QP) Close() error {
	return destroy[abi.DestroyQPResp](qp.ctx, abi.IB_USER_VERBS_CMD_DESTROY_QP, abi.DestroyQP{QPHandle: qp.Handle})
}
