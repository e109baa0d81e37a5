//go:build linux

package rdma

import "github.com/ringlane/ringlane/verbs"

// A note is a small send that stands in for an immediate, where a device has none:
//
//	0 the immediate   4 the length of the write before it
const (
	noteSize = 8
	// noteSlots is the flow's send slots, since each may take two of the queue's.
	noteSlots = sendSlots / 2
	// notesSize has room for a note in each receive, and then for one in each slot.
	notesSize = (allReceives + noteSlots) * noteSize
)

// notes is the registered memory for a lane's notes. The peer cannot write it directly.
type notes struct {
	bytes  []byte
	region verbs.SGE

	// Receives complete in order, so their buffers are used in turn.
	posted, taken int

	batch    [2 * maxBatch]verbs.SendWR
	entries  [maxBatch]verbs.SGE
	receives [allReceives]verbs.RecvWR
	buffers  [allReceives]verbs.SGE
}

func newNotes(bytes []byte, region verbs.SGE) *notes {
	n := &notes{bytes: bytes, region: region}
	for i := range n.receives {
		n.buffers[i] = n.entry(i)
		n.receives[i] = verbs.RecvWR{ID: receiveID, SGL: n.buffers[i : i+1]}
	}
	return n
}

func (n *notes) entry(index int) verbs.SGE {
	return verbs.SGE{Addr: n.region.Addr + uint64(index*noteSize), Length: noteSize, LKey: n.region.LKey}
}

// postNoteReceives posts the next count buffers.
func (q *queues) postNoteReceives(count int) error {
	for n := q.notes; count > 0; {
		run := min(count, allReceives-n.posted)
		if _, err := q.qp.PostRecv(n.receives[n.posted : n.posted+run]); err != nil {
			return err
		}
		n.posted = (n.posted + run) % allReceives
		count -= run
	}
	return nil
}

// read returns the note that a completion announces, if it is one.
func (n *notes) read(c *verbs.WC) (imm uint32, length int, ok bool) {
	note := n.bytes[n.taken*noteSize:]
	n.taken = (n.taken + 1) % allReceives
	return wire.Uint32(note), int(wire.Uint32(note[4:])), c.Op == verbs.WCRecv && c.Len == noteSize
}

// replaceImmediates returns the requests, with a plain write and a note in place
// of each write with immediate data.
func (n *notes) replaceImmediates(requests []verbs.SendWR, inline int) []verbs.SendWR {
	batch := n.batch[:0]
	for i, wr := range requests {
		if wr.Op != verbs.OpWriteImm {
			batch = append(batch, wr)
			continue
		}
		length := uint32(len(wr.Inline))
		if len(wr.SGL) > 0 {
			length = wr.SGL[0].Length
		}
		// The slot's last user has completed, or the flow would not have given out this ID.
		index := allReceives + int(wr.ID%noteSlots)
		note := n.bytes[index*noteSize:][:noteSize]
		wire.PutUint32(note, wr.Imm)
		wire.PutUint32(note[4:], length)

		send := verbs.SendWR{ID: wr.ID, Op: verbs.OpSend, Flags: wr.Flags, Inline: note}
		if inline < noteSize {
			n.entries[i] = n.entry(index)
			send.Inline, send.SGL = nil, n.entries[i:i+1]
		}
		if length > 0 {
			wr.Op, wr.Flags = verbs.OpWrite, 0
			batch = append(batch, wr)
		}
		batch = append(batch, send)
	}
	return batch
}
