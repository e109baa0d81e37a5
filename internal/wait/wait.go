//go:build linux

// Package wait decides how a blocked call passes the time before it sleeps.
//
// All of a fast link's gain comes from not sleeping, and all of its harm from spinning at the wrong
// time. There is one rule: a call spins only while spinning has been costing less CPU time than
// sleeping would. Each waiter measures both, and keeps the account in budget.go.
//
// The other files keep a spinner out of the way: of other goroutines (spin.go), of the network
// poller (turns.go), of other threads on its core (core.go) and of a CPU quota (quota.go). Busy mode
// ignores the rule, and hands long waits to a pinned thread (poller.go).
package wait

import (
	"time"

	"github.com/ringlane/ringlane/internal/shared"
)

// Mode is a policy for waiting.
type Mode uint8

// The modes.
const (
	Adaptive Mode = iota // spin while it pays, then sleep
	Busy                 // always spin, then leave the wait to a pinned poller
	Sleep                // never spin
)

// A Condition is what a caller waits for. Ready must not block. It is called
// by one goroutine at a time, though not always the waiting one.
type Condition interface{ Ready() bool }

// A Policy is one connection's way of waiting, and holds what that needs.
type Policy struct {
	Seats Seats // may be set before the first wait

	mode   Mode
	turns  *turns
	poller *poller   // in Busy mode
	quota  *governor // in Adaptive mode, under a CPU quota
}

var sharedTurns = shared.Resource[*turns]{Open: newTurns}

// NewPolicy prepares to wait in the given mode. In Busy mode the poller runs
// on one of the cores.
func NewPolicy(mode Mode, cores Cores) (*Policy, error) {
	p := &Policy{mode: mode}
	if mode == Sleep {
		return p, nil
	}
	var err error
	if p.turns, err = sharedTurns.Acquire(); err != nil {
		return nil, err
	}
	if mode == Adaptive {
		p.quota = processQuota()
	} else if p.poller, err = acquirePoller(cores, p.turns); err != nil {
		sharedTurns.Release()
		return nil, err
	}
	return p, nil
}

// Close releases the policy. None of its waiters may be waiting.
func (p *Policy) Close() {
	if p.poller != nil {
		p.poller.release()
	}
	if p.turns != nil {
		sharedTurns.Release()
	}
}

var origin = time.Now()

// clock reads only the monotonic clock, at half the cost of time.Now.
func clock() time.Duration { return time.Since(origin) }
