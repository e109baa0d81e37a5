package cpu

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Core returns the number of the core that the caller is running on, or -1.
func Core() int {
	if core, ok := coreRegister(); ok {
		return core
	}
	core := int32(-1)
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0)
	return int(core)
}
