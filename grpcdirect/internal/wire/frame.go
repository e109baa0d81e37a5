// Package wire encodes and parses grpcdirect's wire format, which
// docs/grpcdirect-protocol.md specifies. It keeps no state, and trusts none of
// its input.
package wire

import (
	"encoding/binary"
	"fmt"
)

// Sizes, in bytes.
const (
	// HeaderSize is the size of the header that begins every frame.
	HeaderSize = 10
	// MaxWhole is the largest message that travels in one Message frame.
	MaxWhole = 16 << 10
	// MaxPart is the largest payload of a Part frame.
	MaxPart = 256 << 10
	// MessageOverhead is what each message costs in credit besides its bytes.
	MessageOverhead = 5
)

// A Type says what a frame does.
type Type uint8

// The frame types.
const (
	Open      Type = iota + 1 // the client begins a call
	Message                   // a whole message
	Start                     // the size of a message that follows in parts
	Part                      // the next bytes of that message
	CloseSend                 // the client has no more messages
	Headers                   // the server's header metadata
	End                       // the call's status and trailer metadata
	Cancel                    // the client gives a call up, or either side closes the tunnel
	Release                   // the handler of a call that had already ended has returned
	Credit                    // the receiver allows more bytes on a stream
	Ack                       // how many bytes the sender has read from the connection
	Ping                      // asks for a Pong
	Pong                      // answers one or more Pings
	GoAway                    // the server asks for no more calls, or the client promises none
)

// Flags modify a frame.
type Flags uint8

// The flags.
const (
	// Last, on a client's Message or final Part, stands for a CloseSend.
	Last Flags = 1 << iota
	// Starved, on a Message or final Part, says that it used up the sender's credit.
	Starved
	// Released, on End, stands for a Release.
	Released
)

// Tunnel is the stream that carries grpc-go's own HTTP/2 connection.
const Tunnel = 0

// A Header begins a frame.
type Header struct {
	Length uint32 // of the payload
	Stream uint32
	Type   Type
	Flags  Flags
}

// Append appends the encoded header to b.
func (h Header) Append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint64(b, uint64(h.Length)|uint64(h.Stream)<<32)
	return append(b, byte(h.Type), byte(h.Flags))
}

// ParseHeader decodes the first HeaderSize bytes of b.
func ParseHeader(b []byte) Header {
	_ = b[HeaderSize-1]
	return Header{binary.LittleEndian.Uint32(b), binary.LittleEndian.Uint32(b[4:]), Type(b[8]), Flags(b[9])}
}

// Check returns an error unless the type is known and the length suits it.
// maxFields is the receiver's limit on header size.
func (h Header) Check(maxFields uint32) error {
	var least, most int64
	switch h.Type {
	case Message:
		most = MaxWhole
	case Open:
		least, most = TimeoutSize, int64(maxFields)+fieldsSlack
	case Headers, End:
		most = int64(maxFields) + fieldsSlack
	case Part:
		least, most = 1, MaxPart
	case Start, Credit:
		least, most = 4, 4
	case Ack:
		least, most = 8, 8
	case CloseSend, Cancel, Release, Ping, Pong, GoAway:
	default:
		return fmt.Errorf("a frame has the unknown type %d", h.Type)
	}
	if n := int64(h.Length); n < least || n > most {
		return fmt.Errorf("a frame of type %d has %d bytes, not %d to %d", h.Type, n, least, most)
	}
	return nil
}
