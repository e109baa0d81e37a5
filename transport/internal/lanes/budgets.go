//go:build linux

package lanes

import (
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	unlimited = math.MaxInt64
	// defaultLocked is the most that lanes pin unless the user says otherwise.
	defaultLocked = 256 << 20
)

// budgets returns the most that all lanes together may take, if the request is granted.
func budgets(r Request, replaces bool) link.Cost {
	b := link.Cost{Descriptors: unlimited, Resident: unlimited, Address: addressBudget()}
	// The Go runtime dies if it cannot get a mapping. Other packages of ours map memory too.
	used := Used()
	b.Mappings = int64(maxMappings())/4*3 - max(int64(mmap.Areas())-used.Mappings, 0)
	if r.Cost.Locked > 0 {
		b.Locked = lockedBudget(r.LockedMemory, r.Fixed)
	}
	if r.Fixed {
		return b
	}
	b.Resident = memoryLimit() / 4
	if limit := rlimit(unix.RLIMIT_NOFILE); r.Cost.Descriptors > 0 {
		descriptorLimit.Store(limit)
		if b.Descriptors = limit / 8; !replaces && lowestFree() > limit/2 {
			b.Descriptors = min(b.Descriptors, used.Descriptors)
		}
	}
	return b
}

// check returns an error if a lane's cost takes the total past a budget.
func check(cost, total, budget link.Cost) error {
	size := func(n int64) string { return units.Memory(float64(max(n, 0))) }
	switch {
	case cost.Locked > 0 && total.Locked > budget.Locked:
		return reason.New(reason.LockedMemory, "%w: lanes have used up their %s of locked memory (raise ulimit -l or Options.LockedMemory, or grant CAP_IPC_LOCK)", unix.ENOMEM, size(budget.Locked))
	case cost.Descriptors > 0 && total.Descriptors > budget.Descriptors:
		return reason.New(reason.Limit, "%w: the process has no descriptor to spare for a lane (raise ulimit -n)", unix.EMFILE)
	case total.Mappings > budget.Mappings:
		return reason.New(reason.Limit, "%w: lanes have used up their %d mappings (raise vm.max_map_count)", unix.ENOMEM, budget.Mappings)
	case total.Address > budget.Address:
		return reason.New(reason.Limit, "%w: lanes have used up their %s of address space (raise ulimit -v)", unix.ENOMEM, size(budget.Address))
	case total.Resident > budget.Resident:
		return reason.New(reason.Limit, "%w: the rings of all lanes could fill %s, a quarter of the memory (lower Options.RingSize, or raise the memory limit)", unix.ENOMEM, size(budget.Resident))
	}
	return nil
}

func rlimit(resource int) int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(resource, &limit) != nil {
		return unlimited
	}
	return int64(min(limit.Cur, unlimited))
}

// lockedBudget leaves a quarter of the limit to the program, for its own regions and datagrams.
func lockedBudget(chosen int64, fixed bool) int64 {
	budget := int64(unlimited)
	if limit := rlimit(unix.RLIMIT_MEMLOCK); limit != unlimited && !mayLockAnything() {
		if budget = limit; !fixed && chosen == 0 {
			budget = limit / 4 * 3
		}
	}
	switch {
	case chosen > 0:
		return min(budget, chosen)
	case fixed:
		return budget
	}
	return min(budget, defaultLocked)
}

// mayLockAnything reports whether the process has CAP_IPC_LOCK in the first user
// namespace, which is the only one where it counts.
func mayLockAnything() bool {
	var capabilities [2]unix.CapUserData
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0]) == nil &&
		capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && hostnet.NamesEveryUser()
}

var maxMappings = sync.OnceValue(func() int { return hostnet.Sysctl("vm/max_map_count", 65530)[0] })

// addressBudget is a quarter of the address space that the program has left.
func addressBudget() int64 {
	limit := rlimit(unix.RLIMIT_AS)
	if limit == unlimited {
		return unlimited
	}
	mapped := firstNumber("/proc/self/statm", 0) * int64(os.Getpagesize())
	return (limit - max(mapped-Used().Address, 0)) / 4
}

// memoryLimit is the host's memory, or less if the process's control group has a limit.
var memoryLimit = sync.OnceValue(func() int64 {
	limit := int64(unlimited)
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil {
		limit = int64(info.Totalram) * int64(info.Unit)
	}
	// A container sees its own group at the mount's root, so every ancestor is tried.
	groups, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 || fields[1] != "" && fields[1] != "memory" {
			continue
		}
		for group := fields[2] + "/"; group != ""; {
			group = group[:max(strings.LastIndexByte(group, '/'), 0)]
			limit = min(limit, firstNumber("/sys/fs/cgroup"+group+"/memory.max", limit),
				firstNumber("/sys/fs/cgroup/memory"+group+"/memory.limit_in_bytes", limit))
		}
	}
	return limit
})

func firstNumber(path string, otherwise int64) int64 {
	b, _ := os.ReadFile(path)
	first, _, _ := strings.Cut(strings.TrimSpace(string(b)), " ")
	if n, err := strconv.ParseInt(first, 10, 64); err == nil {
		return n
	}
	return otherwise
}

// lowestFree returns the number of the next descriptor. At least that many are open.
func lowestFree() int64 {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return unlimited
	}
	_ = unix.Close(fd)
	return int64(fd)
}

// descriptorLimit is the limit as it was when a lane last took a descriptor.
var descriptorLimit atomic.Int64

// Opened takes note of the program's newest socket. If its number shows that
// descriptors are running out, lanes give theirs up before any call fails.
func Opened(fd uintptr) {
	if limit := descriptorLimit.Load(); limit > 0 && int64(fd) > limit/4*3 && sheddable() > 0 {
		go shedHeld()
	}
}
