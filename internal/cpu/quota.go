package cpu

import (
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Quota is the tightest limit that a process's control groups put on its CPU time.
type Quota struct {
	// Cores is how many cores' worth of time the limit allows, or 0 if there is no limit.
	Cores float64

	root fs.FS
	dir  string // of the group that sets the limit
}

// ReadQuota finds the calling process's quota, given the root file system. It understands both
// versions of control groups, wherever they are mounted. A file that is missing sets no limit.
func ReadQuota(root fs.FS) Quota {
	q := Quota{root: root}
	mounts := groupMounts(q.read("proc/self/mountinfo"))
	for line := range strings.Lines(q.read("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3) // ID, controllers, group
		if len(fields) != 3 || fields[1] != "" && !hasCPU(fields[1]) {
			continue
		}
		for _, m := range mounts {
			if m.unified == (fields[1] == "") {
				q.tighten(m, path.Clean("/"+fields[2]))
			}
		}
	}
	return q
}

// tighten applies the limits of a group and of those of its ancestors that the mount shows.
func (q *Quota) tighten(m groupMount, group string) {
	below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(m.root, "/")+"/")
	if !ok {
		return
	}
	for below = path.Clean("/" + below); ; below = path.Dir(below) {
		dir := path.Join(".", m.point, below)
		limit := q.read(dir, "cpu.max")
		if !m.unified {
			limit = q.read(dir, "cpu.cfs_quota_us") + " " + q.read(dir, "cpu.cfs_period_us")
		}
		if cores := parseLimit(limit); cores > 0 && (q.Cores == 0 || cores < q.Cores) {
			q.Cores, q.dir = cores, dir
		}
		if below == "/" {
			return
		}
	}
}

// Throttled returns for how long the quota has kept the group from running, summed over the cores.
// It is 0 if there is no quota.
func (q Quota) Throttled() time.Duration {
	if q.Cores == 0 {
		return 0
	}
	for line := range strings.Lines(q.read(q.dir, "cpu.stat")) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		n, _ := strconv.ParseInt(value, 10, 64)
		switch name {
		case "throttled_usec":
			return time.Duration(n) * time.Microsecond
		case "throttled_time":
			return time.Duration(n)
		}
	}
	return 0
}

func (q Quota) read(name ...string) string {
	b, _ := fs.ReadFile(q.root, path.Join(name...))
	return string(b)
}

// A groupMount shows the control groups below root in the directory point.
type groupMount struct {
	root, point string
	unified     bool // version 2
}

var unescapeMount = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// groupMounts returns the mounts that may hold a CPU limit. See proc_pid_mountinfo(5).
func groupMounts(mountinfo string) (mounts []groupMount) {
	for line := range strings.Lines(mountinfo) {
		before, after, _ := strings.Cut(line, " - ")
		mount, system := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(system) < 2 {
			continue
		}
		if kind, options := system[0], system[len(system)-1]; kind == "cgroup2" || kind == "cgroup" && hasCPU(options) {
			mounts = append(mounts, groupMount{unescapeMount.Replace(mount[3]), unescapeMount.Replace(mount[4]), kind == "cgroup2"})
		}
	}
	return mounts
}

func hasCPU(controllers string) bool { return slices.Contains(strings.Split(controllers, ","), "cpu") }

// parseLimit reads "quota period" as a number of cores. A quota of "max" or -1 gives 0.
func parseLimit(text string) float64 {
	if fields := strings.Fields(text); len(fields) == 2 {
		quota, _ := strconv.ParseUint(fields[0], 10, 64)
		if period, _ := strconv.ParseUint(fields[1], 10, 64); period > 0 {
			return float64(quota) / float64(period)
		}
	}
	return 0
}
