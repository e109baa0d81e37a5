//go:build linux

package verbs

import (
	"context"
	"errors"
	"math"
	"sync"

	"github.com/ringlane/ringlane/verbs/provider"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	// Entries is the least number of completions it must hold. Make room for
	// every request that can be outstanding on its queue pairs, signalled or
	// not, since a failure completes them all. Overflow is fatal to the queue.
	Entries int
	// Channel, if set, gets the queue's events; see [CQ.Arm].
	Channel *CompChannel
	// Waitable gives the queue a channel of its own instead, for [CQ.Wait].
	Waitable bool
	// Vector chooses the interrupt, modulo the number that the device has.
	Vector int
	// UserData comes back from [CQ.UserData] and in the queue's async events.
	UserData any
	// Serial drops the queue's lock. The caller then must not overlap Poll,
	// Arm, Wait and Close, nor any of them with closing or resetting a queue
	// pair that uses the queue.
	Serial bool
}

// A CQ is a completion queue.
type CQ struct {
	mu     sync.Mutex // guards p's data path and closed, unless serial
	serial bool
	closed bool
	p      provider.CQ
	ctx    *Context

	life     life
	token    provider.Token
	entries  int
	channel  *CompChannel
	waiting  turn // nil unless the channel is the queue's own
	userData any
}

// CreateCQ creates a completion queue.
func (c *Context) CreateCQ(cfg CQConfig) (*CQ, error) {
	const op = "create CQ"
	err := checkBounds(op, bound{"Entries", cfg.Entries, 1, c.attr.MaxCQE}, bound{"Vector", cfg.Vector, 0, math.MaxInt})
	switch {
	case err != nil:
		return nil, err
	case cfg.Channel != nil && cfg.Waitable:
		return nil, invalid(op, "set Channel or Waitable, not both")
	case cfg.Channel != nil && cfg.Channel.ctx != c:
		return nil, invalid(op, "Channel belongs to another context")
	}
	cq := &CQ{serial: cfg.Serial, ctx: c, token: newToken(), channel: cfg.Channel, userData: cfg.UserData}
	if cfg.Waitable {
		if cq.channel, err = c.CreateCompChannel(); err != nil {
			return nil, err
		}
		cq.waiting = make(turn, 1)
	}
	pcfg := provider.CQConfig{Token: cq.token, Entries: cfg.Entries, Vector: cfg.Vector}
	parents := []*life{&c.life}
	if cq.channel != nil {
		pcfg.Channel, parents = cq.channel.p, append(parents, &cq.channel.life)
	}
	err = c.create(&cq.life, "CQ", func() (err error) {
		cq.p, err = c.p.CreateCQ(pcfg)
		return c.wrapQueue(op, err)
	}, parents...)
	if err != nil {
		return nil, errors.Join(err, cq.closeOwnChannel())
	}
	cq.entries = cq.p.Cap()
	c.update(func() { c.sources[cq.token] = source{cq: cq, userData: cfg.UserData} })
	return cq, nil
}

// wrapQueue describes the failure to create a queue. Cards pin their queues, and
// their firmware also answers ENOMEM when it has no more of them.
func (c *Context) wrapQueue(op string, err error) error {
	if isSoftware(c.device) {
		return c.wrap(op, err)
	}
	return c.wrapPinning(op, "queues", err)
}

// Cap returns how many completions the queue holds.
func (cq *CQ) Cap() int { return cq.entries }

// UserData returns the value given in the queue's configuration.
func (cq *CQ) UserData() any { return cq.userData }

// Poll moves up to len(wcs) completions into wcs and returns their number. It
// never waits. A failed request is not an error of Poll's: check each [WC.Err].
func (cq *CQ) Poll(wcs []WC) (n int, err error) {
	if !cq.serial {
		cq.mu.Lock()
	}
	if cq.closed {
		err = closedError("CQ")
	} else if n, err = cq.p.Poll(borrow(wcs)); n == 0 && cq.ctx.removed.Load() {
		err = cq.ctx.removedError()
	}
	if !cq.serial {
		cq.mu.Unlock()
	}
	return n, err
}

// Arm asks for one event on the queue's channel when the next completion is
// added. Those already queued cause none, so poll again after arming.
func (cq *CQ) Arm() error { return cq.arm(false) }

// ArmSolicited asks for one event on the queue's channel when a request fails or a
// message arrives that was sent as [Solicited]. Soft-iWARP does not support it.
func (cq *CQ) ArmSolicited() error { return cq.arm(true) }

func (cq *CQ) arm(solicitedOnly bool) error {
	if !cq.serial {
		cq.mu.Lock()
		defer cq.mu.Unlock()
	}
	switch {
	case cq.closed:
		return closedError("CQ")
	case cq.channel == nil:
		return invalid("arm CQ", "it was created without a Channel")
	case cq.ctx.removed.Load():
		return cq.ctx.removedError()
	}
	return cq.ctx.wrap("arm CQ", cq.p.Arm(solicitedOnly))
}

// Wait moves up to len(wcs) completions into wcs and returns their number. If there
// are none, it sleeps until there is one, ctx ends, or the queue is closed. A failed
// request is not an error of Wait's: check each [WC.Err]. The queue must have been created as Waitable.
func (cq *CQ) Wait(ctx context.Context, wcs []WC) (int, error) {
	if cq.waiting == nil || len(wcs) == 0 {
		return 0, invalid("wait on CQ", "it needs CQConfig.Waitable, and room for a completion")
	}
	if n, err := cq.Poll(wcs); n > 0 || err != nil {
		return n, err
	}
	if err := cq.waiting.take(ctx); err != nil {
		return 0, err
	}
	defer cq.waiting.give()
	for {
		if err := cq.Arm(); err != nil {
			return 0, err
		}
		if n, err := cq.Poll(wcs); n > 0 || err != nil {
			return n, err
		}
		if _, err := cq.channel.Wait(ctx); err != nil {
			return 0, err
		}
		if n, err := cq.Poll(wcs); n > 0 || err != nil {
			return n, err
		}
	}
}

// Close destroys a queue that no queue pair uses. Its undelivered events are dropped.
func (cq *CQ) Close() error {
	err := cq.life.end(func() error {
		cq.mu.Lock()
		defer cq.mu.Unlock()
		if err := cq.p.Close(); err != nil {
			return cq.ctx.wrap("destroy CQ", err)
		}
		cq.closed = true
		cq.ctx.update(func() { delete(cq.ctx.sources, cq.token) })
		return nil
	})
	if err != nil {
		return err
	}
	return cq.closeOwnChannel()
}

func (cq *CQ) closeOwnChannel() error {
	if cq.waiting == nil {
		return nil
	}
	return cq.channel.Close()
}
