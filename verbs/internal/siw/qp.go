//go:build linux

package siw

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

// maxInline is the room of all but the first of a send slot's scatter-gather entries.
const maxInline = (abi.SIW_MAX_SGE - 1) * 16

type qp struct {
	*uverbs.QP
	file      kernel.Verbs
	cap       provider.QPCap
	signalAll bool
	started   atomic.Bool // it has left StateReset
	send      ring[abi.SIWSqe]
	recv      recvQueue
}

func (p *pd) CreateQP(cfg provider.QPConfig) (provider.QP, error) {
	var resp abi.SIWUrespCreateQP
	k, err := p.NewQP(cfg, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	q := &qp{QP: k, file: p.file, cap: k.Cap(), signalAll: cfg.SignalAll, recv: recvQueue{maxSGE: k.Cap().MaxRecvSGE}}
	err = q.send.open(p.file, resp.SQKey, resp.NumSqe, 0)
	if err == nil && cfg.SRQ == nil {
		err = q.recv.open(p.file, resp.RQKey, resp.NumRqe, 0)
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	q.cap.MaxSendWR, q.cap.MaxRecvWR, q.cap.MaxInline = len(q.send.slots), len(q.recv.slots), maxInline
	return q, nil
}

func (q *qp) Cap() provider.QPCap { return q.cap }
func (q *qp) Close() error        { return uverbs.CloseThen(q.QP, q.send.mapping, q.recv.mapping) }

func (q *qp) Modify(attr *provider.QPAttr, mask provider.QPAttrMask) error {
	moves := mask&provider.AttrState != 0
	if moves && attr.State == provider.StateReset && q.started.Load() {
		return fmt.Errorf("siw: a queue pair cannot be used again: %w", errors.ErrUnsupported)
	}
	err := q.QP.Modify(attr, mask)
	if err == nil && moves && attr.State != provider.StateReset {
		q.started.Store(true)
	}
	return err
}

// Query corrects the state. The driver does not tell RESET from INIT, and Linux 6.1 reports no state at all.
func (q *qp) Query() (provider.QPAttr, error) {
	attr, err := q.QP.Query()
	if !q.started.Load() {
		attr.State = provider.StateReset
	} else if attr.State == provider.StateReset {
		attr.State = provider.StateRTS
	}
	return attr, err
}

func (q *qp) PostRecv(wrs []provider.RecvWR) (int, error) { return q.recv.post(wrs) }

func (q *qp) PostSend(wrs []provider.SendWR) (n int, err error) {
	for ; n < len(wrs); n++ {
		if err = q.add(&wrs[n]); err != nil {
			break
		}
	}
	if n == 0 {
		return 0, err
	}
	if err := q.file.Doorbell(q.Handle); err != nil {
		return n, fmt.Errorf("siw: ring the doorbell: %w", err)
	}
	return n, err
}

func (q *qp) add(wr *provider.SendWR) error {
	length, err := wr.Check(provider.RC, &q.cap)
	if err != nil {
		return err
	}
	h := header{flags: abi.SIW_WQE_VALID, numSGE: 1}
	switch wr.Op {
	case provider.OpWrite:
		h.opcode = abi.SIW_OP_WRITE
	case provider.OpSend:
		h.opcode = abi.SIW_OP_SEND
	case provider.OpRead:
		if h.opcode = abi.SIW_OP_READ; len(wr.SGL) > 1 {
			return fmt.Errorf("siw: post: %w: a read takes one scatter-gather entry", provider.ErrInvalid)
		}
	default:
		return fmt.Errorf("siw: post: %w: Soft-iWARP has no operation %v: %w", provider.ErrInvalid, wr.Op, errors.ErrUnsupported)
	}
	if q.send.filled() {
		return provider.ErrQueueFull
	}
	if wr.Flags&provider.Signaled != 0 || q.signalAll {
		h.flags |= abi.SIW_WQE_SIGNALLED
	}
	if wr.Flags&provider.Solicited != 0 {
		h.flags |= abi.SIW_WQE_SOLICITED
	}
	if wr.Flags&provider.Fence != 0 && wr.Op != provider.OpRead { // reads keep their order anyway, and the driver refuses to fence one
		h.flags |= abi.SIW_WQE_READ_FENCE
	}
	e := q.send.slot()
	e.ID, e.Raddr, e.Rkey = wr.ID, wr.RemoteAddr, wr.RKey
	if len(wr.Inline) > 0 {
		h.flags |= abi.SIW_WQE_INLINE
		e.SGE[0] = abi.SIWSGE{Length: length}
		copy(abi.SliceBytes(e.SGE[1:]), wr.Inline)
	} else {
		h.numSGE = putSGL(&e.SGE, wr.SGL)
	}
	q.send.advance(h)
	return nil
}

// putSGL copies a list without its empty entries, and returns its length. The driver wants at least one entry.
func putSGL(dst *[abi.SIW_MAX_SGE]abi.SIWSGE, sgl []provider.SGE) (n uint8) {
	dst[0] = abi.SIWSGE{}
	for _, s := range sgl {
		if s.Length > 0 {
			dst[n] = abi.SIWSGE{Laddr: s.Addr, Length: s.Length, Lkey: s.LKey}
			n++
		}
	}
	return max(n, 1)
}

// A recvQueue is the receive queue of a QP or an SRQ.
type recvQueue struct {
	ring[abi.SIWRqe]
	maxSGE int
}

func (q *recvQueue) post(wrs []provider.RecvWR) (int, error) {
	for n := range wrs {
		if _, err := wrs[n].Check(q.maxSGE); err != nil {
			return n, err
		}
		if q.filled() {
			return n, provider.ErrQueueFull
		}
		e := q.slot()
		e.ID = wrs[n].ID
		q.advance(header{flags: abi.SIW_WQE_VALID, numSGE: putSGL(&e.SGE, wrs[n].SGL)})
	}
	return len(wrs), nil
}

type srq struct {
	*uverbs.SRQ
	recv recvQueue
}

func (p *pd) CreateSRQ(cfg provider.SRQConfig) (provider.SRQ, error) {
	var resp abi.SIWUrespCreateSRQ
	k, err := p.NewSRQ(cfg, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	s := &srq{SRQ: k, recv: recvQueue{maxSGE: cfg.MaxSGE}}
	if err := s.recv.open(p.file, resp.SRQKey, resp.NumRqe, 0); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *srq) Cap() (maxWR, maxSGE int)                    { return len(s.recv.slots), s.recv.maxSGE }
func (s *srq) PostRecv(wrs []provider.RecvWR) (int, error) { return s.recv.post(wrs) }
func (s *srq) Close() error                                { return uverbs.CloseThen(s.SRQ, s.recv.mapping) }
