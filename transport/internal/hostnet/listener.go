//go:build linux

package hostnet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"
)

// ErrNoListener means that TCP would refuse the connection.
var ErrNoListener = errors.New("nothing listens there")

// A Listener identifies a listening TCP socket.
type Listener struct {
	Inode uint32
	Owner uint32 // user id
}

// The layouts of inet_diag_req_v2 and inet_diag_msg, from linux/inet_diag.h.
const (
	requestSize      = 56
	requestStates    = 4
	requestLocalPort = 8
	requestPeerPort  = 10
	requestLocalIP   = 12
	requestPeerIP    = 28
	requestInterface = 44
	requestCookie    = 48

	replySize  = 72
	replyState = 1
	replyOwner = 64
	replyInode = 68

	stateListen = 10
)

// FindListener returns the socket that a connection from source to the local
// address to, on the given interface, would reach. It runs the kernel's own
// lookup, so wildcards, dual stacks and SO_REUSEPORT count as they do for TCP.
func FindListener(source netip.Addr, to netip.AddrPort, ifindex int) (Listener, error) {
	var request [requestSize]byte
	request[0], request[1] = family(to.Addr()), unix.IPPROTO_TCP
	native.PutUint32(request[requestStates:], 1<<stateListen)
	binary.BigEndian.PutUint16(request[requestLocalPort:], to.Port())
	// A low port matches no existing connection; a random one spreads dials
	// over an SO_REUSEPORT group.
	binary.BigEndian.PutUint16(request[requestPeerPort:], uint16(1+rand.IntN(511)))
	copy(request[requestLocalIP:], to.Addr().AsSlice())
	copy(request[requestPeerIP:], source.AsSlice())
	native.PutUint32(request[requestInterface:], uint32(ifindex))
	native.PutUint64(request[requestCookie:], ^uint64(0))

	var buf [1024]byte
	reply, err := ask(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, request[:], buf[:])
	if errors.Is(err, unix.ENOENT) {
		return Listener{}, ErrNoListener
	}
	if err != nil {
		return Listener{}, fmt.Errorf("ask sock_diag who listens on %v: %w", to, err)
	}
	return parseListener(reply)
}

func parseListener(b []byte) (Listener, error) {
	if len(b) < replySize {
		return Listener{}, errMalformed
	}
	if b[replyState] != stateListen {
		return Listener{}, ErrNoListener
	}
	return Listener{Inode: native.Uint32(b[replyInode:]), Owner: native.Uint32(b[replyOwner:])}, nil
}
