//go:build linux

package rxe

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

// sendInline is IB_SEND_INLINE, which the uapi headers lack.
const sendInline = 1 << 3

type qp struct {
	*uverbs.QP
	file kernel.Verbs
	typ  provider.QPType
	cap  provider.QPCap
	send queue
	recv recvQueue
}

func (p *pd) CreateQP(cfg provider.QPConfig) (provider.QP, error) {
	var resp abi.RXECreateQPResp
	k, err := p.NewQP(cfg, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	q := &qp{QP: k, file: p.file, typ: cfg.Type, cap: k.Cap()}
	err = q.send.mapFrom(p.file, resp.SQMi, sendSize+max(q.cap.MaxInline, q.cap.MaxSendSGE*sgeSize))
	if err == nil && cfg.SRQ == nil {
		err = q.recv.open(p.file, resp.RQMi, q.cap.MaxRecvSGE)
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	// Linux 6.1 reports the depths that were asked for, not those of the rings.
	q.cap.MaxSendWR, q.cap.MaxRecvWR = int(q.send.mask), int(q.recv.mask)
	return q, nil
}

func (q *qp) Cap() provider.QPCap { return q.cap }
func (q *qp) Close() error        { return uverbs.CloseThen(q.QP, q.send.mapping, q.recv.mapping) }

func (q *qp) PostRecv(wrs []provider.RecvWR) (int, error) { return q.recv.post(wrs) }

func (q *qp) PostSend(wrs []provider.SendWR) (n int, err error) {
	next := q.send.producer()
	for room := q.send.room(next); n < len(wrs); n++ {
		if n == room {
			err = provider.ErrQueueFull
			break
		}
		if err = q.encode(next+uint32(n), &wrs[n]); err != nil {
			break
		}
	}
	if n == 0 {
		return 0, err
	}
	q.send.produce(next + uint32(n))
	if err := q.file.Doorbell(q.Handle); err != nil {
		return n, fmt.Errorf("rxe: ring the doorbell: %w", err)
	}
	return n, err
}

func (q *qp) encode(index uint32, wr *provider.SendWR) error {
	length, err := wr.Check(q.typ, &q.cap)
	if err != nil {
		return err
	}
	e, tail := slot[abi.RXESendWQE](&q.send, index)
	*e = abi.RXESendWQE{} // the kernel keeps its progress in the slot
	e.WR.WRID, e.WR.Opcode, e.WR.Ex = wr.ID, uint32(wr.Op), bits.ReverseBytes32(wr.Imm)
	e.WR.SendFlags = uint32(wr.Flags & (provider.Fence | provider.Signaled | provider.Solicited))
	e.DMA.Length, e.DMA.Resid = length, length
	switch {
	case q.typ == provider.UD:
		ud := e.WR.WR.UD()
		ud.RemoteQPN, ud.RemoteQkey, ud.AHNum = wr.Dest.QPN, wr.Dest.QKey, binary.NativeEndian.Uint32(wr.Dest.AV.Data[:])
	case wr.Op == provider.OpCompareSwap || wr.Op == provider.OpFetchAdd:
		*e.WR.WR.Atomic() = abi.RXESendWRWRAtomic{RemoteAddr: wr.RemoteAddr, Rkey: wr.RKey, CompareAdd: wr.CompareAdd, Swap: wr.Swap}
		e.Iova = wr.RemoteAddr
	default:
		*e.WR.WR.RDMA() = abi.RXESendWRWRRDMA{RemoteAddr: wr.RemoteAddr, Rkey: wr.RKey}
		e.Iova = wr.RemoteAddr
	}
	if len(wr.Inline) > 0 {
		e.WR.SendFlags |= sendInline
		copy(tail, wr.Inline)
	} else {
		e.DMA.NumSGE = putSGL(tail, wr.SGL)
	}
	return nil
}

// putSGL copies a list whose layout is the kernel's, and returns its length.
func putSGL(dst []byte, sgl []provider.SGE) uint32 {
	copy(dst, abi.SliceBytes(sgl))
	return uint32(len(sgl))
}

// A recvQueue is the receive queue of a QP or an SRQ.
type recvQueue struct {
	queue
	maxSGE int
}

func (q *recvQueue) open(file kernel.Verbs, info abi.RXEMapInfo, maxSGE int) error {
	q.maxSGE = maxSGE
	return q.mapFrom(file, info, recvSize+maxSGE*sgeSize)
}

func (q *recvQueue) post(wrs []provider.RecvWR) (n int, err error) {
	next := q.producer()
	for room := q.room(next); n < len(wrs); n++ {
		if n == room {
			err = provider.ErrQueueFull
			break
		}
		wr := &wrs[n]
		var length uint32
		if length, err = wr.Check(q.maxSGE); err != nil {
			break
		}
		e, tail := slot[abi.RXERecvWQE](&q.queue, next+uint32(n))
		*e = abi.RXERecvWQE{WRID: wr.ID, DMA: abi.RXEDMAInfo{Length: length, Resid: length, NumSGE: putSGL(tail, wr.SGL)}}
	}
	q.produce(next + uint32(n))
	return n, err
}

type srq struct {
	*uverbs.SRQ
	recv recvQueue
}

func (p *pd) CreateSRQ(cfg provider.SRQConfig) (provider.SRQ, error) {
	var resp abi.RXECreateSRQResp
	k, err := p.NewSRQ(cfg, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	s := &srq{SRQ: k}
	_, maxSGE := k.Cap()
	if err := s.recv.open(p.file, resp.Mi, maxSGE); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *srq) SetLimit(limit int) error {
	return s.ModifyLimit(limit, uverbs.Driver{Req: abi.Bytes(new(abi.RXEModifySRQCmd))})
}

func (s *srq) Cap() (maxWR, maxSGE int)                    { return int(s.recv.mask), s.recv.maxSGE }
func (s *srq) PostRecv(wrs []provider.RecvWR) (int, error) { return s.recv.post(wrs) }
func (s *srq) Close() error                                { return uverbs.CloseThen(s.SRQ, s.recv.mapping) }
