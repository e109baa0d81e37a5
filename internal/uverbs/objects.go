//go:build linux

package uverbs

import (
	"io"
	"unsafe"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs/provider"
)

// An object is something that the kernel made for a Context.
type object struct {
	ctx    *Context
	Handle uint32
}

func (o *object) handle() uint32 { return o.Handle }

// handleOf returns the handle of a provider's CQ or SRQ, which embeds ours.
func handleOf(o io.Closer) uint32 { return o.(interface{ handle() uint32 }).handle() }

// CloseThen destroys a kernel object and, if that worked, unmaps its queues, of which any may be nil.
func CloseThen(object io.Closer, queues ...kernel.Mapping) error {
	if err := object.Close(); err != nil {
		return err
	}
	for _, q := range queues {
		if q != nil {
			_ = q.Close() // the object is gone, so its Close must not report failure
		}
	}
	return nil
}

// A PD has the RegisterMR and Close of a provider.PD.
type PD struct{ object }

// NewPD sends ALLOC_PD.
func (c *Context) NewPD(drv Driver) (*PD, error) {
	r, err := call[abi.AllocPDResp](c, abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.AllocPD{}, drv)
	if err != nil {
		return nil, err
	}
	return &PD{object{c, r.PDHandle}}, nil
}

// Close sends DEALLOC_PD.
func (pd *PD) Close() error {
	return destroy[none](pd.ctx, abi.IB_USER_VERBS_CMD_DEALLOC_PD, abi.DeallocPD{PDHandle: pd.Handle})
}

type mr struct {
	object
	lkey, rkey uint32
}

// RegisterMR implements provider.PD.
func (pd *PD) RegisterMR(buf []byte, access provider.Access) (provider.MR, error) {
	return pd.NewMR(buf, access, Driver{})
}

// NewMR is RegisterMR for a driver that wants data of its own.
func (pd *PD) NewMR(buf []byte, access provider.Access, drv Driver) (provider.MR, error) {
	addr := uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))) // package verbs keeps buf alive, and off the stack
	r, err := call[abi.RegMRResp](pd.ctx, abi.IB_USER_VERBS_CMD_REG_MR, abi.RegMR{
		Start: addr, HcaVA: addr, Length: uint64(len(buf)), PDHandle: pd.Handle, AccessFlags: uint32(access),
	}, drv)
	if err != nil {
		return nil, err
	}
	return &mr{object{pd.ctx, r.MRHandle}, r.Lkey, r.Rkey}, nil
}

func (m *mr) Keys() (lkey, rkey uint32) { return m.lkey, m.rkey }

func (m *mr) Close() error {
	return destroy[none](m.ctx, abi.IB_USER_VERBS_CMD_DEREG_MR, abi.DeregMR{MRHandle: m.Handle})
}

type ah struct{ object }

// NewAH sends CREATE_AH.
func (pd *PD) NewAH(a provider.AHAttr, drv Driver) (io.Closer, error) {
	r, err := call[abi.CreateAHResp](pd.ctx, abi.IB_USER_VERBS_CMD_CREATE_AH, abi.CreateAH{PDHandle: pd.Handle, Attr: abi.AHAttr{
		GRH:  abi.GlobalRoute{DGID: a.DGID, FlowLabel: a.FlowLabel, SGIDIndex: a.SGIDIndex, HopLimit: a.HopLimit, TrafficClass: a.TrafficClass},
		DLID: a.DLID, SL: a.SL, SrcPathBits: a.PathBits, StaticRate: a.StaticRate, IsGlobal: flag(a.Global), PortNum: a.Port,
	}}, drv)
	if err != nil {
		return nil, err
	}
	return &ah{object{pd.ctx, r.AHHandle}}, nil
}

func (a *ah) Close() error {
	return destroy[none](a.ctx, abi.IB_USER_VERBS_CMD_DESTROY_AH, abi.DestroyAH{AHHandle: a.Handle})
}

func flag(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}

// A CQ has the Cap and Close of a provider.CQ.
type CQ struct {
	object
	entries int
	notify  abi.ReqNotifyCQ
}

// NewCQ sends CREATE_CQ for exactly cfg.Entries, which the provider may have rounded.
func (c *Context) NewCQ(cfg provider.CQConfig, drv Driver) (*CQ, error) {
	req := abi.CreateCQ{UserHandle: uint64(cfg.Token), CQE: uint32(cfg.Entries), CompVector: uint32(cfg.Vector % c.vectors), CompChannel: -1}
	if ch, ok := cfg.Channel.(*channel); ok {
		req.CompChannel = int32(ch.fd)
	}
	r, err := call[abi.CreateCQResp](c, abi.IB_USER_VERBS_CMD_CREATE_CQ, req, drv)
	if err != nil {
		return nil, err
	}
	return &CQ{object: object{c, r.CQHandle}, entries: int(r.CQE)}, nil
}

// Cap returns the size that the kernel reported.
func (cq *CQ) Cap() int { return cq.entries }

// RequestNotify sends REQ_NOTIFY_CQ, for drivers that arm in the kernel. It does not allocate.
func (cq *CQ) RequestNotify(solicitedOnly bool) error {
	cq.notify = abi.ReqNotifyCQ{CQHandle: cq.Handle, SolicitedOnly: uint32(flag(solicitedOnly))}
	return cq.ctx.File.Command(abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, abi.Bytes(&cq.notify), nil, nil, nil)
}

// Close sends DESTROY_CQ.
func (cq *CQ) Close() error {
	return destroy[abi.DestroyCQResp](cq.ctx, abi.IB_USER_VERBS_CMD_DESTROY_CQ, abi.DestroyCQ{CQHandle: cq.Handle})
}

// An SRQ is a provider.SRQ but for PostRecv.
type SRQ struct {
	object
	maxWR, maxSGE int
}

// NewSRQ sends CREATE_SRQ with exactly the sizes in cfg.
func (pd *PD) NewSRQ(cfg provider.SRQConfig, drv Driver) (*SRQ, error) {
	r, err := call[abi.CreateSRQResp](pd.ctx, abi.IB_USER_VERBS_CMD_CREATE_SRQ, abi.CreateSRQ{
		UserHandle: uint64(cfg.Token), PDHandle: pd.Handle, MaxWR: uint32(cfg.MaxWR), MaxSGE: uint32(cfg.MaxSGE),
	}, drv)
	if err != nil {
		return nil, err
	}
	return &SRQ{object{pd.ctx, r.SRQHandle}, int(r.MaxWR), int(r.MaxSGE)}, nil
}

// Cap returns the sizes that the kernel reported.
func (s *SRQ) Cap() (maxWR, maxSGE int) { return s.maxWR, s.maxSGE }

// SetLimit implements provider.SRQ.
func (s *SRQ) SetLimit(limit int) error { return s.ModifyLimit(limit, Driver{}) }

// ModifyLimit is SetLimit for a driver that wants data of its own.
func (s *SRQ) ModifyLimit(limit int, drv Driver) error {
	const attrLimit = 1 << 1 // IB_SRQ_LIMIT, which the uapi headers lack
	_, err := call[none](s.ctx, abi.IB_USER_VERBS_CMD_MODIFY_SRQ, abi.ModifySRQ{SRQHandle: s.Handle, AttrMask: attrLimit, SRQLimit: uint32(limit)}, drv)
	return err
}

// Limit implements provider.SRQ.
func (s *SRQ) Limit() (int, error) {
	r, err := call[abi.QuerySRQResp](s.ctx, abi.IB_USER_VERBS_CMD_QUERY_SRQ, abi.QuerySRQ{SRQHandle: s.Handle}, Driver{})
	return int(r.SRQLimit), err
}

// Close sends DESTROY_SRQ.
func (s *SRQ) Close() error {
	return destroy[abi.DestroySRQResp](s.ctx, abi.IB_USER_VERBS_CMD_DESTROY_SRQ, abi.DestroySRQ{SRQHandle: s.Handle})
}
