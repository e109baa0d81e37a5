package cpu

import (
	"testing"
	"testing/fstest"
	"time"
)

func tree(files map[string]string) fstest.MapFS {
	root := fstest.MapFS{}
	for name, text := range files {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return root
}

const unifiedMount = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

func TestQuota(t *testing.T) {
	for name, c := range map[string]struct {
		groups, mounts string
		files          map[string]string
		cores          float64
		throttled      time.Duration
	}{
		"no limit": {"0::/a\n", unifiedMount, map[string]string{"sys/fs/cgroup/a/cpu.max": "max 100000\n"}, 0, 0},
		"a tighter parent": {"0::/a/b\n", unifiedMount, map[string]string{
			"sys/fs/cgroup/a/b/cpu.max": "400000 100000\n", "sys/fs/cgroup/a/b/cpu.stat": "throttled_usec 1\n",
			"sys/fs/cgroup/a/cpu.max": "50000 100000\n", "sys/fs/cgroup/a/cpu.stat": "nr_throttled 2\nthrottled_usec 7000\n",
		}, 0.5, 7 * time.Millisecond},
		"version 2 mounted elsewhere": {"0::/a\n", `30 24 0:26 / /my\040groups rw - cgroup2 none rw` + "\n", map[string]string{
			"my groups/a/cpu.max": "100000 100000\n",
		}, 1, 0},
		"version 1, in a group inside a container, with no symbolic link": {
			"4:cpuset:/x\n3:cpu,cpuacct:/docker/x/job\n0::/\n",
			"31 24 0:27 /docker/x /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n",
			map[string]string{
				"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
				"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "150000\n", "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
				"sys/fs/cgroup/cpu,cpuacct/job/cpu.stat": "throttled_time 900\n",
			}, 1.5, 900,
		},
		"a mount of another group": {"0::/ab\n", "30 24 0:26 /a /mnt rw - cgroup2 none rw\n", map[string]string{"mnt/cpu.max": "1 2\n"}, 0, 0},
	} {
		c.files["proc/self/cgroup"], c.files["proc/self/mountinfo"] = c.groups, c.mounts
		if q := ReadQuota(tree(c.files)); q.Cores != c.cores || q.Throttled() != c.throttled {
			t.Errorf("%s: got %v cores and %v, want %v and %v", name, q.Cores, q.Throttled(), c.cores, c.throttled)
		}
	}
}

func FuzzQuota(f *testing.F) {
	f.Add("0::/../a\n", unifiedMount, "-1 100000")
	f.Fuzz(func(t *testing.T, groups, mounts, limit string) {
		q := ReadQuota(tree(map[string]string{
			"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, "sys/fs/cgroup/cpu.max": limit, "sys/fs/cgroup/cpu.stat": limit,
		}))
		if q.Throttled(); !(q.Cores >= 0) {
			t.Errorf("quota %v", q.Cores)
		}
	})
}
