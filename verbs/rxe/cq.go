//go:build linux

package rxe

import (
	"errors"
	"math/bits"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

type cq struct {
	*uverbs.CQ
	queue queue
}

func (c context) CreateCQ(cfg provider.CQConfig) (provider.CQ, error) {
	var resp abi.RXECreateCQResp
	k, err := c.NewCQ(cfg, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	q := &cq{CQ: k}
	if err := q.queue.mapFrom(c.File, resp.Mi, wcSize); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (c *cq) Poll(wcs []provider.WC) (int, error) {
	q := &c.queue
	next := q.consumer()
	n := min(len(wcs), int((q.producer()-next)&q.mask))
	if n == 0 {
		return 0, nil
	}
	for i := range wcs[:n] {
		e, _ := slot[abi.WC](q, next+uint32(i))
		wcs[i] = provider.WC{
			ID: e.WRID, Status: provider.Status(e.Status), Op: provider.WCOp(e.Opcode), VendorErr: e.VendorErr,
			Len: e.ByteLen, Imm: bits.ReverseBytes32(e.Ex), QPN: e.QPNum, SrcQPN: e.SrcQP, PKeyIndex: e.PkeyIndex,
			Flags: provider.WCFlags(e.WCFlags) & (provider.WCHasGRH | provider.WCHasImm),
		}
	}
	q.consume(next + uint32(n))
	return n, nil
}

func (c *cq) Arm(solicitedOnly bool) error { return c.RequestNotify(solicitedOnly) }
func (c *cq) Notified()                    {}
func (c *cq) Close() error                 { return uverbs.CloseThen(c.CQ, c.queue.mapping) }
