//go:build linux

package connect

import (
	"errors"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A dialer marks its handshake with a hop limit that no common system starts
// from, and a DSCP from the pool for local use. The first release takes any hop
// limit above 128 for a mark of its own.
const (
	markedHops = 96
	leastHops  = 81
	dscpEager  = 3 // the dialer wants a lane at once, and watches for the greeting
	dscpLater  = 7
	ecnBits    = 2 // below the DSCP in the traffic class
)

// A mark is what a handshake says of its dialer.
type mark uint8

const (
	unmarked mark = iota
	markedLater
	markedEager
)

// ipOptions names the socket options of one IP version.
type ipOptions struct{ level, hops, class, handshakeHops, receiveClass, packetOptions int }

// Linux keeps the handshake's hop limit in the multicast option, which TCP has no use for.
var (
	ipv4Options = ipOptions{unix.IPPROTO_IP, unix.IP_TTL, unix.IP_TOS, unix.IP_MULTICAST_TTL, unix.IP_RECVTOS, unix.IP_PKTOPTIONS}
	ipv6Options = ipOptions{unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, unix.IPV6_TCLASS, unix.IPV6_MULTICAST_HOPS, unix.IPV6_RECVTCLASS, unix.IPV6_2292PKTOPTIONS}
)

func optionsFor(ip netip.Addr) *ipOptions {
	if ip.Unmap().Is4() {
		return &ipv4Options
	}
	return &ipv6Options
}

// callersOptions holds what the marks have replaced on a dialer's socket.
type callersOptions struct {
	*ipOptions
	class, priority int32
}

var errOwnHops = reason.New(reason.Unsupported, "%w: Dialer.Control sets the hop limit, which Ringlane needs as a mark (leave it unset)", errors.ErrUnsupported)

// setMarks marks a socket before it connects. If the caller has had it, it may have options of theirs.
func setMarks(fd uintptr, to netip.Addr, m mark, callerHadIt bool) (callersOptions, error) {
	o, dscp := optionsFor(to), int32(dscpLater)
	if m == markedEager {
		dscp = dscpEager
	}
	saved := callersOptions{ipOptions: o}
	if callerHadIt {
		if hasOwnHops(fd, o) {
			return saved, errOwnHops
		}
		saved.class, saved.priority = intOption(fd, o.level, o.class), intOption(fd, unix.SOL_SOCKET, unix.SO_PRIORITY)
	}
	err := setIntOption(fd, o.level, o.hops, markedHops)
	if err == nil {
		err = saved.setClass(fd, dscp<<ecnBits)
	}
	if err != nil {
		saved.restore(fd)
		return saved, reason.New(reason.Unsupported, "mark the socket: %w (this kernel cannot set a socket's hop limit and DSCP)", err)
	}
	return saved, nil
}

// hasOwnHops reports whether the socket's hop limit differs from the system's.
// A server that checks it would drop a marked handshake.
func hasOwnHops(fd uintptr, o *ipOptions) bool {
	before := intOption(fd, o.level, o.hops)
	_ = setIntOption(fd, o.level, o.hops, -1)
	if intOption(fd, o.level, o.hops) == before {
		return false
	}
	_ = setIntOption(fd, o.level, o.hops, before)
	return true
}

// setClass sets the traffic class, and then the priority, which IP_TOS overwrites.
func (c *callersOptions) setClass(fd uintptr, class int32) error {
	err := setIntOption(fd, c.level, c.ipOptions.class, class)
	if c.priority != 0 {
		_ = setIntOption(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, c.priority) // the caller could set it
	}
	return err
}

func (c *callersOptions) restore(fd uintptr) {
	_ = setIntOption(fd, c.level, c.hops, -1)
	_ = c.setClass(fd, c.class)
}

// readMark returns the mark that an accepted socket's handshake came with.
func readMark(fd uintptr, from netip.Addr) mark {
	o := optionsFor(from)
	if hops := intOption(fd, o.level, o.handshakeHops); hops < leastHops || hops > markedHops {
		return unmarked
	}
	_ = setIntOption(fd, o.level, o.receiveClass, 1) // a failure shows as no message
	var b [128]byte
	for rest := socketOption(fd, o.level, o.packetOptions, b[:]); len(rest) >= unix.SizeofCmsghdr; {
		header, data, more, err := unix.ParseOneSocketControlMessage(rest)
		if rest = more; err != nil {
			break
		}
		if int(header.Level) != o.level || int(header.Type) != o.class || len(data) == 0 {
			continue
		}
		switch data[0] >> ecnBits { // the value is an int, and both architectures are little-endian
		case dscpEager:
			return markedEager
		case dscpLater:
			return markedLater
		}
	}
	return unmarked
}

var errSteered = reason.New(reason.Unsupported, "%w: the socket is steered by a mark or bound to a device, which only TCP obeys (leave those unset in Dialer.Control)", errors.ErrUnsupported)

// isSteered reports whether routing treats the socket specially. That can be set from outside, as by ip vrf exec.
func isSteered(fd uintptr) bool {
	device, _ := unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
	return device != "" || intOption(fd, unix.SOL_SOCKET, unix.SO_MARK) != 0
}

func checkSteering(raw syscall.RawConn) (err error) {
	_ = raw.Control(func(fd uintptr) { // a closed socket fails elsewhere
		if isSteered(fd) {
			err = errSteered
		}
	})
	return err
}
