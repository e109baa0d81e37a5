//go:build linux

package cm

import "fmt"

// RejectReason is the code that an InfiniBand or RoCE rejection carries. Test
// for one with errors.Is.
//
//nolint:errname // protocol codes keep the protocol's names
type RejectReason uint16

// The reasons. A port with no listener gives RejectInvalidServiceID, and a
// program's own refusal RejectConsumer.
//
//nolint:errname // protocol codes keep the protocol's names
const (
	RejectNoQP                           RejectReason = 1
	RejectNoEEC                          RejectReason = 2
	RejectNoResources                    RejectReason = 3
	RejectTimeout                        RejectReason = 4
	RejectUnsupported                    RejectReason = 5
	RejectInvalidCommID                  RejectReason = 6
	RejectInvalidCommInstance            RejectReason = 7
	RejectInvalidServiceID               RejectReason = 8
	RejectInvalidTransportType           RejectReason = 9
	RejectStaleConnection                RejectReason = 10
	RejectNoRDC                          RejectReason = 11
	RejectInvalidGID                     RejectReason = 12
	RejectInvalidLID                     RejectReason = 13
	RejectInvalidSL                      RejectReason = 14
	RejectInvalidTrafficClass            RejectReason = 15
	RejectInvalidHopLimit                RejectReason = 16
	RejectInvalidPacketRate              RejectReason = 17
	RejectInvalidAltGID                  RejectReason = 18
	RejectInvalidAltLID                  RejectReason = 19
	RejectInvalidAltSL                   RejectReason = 20
	RejectInvalidAltTrafficClass         RejectReason = 21
	RejectInvalidAltHopLimit             RejectReason = 22
	RejectInvalidAltPacketRate           RejectReason = 23
	RejectPortCMRedirect                 RejectReason = 24
	RejectPortRedirect                   RejectReason = 25
	RejectInvalidMTU                     RejectReason = 26
	RejectInsufficientResponderResources RejectReason = 27
	RejectConsumer                       RejectReason = 28
	RejectInvalidRNRRetry                RejectReason = 29
	RejectDuplicateLocalCommID           RejectReason = 30
	RejectInvalidClassVersion            RejectReason = 31
	RejectInvalidFlowLabel               RejectReason = 32
	RejectInvalidAltFlowLabel            RejectReason = 33
	RejectVendorOption                   RejectReason = 35
)

var rejectNames = map[RejectReason]string{
	RejectNoQP:                           "no queue pair available",
	RejectNoEEC:                          "no end-to-end context available",
	RejectNoResources:                    "no resources available",
	RejectTimeout:                        "timeout",
	RejectUnsupported:                    "unsupported request",
	RejectInvalidCommID:                  "invalid communication id",
	RejectInvalidCommInstance:            "invalid communication instance",
	RejectInvalidServiceID:               "invalid service id",
	RejectInvalidTransportType:           "invalid transport type",
	RejectStaleConnection:                "stale connection",
	RejectNoRDC:                          "no such reliable datagram channel",
	RejectInvalidGID:                     "invalid GID",
	RejectInvalidLID:                     "invalid LID",
	RejectInvalidSL:                      "invalid service level",
	RejectInvalidTrafficClass:            "invalid traffic class",
	RejectInvalidHopLimit:                "invalid hop limit",
	RejectInvalidPacketRate:              "invalid packet rate",
	RejectInvalidAltGID:                  "invalid alternate GID",
	RejectInvalidAltLID:                  "invalid alternate LID",
	RejectInvalidAltSL:                   "invalid alternate service level",
	RejectInvalidAltTrafficClass:         "invalid alternate traffic class",
	RejectInvalidAltHopLimit:             "invalid alternate hop limit",
	RejectInvalidAltPacketRate:           "invalid alternate packet rate",
	RejectPortCMRedirect:                 "port and CM redirect",
	RejectPortRedirect:                   "port redirect",
	RejectInvalidMTU:                     "invalid path MTU",
	RejectInsufficientResponderResources: "insufficient responder resources",
	RejectConsumer:                       "refused by the peer",
	RejectInvalidRNRRetry:                "invalid RNR retry count",
	RejectDuplicateLocalCommID:           "duplicate local communication id",
	RejectInvalidClassVersion:            "invalid class version",
	RejectInvalidFlowLabel:               "invalid flow label",
	RejectInvalidAltFlowLabel:            "invalid alternate flow label",
	RejectVendorOption:                   "vendor option not supported",
}

var rejectCures = map[RejectReason]string{
	RejectInvalidServiceID: "nothing listens there; check the port, the port space and the queue pair type",
	RejectConsumer:         "its program declined, or its backlog is full",
	RejectTimeout:          "the peer stopped waiting for an answer",
	RejectStaleConnection:  "the peer remembers an earlier connection of this queue pair number; try again with a new queue pair",
	RejectInvalidMTU:       "give both interfaces the same MTU",
	RejectInvalidGID:       "the peer's device does not have the address; compare its GID table",
	RejectPortCMRedirect:   "the kernel does not pass on where to; connect to the new address directly",
	RejectPortRedirect:     "the kernel does not pass on where to; connect to the new address directly",
}

func (r RejectReason) Error() string {
	if name, ok := rejectNames[r]; ok {
		return name
	}
	return fmt.Sprintf("reason %d", uint16(r))
}
