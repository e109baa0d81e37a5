//go:build linux

package rdma

import (
	"cmp"
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
)

const (
	minRing     = 32 << 10
	defaultRing = 256 << 10
	// maxBudget is the pinned memory past which rings are at their smallest,
	// whatever the limit allows.
	maxBudget = 256 << 20
	// budgetShare is the part of the remaining budget that one ring may take.
	// It leaves room for over 100 connections under a limit of 8 MiB.
	budgetShare = 112
)

// pinned is the bytes of all registered rings.
var pinned atomic.Int64

// ringSize returns the size for a new connection's two rings, at most wanted
// if that is not 0. The kernel has the last word on whether they fit.
func ringSize(wanted int) int {
	share := max((budget()-pinned.Load())/budgetShare, minRing)
	return min(1<<(bits.Len64(uint64(share))-1), cmp.Or(wanted, defaultRing), flow.MaxWindow)
}

func budget() int64 {
	var limit unix.Rlimit
	var capabilities [2]unix.CapUserData
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur >= maxBudget ||
		unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0]) == nil &&
			capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return maxBudget
	}
	return int64(limit.Cur)
}
