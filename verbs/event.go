//go:build linux

package verbs

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs/provider"
)

// An Event reports something that is not the outcome of a request. It is about
// the one of QP, CQ, SRQ and Port that is set, or else about the device.
type Event struct {
	Kind     EventKind
	QP       *QP
	CQ       *CQ
	SRQ      *SRQ
	Port     uint8
	UserData any // from the configuration of the QP, CQ or SRQ
}

// A source is an open object that has events.
//
// The kernel names it by its token. Closing it removes the token from
// Context.sources, and no token is used twice, so an event that was reported
// but not yet delivered finds nothing and is dropped.
type source struct {
	qp       *QP
	cq       *CQ
	srq      *SRQ
	userData any
}

// A report is an event as the provider gave it.
type report struct {
	kind    EventKind
	element uint64
}

// resolve turns a report into an event, unless its object has been closed.
func (c *Context) resolve(r report) (Event, bool) {
	switch r.kind {
	case EventDeviceFatal:
		return Event{Kind: r.kind}, true
	case EventPortActive, EventPortError, EventLIDChange, EventPKeyChange, EventSMChange, EventReregister, EventGIDChange:
		return Event{Kind: r.kind, Port: uint8(r.element)}, true
	default:
		c.mu.RLock()
		defer c.mu.RUnlock()
		s, ok := c.sources[provider.Token(r.element)]
		return Event{Kind: r.kind, QP: s.qp, CQ: s.cq, SRQ: s.srq, UserData: s.userData}, ok
	}
}

func (c *Context) isClosing() bool {
	select {
	case <-c.closing:
		return true
	default:
		return false
	}
}

func (c *Context) readEvents() {
	for {
		kind, element, err := c.p.NextEvent()
		if c.isClosing() {
			return
		}
		if err != nil || kind == EventDeviceFatal {
			c.MarkRemoved()
			return
		}
		c.mu.RLock()
		for _, s := range c.subscriptions {
			s.add(report{kind, element})
		}
		c.mu.RUnlock()
	}
}

// isSoftware reports whether the kernel emulates the device. Such a driver sends no
// event when its device is removed, and waits instead until every process has closed it.
func isSoftware(d Device) bool {
	return d.raw.Driver == abi.RDMA_DRIVER_RXE || d.raw.Driver == abi.RDMA_DRIVER_SIW
}

func (c *Context) watchForRemoval() {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-c.closing:
			return
		case <-tick.C:
			if c.gone() {
				return
			}
		}
	}
}

// gone looks whether the kernel still has the device, and marks it removed if not.
func (c *Context) gone() bool {
	devices, err := c.kernel.Devices()
	same := func(d kernel.Device) bool { return d.Node == c.device.Node && d.GUID == c.device.raw.GUID }
	if err == nil && !slices.ContainsFunc(devices, same) {
		c.MarkRemoved()
	}
	return c.removed.Load()
}

// MarkRemoved records that the device is going away. Waits, posts and empty
// polls then fail with [ErrDeviceRemoved], and subscriptions get
// [EventDeviceFatal]. The context finds this out by itself, but only within a
// second on Soft-RoCE; the connection manager knows sooner.
func (c *Context) MarkRemoved() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.removed.Swap(true) {
		return
	}
	for _, s := range c.sources {
		if s.qp != nil {
			s.qp.accepts.Store(0)
		}
	}
	for ch := range c.channels {
		ch.interrupt()
	}
	for _, s := range c.subscriptions {
		s.add(report{kind: EventDeviceFatal})
	}
}

// maxUnreadEvents bounds a subscription's memory at 1 MiB.
const maxUnreadEvents = 1 << 16

// A Subscription is a queue of a context's async events. Each subscription gets
// every event, so users of a shared context do not take each other's.
type Subscription struct {
	ctx    *Context
	ready  chan struct{} // holds a value while there may be something to read
	closed chan struct{}

	mu     sync.Mutex
	unread []report
	lost   int
}

// Subscribe starts queueing async events. It does not keep the context open.
func (c *Context) Subscribe() *Subscription {
	s := &Subscription{ctx: c, ready: make(chan struct{}, 1), closed: make(chan struct{})}
	c.update(func() {
		c.subscriptions = append(c.subscriptions, s)
		if c.removed.Load() {
			s.add(report{kind: EventDeviceFatal})
		}
	})
	return s
}

func (s *Subscription) add(r report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.unread) < maxUnreadEvents || r.kind == EventDeviceFatal {
		s.unread = append(s.unread, r)
	} else {
		s.lost++
	}
	s.signal()
}

func (s *Subscription) signal() {
	select {
	case s.ready <- struct{}{}:
	default:
	}
}

// Next waits for an event. No event of a QP, CQ or SRQ comes from a call that
// begins after its Close has returned.
//
// Next gives [ErrClosed] once the subscription or the context is closed. If
// 65,536 events were left unread it gives [ErrEventsLost] once, and carries on.
func (s *Subscription) Next(ctx context.Context) (Event, error) {
	for {
		select {
		case <-s.closed:
			return Event{}, closedError("subscription")
		default:
		}
		if e, ok, err := s.take(); ok || err != nil {
			return e, err
		}
		select {
		case <-s.ready:
		case <-s.closed:
		case <-s.ctx.closing:
			return Event{}, closedError("context")
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}

// take returns the oldest event that is not stale.
func (s *Subscription) take() (Event, bool, error) {
	for {
		s.mu.Lock()
		if lost := s.lost; lost > 0 || len(s.unread) == 0 {
			s.lost = 0
			s.mu.Unlock()
			if lost > 0 {
				return Event{}, false, fmt.Errorf("verbs: %w (%d of them; call Next sooner)", ErrEventsLost, lost)
			}
			return Event{}, false, nil
		}
		r := s.unread[0]
		if s.unread = s.unread[1:]; len(s.unread) > 0 {
			s.signal() // for another caller
		}
		s.mu.Unlock()
		if e, ok := s.ctx.resolve(r); ok {
			return e, true, nil
		}
	}
}

// Close ends the subscription and wakes its callers.
func (s *Subscription) Close() error {
	c := s.ctx
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.subscriptions, s)
	if i < 0 {
		return closedError("subscription")
	}
	c.subscriptions = slices.Delete(c.subscriptions, i, i+1)
	close(s.closed)
	return nil
}
