//go:build linux

package provider

import (
	"fmt"
	"net/netip"
)

// A GUID identifies a device.
type GUID uint64

func (g GUID) String() string {
	return fmt.Sprintf("%04x:%04x:%04x:%04x", uint16(g>>48), uint16(g>>32), uint16(g>>16), uint16(g))
}

// A GID is the 128-bit address of a port or multicast group. On RoCE v2 it is
// an IP address, with IPv4 in its IPv4-mapped form, as netip.Addr.As16 gives.
type GID [16]byte

// Addr returns the GID as an IP address, unmapping IPv4.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// A GIDType is the encapsulation that a GID table entry selects.
type GIDType uint8

// The types of GID.
const (
	GIDTypeIB GIDType = iota
	GIDTypeRoCEv1
	GIDTypeRoCEv2
)

// A GIDEntry is a used slot of a port's GID table. Indexes change with the host's addresses.
type GIDEntry struct {
	GID     GID
	Port    uint8
	Index   int
	Type    GIDType
	IfIndex int // the network interface on RoCE, otherwise 0
}

// DeviceAttr holds a device's identity and limits.
type DeviceAttr struct {
	Firmware               string
	GUID, SystemImageGUID  GUID
	VendorID, PartID       uint32
	HardwareVersion        uint32
	Flags                  uint32 // the kernel's IB_UVERBS_DEVICE_ bits
	Ports                  int    // numbered from 1
	MaxMRSize, PageSizes   uint64
	MaxQP, MaxQPWR         int
	MaxSGE, MaxReadSGE     int
	MaxCQ, MaxCQE          int
	MaxMR, MaxPD, MaxAH    int
	MaxSRQ                 int
	MaxSRQWR, MaxSRQSGE    int
	MaxResponderResources  int // incoming reads and atomics per QP
	MaxInitiatorDepth      int // outgoing reads and atomics per QP
	Atomics                bool
	MaxMulticastGroups     int
	MaxMulticastQPsInGroup int
	MaxPKeys               int
	AckDelay               uint8 // 4.096 µs << AckDelay
	CompVectors            int   // interrupts among which CQConfig.Vector chooses
}

// A PortState is a port's logical state.
type PortState uint8

// The states of a port. Only an active one carries traffic.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

// A LinkLayer is the kind of network behind a port.
type LinkLayer uint8

// The link layers.
const (
	InfiniBand LinkLayer = iota + 1
	Ethernet
)

// An MTU is the largest payload of one packet, in InfiniBand's encoding.
type MTU uint8

// The MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Bytes returns the MTU in bytes, or 0 if it is not a valid one.
func (m MTU) Bytes() int {
	if m < MTU256 || m > MTU4096 {
		return 0
	}
	return 128 << m
}

// PortAttr holds a port's state and limits.
type PortAttr struct {
	State                     PortState
	LinkLayer                 LinkLayer
	MaxMTU, ActiveMTU         MTU
	MaxMessage                uint32
	Flags                     uint32 // the port capability mask
	GRHRequired               bool   // addresses must be Global even on InfiniBand
	GIDTableLen, PKeyTableLen int
	LID, SMLID                uint16
	LMC, SMSL                 uint8
	SubnetTimeout             uint8
	Width, Speed, PhysState   uint8 // in InfiniBand's encodings
	BadPKeys, QKeyViolations  uint32
}

// Access says what may be done to a memory region or through a queue pair.
// Local reads are always allowed. The values are the kernel's.
type Access uint32

// The access rights. RemoteWrite and RemoteAtomic on a region need LocalWrite too.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	// RelaxedOrdering lets the device reorder its writes to a region, which is much
	// faster on some processors. A completion still means that all earlier data has
	// arrived, but two writes to the same bytes may land in either order. A device
	// without the feature ignores the flag.
	RelaxedOrdering Access = 1 << 20
)

// A QPType is a queue pair's transport. The values are the kernel's.
type QPType uint8

// The transports.
const (
	RC QPType = iota + 2 // reliable and connected
	UC                   // unreliable and connected
	UD                   // unreliable datagrams
)

// QPCap holds the sizes of a queue pair.
type QPCap struct {
	MaxSendWR, MaxRecvWR   int // outstanding requests
	MaxSendSGE, MaxRecvSGE int // entries per request
	MaxInline              int // bytes
}

// A QPState is a queue pair's state. The values are the kernel's.
type QPState uint8

// The states of a queue pair.
const (
	StateReset QPState = iota
	StateInit          // receives may be posted
	StateRTR           // ready to receive
	StateRTS           // ready to send
	StateSQD           // send queue drained
	StateSQE           // send queue error
	StateError         // every request completes as Flushed
)

// AHAttr is the path to a port or multicast group.
type AHAttr struct {
	Port       uint8 // the local port
	DLID       uint16
	SL         uint8
	PathBits   uint8
	StaticRate uint8

	// Global adds a routing header with the fields below. RoCE needs it.
	Global       bool
	DGID         GID
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32
}

// QPAttr holds a queue pair's attributes. A [QPAttrMask] says which are meant.
type QPAttr struct {
	State              QPState
	Access             Access
	PKeyIndex          uint16
	Port               uint8
	QKey               uint32
	Path               AHAttr
	PathMTU            MTU
	Timeout            uint8 // wait 4.096 µs << Timeout for an acknowledgement; 0 is for ever
	RetryCount         uint8 // 0 to 7; Soft-RoCE takes 7 as for ever
	RNRRetry           uint8 // 0 to 7, where 7 is for ever
	MinRNRTimer        uint8 // encoded: 1 is 10 µs, 12 is 640 µs, 31 is 492 ms, and 0 is 655 ms
	RecvPSN, SendPSN   uint32
	DestQPN            uint32
	InitiatorDepth     uint8 // max_rd_atomic: reads and atomics that this end may have outstanding
	ResponderResources uint8 // max_dest_rd_atomic: those that it accepts from the peer
}

// A QPAttrMask selects fields of a [QPAttr]. The values are the kernel's.
type QPAttrMask uint32

// One bit for each field of QPAttr.
const (
	AttrState              QPAttrMask = 1 << 0
	AttrAccess             QPAttrMask = 1 << 3
	AttrPKeyIndex          QPAttrMask = 1 << 4
	AttrPort               QPAttrMask = 1 << 5
	AttrQKey               QPAttrMask = 1 << 6
	AttrPath               QPAttrMask = 1 << 7
	AttrPathMTU            QPAttrMask = 1 << 8
	AttrTimeout            QPAttrMask = 1 << 9
	AttrRetryCount         QPAttrMask = 1 << 10
	AttrRNRRetry           QPAttrMask = 1 << 11
	AttrRecvPSN            QPAttrMask = 1 << 12
	AttrInitiatorDepth     QPAttrMask = 1 << 13
	AttrMinRNRTimer        QPAttrMask = 1 << 15
	AttrSendPSN            QPAttrMask = 1 << 16
	AttrResponderResources QPAttrMask = 1 << 17
	AttrDestQPN            QPAttrMask = 1 << 20

	// AttrAll is every bit above.
	AttrAll = AttrState | AttrAccess | AttrPKeyIndex | AttrPort | AttrQKey | AttrPath | AttrPathMTU |
		AttrTimeout | AttrRetryCount | AttrRNRRetry | AttrRecvPSN | AttrInitiatorDepth |
		AttrMinRNRTimer | AttrSendPSN | AttrResponderResources | AttrDestQPN
)

// An EventKind says what an async event reports. The values are the kernel's.
type EventKind uint32

// The async events.
const (
	EventCQError          EventKind = iota // the CQ overflowed and is unusable
	EventQPFatal                           // the QP failed outside any request
	EventQPRequestError                    // the peer sent an invalid request
	EventQPAccessError                     // the peer broke an access rule
	EventEstablished                       // a packet reached a QP in RTR
	EventSQDrained                         // the QP has reached SQD
	EventPathMigrated                      // the QP moved to its alternate path
	EventPathMigrateError                  // it could not
	EventDeviceFatal                       // the device failed or was removed
	EventPortActive                        // the port came up
	EventPortError                         // the port went down
	EventLIDChange                         // the port has a new LID
	EventPKeyChange                        // its P_Key table changed
	EventSMChange                          // it has a new subnet manager
	EventSRQError                          // the SRQ failed
	EventSRQLimit                          // the SRQ holds fewer receives than its limit
	EventLastWQE                           // a failed QP will take no more receives from its SRQ
	EventReregister                        // the subnet manager asks for multicast joins again
	EventGIDChange                         // the port's GID table changed
)
