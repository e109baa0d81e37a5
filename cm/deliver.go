//go:build linux

package cm

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// A waiter is a blocked call.
type waiter struct {
	answers []EventType // the events that end the call; nil in NextEvent, which takes any
	group   *Group
	result  chan result // has room for the one result
}

type result struct {
	event Event
	err   error // the call failed without an event of its own
}

// serve delivers the oldest event in the inbox, on the goroutine of c. The
// caller holds no lock.
func (id *ID) serve(c *Channel) {
	id.serving.Lock()
	defer id.serving.Unlock()

	id.inboxMu.Lock()
	in := id.inbox[0]
	if id.inbox = id.inbox[1:]; len(id.inbox) == 0 {
		id.inbox = nil
	}
	id.inboxMu.Unlock()

	id.mu.Lock()
	var event Event
	var handler Handler
	wanted := id.failure == nil
	if wanted {
		event, wanted = id.translate(&in)
	}
	if wanted {
		event.Err = opError(event.Type.String(), id.remote, event.Err)
		handler = id.deliver(event)
	}
	id.mu.Unlock()

	if !wanted && in.child != nil {
		_ = in.child.Close() // the peer is rejected, and there is nobody here to tell
	}
	if handler != nil {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		c.thread.mark()
		defer c.thread.clear()
		id.thread.mark()
		defer id.thread.clear()
		handler(event)
	}
}

// deliver hands an event to the call that it answers, or else to NextEvent,
// unless it returns the handler that should get it.
func (id *ID) deliver(event Event) Handler {
	if id.wake(event, func(w *waiter) bool { return w.group == event.Group && slices.Contains(w.answers, event.Type) }) {
		return nil
	}
	switch {
	case event.Type == EventDeviceRemoval, event.Type == EventChannelError:
		if event.Type == EventDeviceRemoval && id.device.context != nil {
			id.device.context.MarkRemoved()
		}
		defer id.fail(errors.Unwrap(event.Err)) // after NextEvent has had the event
	case event.Type == EventDisconnected:
		id.interrupt(explain("the peer disconnected", unix.ECONNRESET), func(w *waiter) bool { return w.answers != nil })
	}
	if id.handler != nil {
		return id.handler
	}
	if id.wake(event, func(w *waiter) bool { return w.answers == nil }) {
		return nil
	}
	// Only this event can repeat without bound.
	if event.Type != EventAddrChange || !slices.ContainsFunc(id.queue, func(e Event) bool { return e.Type == EventAddrChange }) {
		id.queue = append(id.queue, event)
	}
	return nil
}

// wake gives the event to the first waiter that matches.
func (id *ID) wake(event Event, match func(*waiter) bool) bool {
	i := slices.IndexFunc(id.waiters, match)
	if i < 0 {
		return false
	}
	id.waiters[i].result <- result{event: event}
	id.waiters = slices.Delete(id.waiters, i, i+1)
	return true
}

// interrupt ends every waiter that matches with err.
func (id *ID) interrupt(err error, match func(*waiter) bool) {
	id.waiters = slices.DeleteFunc(id.waiters, func(w *waiter) bool {
		if !match(w) {
			return false
		}
		w.result <- result{err: err}
		return true
	})
}

// fail ends all calls, now and later, with err.
func (id *ID) fail(err error) {
	id.failure = err
	id.interrupt(err, func(*waiter) bool { return true })
}

// await starts an operation and waits for the event that answers it, which it
// returns along with the event's error. The caller holds no lock.
func (id *ID) await(ctx context.Context, op string, w *waiter, start func() error) (Event, error) {
	w.result = make(chan result, 1)
	err := id.do(op, func() error {
		if id.channel.thread.isCaller() {
			return ErrInHandler
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		// The waiter is listed first so that start may answer it.
		id.waiters = append(id.waiters, w)
		err := start()
		if err != nil {
			id.interrupt(err, w.is)
		}
		return err
	})
	if err != nil {
		return Event{}, err
	}
	event, err := id.wait(ctx, op, w)
	return event, cmp.Or(err, event.Err)
}

func (w *waiter) is(other *waiter) bool { return w == other }

// wait blocks until a listed waiter has its result. The caller holds no lock.
func (id *ID) wait(ctx context.Context, op string, w *waiter) (Event, error) {
	var r result
	select {
	case r = <-w.result:
	case <-ctx.Done():
		// If an event has just won the race it is returned, and not lost.
		id.mu.Lock()
		id.interrupt(ctx.Err(), w.is)
		id.mu.Unlock()
		r = <-w.result
	}
	return r.event, opError(op, id.RemoteAddr(), r.err)
}

// NextEvent waits for the next event of an id that has no handler: the requests
// of a listener, or the disconnection of a connection. An event that answers a
// blocking call is returned by that call instead. A failure that an event
// reports is in Event.Err; the error is for when there is no event.
func (id *ID) NextEvent(ctx context.Context) (Event, error) {
	const op = "next event"
	w := &waiter{result: make(chan result, 1)}
	id.mu.Lock()
	switch {
	case len(id.queue) > 0:
		w.result <- result{event: id.queue[0]}
		id.queue[0] = Event{}
		id.queue = id.queue[1:]
	case id.failure != nil:
		w.result <- result{err: id.failure}
	case id.handler != nil:
		w.result <- result{err: invalid("the id's events go to its handler")}
	case id.channel.thread.isCaller():
		w.result <- result{err: ErrInHandler}
	default:
		id.waiters = append(id.waiters, w)
	}
	id.mu.Unlock()
	return id.wait(ctx, op, w)
}
