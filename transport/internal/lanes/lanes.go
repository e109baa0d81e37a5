//go:build linux

// Package lanes keeps the process's budgets for lanes, and decides who loses a
// lane when one is spent. Each budget is a part of a limit of the process, so
// that the program has the rest.
package lanes

import (
	"context"
	"math/bits"
	"sync"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// idleAfter is how long a lane must have moved nothing before it can be evicted.
	idleAfter = 200 * time.Millisecond
	// searchEvery is the least time between two fruitless searches for such a lane.
	searchEvery = 25 * time.Millisecond
	// maxEvictions bounds the lanes that one new lane may displace.
	maxEvictions = 8
	// evictionTimeout bounds the wait for one of them to go.
	evictionTimeout = 1500 * time.Millisecond
)

// ErrEvicted is the cause with which a lane is taken from an idle connection.
var ErrEvicted = reason.New(reason.Evicted, "the connection was idle, and its lane was needed by a busy one (raise ulimit -l and ulimit -n for more lanes)")

var errShed = reason.New(reason.Evicted, "the process is short of descriptors, and each shm lane takes one (raise ulimit -n)")

// A Holder is a lane that can be taken away.
type Holder interface {
	LastUsed() time.Time
	// Leave begins to give the lane up. The channel is closed once it has stopped.
	Leave(cause error) <-chan struct{}
}

// A Ticket is one lane's part of the budgets.
type Ticket struct {
	// Guarded by ledger.
	cost   link.Cost // what has not been returned
	holder Holder
	kept   bool // the lane is for life
}

var ledger = struct {
	sync.Mutex
	used      link.Cost
	evictable map[*Ticket]struct{}
	kept      int64     // descriptors of lanes that are for life
	evictors  int       // calls of Take that are making room
	searched  time.Time // when a search last found no idle lane
}{evictable: map[*Ticket]struct{}{}}

// A Request is a wish for a lane.
type Request struct {
	Cost link.Cost
	// Urgent lets it displace idle lanes.
	Urgent bool
	// Fixed is for a connection that has no TCP to fall back to. Its lane stands
	// in for a socket, so only the limits that the kernel cannot enforce safely apply.
	Fixed bool
	// LockedMemory is the user's budget, or 0 for the default.
	LockedMemory int64
}

// Take pays for a lane, or says which budget is spent.
func Take(ctx context.Context, r Request) (*Ticket, error) {
	t, err := r.try(false)
	if err == nil || !r.Urgent {
		return t, err
	}
	ledger.Lock()
	ledger.evictors++
	ledger.Unlock()
	defer func() {
		ledger.Lock()
		ledger.evictors--
		ledger.Unlock()
	}()
	for range maxEvictions {
		victim := takeIdlest(r.Cost.Locked > 0)
		if victim == nil {
			break
		}
		await(ctx, victim.Leave(ErrEvicted))
		// Its rings go a moment after it has stopped.
		for _, pause := range []time.Duration{0, time.Millisecond} {
			time.Sleep(pause)
			if t, err = r.try(true); err == nil {
				return t, nil
			}
		}
	}
	return nil, err
}

func await(ctx context.Context, stopped <-chan struct{}) {
	timer := time.NewTimer(evictionTimeout)
	defer timer.Stop()
	select {
	case <-stopped:
	case <-timer.C:
	case <-ctx.Done():
	}
}

// try takes the ticket if there is room. A lane that replaces another may have its descriptor.
func (r Request) try(replaces bool) (*Ticket, error) {
	budget := budgets(r, replaces)
	ledger.Lock()
	defer ledger.Unlock()
	total := add(ledger.used, r.Cost, 1)
	if !r.Urgent && ledger.evictors > 0 { // the room that has just been made is theirs
		return nil, reason.New(reason.Limit, "busy connections are waiting for lanes (raise ulimit -l and ulimit -n for more)")
	}
	if err := check(r.Cost, total, budget); err != nil {
		return nil, err
	}
	ledger.used = total
	return &Ticket{cost: r.Cost}, nil
}

func add(a, b link.Cost, sign int64) link.Cost {
	return link.Cost{
		Locked: a.Locked + sign*b.Locked, Descriptors: a.Descriptors + sign*b.Descriptors, Mappings: a.Mappings + sign*b.Mappings,
		Address: a.Address + sign*b.Address, Resident: a.Resident + sign*b.Resident,
	}
}

// takeIdlest returns the lane that has been idle longest among those that pin memory, or that do not.
func takeIdlest(pins bool) Holder {
	ledger.Lock()
	var holders map[*Ticket]Holder
	if time.Since(ledger.searched) >= searchEvery {
		holders = evictable(pins)
	}
	ledger.Unlock()
	if holders == nil {
		return nil
	}
	// A lane returns its ticket under its own lock, so it is asked without ours.
	idleSince := map[*Ticket]time.Time{}
	for t, h := range holders {
		if used := h.LastUsed(); time.Since(used) >= idleAfter {
			idleSince[t] = used
		}
	}
	ledger.Lock()
	defer ledger.Unlock()
	var idlest *Ticket
	for t, since := range idleSince {
		if _, still := ledger.evictable[t]; still && (idlest == nil || since.Before(idleSince[idlest])) {
			idlest = t
		}
	}
	if idlest == nil {
		ledger.searched = time.Now()
		return nil
	}
	delete(ledger.evictable, idlest)
	return holders[idlest]
}

// evictable is called with the ledger's lock held.
func evictable(pins bool) map[*Ticket]Holder {
	holders := map[*Ticket]Holder{}
	for t := range ledger.evictable {
		if t.cost.Locked > 0 == pins {
			holders[t] = t.holder
		}
	}
	return holders
}

// shedWithin is how long Shed waits for lanes that are being set up, or shed by another call.
const shedWithin = time.Second

// Shed gives up the lanes that hold a descriptor and can do without, and reports
// whether a descriptor came free. The program needs them more.
func Shed() bool {
	most := sheddable()
	for until := time.Now().Add(shedWithin); !shedHeld(); time.Sleep(time.Millisecond) {
		held := sheddable()
		if held < most || held == 0 || time.Now().After(until) {
			return held < most
		}
		most = held
	}
	return true
}

// sheddable returns the descriptors of the lanes that can leave, or are being set up.
func sheddable() int64 {
	ledger.Lock()
	defer ledger.Unlock()
	return ledger.used.Descriptors - ledger.kept
}

// shedHeld evicts the lanes that are attached now, and reports whether there was one.
func shedHeld() bool {
	ledger.Lock()
	holders := evictable(false)
	for t := range holders {
		delete(ledger.evictable, t)
	}
	ledger.Unlock()
	var leaving []<-chan struct{}
	for _, h := range holders {
		leaving = append(leaving, h.Leave(errShed))
	}
	for _, stopped := range leaving {
		await(context.Background(), stopped)
	}
	return len(holders) > 0
}

// Hold lets the ticket's lane be evicted.
func (t *Ticket) Hold(h Holder) {
	ledger.Lock()
	defer ledger.Unlock()
	if t.cost.Locked > 0 || t.cost.Descriptors > 0 { // it has not stopped yet
		t.holder, ledger.evictable[t] = h, struct{}{}
	}
}

// Keep says that the ticket's lane is for life, so that nobody waits for it to leave.
func (t *Ticket) Keep() {
	ledger.Lock()
	defer ledger.Unlock()
	t.kept = true
	ledger.kept += t.cost.Descriptors
}

// Stopped returns the pinned memory and the descriptors.
func (t *Ticket) Stopped() {
	ledger.Lock()
	defer ledger.Unlock()
	delete(ledger.evictable, t)
	t.holder = nil
	t.giveBack(link.Cost{Locked: t.cost.Locked, Descriptors: t.cost.Descriptors})
}

// Freed returns the rest.
func (t *Ticket) Freed() {
	ledger.Lock()
	defer ledger.Unlock()
	t.giveBack(link.Cost{Mappings: t.cost.Mappings, Address: t.cost.Address, Resident: t.cost.Resident})
}

// Cancel returns all of a ticket whose lane was never made.
func (t *Ticket) Cancel() {
	t.Stopped()
	t.Freed()
}

// Reduce lowers the ticket to the cost of the lane that was made.
func (t *Ticket) Reduce(actual link.Cost) {
	ledger.Lock()
	defer ledger.Unlock()
	t.giveBack(add(t.cost, actual, -1))
}

func (t *Ticket) giveBack(c link.Cost) {
	if t.kept {
		ledger.kept -= c.Descriptors
	}
	t.cost, ledger.used = add(t.cost, c, -1), add(ledger.used, c, -1)
}

// Used returns what all lanes together take from the process.
func Used() link.Cost {
	ledger.Lock()
	defer ledger.Unlock()
	return ledger.used
}

const (
	// firstShare is the part of the remaining locked memory that one ring of a new
	// lane may take. It leaves room for some 60 lanes under a limit of 8 MiB.
	firstShare = 80
	// bulkShare is the part for a ring that has proved too small.
	bulkShare = 16
)

// PinnedRing returns the size for the rings of an rdma lane: a power of two from least to wanted.
func PinnedRing(least, wanted int, bulk bool, lockedMemory int64) int {
	share := int64(firstShare)
	if bulk {
		share = bulkShare
	}
	size := max((lockedBudget(lockedMemory, false)-Used().Locked)/share, int64(least))
	return min(1<<(bits.Len64(uint64(size))-1), wanted)
}
