//go:build linux

package shm

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// word views the first 4 bytes of b, which is aligned, as an atomic.
func word(b []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&b[:4][0])) }

// wideWord is word for 8 bytes.
func wideWord(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[:8][0])) }

var wakeByte byte

// sendWake never blocks, so it skips the runtime's accounting for system
// calls, which would wake the monitor thread of an idle process. A failure
// means that the peer is gone, or has wake-ups enough waiting.
func sendWake(fd uintptr) {
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&wakeByte)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}

// drainWakes empties the socket of the wake-ups that an honest peer can have sent.
func drainWakes(fd uintptr) {
	var b [256]byte
	_, _, _ = unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&b)), uintptr(len(b)), unix.MSG_DONTWAIT, 0, 0)
}
