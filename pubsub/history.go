package pubsub

import "time"

// history keeps a publisher's latest datagrams in one ring of bytes. They are built
// in place and sent from there, so publishing copies a message once.
//
// Positions count bytes from the start and never wrap. Datagrams oldest to next-1
// are held, each in one piece: space too short at the ring's end is skipped.
type history struct {
	ring         []byte
	entries      []entry // indexed by sequence number, modulo the length
	end          uint64  // position after the newest datagram
	oldest, next uint64
}

type entry struct {
	position   uint64
	size       int
	repairFrom time.Duration // the publisher's age before which it is not sent again
}

// smallDatagram is the least share of the history that a datagram takes.
const smallDatagram = 128

func newHistory(size int) history {
	return history{ring: make([]byte, size), entries: make([]entry, size/smallDatagram)}
}

// place returns the position for a new datagram of up to size bytes.
func (h *history) place(size int) uint64 {
	capacity := uint64(len(h.ring))
	if left := capacity - h.end%capacity; left < uint64(size) {
		return h.end + left
	}
	return h.end
}

// survivor returns what oldest will be after reserve(size).
func (h *history) survivor(size int) uint64 {
	oldest, end := h.oldest, h.place(size)+uint64(size)
	for oldest < h.next && (end-h.entry(oldest).position > uint64(len(h.ring)) || h.next-oldest == uint64(len(h.entries))) {
		oldest++
	}
	return oldest
}

// reserve forgets datagrams until there is room for one of up to size bytes, and
// returns that room, empty.
func (h *history) reserve(size int) []byte {
	h.oldest, h.end = h.survivor(size), h.place(size)
	return h.ring[h.end%uint64(len(h.ring)):][:0:size]
}

// commit adds the first size reserved bytes as the next datagram.
func (h *history) commit(size int) {
	*h.entry(h.next) = entry{position: h.end, size: size}
	h.end += uint64(size)
	h.next++
}

func (h *history) entry(sequence uint64) *entry { return &h.entries[sequence%uint64(len(h.entries))] }

func (h *history) datagram(sequence uint64) []byte {
	e := h.entry(sequence)
	return h.ring[e.position%uint64(len(h.ring)):][:e.size]
}
