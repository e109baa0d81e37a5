//go:build linux

package connect

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A greeting is the first bytes from a listener to a marked dialer.
//
//	0 magic   16 length   18 version   19 flags   20 id   28 secret
//	44 the rendezvous's name   60 its RDMA port   62 how many addresses   64 the addresses
type greeting struct {
	flags  greetingFlags
	id     uint64
	secret link.Secret
	name   [16]byte
	port   uint16
	// addresses has the socket's local address, and then those on the listener's fabric.
	addresses []netip.Addr
}

const (
	greetingMagic   = "\x89Ringlane\r\n\x1a\xc5\x3e\x97\xe1"
	greetingVersion = 2
	greetingPrefix  = len(greetingMagic) + 2
	greetingHeader  = 64
	maxGreeting     = 512
	maxAddresses    = 16
	// shortWrite is the spare room after an encoded greeting. A first write that fits there needs no vector.
	shortWrite = 176
)

type greetingFlags uint8

const (
	offersSHM greetingFlags = 1 << iota
	offersRDMA
	offersDir
	laneForLife
	defersAccept
)

var wire = binary.LittleEndian

func (g *greeting) encode() []byte {
	size := greetingHeader + 16*len(g.addresses)
	b := wire.AppendUint16(append(make([]byte, 0, size+shortWrite), greetingMagic...), uint16(size))
	b = wire.AppendUint64(append(b, greetingVersion, byte(g.flags)), g.id)
	b = wire.AppendUint16(append(append(b, g.secret[:]...), g.name[:]...), g.port)
	b = append(b, byte(len(g.addresses)), 0)
	for _, ip := range g.addresses {
		full := ip.As16()
		b = append(b, full[:]...)
	}
	return b
}

// greetingLength returns the length of the greeting that b begins, or 0 if it does not begin one.
func greetingLength(b []byte) int {
	if len(b) < greetingPrefix || string(b[:len(greetingMagic)]) != greetingMagic {
		return 0
	}
	if n := int(wire.Uint16(b[len(greetingMagic):])); n > greetingPrefix && n <= maxGreeting {
		return n
	}
	return 0
}

// parseGreeting reads a whole greeting, of the length that greetingLength gave.
func parseGreeting(b []byte) (*greeting, error) {
	if version := b[greetingPrefix]; version != greetingVersion {
		return nil, reason.New(reason.Version, "%w: the listener speaks protocol version %d and this program %d (upgrade the older one)",
			syscall.EPROTONOSUPPORT, version, greetingVersion)
	}
	if len(b) < greetingHeader || b[62] == 0 || b[62] > maxAddresses || len(b) < greetingHeader+16*int(b[62]) {
		return nil, reason.New(reason.Untrusted, "%w: the listener's greeting is malformed (it is faulty or hostile)", syscall.EPROTO)
	}
	g := &greeting{flags: greetingFlags(b[19]), id: wire.Uint64(b[20:]), secret: link.Secret(b[28:]), name: [16]byte(b[44:]), port: wire.Uint16(b[60:])}
	for i := range int(b[62]) {
		g.addresses = append(g.addresses, netip.AddrFrom16([16]byte(b[greetingHeader+16*i:])).Unmap())
	}
	return g, nil
}
