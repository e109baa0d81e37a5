//go:build linux

package main

import (
	"fmt"
	"math"
	"strconv"

	"github.com/ringlane/ringlane/internal/wait"
)

const (
	// plannedConnections is how many connections the limits should leave room for.
	plannedConnections = 10_000
	// A connection takes at most four mappings, and transport leaves a quarter of them to Go.
	mappingsPerConnection = 4

	usualLockedMemory = 8 << 20
	ampleLockedMemory = 1 << 30

	// spinningCPUs is the least under which adaptive waiting spins.
	spinningCPUs = 2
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
	const (
		check    = "cpu"
		sleeping = "; waits sleep instead of spinning, so round trips gain little over TCP"
	)
	switch quota := wait.Quota(e.root); {
	case quota < spinningCPUs:
		e.add(warning, check, "", fmt.Sprintf("the CPU quota is %.3g%s", quota, sleeping),
			"sudo systemctl set-property UNIT CPUQuota=200%",
			"# Docker: docker update --cpus 2 CONTAINER; Kubernetes: a CPU limit of 2 or more, or none")
	case e.cpus < spinningCPUs:
		e.add(warning, check, "", "GOMAXPROCS is 1"+sleeping,
			"unset GOMAXPROCS; taskset -pc 0,1 $$  # or any two cores")
	case math.IsInf(quota, 1):
		e.add(ok, check, "", fmt.Sprintf("GOMAXPROCS is %d, with no CPU quota", e.cpus))
	default:
		e.add(ok, check, "", fmt.Sprintf("GOMAXPROCS is %d, with a CPU quota of %.3g", e.cpus, quota))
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
