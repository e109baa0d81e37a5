//go:build linux

package shmlog

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

var wakeByte byte = 1

// sendWake never blocks, so it goes past Go's scheduler, which in an idle process would
// wake its monitor thread as well. If the socket is full, the peer has wake-ups enough,
// and any other failure shows when the socket is read.
func sendWake(fd uintptr) {
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&wakeByte)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}
