//go:build linux

package legacy

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A TCPDialFunc makes the TCP connection of [DialRDMA], without MPTCP. It calls
// control on the socket and then binds it to from.
type TCPDialFunc = func(ctx context.Context, from netip.AddrPort, control func(syscall.RawConn) error) (*net.TCPConn, error)

// DialRDMA connects to a listener of the first release. If from has no address
// or no port, they are chosen as for TCP. The error matches [ErrGreet] if the
// listener is of a later release.
//
// The socket carries no bytes. It ends when the peer does, and has a linger of 0,
// which must stay. The lane's send ring is past the handshake's bytes.
func DialRDMA(ctx context.Context, dial TCPDialFunc, from, to netip.AddrPort, ring int, o link.Options) (*link.Lane, *net.TCPConn, error) {
	return dialRDMA(ctx, dial, from, to, ring, o, func(f rdmaFormat) rdma.DialFormat { return f })
}

// dialRDMA lets a test change the request.
func dialRDMA(ctx context.Context, dial TCPDialFunc, from, to netip.AddrPort, ring int, o link.Options,
	edit func(rdmaFormat) rdma.DialFormat,
) (*link.Lane, *net.TCPConn, error) {
	to = netip.AddrPortFrom(to.Addr().Unmap(), to.Port())
	from, release, err := reserveSource(from, to.Addr())
	if err != nil {
		return nil, nil, err
	}
	defer release()
	format := rdmaFormat{port: from.Port()}
	_, _ = rand.Read(format.nonce[:]) // never fails
	lane, err := rdma.Connect(ctx, from.Addr(), to, min(ring, rdmaMaxRing), o, edit(format))
	if err != nil {
		return nil, nil, err
	}
	socket, err := dial(ctx, from, func(raw syscall.RawConn) error { return markSocket(raw, to.Addr()) })
	if err == nil {
		// If the handshake fails from here on, the listener takes the socket for
		// a plain one, and must find it reset rather than cleanly ended.
		_ = socket.SetLinger(0)
		if err = answerProof(ctx, lane, socket, format.nonce); err == nil {
			return lane, socket, nil
		}
		_ = socket.Close()
	}
	rdma.Discard(lane)
	return nil, nil, err
}

// reserveSource completes the TCP connection's source address. The request names
// the port before the connection is made, so a spare socket holds it until release.
func reserveSource(from netip.AddrPort, to netip.Addr) (_ netip.AddrPort, release func(), _ error) {
	ip := from.Addr().Unmap()
	if !ip.IsValid() || ip.IsUnspecified() {
		route, err := hostnet.RouteTo(to)
		if err != nil {
			return from, nil, reason.New(reason.Route, "%w", err)
		}
		ip = route.Source
	}
	if from.Port() != 0 {
		return netip.AddrPortFrom(ip, from.Port()), func() {}, nil
	}
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: ip.As16()})
	if ip.Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return from, nil, reason.Syscall("socket", err)
	}
	release = func() { _ = unix.Close(fd) }
	// SO_REUSEADDR comes after the bind, so that the port is one that nobody else has.
	if err = unix.Bind(fd, address); err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	if err == nil {
		address, err = unix.Getsockname(fd)
	}
	if err != nil {
		release()
		return from, nil, reason.Syscall("bind", err)
	}
	var port int
	switch address := address.(type) {
	case *unix.SockaddrInet4:
		port = address.Port
	case *unix.SockaddrInet6:
		port = address.Port
	}
	return netip.AddrPortFrom(ip, uint16(port)), release, nil
}

// answerProof waits for the listener's proof on the socket, and answers it in the lane.
func answerProof(ctx context.Context, lane *link.Lane, socket *net.TCPConn, nonce [nonceSize]byte) error {
	var proof [proofSize]byte
	n, err := peekSocket(ctx, socket, proof[:])
	switch {
	case ctx.Err() != nil:
		return reason.New(reason.Timeout, "no answer from %v while awaiting its proof over TCP: %w (check that the server is calling Accept)",
			socket.RemoteAddr(), ctx.Err())
	case err != nil:
		return err
	case n == 0:
		return reason.New(reason.Peer, "%w: the TCP connection ended before the listener's proof (check that the server is running)", unix.ECONNRESET)
	case n < proofSize || !bytes.HasPrefix(proof[:], nonce[:]):
		return reason.New(reason.Untrusted, "%w: the program on the RDMA port is not the one that TCP reaches (remove the proxy, or give them different ports)", unix.EACCES)
	}
	if _, err := io.ReadFull(socket, proof[:]); err != nil {
		return err
	}
	_, _ = lane.Send.Write(proof[nonceSize:]) // the ring is empty
	lane.Sent()
	return nil
}

// peekSocket waits until the socket has bytes or has ended, and copies what is there.
func peekSocket(ctx context.Context, socket *net.TCPConn, b []byte) (n int, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = socket.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	err = raw.Read(func(fd uintptr) bool {
		// Calling poll first leaves a pending reset for the program to read.
		state := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		for {
			if _, err := unix.Poll(state, 0); !errors.Is(err, unix.EINTR) {
				break
			}
		}
		if state[0].Revents == unix.POLLIN {
			n, _, _ = unix.Recvfrom(int(fd), b, unix.MSG_PEEK)
		}
		return state[0].Revents != 0
	})
	if !stop() {
		<-interrupted
		_ = socket.SetReadDeadline(time.Time{})
	}
	return max(n, 0), err
}
