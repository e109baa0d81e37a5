//go:build linux

package rdma

import (
	"cmp"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// Any user of a host can make an offer that names another's source port. The
// listener would then write its proof into a plain client's connection. So a
// dialer whose offer was accepted marks its TCP connection with the highest hop
// limit, which no stranger can do for it, and the listener looks for that.
const (
	markedHops = 255
	plainHops  = 128 // the highest default of common systems
)

// Mark marks the socket, before it connects, as the one that the offer names.
func (o *Offer) Mark(socket syscall.RawConn) (err error) {
	level, option := unix.IPPROTO_IP, unix.IP_TTL
	if o.To.Addr().Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS
	}
	closed := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, markedHops) })
	if err = cmp.Or(closed, err); err != nil {
		o.Withdraw()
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
