package grpcdirect

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

type directKey struct{}

// IsDirect reports whether a call takes the direct path. ctx is a handler's
// context, or that of a client's stream.
func IsDirect(ctx context.Context) bool { return ctx.Value(directKey{}) != nil }

// A lazyContext is a handler's context. It makes the real one, with its timer
// and channel, only if the handler asks whether the call has ended.
type lazyContext struct {
	values   context.Context
	deadline time.Time // zero for none

	mu    sync.Mutex // guards stores to the rest
	ended atomic.Bool
	made  atomic.Pointer[signal]
}

func (c *lazyContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *lazyContext) Done() <-chan struct{}       { return c.real().Done() }
func (c *lazyContext) Err() error                  { return c.real().Err() }

func (c *lazyContext) Value(key any) any {
	if key == (directKey{}) {
		return true
	}
	// Package context finds a parent that it can cancel children from through Value.
	if made := c.made.Load(); made != nil {
		return made.Value(key)
	}
	return c.values.Value(key)
}

func (c *lazyContext) String() string { return "grpcdirect call" }

func (c *lazyContext) real() context.Context {
	if made := c.made.Load(); made != nil {
		return made.Context
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.made.Load() == nil {
		var made signal
		if c.deadline.IsZero() {
			made.Context, made.fire = context.WithCancel(c.values)
		} else {
			made.Context, made.fire = context.WithDeadline(c.values, c.deadline)
		}
		if c.ended.Load() {
			made.fire()
		}
		c.made.Store(&made)
	}
	return c.made.Load().Context
}

// end cancels the context.
func (c *lazyContext) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if made := c.made.Load(); made != nil {
		made.fire()
	}
	c.ended.Store(true) // last, so that whoever sees it also gets an error from Err
}
