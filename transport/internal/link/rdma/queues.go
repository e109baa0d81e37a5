//go:build linux

package rdma

import (
	"fmt"

	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/verbs"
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
	}
	sendRing verbs.SGE
	inline   int
}

func (q *queues) sendEntry(offset, n int) verbs.SGE {
	return verbs.SGE{Addr: q.sendRing.Addr + uint64(offset), Length: uint32(n), LKey: q.sendRing.LKey}
}

// emptyReceives take the immediates; the bytes go straight to the ring.
var emptyReceives [receives + flow.EndReceives]verbs.RecvWR

// scratch is room for one batch, so that posting and polling allocate nothing.
// A flush has at most two runs of data, an end marker and a credit.
type scratch struct {
	completions [16]verbs.WC
	writes      [4]verbs.SendWR
	entries     [4]verbs.SGE
}

// reap takes the completions that were there when it began. It stops at the
// queue's capacity, so that a flooding peer cannot hold the caller.
func (l *link) reap() {
	for taken := 0; l.running && taken < allSlots; {
		n, err := l.cq.Poll(l.completions[:])
		if n > 0 && err == nil {
			err = l.complete(l.completions[:n])
		}
		if err != nil {
			l.abandon(err)
		}
		if n < len(l.completions) {
			return
		}
		taken += n
	}
}

func (l *link) complete(completions []verbs.WC) error {
	used := 0
	for i := range completions {
		switch c := &completions[i]; {
		case c.Status != verbs.Success:
			return c.Status
		case c.Op == verbs.WCRecvImm:
			if err := l.receive(c.Imm, int(c.Len)); err != nil {
				return err
			}
			used++
		case c.Op == verbs.WCRecv:
			return fmt.Errorf("%w: it used a plain send", flow.ErrViolation)
		default:
			l.flow.Completed(c.ID)
		}
	}
	if l.closing && l.flow.Settled() {
		signal(l.settled)
	}
	l.finishRequests()
	if used == 0 {
		return nil
	}
	_, err := l.qp.PostRecv(emptyReceives[:used])
	return err
}

func (l *link) receive(imm uint32, length int) error {
	arrived, freed, err := l.flow.Receive(imm, length)
	if err == nil && arrived > 0 {
		err = l.inbound.Advance(arrived)
	}
	if err == nil && freed > 0 {
		err = l.outbound.Discard(freed)
	}
	// The end is published after the bytes before it.
	if end := l.flow.Peer(); end != 0 && err == nil {
		l.peer.Or(uint32(end))
	}
	return err
}

// flush posts all that can go, with one doorbell. It reports whether more is waiting.
func (l *link) flush() (pending bool) {
	if !l.running {
		return false
	}
	_, written := l.outbound.Cursors()
	consumed, _ := l.inbound.Cursors()
	n := 0
	for ; n < len(l.writes); n++ {
		w, ok := l.flow.Next(written, consumed)
		if !ok {
			break
		}
		l.encode(n, w)
	}
	if n > 0 {
		l.post(l.writes[:n])
	}
	if len(l.requests) > 0 {
		l.startRequests()
	}
	return l.running && l.flow.Pending(written, consumed)
}

func (l *link) post(requests []verbs.SendWR) {
	if _, err := l.qp.PostSend(requests); err != nil {
		l.abandon(err)
	}
}

func (l *link) encode(slot int, w flow.Write) {
	offset := int(w.Position) & (len(l.sendBytes) - 1)
	wr := &l.writes[slot]
	wr.ID, wr.Op, wr.Flags, wr.Imm = w.ID, verbs.OpWrite, 0, w.Imm
	wr.RemoteAddr, wr.RKey = l.remote.address+uint64(offset), l.remote.key
	if w.HasImm {
		wr.Op = verbs.OpWriteImm
	}
	if w.Signaled {
		wr.Flags = verbs.Signaled
	}
	if w.Len <= l.inline {
		wr.Inline, wr.SGL = l.sendBytes[offset:offset+w.Len], nil
		return
	}
	l.entries[slot] = l.sendEntry(offset, w.Len)
	wr.Inline, wr.SGL = nil, l.entries[slot:slot+1]
}
