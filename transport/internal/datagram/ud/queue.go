//go:build linux

package ud

import (
	"fmt"
	"sync"

	"github.com/ringlane/ringlane/verbs"
)

const (
	minSlots = 4
	maxBatch = 32 // work requests in one post
)

// queue is what the two directions have in common: a region cut into one slot per
// work request, and a completion queue. A request's ID is its slot's number.
type queue struct {
	slots, slotSize int
	mr              *verbs.MR
	cq              *verbs.CQ

	mu          sync.Mutex // guards the rest, and is never held while sleeping, so that revive can have it
	completions []verbs.WC
	sges        [maxBatch]verbs.SGE
}

func (q *queue) create(a *attachment, events *verbs.CompChannel, bytes, header int) (err error) {
	limits := a.device.Attr()
	q.slots = max(minSlots, min(bytes/largestMTU, limits.MaxQPWR/2, limits.MaxCQE/2))
	q.slotSize = largestMTU + header
	q.completions = make([]verbs.WC, q.slots)
	q.mr, err = keep(a, func() (*verbs.MR, error) { return a.pd.AllocMR(q.slots*q.slotSize, verbs.LocalWrite) })
	if err != nil {
		return fmt.Errorf("%w (ReadBuffer and WriteBuffer set how much is locked)", err)
	}
	q.cq, err = keep(a, func() (*verbs.CQ, error) {
		return a.device.CreateCQ(verbs.CQConfig{Entries: q.slots, Channel: events})
	})
	return err
}

func (q *queue) slot(i int) []byte { return q.mr.Bytes()[i*q.slotSize:][:q.slotSize:q.slotSize] }

// sgl returns entry i of a post's scatter-gather lists, set to the start of a slot.
func (q *queue) sgl(i, slot, size int) []verbs.SGE {
	q.sges[i] = q.mr.SGE(slot*q.slotSize, size)
	return q.sges[i : i+1]
}

// drain discards what a queue pair that has been reset left behind.
func (q *queue) drain() error {
	var wcs [maxBatch]verbs.WC
	for {
		if n, err := q.cq.Poll(wcs[:]); n == 0 {
			return err
		}
	}
}
