//go:build linux

package shm

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// Both messages open with the magic, the version and feature bits, none of
// which is defined yet. Unknown bits and spare bytes are ignored.
const (
	helloMagic  = "RLsh"
	answerMagic = "RLsa" // differs from the hello's, so that an echo is no answer
	version     = 1
	helloSize   = 64
	answerSize  = 16
)

var wire = binary.LittleEndian

// A hello accompanies the dialer's memory file.
//
//	0 magic   4 version   6 listener's port   8 features
//	12 ring size   16 slot size   20 dialer's IP   36 listener's IP
type hello struct {
	geometry
	from netip.Addr
	to   netip.AddrPort
}

func (h hello) encode() []byte {
	b := make([]byte, helloSize)
	copy(b, helloMagic)
	wire.PutUint16(b[4:], version)
	wire.PutUint16(b[6:], h.to.Port())
	wire.PutUint32(b[12:], uint32(h.ring))
	wire.PutUint32(b[16:], uint32(h.slot))
	from, to := h.from.As16(), h.to.Addr().As16()
	copy(b[20:], from[:])
	copy(b[36:], to[:])
	return b
}

func parseHello(b []byte) (hello, verdict) {
	if len(b) < 6 || string(b[:4]) != helloMagic {
		return hello{}, refusedMalformed
	}
	if wire.Uint16(b[4:]) != version {
		return hello{}, refusedVersion
	}
	if len(b) < helloSize {
		return hello{}, refusedMalformed
	}
	h := hello{
		geometry: geometry{ring: int(wire.Uint32(b[12:])), slot: int(wire.Uint32(b[16:]))},
		from:     netip.AddrFrom16([16]byte(b[20:])).Unmap(),
		to:       netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[36:])).Unmap(), wire.Uint16(b[6:])),
	}
	if !h.valid() {
		return hello{}, refusedMalformed
	}
	return h, accepted
}

// A verdict is the listener's answer.
//
//	0 magic   4 version   6 verdict   8 features
type verdict uint16

const (
	accepted verdict = iota
	refusedMalformed
	refusedVersion
	refusedAddress
	refusedBacklog
	refusedResources
)

func (v verdict) encode() []byte {
	b := make([]byte, answerSize)
	copy(b, answerMagic)
	wire.PutUint16(b[4:], version)
	wire.PutUint16(b[6:], uint16(v))
	return b
}

// refusal returns the error for an answer to a dial that was not accepted.
func refusal(b []byte) error {
	refuse := func(kind reason.Kind, why string) error { return reason.New(kind, "%w: %s", unix.ECONNREFUSED, why) }
	if len(b) < answerSize || string(b[:4]) != answerMagic {
		return refuse(reason.Peer, "the listener gave no Ringlane answer (check that it is running, and uses transport.Listen)")
	}
	if theirs := wire.Uint16(b[4:]); theirs != version {
		return reason.New(reason.Version, "%w: the listener speaks protocol version %d and this program %d (upgrade the older one)",
			unix.EPROTONOSUPPORT, theirs, version)
	}
	switch verdict(wire.Uint16(b[6:])) {
	case refusedAddress:
		return refuse(reason.Route, "the listener does not take these addresses as its host's (dial the address that it listens on)")
	case refusedBacklog:
		return refuse(reason.Limit, "the listener's backlog is full (call Accept sooner, or raise ListenConfig.Backlog and BacklogBytes)")
	case refusedResources:
		return refuse(reason.Limit, "the listener is out of descriptors, mappings or memory (raise its ulimit -n or vm.max_map_count)")
	default:
		return refuse(reason.Peer, "the listener did not accept our memory file (use the same release of Ringlane on both sides)")
	}
}
