package udp

import (
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// configureSystem turns off two habits of Linux: fragmenting long datagrams, and
// handing a socket the traffic of groups that only other sockets have joined.
func configureSystem(s socket, ipv6, fragment bool) error {
	level, all, discover := unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, unix.IP_MTU_DISCOVER
	if ipv6 {
		level, all, discover = unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_ALL, unix.IPV6_MTU_DISCOVER
	}
	// Sandboxes such as gVisor, and kernels before 4.20 for IPv6, lack this option.
	_ = unix.SetsockoptInt(s, level, all, 0)
	if fragment {
		return nil
	}
	return unix.SetsockoptInt(s, level, discover, unix.IP_PMTUDISC_DO) // the same value in both families
}

// copyRouting gives a socket the options of another that can change its route.
func copyRouting(to, from socket) error {
	if device, _ := unix.GetsockoptString(from, unix.SOL_SOCKET, unix.SO_BINDTODEVICE); device != "" {
		if err := unix.BindToDevice(to, device); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	for _, o := range [][2]int{{unix.SOL_SOCKET, unix.SO_MARK}, {unix.IPPROTO_IP, unix.IP_TOS}, {unix.IPPROTO_IP, unix.IP_TRANSPARENT}, {unix.IPPROTO_IP, unix.IP_FREEBIND}} {
		if value, _ := unix.GetsockoptInt(from, o[0], o[1]); value != 0 {
			_ = unix.SetsockoptInt(to, o[0], o[1], value) // the process may have given up the privilege since
		}
	}
	return nil
}

// routeMTU asks the kernel about the route of a connected socket.
func routeMTU(c *net.UDPConn, ipv6 bool) (mtu int, err error) {
	level, option := unix.IPPROTO_IP, unix.IP_MTU
	if ipv6 {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_MTU
	}
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	err = control(raw, func(s socket) (err error) {
		mtu, err = unix.GetsockoptInt(s, level, option)
		return os.NewSyscallError("getsockopt", err)
	})
	return mtu, err
}

// drops returns how many datagrams the kernel has dropped at this socket.
func drops(c syscall.RawConn) (uint64, error) {
	var info [unix.SK_MEMINFO_VARS]uint32
	err := control(c, func(s socket) error { return getMemInfo(s, &info) })
	return uint64(info[unix.SK_MEMINFO_DROPS]), err
}
