package pubsub

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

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

func (p peer) is(q peer) bool {
	if p.other == nil || q.other == nil {
		return p.ip.IsValid() && p.ip == q.ip
	}
	return p.other.String() == q.other.String()
}

// endpoint uses the fastest methods that a connection has. It goes by the exact
// type, so that a wrapper which embeds a connection is never bypassed.
type endpoint struct {
	net.PacketConn
	foreign, corrupt, unsupported atomic.Uint64
}

// Rejects counts the datagrams, or on "shm" the peers, that were ignored.
type Rejects struct {
	Foreign     uint64 // of another protocol, or meant for someone else
	Corrupt     uint64 // truncated, malformed or with a wrong checksum
	Unsupported uint64 // of a later version of the protocol
}

func (e *endpoint) rejects() Rejects {
	return Rejects{Foreign: e.foreign.Load(), Corrupt: e.corrupt.Load(), Unsupported: e.unsupported.Load()}
}

func (e *endpoint) isUD() bool {
	c, ok := e.PacketConn.(*transport.PacketConn)
	return ok && c.Network() == "ud"
}

// maxPayload returns the size of the longest datagram to a peer, if the connection can tell.
func (e *endpoint) maxPayload(to peer) (int, error) {
	if c, ok := e.PacketConn.(*transport.PacketConn); ok {
		return c.MaxPayload(to.ip)
	}
	return 0, errors.ErrUnsupported
}

// close closes a connection that its user may have closed already.
func (e *endpoint) close() error {
	if err := e.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("pubsub: %w", err)
	}
	return nil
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

// writeBatch sends the Data of each packet to one peer. An error is about ps[n].
func (e *endpoint) writeBatch(ps []transport.Packet, to peer) (n int, err error) {
	if c, ok := e.PacketConn.(*transport.PacketConn); ok && to.other == nil && len(ps) > 1 {
		for i := range ps {
			ps[i].Addr = to.ip
		}
		return c.WriteBatch(ps)
	}
	for i, p := range ps {
		if err := e.write(p.Data, to); err != nil {
			return i, err
		}
	}
	return len(ps), nil
}

// passingErrors are what a socket's read reports of an ICMP message or a lack of memory.
// The next read works. On Windows the last two are WSAENETRESET and WSAECONNRESET.
var passingErrors = []syscall.Errno{
	syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EHOSTUNREACH, syscall.EHOSTDOWN, syscall.ENETUNREACH,
	syscall.ENETDOWN, syscall.EMSGSIZE, syscall.ENOBUFS, syscall.ENOMEM, 10052, 10054,
}

// serve passes each well-formed datagram to handle, which must not keep it, until
// the connection fails for good. It reads up to batch datagrams at a time.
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
			// A "ud" connection mends what it can by itself, so its errors are final.
			if errno, _ := errors.AsType[syscall.Errno](err); e.isUD() || !slices.Contains(passingErrors, errno) {
				return err
			}
			time.Sleep(time.Millisecond)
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
