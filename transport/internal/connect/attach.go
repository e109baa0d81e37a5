//go:build linux

package connect

import (
	"context"
	"time"

	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/transport/internal/lanes"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// A turnstile bounds the lanes that are being set up at once, and those that wait for their turn.
type turnstile struct{ active, admitted chan struct{} }

func newTurnstile(active, waiting int) turnstile {
	return turnstile{make(chan struct{}, active), make(chan struct{}, active+waiting)}
}

// A card takes its firmware commands one at a time, so a long queue would only
// time out. Busy connections have a turnstile of their own, to pass a crowd of new ones.
var turnstiles = [link.Kinds][2]turnstile{
	link.SHM:  {newTurnstile(64, 4096), newTurnstile(16, 4096)},
	link.RDMA: {newTurnstile(4, 64), newTurnstile(8, 1024)},
}

var errCrowded = reason.New(reason.Limit, "many connections are setting up lanes, so this one gets its own later")

func enterTurnstile(ctx context.Context, kind link.Kind, urgent bool) (leave func(), err error) {
	t := turnstiles[kind][0]
	if urgent {
		t = turnstiles[kind][1]
	}
	select {
	case t.admitted <- struct{}{}:
	default:
		return nil, errCrowded
	}
	select {
	case t.active <- struct{}{}:
		return func() { <-t.active; <-t.admitted }, nil
	case <-ctx.Done():
		<-t.admitted
		return nil, ctx.Err()
	}
}

func costOf(kind link.Kind, ring int) link.Cost {
	if kind == link.SHM {
		return shm.Cost(ring)
	}
	return rdma.Cost(ring)
}

// pay takes the ticket for a lane with rings of a size.
func (s *Settings) pay(ctx context.Context, kind link.Kind, ring int, urgent bool) (*lanes.Ticket, error) {
	return lanes.Take(ctx, lanes.Request{Cost: costOf(kind, ring), Urgent: urgent || s.required(), Fixed: s.required(), LockedMemory: s.LockedMemory})
}

// pinnedRing returns the size for the rings of a new rdma lane, at most that asked for.
func (s *Settings) pinnedRing(asked int) int {
	if s.RingSize != 0 {
		asked = min(asked, s.RingSize)
	}
	asked = min(asked, rdma.MaxRing)
	return lanes.PinnedRing(rdma.MinRing, asked, asked > rdma.DefaultRing, s.LockedMemory)
}

// firstPinnedRing is pinnedRing for a dialer's first lane.
func (s *Settings) firstPinnedRing() int { return s.pinnedRing(max(s.RingSize, rdma.DefaultRing)) }

func (s *Settings) laneOptions(fixed bool) link.Options {
	o := s.Lane
	o.Fixed, o.SelfTest = fixed, !s.required()
	return o
}

func (s *Settings) termsOf(t *lanes.Ticket, l *link.Lane, fixed bool) stream.Terms {
	if t.Reduce(costOf(l.Kind, l.Ring)); fixed {
		t.Keep()
	}
	// A user who sets the ring's size has chosen how much is buffered.
	return stream.Terms{Fixed: fixed, Spills: fixed && s.RingSize == 0, Stopped: t.Stopped, Freed: t.Freed}
}

// attach gives the connection a lane that has been paid for.
func (s *Settings) attach(c *Conn, raw *link.Lane, t *lanes.Ticket, claim link.Claim) error {
	l, err := c.Attach(raw, s.termsOf(t, raw, claim.Fixed))
	if err != nil {
		return err
	}
	c.mu.Lock()
	why := reason.Greeted
	if claim.Busy {
		why = reason.Busy
	} else if c.lane != nil {
		why = reason.Retried
	}
	c.lane = l
	c.mu.Unlock()
	if !claim.Fixed {
		t.Hold(l)
	}
	c.moved(Move{From: link.TCP, To: raw.Kind, Reason: why})
	return nil
}

// awaitUntil waits for one of two channels, which may be nil, or for a time.
func awaitUntil(deadline time.Time, a, b <-chan struct{}) {
	left := time.Until(deadline)
	if left <= 0 {
		return
	}
	timer := time.NewTimer(left)
	defer timer.Stop()
	select {
	case <-a:
	case <-b:
	case <-timer.C:
	}
}

// CheckCores returns an error unless the process may run its pollers on the cores that the settings name.
func (s *Settings) CheckCores() error {
	if s.Lane.Wait != link.WaitBusy {
		return nil
	}
	return wait.CheckCores(s.Lane.Cores)
}
