//go:build linux

package libibverbs

import "structs"

// These are the structs of <infiniband/verbs.h>, with its field names in camel
// case. Those that the library allocates are cut short after the last field we
// read. A test checks every offset against the C compiler.

// A cptr is an address that the C library holds or is given.
type cptr = uintptr

type ibvContext struct {
	_              structs.HostLayout
	_              cptr
	ops            ibvContextOps
	_              int32
	asyncFd        int32
	numCompVectors int32
}

// ibvContextOps holds the data path, which the header calls from inline functions.
type ibvContextOps struct {
	_           structs.HostLayout
	_           [11]cptr
	pollCq      cptr
	reqNotifyCq cptr
	_           [7]cptr
	postSrqRecv cptr
	_           [4]cptr
	postSend    cptr
	postRecv    cptr
	_           [5]cptr
}

type ibvCompChannel struct {
	_  structs.HostLayout
	_  cptr
	fd int32
}

type ibvMr struct {
	_          structs.HostLayout
	_          [36]byte
	lkey, rkey uint32
}

type ibvCq struct {
	_         structs.HostLayout
	_         [2]cptr
	cqContext uint64
	_         uint32
	cqe       int32
}

type ibvQp struct {
	_         structs.HostLayout
	_         cptr
	qpContext uint64
	_         [36]byte
	qpNum     uint32
}

type ibvSrq struct {
	_          structs.HostLayout
	_          cptr
	srqContext uint64
}

type ibvAsyncEvent struct {
	_         structs.HostLayout
	element   cptr
	eventType uint32
}

type ibvDeviceAttr struct {
	_                             structs.HostLayout
	fwVer                         [64]byte
	nodeGuid, sysImageGuid        [8]byte
	maxMrSize, pageSizeCap        uint64
	vendorId, vendorPartId, hwVer uint32
	maxQp, maxQpWr                int32
	deviceCapFlags                uint32
	maxSge, maxSgeRd              int32
	maxCq, maxCqe, maxMr, maxPd   int32
	maxQpRdAtom                   int32
	_                             [2]int32
	maxQpInitRdAtom               int32
	_                             int32
	atomicCap                     int32
	_                             [5]int32
	maxMcastGrp, maxMcastQpAttach int32
	_                             int32
	maxAh                         int32
	_                             [2]int32
	maxSrq, maxSrqWr, maxSrqSge   int32
	maxPkeys                      uint16
	localCaAckDelay, physPortCnt  uint8
}

type ibvPortAttr struct {
	_                                   structs.HostLayout
	state, maxMtu, activeMtu            uint32
	gidTblLen                           int32
	portCapFlags, maxMsgSz              uint32
	badPkeyCntr, qkeyViolCntr           uint32
	pkeyTblLen, lid, smLid              uint16
	lmc, _, smSl, subnetTimeout, _      uint8
	activeWidth, activeSpeed, physState uint8
	linkLayer, flags                    uint8
	_                                   [16]byte // later releases append fields
}

type ibvGidEntry struct {
	_                                       structs.HostLayout
	gid                                     [16]byte
	gidIndex, portNum, gidType, ndevIfindex uint32
}

type ibvGlobalRoute struct {
	_                                 structs.HostLayout
	_                                 [0]uint64 // union ibv_gid's alignment
	dgid                              [16]byte
	flowLabel                         uint32
	sgidIndex, hopLimit, trafficClass uint8
}

type ibvAhAttr struct {
	_                                              structs.HostLayout
	grh                                            ibvGlobalRoute
	dlid                                           uint16
	sl, srcPathBits, staticRate, isGlobal, portNum uint8
}

type ibvQpCap struct {
	_                                                           structs.HostLayout
	maxSendWr, maxRecvWr, maxSendSge, maxRecvSge, maxInlineData uint32
}

type ibvQpInitAttr struct {
	_                   structs.HostLayout
	qpContext           uint64
	sendCq, recvCq, srq cptr
	cap                 ibvQpCap
	qpType, sqSigAll    uint32
}

type ibvQpAttr struct {
	_                                         structs.HostLayout
	qpState, _, pathMtu, _                    uint32
	qkey, rqPsn, sqPsn                        uint32
	destQpNum, qpAccessFlags                  uint32
	_                                         ibvQpCap
	ahAttr, _                                 ibvAhAttr
	pkeyIndex, _                              uint16
	_                                         [2]uint8
	maxRdAtomic, maxDestRdAtomic, minRnrTimer uint8
	portNum, timeout, retryCnt, rnrRetry      uint8
	_                                         [11]uint8
}

type ibvSrqAttr struct {
	_                       structs.HostLayout
	maxWr, maxSge, srqLimit uint32
}

type ibvSrqInitAttr struct {
	_          structs.HostLayout
	srqContext uint64
	attr       ibvSrqAttr
}

type ibvSendWr struct {
	_                  structs.HostLayout
	wrId               uint64
	next, sgList       cptr
	numSge, opcode     uint32
	sendFlags, immData uint32
	// wr is a union: {address, rkey}, {address, compare or add, swap, rkey},
	// or {handle, QP number and Q_Key}.
	wr [4]uint64
	_  [7]uint64
}

type ibvRecvWr struct {
	_            structs.HostLayout
	wrId         uint64
	next, sgList cptr
	numSge       uint32
}

type ibvWc struct {
	_                                  structs.HostLayout
	wrId                               uint64
	status, opcode, vendorErr, byteLen uint32
	immData, qpNum, srcQp, wcFlags     uint32
	pkeyIndex, slid                    uint16
	sl, dlidPathBits                   uint8
}

const (
	ibvSendInline     = 1 << 3
	ibvSrqLimit       = 1 << 1
	ibvQpfGrhRequired = 1 << 0
)
