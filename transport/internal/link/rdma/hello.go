//go:build linux

package rdma

import (
	"encoding/binary"
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

// The private data of the request, of its acceptance and of its rejection each
// open with a magic and the version. No feature bit is defined yet; unknown
// bits and spare bytes are ignored.
const (
	requestMagic = "RLrq"
	acceptMagic  = "RLra"
	rejectMagic  = "RLrr"
	version      = 1
	helloSize    = 48
	rejectSize   = 8

	// nonceSize is the size of each side's secret. The listener's proof is the
	// dialer's secret and then its own, on the TCP connection; the dialer's
	// answer is the listener's secret, as the first bytes of the RDMA stream.
	nonceSize = 16
	// ProofSize is the size of the listener's proof.
	ProofSize = 2 * nonceSize
)

var wire = binary.LittleEndian

// A hello describes one side's receive ring.
//
//	0 magic   4 version   6 TCP source port   8 features
//	12 log2 of the ring's size   13 receives granted   14 MTU code
//	16 ring's address   24 its key   32 nonce
//
// The port, the MTU and the nonce count only in a request.
type hello struct {
	port     uint16
	ring     int
	receives int
	mtu      verbs.MTU
	address  uint64
	key      uint32
	nonce    [nonceSize]byte
}

func (h hello) encode(magic string) []byte {
	b := make([]byte, helloSize)
	copy(b, magic)
	wire.PutUint16(b[4:], version)
	wire.PutUint16(b[6:], h.port)
	b[12], b[13], b[14] = byte(bits.TrailingZeros(uint(h.ring))), byte(h.receives), byte(h.mtu)
	wire.PutUint64(b[16:], h.address)
	wire.PutUint32(b[24:], h.key)
	copy(b[32:], h.nonce[:])
	return b
}

func parseHello(b []byte, magic string) (hello, verdict) {
	if len(b) < 6 || string(b[:4]) != magic {
		return hello{}, refusedMalformed
	}
	if wire.Uint16(b[4:]) != version {
		return hello{}, refusedVersion
	}
	if len(b) < helloSize {
		return hello{}, refusedMalformed
	}
	h := hello{
		port: wire.Uint16(b[6:]), ring: 1 << min(b[12], 30), receives: int(b[13]), mtu: verbs.MTU(b[14]),
		address: wire.Uint64(b[16:]), key: wire.Uint32(b[24:]), nonce: [nonceSize]byte(b[32:]),
	}
	if h.ring < minRing || h.ring > flow.MaxWindow || h.receives < flow.MinReceives || h.mtu < verbs.MTU256 || h.mtu > verbs.MTU4096 {
		return hello{}, refusedMalformed
	}
	return h, accepted
}

// A verdict is the listener's answer to a request.
//
//	0 magic   4 version   6 verdict   7 the listener's MTU code
type verdict uint8

const (
	accepted verdict = iota
	refusedMalformed
	refusedVersion
	refusedBacklog
	refusedLockedMemory
	refusedResources
	refusedDevice
	refusedMTU // ask again with the MTU given
)

func (v verdict) encode(mtu verbs.MTU) []byte {
	return append(wire.AppendUint16([]byte(rejectMagic), version), byte(v), byte(mtu))
}

func refused(kind reason.Kind, why string) error {
	return reason.New(kind, "%w: %s", unix.ECONNREFUSED, why)
}

var errStranger = refused(reason.Peer, "the RDMA port belongs to a program that is not a Ringlane listener (give the two different ports)")

// parseRejection returns the error for a rejection's private data, and the MTU
// to try again with, if that is the cure.
func parseRejection(b []byte) (verbs.MTU, error) {
	if len(b) < rejectSize || string(b[:4]) != rejectMagic {
		return 0, errStranger
	}
	if theirs := wire.Uint16(b[4:]); theirs != version {
		return 0, versionError(theirs)
	}
	switch verdict(b[6]) {
	case refusedBacklog:
		return 0, refused(reason.Limit, "the listener's backlog is full (call Accept sooner, or raise ListenConfig.Backlog and BacklogBytes)")
	case refusedLockedMemory:
		return 0, refused(reason.LockedMemory, "the listener has too little locked memory (raise its ulimit -l, or grant it CAP_IPC_LOCK)")
	case refusedResources:
		return 0, refused(reason.Limit, "the listener is out of queue pairs, descriptors or mappings (run doctor on its host)")
	case refusedDevice:
		return 0, refused(reason.Peer, "the listener cannot use its RDMA device (run doctor on its host)")
	case refusedMTU:
		return min(verbs.MTU(b[7]), verbs.MTU4096), refused(reason.Peer, "the two ports cannot agree on an MTU (give the interfaces the same one)")
	default:
		return 0, refused(reason.Peer, "the listener did not understand our request (use the same release of Ringlane on both sides)")
	}
}

func versionError(theirs uint16) error {
	return reason.New(reason.Version, "%w: the listener speaks protocol version %d and this program %d (upgrade the older one)",
		unix.EPROTONOSUPPORT, theirs, version)
}
