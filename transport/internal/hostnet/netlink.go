//go:build linux

// Package hostnet asks the kernel where a TCP connection would go: by which
// route, and to which listening socket.
package hostnet

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

var (
	native       = binary.NativeEndian
	errMalformed = errors.New("malformed netlink reply")
)

// ask sends one request and returns the body of its reply, held in buf. The
// socket is made anew because it fixes the network namespace, which must be
// the calling thread's. The kernel answers during the send, so nothing blocks.
func ask(protocol int, kind uint16, body, buf []byte) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, reason.Syscall("netlink socket", err)
	}
	defer unix.Close(fd)

	request := buf[:unix.SizeofNlMsghdr+len(body)]
	clear(request)
	native.PutUint32(request, uint32(len(request)))
	native.PutUint16(request[4:], kind)
	native.PutUint16(request[6:], unix.NLM_F_REQUEST)
	copy(request[unix.SizeofNlMsghdr:], body)
	if _, err := unix.Write(fd, request); err != nil {
		return nil, reason.Syscall("netlink write", err)
	}
	n, err := unix.Read(fd, buf)
	if err != nil {
		return nil, reason.Syscall("netlink read", err)
	}
	return parseReply(buf[:n])
}

func parseReply(b []byte) ([]byte, error) {
	if len(b) < unix.SizeofNlMsghdr+4 {
		return nil, errMalformed
	}
	length := int(native.Uint32(b))
	if length < unix.SizeofNlMsghdr+4 || length > len(b) {
		return nil, errMalformed
	}
	body := b[unix.SizeofNlMsghdr:length]
	if native.Uint16(b[4:]) == unix.NLMSG_ERROR {
		return nil, unix.Errno(-int32(native.Uint32(body)))
	}
	return body, nil
}

func family(ip netip.Addr) byte {
	if ip.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
