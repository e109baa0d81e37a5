//go:build linux

package kernel

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Pinning describes how a kernel pins memory.
type Pinning struct {
	// PageSize is the unit in which pinned memory is counted.
	PageSize int
	// MayShare is set if a read-only registration may pin a page that is still
	// shared, such as the zero page. The process's first write then goes to a
	// copy that the device never sees.
	MayShare bool
}

// CurrentPinning describes the [Current] kernel. A replacement differs from the
// host only if it has a Pinning method.
func CurrentPinning() Pinning {
	if k, ok := Current().(interface{ Pinning() Pinning }); ok {
		return k.Pinning()
	}
	return hostPinning()
}

// From Linux 6.2 the memory manager unshares such pages. Before that it is left
// to the driver, and MLNX_OFED 23.07-0.2.6.1 omits it.
var hostPinning = sync.OnceValue(func() Pinning {
	var name unix.Utsname
	var major, minor int
	_ = unix.Uname(&name)                                                               // cannot fail
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor) // an unknown version counts as old
	return Pinning{PageSize: os.Getpagesize(), MayShare: major < 6 || major == 6 && minor < 2}
})
