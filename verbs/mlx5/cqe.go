//go:build linux && (amd64 || arm64)

package mlx5

import (
	"math"

	"github.com/ringlane/ringlane/verbs/provider"
)

// A cqe is a completion queue entry.
type cqe [cqeSize]byte

// The offsets of an entry's fields.
const (
	cqePathBits  = 17
	cqeSLID      = 22
	cqeSource    = 24 // GRH kind<<28 | service level<<24 | the sender's QPN
	cqeQPIndex   = 32
	cqeImm       = 36 // or, without immediate data, the P_Key index
	cqeLength    = 44
	cqeVendor    = 54 // errors
	cqeSyndrome  = 55 // errors
	cqeOpcodeQPN = 56 // send opcode<<24 | QPN
	cqeCounter   = 60 // the send's first block, or the SRQ entry
	cqeKindOwner = 63 // kind<<4 | parity of the lap
	cqeSize      = 64
)

// The kinds of entry.
const (
	kindSend         = 0
	kindRecvWriteImm = 1
	kindRecv         = 2
	kindRecvImm      = 3
	kindRecvInv      = 4 // the sender also invalidated a key
	kindSendError    = 13
	kindRecvError    = 14
	kindInvalid      = 15 // never written
)

func (e *cqe) kind() uint8     { return e[cqeKindOwner] >> 4 }
func (e *cqe) qpIndex() uint32 { return be.Uint32(e[cqeQPIndex:]) & 0xffffff }
func (e *cqe) counter() uint16 { return be.Uint16(e[cqeCounter:]) }

func (e *cqe) isReceive() bool {
	kind := e.kind()
	return kind >= kindRecvWriteImm && kind <= kindRecvInv || kind == kindRecvError
}

func (e *cqe) qpn() uint32 { return be.Uint32(e[cqeOpcodeQPN:]) & 0xffffff }

// sendResults says how a successful send completes, by the card's opcode.
var sendResults = [256]struct {
	op         provider.WCOp
	length     uint8
	lengthMask uint32 // selects the entry's own length
}{
	opWrite: {op: provider.WCWrite}, opWriteImm: {op: provider.WCWrite},
	opSend: {op: provider.WCSend}, opSendImm: {op: provider.WCSend},
	opRead:        {op: provider.WCRead, lengthMask: math.MaxUint32},
	opCompareSwap: {op: provider.WCCompareSwap, length: 8},
	opFetchAdd:    {op: provider.WCFetchAdd, length: 8},
}

func (e *cqe) describeSend(wc *provider.WC, id uint64) {
	r := &sendResults[e[cqeOpcodeQPN]]
	*wc = provider.WC{}
	wc.ID, wc.QPN, wc.Op, wc.Len = id, e.qpn(), r.op, be.Uint32(e[cqeLength:])&r.lengthMask|uint32(r.length)
}

// decode fills in wc for a receive or a failure, and frees the request. It
// reports false, and frees nothing, if the entry cannot belong to this CQ.
func (q *cq) decode(e *cqe, owner *qp, wc *provider.WC) bool {
	*wc = provider.WC{QPN: e.qpn()}
	kind := e.kind()
	switch {
	case owner == nil:
		return false
	case kind == kindSendError && owner.sendCQ == q:
		wc.ID = owner.send.complete(e.counter())
	case !e.isReceive() || owner.recvCQ != q:
		return false
	case owner.srq != nil:
		wc.ID = owner.srq.complete(e.counter())
	default:
		wc.ID = owner.recv.complete()
	}
	if kind == kindSendError || kind == kindRecvError {
		wc.Status, wc.VendorErr = status(e[cqeSyndrome]), uint32(e[cqeVendor])
	} else {
		e.describeReceive(wc)
	}
	return true
}

func (e *cqe) describeReceive(wc *provider.WC) {
	imm, source := be.Uint32(e[cqeImm:]), be.Uint32(e[cqeSource:])
	wc.Op, wc.Len = provider.WCRecv, be.Uint32(e[cqeLength:])
	switch e.kind() {
	case kindRecvWriteImm:
		wc.Op = provider.WCRecvImm
		fallthrough
	case kindRecvImm:
		wc.Flags, wc.Imm = provider.WCHasImm, imm
	case kindRecv:
		wc.PKeyIndex = uint16(imm)
	}
	if source>>28&3 != 0 {
		wc.Flags |= provider.WCHasGRH
	}
	wc.SrcQPN, wc.SL = source&0xffffff, uint8(source>>24&0xf)
	wc.SLID, wc.PathBits = be.Uint16(e[cqeSLID:]), e[cqePathBits]&0x7f
}

var statuses = [256]provider.Status{
	0x01: provider.LocalLengthError,
	0x02: provider.LocalQPError,
	0x04: provider.LocalProtectionError,
	0x05: provider.Flushed,
	0x06: provider.WindowBindError,
	0x10: provider.BadResponse,
	0x11: provider.LocalAccessError,
	0x12: provider.RemoteInvalidRequest,
	0x13: provider.RemoteAccessError,
	0x14: provider.RemoteOperationError,
	0x15: provider.RetryExceeded,
	0x16: provider.RNRRetryExceeded,
	0x22: provider.RemoteAborted,
}

func status(syndrome uint8) provider.Status {
	if s := statuses[syndrome]; s != provider.Success {
		return s
	}
	return provider.GeneralError
}
