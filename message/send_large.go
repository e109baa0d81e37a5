package message

import (
	"time"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/transport"
)

// After a pool has failed, the next invitation waits. The wait doubles each time.
const (
	firstBackoff = time.Second
	maxBackoff   = time.Minute
)

// pooling is a sender's pool, and what decides when it has one.
type pooling struct {
	outlet *outlet
	needed bool // since the last sweep

	lastMiss  time.Time // of the last large message that no pool could hold
	notBefore time.Time
	backoff   time.Duration
}

func (s *sender) reserveLarge(n int) (space, error) {
	slot, ok, err := s.takeSlot(n)
	if err != nil {
		return space{}, err
	}
	if ok {
		return space{s.pooling.outlet.buffer(slot)[:n:n], inPool, slot}, nil
	}
	b := s.heap.take()
	if cap(b) < n {
		b = s.heap.grow(b, n)
	}
	return space{bytes: b[:n:n], home: inHeap}, nil
}

// sendLarge sends p, which is part of a draft of the given size, or else all of it.
func (s *sender) sendLarge(p []byte, reserved int) error {
	slot, ok, err := s.takeSlot(len(p))
	if err != nil {
		return err
	}
	if o := s.pooling.outlet; o == nil || o.capacity < capacityFor(len(p), reserved) {
		defer func() { s.pooling.lastMiss = time.Now() }()
		if s.invite(len(p), reserved) {
			ok = false
		}
	}
	if ok {
		return s.sendPooled(slot, p)
	}
	return s.sendCopied(p)
}

// takeSlot finds a free buffer of the pool for n bytes, if there is one.
func (s *sender) takeSlot(n int) (slot int, ok bool, err error) {
	if err := s.flush(); err != nil {
		return 0, false, err
	}
	o := s.pooling.outlet
	if o == nil || n > o.capacity || o.link == transport.LinkRDMA && n < minRemote {
		return 0, false, nil
	}
	s.pooling.needed = s.pooling.needed || needs(n, o.capacity)
	slot, ok, err = o.take(n)
	if err != nil {
		s.poolFailed()
	}
	return slot, ok, nil
}

// sendPooled sends p by way of a buffer of the pool, in which it may lie already.
func (s *sender) sendPooled(slot int, p []byte) error {
	o, sum := s.pooling.outlet, s.sum(p)
	if o.put(slot, p) != nil {
		defer s.poolFailed() // which unmaps p
		return s.sendCopied(p)
	}
	body, err := s.room(pooledBody, 0)
	if err != nil {
		return err
	}
	wire.PutUint32(body, uint32(len(p)))
	wire.PutUint32(body[4:], uint32(slot))
	s.queue(header{length: pooledBody, kind: kindPooled, sum: sum})
	if err = s.flush(); err == nil {
		s.paths.countPooled(o.link)
		s.pooling.backoff = 0
	}
	return err
}

// sendCopied sends p through the stream.
func (s *sender) sendCopied(p []byte) error {
	if len(p) <= s.maxInPlace() {
		return s.add(p, 0)
	}
	if _, err := s.room(0, 0); err != nil {
		return err
	}
	header{length: uint32(len(p)), kind: kindBytes, sum: s.sum(p)}.put(s.window[s.queued:][:s.header])
	s.queued += s.header // the body follows outside the window
	if err := s.flush(); err != nil {
		return err
	}
	if _, err := s.stream.Write(p); err != nil {
		return s.fail(err)
	}
	s.paths.copied.Add(1)
	return nil
}

func capacityFor(n, reserved int) int { return min(roundUp(int64(reserved)), largestPool(n)) }

// invite is called for a message of n bytes that no pool is large enough for. If
// another such message was sent just before, it drops the pool, starts a new one,
// queues the invitation and returns true.
func (s *sender) invite(n, reserved int) bool {
	if !s.pools {
		return false
	}
	state, now := &s.pooling, time.Now()
	if now.Sub(state.lastMiss) > idleTime() || now.Before(state.notBefore) {
		return false
	}
	place, err := side.Locate(s.conn)
	if err != nil || place.Link == transport.LinkRDMA && n < minRemote {
		return false
	}
	s.dropPool()
	capacity := capacityFor(n, reserved)
	o, invitation, err := newOutlet(place, capacity, s.stopped)
	if err != nil {
		s.poolFailed()
		return true
	}
	state.outlet, state.needed = o, true
	o.sweeps = time.AfterFunc(time.Hour, func() { s.sweep(o) })
	o.sweeps.Reset(idleTime())                                            // only now, since the sweep reads the field
	if body, err := s.room(invitePrefix+len(invitation), 0); err == nil { // or else the message fails too
		wire.PutUint32(body, uint32(capacity))
		copy(body[invitePrefix:], invitation)
		s.queue(header{length: uint32(len(body)), kind: kindInvite})
	}
	return true
}

// stopped returns an error once the connection is closed or its write deadline
// has passed. Nothing may be queued.
func (s *sender) stopped() error {
	_, err := s.stream.Write(nil)
	return err
}

func (s *sender) poolFailed() {
	s.dropPool()
	state := &s.pooling
	state.backoff = min(max(2*state.backoff, firstBackoff), maxBackoff)
	state.notBefore = time.Now().Add(state.backoff)
}

func (s *sender) dropPool() {
	if state := &s.pooling; state.outlet != nil {
		state.outlet.close()
		state.outlet.sweeps.Stop()
		state.outlet = nil
	}
}

// sweep drops the pool if no message has needed it since the last sweep.
func (s *sender) sweep(o *outlet) {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	if !s.mu.TryLock() {
		o.sweeps.Reset(idleTime())
		return
	}
	defer s.mu.Unlock()
	switch state := &s.pooling; {
	case state.outlet != o:
	case state.needed || s.draft.home == inPool:
		state.needed = false
		o.sweeps.Reset(idleTime())
	default:
		s.dropPool()
	}
}
