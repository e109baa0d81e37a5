package pubsub

import (
	"errors"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

// batchSize is the most datagrams read or written in one call.
const batchSize = 16

// peer is an address in the form that its connection takes without allocating.
type peer struct {
	ip    netip.AddrPort
	other net.Addr // set instead of ip by connections that lack the AddrPort methods
}

func (p peer) addr() net.Addr {
	if p.other != nil {
		return p.other
	}
	return net.UDPAddrFromAddrPort(p.ip)
}

// endpoint uses the fastest methods that a connection has. It goes by the exact
// type, so that a wrapper which embeds a connection is never bypassed.
type endpoint struct {
	net.PacketConn
	foreign, corrupt, unsupported atomic.Uint64
}

// Rejects counts the datagrams that were dropped unread.
type Rejects struct {
	Foreign     uint64 // of another protocol, or meant for someone else
	Corrupt     uint64 // truncated, malformed or with a wrong checksum
	Unsupported uint64 // of a later version of the protocol
}

func (e *endpoint) rejects() Rejects {
	return Rejects{Foreign: e.foreign.Load(), Corrupt: e.corrupt.Load(), Unsupported: e.unsupported.Load()}
}

func (e *endpoint) peerOf(a net.Addr) peer {
	switch e.PacketConn.(type) {
	case *transport.PacketConn, *net.UDPConn:
		if u, ok := a.(*net.UDPAddr); ok && u.AddrPort().IsValid() {
			return peer{ip: netip.AddrPortFrom(u.AddrPort().Addr().Unmap(), uint16(u.Port))}
		}
	}
	return peer{other: a}
}

func (e *endpoint) write(b []byte, to peer) (err error) {
	if to.other == nil {
		switch c := e.PacketConn.(type) {
		case *transport.PacketConn:
			_, err = c.WriteToAddrPort(b, to.ip)
			return err
		case *net.UDPConn:
			_, err = c.WriteToUDPAddrPort(b, to.ip)
			return err
		}
	}
	_, err = e.WriteTo(b, to.other)
	return err
}

// writeBatch sends the Data of each packet to one peer, up to the first failure.
func (e *endpoint) writeBatch(ps []transport.Packet, to peer) error {
	if c, ok := e.PacketConn.(*transport.PacketConn); ok && to.other == nil && len(ps) > 1 {
		for i := range ps {
			ps[i].Addr = to.ip
		}
		_, err := c.WriteBatch(ps)
		return err
	}
	for _, p := range ps {
		if err := e.write(p.Data, to); err != nil {
			return err
		}
	}
	return nil
}

// serve passes each well-formed datagram to handle, which must not keep it, until
// the connection fails. It reads up to batch datagrams at a time.
func (e *endpoint) serve(batch int, handle func(*wire.Datagram, peer)) error {
	var d wire.Datagram
	read := e.reader(batch, func(b []byte, from peer) {
		var err error
		switch d, err = wire.Parse(b); {
		case err == nil:
			handle(&d, from)
		case errors.Is(err, wire.ErrForeign):
			e.foreign.Add(1)
		case errors.Is(err, wire.ErrUnsupported):
			e.unsupported.Add(1)
		default:
			e.corrupt.Add(1)
		}
	})
	for {
		if err := read(); err != nil {
			return err
		}
	}
}

// reader returns a function that reads once and passes what came to got.
func (e *endpoint) reader(batch int, got func([]byte, peer)) func() error {
	if c, ok := e.PacketConn.(*transport.PacketConn); ok {
		ps := make([]transport.Packet, batch)
		return func() error {
			n, err := c.BorrowBatch(ps)
			for _, p := range ps[:n] {
				got(p.Data, peer{ip: p.Addr})
			}
			return err
		}
	}
	b := make([]byte, 1<<16)
	return func() (err error) {
		var n int
		var from peer
		if c, ok := e.PacketConn.(*net.UDPConn); ok {
			n, from.ip, err = c.ReadFromUDPAddrPort(b)
		} else {
			n, from.other, err = e.ReadFrom(b)
		}
		if err == nil {
			got(b[:n], from)
		}
		return err
	}
}

// signal wakes the goroutine that waits on c, a channel with room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
