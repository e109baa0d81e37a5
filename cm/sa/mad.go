//go:build linux

package sa

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

// ErrMalformed reports bytes that are not the message or record they should be.
var ErrMalformed = errors.New("malformed subnet administration data")

// ErrRange reports a value that is too wide for its field on the wire.
var ErrRange = errors.New("value does not fit its field")

// Method says what a message does with its attribute.
type Method uint8

// The methods of the SA class.
const (
	MethodGet           Method = 0x01
	MethodSet           Method = 0x02
	MethodReport        Method = 0x06
	MethodGetTable      Method = 0x12
	MethodGetTraceTable Method = 0x13
	MethodGetMulti      Method = 0x14
	MethodDelete        Method = 0x15
	MethodGetResp       Method = 0x81
	MethodReportResp    Method = 0x86
	MethodGetTableResp  Method = 0x92
	MethodGetMultiResp  Method = 0x94
	MethodDeleteResp    Method = 0x95

	responseBit Method = 0x80
)

var methodNames = map[Method]string{
	MethodGet: "Get", MethodSet: "Set", MethodReport: "Report",
	MethodGetTable: "GetTable", MethodGetTraceTable: "GetTraceTable",
	MethodGetMulti: "GetMulti", MethodDelete: "Delete",
	MethodGetResp: "GetResp", MethodReportResp: "ReportResp",
	MethodGetTableResp: "GetTableResp", MethodGetMultiResp: "GetMultiResp",
	MethodDeleteResp: "DeleteResp",
}

func (m Method) String() string {
	if name, ok := methodNames[m]; ok {
		return name
	}
	return fmt.Sprintf("method %#02x", uint8(m))
}

// Response returns the method that answers m. Set and GetTraceTable have no
// response of their own and borrow those of Get and GetTable.
func (m Method) Response() Method {
	switch m {
	case MethodSet:
		return MethodGetResp
	case MethodGetTraceTable:
		return MethodGetTableResp
	default:
		return m | responseBit
	}
}

// Attribute names the kind of record that a message carries.
type Attribute uint16

// The attributes of the SA class.
const (
	AttrClassPortInfo             Attribute = 0x01
	AttrNotice                    Attribute = 0x02
	AttrInformInfo                Attribute = 0x03
	AttrNodeRecord                Attribute = 0x11
	AttrPortInfoRecord            Attribute = 0x12
	AttrSLToVLRecord              Attribute = 0x13
	AttrSwitchInfoRecord          Attribute = 0x14
	AttrLinearForwardingRecord    Attribute = 0x15
	AttrRandomForwardingRecord    Attribute = 0x16
	AttrMulticastForwardingRecord Attribute = 0x17
	AttrSMInfoRecord              Attribute = 0x18
	AttrLinkSpeedWidthRecord      Attribute = 0x19
	AttrLinkRecord                Attribute = 0x20
	AttrGUIDInfoRecord            Attribute = 0x30
	AttrServiceRecord             Attribute = 0x31
	AttrPKeyTableRecord           Attribute = 0x33
	AttrPathRecord                Attribute = 0x35
	AttrVLArbitrationRecord       Attribute = 0x36
	AttrMCMemberRecord            Attribute = 0x38
	AttrTraceRecord               Attribute = 0x39
	AttrMultiPathRecord           Attribute = 0x3a
	AttrServiceAssociationRecord  Attribute = 0x3b
	AttrInformInfoRecord          Attribute = 0xf3
)

var attributeNames = map[Attribute]string{
	AttrClassPortInfo: "ClassPortInfo", AttrNotice: "Notice", AttrInformInfo: "InformInfo",
	AttrNodeRecord: "NodeRecord", AttrPortInfoRecord: "PortInfoRecord",
	AttrSLToVLRecord: "SLToVLRecord", AttrSwitchInfoRecord: "SwitchInfoRecord",
	AttrLinearForwardingRecord: "LinearForwardingRecord", AttrRandomForwardingRecord: "RandomForwardingRecord",
	AttrMulticastForwardingRecord: "MulticastForwardingRecord", AttrSMInfoRecord: "SMInfoRecord",
	AttrLinkSpeedWidthRecord: "LinkSpeedWidthRecord", AttrLinkRecord: "LinkRecord",
	AttrGUIDInfoRecord: "GUIDInfoRecord", AttrServiceRecord: "ServiceRecord",
	AttrPKeyTableRecord: "PKeyTableRecord", AttrPathRecord: "PathRecord",
	AttrVLArbitrationRecord: "VLArbitrationRecord", AttrMCMemberRecord: "MCMemberRecord",
	AttrTraceRecord: "TraceRecord", AttrMultiPathRecord: "MultiPathRecord",
	AttrServiceAssociationRecord: "ServiceAssociationRecord", AttrInformInfoRecord: "InformInfoRecord",
}

func (a Attribute) String() string {
	if name, ok := attributeNames[a]; ok {
		return name
	}
	return fmt.Sprintf("attribute %#04x", uint16(a))
}

// Status is the outcome that a response reports. Zero is success, and any other
// value is an error that errors.Is matches against the constants below.
//
//nolint:errname // protocol codes keep the protocol's names
type Status uint16

// The low byte of a status is common to all management classes; the high byte
// belongs to subnet administration.
//
//nolint:errname // protocol codes keep the protocol's names
const (
	StatusBusy                   Status = 0x0001
	StatusRedirect               Status = 0x0002
	StatusBadVersion             Status = 0x0004
	StatusMethodUnsupported      Status = 0x0008
	StatusAttributeUnsupported   Status = 0x000c
	StatusInvalidValue           Status = 0x001c
	StatusNoResources            Status = 0x0100
	StatusInvalidRequest         Status = 0x0200
	StatusNoRecords              Status = 0x0300
	StatusTooManyRecords         Status = 0x0400
	StatusInvalidGID             Status = 0x0500
	StatusInsufficientComponents Status = 0x0600
	StatusDenied                 Status = 0x0700
	StatusPrioritySuggested      Status = 0x0800
)

var statusTexts = map[Status]string{
	StatusBusy:                   "the administrator is busy; try again later",
	StatusRedirect:               "the request must go to another port",
	StatusBadVersion:             "the administrator does not speak this version of the class",
	StatusMethodUnsupported:      "the administrator does not support this method",
	StatusAttributeUnsupported:   "the administrator does not support this method on this attribute",
	StatusInvalidValue:           "a field of the request has an invalid value",
	StatusNoResources:            "the administrator is out of resources; try again later",
	StatusInvalidRequest:         "the request is invalid",
	StatusNoRecords:              "no record matches",
	StatusTooManyRecords:         "several records match; narrow the query or ask for a table",
	StatusInvalidGID:             "a GID in the request is not known on this subnet",
	StatusInsufficientComponents: "the query names too few fields; add to its mask",
	StatusDenied:                 "the request was denied",
	StatusPrioritySuggested:      "the administrator suggests another priority",
}

func (s Status) Error() string {
	if text, ok := statusTexts[s]; ok {
		return text
	}
	return fmt.Sprintf("status %#04x", uint16(s))
}

// Offsets in a datagram: the common header, then the header of the multi-packet
// protocol (RMPP), then the header of the SA class. All is big-endian.
const (
	offMethod      = 3
	offStatus      = 4
	offTransaction = 8
	offAttribute   = 16
	offModifier    = 20
	offRMPPVersion = 24
	offRMPPType    = 25
	offRMPPFlags   = 26
	offSMKey       = 36
	offRecordWords = 44
	offMask        = 48
	headerSize     = 56
	madSize        = 256

	baseVersion  = 1
	classSA      = 3
	classVersion = 2

	rmppVersion    = 1
	rmppTypeData   = 1
	rmppFlagActive = 1

	recordWord = 8 // records are spaced in units of this many bytes
)

// MaxMessageSize bounds a message, and so a table: about a million path records.
const MaxMessageSize = 64 << 20

var be = binary.BigEndian

// Message is a management datagram of the SA class, after any reassembly.
type Message struct {
	Method        Method
	Status        Status
	TransactionID uint64
	Attribute     Attribute
	Modifier      uint32
	SMKey         uint64 // non-zero only in trusted requests
	Mask          uint64 // the fields of Data that a query compares
	RecordSize    int    // distance between the records of a table; a multiple of 8
	Data          []byte
}

// multiPacket reports whether the method's messages travel by RMPP and so have
// an exact length. All others fill one datagram.
func (m Method) multiPacket() bool {
	return m == MethodGetTableResp || m == MethodGetMulti || m == MethodGetMultiResp
}

// MarshalBinary returns the wire form of m.
func (m Message) MarshalBinary() ([]byte, error) {
	size, limit := madSize, madSize
	if m.Method.multiPacket() {
		size, limit = headerSize+len(m.Data), MaxMessageSize
	}
	if len(m.Data) > limit-headerSize {
		return nil, fmt.Errorf("sa: %v carries at most %d bytes, not %d: %w", m.Method, limit-headerSize, len(m.Data), ErrRange)
	}
	if m.RecordSize < 0 || m.RecordSize%recordWord != 0 || m.RecordSize/recordWord > 0xffff {
		return nil, fmt.Errorf("sa: record size %d is not a 16-bit count of 8-byte words: %w", m.RecordSize, ErrRange)
	}
	b := make([]byte, size)
	b[0], b[1], b[2], b[offMethod] = baseVersion, classSA, classVersion, byte(m.Method)
	be.PutUint16(b[offStatus:], uint16(m.Status))
	be.PutUint64(b[offTransaction:], m.TransactionID)
	be.PutUint16(b[offAttribute:], uint16(m.Attribute))
	be.PutUint32(b[offModifier:], m.Modifier)
	if m.Method.multiPacket() {
		b[offRMPPVersion], b[offRMPPType], b[offRMPPFlags] = rmppVersion, rmppTypeData, rmppFlagActive
	}
	be.PutUint64(b[offSMKey:], m.SMKey)
	be.PutUint16(b[offRecordWords:], uint16(m.RecordSize/recordWord))
	be.PutUint64(b[offMask:], m.Mask)
	copy(b[headerSize:], m.Data)
	return b, nil
}

// UnmarshalBinary decodes a message and copies its data.
func (m *Message) UnmarshalBinary(b []byte) error {
	if len(b) < headerSize || len(b) > MaxMessageSize {
		return fmt.Errorf("sa: %w: a message has %d to %d bytes, not %d", ErrMalformed, headerSize, MaxMessageSize, len(b))
	}
	if b[0] != baseVersion || b[1] != classSA {
		return fmt.Errorf("sa: %w: base version %d and class %d, not %d and %d", ErrMalformed, b[0], b[1], baseVersion, classSA)
	}
	*m = Message{
		Method:        Method(b[offMethod]),
		Status:        Status(be.Uint16(b[offStatus:])),
		TransactionID: be.Uint64(b[offTransaction:]),
		Attribute:     Attribute(be.Uint16(b[offAttribute:])),
		Modifier:      be.Uint32(b[offModifier:]),
		SMKey:         be.Uint64(b[offSMKey:]),
		Mask:          be.Uint64(b[offMask:]),
		RecordSize:    int(be.Uint16(b[offRecordWords:])) * recordWord,
		Data:          append([]byte(nil), b[headerSize:]...),
	}
	return nil
}

// Records splits a table into its records, which point into m.Data. It ignores
// zeros that pad the table. A table that may end in the middle of a record is an error.
func (m Message) Records() ([][]byte, error) {
	if m.RecordSize <= 0 { // how an empty table is sent
		return nil, nil
	}
	size := len(m.Data)
	if size%m.RecordSize != 0 {
		used := len(bytes.TrimRight(m.Data, "\x00"))
		whole := size - size%m.RecordSize
		size = (used + m.RecordSize - 1) / m.RecordSize * m.RecordSize
		// Records may begin with zeros, so a single datagram full of them may have lost its sequel.
		if size > whole || size == whole && len(m.Data) == madSize-headerSize {
			return nil, fmt.Errorf("sa: %w: a table of %d-byte records was cut short at %d bytes", ErrMalformed, m.RecordSize, len(m.Data))
		}
	}
	return slices.Collect(slices.Chunk(m.Data[:size], m.RecordSize)), nil
}

// field is a value with the number of bits that it has on the wire.
type field struct {
	name  string
	value uint32
	bits  int
}

func checkWidths(record string, fields ...field) error {
	for _, f := range fields {
		if f.value>>f.bits != 0 {
			return fmt.Errorf("sa: %s: %s is %d and has %d bits: %w", record, f.name, f.value, f.bits, ErrRange)
		}
	}
	return nil
}
