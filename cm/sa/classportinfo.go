//go:build linux

package sa

import (
	"cmp"
	"fmt"

	"github.com/ringlane/ringlane/verbs"
)

// ClassPortInfoSize is the length of a ClassPortInfo on the wire.
const ClassPortInfoSize = 72

// Where management datagrams go unless they are redirected.
const (
	GeneralServicesQPN  = 1
	GeneralServicesQKey = 0x80010000
)

// Endpoint is a queue pair that takes management datagrams.
type Endpoint struct {
	GID          verbs.GID // zero within the subnet
	TrafficClass uint8
	SL           uint8  // 4 bits
	FlowLabel    uint32 // 20 bits
	LID          uint16
	PKey         uint16
	QPN          uint32 // 24 bits
	QKey         uint32
}

func (e Endpoint) String() string {
	if e.GID == (verbs.GID{}) {
		return fmt.Sprintf("LID %d QP %d", e.LID, e.QPN)
	}
	return fmt.Sprintf("GID %v LID %d QP %d", e.GID, e.LID, e.QPN)
}

// ClassPortInfo says what a management class can do at a port, and where its
// requests and traps should go.
type ClassPortInfo struct {
	BaseVersion     uint8
	ClassVersion    uint8
	CapabilityMask  uint16
	CapabilityMask2 uint32 // 27 bits
	ResponseTime    uint8  // 4.096 µs × 2^ResponseTime; 5 bits
	Redirect        Endpoint
	Trap            Endpoint
	TrapHopLimit    uint8
}

// The two endpoints have one layout. The byte before the QP number is reserved
// in the first and is the hop limit in the second.
const (
	offRedirect     = 8
	offTrap         = 40
	offTrapHopLimit = offTrap + 24
)

// MarshalBinary returns the wire form of c, or [ErrRange] if a field is too wide.
func (c ClassPortInfo) MarshalBinary() ([]byte, error) {
	b := make([]byte, ClassPortInfoSize)
	if err := cmp.Or(
		checkWidths("ClassPortInfo",
			field{"CapabilityMask2", c.CapabilityMask2, 27},
			field{"ResponseTime", uint32(c.ResponseTime), 5}),
		c.Redirect.put(b[offRedirect:]),
		c.Trap.put(b[offTrap:]),
	); err != nil {
		return nil, err
	}
	b[0], b[1] = c.BaseVersion, c.ClassVersion
	be.PutUint16(b[2:], c.CapabilityMask)
	be.PutUint32(b[4:], c.CapabilityMask2<<5|uint32(c.ResponseTime))
	b[offTrapHopLimit] = c.TrapHopLimit
	return b, nil
}

// UnmarshalBinary decodes the ClassPortInfo at the start of b.
func (c *ClassPortInfo) UnmarshalBinary(b []byte) error {
	if len(b) < ClassPortInfoSize {
		return fmt.Errorf("sa: %w: a ClassPortInfo has %d bytes, not %d", ErrMalformed, ClassPortInfoSize, len(b))
	}
	*c = ClassPortInfo{
		BaseVersion:     b[0],
		ClassVersion:    b[1],
		CapabilityMask:  be.Uint16(b[2:]),
		CapabilityMask2: be.Uint32(b[4:]) >> 5,
		ResponseTime:    b[7] & 0x1f,
		Redirect:        decodeEndpoint(b[offRedirect:]),
		Trap:            decodeEndpoint(b[offTrap:]),
		TrapHopLimit:    b[offTrapHopLimit],
	}
	return nil
}

func (e Endpoint) check() error {
	return checkWidths("endpoint",
		field{"SL", uint32(e.SL), 4}, field{"FlowLabel", e.FlowLabel, 20}, field{"QPN", e.QPN, 24})
}

func (e Endpoint) put(b []byte) error {
	copy(b, e.GID[:])
	be.PutUint32(b[16:], uint32(e.TrafficClass)<<24|uint32(e.SL)<<20|e.FlowLabel)
	be.PutUint16(b[20:], e.LID)
	be.PutUint16(b[22:], e.PKey)
	be.PutUint32(b[24:], e.QPN)
	be.PutUint32(b[28:], e.QKey)
	return e.check()
}

func decodeEndpoint(b []byte) Endpoint {
	return Endpoint{
		GID:          verbs.GID(b[:16]),
		TrafficClass: b[16],
		SL:           b[17] >> 4,
		FlowLabel:    be.Uint32(b[16:]) & 0xfffff,
		LID:          be.Uint16(b[20:]),
		PKey:         be.Uint16(b[22:]),
		QPN:          be.Uint32(b[24:]) & 0xffffff,
		QKey:         be.Uint32(b[28:]),
	}
}
