package transport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/ringlane/ringlane/internal/race"
	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/transport/internal/datagram/udp"
)

// The methods in this file are those of [net.UDPConn] that libraries look for.
// With them quic-go, for one, uses segmentation offload, ECN and batched reads.

var errFixedBuffers = fmt.Errorf(`%w: the buffers of a "ud" connection are fixed (set them in PacketConfig)`, errors.ErrUnsupported)

func (c *PacketConn) socket() (*net.UDPConn, error) {
	if link, ok := c.link.(*udp.Link); ok {
		return link.UDPConn, nil
	}
	return nil, c.opError("set", nil, errFixedBuffers)
}

// SyscallConn gives access to the UDP socket. Datagrams that are read or written
// through it are not counted by Stats.
//
// On "ud" it gives a stand-in socket on the IPv6 loopback address. Its Read
// receives the connection's datagrams, more slowly than ReadFrom, and shows IPv4
// senders under 64:ff9b::/96, where WriteMsgUDP reaches them. Its options have
// no effect, and its Write fails with an error that matches [errors.ErrUnsupported].
func (c *PacketConn) SyscallConn() (syscall.RawConn, error) {
	raw, err := c.link.SyscallConn()
	return raw, c.opError("raw-control", nil, err)
}

// SetReadBuffer sets the size of the UDP socket's receive buffer. On "ud" the size
// is fixed by [PacketConfig], and the error matches [errors.ErrUnsupported].
func (c *PacketConn) SetReadBuffer(bytes int) error {
	s, err := c.socket()
	if err != nil {
		return err
	}
	return s.SetReadBuffer(bytes)
}

// SetWriteBuffer sets the size of the UDP socket's send buffer. On "ud" the size
// is fixed by [PacketConfig], and the error matches [errors.ErrUnsupported].
func (c *PacketConn) SetWriteBuffer(bytes int) error {
	s, err := c.socket()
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
// On "ud", UDP_SEGMENT works, IP_TOS and IPV6_TCLASS are ignored, and others are refused.
func (c *PacketConn) WriteMsgUDP(b, oob []byte, addr *net.UDPAddr) (n, oobn int, err error) {
	to, err := c.destination(addr)
	if err != nil {
		return 0, 0, err
	}
	if err = checkDestination(to); err == nil {
		race.Sending()
		err = c.link.WriteMsg(b, oob, datagram.Unmap(to))
	}
	if err != nil {
		return 0, 0, c.writeError(to, err)
	}
	c.sent.Add(1)
	return len(b), len(oob), nil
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
