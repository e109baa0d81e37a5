//go:build linux

package verbs

import (
	"sync"

	"github.com/ringlane/ringlane/verbs/provider"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	MaxWR  int // the least number of receives it must hold
	MaxSGE int // entries per receive; zero means 1
	// UserData comes back in the queue's async events.
	UserData any
}

// An SRQ is a receive queue that several queue pairs draw from. Each completion
// goes to the receive CQ of the queue pair that took the receive.
type SRQ struct {
	mu     sync.Mutex // guards p's data path and closed
	closed bool
	p      provider.SRQ
	ctx    *Context

	life          life
	token         provider.Token
	maxWR, maxSGE int
}

// CreateSRQ creates a shared receive queue.
func (pd *PD) CreateSRQ(cfg SRQConfig) (*SRQ, error) {
	const op = "create SRQ"
	c := pd.ctx
	if err := checkBounds(op, bound{"MaxWR", cfg.MaxWR, 1, c.attr.MaxSRQWR}, bound{"MaxSGE", cfg.MaxSGE, 0, c.attr.MaxSRQSGE}); err != nil {
		return nil, err
	}
	s := &SRQ{ctx: c, token: newToken()}
	err := c.create(&s.life, "SRQ", func() (err error) {
		s.p, err = pd.p.CreateSRQ(provider.SRQConfig{Token: s.token, MaxWR: cfg.MaxWR, MaxSGE: max(cfg.MaxSGE, 1)})
		return c.wrapQueue(op, err)
	}, &pd.life)
	if err != nil {
		return nil, err
	}
	s.maxWR, s.maxSGE = s.p.Cap()
	c.update(func() { c.sources[s.token] = source{srq: s, userData: cfg.UserData} })
	return s, nil
}

// Cap returns the actual sizes, which may exceed those asked for.
func (s *SRQ) Cap() (maxWR, maxSGE int) { return s.maxWR, s.maxSGE }

// PostRecv queues receives in order, and returns how many were queued. If that is
// not all, the error says why wrs[n] was not: [ErrQueueFull], [ErrInvalid],
// [ErrClosed] or [ErrDeviceRemoved].
func (s *SRQ) PostRecv(wrs []RecvWR) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return 0, closedError("SRQ")
	case s.ctx.removed.Load():
		return 0, s.ctx.removedError()
	}
	return s.p.PostRecv(borrow(wrs))
}

// SetLimit asks for one [EventSRQLimit] when a message leaves fewer than limit
// receives in the queue. The limit is then 0 again, which asks for nothing.
func (s *SRQ) SetLimit(limit int) error {
	const op = "set SRQ limit"
	if err := checkBounds(op, bound{"the limit", limit, 0, s.maxWR}); err != nil {
		return err
	}
	return s.ctx.call(&s.life, op, func() error { return s.p.SetLimit(limit) })
}

// Limit returns the present limit.
func (s *SRQ) Limit() (limit int, err error) {
	err = s.ctx.call(&s.life, "query SRQ", func() error {
		limit, err = s.p.Limit()
		return err
	})
	return limit, err
}

// Close destroys a queue that no queue pair uses. Its undelivered events are dropped.
func (s *SRQ) Close() error {
	return s.life.end(func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err := s.p.Close(); err != nil {
			return s.ctx.wrap("destroy SRQ", err)
		}
		s.closed = true
		s.ctx.update(func() { delete(s.ctx.sources, s.token) })
		return nil
	})
}
