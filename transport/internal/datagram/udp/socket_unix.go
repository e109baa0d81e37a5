//go:build unix

package udp

import "syscall"

type socket = int

// truncated reports whether a read cut its datagram short.
func truncated(flags int, err error) bool { return err == nil && flags&syscall.MSG_TRUNC != 0 }
