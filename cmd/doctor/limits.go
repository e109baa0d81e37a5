//go:build linux

package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/ringlane/ringlane/internal/cpu"
	"github.com/ringlane/ringlane/internal/environ"
)

const (
	// plannedConnections is how many connections the limits should leave room for.
	plannedConnections = 10_000
	// A connection takes at most four mappings, and transport leaves a quarter of them to Go.
	mappingsPerConnection = 4

	usualLockedMemory = 8 << 20
	ampleLockedMemory = 1 << 30
)

var (
	raiseLockedMemory = []string{
		"sudo prlimit --pid $$ --memlock=unlimited  # this shell",
		"# systemd: LimitMEMLOCK=infinity; Docker: --ulimit memlock=-1; Kubernetes: add the IPC_LOCK capability",
	}
	raiseMappings    = "sudo sysctl -w vm.max_map_count=1048576"
	raiseDescriptors = []string{
		"sudo prlimit --pid $$ --nofile=1048576  # this shell",
		"# systemd: LimitNOFILE=1048576; Docker: --ulimit nofile=1048576",
	}
)

func (e *exam) checkLockedMemory() {
	const check = "locked-memory"
	switch limit, known := e.limit("Max locked memory"); {
	case e.mayLockAnything():
		e.add(ok, check, "", "no limit, thanks to CAP_IPC_LOCK; a process without it has one")
	case !known:
		e.unreadable(check, "/proc/self/limits")
	case limit == unlimited:
		e.add(ok, check, "", "no limit")
	case limit >= ampleLockedMemory:
		e.add(ok, check, "", size(limit))
	case limit >= usualLockedMemory:
		e.add(note, check, "", size(limit)+"; as it fills, rdma connections get smaller rings and then fall back to tcp", raiseLockedMemory...)
	default:
		e.add(warning, check, "", size(limit)+", which is enough for few rdma connections or none", raiseLockedMemory...)
	}
}

func (e *exam) checkMappings() {
	const check = "mappings"
	limit, err := strconv.Atoi(e.read("proc/sys/vm/max_map_count"))
	if err != nil {
		e.unreadable(check, "/proc/sys/vm/max_map_count")
		return
	}
	connections := limit / 4 * 3 / mappingsPerConnection
	message := fmt.Sprintf("vm.max_map_count is %d, enough for at least %d fast connections in a process", limit, connections)
	if connections < plannedConnections {
		e.add(warning, check, "", message, raiseMappings)
	} else {
		e.add(ok, check, "", message)
	}
}

// checkDescriptors sees the hard limit, or nearly, since Go raises the soft one to it.
func (e *exam) checkDescriptors() {
	const check = "descriptors"
	limit, known := e.limit("Max open files")
	message := fmt.Sprintf("a process may open %d; each connection takes one, as on TCP", limit)
	switch {
	case !known:
		e.unreadable(check, "/proc/self/limits")
	case limit < plannedConnections:
		e.add(warning, check, "", message, raiseDescriptors...)
	default:
		e.add(ok, check, "", message)
	}
}

func (e *exam) checkProcessors() {
	const check = "cpu"
	switch quota := cpu.ReadQuota(e.root).Cores; {
	case quota == 0:
		e.add(ok, check, "", fmt.Sprintf("GOMAXPROCS is %d, with no CPU quota", e.cpus))
	case quota < 1:
		e.add(warning, check, "", fmt.Sprintf("the CPU quota is %.3g; waits mostly sleep instead of spinning, so round trips gain less over TCP", quota),
			"sudo systemctl set-property UNIT CPUQuota=200%",
			"# Docker: docker update --cpus 2 CONTAINER; Kubernetes: a CPU limit of 2 or more, or none")
	default:
		e.add(ok, check, "", fmt.Sprintf("GOMAXPROCS is %d, with a CPU quota of %.3g", e.cpus, quota))
	}
}

// checkLoad compares the host's runnable tasks with its cores. The load average alone
// would lag by a minute, so the tasks that are runnable now must agree with it.
func (e *exam) checkLoad() {
	const check = "load"
	var average, longer float64
	var runnable int
	cores := strings.Count(e.read("proc/stat"), "\ncpu")
	if _, err := fmt.Sscanf(e.read("proc/loadavg"), "%g %g %g %d/", &average, &longer, &longer, &runnable); err != nil || cores == 0 {
		return // a sandbox may have neither file, which harms nothing
	}
	message := fmt.Sprintf("the load average is %.3g on %s", average, plural(cores, "core"))
	if others := runnable - 1; average >= float64(cores) && others >= cores {
		e.add(warning, check, "", "the host is busy: "+message+". Waits cannot spin while other tasks need the cores, so round trips gain much less over TCP",
			"ps -eo pcpu,pid,comm --sort=-pcpu | head  # shows what is running")
	} else if average >= float64(cores) {
		e.add(note, check, "", "the host has been busy in the last minute: "+message, "uptime  # wait for it to fall before you measure")
	} else {
		e.add(ok, check, "", message)
	}
}

func (e *exam) checkVariables() {
	for _, s := range environ.Strays(os.Environ()) {
		fix := "unset " + quote(s.Name)
		if s.Meant != "" {
			fix = fmt.Sprintf("export %s=%s; %s", s.Meant, quote(s.Value), fix)
		}
		e.add(warning, "variables", "", s.String(), fix)
	}
}

func (e *exam) unreadable(check, file string) {
	e.add(warning, check, "", "unknown, since "+file+" cannot be read", "sudo mount -t proc proc /proc")
}

func size(bytes int64) string {
	value, unit := float64(bytes), "bytes"
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if value >= 1024 {
			value, unit = value/1024, larger
		}
	}
	return fmt.Sprintf("%.4g %s", value, unit)
}
