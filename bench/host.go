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
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/klauspost/cpuid/v2"
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/bench/internal/results"
)

func thisMachine() results.Machine {
	var name unix.Utsname
	_ = unix.Uname(&name)
	return results.Machine{
		CPU:   cmp.Or(cpuid.CPU.BrandName, runtime.GOARCH),
		Cores: runtime.NumCPU(), GOMAXPROCS: runtime.GOMAXPROCS(0),
		Kernel: unix.ByteSliceToString(name.Release[:]), Go: runtime.Version(),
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
	var cpu unix.Timespec
	err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &cpu)
	c.CPU = time.Duration(cpu.Nano())
	return c, err
}

func parseCPUs(list string) (set unix.CPUSet, err error) {
	for item := range strings.SplitSeq(list, ",") {
		first, last, isRange := strings.Cut(strings.TrimSpace(item), "-")
		if !isRange {
			last = first
		}
		from, err1 := strconv.ParseUint(first, 10, 10)
		to, err2 := strconv.ParseUint(last, 10, 10)
		if err1 != nil || err2 != nil || from > to {
			return set, fmt.Errorf("cannot read the cores %q: write them like 2 or 0-3,8, from 0 to 1023", list)
		}
		for cpu := from; cpu <= to; cpu++ {
			set.Set(int(cpu))
		}
	}
	return set, nil
}

// pin confines the process to the cores. It starts the program again, since the Go runtime counts
// its processors and starts threads before main.
func pin(list string) error {
	if list == "" {
		return nil
	}
	want, err := parseCPUs(list)
	if err != nil {
		return usageError{err}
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
