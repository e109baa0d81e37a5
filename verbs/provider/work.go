//go:build linux

package provider

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
)

var (
	// ErrQueueFull reports that a work queue has no room until completions are polled.
	ErrQueueFull = errors.New("verbs: work queue is full (poll for completions; an unsignalled send keeps its slot until a later signalled one completes)")
	// ErrInvalid is matched by errors that report a bad request or argument. It is EINVAL.
	ErrInvalid error = syscall.EINVAL
)

// MaxMessage is the most bytes that one work request can carry.
const MaxMessage = 1<<31 - 1

// An SGE is one scatter-gather entry: a range of a registered memory region.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// An Opcode says what a send request does. The values are the kernel's.
type Opcode uint8

// The operations of a send queue. UD has only the sends, and UC also the writes.
const (
	OpWrite       Opcode = iota // RDMA WRITE
	OpWriteImm                  // RDMA WRITE that also consumes a receive, to deliver Imm
	OpSend                      // a message into the peer's next receive
	OpSendImm                   // the same, with Imm
	OpRead                      // RDMA READ
	OpCompareSwap               // if the remote word equals CompareAdd, store Swap
	OpFetchAdd                  // add CompareAdd to the remote word
)

// SendFlags modify a send request. The values are the kernel's.
type SendFlags uint8

// The flags of a send request.
const (
	Fence     SendFlags = 1 << iota // start only after earlier reads and atomics have completed
	Signaled                        // produce a completion on success too
	Solicited                       // wake a receiver that armed for solicited events only
)

// A SendWR is a request for a send queue. Its payload is SGL or Inline, or empty.
type SendWR struct {
	ID    uint64 // returned in the completion
	Op    Opcode
	Flags SendFlags
	Imm   uint32 // a number; it is big-endian on the wire

	// SGL is the local memory, which belongs to the device until the request
	// has completed. An atomic takes one entry of 8 bytes, for the old value.
	SGL []SGE
	// Inline is copied into the queue by the post, so it need not be registered
	// and may be reused at once. It is for sends and writes of up to QPCap.MaxInline bytes.
	Inline []byte

	RemoteAddr       uint64 // writes, reads and atomics; a multiple of 8 for atomics
	RKey             uint32
	CompareAdd, Swap uint64 // atomics

	Dest Dest // UD
}

// A Dest is where a datagram goes.
type Dest struct {
	AV        *AV
	QPN, QKey uint32
}

// An AV is an address handle in the form that its provider's send path wants.
type AV struct {
	Data [48]byte
	// PD belongs to package verbs. It identifies the handle's protection domain,
	// and is zero once the handle is closed.
	PD atomic.Uint64
}

// A RecvWR is a request for a receive queue. SGL may be empty if only
// immediate data is expected. On UD its first [GRHSize] bytes take the routing header.
type RecvWR struct {
	ID  uint64 // returned in the completion
	SGL []SGE
}

// GRHSize is the room for the routing header at the start of every UD receive.
const GRHSize = 40

// Check returns the length of the request's payload, or an error that matches
// [ErrInvalid] and says why a queue pair of this type and size cannot take it.
// A provider with faster checks of its own can call it just for the error.
func (wr *SendWR) Check(typ QPType, c *QPCap) (length uint32, err error) {
	length, err = checkSGL(wr.SGL, c.MaxSendSGE)
	isAtomic := wr.Op == OpCompareSwap || wr.Op == OpFetchAdd
	switch inline := len(wr.Inline); {
	case err != nil:
		return 0, err
	case wr.Op > OpFetchAdd, typ == UC && wr.Op >= OpRead, typ == UD && wr.Op != OpSend && wr.Op != OpSendImm:
		return 0, invalid("%v queue pairs have no operation %v", typ, wr.Op)
	case isAtomic && (len(wr.SGL) != 1 || length != 8 || wr.RemoteAddr%8 != 0):
		return 0, invalid("an atomic needs one local entry of 8 bytes and a remote address that is a multiple of 8")
	case inline == 0:
		return length, nil
	case len(wr.SGL) > 0:
		return 0, invalid("the request has both Inline and SGL; set one")
	case wr.Op >= OpRead:
		return 0, invalid("%v cannot be inline; use SGL", wr.Op)
	case inline > c.MaxInline:
		return 0, invalid("%d inline bytes exceed the queue pair's MaxInline of %d", inline, c.MaxInline)
	default:
		return uint32(inline), nil
	}
}

// Check is as [SendWR.Check], for a receive queue that takes maxSGE entries.
func (wr *RecvWR) Check(maxSGE int) (length uint32, err error) { return checkSGL(wr.SGL, maxSGE) }

func checkSGL(sgl []SGE, maxSGE int) (uint32, error) {
	if len(sgl) > maxSGE {
		return 0, invalid("%d scatter-gather entries exceed the queue's limit of %d", len(sgl), maxSGE)
	}
	var total uint64
	for i := range sgl {
		total += uint64(sgl[i].Length)
	}
	if total > MaxMessage {
		return 0, invalid("a scatter-gather entry lies outside its memory region, or the message exceeds %d bytes", MaxMessage)
	}
	return uint32(total), nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("verbs: post: %w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// A WCOp says what a completion is for. The values are the kernel's.
type WCOp uint8

// The kinds of completion.
const (
	WCSend        WCOp = 0
	WCWrite       WCOp = 1
	WCRead        WCOp = 2
	WCCompareSwap WCOp = 3
	WCFetchAdd    WCOp = 4
	WCRecv        WCOp = 128 // a send arrived
	WCRecvImm     WCOp = 129 // a write with immediate data arrived
)

// WCFlags describe a receive completion. The values are the kernel's.
type WCFlags uint8

// The flags of a completion.
const (
	WCHasGRH WCFlags = 1 << iota // UD: the buffer's first GRHSize bytes hold a routing header
	WCHasImm                     // Imm is set
)

// A WC is a work completion. Unless Status is [Success], only ID, Status,
// VendorErr and QPN have a meaning.
type WC struct {
	ID        uint64
	Len       uint32 // bytes received, GRHSize included on UD, or bytes read
	Imm       uint32
	QPN       uint32 // the local queue pair
	SrcQPN    uint32 // UD: the sender's queue pair
	VendorErr uint32
	SLID      uint16 // UD on InfiniBand: the sender's LID
	PKeyIndex uint16
	Status    Status
	Op        WCOp
	Flags     WCFlags
	SL        uint8 // UD on InfiniBand
	PathBits  uint8 // UD on InfiniBand
}

// Err returns nil for a successful completion and its Status otherwise.
func (wc *WC) Err() error {
	if wc.Status == Success {
		return nil
	}
	return wc.Status
}
