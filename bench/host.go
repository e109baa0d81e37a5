//go:build linux

package main

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/klauspost/cpuid/v2"
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/bench/internal/results"
	"github.com/ringlane/ringlane/internal/cpu"
	"github.com/ringlane/ringlane/internal/units"
)

var cpuLimit = sync.OnceValue(func() cpu.Quota { return cpu.ReadQuota(os.DirFS("/")) })

func thisMachine() results.Machine {
	var name unix.Utsname
	_ = unix.Uname(&name)
	return results.Machine{
		CPU:   cmp.Or(cpuid.CPU.BrandName, runtime.GOARCH),
		Cores: runtime.NumCPU(), GOMAXPROCS: runtime.GOMAXPROCS(0),
		Kernel: unix.ByteSliceToString(name.Release[:]), Go: runtime.Version(), Quota: cpuLimit().Cores,
	}
}

// consumed returns this process's CPU time and, if asked, its memory: its share of every page that
// it maps, and its page tables. Socket buffers and other kernel objects are not in it.
func consumed(withMemory bool) (consumption, error) {
	var c consumption
	if withMemory {
		debug.FreeOSMemory()
		for file, field := range map[string]string{"smaps_rollup": "\nPss:", "status": "\nVmPTE:"} {
			text, err := os.ReadFile("/proc/self/" + file)
			_, rest, _ := strings.Cut(string(text), field)
			var kib int64
			if _, scanErr := fmt.Sscan(rest, &kib); scanErr != nil {
				return c, fmt.Errorf("read memory use from /proc/self/%s: %w", file, cmp.Or(err, scanErr))
			}
			c.Memory += kib << 10
		}
	}
	c.CPU = cpu.ProcessTime()
	return c, nil
}

// hostLoad watches the cores that this process may use for a moment, while it does nothing itself.
// The load average alone would not do: it lags by a minute, and counts cores that we cannot use.
func hostLoad() results.Load {
	const watch = 100 * time.Millisecond
	start, before := time.Now(), idleTime()
	time.Sleep(watch)
	idle := float64(idleTime()-before) / float64(time.Since(start))
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil || before == 0 {
		return results.Load{}
	}
	return results.Load{Average: float64(info.Loads[0]) / (1 << unix.SI_LOAD_SHIFT), Cores: runtime.NumCPU(), Idle: min(idle, float64(runtime.NumCPU()))}
}

// idleTime returns how long the cores that this process may use have been idle, or 0 if unknown.
func idleTime() (total time.Duration) {
	const tick = 10 * time.Millisecond
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed)
	stat, _ := os.ReadFile("/proc/stat")
	for line := range strings.Lines(string(stat)) {
		var core, user, nice, system, idle, iowait int64
		_, err := fmt.Sscanf(line, "cpu%d %d %d %d %d %d", &core, &user, &nice, &system, &idle, &iowait)
		if err == nil && !strings.HasPrefix(line, "cpu ") && allowed.IsSet(int(core)) {
			total += time.Duration(idle+iowait) * tick
		}
	}
	return total
}

// pin confines the process to the cores. It starts the program again, since the Go runtime counts
// its processors and starts threads before main.
func pin(list string) error {
	if list == "" {
		return nil
	}
	cores, err := units.ParseCores(list)
	if err != nil {
		return usageError{err}
	}
	var want unix.CPUSet
	for _, core := range cores {
		want.Set(core)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var have unix.CPUSet
	if err := unix.SchedGetaffinity(0, &have); err != nil || have == want {
		return err
	}
	if unix.SchedSetaffinity(0, &want) != nil || unix.SchedGetaffinity(0, &have) != nil || have != want {
		return fmt.Errorf("cannot run on all of the cores %s; lscpu lists this machine's, and a container may have fewer", list)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return syscall.Exec(self, os.Args, os.Environ())
}

// rdmaHost returns an address of an interface that has an RDMA device, which loopback has not.
func rdmaHost() string {
	ipoib, _ := filepath.Glob("/sys/class/infiniband/*/device/net/*")
	roce, _ := filepath.Glob("/sys/class/infiniband/*/ports/*/gid_attrs/ndevs/*")
	var names []string
	for _, path := range roce {
		if name, err := os.ReadFile(path); err == nil {
			names = append(names, strings.TrimSpace(string(name)))
		}
	}
	for _, path := range ipoib {
		names = append(names, filepath.Base(path))
	}
	for _, name := range names {
		ifi, err := net.InterfaceByName(name)
		if err != nil || ifi.Flags&net.FlagRunning == 0 {
			continue
		}
		addrs, _ := ifi.Addrs()
		for _, addr := range addrs {
			if ip, ok := addr.(*net.IPNet); ok && ip.IP.IsGlobalUnicast() {
				return ip.IP.String()
			}
		}
	}
	return ""
}

// hasSoftwareRDMA looks for the drivers of Soft-RoCE and Soft-iWARP.
func hasSoftwareRDMA() bool {
	_, rxe := os.Stat("/sys/module/rdma_rxe")
	_, siw := os.Stat("/sys/module/siw")
	return rxe == nil || siw == nil
}
