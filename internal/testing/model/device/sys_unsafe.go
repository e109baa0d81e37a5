//go:build linux

package device

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// readable waits up to d for fd to have input. Short waits bypass the Go
// scheduler, whose monitor thread would otherwise wake for each of them.
func readable(fd int, d time.Duration) bool {
	p := unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	timeout := unix.NsecToTimespec(int64(d))
	if d > longestNap {
		n, _ := unix.Ppoll([]unix.PollFd{p}, &timeout, nil)
		return n > 0
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), 1, uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	return errno == 0 && n > 0
}

// takeRegister returns the last 8-byte store to a register of a UAR page, if
// there has been one since the last call.
func takeRegister(page []byte, offset int) (value [8]byte, ok bool) {
	register := (*atomic.Uint64)(unsafe.Pointer(&page[offset]))
	if register.Load() == 0 {
		return value, false
	}
	native.PutUint64(value[:], register.Swap(0))
	return value, true
}
