//go:build linux

package wait

import (
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// spinningQuota is the least CPU quota under which a process spins. Below it,
// one spinner and one worker together get the whole process throttled.
const spinningQuota = 2

var quotaAllowsSpinning = sync.OnceValue(func() bool { return Quota(os.DirFS("/")) >= spinningQuota })

// Quota returns how many CPUs' worth of time the process's control groups
// allow, or +Inf, given the root file system.
func Quota(root fs.FS) float64 {
	read := func(name string) string {
		b, _ := fs.ReadFile(root, name) // a missing file sets no limit
		return string(b)
	}
	quota := math.Inf(1)
	for line := range strings.Lines(read("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		// A container sees its own group at the mount's root, so every
		// ancestor is tried; their limits apply anyway.
		for group := path.Clean("/" + fields[2]); ; group = path.Dir(group) {
			if fields[1] == "" {
				quota = min(quota, ratio(read(path.Join("sys/fs/cgroup", group, "cpu.max"))))
			} else if slices.Contains(strings.Split(fields[1], ","), "cpu") {
				dir := path.Join("sys/fs/cgroup/cpu", group)
				quota = min(quota, ratio(read(dir+"/cpu.cfs_quota_us")+" "+read(dir+"/cpu.cfs_period_us")))
			}
			if group == "/" {
				break
			}
		}
	}
	return quota
}

// ratio parses "quota period", where a quota of "max" or -1 is no limit.
func ratio(text string) float64 {
	if fields := strings.Fields(text); len(fields) == 2 {
		quota, _ := strconv.ParseUint(fields[0], 10, 64)
		period, _ := strconv.ParseUint(fields[1], 10, 64)
		if quota > 0 && period > 0 {
			return float64(quota) / float64(period)
		}
	}
	return math.Inf(1)
}
