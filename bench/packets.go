//go:build linux

package main

import (
	"context"
	"net"
	"net/netip"

	"github.com/ringlane/ringlane/transport"
)

const (
	batchSize = 32
	// socketBuffer gives package net's sockets the buffers that Ringlane asks for by default.
	socketBuffer = 4 << 20
)

// packetConn is what every datagram link's connections can do.
type packetConn interface {
	net.PacketConn
	ReadFromAddrPort([]byte) (int, netip.AddrPort, error)
	WriteToAddrPort([]byte, netip.AddrPort) (int, error)
	BorrowBatch([]transport.Packet) (int, error)
	WriteBatch([]transport.Packet) (int, error)
}

// listenPacket returns a connection that closes when the context ends.
func (s spec) listenPacket(ctx context.Context, address netip.AddrPort) (packetConn, error) {
	var c packetConn
	var err error
	if s.Link == "net-udp" {
		c, err = plain(net.ListenUDP("udp", net.UDPAddrFromAddrPort(address)))
	} else {
		c, err = new(transport.PacketConfig).ListenPacket(ctx, s.Link, address.String())
	}
	if err != nil {
		return nil, unavailable{err}
	}
	context.AfterFunc(ctx, func() { c.Close() })
	return c, nil
}

// plainUDP moves one datagram per system call.
type plainUDP struct {
	*net.UDPConn
	lent []byte
}

func plain(c *net.UDPConn, err error) (packetConn, error) {
	if err != nil {
		return nil, err
	}
	_, _ = c.SetReadBuffer(socketBuffer), c.SetWriteBuffer(socketBuffer)
	return plainUDP{c, make([]byte, 64<<10)}, nil
}

func (c plainUDP) ReadFromAddrPort(b []byte) (int, netip.AddrPort, error) {
	return c.ReadFromUDPAddrPort(b)
}

func (c plainUDP) WriteToAddrPort(b []byte, to netip.AddrPort) (int, error) {
	return c.WriteToUDPAddrPort(b, to)
}

func (c plainUDP) BorrowBatch(ps []transport.Packet) (int, error) {
	n, from, err := c.ReadFromUDPAddrPort(c.lent)
	if err != nil {
		return 0, err
	}
	ps[0] = transport.Packet{Data: c.lent[:n], Addr: from}
	return 1, nil
}

func (c plainUDP) WriteBatch(ps []transport.Packet) (int, error) {
	for i, p := range ps {
		if _, err := c.WriteToUDPAddrPort(p.Data, p.Addr); err != nil {
			return i, err
		}
	}
	return len(ps), nil
}
