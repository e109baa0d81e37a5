//go:build linux

package sa

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// registerAgent creates a MAD agent and stores its number in req.
func registerAgent(file *os.File, req *abi.MADRegReq2) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var errno unix.Errno
	err = raw.Control(func(fd uintptr) {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, fd, abi.IB_USER_MAD_REGISTER_AGENT2, uintptr(unsafe.Pointer(req)))
	})
	if errno != 0 {
		return errno
	}
	return err
}
