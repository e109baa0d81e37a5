//go:build linux

package main

import (
	"io/fs"
	"math"
	"net"
	"net/netip"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// A host is what doctor reads of the machine, apart from its RDMA interfaces.
type host struct {
	root fs.FS
	cpus int
}

func thisHost() host { return host{os.DirFS("/"), runtime.GOMAXPROCS(0)} }

// read returns a file's text, or "" if it cannot be read.
func (h host) read(name string) string {
	b, _ := fs.ReadFile(h.root, name)
	return strings.TrimSpace(string(b))
}

func (h host) exists(name string) bool {
	_, err := fs.Stat(h.root, name)
	return err == nil
}

// list returns the names in a directory, or none if it cannot be read.
func (h host) list(dir string) (names []string) {
	entries, _ := fs.ReadDir(h.root, dir)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// fields returns the words that follow a label at the start of a line of a file.
func (h host) fields(name, label string) []string {
	for line := range strings.Lines(h.read(name)) {
		if rest, found := strings.CutPrefix(line, label); found {
			return strings.Fields(rest)
		}
	}
	return nil
}

const unlimited = math.MaxInt64

// limit returns one of the process's soft limits, such as "Max open files".
func (h host) limit(label string) (value int64, known bool) {
	words := h.fields("proc/self/limits", label)
	if len(words) == 0 {
		return 0, false
	}
	if words[0] == "unlimited" {
		return unlimited, true
	}
	value, err := strconv.ParseInt(words[0], 10, 64)
	return value, err == nil
}

// mayLockAnything reports whether the process has CAP_IPC_LOCK where it counts: in the first user namespace.
func (h host) mayLockAnything() bool {
	const capIPCLock = 1 << 14
	capabilities, _ := strconv.ParseUint(strings.Join(h.fields("proc/self/status", "CapEff:"), ""), 16, 64)
	users := strings.Fields(h.read("proc/self/uid_map"))
	return capabilities&capIPCLock != 0 && (len(users) == 0 || slices.Equal(users, []string{"0", "0", "4294967295"}))
}

// lacksModule reports whether the running kernel is known to have no such module.
func (h host) lacksModule(name string) bool {
	dir := path.Join("lib/modules", h.read("proc/sys/kernel/osrelease"))
	index := h.read(dir+"/modules.dep") + h.read(dir+"/modules.builtin")
	return index != "" && !h.exists("sys/module/"+name) && !strings.Contains(index, "/"+name+".ko")
}

// loadModule returns the commands that make a module available.
func (h host) loadModule(name string) []string {
	load := "sudo modprobe " + name
	switch {
	case h.exists("sys/module/" + name):
		return nil
	case h.lacksModule(name):
		return []string{`sudo apt-get install "linux-modules-extra-$(uname -r)"  # Ubuntu; elsewhere, a kernel that has ` + name, load}
	}
	return []string{load}
}

// mainInterface guesses the interface that reaches other hosts: that of the
// default route, or else of any route.
func (h host) mainInterface() string {
	name := "eth0"
	for line := range strings.Lines(h.read("proc/net/route")) {
		switch route := strings.Fields(line); {
		case len(route) < 2 || route[0] == "Iface":
		case route[1] == "00000000":
			return route[0]
		default:
			name = route[0]
		}
	}
	return name
}

// interfaceName returns "" if no interface of this network namespace has the index.
func interfaceName(index int) string {
	if ifi, err := net.InterfaceByIndex(index); err == nil {
		return ifi.Name
	}
	return ""
}

// interfacesOf returns the network interfaces of a device's port.
func (h host) interfacesOf(device string, port int) (names []string) {
	dir := path.Join("sys/class/infiniband", device)
	if parent := h.read(dir + "/parent"); parent != "" { // Soft-RoCE
		return []string{parent}
	}
	for _, name := range h.list(dir + "/device/net") {
		if n, _ := strconv.Atoi(h.read(path.Join(dir, "device/net", name, "dev_port"))); n == port-1 {
			names = append(names, name)
		}
	}
	return names
}

// addressesOf returns the IP addresses of a network interface.
func addressesOf(name string) (ips []netip.Addr) {
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return nil
	}
	addrs, _ := ifi.Addrs() // none is the right answer for an interface that has just gone
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			ips = append(ips, prefix.Addr().Unmap())
		}
	}
	return ips
}
