//go:build linux

package verbs

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/verbs/provider"
)

// QPConfig describes a queue pair.
type QPConfig struct {
	Type   QPType // zero means RC
	SendCQ *CQ
	RecvCQ *CQ  // nil means SendCQ
	SRQ    *SRQ // if set, receives are posted there and not to the queue pair
	// Cap holds the least sizes needed. A zero count means 1.
	Cap QPCap
	// SignalAll makes every send request [Signaled].
	SignalAll bool
	// UserData comes back from [QP.UserData] and in the queue pair's async events.
	UserData any
	// Serial drops the locks of both queues. The caller then must not overlap
	// two calls of PostSend, or two of PostRecv, or either with Close or with a
	// Modify to StateReset.
	Serial bool
}

// Bits of QP.accepts.
const (
	acceptsSends = 1 << iota
	acceptsReceives
)

// A QP is a queue pair: a send queue and a receive queue.
//
// Locks are taken in this order: life, control, send, recv, the CQs by token.
type QP struct {
	// accepts lets a post decide with one load. It is zero while posting would
	// be unsafe, and is cleared for that only under both queues' locks.
	accepts atomic.Uint32
	serial  bool
	typ     QPType
	p       provider.QP
	pd      *PD
	send    sync.Mutex
	_       [64]byte // sender and receiver are often on different cores
	recv    sync.Mutex

	life     life
	token    provider.Token
	num      uint32
	cap      QPCap
	cqs      []*CQ // distinct, by token
	srq      *SRQ
	userData any

	control sync.Mutex // orders state changes and guards groups
	groups  map[group]struct{}
}

func (cfg *QPConfig) normalize(c *Context) error {
	const op = "create QP"
	if cfg.Type == 0 {
		cfg.Type = RC
	}
	if cfg.RecvCQ == nil {
		cfg.RecvCQ = cfg.SendCQ
	}
	switch {
	case cfg.Type < RC || cfg.Type > UD:
		return invalid(op, "Type is %v, and must be RC, UC or UD", cfg.Type)
	case cfg.SendCQ == nil:
		return invalid(op, "SendCQ is not set")
	case cfg.SendCQ.ctx != c || cfg.RecvCQ.ctx != c || cfg.SRQ != nil && cfg.SRQ.ctx != c:
		return invalid(op, "a CQ or the SRQ belongs to another context")
	}
	s := &cfg.Cap
	err := checkBounds(op,
		bound{"MaxSendWR", s.MaxSendWR, 0, c.attr.MaxQPWR}, bound{"MaxRecvWR", s.MaxRecvWR, 0, c.attr.MaxQPWR},
		bound{"MaxSendSGE", s.MaxSendSGE, 0, c.attr.MaxSGE}, bound{"MaxRecvSGE", s.MaxRecvSGE, 0, c.attr.MaxSGE},
		bound{"MaxInline", s.MaxInline, 0, math.MaxUint16})
	s.MaxSendWR, s.MaxSendSGE = max(s.MaxSendWR, 1), max(s.MaxSendSGE, 1)
	s.MaxRecvWR, s.MaxRecvSGE = max(s.MaxRecvWR, 1), max(s.MaxRecvSGE, 1)
	if cfg.SRQ != nil {
		s.MaxRecvWR, s.MaxRecvSGE = 0, 0
	}
	return err
}

// CreateQP creates a queue pair in StateReset.
func (pd *PD) CreateQP(cfg QPConfig) (*QP, error) {
	c := pd.ctx
	if err := cfg.normalize(c); err != nil {
		return nil, err
	}
	qp := &QP{serial: cfg.Serial, typ: cfg.Type, pd: pd, token: newToken(), srq: cfg.SRQ, userData: cfg.UserData}
	switch s, r := cfg.SendCQ, cfg.RecvCQ; {
	case s == r:
		qp.cqs = []*CQ{s}
	case s.token < r.token:
		qp.cqs = []*CQ{s, r}
	default:
		qp.cqs = []*CQ{r, s}
	}
	pcfg := provider.QPConfig{Token: qp.token, Type: cfg.Type, SendCQ: cfg.SendCQ.p, RecvCQ: cfg.RecvCQ.p, Cap: cfg.Cap, SignalAll: cfg.SignalAll}
	parents := []*life{&pd.life, &cfg.SendCQ.life, &cfg.RecvCQ.life}
	if cfg.SRQ != nil {
		pcfg.SRQ, parents = cfg.SRQ.p, append(parents, &cfg.SRQ.life)
	}
	err := c.create(&qp.life, "QP", func() (err error) {
		if qp.p, err = pd.p.CreateQP(pcfg); err == nil && qp.p.Cap().MaxInline < cfg.Cap.MaxInline {
			err = errors.Join(ErrInvalid, qp.p.Close())
		}
		if errors.Is(err, ErrInvalid) {
			err = fmt.Errorf("%w (the device refuses %v with %+v; many take no more than 96 bytes of MaxInline)", err, cfg.Type, cfg.Cap)
		}
		return c.wrapQueue("create QP", err)
	}, parents...)
	if err != nil {
		return nil, err
	}
	qp.num, qp.cap = qp.p.Num(), qp.p.Cap()
	c.update(func() { c.sources[qp.token] = source{qp: qp, userData: cfg.UserData} })
	return qp, nil
}

// Num returns the queue pair's number.
func (qp *QP) Num() uint32 { return qp.num }

// Type returns the queue pair's transport.
func (qp *QP) Type() QPType { return qp.typ }

// Cap returns the actual sizes, which may exceed those asked for.
func (qp *QP) Cap() QPCap { return qp.cap }

// PD returns the queue pair's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// SRQ returns the queue pair's shared receive queue, or nil.
func (qp *QP) SRQ() *SRQ { return qp.srq }

// UserData returns the value given in the queue pair's configuration.
func (qp *QP) UserData() any { return qp.userData }

// PostSend queues requests in order and rings the doorbell once. It returns
// how many were queued; if that is not all, err says why wrs[n] was not:
// [ErrQueueFull], [ErrInvalid], [ErrClosed] or [ErrDeviceRemoved].
//
// A request holds its slot until its completion, or a later one's, has been
// polled. So signal at least one request in every Cap().MaxSendWR.
func (qp *QP) PostSend(wrs []SendWR) (n int, err error) {
	if !qp.serial {
		qp.send.Lock()
	}
	accepted := qp.accepts.Load()&acceptsSends != 0
	switch {
	case !accepted:
	case qp.typ == UD:
		n, err = qp.postDatagrams(borrow(wrs))
	default:
		n, err = qp.p.PostSend(borrow(wrs))
	}
	if !qp.serial {
		qp.send.Unlock()
	}
	if accepted {
		return n, err
	}
	if err := qp.refusal(acceptsSends, "post send", StateRTS); err != nil {
		return 0, err
	}
	return qp.PostSend(wrs)
}

func (qp *QP) postDatagrams(wrs []SendWR) (int, error) {
	for i := range wrs {
		if av := wrs[i].Dest.AV; av == nil || av.PD.Load() != uint64(qp.pd.token) {
			n, err := qp.p.PostSend(wrs[:i])
			if err == nil {
				err = invalid("post send", "Dest must come from an open address handle of the queue pair's PD")
			}
			return n, err
		}
	}
	return qp.p.PostSend(wrs)
}

// PostRecv queues receives in order, and returns how many were queued. If that is
// not all, the error says why wrs[n] was not: [ErrQueueFull], [ErrInvalid],
// [ErrClosed] or [ErrDeviceRemoved]. It makes no system call.
//
// Soft-RoCE flushes receives that are posted in StateError only
// at the next Modify to that state.
func (qp *QP) PostRecv(wrs []RecvWR) (n int, err error) {
	if !qp.serial {
		qp.recv.Lock()
	}
	accepted := qp.accepts.Load()&acceptsReceives != 0
	if accepted {
		n, err = qp.p.PostRecv(borrow(wrs))
	}
	if !qp.serial {
		qp.recv.Unlock()
	}
	if accepted {
		return n, err
	}
	if qp.srq != nil {
		return 0, invalid("post receive", "the queue pair has an SRQ; post there")
	}
	if err := qp.refusal(acceptsReceives, "post receive", StateInit); err != nil {
		return 0, err
	}
	return qp.PostRecv(wrs)
}

// refusal says why a post was not accepted. It returns nil if the queue pair
// turns out to be ready, as when the kernel's iWARP code has moved it.
func (qp *QP) refusal(want uint32, op string, needed QPState) error {
	attr, err := qp.Query()
	if err == nil && qp.acceptedIn(attr.State)&want == 0 {
		err = invalid(op, "the queue pair is in state %v, and must have reached %v", attr.State, needed)
	}
	return err
}

// exclusively calls f while nothing runs on the queue pair or its CQs.
func (qp *QP) exclusively(f func() error) error {
	qp.send.Lock()
	defer qp.send.Unlock()
	qp.recv.Lock()
	defer qp.recv.Unlock()
	for _, cq := range qp.cqs {
		cq.mu.Lock()
		defer cq.mu.Unlock()
	}
	return f()
}

// Close detaches the queue pair from its multicast groups and destroys it.
// Unfinished requests are abandoned without completions, and its undelivered
// events are dropped. Completions already in a CQ may or may not remain.
func (qp *QP) Close() error {
	c := qp.pd.ctx
	return qp.life.end(func() error {
		for g := range qp.groups {
			if err := qp.p.DetachMulticast(g.gid, g.lid); err != nil {
				return c.wrap("detach from "+g.gid.String(), err)
			}
			delete(qp.groups, g)
		}
		return qp.exclusively(func() error {
			if err := qp.p.Close(); err != nil {
				return c.wrap("destroy QP", err)
			}
			qp.accepts.Store(0)
			c.update(func() { delete(c.sources, qp.token) })
			return nil
		})
	})
}
