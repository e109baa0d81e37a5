// Package datagram is the contract between transport.PacketConn and the links
// that carry its datagrams.
package datagram

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"
)

// Packet is one datagram of a batch.
type Packet struct {
	// Data is the payload. A read that copies fills it up to its capacity and
	// then sets its length.
	Data []byte
	// Addr is the sender after a read, and the destination for a write.
	Addr netip.AddrPort
	// Truncated reports that the datagram was longer than Data's capacity.
	Truncated bool
}

// Link moves datagrams. Its methods behave as those of transport.PacketConn,
// except that arguments are already checked, batches are never empty, and errors
// come without a net.OpError around them. All may be called concurrently.
type Link interface {
	// Read and Write are batches of one, kept apart because a slice passed
	// through an interface would be allocated.
	Read(b []byte) (Packet, error)
	Write(b []byte, to netip.AddrPort) error

	// ReadMsg is Read with the control messages and flags of recvmsg.
	ReadMsg(b, oob []byte) (p Packet, oobn, flags int, err error)
	ReadBatch(ps []Packet) (int, error)
	BorrowBatch(ps []Packet) (int, error)
	WriteBatch(ps []Packet) (int, error)
	// WriteMsg is Write with the control messages of sendmsg.
	WriteMsg(b, oob []byte, to netip.AddrPort) error
	SyscallConn() (syscall.RawConn, error)

	// Reserve lends a buffer that Commit sends. The caller serialises the two.
	Reserve(n int) ([]byte, error)
	Commit(n int, to netip.AddrPort) error

	MaxPayload(to netip.AddrPort) (int, error)
	LocalAddr() netip.AddrPort
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
	// Counters brings the link's counters up to date. It works after Close.
	Counters() *Counters
	Close() error
}

// Counters are the events that only a link can see. transport.PacketStats
// describes them.
type Counters struct {
	Overflows, Strays, Looped, Failed, Resolutions atomic.Uint64
}

// TooLong is the error for a payload of n bytes where limit is the most.
func TooLong(n, limit int) error {
	return fmt.Errorf("%w: %d bytes, and the path carries %d (split the message; MaxPayload gives the limit)",
		syscall.EMSGSIZE, n, limit)
}

// Unmap turns an IPv4-mapped address into plain IPv4, so that a peer has one name.
func Unmap(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap(), a.Port())
}
