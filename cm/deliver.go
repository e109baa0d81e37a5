//go:build linux

package cm

import (
	"context"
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
	err   error
}

// maxWorking bounds the threads that wait for a card's firmware on behalf of one channel.
const maxWorking = 16

// take removes the oldest event from the inbox. It leaves a reply to a connection
// request there, and starts a worker for it.
func (id *ID) take(c *Channel) (in incoming, ok bool) {
	id.inboxMu.Lock()
	defer id.inboxMu.Unlock()
	if id.paused || len(id.inbox) == 0 {
		return in, false
	}
	if in = id.inbox[0]; EventType(in.raw.Event) == EventConnectResponse && in.prepared == nil {
		id.paused = true
		c.workers.Go(func() { id.prepare(c, in) })
		return in, false
	}
	if id.inbox = id.inbox[1:]; len(id.inbox) == 0 {
		id.inbox = nil
	}
	return in, true
}

// prepare makes the queue pair ready after the peer's reply. That waits for the
// card's firmware, so it runs beside the channel's goroutine. Then it serves the
// reply and the id's later events, which have waited to keep their order.
func (id *ID) prepare(c *Channel, in incoming) {
	var event Event
	c.working <- struct{}{}
	id.mu.Lock()
	if id.failure == nil {
		event.Peer = id.decodePeer(&in.raw)
		event.Type, event.Err = id.onResponse(event.Peer)
	}
	id.mu.Unlock()
	<-c.working

	id.inboxMu.Lock()
	id.inbox[0].prepared, id.paused = &event, false
	waiting := len(id.inbox)
	id.inboxMu.Unlock()
	for range waiting {
		id.serve(c)
	}
}

// serve delivers the oldest event in the inbox, if it is ready. The caller holds no lock.
func (id *ID) serve(c *Channel) {
	c.delivering.Lock()
	defer c.delivering.Unlock()
	id.serving.Lock()
	defer id.serving.Unlock()
	in, ok := id.take(c)
	if !ok {
		return
	}

	id.mu.Lock()
	var event Event
	var handler Handler
	wanted := id.failure == nil
	if wanted {
		event, wanted = id.translate(&in)
	}
	if wanted {
		handler = id.deliver(&event)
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

// deliver hands an event to the calls that it answers, or else to NextEvent,
// unless it returns the handler that should get it.
func (id *ID) deliver(event *Event) Handler {
	answered := func(w *waiter) bool { return w.group == event.Group && slices.Contains(w.answers, event.Type) }
	if id.wake(result{*event, event.Err}, answered) {
		return nil
	}

	// An event that rules out the answer ends a call too, and is still delivered.
	unanswerable := func(w *waiter) bool { return w.answers != nil && w.group == nil }
	switch {
	case event.Type == EventDeviceRemoval, event.Type == EventChannelError:
		if event.Type == EventDeviceRemoval && id.device.context != nil {
			id.device.context.MarkRemoved()
		}
		defer id.fail(event.Err) // after NextEvent has had the event
	case event.Type == EventDisconnected:
		id.wake(result{err: explain("the peer disconnected", unix.ECONNRESET)}, unanswerable)
	case event.Err != nil && event.Group == nil:
		id.wake(result{err: event.Err}, unanswerable)
	}

	event.Err = opError(event.Type.String(), id.remote, event.Err)
	reader := slices.IndexFunc(id.waiters, func(w *waiter) bool { return w.answers == nil })
	switch {
	case id.handler != nil:
		return id.handler
	case reader >= 0:
		id.wake(result{event: *event}, id.waiters[reader].is)
	case event.Type == EventAddrChange && slices.ContainsFunc(id.queue, func(e Event) bool { return e.Type == EventAddrChange }):
		// Only this event can repeat without bound, and one says it all.
	default:
		id.queue = append(id.queue, *event)
	}
	return nil
}

// wake ends every waiter that matches, and reports whether there was one.
func (id *ID) wake(r result, match func(*waiter) bool) bool {
	before := len(id.waiters)
	id.waiters = slices.DeleteFunc(id.waiters, func(w *waiter) bool {
		if !match(w) {
			return false
		}
		w.result <- r
		return true
	})
	return len(id.waiters) < before
}

// fail ends all calls, now and later, with err.
func (id *ID) fail(err error) {
	id.failure = err
	id.wake(result{err: err}, func(*waiter) bool { return true })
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
			id.wake(result{err: err}, w.is)
		}
		return err
	})
	if err != nil {
		return Event{}, err
	}
	return id.wait(ctx, op, w)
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
		id.wake(result{err: ctx.Err()}, w.is)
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
