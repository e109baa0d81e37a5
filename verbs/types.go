//go:build linux

package verbs

import "github.com/ringlane/ringlane/verbs/provider"

// These types pass to the provider unchanged, so package provider defines them
// and documents their fields.
type (
	// SGE is a range of a memory region; see [MR.SGE].
	SGE = provider.SGE
	// Opcode says what a send request does.
	Opcode = provider.Opcode
	// SendFlags modify a send request.
	SendFlags = provider.SendFlags
	// SendWR is a request for a send queue.
	SendWR = provider.SendWR
	// Dest is where a datagram goes; see [AH.Dest].
	Dest = provider.Dest
	// RecvWR is a request for a receive queue.
	RecvWR = provider.RecvWR
	// WCOp says what a completion is for.
	WCOp = provider.WCOp
	// WCFlags describe a receive completion.
	WCFlags = provider.WCFlags
	// WC is a work completion.
	WC = provider.WC
	// Status is the outcome of a request, and an error that names its usual cause.
	Status = provider.Status //nolint:errname // success is a status too
	// GUID identifies a device.
	GUID = provider.GUID
	// GID is the address of a port or multicast group.
	GID = provider.GID
	// GIDType is the encapsulation that a GID selects.
	GIDType = provider.GIDType
	// GIDEntry is a used slot of a port's GID table.
	GIDEntry = provider.GIDEntry
	// DeviceAttr holds a device's identity and limits.
	DeviceAttr = provider.DeviceAttr
	// PortState is a port's logical state.
	PortState = provider.PortState
	// LinkLayer is the kind of network behind a port.
	LinkLayer = provider.LinkLayer
	// MTU is the largest payload of one packet.
	MTU = provider.MTU
	// PortAttr holds a port's state and limits.
	PortAttr = provider.PortAttr
	// Access says what may be done to a region or through a queue pair.
	Access = provider.Access
	// QPType is a queue pair's transport.
	QPType = provider.QPType
	// QPCap holds the sizes of a queue pair.
	QPCap = provider.QPCap
	// QPState is a queue pair's state.
	QPState = provider.QPState
	// AHAttr is the path to a port or multicast group.
	AHAttr = provider.AHAttr
	// QPAttr holds a queue pair's attributes.
	QPAttr = provider.QPAttr
	// QPAttrMask selects fields of a QPAttr.
	QPAttrMask = provider.QPAttrMask
	// EventKind says what an async event reports.
	EventKind = provider.EventKind
)

const (
	// MaxMessage is the most bytes that one request can carry.
	MaxMessage = provider.MaxMessage
	// GRHSize is the room for the routing header at the start of every UD receive.
	GRHSize = provider.GRHSize
)

// The operations of a send queue. UD has only the sends, and UC also the writes.
const (
	OpWrite       = provider.OpWrite
	OpWriteImm    = provider.OpWriteImm
	OpSend        = provider.OpSend
	OpSendImm     = provider.OpSendImm
	OpRead        = provider.OpRead
	OpCompareSwap = provider.OpCompareSwap
	OpFetchAdd    = provider.OpFetchAdd
)

// The flags of a send request.
const (
	Fence     = provider.Fence
	Signaled  = provider.Signaled
	Solicited = provider.Solicited
)

// The kinds of completion.
const (
	WCSend        = provider.WCSend
	WCWrite       = provider.WCWrite
	WCRead        = provider.WCRead
	WCCompareSwap = provider.WCCompareSwap
	WCFetchAdd    = provider.WCFetchAdd
	WCRecv        = provider.WCRecv
	WCRecvImm     = provider.WCRecvImm
)

// The flags of a completion.
const (
	WCHasGRH = provider.WCHasGRH
	WCHasImm = provider.WCHasImm
)

// The outcomes of a work request. On RC, any but Success puts the queue pair in StateError.
//
//nolint:errname // statuses keep the names that the specification gives them
const (
	Success              = provider.Success
	LocalLengthError     = provider.LocalLengthError
	LocalQPError         = provider.LocalQPError
	LocalProtectionError = provider.LocalProtectionError
	Flushed              = provider.Flushed
	WindowBindError      = provider.WindowBindError
	BadResponse          = provider.BadResponse
	LocalAccessError     = provider.LocalAccessError
	RemoteInvalidRequest = provider.RemoteInvalidRequest
	RemoteAccessError    = provider.RemoteAccessError
	RemoteOperationError = provider.RemoteOperationError
	RetryExceeded        = provider.RetryExceeded
	RNRRetryExceeded     = provider.RNRRetryExceeded
	RemoteAborted        = provider.RemoteAborted
	FatalError           = provider.FatalError
	ResponseTimeout      = provider.ResponseTimeout
	GeneralError         = provider.GeneralError
)

// The types of GID.
const (
	GIDTypeIB     = provider.GIDTypeIB
	GIDTypeRoCEv1 = provider.GIDTypeRoCEv1
	GIDTypeRoCEv2 = provider.GIDTypeRoCEv2
)

// The states of a port. Only an active one carries traffic.
const (
	PortDown        = provider.PortDown
	PortInit        = provider.PortInit
	PortArmed       = provider.PortArmed
	PortActive      = provider.PortActive
	PortActiveDefer = provider.PortActiveDefer
)

// The link layers.
const (
	InfiniBand = provider.InfiniBand
	Ethernet   = provider.Ethernet
)

// The MTUs.
const (
	MTU256  = provider.MTU256
	MTU512  = provider.MTU512
	MTU1024 = provider.MTU1024
	MTU2048 = provider.MTU2048
	MTU4096 = provider.MTU4096
)

// The access rights. RemoteWrite and RemoteAtomic on a region need LocalWrite too.
const (
	LocalWrite      = provider.LocalWrite
	RemoteWrite     = provider.RemoteWrite
	RemoteRead      = provider.RemoteRead
	RemoteAtomic    = provider.RemoteAtomic
	RelaxedOrdering = provider.RelaxedOrdering
)

// The transports.
const (
	RC = provider.RC
	UC = provider.UC
	UD = provider.UD
)

// The states of a queue pair.
const (
	StateReset = provider.StateReset
	StateInit  = provider.StateInit
	StateRTR   = provider.StateRTR
	StateRTS   = provider.StateRTS
	StateSQD   = provider.StateSQD
	StateSQE   = provider.StateSQE
	StateError = provider.StateError
)

// One bit for each field of QPAttr.
const (
	AttrState              = provider.AttrState
	AttrAccess             = provider.AttrAccess
	AttrPKeyIndex          = provider.AttrPKeyIndex
	AttrPort               = provider.AttrPort
	AttrQKey               = provider.AttrQKey
	AttrPath               = provider.AttrPath
	AttrPathMTU            = provider.AttrPathMTU
	AttrTimeout            = provider.AttrTimeout
	AttrRetryCount         = provider.AttrRetryCount
	AttrRNRRetry           = provider.AttrRNRRetry
	AttrRecvPSN            = provider.AttrRecvPSN
	AttrInitiatorDepth     = provider.AttrInitiatorDepth
	AttrMinRNRTimer        = provider.AttrMinRNRTimer
	AttrSendPSN            = provider.AttrSendPSN
	AttrResponderResources = provider.AttrResponderResources
	AttrDestQPN            = provider.AttrDestQPN
	AttrAll                = provider.AttrAll
)

// The async events.
const (
	EventCQError          = provider.EventCQError
	EventQPFatal          = provider.EventQPFatal
	EventQPRequestError   = provider.EventQPRequestError
	EventQPAccessError    = provider.EventQPAccessError
	EventEstablished      = provider.EventEstablished
	EventSQDrained        = provider.EventSQDrained
	EventPathMigrated     = provider.EventPathMigrated
	EventPathMigrateError = provider.EventPathMigrateError
	EventDeviceFatal      = provider.EventDeviceFatal
	EventPortActive       = provider.EventPortActive
	EventPortError        = provider.EventPortError
	EventLIDChange        = provider.EventLIDChange
	EventPKeyChange       = provider.EventPKeyChange
	EventSMChange         = provider.EventSMChange
	EventSRQError         = provider.EventSRQError
	EventSRQLimit         = provider.EventSRQLimit
	EventLastWQE          = provider.EventLastWQE
	EventReregister       = provider.EventReregister
	EventGIDChange        = provider.EventGIDChange
)
