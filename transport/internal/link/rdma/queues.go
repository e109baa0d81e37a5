//go:build linux

package rdma

import (
	"cmp"
	"fmt"

	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/verbs"
)

// The sizes of the queues. Together they fit a completion queue of 128 entries.
const (
	sendSlots = 64
	receives  = 60 // granted to the peer
	// allReceives adds those for the end markers, and one for the dialer's key.
	allReceives = receives + flow.EndReceives + 1
	allSlots    = sendSlots + allReceives
	// maxInline fills a 256-byte send queue entry on mlx5.
	maxInline = 204
	// maxBatch is the most that one flush posts: two runs of data, an end marker, a fence and a credit.
	maxBatch = 5
	// receiveID marks the ID of a receive, since a failed completion has no opcode.
	receiveID = 1 << 63
)

// queues is the device as the data path uses it, and as a simulation replaces it.
type queues struct {
	cq interface {
		Poll([]verbs.WC) (int, error)
		Arm() error
	}
	qp interface {
		PostSend([]verbs.SendWR) (int, error)
		PostRecv([]verbs.RecvWR) (int, error)
		Modify(verbs.QPAttr, verbs.QPAttrMask) error
	}
	sendBytes     []byte
	sendRing      verbs.SGE
	fenceTarget   verbs.SGE // empty, in the receive ring
	remoteAddress uint64    // of the peer's receive ring
	remoteKey     uint32
	inline        int
	notes         *notes // nil if both devices have immediate data

	batches     uint64 // of completions taken so far
	receivesEnd bool   // a receive has failed or broken the protocol, so later ones do not count

	// Room for one batch, so that posting and polling allocate nothing.
	completions [16]verbs.WC
	writes      [maxBatch]verbs.SendWR
	entries     [maxBatch]verbs.SGE
}

// emptyReceives take the immediates; the bytes go straight to the ring.
var emptyReceives = func() (all [allReceives]verbs.RecvWR) {
	for i := range all {
		all[i].ID = receiveID
	}
	return all
}()

// reap takes completions, and stops the lane if one reports a failure.
func (d *driver) reap() {
	if err := d.takeCompletions(); err != nil {
		d.stop(err)
	}
}

// takeCompletions takes those that were there when it began, and returns the first
// failure. It stops at the queue's capacity, so a flooding peer cannot hold the caller.
func (d *driver) takeCompletions() (failure error) {
	for taken := 0; taken < allSlots; taken += len(d.completions) {
		n, err := d.cq.Poll(d.completions[:])
		if n > 0 {
			err = cmp.Or(d.complete(d.completions[:n]), err)
		}
		if failure == nil {
			failure = err
		}
		if n < len(d.completions) {
			break
		}
	}
	return failure
}

// complete goes on after a failed send, because the device has acknowledged the
// peer's writes that follow it in the queue.
func (d *driver) complete(completions []verbs.WC) (failure error) {
	d.batches++
	used := 0
	for i := range completions {
		var err error
		switch c := &completions[i]; {
		case c.Status != verbs.Success:
			err = d.completionError(c)
			d.receivesEnd = d.receivesEnd || c.ID&receiveID != 0
		case c.Op == verbs.WCRead:
			d.flow.Answered(c.ID)
		case c.Op != verbs.WCRecvImm && c.Op != verbs.WCRecv:
			d.flow.Completed(c.ID)
		case !d.receivesEnd:
			err = d.receive(c)
			d.receivesEnd = err != nil
			used++
		}
		if failure == nil {
			failure = err
		}
	}
	d.checkDelivered()
	switch {
	case used == 0 || failure != nil || !d.running:
	case d.notes != nil:
		failure = d.postNoteReceives(used)
	default:
		_, failure = d.qp.PostRecv(emptyReceives[:used])
	}
	return failure
}

func (d *driver) completionError(c *verbs.WC) error {
	switch {
	case c.Status == verbs.Flushed && d.flow.LocalCompletions:
		return errDisconnected // on iWARP the flush comes before the connection manager's event
	case c.VendorErr != 0:
		return fmt.Errorf("%w, vendor code %#x", c.Status, c.VendorErr)
	default:
		return c.Status
	}
}

var errWrongOperation = fmt.Errorf("%w: it used another operation than was agreed", flow.ErrViolation)

// receive handles one immediate.
func (d *driver) receive(c *verbs.WC) error {
	imm, length, ok := c.Imm, int(c.Len), c.Op == verbs.WCRecvImm
	if d.notes != nil {
		imm, length, ok = d.notes.read(c)
	}
	if !ok {
		return errWrongOperation
	}
	if !d.ready.Load() {
		d.ready.Store(true)
		d.report()
		if d.awaitsKey {
			d.remoteKey = imm
			return nil
		}
	}
	arrived, freed, err := d.flow.Receive(imm, length)
	if err == nil && arrived > 0 {
		err = d.inbound.Advance(arrived)
	}
	if err == nil && freed > 0 {
		err = d.outbound.Discard(freed)
	}
	if err != nil {
		return err
	}
	// The end is published after the bytes before it.
	end := uint32(d.flow.Peer())
	ended := end != 0 && d.peer.Or(end)&end != end
	if ended || d.watched || d.awaitsBytes && arrived > 0 {
		d.watched = false
		d.awaitsBytes = d.awaitsBytes && arrived == 0
		d.report()
	}
	return nil
}

// flush posts all that can go, with one doorbell. It reports whether the lane
// has to hear of the next completion.
func (d *driver) flush() (pending bool) {
	if !d.running || !d.ready.Load() {
		return false // until the peer is ready, Start keeps the queue armed
	}
	_, written := d.outbound.Cursors()
	consumed, _ := d.inbound.Cursors()
	n := 0
	for ; n < maxBatch; n++ {
		w, ok := d.flow.Next(written, consumed)
		if !ok {
			break
		}
		d.encode(n, w)
	}
	if n > 0 {
		d.post(d.writes[:n])
	}
	return d.running && d.flow.Pending(written, consumed)
}

func (d *driver) post(requests []verbs.SendWR) {
	if d.notes != nil {
		requests = d.notes.replaceImmediates(requests, d.inline)
	}
	if _, err := d.qp.PostSend(requests); err != nil {
		d.stop(err)
	} else if d.watchdog.idle {
		d.startWatchdog()
	}
}

// encode turns a write into the work request at one place of the batch.
func (d *driver) encode(slot int, w flow.Write) {
	offset := int(w.Position) & (len(d.sendBytes) - 1)
	wr := &d.writes[slot]
	wr.ID, wr.Op, wr.Flags, wr.Imm = w.ID, verbs.OpWrite, 0, w.Imm
	wr.RemoteAddr, wr.RKey = d.remoteAddress+uint64(offset), d.remoteKey
	if w.HasImm {
		wr.Op = verbs.OpWriteImm
	}
	if w.Signaled {
		wr.Flags = verbs.Signaled
	}
	switch {
	case w.Fence && d.flow.LocalCompletions:
		// A read of no bytes needs no access rights (RFC 5040), and only the peer can answer it.
		d.entries[slot] = d.fenceTarget
		wr.Op, wr.Inline, wr.SGL = verbs.OpRead, nil, d.entries[slot:slot+1]
	case w.Len <= d.inline:
		wr.Inline, wr.SGL = d.sendBytes[offset:offset+w.Len], nil
	default:
		d.entries[slot] = verbs.SGE{Addr: d.sendRing.Addr + uint64(offset), Length: uint32(w.Len), LKey: d.sendRing.LKey}
		wr.Inline, wr.SGL = nil, d.entries[slot:slot+1]
	}
}
