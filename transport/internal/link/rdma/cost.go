//go:build linux

package rdma

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
)

// The sizes of a lane's rings, which are powers of two.
const (
	MinRing     = 32 << 10
	DefaultRing = 256 << 10
	MaxRing     = flow.MaxWindow
)

// What an mlx5 card pins for a lane's queues. Other devices pin less.
const (
	completionQueueBytes = 128 * 64
	queuePairBytes       = 64*16 + sendSlots*256
)

// Cost returns what a lane with rings of that size takes from its process. The
// descriptors of a device, a dozen at most, are shared by all its lanes.
func Cost(ring int) link.Cost {
	queues := wholePages(completionQueueBytes) + wholePages(queuePairBytes)
	return link.Cost{
		Locked:   2*wholePages(ring) + queues,
		Mappings: 3,
		Address:  int64(mappingSize(ring)) + queues,
		// A loan that crosses a ring's end touches up to half a ring more.
		Resident: 2*wholePages(ring+ring/2) + queues,
	}
}

// wholePages rounds up to the unit in which the kernel counts pinned memory.
func wholePages(bytes int) int64 {
	page := kernel.CurrentPinning().PageSize
	return int64((bytes + page - 1) / page * page)
}

func checkRing(size int) error {
	if size < MinRing || size > MaxRing || size&(size-1) != 0 {
		return fmt.Errorf("ring size %d: %w (use a power of two from %d to %d)", size, unix.EINVAL, MinRing, MaxRing)
	}
	return nil
}
