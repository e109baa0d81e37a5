package udp

import (
	"errors"
	"syscall"

	"golang.org/x/sys/windows"
)

type socket = syscall.Handle

// truncated reports whether a read cut its datagram short.
func truncated(_ int, err error) bool { return errors.Is(err, windows.WSAEMSGSIZE) }
