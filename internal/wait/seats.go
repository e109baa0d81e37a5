//go:build linux

package wait

import (
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/cpu"
)

// Seats are words in shared memory where the two ends of a connection say which
// core they last spun on, counting from 1. On a busy host the kernel puts both
// on one core, and there each look only keeps the other from answering.
//
// The peer's word is a hint: a wrong one costs time and nothing else.
type Seats struct{ Own, Peer *atomic.Uint32 }

// shared takes this end's seat, and reports whether it is also the peer's.
func (s Seats) shared() bool {
	if s.Own == nil {
		return false
	}
	seat := uint32(cpu.Core() + 1)
	if s.Own.Load() != seat { // an idle store would take the line from the peer
		s.Own.Store(seat)
	}
	return seat != 0 && s.Peer.Load() == seat
}
