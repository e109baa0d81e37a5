//go:build linux

package wait

import (
	"cmp"
	"time"

	"github.com/ringlane/ringlane/internal/cpu"
)

const (
	// minSaving is the least that a successful spin is taken to save: no sleep and wake-up cost
	// both ends together much less.
	minSaving = 10 * time.Microsecond
	// maxCost bounds the measured cost of a message, which includes whatever else the process does.
	maxCost = 200 * time.Microsecond

	// maxSpin is the longest spin, and the balance at which a waiter that has been sleeping tries
	// again. It must outlast the wake-up of a sleeping peer, or two sleepers would never recover.
	maxSpin = 300 * time.Microsecond
	// maxBalance bounds both savings and debt. It is two of the kernel's time slices, so that
	// losing the core once does not stop a spinner, while losing it often does.
	maxBalance = 8 * time.Millisecond
	// retryShare is the part of a message's cost that a sleep puts aside for the next try.
	retryShare = 12

	// The cost of a message is measured over sampleWaits sleeps, and again after sampleEvery spins.
	sampleWaits = 8
	sampleEvery = 2048
)

// A budget holds one waiter to the package's rule. It is an account of CPU time: a wait that ends
// without a sleep pays in what sleeping would have cost, and all spinning is paid out of it.
type budget struct {
	balance  time.Duration
	spinning bool // from when the balance reaches maxSpin until it is spent

	cost   time.Duration // the process's CPU time per wait, while this waiter was sleeping
	sparse bool          // the process's waits were then too far apart for any spin to succeed
	spins  int           // since cost was measured
	sleeps int           // in a row, since the sample began
	sample usage
}

// usage is what the process has done so far.
type usage struct {
	at, cpu time.Duration
	waits   int64
}

func processUsage() usage { return usage{clock(), cpu.ProcessTime(), process.waits.Load()} }

// limit returns for how long the next wait may spin, which is 0 if it must sleep. In the company of
// other spinners a try is cheap, since they share the cost, so any savings will do.
func (b *budget) limit(company bool) time.Duration {
	b.spinning = b.spinning || company && b.balance >= minSaving
	if !b.spinning || b.spins >= sampleEvery {
		return 0
	}
	return min(b.balance, maxSpin)
}

// slept records a wait that went straight to sleep.
func (b *budget) slept(used func() usage) {
	if b.sleeps%sampleWaits == 0 {
		now := used()
		if b.sleeps > 0 {
			waits := time.Duration(max(now.waits-b.sample.waits, 1))
			cost := min((now.cpu-b.sample.cpu)/waits, maxCost)
			b.sparse = (now.at-b.sample.at)/waits > maxSpin
			b.cost, b.spins, b.sleeps = (cmp.Or(b.cost, cost)+cost)/2, 0, 0
		}
		b.sample = now
	}
	b.sleeps++
	if !b.sparse {
		b.add(max(b.cost, minSaving) / retryShare)
	}
}

// spun records a spin that took the given time, and that followed the caller's last wait after a
// time of work. Only a spin that succeeds saves anything.
func (b *budget) spun(work, took time.Duration, succeeded bool) {
	b.spins, b.sleeps = b.spins+1, 0
	if succeeded {
		// The cost of a message includes the caller's work, which spinning does not save. It is
		// raised by half since the measure to meet is TCP, whose messages cost that much more.
		took -= max(b.cost*3/2-work, minSaving)
	} else {
		// The traffic may have changed, and old savings should not pay for a long run of failures.
		took = max(took, b.balance/2)
	}
	b.add(-took)
}

func (b *budget) add(amount time.Duration) {
	b.balance = min(max(b.balance+amount, -maxBalance), maxBalance)
	b.spinning = b.balance >= maxSpin || b.spinning && b.balance > 0
}
