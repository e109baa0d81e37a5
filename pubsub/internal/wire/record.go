package wire

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
)

// Topic is a topic as it travels. Subscribers of the first release find a
// subscription by the hash, and then compare the name.
type Topic struct {
	Hash uint64
	Name []byte
}

// Hash returns the hash of a topic's or a publisher's name.
func Hash(name string) uint64 { return xxhash.Sum64String(name) }

const topicOverhead = 9

func appendTopic(b []byte, topic string) []byte {
	b = be.AppendUint64(b, Hash(topic))
	return append(append(b, byte(len(topic))), topic...)
}

func parseTopic(b []byte) (t Topic, rest []byte, ok bool) {
	if len(b) < topicOverhead || b[8] == 0 || len(b) < topicOverhead+int(b[8]) {
		return Topic{}, nil, false
	}
	end := topicOverhead + int(b[8])
	return Topic{be.Uint64(b), b[topicOverhead:end]}, b[end:], true
}

// RecordSize returns the most that AppendRecord appends for a message that fits
// in a datagram.
func RecordSize(topic string, data []byte) int {
	const lengthSize = 3
	if topic == "" {
		return lengthSize + len(data)
	}
	return lengthSize + topicOverhead + len(topic) + len(data)
}

// AppendRecord appends one message to the body of a Messages datagram. An empty
// topic repeats that of the record before.
func AppendRecord(b []byte, topic string, data []byte) []byte {
	if topic == "" {
		b = binary.AppendUvarint(b, uint64(len(data))<<1)
	} else {
		b = appendTopic(binary.AppendUvarint(b, uint64(len(data))<<1|1), topic)
	}
	return append(b, data...)
}

// Records reads the body of a Messages datagram.
type Records struct {
	Rest     []byte // what has not been read yet
	Topic    Topic
	NewTopic bool // the last record named its topic
	Data     []byte
}

// Next reads one record, and reports whether there was a well-formed one.
func (r *Records) Next() bool {
	word, n := binary.Uvarint(r.Rest)
	if n <= 0 {
		return false
	}
	b := r.Rest[n:]
	if r.NewTopic = word&1 != 0; r.NewTopic {
		r.Topic, b, _ = parseTopic(b)
	}
	size := word >> 1
	if r.Topic.Name == nil || size > uint64(len(b)) {
		return false
	}
	r.Data, r.Rest = b[:size:size], b[size:]
	return true
}

func validRecords(body []byte, count int) bool {
	r := Records{Rest: body}
	for range count {
		if !r.Next() {
			return false
		}
	}
	return count > 0 && len(r.Rest) == 0
}

// Piece is the body of a Fragment datagram.
type Piece struct {
	Total, Offset int   // the message's length, and where Data goes in it
	Topic         Topic // in the first piece only
	Data          []byte
}

// AppendPiece appends as much of data[offset:] as fits in b's capacity, and
// returns the offset of the next piece.
func AppendPiece(b []byte, topic string, data []byte, offset int) ([]byte, int) {
	b = be.AppendUint32(be.AppendUint32(b, uint32(len(data))), uint32(offset))
	if offset == 0 {
		b = appendTopic(b, topic)
	}
	end := min(len(data), offset+cap(b)-len(b))
	return append(b, data[offset:end]...), end
}

// Piece returns the body of a Fragment.
func (d *Datagram) Piece() Piece {
	p, _ := parsePiece(d.Body)
	return p
}

func parsePiece(b []byte) (p Piece, ok bool) {
	if len(b) < 8 || max(be.Uint32(b), be.Uint32(b[4:])) > MaxMessage {
		return Piece{}, false
	}
	p = Piece{Total: int(be.Uint32(b)), Offset: int(be.Uint32(b[4:])), Data: b[8:]}
	if p.Offset == 0 {
		p.Topic, p.Data, _ = parseTopic(p.Data)
	}
	return p, len(p.Data) > 0 && p.Offset+len(p.Data) <= p.Total
}
