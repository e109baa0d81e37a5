//go:build linux

package legacy

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// Both messages open with the magic, the version and feature bits, none of
// which is defined yet. Unknown bits and spare bytes are ignored.
const (
	shmHelloMagic  = "RLsh"
	shmAnswerMagic = "RLsa" // differs from the hello's, so that an echo is no answer
	shmVersion     = 1
	shmHelloSize   = 64
	shmAnswerSize  = 16
)

// An shmHello accompanies the dialer's memory file.
//
//	0 magic   4 version   6 listener's port   8 features
//	12 ring size   16 slot size   20 dialer's IP   36 listener's IP
type shmHello struct {
	shm.Geometry
	from netip.Addr
	to   netip.AddrPort
}

func (h shmHello) encode() []byte {
	b := make([]byte, shmHelloSize)
	copy(b, shmHelloMagic)
	binary.LittleEndian.PutUint16(b[4:], shmVersion)
	binary.LittleEndian.PutUint16(b[6:], h.to.Port())
	binary.LittleEndian.PutUint32(b[12:], uint32(h.Ring))
	binary.LittleEndian.PutUint32(b[16:], uint32(h.Slot))
	from, to := h.from.As16(), h.to.Addr().As16()
	copy(b[20:], from[:])
	copy(b[36:], to[:])
	return b
}

func parseSHMHello(b []byte) (shmHello, shmVerdict) {
	if len(b) < 6 || string(b[:4]) != shmHelloMagic {
		return shmHello{}, shmMalformed
	}
	if binary.LittleEndian.Uint16(b[4:]) != shmVersion {
		return shmHello{}, shmOtherVersion
	}
	if len(b) < shmHelloSize {
		return shmHello{}, shmMalformed
	}
	h := shmHello{
		Geometry: shm.Geometry{Ring: int(binary.LittleEndian.Uint32(b[12:])), Slot: int(binary.LittleEndian.Uint32(b[16:]))},
		from:     netip.AddrFrom16([16]byte(b[20:])).Unmap(),
		to:       netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[36:])).Unmap(), binary.LittleEndian.Uint16(b[6:])),
	}
	if !h.Valid() {
		return shmHello{}, shmMalformed
	}
	return h, shmAccepted
}

// An shmVerdict is the listener's answer.
//
//	0 magic   4 version   6 verdict   8 features
type shmVerdict uint16

const (
	shmAccepted shmVerdict = iota
	shmMalformed
	shmOtherVersion
	shmBadAddress
	shmBacklog
	shmResources
	shmOtherUser // the first release takes this for a malformed shmHello
)

func (v shmVerdict) encode() []byte {
	b := make([]byte, shmAnswerSize)
	copy(b, shmAnswerMagic)
	binary.LittleEndian.PutUint16(b[4:], shmVersion)
	binary.LittleEndian.PutUint16(b[6:], uint16(v))
	return b
}

// shmRefusal returns the error for an answer to a dial that was not accepted.
func shmRefusal(b []byte) error {
	refuse := func(kind reason.Kind, why string) error { return reason.New(kind, "%w: %s", unix.ECONNREFUSED, why) }
	if len(b) < shmAnswerSize || string(b[:4]) != shmAnswerMagic {
		return refuse(reason.Peer, "the listener gave no Ringlane answer (check that it is running, and uses transport.Listen)")
	}
	if theirs := binary.LittleEndian.Uint16(b[4:]); theirs != shmVersion {
		return reason.New(reason.Version, "%w: the listener speaks protocol version %d and this program %d (upgrade the older one)",
			unix.EPROTONOSUPPORT, theirs, shmVersion)
	}
	switch shmVerdict(binary.LittleEndian.Uint16(b[6:])) {
	case shmBadAddress:
		return refuse(reason.Route, "the listener does not take these addresses as its host's (dial the address that it listens on)")
	case shmBacklog:
		return refuse(reason.Limit, "the listener's backlog is full (call Accept sooner, or raise ListenConfig.Backlog and BacklogBytes)")
	case shmResources:
		return refuse(reason.Limit, "the listener is out of descriptors, mappings or memory (raise its ulimit -n or vm.max_map_count)")
	case shmOtherUser:
		return refuse(reason.Permission, "the listener takes this handshake only from its own user (dial the \"tcp\" network)")
	default:
		return refuse(reason.Peer, "the listener did not accept our memory file (use the same release of Ringlane on both sides)")
	}
}
