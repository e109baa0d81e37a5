//go:build linux

package rdma

import (
	"encoding/binary"
	"errors"
	"math/bits"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

// A request and its answer have the same layout, which fills a request's private data:
//
//	0 magic   4 version   6 flags   7 log2 of the ring's size   8 receives granted
//	9 MTU code   12 the ring's key (answer)   16 its address   24 claim (request)   40 proof
//
// A rejection is
//
//	0 magic   4 version   6 verdict   7 the listener's MTU code
const (
	requestMagic = "RLlq"
	answerMagic  = "RLla"
	rejectMagic  = "RLlr"
	version      = 2

	claimAt    = 24
	proofAt    = 40
	helloSize  = proofAt + link.ProofSize
	rejectSize = 8

	flagNoImmediates = 1
)

var wire = binary.LittleEndian

// encodeHello returns a message up to its proof.
func encodeHello(magic string, h Hello) []byte {
	b := make([]byte, proofAt, helloSize)
	copy(b, magic)
	wire.PutUint16(b[4:], version)
	if h.NoImmediates {
		b[6] = flagNoImmediates
	}
	b[7], b[8], b[9] = byte(bits.TrailingZeros(uint(h.Ring))), byte(h.Receives), byte(h.MTU)
	wire.PutUint32(b[12:], h.Key)
	wire.PutUint64(b[16:], h.Address)
	return b
}

// parseHello checks all but the proof. Without an error, b has at least helloSize bytes.
func parseHello(b []byte, magic string) (Hello, error) {
	if len(b) < 6 || string(b[:4]) != magic {
		return Hello{}, ErrNotRinglane
	}
	if theirs := wire.Uint16(b[4:]); theirs != version {
		return Hello{}, VersionError(theirs, version)
	}
	if len(b) < helloSize {
		return Hello{}, ErrNotRinglane
	}
	h := Hello{
		NoImmediates: b[6]&flagNoImmediates != 0, Ring: 1 << min(b[7], 30), Receives: int(b[8]), MTU: verbs.MTU(b[9]),
		Key: wire.Uint32(b[12:]), Address: wire.Uint64(b[16:]),
	}
	if !h.Valid() {
		return Hello{}, ErrNotRinglane
	}
	return h, nil
}

// The verdicts that are not in the table of refusals.
const (
	verdictOther = 0
	verdictMTU   = 1
)

// refusals has, by verdict, the listener's kind of error and what the dialer makes of it.
var refusals = [...]struct {
	theirs, ours reason.Kind
	why          string
}{
	verdictOther: {reason.Failed, reason.Peer, "the listener could not make the lane (see its log, or run doctor on its host)"},
	2:            {reason.Peer, reason.Peer, "the listener has no open connection that wants this lane, or did not understand the request"},
	3:            {reason.Version, reason.Version, "the listener speaks another version of the protocol (upgrade the older program)"},
	4:            {reason.Untrusted, reason.Untrusted, "the listener did not accept our proof (check that this RDMA address belongs to the host that TCP reaches)"},
	5:            {reason.LockedMemory, reason.LockedMemory, "the listener has too little locked memory (raise its ulimit -l, or grant it CAP_IPC_LOCK)"},
	6:            {reason.Limit, reason.Limit, "the listener is out of queue pairs, descriptors or memory, or has too many requests (run doctor on its host)"},
	7:            {reason.Route, reason.Route, "the listener does not allow RDMA on this address (give both ends the same Options.Fabric)"},
	8:            {reason.Disabled, reason.Peer, "the listener's options rule out RDMA for this connection (see its Options.Links)"},
	9:            {reason.NoDevice, reason.Peer, "the listener has lost its RDMA device (run doctor on its host)"},
	10:           {reason.Permission, reason.Peer, "the listener may not open its RDMA device (run doctor on its host)"},
	11:           {reason.Unsupported, reason.Peer, "the listener has no provider for its RDMA device (run doctor on its host)"},
	12:           {reason.SelfTest, reason.Peer, "the listener's RDMA device has not passed its self-test (run doctor on its host)"},
	13:           {reason.Timeout, reason.Limit, "the listener was too busy to make the lane in time"},
}

func encodeRejection(err error) []byte {
	b := wire.AppendUint16([]byte(rejectMagic), version)
	if smaller, ok := errors.AsType[*MTUError](err); ok {
		return append(b, verdictMTU, byte(smaller.MTU))
	}
	kind := reason.KindOf(classify(err))
	for verdict, r := range refusals {
		if r.theirs == kind {
			return append(b, byte(verdict), 0)
		}
	}
	return append(b, verdictOther, 0)
}

func parseRejection(b []byte) error {
	if len(b) < rejectSize || string(b[:4]) != rejectMagic {
		return ErrNotRinglane
	}
	if theirs := wire.Uint16(b[4:]); theirs != version {
		return VersionError(theirs, version)
	}
	verdict := int(b[6])
	if verdict == verdictMTU {
		return &MTUError{verbs.MTU(b[7])}
	}
	if verdict >= len(refusals) {
		verdict = verdictOther
	}
	return Refused(refusals[verdict].ours, refusals[verdict].why)
}
