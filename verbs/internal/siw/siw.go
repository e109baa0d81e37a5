//go:build linux

// Package siw is the provider for Soft-iWARP, the kernel's software device that
// runs RDMA over TCP. It has RC queue pairs with sends, writes and reads.
//
// The kernel allocates each queue and this package maps it. A batch of sends
// makes one system call, the doorbell. Receives, polls and arming make none.
package siw

import (
	"errors"
	"fmt"
	"io"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

type context struct{ *uverbs.Context }

// Open opens a Soft-iWARP device.
func Open(d provider.Device) (provider.Context, error) {
	if d.ABI != abi.SIW_ABI_VERSION {
		return nil, fmt.Errorf("siw: the kernel driver has ABI version %d, not %d: %w", d.ABI, abi.SIW_ABI_VERSION, errors.ErrUnsupported)
	}
	c, err := uverbs.Open(d, uverbs.Driver{Resp: abi.Bytes(new(abi.SIWUrespAllocCtx))})
	if err != nil {
		return nil, err
	}
	return context{c}, nil
}

type pd struct {
	*uverbs.PD
	file kernel.Verbs
}

func (c context) AllocPD() (provider.PD, error) {
	p, err := c.NewPD(uverbs.Driver{})
	if err != nil {
		return nil, err
	}
	return &pd{p, c.File}, nil
}

func (p *pd) RegisterMR(buf []byte, access provider.Access) (provider.MR, error) {
	return p.NewMR(buf, access, uverbs.Driver{Req: abi.Bytes(new(abi.SIWUreqRegMR)), Resp: abi.Bytes(new(abi.SIWUrespRegMR))})
}

func (p *pd) CreateAH(provider.AHConfig, *provider.AV) (io.Closer, error) {
	return nil, fmt.Errorf("siw: iWARP has no datagrams: %w", errors.ErrUnsupported)
}

type cq struct {
	*uverbs.CQ
	ring ring[abi.SIWCQE]
}

func (c context) CreateCQ(cfg provider.CQConfig) (provider.CQ, error) {
	var resp abi.SIWUrespCreateCQ
	k, err := c.NewCQ(cfg, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	q := &cq{CQ: k}
	if err := q.ring.open(c.File, resp.CQKey, resp.NumCQE, len(abi.Bytes(new(abi.SIWCQCtrl)))); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

var statuses = map[uint16]provider.Status{
	abi.SIW_WC_SUCCESS: provider.Success, abi.SIW_WC_WR_FLUSH_ERR: provider.Flushed,
	abi.SIW_WC_LOC_LEN_ERR: provider.LocalLengthError, abi.SIW_WC_LOC_PROT_ERR: provider.LocalProtectionError,
	abi.SIW_WC_LOC_QP_OP_ERR: provider.LocalQPError, abi.SIW_WC_LOC_ACCESS_ERR: provider.LocalAccessError,
	abi.SIW_WC_BAD_RESP_ERR: provider.BadResponse, abi.SIW_WC_REM_ACCESS_ERR: provider.RemoteAccessError,
	abi.SIW_WC_REM_INV_REQ_ERR: provider.RemoteInvalidRequest,
}

var completionOps = [256]provider.WCOp{
	abi.SIW_OP_WRITE: provider.WCWrite, abi.SIW_OP_READ: provider.WCRead, abi.SIW_OP_SEND: provider.WCSend, abi.SIW_OP_RECEIVE: provider.WCRecv,
}

func (c *cq) Poll(wcs []provider.WC) (n int, err error) {
	for ; n < len(wcs) && c.ring.filled(); n++ {
		e := c.ring.slot()
		status, known := statuses[e.Status]
		if !known {
			status = provider.GeneralError
		}
		wcs[n] = provider.WC{ID: e.ID, Status: status, Op: completionOps[e.Opcode], Len: e.Bytes, QPN: uint32(e.QPID)}
		c.ring.advance(header{})
	}
	return n, nil
}

func (c *cq) Arm(solicitedOnly bool) error {
	if solicitedOnly { // siw_rqe_complete never raises such an event
		return fmt.Errorf("siw: solicited events: %w (use Arm)", errors.ErrUnsupported)
	}
	c.ring.trailer().Store(abi.SIW_NOTIFY_SOLICITED | abi.SIW_NOTIFY_NEXT_COMPLETION)
	return nil
}

func (c *cq) Cap() int     { return len(c.ring.slots) }
func (c *cq) Notified()    {}
func (c *cq) Close() error { return uverbs.CloseThen(c.CQ, c.ring.mapping) }
