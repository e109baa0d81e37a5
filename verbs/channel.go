//go:build linux

package verbs

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/ringlane/ringlane/verbs/provider"
)

// A CompChannel reports which of its completion queues has a completion. It is one
// descriptor in Go's netpoller, however many queues share it.
type CompChannel struct {
	life life
	ctx  *Context
	p    provider.Channel
	turn turn
}

// A turn lets one caller at a time wait, and the others give up.
type turn chan struct{}

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) give() { <-t }

// CreateCompChannel creates a completion channel.
func (c *Context) CreateCompChannel() (*CompChannel, error) {
	ch := &CompChannel{ctx: c, turn: make(turn, 1)}
	err := c.create(&ch.life, "completion channel", func() (err error) {
		ch.p, err = c.p.CreateChannel()
		return c.wrap("create completion channel", err)
	}, &c.life)
	if err != nil {
		return nil, err
	}
	c.update(func() { c.channels[ch] = struct{}{} })
	return ch, nil
}

// interrupt makes Wait look at its conditions again.
func (ch *CompChannel) interrupt() { _ = ch.p.SetReadDeadline(time.Unix(1, 0)) }

// Wait returns the next queue that has had a completion since its [CQ.Arm].
// Arm it again, then poll it until it is empty. There is nothing to acknowledge,
// and a queue never comes from a call that begins after its Close has returned.
//
// Wait ends with ctx's error, [ErrClosed] or [ErrDeviceRemoved]. It allocates
// only if ctx can be cancelled.
func (ch *CompChannel) Wait(ctx context.Context) (*CQ, error) {
	if err := ch.turn.take(ctx); err != nil {
		return nil, err
	}
	defer ch.turn.give()
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, ch.interrupt)()
	}
	for {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := ch.ctx.Err(); err != nil {
			return nil, err
		}
		token, err := ch.p.Next()
		switch {
		case err == nil:
			if cq := ch.ctx.notified(token); cq != nil {
				return cq, nil
			}
		case errors.Is(err, os.ErrDeadlineExceeded):
			_ = ch.p.SetReadDeadline(time.Time{}) // if it is closed, Next says so
		case errors.Is(err, os.ErrClosed):
			return nil, closedError(ch.life.kind)
		default:
			return nil, ch.ctx.wrap("wait for a completion event", err)
		}
	}
}

// notified tells a queue that its event was read, and returns it if it is open.
func (c *Context) notified(token provider.Token) *CQ {
	c.mu.RLock()
	cq := c.sources[token].cq
	c.mu.RUnlock()
	if cq == nil {
		return nil
	}
	cq.life.mu.RLock()
	defer cq.life.mu.RUnlock()
	if cq.life.closed {
		return nil
	}
	cq.p.Notified()
	return cq
}

// Close closes a channel that has no queues left, and ends calls to Wait.
func (ch *CompChannel) Close() error {
	return ch.life.end(func() error {
		ch.ctx.update(func() { delete(ch.ctx.channels, ch) })
		_ = ch.p.Close() // a descriptor is gone whatever close reports
		return nil
	})
}
