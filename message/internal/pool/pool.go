// Package pool keeps the shared-memory buffers of one direction of one
// connection. The sender creates each as a memory file and passes it once; both
// ends then keep it mapped, so that a hand-over costs the same at any size. A
// buffer never serves another connection.
package pool

import (
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Slots is the most buffers that a direction has.
	Slots = 4
	// budget is how many bytes may be in flight before a sender makes do with two buffers.
	budget = 64 << 20
)

// IdleAfter is the least time that an unused buffer is kept. Tests shorten it.
var IdleAfter = 2 * time.Second

// The last page of a buffer opens with its state, which settles who may use or
// drop it. A peer that lies there spoils only its own messages: nothing on loan
// in this process is unmapped, whatever the state says.
const (
	kept    = 0 // both ends may drop it, and the sender may take it
	taken   = 1 // from the sender's taking it to the receiver's releasing it
	dropped = 2 // one end has unmapped it, so the other should
)

type buffer struct {
	data  []byte
	state *atomic.Uint32
	unmap func() error
	file  *os.File // the sender's, until the peer has it

	lent     bool
	used     bool   // since the last sweep
	position uint64 // the end of the last frame that named it
}

// A Pool is the sender's or the receiver's view of the buffers. The zero value
// is empty. One goroutine at a time may use it, with one buffer on loan.
type Pool struct {
	mu       sync.Mutex // against sweep
	slots    [Slots]*buffer
	sweeping *time.Timer // nil unless a sweep is due
}

// A Peer is what a sender needs of its link.
type Peer interface {
	SendFile(fd int) error
	AwaitRead(position uint64) error
}

// Take lends the sender a buffer of n bytes, waiting if too many are in flight.
// If the system has none to give, it returns neither bytes nor an error.
func (p *Pool) Take(n int, peer Peer) (slot int, data []byte, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	slot, wait := p.choose(n)
	if wait {
		position := p.slots[slot].position
		p.mu.Unlock()
		err = peer.AwaitRead(position) // the receiver reads a frame when it releases its buffer
		p.mu.Lock()
		if err != nil {
			return 0, nil, err
		}
	}
	b := p.slots[slot]
	if b == nil || len(b.data) < n || b.state.Swap(taken) == dropped {
		p.drop(slot)
		if b, err = create(roundUp(n)); err != nil {
			return 0, nil, nil //nolint:nilerr // the caller sends the bytes themselves
		}
		b.state.Store(taken)
	}
	return slot, p.lend(slot, b, n), nil
}

// choose returns the best slot for n bytes: the smallest free buffer that fits,
// a free one to replace, an empty slot, or else the oldest in flight, to wait for.
func (p *Pool) choose(n int) (slot int, wait bool) {
	fit, small, empty, oldest := -1, -1, -1, -1
	flying, bytes := 0, n
	for i, b := range p.slots {
		switch {
		case b == nil:
			empty = i
		case b.state.Load() == taken:
			flying, bytes = flying+1, bytes+len(b.data)
			if oldest < 0 || b.position < p.slots[oldest].position {
				oldest = i
			}
		case len(b.data) < n:
			small = i
		case fit < 0 || len(b.data) < len(p.slots[fit].data):
			fit = i
		}
	}
	switch {
	case fit >= 0:
		return fit, false
	case small >= 0:
		return small, false
	case empty >= 0 && (flying < 2 || bytes <= budget):
		return empty, false
	}
	return oldest, true
}

// Pass gives the peer the file of a lent buffer, and reports whether it was new to it.
func (p *Pool) Pass(slot int, peer Peer) (isNew bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.slots[slot]
	if b.file == nil {
		return false, nil
	}
	if err := peer.SendFile(int(b.file.Fd())); err != nil {
		return false, err
	}
	b.closeFile()
	return true, nil
}

// Sent ends the sender's loan of a buffer that is now in flight.
func (p *Pool) Sent(slot int, position uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.slots[slot].lent, p.slots[slot].position = false, position
}

// Adopt maps a file from the sender in place of whatever the slot held. It
// closes the descriptor.
func (p *Pool) Adopt(slot, fd, maxMessage int) error {
	b, err := adopt(fd, roundUp(maxMessage))
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop(slot)
	p.slots[slot] = b
	return nil
}

// Borrow lends the receiver n bytes of a slot, if it has as many.
func (p *Pool) Borrow(slot, n int) (data []byte, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.slots[slot]
	if b == nil || len(b.data) < n {
		return nil, false
	}
	return p.lend(slot, b, n), true
}

// Release ends a loan, and lets the sender take the buffer again.
func (p *Pool) Release(slot int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.slots[slot].lent = false
	p.slots[slot].state.Store(kept)
}

// Clear unmaps every buffer that is not on loan.
func (p *Pool) Clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for slot, b := range p.slots {
		if b != nil && !b.lent {
			p.drop(slot)
		}
	}
	if p.sweeping != nil {
		p.sweeping.Stop()
		p.sweeping = nil
	}
}

func (p *Pool) lend(slot int, b *buffer, n int) []byte {
	p.slots[slot], b.lent, b.used = b, true, true
	if p.sweeping == nil {
		p.sweeping = time.AfterFunc(IdleAfter, p.sweep)
	}
	return b.data[:n:n]
}

// sweep drops the buffers that have been idle since the last sweep.
func (p *Pool) sweep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for slot, b := range p.slots {
		switch {
		case b == nil:
		case b.lent || b.used:
			b.used = false
		case b.state.CompareAndSwap(kept, dropped) || b.state.Load() == dropped:
			p.drop(slot)
		}
	}
	if p.slots == [Slots]*buffer{} {
		p.sweeping = nil
	} else if p.sweeping != nil {
		p.sweeping.Reset(IdleAfter)
	}
}

func (p *Pool) drop(slot int) {
	if b := p.slots[slot]; b != nil {
		b.closeFile()
		_ = b.unmap() // fails only if done twice
		p.slots[slot] = nil
	}
}

func (b *buffer) closeFile() {
	if b.file != nil {
		_ = b.file.Close()
		b.file = nil
	}
}

// roundUp adds at most a quarter, so that messages of about one size share
// buffers. The result is a multiple of every page size.
func roundUp(n int) int {
	step := 64 << 10
	for 8*step < n {
		step *= 2
	}
	return (n + step - 1) / step * step
}
