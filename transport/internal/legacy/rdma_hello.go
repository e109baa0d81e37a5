//go:build linux

package legacy

import (
	"encoding/binary"
	"errors"
	"math/bits"

	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

// The private data of a request, of its acceptance and of its rejection each open
// with a magic and the version. Unknown feature bits and spare bytes are ignored.
const (
	rdmaRequestMagic = "RLrq"
	rdmaAcceptMagic  = "RLra"
	rdmaRejectMagic  = "RLrr"
	rdmaVersion      = 1
	rdmaHelloSize    = 48
	rdmaRejectSize   = 8

	// rdmaCanBeGreeted is the feature bit of a dialer that knows the later protocol.
	rdmaCanBeGreeted = 1
	// rdmaMaxRing is the largest ring that the first release takes.
	rdmaMaxRing = 2 << 20

	// nonceSize is the size of each side's secret. The listener's proof is the
	// dialer's secret and then its own, on the TCP connection. The dialer's
	// answer is the listener's secret, as the first bytes in the lane.
	nonceSize = 16
	proofSize = 2 * nonceSize
)

// An rdmaHello is a request or its acceptance.
//
//	0 magic   4 version   6 TCP source port   8 features
//	12 log2 of the ring's size   13 receives granted   14 MTU code
//	16 ring's address   24 its key   32 nonce
//
// The port, the features, the MTU and the nonce count only in a request.
type rdmaHello struct {
	rdma.Hello
	port     uint16
	features uint32
	nonce    [nonceSize]byte
}

func (h rdmaHello) encode(magic string) []byte {
	b := make([]byte, rdmaHelloSize)
	copy(b, magic)
	binary.LittleEndian.PutUint16(b[4:], rdmaVersion)
	binary.LittleEndian.PutUint16(b[6:], h.port)
	binary.LittleEndian.PutUint32(b[8:], h.features)
	b[12], b[13], b[14] = byte(bits.TrailingZeros(uint(h.Ring))), byte(h.Receives), byte(h.MTU)
	binary.LittleEndian.PutUint64(b[16:], h.Address)
	binary.LittleEndian.PutUint32(b[24:], h.Key)
	copy(b[32:], h.nonce[:])
	return b
}

func parseRDMAHello(b []byte, magic string) (rdmaHello, error) {
	if err := checkRDMAHeader(b, magic, rdmaHelloSize); err != nil {
		return rdmaHello{}, err
	}
	h := rdmaHello{
		Hello: rdma.Hello{
			Ring: 1 << min(b[12], 30), Receives: int(b[13]), MTU: verbs.MTU(b[14]),
			Address: binary.LittleEndian.Uint64(b[16:]), Key: binary.LittleEndian.Uint32(b[24:]),
		},
		port: binary.LittleEndian.Uint16(b[6:]), features: binary.LittleEndian.Uint32(b[8:]), nonce: [nonceSize]byte(b[32:]),
	}
	if !h.Valid() || h.Ring > rdmaMaxRing {
		return rdmaHello{}, rdma.ErrNotRinglane
	}
	return h, nil
}

func checkRDMAHeader(b []byte, magic string, size int) error {
	if len(b) < 6 || string(b[:4]) != magic {
		return rdma.ErrNotRinglane
	}
	if theirs := binary.LittleEndian.Uint16(b[4:]); theirs != rdmaVersion {
		return rdma.VersionError(theirs, rdmaVersion)
	}
	if len(b) < size {
		return rdma.ErrNotRinglane
	}
	return nil
}

// The verdicts of a rejection.
//
//	0 magic   4 version   6 verdict   7 the listener's MTU code
const (
	rdmaRefusedMalformed = iota + 1
	rdmaRefusedVersion
	rdmaRefusedBacklog
	rdmaRefusedLockedMemory
	rdmaRefusedResources
	rdmaRefusedDevice
	rdmaRefusedMTU   // ask again with the MTU given
	rdmaRefusedGreet // only to a dialer that can be greeted
)

var errRDMABacklog = rdma.Refused(reason.Limit, "the listener's backlog is full (call Accept sooner, or raise ListenConfig.Backlog and BacklogBytes)")

func encodeRDMARejection(err error) []byte {
	b := binary.LittleEndian.AppendUint16([]byte(rdmaRejectMagic), rdmaVersion)
	if smaller, ok := errors.AsType[*rdma.MTUError](err); ok {
		return append(b, rdmaRefusedMTU, byte(smaller.MTU))
	}
	verdict := byte(rdmaRefusedDevice)
	switch kind := reason.KindOf(err); {
	case errors.Is(err, ErrGreet):
		verdict = rdmaRefusedGreet
	case errors.Is(err, rdma.ErrNotRinglane):
		verdict = rdmaRefusedMalformed
	case errors.Is(err, errRDMABacklog):
		verdict = rdmaRefusedBacklog
	case kind == reason.Version:
		verdict = rdmaRefusedVersion
	case kind == reason.LockedMemory:
		verdict = rdmaRefusedLockedMemory
	case kind == reason.Limit, kind == reason.Failed:
		verdict = rdmaRefusedResources
	}
	return append(b, verdict, 0)
}

// rdmaFormat implements [rdma.DialFormat] and [rdma.AcceptFormat].
type rdmaFormat struct {
	port  uint16 // the dialer's, for TCP
	nonce [nonceSize]byte
}

func (rdmaFormat) FirstRelease() bool { return true }

func (f rdmaFormat) Request(own rdma.Hello) []byte {
	return rdmaHello{Hello: own, port: f.port, features: rdmaCanBeGreeted, nonce: f.nonce}.encode(rdmaRequestMagic)
}

func (rdmaFormat) Answer(own rdma.Hello) []byte { return rdmaHello{Hello: own}.encode(rdmaAcceptMagic) }

func (rdmaFormat) ParseAnswer(_, answer []byte) (rdma.Hello, error) {
	h, err := parseRDMAHello(answer, rdmaAcceptMagic)
	return h.Hello, err
}

func (rdmaFormat) Rejection(err error) []byte { return encodeRDMARejection(err) }

func (rdmaFormat) ParseRejection(b []byte) error {
	if err := checkRDMAHeader(b, rdmaRejectMagic, rdmaRejectSize); err != nil {
		return err
	}
	switch b[6] {
	case rdmaRefusedBacklog:
		return errRDMABacklog
	case rdmaRefusedLockedMemory:
		return rdma.Refused(reason.LockedMemory, "the listener has too little locked memory (raise its ulimit -l, or grant it CAP_IPC_LOCK)")
	case rdmaRefusedResources:
		return rdma.Refused(reason.Limit, "the listener is out of queue pairs, descriptors or mappings (run doctor on its host)")
	case rdmaRefusedDevice:
		return rdma.Refused(reason.Peer, "the listener cannot use its RDMA device (run doctor on its host)")
	case rdmaRefusedMTU:
		return &rdma.MTUError{MTU: verbs.MTU(b[7])}
	case rdmaRefusedGreet:
		return ErrGreet
	default:
		return rdma.Refused(reason.Peer, "the listener did not understand our request (use the same release of Ringlane on both sides)")
	}
}
