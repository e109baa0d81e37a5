//go:build linux

package cm

import (
	"cmp"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

// In [Params], these ask for the most there is: in Connect the device's limit,
// and in Accept the lesser of that and the request's value.
const (
	MaxResponderResources = 0xff
	MaxInitiatorDepth     = 0xff
)

// UDQKey is RDMA_UD_QKEY: the Q_Key of every datagram queue pair, SIDR reply and
// multicast group, except in the IPoIB port space, which has its broadcast group's.
const UDQKey = 0x01234567

// Params is what Connect and Accept tell the peer.
type Params struct {
	// PrivateData is passed to the peer's program. With IP addresses a connection
	// request holds 56 bytes and its acceptance 196; a datagram request holds 180
	// and its acceptance 136.
	PrivateData []byte
	// ResponderResources is how many RDMA READs and atomics the peer may have
	// outstanding here, and InitiatorDepth how many this side may have there.
	// Zero allows none. A value above the device's limit is EINVAL.
	ResponderResources, InitiatorDepth uint8
	// QPN and SRQ describe the queue pair of an id that has none attached. A
	// datagram server may leave QPN zero to name the one attached to its listener.
	QPN uint32
	SRQ bool
}

// Peer is what the other side has told this one.
type Peer struct {
	// PrivateData is padded with zeros to the full size of its message, except
	// on iWARP, so it should hold its own length.
	PrivateData []byte
	// QPN is the peer's queue pair. A datagram request has none.
	QPN uint32
	// SRQ says whether that queue pair has a shared receive queue.
	SRQ bool
	// ResponderResources and InitiatorDepth are in the reader's terms: the
	// values that would match the peer's.
	ResponderResources, InitiatorDepth uint8
	// QKey and AH, with QPN, address the datagram service that Connect resolved.
	QKey uint32
	AH   verbs.AHAttr
}

// encodeParams checks p. The last two arguments bound what "the most" stands for.
func (id *ID) encodeParams(p Params, m message, resources, depth uint8) (abi.UCMConnParam, error) {
	param := abi.UCMConnParam{QPNum: p.QPN, Valid: 1}
	if !id.datagram() {
		if err := id.device.open(); err != nil {
			return param, err
		}
	}
	if err := id.checkPrivateData(p.PrivateData, m); err != nil {
		return param, err
	}
	param.PrivateDataLen = uint8(copy(param.PrivateData[:], p.PrivateData))
	if id.qp != nil {
		param.QPNum, p.SRQ = id.qp.Num(), id.qp.SRQ() != nil
	}
	if p.SRQ {
		param.SRQ = 1
	}
	if id.datagram() {
		param.QPNum = cmp.Or(param.QPNum, id.listenerQPN)
	}
	const maxQPN = 1<<24 - 1
	if needed := !id.datagram() || m == messageReply; needed && param.QPNum == 0 || param.QPNum > maxQPN {
		return param, invalid("there is no queue pair; call AttachQP, or put a 24-bit number in Params.QPN")
	}
	var err error
	if id.datagram() {
		param.Qkey, err = id.datagramQKey()
		return param, err
	}
	param.RetryCount, param.RNRRetryCount = id.qpConfig.retries(), id.qpConfig.rnrRetries()
	param.ResponderResources, err = negotiate("responder resources", p.ResponderResources, resources, id.device.maxResponderResources)
	if err != nil {
		return param, err
	}
	param.InitiatorDepth, err = negotiate("initiator depth", p.InitiatorDepth, depth, id.device.maxInitiatorDepth)
	return param, err
}

// negotiate resolves 0xFF, which the kernel would pass on as the number 255.
func negotiate(what string, want, most, limit uint8) (uint8, error) {
	switch {
	case want == MaxInitiatorDepth:
		return min(most, limit), nil
	case want > limit:
		return 0, invalid("%s: %d exceeds the device's limit of %d; 0xFF asks for the most", what, want, limit)
	default:
		return want, nil
	}
}

type message uint8

const (
	messageRequest message = iota
	messageReply
	messageReject
)

// checkPrivateData refuses too much data before the kernel can, since the kernel
// would reject the peer as well.
func (id *ID) checkPrivateData(data []byte, m message) error {
	const ipHeader = 36 // the kernel's own, in a request with IP addresses
	limits := [...]int{messageRequest: 92, messageReply: 196, messageReject: 148}
	if id.datagram() {
		limits = [...]int{messageRequest: 216, messageReply: 136, messageReject: 136}
	}
	limit := limits[m]
	switch {
	case !id.datagram() && id.device.open() == nil && id.device.context.Device().IWARP:
		limit = 255
	case m == messageRequest && !id.local.isIB:
		limit -= ipHeader
	}
	if len(data) > limit {
		return invalid("%d bytes of private data, where this message holds %d", len(data), limit)
	}
	return nil
}
