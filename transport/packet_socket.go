package transport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/datagram/udp"
)

// The methods in this file are those of [net.UDPConn] that libraries look for.
// With them quic-go, for one, uses segmentation offload, ECN and batched reads.

var errNoSocket = fmt.Errorf(`%w: a "ud" connection has no socket (for a library that looks for one, pass struct{ net.PacketConn }{c})`, errors.ErrUnsupported)

func (c *PacketConn) socket(op string) (*net.UDPConn, error) {
	if link, ok := c.link.(*udp.Link); ok {
		return link.UDPConn, nil
	}
	return nil, c.opError(op, nil, errNoSocket)
}

// SyscallConn gives access to the UDP socket. Datagrams that are read or written
// through it are not counted by Stats. On "ud" it returns an error that matches
// [errors.ErrUnsupported].
func (c *PacketConn) SyscallConn() (syscall.RawConn, error) {
	s, err := c.socket("raw-control")
	if err != nil {
		return nil, err
	}
	return s.SyscallConn()
}

// SetReadBuffer sets the size of the UDP socket's receive buffer. On "ud" the size
// is fixed by [PacketConfig], and the error matches [errors.ErrUnsupported].
func (c *PacketConn) SetReadBuffer(bytes int) error {
	s, err := c.socket("set")
	if err != nil {
		return err
	}
	return s.SetReadBuffer(bytes)
}

// SetWriteBuffer sets the size of the UDP socket's send buffer. On "ud" the size
// is fixed by [PacketConfig], and the error matches [errors.ErrUnsupported].
func (c *PacketConn) SetWriteBuffer(bytes int) error {
	s, err := c.socket("set")
	if err != nil {
		return err
	}
	return s.SetWriteBuffer(bytes)
}

// ReadMsgUDP reads a datagram into b and its control messages into oob, and returns
// their lengths, the flags of recvmsg and the sender. On "ud" there are no control
// messages, and the only flag is MSG_TRUNC.
func (c *PacketConn) ReadMsgUDP(b, oob []byte) (n, oobn, flags int, addr *net.UDPAddr, err error) {
	p, oobn, flags, err := c.link.ReadMsg(b[:len(b):len(b)], oob)
	if err != nil {
		return 0, 0, 0, nil, c.opError("read", nil, err)
	}
	c.countRead(p)
	return len(p.Data), oobn, flags, net.UDPAddrFromAddrPort(p.Addr), nil
}

// WriteMsgUDP sends b to addr with the control messages in oob, and returns how much
// of each it sent. Stats counts one datagram, even if oob asks the kernel to split it.
// On "ud", oob must be empty.
func (c *PacketConn) WriteMsgUDP(b, oob []byte, addr *net.UDPAddr) (n, oobn int, err error) {
	if len(oob) == 0 {
		n, err = c.WriteTo(b, addr)
		return n, 0, err
	}
	s, err := c.socket("write")
	if err != nil {
		return 0, 0, err
	}
	if n, oobn, err = s.WriteMsgUDP(b, oob, addr); err == nil {
		c.sent.Add(1)
	}
	return n, oobn, err
}

// Read reads a datagram into b, as ReadFrom does, without its sender.
func (c *PacketConn) Read(b []byte) (int, error) {
	n, _, err := c.ReadFromAddrPort(b)
	return n, err
}

// Write always fails, as on a UDP socket that is not connected. Use WriteTo.
func (c *PacketConn) Write([]byte) (int, error) {
	return 0, c.opError("write", nil, checkDestination(netip.AddrPort{}))
}

// RemoteAddr returns nil, since the connection has no fixed peer.
func (c *PacketConn) RemoteAddr() net.Addr { return nil }
