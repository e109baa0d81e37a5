package connect

import (
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// receiveNow is recv without waiting: it returns 0 and no error if there is nothing.
// Package unix's form allocates the sender's address.
func receiveNow(fd uintptr, p []byte, flags int) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), uintptr(flags|unix.MSG_DONTWAIT), 0, 0)
	switch {
	case errno == unix.EAGAIN:
		return 0, nil
	case errno != 0:
		return 0, os.NewSyscallError("read", errno)
	case n == 0:
		return 0, io.EOF
	}
	return int(n), nil
}

// socketOption reads an option of any size into b, and returns the part that was filled.
func socketOption(fd uintptr, level, option int, b []byte) []byte {
	size := uint32(len(b))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, fd, uintptr(level), uintptr(option), uintptr(unsafe.Pointer(&b[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return nil
	}
	return b[:min(int(size), len(b))]
}

// intOption and setIntOption are for the options that each connection needs. They cannot
// block, so they spare the scheduler's bookkeeping, which costs as much as the call.
func intOption(fd uintptr, level, option int) (value int32) {
	socketOption(fd, level, option, (*[4]byte)(unsafe.Pointer(&value))[:])
	return value
}

func setIntOption(fd uintptr, level, option int, value int32) error {
	if _, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, fd, uintptr(level), uintptr(option), uintptr(unsafe.Pointer(&value)), 4, 0); errno != 0 {
		return errno
	}
	return nil
}

// disconnect resets a TCP connection and keeps its socket, by connecting it to AF_UNSPEC.
func disconnect(fd uintptr) {
	var nowhere unix.RawSockaddr
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
}

// currentNode returns the NUMA node of the core that the caller runs on, or -1.
func currentNode() int {
	var core, node uint32
	if _, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), uintptr(unsafe.Pointer(&node)), 0); errno != 0 {
		return -1
	}
	return int(node)
}
