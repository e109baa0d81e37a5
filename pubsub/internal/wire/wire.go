// Package wire encodes and decodes the datagrams of package pubsub. The format is
// specified in docs/pubsub-protocol.md. Only a [Joiner] allocates or keeps state.
package wire

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/cespare/xxhash/v2"
)

// Sizes and limits of the format.
const (
	Version    = 1
	HeaderSize = 56
	MaxTopic   = 255
	MaxMessage = 32 << 20
	MaxRanges  = 32 // in one negative acknowledgement

	magic      = "RLPS"
	maxCounter = 1 << 62 // keeps every sum of counters from overflowing
)

// Kind says what a datagram's body holds.
type Kind uint8

// The kinds of datagram. Only Messages and Fragment take a sequence number.
const (
	Messages  Kind = 1 + iota // whole messages
	Fragment                  // a piece of one message
	Status                    // how far the stream has got, and how far back it can be repaired
	Nak                       // from a subscriber: send these again
	Join                      // from a subscriber: where was the stream at this age?
	Start                     // the answer to Join
	Challenge                 // to a subscriber: send this cookie back, to show that the address is yours
	Part                      // a slice of a Messages or a Fragment that the path no longer carries whole
)

// Flags qualify a datagram. Unknown ones are ignored.
type Flags uint8

// The flags.
const (
	Repair  Flags = 1 << iota // this datagram was sent before
	Closing                   // the stream ends where this Status says
	Tracks                    // the publisher wants Reports, and fills in Others
	Waits                     // the publisher waits for lossless subscribers
	Poll                      // lossless subscribers should report at once
)

// The reasons for which Parse refuses a datagram.
var (
	ErrForeign     = errors.New("not a pubsub datagram")
	ErrCorrupt     = errors.New("truncated or malformed datagram")
	ErrUnsupported = errors.New("datagram of an unknown version or kind")
)

// Header starts every datagram.
type Header struct {
	Kind      Kind
	Flags     Flags
	Count     uint16        // messages in Messages, ranges in Nak
	Others    uint16        // how many datagrams without a sequence number, and repairs, have been sent; it wraps
	Publisher uint64        // random, and new for each run of a publisher
	Sequence  uint64        // this datagram's number; in Status and Start, the next one's
	Message   uint64        // its first message's number; in Status and Start, the next one's
	Age       time.Duration // of the publisher, when it first sent this
	Name      uint64        // hash of the publisher's name, or 0
}

// Datagram is a parsed datagram. Body points into the parsed bytes.
type Datagram struct {
	Header
	Body []byte
}

var be = binary.BigEndian

// Append starts a datagram in b, which must be empty. Seal finishes it.
func (h *Header) Append(b []byte) []byte {
	b = append(b, magic...)
	b = append(b, 0, 0, 0, 0, Version, byte(h.Kind), byte(h.Flags), HeaderSize)
	b = be.AppendUint16(b, h.Count)
	b = be.AppendUint16(b, h.Others)
	b = be.AppendUint64(b, h.Publisher)
	b = be.AppendUint64(b, h.Sequence)
	b = be.AppendUint64(b, h.Message)
	b = be.AppendUint64(b, uint64(h.Age))
	return be.AppendUint64(b, h.Name)
}

// SetCount changes the Count of a started datagram.
func SetCount(b []byte, n uint16) { be.PutUint16(b[12:], n) }

// SetAge changes the Age of a started datagram.
func SetAge(b []byte, age time.Duration) { be.PutUint64(b[40:], uint64(age)) }

// SetOthers changes the Others of a started datagram.
func SetOthers(b []byte, n uint16) { be.PutUint16(b[14:], n) }

// AddFlags sets flags in a started datagram.
func AddFlags(b []byte, f Flags) { b[10] |= byte(f) }

// Seal writes the checksum, and returns b.
func Seal(b []byte) []byte {
	be.PutUint32(b[4:], checksum(b))
	return b
}

func checksum(b []byte) uint32 { return uint32(xxhash.Sum64(b[8:])) }

// View decodes a datagram that is known to be well formed.
func View(b []byte) Datagram {
	return Datagram{Body: b[b[11]:], Header: Header{
		Kind:      Kind(b[9]),
		Flags:     Flags(b[10]),
		Count:     be.Uint16(b[12:]),
		Others:    be.Uint16(b[14:]),
		Publisher: be.Uint64(b[16:]),
		Sequence:  be.Uint64(b[24:]),
		Message:   be.Uint64(b[32:]),
		Age:       time.Duration(be.Uint64(b[40:])),
		Name:      be.Uint64(b[48:]),
	}}
}

// Parse checks all of b. If it succeeds, so does every accessor for that kind.
func Parse(b []byte) (Datagram, error) {
	switch {
	case len(b) < len(magic) || string(b[:len(magic)]) != magic:
		return Datagram{}, ErrForeign
	case len(b) > 8 && b[8] != Version:
		return Datagram{}, ErrUnsupported
	case len(b) < HeaderSize || b[11] < HeaderSize || int(b[11]) > len(b) || be.Uint32(b[4:]) != checksum(b):
		return Datagram{}, ErrCorrupt
	}
	d := View(b)
	if d.Kind < Messages || d.Kind > Part {
		return Datagram{}, ErrUnsupported
	}
	if max(d.Sequence, d.Message, uint64(d.Age)) >= maxCounter || !d.validBody() {
		return Datagram{}, ErrCorrupt
	}
	return d, nil
}

func (d *Datagram) validBody() bool {
	switch d.Kind {
	case Messages:
		return validRecords(d.Body, int(d.Count))
	case Fragment:
		_, ok := parsePiece(d.Body)
		return ok
	case Status:
		return len(d.Body) >= 8 && d.Oldest() <= d.Sequence
	case Nak:
		return d.Count <= MaxRanges && len(d.Body) >= int(d.Count)*rangeSize
	case Challenge:
		return len(d.Body) >= challengeSize
	case Part:
		return validPart(d.Body)
	default:
		return true
	}
}

// Span returns the numbers of the messages that begin in d: first up to, but not
// including, end.
func (d *Datagram) Span() (first, end uint64) {
	switch {
	case d.Kind == Messages:
		return d.Message, d.Message + uint64(d.Count)
	case d.Kind != Fragment:
		return d.Message, d.Message
	case d.Piece().Offset == 0:
		return d.Message, d.Message + 1
	default:
		return d.Message + 1, d.Message + 1
	}
}

// AppendOldest appends the body of a Status.
func AppendOldest(b []byte, oldest uint64) []byte { return be.AppendUint64(b, oldest) }

// Oldest returns the first datagram that the sender of a Status can still repair.
func (d *Datagram) Oldest() uint64 { return be.Uint64(d.Body) }

const rangeSize = 10

// AppendRange appends to a Nak a request for count datagrams from first on.
func AppendRange(b []byte, first uint64, count uint16) []byte {
	return be.AppendUint16(be.AppendUint64(b, first), count)
}

// Range returns a Nak's request number i, from first up to but not including end.
func (d *Datagram) Range(i int) (first, end uint64) {
	b := d.Body[i*rangeSize:]
	first = min(be.Uint64(b), maxCounter)
	return first, first + uint64(be.Uint16(b[8:]))
}
