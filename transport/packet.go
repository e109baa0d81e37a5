package transport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/race"
	"github.com/ringlane/ringlane/transport/internal/datagram"
)

// Packet is one datagram of a batch. It has three fields:
//
//	Data      []byte         // the payload
//	Addr      netip.AddrPort // the sender after a read, the destination for a write
//	Truncated bool           // ReadBatch had to cut the datagram to fit Data
type Packet = datagram.Packet

// PacketConn is the [net.PacketConn] that [ListenPacket] and [ListenMulticast]
// return, on every network. As with UDP, a datagram arrives whole or not at all,
// and may be lost, repeated or reordered.
//
// Its methods may be called concurrently, but a loan from BorrowBatch or Reserve
// belongs to one goroutine at a time. Only ReadFrom and ReadMsgUDP allocate, for the address.
type PacketConn struct {
	link    datagram.Link
	network string
	local   *net.UDPAddr
	closed  atomic.Bool
	cleanup runtime.Cleanup // every method uses c after its link returns, which holds this off

	received, sent, truncated atomic.Uint64

	loan struct {
		sync.Mutex
		open bool
		size int
	}
}

// PacketStats counts a [PacketConn]'s datagrams since it was opened.
type PacketStats struct {
	Received uint64 // handed to the caller
	Sent     uint64 // handed to the kernel or the device

	// Truncated datagrams were longer than the buffer they were read into.
	Truncated uint64
	// Overflows shows that reads fell behind. On UDP under Linux it counts the
	// datagrams that the kernel dropped. An RDMA device does not say how many it
	// dropped, so on "ud" it counts the times the receive queue was found full.
	Overflows uint64

	// The rest apply to "ud" alone.

	Strays      uint64 // dropped: meant for another port or group, or without a usable header
	Looped      uint64 // dropped: the device's own echo of a datagram sent to the group
	Failed      uint64 // sends and receives that the device completed with an error
	Resolutions uint64 // look-ups that sent a SIDR request
}

var errNoReservation = errors.New("nothing is reserved (call Reserve before each Commit)")

// ReadFrom waits for a datagram and copies it into b. The address is a
// *net.UDPAddr that WriteTo can answer. As with UDP, a datagram longer than b is
// cut to fit; Stats counts those, and ReadBatch marks them.
func (c *PacketConn) ReadFrom(b []byte) (int, net.Addr, error) {
	n, from, err := c.ReadFromAddrPort(b)
	if err != nil {
		return 0, nil, err
	}
	return n, net.UDPAddrFromAddrPort(from), nil
}

// ReadFromAddrPort waits for a datagram, copies as much of it as fits into b, and
// returns that length and the sender. It does not allocate. An IPv4 sender is never
// reported as an IPv4-mapped IPv6 address.
func (c *PacketConn) ReadFromAddrPort(b []byte) (int, netip.AddrPort, error) {
	p, err := c.link.Read(b[:len(b):len(b)])
	if err != nil {
		return 0, netip.AddrPort{}, c.opError("read", nil, err)
	}
	c.countRead(p)
	return len(p.Data), p.Addr, nil
}

// ReadBatch waits for a datagram, then copies it and others that have already
// arrived into ps, and returns how many. Each Data is filled up to its capacity
// and has its length set, so the same ps can be passed again as it is.
func (c *PacketConn) ReadBatch(ps []Packet) (int, error) {
	return c.readBatch(ps, c.link.ReadBatch)
}

// BorrowBatch waits for a datagram, and returns it and others that have already
// arrived, without copying them. It points each Data in ps at the
// connection's own buffer, on "ud" the one that the device wrote. The loan ends
// at the next read of any kind, after which the bytes may change. A lent slice
// never faults, even after Close.
func (c *PacketConn) BorrowBatch(ps []Packet) (int, error) {
	return c.readBatch(ps, c.link.BorrowBatch)
}

func (c *PacketConn) readBatch(ps []Packet, read func([]Packet) (int, error)) (int, error) {
	if len(ps) == 0 {
		return 0, c.opError("read", nil, fmt.Errorf("%w: the batch is empty (pass a slice with a length)", syscall.EINVAL))
	}
	n, err := read(ps)
	c.countRead(ps[:n]...)
	return n, c.opError("read", nil, err)
}

func (c *PacketConn) countRead(ps ...Packet) {
	race.Received()
	c.received.Add(uint64(len(ps)))
	for i := range ps {
		if ps[i].Truncated {
			c.truncated.Add(1)
		}
	}
}

// WriteTo sends b to addr, which must be a *net.UDPAddr. A payload longer than
// MaxPayload is refused with EMSGSIZE.
//
// On "ud" the first write to a destination waits while its queue pair is looked
// up, and fails with ECONNREFUSED if nothing listens there. While no device has
// the connection's address, writes fail with ENETDOWN.
func (c *PacketConn) WriteTo(b []byte, addr net.Addr) (int, error) {
	to, err := c.destination(addr)
	if err != nil {
		return 0, err
	}
	return c.WriteToAddrPort(b, to)
}

func (c *PacketConn) destination(addr net.Addr) (none netip.AddrPort, err error) {
	to, ok := addr.(*net.UDPAddr)
	if !ok || to == nil {
		return none, c.opError("write", nil, fmt.Errorf("%w: the destination must be a non-nil *net.UDPAddr, not %T", syscall.EINVAL, addr))
	}
	if to.Port < 0 || to.Port > 65535 {
		return none, c.opError("write", to, fmt.Errorf("%w: ports run from 1 to 65535", syscall.EINVAL))
	}
	if len(to.IP) == 0 || to.IP.Equal(net.IPv4zero) { // this host in our own family, as in package net
		host := netip.IPv6Unspecified()
		if c.local.IP.To4() != nil {
			host = netip.IPv4Unspecified()
		}
		return netip.AddrPortFrom(host, uint16(to.Port)), nil
	}
	return to.AddrPort(), nil
}

// WriteToAddrPort sends b as one datagram. It fails in the same cases as
// [PacketConn.WriteTo].
func (c *PacketConn) WriteToAddrPort(b []byte, to netip.AddrPort) (int, error) {
	err := checkDestination(to)
	if err == nil {
		race.Sending()
		err = c.link.Write(b, datagram.Unmap(to))
	}
	if err != nil {
		return 0, c.writeError(to, err)
	}
	c.sent.Add(1)
	return len(b), nil
}

// WriteBatch sends ps in order, with as few system calls or doorbells as it can.
// It returns how many were sent; if that is not all, the error is about ps[n].
func (c *PacketConn) WriteBatch(ps []Packet) (n int, err error) {
	valid := 0
	for valid < len(ps) && checkDestination(ps[valid].Addr) == nil {
		valid++
	}
	if valid > 0 {
		race.Sending()
		n, err = c.link.WriteBatch(ps[:valid])
		c.sent.Add(uint64(n))
	}
	if n == len(ps) {
		return n, nil
	}
	if err == nil {
		err = checkDestination(ps[n].Addr)
	}
	return n, c.writeError(ps[n].Addr, err)
}

// Reserve lends n bytes in which to build a datagram, on "ud" in the memory that
// the device sends from. The loan ends at Commit or the next Reserve. A lent
// slice never faults, even after Close.
func (c *PacketConn) Reserve(n int) ([]byte, error) {
	c.loan.Lock()
	defer c.loan.Unlock()
	c.loan.open = false
	if c.closed.Load() {
		return nil, c.opError("reserve", nil, net.ErrClosed)
	}
	if n < 0 {
		return nil, c.opError("reserve", nil, fmt.Errorf("%w: negative size %d", syscall.EINVAL, n))
	}
	b, err := c.link.Reserve(n)
	c.loan.open, c.loan.size = err == nil, n
	return b, c.opError("reserve", nil, err)
}

// Commit sends the first n reserved bytes as one datagram. If it fails, the loan
// stays open with its bytes intact.
func (c *PacketConn) Commit(n int, to netip.AddrPort) error {
	c.loan.Lock()
	defer c.loan.Unlock()
	err := checkDestination(to)
	switch {
	case !c.loan.open:
		err = errNoReservation
	case n < 0 || n > c.loan.size:
		err = fmt.Errorf("%w: cannot commit %d bytes of the %d reserved", syscall.EINVAL, n, c.loan.size)
	case err == nil:
		race.Sending()
		err = c.link.Commit(n, datagram.Unmap(to))
	}
	if err != nil {
		return c.writeError(to, err)
	}
	c.loan.open = false
	c.sent.Add(1)
	return nil
}

// MaxPayload returns the size of the longest datagram that can be sent to the
// given address. On "ud" it looks the destination up, as a write would.
func (c *PacketConn) MaxPayload(to netip.AddrPort) (n int, err error) {
	if c.closed.Load() {
		err = net.ErrClosed
	} else if err = checkDestination(to); err == nil {
		n, err = c.link.MaxPayload(datagram.Unmap(to))
	}
	if err != nil {
		return 0, c.opError("route", net.UDPAddrFromAddrPort(to), err)
	}
	return n, nil
}

// Network returns the network that the connection was opened on, such as "udp" or "ud".
func (c *PacketConn) Network() string { return c.network }

// LocalAddr returns the bound address, a *net.UDPAddr that must not be modified.
func (c *PacketConn) LocalAddr() net.Addr { return c.local }

// SetDeadline sets the read and write deadlines.
func (c *PacketConn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline sets the time at which pending and future reads fail with
// os.ErrDeadlineExceeded. The zero time means never.
func (c *PacketConn) SetReadDeadline(t time.Time) error {
	return c.opError("set", nil, c.link.SetReadDeadline(t))
}

// SetWriteDeadline sets the time at which pending and future writes fail with
// os.ErrDeadlineExceeded, also if they are waiting for a look-up. The zero time means never.
func (c *PacketConn) SetWriteDeadline(t time.Time) error {
	return c.opError("set", nil, c.link.SetWriteDeadline(t))
}

// Stats returns the counters. It also works after Close.
func (c *PacketConn) Stats() PacketStats {
	l := c.link.Counters()
	return PacketStats{
		Received:    c.received.Load(),
		Sent:        c.sent.Load(),
		Truncated:   c.truncated.Load(),
		Overflows:   l.Overflows.Load(),
		Strays:      l.Strays.Load(),
		Looped:      l.Looped.Load(),
		Failed:      l.Failed.Load(),
		Resolutions: l.Resolutions.Load(),
	}
}

// Close ends pending calls with net.ErrClosed and leaves the group, if any.
// Datagrams already written still leave: on "ud" Close waits up to five seconds
// for the device to send them. The garbage collector closes a connection that is
// dropped.
func (c *PacketConn) Close() error {
	if c.closed.Swap(true) {
		return c.opError("close", nil, net.ErrClosed)
	}
	c.cleanup.Stop()
	return c.opError("close", nil, c.link.Close())
}

func checkDestination(to netip.AddrPort) error {
	if !to.IsValid() || to.Port() == 0 {
		return fmt.Errorf("%w: the destination needs an IP address and a port", syscall.EINVAL)
	}
	return nil
}

func (c *PacketConn) writeError(to netip.AddrPort, err error) error {
	return c.opError("write", net.UDPAddrFromAddrPort(to), err)
}

// opError wraps a link's error as package net would, and passes nil through.
func (c *PacketConn) opError(op string, remote net.Addr, err error) error {
	if err == nil {
		return nil
	}
	if inner, ok := errors.AsType[*net.OpError](err); ok && inner.Op == op {
		err = inner.Err
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.local, Addr: remote, Err: err}
}
