//go:build linux

package hostnet

import (
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// Sysctl returns the numbers of a setting such as "vm/max_map_count", or the
// defaults if it cannot be read.
func Sysctl(name string, defaults ...int) []int {
	b, _ := os.ReadFile("/proc/sys/" + name)
	fields := strings.Fields(string(b))
	if len(fields) != len(defaults) {
		return defaults
	}
	values := make([]int, len(fields))
	for i, field := range fields {
		var err error
		if values[i], err = strconv.Atoi(field); err != nil {
			return defaults
		}
	}
	return values
}

var maxMappings = sync.OnceValue(func() int { return Sysctl("vm/max_map_count", 65530)[0] })

// CheckMappings returns an error once connections hold three quarters of the
// mappings that a process may have. The Go runtime dies if it cannot get one.
func CheckMappings() error {
	if used := mmap.Areas(); used >= maxMappings()/4*3 {
		return reason.New(reason.Limit, "connections hold %d of this process's %d mappings (raise vm.max_map_count)", used, maxMappings())
	}
	return nil
}
