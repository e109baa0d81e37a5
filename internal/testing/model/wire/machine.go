package wire

import (
	"net/netip"
	"strconv"
)

// MaxCards and MaxVectors bound a [Machine].
const (
	MaxCards   = 8
	MaxVectors = 16
)

// A Machine describes what is modelled. The zero value is one ordinary card.
type Machine struct {
	Cards []Card
	// PageSize, if not zero, is the unit in which pinned memory is counted, and
	// the size of a UAR page, which then holds one UAR.
	PageSize int
	// PinsZeroPage imitates a driver that pins read-only memory without breaking
	// copy-on-write. What is sent from a page that was registered before it was
	// first written arrives as zeros, and such a send queue is a fault.
	PinsZeroPage bool
}

// A Card describes one device. The zero value resembles a ConnectX-5.
type Card struct {
	// MaxInline is the most inline bytes that a queue pair gets: zero for as
	// many as fit an entry, or [IgnoresInline].
	MaxInline int
	// NoWriteImm fails every write with immediate data.
	NoWriteImm bool
	// ZeroGUID gives the node GUID 0, as many virtual functions have.
	ZeroGUID bool
	// ForeignGID puts [ForeignAddr], an address of another network namespace,
	// ahead of the card's own IPv4 addresses. As under MLNX_OFED, it is listed
	// but using it gives ENODEV.
	ForeignGID bool
	// NoLoopback loses the packets that the card sends to itself.
	NoLoopback bool
	// OldFirmware reports completion format 0, which the native provider refuses.
	OldFirmware bool
	// InfiniBand makes the port report that link layer, so that routes need the
	// subnet manager. Only datagrams to one peer are modelled, and they still go by GID.
	InfiniBand bool
	// Unplugged leaves the card out until it is plugged in.
	Unplugged bool

	NUMANode int
	Vectors  int    // completion vectors; zero means 4
	FirstUAR uint32 // the index of a context's first UAR; zero means 0x40
	PathMTU  int    // bytes that the card's interface carries; zero means the port's 4096
}

// IgnoresInline as [Card.MaxInline] imitates Azure's MANA. The card grants any
// inline size and accepts the posts, but then looks for the bytes in registered
// memory, which fails the request.
const IgnoresInline = -1

// ForeignAddr is the address of [Card.ForeignGID].
var ForeignAddr = netip.MustParseAddr("198.51.100.7")

// CardName returns the name of the device of card n.
func CardName(n int) string { return "mlx5_" + strconv.Itoa(n) }

// CardAddr returns one of the two IPv4 addresses that card n starts with: host is 1 or 2.
func CardAddr(n, host int) netip.Addr { return netip.AddrFrom4([4]byte{127, 0, byte(n), byte(host)}) }

// A Listing is a card as the list of devices shows it.
type Listing struct {
	GUID        uint64
	Card, Index uint32
}

// A Change is something that happens to a card.
type Change uint64

// The changes.
const (
	Unplug Change = iota
	Plug
	Cut
	Mend
	PortDown
	PortUp
	FailQPs
	DropGroups
	StopManager
	AddAddr    // input: the address
	RemoveAddr // likewise
	TakeAddr   // likewise; the card that has it loses it, as in a bond's failover
)

// A QP describes a queue pair.
type QP struct {
	Number, Peer uint32 // Peer is 0 unless it is connected
	Card, Pid    uint32
}
