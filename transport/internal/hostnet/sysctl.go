//go:build linux

package hostnet

import (
	"os"
	"strconv"
	"strings"
	"sync"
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

// NamesEveryUser reports whether this process's user namespace has an id for
// every user, as the first one does.
var NamesEveryUser = sync.OnceValue(func() bool {
	b, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.HasSuffix(strings.TrimSpace(string(b)), " 4294967295")
})
