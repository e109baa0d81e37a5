package cpu

import (
	"time"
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

// ProcessTime returns the CPU time that all the threads of this process have used. It bypasses the
// runtime's accounting for system calls, which would wake the monitor thread of an idle process.
func ProcessTime() time.Duration {
	var t unix.Timespec
	_, _, _ = unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_PROCESS_CPUTIME_ID, uintptr(unsafe.Pointer(&t)), 0)
	return time.Duration(t.Nano())
}
