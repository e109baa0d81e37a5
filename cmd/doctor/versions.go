//go:build linux

package main

import (
	"fmt"
	"os"
	"path"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/ringlane/ringlane/internal/environ"
)

// versions holds what a reader of -report needs to know of the software.
type versions struct {
	Date         string            `json:"date"`
	Ringlane     string            `json:"ringlane"`
	Go           string            `json:"go"`
	Architecture string            `json:"architecture"`
	PageSize     int               `json:"page_size"`
	Processor    string            `json:"processor,omitempty"`
	Distribution string            `json:"distribution,omitempty"`
	Modules      map[string]string `json:"modules,omitempty"` // only those from outside the kernel's tree have a version
	Variables    map[string]string `json:"variables,omitempty"`
}

func (h host) versions() *versions {
	v := &versions{
		Date: time.Now().UTC().Format(time.RFC3339), Ringlane: "unknown", Go: runtime.Version(), Architecture: runtime.GOARCH, PageSize: os.Getpagesize(),
		Processor:    strings.TrimLeft(strings.Join(h.fields("proc/cpuinfo", "model name"), " "), ": "),
		Distribution: strings.Trim(strings.Join(h.fields("etc/os-release", "PRETTY_NAME="), " "), `"`),
		Modules:      map[string]string{}, Variables: map[string]string{},
	}
	if build, found := debug.ReadBuildInfo(); found && build.Main.Version != "" {
		v.Ringlane = build.Main.Version
	}
	for driver, module := range rdmaModules {
		for _, name := range []string{driver, module, "ib_core"} {
			if version := h.read(path.Join("sys/module", name, "version")); version != "" {
				v.Modules[name] = version
			}
		}
	}
	for _, name := range environ.Known {
		if value, set := os.LookupEnv(name); set {
			v.Variables[name] = value
		}
	}
	return v
}

// counters returns a port's counters that are not zero, the vendor's own among them.
func (h host) counters(device string, port int) map[string]uint64 {
	counters := map[string]uint64{}
	for _, kind := range []string{"counters", "hw_counters"} {
		dir := fmt.Sprintf("sys/class/infiniband/%s/ports/%d/%s", device, port, kind)
		for _, name := range h.list(dir) {
			if n, _ := strconv.ParseUint(h.read(path.Join(dir, name)), 10, 64); n != 0 {
				counters[name] = n
			}
		}
	}
	return counters
}
