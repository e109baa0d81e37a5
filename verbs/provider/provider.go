//go:build linux

// Package provider is the interface between package verbs and the code that
// drives one family of devices. It is for the authors of providers. Applications
// use package verbs, which gives the same names to the types here.
//
// Package verbs owns the bookkeeping, so a provider can rely on this:
//
//   - Objects are closed once, children before parents, and not used afterwards.
//     An object whose Close failed is still open.
//   - Objects in a configuration come from the same Context, and sizes have been
//     checked against the device's limits.
//   - One call at a time runs on each send queue, receive queue, SRQ and CQ.
//     Different queues run concurrently, even those of one QP and its CQs.
//   - A QP's Close, and its Modify to [StateReset], run while nothing else does
//     on the QP and on its CQs. Other Modify calls run beside the data path.
//   - Sends are posted only once the QP has reached RTS, and receives once it has
//     left RESET. A UD request's Dest.AV is open and of the QP's PD.
//
// In return, posting and polling must not allocate, and must not keep any
// pointer reachable from their arguments, which may be on the caller's stack.
package provider

import (
	"io"
	"slices"
	"sync"
	"time"
)

// A Provider opens devices that have no built-in provider, or that theirs does not support.
type Provider struct {
	Name string
	Open func(Device) (Context, error)
}

var registry struct {
	sync.Mutex
	providers []Provider
}

// Register adds a provider, usually from an init function. Providers are tried
// in the order of registration.
func Register(p Provider) {
	registry.Lock()
	defer registry.Unlock()
	registry.providers = append(registry.providers, p)
}

// Registered returns the providers added by [Register].
func Registered() []Provider {
	registry.Lock()
	defer registry.Unlock()
	return slices.Clone(registry.providers)
}

// A Device identifies what a provider is asked to open.
type Device struct {
	Name     string // such as "mlx5_0"
	Node     string // such as "/dev/infiniband/uverbs0"
	GUID     uint64
	Index    uint32 // the kernel's device index
	Driver   uint32 // the kernel's enum rdma_driver_id
	ABI      int    // the driver's ABI version
	NodeType int    // 1 for InfiniBand and RoCE adapters, 4 for iWARP
}

// A Token names a CQ, QP or SRQ in events. It is never zero and never reused.
type Token uint64

// A Context is an open device.
type Context interface {
	QueryDevice() (DeviceAttr, error)
	QueryPort(port uint8) (PortAttr, error)
	GIDs() ([]GIDEntry, error)
	AllocPD() (PD, error)
	CreateChannel() (Channel, error)
	CreateCQ(CQConfig) (CQ, error)
	// NextEvent waits for an async event. The element is a Token, or a port
	// number for port events. It is called from one goroutine, and fails once
	// the device is removed or Close is called.
	NextEvent() (kind EventKind, element uint64, err error)
	io.Closer
}

// A PD is a protection domain.
type PD interface {
	RegisterMR(buf []byte, access Access) (MR, error)
	CreateQP(QPConfig) (QP, error)
	CreateSRQ(SRQConfig) (SRQ, error)
	// CreateAH fills in av.Data, which comes back in each send to that address.
	CreateAH(cfg AHConfig, av *AV) (io.Closer, error)
	io.Closer
}

// An MR is a memory region, addressed by its virtual address.
type MR interface {
	Keys() (lkey, rkey uint32)
	io.Closer
}

// A Channel delivers completion events.
type Channel interface {
	// Next waits in the netpoller for an event and returns its CQ's token. One
	// call runs at a time; a deadline or Close ends it as on an *os.File.
	// It and SetReadDeadline may be called beside Close, and after it.
	Next() (Token, error)
	SetReadDeadline(t time.Time) error
	io.Closer
}

// CQConfig describes a completion queue to create.
type CQConfig struct {
	Token   Token
	Entries int     // at least 1
	Channel Channel // may be nil
	Vector  int     // any non-negative number; reduce it modulo the device's count
}

// A CQ is a completion queue.
type CQ interface {
	// Cap returns how many completions the queue holds.
	Cap() int
	// Poll overwrites the first n elements of wcs, every field of them.
	Poll(wcs []WC) (n int, err error)
	// Arm asks for one event, when the next completion is added.
	Arm(solicitedOnly bool) error
	// Notified reports that the queue's event was read from its channel. It
	// may run beside Poll and Arm, but not beside or after Close.
	Notified()
	io.Closer
}

// QPConfig describes a queue pair to create.
type QPConfig struct {
	Token          Token
	Type           QPType
	SendCQ, RecvCQ CQ
	SRQ            SRQ // may be nil; if not, Cap has no receives
	Cap            QPCap
	SignalAll      bool
}

// A QP is a queue pair.
//
// The post methods queue requests in order up to the first that is invalid
// ([ErrInvalid]) or does not fit ([ErrQueueFull]), ring the doorbell once for
// those, and return their number. [SendWR.Check] and [RecvWR.Check] define
// what is invalid.
type QP interface {
	Num() uint32
	// Cap returns the actual sizes, each at least what was asked for.
	Cap() QPCap
	PostSend(wrs []SendWR) (n int, err error)
	PostRecv(wrs []RecvWR) (n int, err error)
	Modify(attr *QPAttr, mask QPAttrMask) error
	Query() (QPAttr, error)
	AttachMulticast(group GID, lid uint16) error
	DetachMulticast(group GID, lid uint16) error
	io.Closer
}

// SRQConfig describes a shared receive queue to create.
type SRQConfig struct {
	Token         Token
	MaxWR, MaxSGE int // at least 1
}

// An SRQ is a shared receive queue. PostRecv acts as a [QP]'s does.
type SRQ interface {
	Cap() (maxWR, maxSGE int)
	PostRecv(wrs []RecvWR) (n int, err error)
	SetLimit(limit int) error
	Limit() (int, error)
	io.Closer
}

// AHConfig describes an address handle to create. Attr.Global is set wherever
// the port requires it.
type AHConfig struct {
	Attr      AHAttr
	LinkLayer LinkLayer
	GIDType   GIDType // of the source GID, if Attr.Global
}
