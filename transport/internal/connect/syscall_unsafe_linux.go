package connect

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// receiveNow is recv without waiting. Package unix's form allocates the sender's address.
func receiveNow(fd uintptr, p []byte, flags int) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), uintptr(flags|unix.MSG_DONTWAIT), 0, 0)
	if errno != 0 {
		return 0, errno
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
