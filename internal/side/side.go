// Package side makes the side channels on which packages message and transfer
// move buffers without passing them through a connection's stream.
//
// One end of the connection is the [Host]. It listens, and sends an invitation
// over the stream. The other end, the [Guest], dials what the invitation names,
// and each end proves that it holds the invitation's secret. The result is:
//
//   - on one host, a [Socket] that passes memory files ([File]);
//   - between hosts, a [Rail] on each card: a queue pair for RDMA READ and WRITE.
//
// A side channel exists only where the connection itself runs on that link,
// directly between the two processes, so TLS, a proxy and RINGLANE_LINKS are
// never bypassed. It can fail at any time. Callers then use the stream.
package side

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"syscall"

	"github.com/cespare/xxhash/v2"

	"github.com/ringlane/ringlane/transport"
)

var wire = binary.LittleEndian

// A Place says where the two ends of a connection can meet.
type Place struct {
	Link transport.Link // shm or rdma

	self, other   uint64     // digests of the connection's addresses; 0 for one without a port
	local, remote netip.Addr // rdma: the addresses that the connection's own queue pair uses
	class         uint8      // rdma: the traffic class, or 0 for the host's
	dir           string     // shm: a directory that both ends share, or "" in one network namespace
}

var (
	errForeign = errors.New("the connection is not a *transport.Conn (pass the result of transport.Dial or Accept, unwrapped)")
	errOnTCP   = errors.New("the connection is on tcp (its Fallback method says why)")
	errRelayed = errors.New("a relay joins the two ends (connect them directly)")
)

// Locate returns where conn's ends may meet now, or why they may not.
func Locate(conn net.Conn) (Place, error) {
	c, ok := conn.(*transport.Conn)
	if !ok {
		return Place{}, errForeign
	}
	route := c.Route()
	if route.Link == transport.LinkTCP {
		return Place{}, errOnTCP
	}
	return Place{
		Link: route.Link, self: digest(c.LocalAddr()), other: digest(c.RemoteAddr()),
		local: route.Local.Unmap(), remote: route.Remote.Unmap(), class: route.TrafficClass, dir: route.Dir,
	}, nil
}

func digest(addr net.Addr) uint64 {
	tcp, _ := addr.(*net.TCPAddr)
	a := tcp.AddrPort()
	if a.Port() == 0 {
		return 0
	}
	return xxhash.Sum64(wire.AppendUint16(a.Addr().Unmap().AsSlice(), a.Port()))
}

// adjoins reports whether the inviter is at the other end of this very
// connection. Address translation may have changed one of its addresses. If it
// has changed both, two hosts whose RDMA addresses match each other's will do.
func (p Place) adjoins(i *invitation) bool {
	return i.self != 0 && i.self == p.other || i.other != 0 && i.other == p.self ||
		p.Link == transport.LinkRDMA && i.local != i.remote && i.local == p.remote.WithZone("") && i.remote == p.local.WithZone("")
}

// socketNames returns the addresses that the host's Unix socket may have, best
// first. The guest derives them, so a host cannot send it to any other socket.
// The abstract name serves in one network namespace if the directory is not writable.
func (p Place) socketNames(s *secret) []string {
	id := s.prove(roleName, nil)
	name := "ringlane-side-" + hex.EncodeToString(id[:8])
	if p.dir == "" {
		return []string{"@" + name}
	}
	return []string{filepath.Join(p.dir, name), "@" + name}
}

// A secret is known only to the two ends of the stream.
type secret [16]byte

// A proof shows knowledge of a secret, for one role on one channel.
type proof [16]byte

const (
	roleName = iota
	roleGuest
	roleHost
)

func newSecret() (s secret) {
	_, _ = rand.Read(s[:]) // never fails
	return s
}

func (s *secret) prove(role byte, channel []byte) proof {
	mac := hmac.New(sha256.New, s[:])
	mac.Write(append([]byte{role}, channel...))
	return proof(mac.Sum(nil))
}

func (p proof) equal(b []byte) bool { return hmac.Equal(p[:], b) }

// An invitation tells the guest where the host listens.
//
//	0 link   1 number of cards' addresses   2 RDMA port   4 secret
//	20 digest of the host's address   28 and of the guest's
//	36 the host's RDMA address   52 and the guest's
//	68 for each address: the number of its card (1), the address (16)
//
// Bytes after those are ignored.
type invitation struct {
	Place
	secret    secret
	port      uint16
	addresses []cardAddress
}

// A cardAddress is an IP address of one port of an RDMA device.
type cardAddress struct {
	card uint8
	addr netip.Addr
}

const (
	invitationPrefix = 68
	addressSize      = 17
	maxAddresses     = 128

	// MaxInvitation is the size of the longest invitation.
	MaxInvitation = invitationPrefix + maxAddresses*addressSize
	// MaxRails is the most cards that one connection uses.
	MaxRails = 16
)

func appendAddr(b []byte, a netip.Addr) []byte {
	raw := a.As16()
	return append(b, raw[:]...)
}

func parseAddr(b []byte) netip.Addr { return netip.AddrFrom16([16]byte(b)).Unmap() }

func (i *invitation) encode() []byte {
	addresses := i.addresses[:min(len(i.addresses), maxAddresses)]
	b := wire.AppendUint16([]byte{byte(i.Link), byte(len(addresses))}, i.port)
	b = wire.AppendUint64(wire.AppendUint64(append(b, i.secret[:]...), i.self), i.other)
	b = appendAddr(appendAddr(b, i.local), i.remote)
	for _, a := range addresses {
		b = appendAddr(append(b, a.card), a.addr)
	}
	return b
}

func parseInvitation(b []byte) (*invitation, error) {
	if len(b) < invitationPrefix || b[1] > maxAddresses || len(b) < invitationPrefix+int(b[1])*addressSize {
		return nil, fmt.Errorf("the peer sent a malformed invitation (it is faulty or hostile): %w", syscall.EPROTO)
	}
	i := &invitation{
		Place: Place{
			Link: transport.Link(b[0]), self: wire.Uint64(b[20:]), other: wire.Uint64(b[28:]),
			local: parseAddr(b[36:]), remote: parseAddr(b[52:]),
		},
		secret: secret(b[4:]), port: wire.Uint16(b[2:]),
	}
	for n := range int(b[1]) {
		entry := b[invitationPrefix+n*addressSize:]
		i.addresses = append(i.addresses, cardAddress{entry[0], parseAddr(entry[1:])})
	}
	return i, nil
}

// A Guest holds an invitation that this end may take up.
type Guest struct {
	Place
	host *invitation
}

// Accept checks an invitation that came over the connection. It keeps no reference to b.
func (p Place) Accept(b []byte) (*Guest, error) {
	i, err := parseInvitation(b)
	if err != nil {
		return nil, err
	}
	if i.Link != p.Link || !p.adjoins(i) {
		return nil, errRelayed
	}
	return &Guest{p, i}, nil
}

// A Path is a pair of addresses that a rail can join.
type Path struct {
	Local, Remote netip.Addr
	// Card names the local device and port, where [Guest.Paths] has looked it up.
	Card string
}

// FirstPath returns the path that the connection itself takes.
func (g *Guest) FirstPath() Path { return Path{Local: g.local, Remote: g.remote} }

// Sharing says who may write to a [File].
type Sharing uint8

// The kinds of sharing.
const (
	// ReadOnly lets only the file's creator write.
	ReadOnly Sharing = iota
	// Writable lets any number of peers write.
	Writable
	// Exclusive lets one peer write, which also seals the file against holes.
	Exclusive
)

// Access says what may be done to pinned memory, besides sending from it.
type Access uint8

// The rights.
const (
	PeerReads Access = 1 << iota
	PeerWrites
)

// A Key is how a device names the first byte of pinned memory.
type Key struct {
	Address uint64
	Key     uint32
}

// KeySize is the size of an encoded key.
const KeySize = 12

// Add returns the key of a later byte.
func (k Key) Add(offset int64) Key { return Key{k.Address + uint64(offset), k.Key} }

// Append encodes the key.
func (k Key) Append(b []byte) []byte {
	return wire.AppendUint32(wire.AppendUint64(b, k.Address), k.Key)
}

// ParseKey decodes the first [KeySize] bytes of b.
func ParseKey(b []byte) Key { return Key{wire.Uint64(b), wire.Uint32(b[8:])} }

// RailDepth is how many requests a rail holds.
const RailDepth = 256

// RailConfig describes one end of a rail.
type RailConfig struct {
	// Domain holds the memory that the rail can reach.
	Domain *Domain
	// Target makes this the end whose memory is read and written. The other end posts the requests.
	Target bool
	// Offer, if set, pins memory whose key the other end gets as [Rail.Offered].
	Offer func(*Card) (Key, error)
	// Event, if set, is called after [Rail.Arm] when a request completes, and when the rail fails.
	Event func()
}
