//go:build linux

package device

import (
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

const (
	localWrite   = abi.IB_UVERBS_ACCESS_LOCAL_WRITE
	remoteWrite  = abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	remoteRead   = abi.IB_UVERBS_ACCESS_REMOTE_READ
	remoteAtomic = abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC
)

// A pd is a protection domain.
type pd struct {
	ctx *context
	users
}

func (ctx *context) allocPD(_ abi.AllocPD, c *call) (abi.AllocPDResp, error) {
	if len(c.out[1]) < 4 {
		return abi.AllocPDResp{}, refuse(unix.EFAULT, "no room for the domain's number")
	}
	native.PutUint32(c.out[1], ctx.dev.number())
	ctx.dev.counts.Live.PDs++
	return abi.AllocPDResp{PDHandle: ctx.objects.add(&pd{ctx: ctx})}, nil
}

func (p *pd) release() { p.ctx.dev.counts.Live.PDs-- }

// An mr is a memory region.
type mr struct {
	pd     *pd
	memory extent
	iova   uint64 // the address that work requests use for its first byte
	access uint32
	key    uint32
	zeros  bool // it was pinned before it was written
	users
}

// registerMR follows ib_uverbs_reg_mr. The caller has tried to fault the pages
// in, which only it can do without touching them, and passes the outcome.
func (ctx *context) registerMR(req abi.RegMR, c *call) (resp abi.RegMRResp, err error) {
	const known = localWrite | remoteWrite | remoteRead | remoteAtomic | abi.IB_UVERBS_ACCESS_MW_BIND |
		abi.IB_UVERBS_ACCESS_ZERO_BASED | abi.IB_UVERBS_ACCESS_HUGETLB | abi.IB_UVERBS_ACCESS_OPTIONAL_RANGE
	switch access := req.AccessFlags; {
	case req.Start%pageSize != req.HcaVA%pageSize:
		return resp, refuse(unix.EINVAL, "the address and its alias differ within a page")
	case access&^known != 0:
		return resp, refuse(unix.EINVAL, "access flags %#x", access)
	case access&(remoteWrite|remoteAtomic) != 0 && access&localWrite == 0:
		return resp, refuse(unix.EINVAL, "remote write access needs local write access")
	}
	p, err := lookup[*pd](ctx, req.PDHandle)
	if err != nil {
		return resp, err
	}
	m := &mr{pd: p, memory: extent{req.Start, req.Length}, iova: req.HcaVA, access: req.AccessFlags}
	if err := ctx.proc.pin(m.memory); err != nil {
		return resp, err
	}
	if c.Args[1] != 0 {
		ctx.proc.unpin(m.memory)
		return resp, refuse(unix.EFAULT, "the pages do not allow access %#x", m.access)
	}
	m.zeros = m.access&localWrite == 0 && ctx.proc.pinsZeroPage(m.memory)
	ctx.dev.counts.Registrations++
	n := ctx.dev.number()
	m.key = n<<8 | n&0xff
	p.users++
	ctx.dev.keys[m.key] = m
	ctx.dev.counts.Live.MRs++
	return abi.RegMRResp{MRHandle: ctx.objects.add(m), Lkey: m.key, Rkey: m.key}, nil
}

func (m *mr) release() {
	ctx := m.pd.ctx
	m.pd.users--
	ctx.proc.unpin(m.memory)
	delete(ctx.dev.keys, m.key)
	ctx.dev.counts.Live.MRs--
}

// translate checks segments against their keys, and returns the memory they
// name. A key must belong to this domain, allow the access and cover the bytes.
func (p *pd) translate(access uint32, segments ...segment) (buffer, bool) {
	dev := p.ctx.dev
	b := buffer{proc: p.ctx.proc}
	for _, s := range segments {
		m := dev.keys[s.key]
		if m == nil || m.pd != p || m.access&access != access {
			dev.tracef("key %#x is unknown, of another domain or without access %#x", s.key, access)
			return b, false
		}
		offset := s.addr - m.iova
		if s.addr < m.iova || offset > m.memory.size || s.size > m.memory.size-offset {
			dev.tracef("key %#x does not cover %d bytes at %#x", s.key, s.size, s.addr)
			return b, false
		}
		b.zeros = b.zeros || m.zeros
		b.extents = append(b.extents, extent{m.memory.addr + offset, s.size})
	}
	return b, true
}

// An ah is an address handle. The card never sees one: creating it only tells
// software the Ethernet address to put in its work requests.
type ah struct {
	pd *pd
	users
}

func (ctx *context) createAH(req abi.CreateAH, c *call) (resp abi.CreateAHResp, err error) {
	p, err := lookup[*pd](ctx, req.PDHandle)
	if err != nil {
		return resp, err
	}
	a := req.Attr
	if err := ctx.card.checkRoute(a.PortNum, a.IsGlobal, a.GRH.SGIDIndex, a.GRH.DGID); err != nil {
		return resp, err
	}
	driver := abi.MLX5CreateAHResp{ResponseLength: 10, DMAC: macOf(addrOfGID(a.GRH.DGID))}
	if len(c.out[1]) < int(driver.ResponseLength) {
		return resp, refuse(unix.EINVAL, "no room for the Ethernet address")
	}
	copy(c.out[1], abi.Bytes(&driver))
	p.users++
	ctx.dev.counts.Live.AHs++
	ctx.dev.counts.AddressHandles++
	return abi.CreateAHResp{AHHandle: ctx.objects.add(&ah{pd: p})}, nil
}

func (a *ah) release() {
	a.pd.users--
	a.pd.ctx.dev.counts.Live.AHs--
}
