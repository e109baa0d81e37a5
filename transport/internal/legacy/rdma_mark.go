//go:build linux

package legacy

import (
	"cmp"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// Any user of a host can send an RDMA request that names another's source port.
// The listener would then write its proof into a plain client's connection. So a
// dialer whose request was accepted gives its TCP connection the highest hop
// limit, which nobody else can do for it, and the listener checks that.
const (
	rdmaHops  = 255
	plainHops = 128 // the highest default of common systems
)

// markSocket prepares a socket, before it is bound, to be the one that a request has named.
func markSocket(socket syscall.RawConn, to netip.Addr) (err error) {
	level, option := unix.IPPROTO_IP, unix.IP_TTL
	if to.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS
	}
	closed := socket.Control(func(fd uintptr) {
		err = cmp.Or(unix.SetsockoptInt(int(fd), level, option, rdmaHops),
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)) // to share the port with its reservation
	})
	if err = cmp.Or(closed, err); err != nil {
		return reason.Syscall("setsockopt", err)
	}
	return nil
}

// isMarked reports whether an accepted connection came with the mark. Linux
// keeps the handshake's hop limit in the multicast option, which TCP has no use for.
func isMarked(socket syscall.Conn, from netip.Addr) bool {
	level, option := unix.IPPROTO_IP, unix.IP_MULTICAST_TTL
	if from.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS
	}
	hops := 0
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { hops, _ = unix.GetsockoptInt(int(fd), level, option) })
	}
	return hops > plainHops
}
