package transfer

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// writable reports whether this process may write to a byte, without changing it.
// A peer's write to a read-only mapping would otherwise crash the process.
//
// FUTEX_WAKE_OP has the kernel add zero to the word around the byte, atomically.
func writable(p *byte) bool {
	const wakeOpPrivate, addZero = 5 | 128, 1 << 28
	word := uintptr(unsafe.Pointer(p)) &^ 3 // a region's memory is never on a stack, so it does not move
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, word, wakeOpPrivate, 0, 0, word, addZero)
	runtime.KeepAlive(p)
	return errno != unix.EFAULT
}
