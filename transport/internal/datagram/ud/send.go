//go:build linux

package ud

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/verbs"
)

// closeLinger bounds Close's wait for the device. Destroying a queue pair discards
// what it has not sent yet.
const closeLinger = 5 * time.Second

// sender is the send queue. Each slot is free, in flight or reserved.
type sender struct {
	queue
	turn     sync.Mutex // held by a writer throughout, also while it sleeps
	wake     chan struct{}
	free     []int
	inFlight []*handle // by slot; an address handle must outlast its sends
	pending  int
	reserved int // a slot, or -1
	requests [maxBatch]verbs.SendWR
}

// send is one datagram on its way to the queue. It holds a reference to route.handle.
type send struct {
	route
	data     []byte
	reserved bool // data is in the reserved slot already
	echo     bool // our own copy of the datagram before, which went to the group
}

func (s *sender) init() {
	s.inFlight, s.reserved, s.wake = make([]*handle, s.slots), -1, make(chan struct{}, 1)
	for slot := range s.slots {
		s.free = append(s.free, slot)
	}
}

// writeOne sends one datagram, which may be in the reserved slot already.
func (a *attachment) writeOne(b []byte, to netip.AddrPort, reserved bool) error {
	var room [2]send
	sends, err := a.prepare(room[:0], b, to)
	if err != nil {
		return err
	}
	sends[0].reserved = reserved
	if n, err := a.post(sends); n == 0 {
		return err
	}
	return nil
}

// writeBatch sends the datagrams with one doorbell for every maxBatch.
func (a *attachment) writeBatch(ps []datagram.Packet) (sent int, err error) {
	var room [maxBatch + 1]send
	for sent < len(ps) && err == nil {
		sends := room[:0]
		for next := sent; next < len(ps) && len(sends) < maxBatch && err == nil; next++ {
			sends, err = a.prepare(sends, ps[next].Data, datagram.Unmap(ps[next].Addr))
		}
		if errors.Is(err, errMustWait) {
			err = nil // that datagram starts the next round
		}
		n, postErr := a.post(sends)
		if sent += n; postErr != nil {
			err = postErr
		}
	}
	return sent, err
}

// prepare appends the sends that one datagram takes. It may wait for a look-up, so
// it comes before the turn is taken, and writes to other peers go on meanwhile.
// Rather than keep earlier sends waiting, it returns errMustWait.
func (a *attachment) prepare(sends []send, b []byte, to netip.AddrPort) ([]send, error) {
	mayWait := len(sends) == 0
	r, err := a.route(to, mayWait)
	if err != nil {
		return sends, err
	}
	if len(b) > r.limit {
		r.handle.release()
		return sends, datagram.TooLong(len(b), r.limit)
	}
	if netip.AddrPortFrom(to.Addr().WithZone(""), to.Port()) != a.group.addr {
		return append(sends, send{route: r, data: b}), nil
	}
	// Devices differ on whether a member hears itself. So their echo is always
	// dropped, and a copy comes by unicast instead.
	self, err := a.route(a.self, mayWait)
	if err != nil {
		r.handle.release()
		return sends, err
	}
	return append(sends, send{route: r, data: b}, send{route: self, data: b, echo: true}), nil
}

// post queues the sends, releases those it could not, and returns how many
// datagrams went, echoes aside.
func (a *attachment) post(sends []send) (datagrams int, err error) {
	a.tx.turn.Lock()
	defer a.tx.turn.Unlock()
	for len(sends) > 0 && err == nil {
		if err = a.awaitSlot(); err != nil {
			break
		}
		var n int
		n, err = a.postSome(sends)
		for _, s := range sends[:n] {
			if !s.echo {
				datagrams++
			}
		}
		if sends = sends[n:]; err != nil {
			err = errors.Join(err, a.revive())
		}
	}
	for _, s := range sends {
		s.handle.release()
	}
	return datagrams, err
}

// postSome posts as many sends as there are free slots, with one doorbell.
func (a *attachment) postSome(sends []send) (int, error) {
	t := &a.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	sends = sends[:min(len(sends), len(t.free), maxBatch)]
	top := len(t.free)
	for i, s := range sends {
		slot := t.reserved
		if !s.reserved {
			top--
			slot = t.free[top]
			copy(t.slot(slot), s.data)
		}
		wr := verbs.SendWR{ID: uint64(slot), Op: verbs.OpSendImm, Imm: a.qp.Num(), Dest: s.handle.ah.Dest(s.qpn, cm.UDQKey)}
		if s.port != 0 {
			wr.Imm = uint32(a.local.Port())<<16 | uint32(s.port)
		}
		if len(s.data) > 0 { // to some devices an entry of length 0 means 2 GiB
			wr.SGL = t.sgl(i, slot, len(s.data))
		}
		t.requests[i] = wr
	}
	n, err := a.qp.PostSend(t.requests[:len(sends)])
	for i, s := range sends[:n] {
		t.inFlight[t.requests[i].ID] = s.handle
		if s.reserved {
			t.reserved = -1
		} else {
			t.free = t.free[:len(t.free)-1]
		}
	}
	t.pending += n
	return n, err
}

// reap frees the slots of completed sends, reviving the queue pair if one failed,
// and returns how many slots are free and how many in flight.
func (a *attachment) reap() (free, pending int, err error) {
	t := &a.tx
	t.mu.Lock()
	n, err := t.cq.Poll(t.completions)
	failed := false
	for i := range n {
		a.finishSend(int(t.completions[i].ID))
		if t.completions[i].Status != verbs.Success {
			a.link.counters.Failed.Add(1)
			failed = true
		}
	}
	free, pending = len(t.free), t.pending
	t.mu.Unlock()
	if failed && err == nil {
		if err = a.revive(); err == nil {
			return a.reap()
		}
	}
	return free, pending, err
}

func (a *attachment) finishSend(slot int) {
	t := &a.tx
	t.inFlight[slot].release()
	t.inFlight[slot], t.free = nil, append(t.free, slot)
	t.pending--
}

// abandonSends frees the slots of sends that a reset has discarded.
func (a *attachment) abandonSends() {
	for slot, h := range a.tx.inFlight {
		if h != nil {
			a.finishSend(slot)
			a.link.counters.Failed.Add(1)
		}
	}
	signal(a.tx.wake) // a writer may be waiting for their completions
}

// awaitSlot returns once a slot is free. The caller has the turn.
func (a *attachment) awaitSlot() error {
	t := &a.tx
	for armed := false; ; armed = !armed {
		if err := a.usable(); err != nil {
			return err
		}
		free, _, err := a.reap()
		switch {
		case free > 0 || err != nil:
			return err
		case armed:
			err = a.await(t.wake)
		default:
			err = t.cq.Arm()
		}
		if err != nil {
			return err
		}
	}
}

// reserve lends a slot, which stays reserved until it is committed.
func (a *attachment) reserve() ([]byte, error) {
	t := &a.tx
	if t.reserved < 0 {
		t.turn.Lock()
		defer t.turn.Unlock()
		if err := a.awaitSlot(); err != nil {
			return nil, err
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.reserved, t.free = t.free[len(t.free)-1], t.free[:len(t.free)-1]
	}
	return t.slot(t.reserved), nil
}

// finishSends waits until the device has sent what was posted.
func (a *attachment) finishSends() error {
	timeout := time.NewTimer(closeLinger)
	defer timeout.Stop()
	for a.tx.cq.Arm() == nil { // if it fails the device is gone, and there is nothing to wait for
		if _, pending, err := a.reap(); pending == 0 || err != nil {
			break
		}
		select {
		case <-a.tx.wake:
		case <-timeout.C:
			return fmt.Errorf("%w: the device did not send the last datagrams within %v (check the link)", os.ErrDeadlineExceeded, closeLinger)
		}
	}
	return nil
}
