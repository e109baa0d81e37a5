//go:build linux

package sa

import (
	"fmt"

	"github.com/ringlane/ringlane/verbs"
)

// PathRecordSize is the length of a path record on the wire.
const PathRecordSize = 64

// PathRecord describes one path between two ports.
type PathRecord struct {
	ServiceID    uint64
	DGID, SGID   verbs.GID
	DLID, SLID   uint16
	RawTraffic   bool
	FlowLabel    uint32 // 20 bits
	HopLimit     uint8
	TrafficClass uint8
	Reversible   bool
	NumPaths     uint8 // in a query, the most paths wanted for each pair of ports; 7 bits
	PKey         uint16
	QoSClass     uint16 // 12 bits
	SL           uint8  // service level; 4 bits

	MTUSelector            Selector
	MTU                    verbs.MTU
	RateSelector           Selector
	Rate                   Rate
	PacketLifetimeSelector Selector
	PacketLifetime         uint8 // 4.096 µs × 2^PacketLifetime; 6 bits

	// Preference orders the answers to a query, with 0 the best. In a record
	// from the connection manager it holds the path's flags instead.
	Preference uint8
}

// Selector says how a query compares an MTU, a rate or a packet lifetime.
// Answers have [Exactly].
type Selector uint8

// The comparisons.
const (
	GreaterThan Selector = iota
	LessThan
	Exactly
	Best // the largest MTU or rate, or the smallest lifetime
)

// Rate is InfiniBand's code for a link speed. The codes are not in order of speed.
type Rate uint8

var rateMbps = [...]int{
	2: 2_500, 3: 10_000, 4: 30_000, 5: 5_000, 6: 20_000, 7: 40_000, 8: 60_000, 9: 80_000,
	10: 120_000, 11: 14_000, 12: 56_000, 13: 112_000, 14: 168_000, 15: 25_000, 16: 100_000,
	17: 200_000, 18: 300_000, 19: 28_000, 20: 50_000, 21: 400_000, 22: 600_000, 23: 800_000,
	24: 1_200_000,
}

// Mbps returns the nominal speed in megabits a second, or 0 for an unknown code.
func (r Rate) Mbps() int {
	if int(r) >= len(rateMbps) {
		return 0
	}
	return rateMbps[r]
}

// PathMask chooses the fields of a [PathRecord] that a query compares.
type PathMask uint64

// One constant for each field. The gaps are reserved fields.
const (
	PathServiceID              PathMask = 3 << 0
	PathDGID                   PathMask = 1 << 2
	PathSGID                   PathMask = 1 << 3
	PathDLID                   PathMask = 1 << 4
	PathSLID                   PathMask = 1 << 5
	PathRawTraffic             PathMask = 1 << 6
	PathFlowLabel              PathMask = 1 << 8
	PathHopLimit               PathMask = 1 << 9
	PathTrafficClass           PathMask = 1 << 10
	PathReversible             PathMask = 1 << 11
	PathNumPaths               PathMask = 1 << 12
	PathPKey                   PathMask = 1 << 13
	PathQoSClass               PathMask = 1 << 14
	PathSL                     PathMask = 1 << 15
	PathMTUSelector            PathMask = 1 << 16
	PathMTU                    PathMask = 1 << 17
	PathRateSelector           PathMask = 1 << 18
	PathRate                   PathMask = 1 << 19
	PathPacketLifetimeSelector PathMask = 1 << 20
	PathPacketLifetime         PathMask = 1 << 21
	PathPreference             PathMask = 1 << 22
)

// MarshalBinary returns the wire form of p, or [ErrRange] if a field is too wide.
func (p PathRecord) MarshalBinary() ([]byte, error) {
	if err := checkWidths("path record",
		field{"FlowLabel", p.FlowLabel, 20},
		field{"NumPaths", uint32(p.NumPaths), 7},
		field{"QoSClass", uint32(p.QoSClass), 12},
		field{"SL", uint32(p.SL), 4},
		field{"MTUSelector", uint32(p.MTUSelector), 2},
		field{"MTU", uint32(p.MTU), 6},
		field{"RateSelector", uint32(p.RateSelector), 2},
		field{"Rate", uint32(p.Rate), 6},
		field{"PacketLifetimeSelector", uint32(p.PacketLifetimeSelector), 2},
		field{"PacketLifetime", uint32(p.PacketLifetime), 6},
	); err != nil {
		return nil, err
	}
	b := make([]byte, PathRecordSize)
	be.PutUint64(b, p.ServiceID)
	copy(b[8:], p.DGID[:])
	copy(b[24:], p.SGID[:])
	be.PutUint16(b[40:], p.DLID)
	be.PutUint16(b[42:], p.SLID)
	be.PutUint32(b[44:], p.FlowLabel<<8|uint32(p.HopLimit))
	b[44] |= topBit(p.RawTraffic)
	b[48] = p.TrafficClass
	b[49] = topBit(p.Reversible) | p.NumPaths
	be.PutUint16(b[50:], p.PKey)
	be.PutUint16(b[52:], p.QoSClass<<4|uint16(p.SL))
	b[54] = byte(p.MTUSelector)<<6 | byte(p.MTU)
	b[55] = byte(p.RateSelector)<<6 | byte(p.Rate)
	b[56] = byte(p.PacketLifetimeSelector)<<6 | p.PacketLifetime
	b[57] = p.Preference
	return b, nil
}

// UnmarshalBinary decodes the path record at the start of b.
func (p *PathRecord) UnmarshalBinary(b []byte) error {
	if len(b) < PathRecordSize {
		return fmt.Errorf("sa: %w: a path record has %d bytes, not %d", ErrMalformed, PathRecordSize, len(b))
	}
	*p = PathRecord{
		ServiceID:              be.Uint64(b),
		DGID:                   verbs.GID(b[8:24]),
		SGID:                   verbs.GID(b[24:40]),
		DLID:                   be.Uint16(b[40:]),
		SLID:                   be.Uint16(b[42:]),
		RawTraffic:             b[44]&0x80 != 0,
		FlowLabel:              be.Uint32(b[44:]) >> 8 & 0xfffff,
		HopLimit:               b[47],
		TrafficClass:           b[48],
		Reversible:             b[49]&0x80 != 0,
		NumPaths:               b[49] & 0x7f,
		PKey:                   be.Uint16(b[50:]),
		QoSClass:               be.Uint16(b[52:]) >> 4,
		SL:                     b[53] & 0xf,
		MTUSelector:            Selector(b[54] >> 6),
		MTU:                    verbs.MTU(b[54] & 0x3f),
		RateSelector:           Selector(b[55] >> 6),
		Rate:                   Rate(b[55] & 0x3f),
		PacketLifetimeSelector: Selector(b[56] >> 6),
		PacketLifetime:         b[56] & 0x3f,
		Preference:             b[57],
	}
	return nil
}

func topBit(set bool) byte {
	if set {
		return 0x80
	}
	return 0
}
