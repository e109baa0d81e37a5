// Package udp is the datagram link over the kernel's UDP. On Linux a batch is one
// system call; elsewhere it is a loop.
package udp

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/datagram"
)

const (
	maxPayload4 = 65507 // 65,535 less the IPv4 and UDP headers
	maxPayload6 = 65527 // IPv6 does not count its own header
	maxBorrowed = 16    // datagrams lent at once; each needs a buffer of the largest size
)

// Config holds the options of transport.PacketConfig that apply to UDP, with
// defaults filled in.
type Config struct {
	Interface   *net.Interface
	HopLimit    int
	ReadBuffer  int
	WriteBuffer int
	Fragment    bool
	Control     func(network, address string, c syscall.RawConn) error
}

// Link is a UDP socket. It implements datagram.Link.
type Link struct {
	*net.UDPConn
	raw      syscall.RawConn
	cfg      Config
	local    netip.AddrPort
	ipv6     bool // the socket's family; such a socket may carry IPv4 as well
	counters datagram.Counters
	batches  batches

	borrow struct {
		sync.Mutex
		memory []byte
	}
	reserved []byte
}

// Listen opens a socket on address.
func Listen(ctx context.Context, network, address string, cfg Config) (*Link, error) {
	l := &Link{cfg: cfg}
	lc := net.ListenConfig{Control: func(network, address string, c syscall.RawConn) error {
		l.ipv6 = network == "udp6"
		if err := control(c, l.configure); err != nil || cfg.Control == nil {
			return err
		}
		return cfg.Control(network, address, c)
	}}
	c, err := lc.ListenPacket(ctx, network, address)
	if err != nil {
		return nil, bare(err)
	}
	l.UDPConn = c.(*net.UDPConn)
	l.local = datagram.Unmap(c.LocalAddr().(*net.UDPAddr).AddrPort())
	if l.raw, err = l.SyscallConn(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return l, nil
}

// ListenMulticast opens a socket that is a member of group.
func ListenMulticast(ctx context.Context, network string, group netip.AddrPort, cfg Config) (*Link, error) {
	// Given a group, package net binds the wildcard address and shares the port.
	if network == "udp" {
		network = "udp6"
		if group.Addr().Is4() {
			network = "udp4"
		}
	}
	l, err := Listen(ctx, network, group.String(), cfg)
	if err != nil {
		return nil, err
	}
	if err := control(l.raw, func(s socket) error { return join(s, group.Addr(), cfg.Interface) }); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// bare strips the net.OpError that transport will put back.
func bare(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}

// Read receives one datagram into b.
func (l *Link) Read(b []byte) (datagram.Packet, error) {
	p, _, _, err := l.ReadMsg(b, nil)
	return p, err
}

// ReadMsg receives one datagram into b, and its control messages into oob.
func (l *Link) ReadMsg(b, oob []byte) (p datagram.Packet, oobn, flags int, err error) {
	n, oobn, flags, from, err := l.ReadMsgUDPAddrPort(b, oob)
	cut := truncated(flags, err)
	if err != nil && !cut {
		return p, 0, 0, bare(err)
	}
	return datagram.Packet{Data: b[:n], Addr: datagram.Unmap(from), Truncated: cut}, oobn, flags, nil
}

// Write sends one datagram.
func (l *Link) Write(b []byte, to netip.AddrPort) error {
	if _, err := l.WriteToUDPAddrPort(b, to); err != nil {
		return l.writeError(bare(err), len(b), to)
	}
	return nil
}

// WriteMsg sends one datagram with control messages.
func (l *Link) WriteMsg(b, oob []byte, to netip.AddrPort) error {
	if _, _, err := l.WriteMsgUDPAddrPort(b, oob, to); err != nil {
		return l.writeError(bare(err), len(b), to)
	}
	return nil
}

// writeError adds the limit to the kernel's EMSGSIZE.
func (l *Link) writeError(err error, n int, to netip.AddrPort) error {
	if errors.Is(err, syscall.EMSGSIZE) {
		if limit, lerr := l.MaxPayload(to); lerr == nil {
			return datagram.TooLong(n, limit)
		}
	}
	return err
}

// BorrowBatch reads into the link's own buffers.
func (l *Link) BorrowBatch(ps []datagram.Packet) (int, error) {
	l.borrow.Lock()
	defer l.borrow.Unlock()
	ps = ps[:min(len(ps), maxBorrowed)]
	if need := len(ps) * maxPayload6; len(l.borrow.memory) < need {
		l.borrow.memory = make([]byte, need)
	}
	for i := range ps {
		ps[i].Data = l.borrow.memory[i*maxPayload6:][:0:maxPayload6]
	}
	return l.ReadBatch(ps)
}

// Reserve lends an ordinary buffer, since the kernel copies in any case.
func (l *Link) Reserve(n int) ([]byte, error) {
	if n > maxPayload6 {
		return nil, datagram.TooLong(n, maxPayload6)
	}
	if l.reserved == nil {
		l.reserved = make([]byte, maxPayload6)
	}
	return l.reserved[:n:n], nil
}

// Commit sends the first n reserved bytes.
func (l *Link) Commit(n int, to netip.AddrPort) error { return l.Write(l.reserved[:n], to) }

// MaxPayload asks the routing table, through a connected socket that sends nothing.
func (l *Link) MaxPayload(to netip.AddrPort) (int, error) {
	limit, headers := maxPayload6, 48
	if to.Addr().Is4() {
		limit, headers = maxPayload4, 28
	}
	if l.cfg.Fragment {
		return limit, nil
	}
	d := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return control(c, func(s socket) error {
			return errors.Join(setInterface(s, to.Addr().Is6(), l.cfg.Interface), control(l.raw, func(own socket) error { return copyRouting(s, own) }))
		})
	}}
	if ip := l.local.Addr(); !ip.IsUnspecified() {
		d.LocalAddr = net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))
	}
	probe, err := d.Dial("udp", to.String())
	if err != nil {
		return 0, bare(err)
	}
	defer probe.Close()
	mtu, err := routeMTU(probe.(*net.UDPConn), to.Addr().Is6())
	if err != nil { // only Linux tells, and gVisor does not
		mtu = interfaceMTU(probe.LocalAddr().(*net.UDPAddr).IP)
	}
	return min(limit, mtu-headers), nil
}

// interfaceMTU returns the MTU of the interface that has an address, or else the least that IPv6 allows.
func interfaceMTU(ip net.IP) int {
	interfaces, _ := net.Interfaces()
	for _, ifi := range interfaces {
		addrs, _ := ifi.Addrs() // an interface that has just gone is not ours
		for _, a := range addrs {
			if n, ok := a.(*net.IPNet); ok && ifi.MTU > 0 && n.IP.Equal(ip) {
				return ifi.MTU
			}
		}
	}
	return 1280
}

// LocalAddr returns the bound address.
func (l *Link) LocalAddr() netip.AddrPort { return l.local }

// Counters reads the kernel's drop count, or keeps the last one after Close.
func (l *Link) Counters() *datagram.Counters {
	if n, err := drops(l.raw); err == nil {
		l.counters.Overflows.Store(n)
	}
	return &l.counters
}

// Close closes the socket.
func (l *Link) Close() error {
	l.Counters()
	return bare(l.UDPConn.Close())
}
