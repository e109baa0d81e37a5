package side

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

const (
	// Each end of a rail pins a page: room for its words, and then for a packet of the largest MTU.
	wordsSize = 16 * wordSpacing
	probeSize = 4096
	pageSize  = wordsSize + probeSize
	// A request asks for a completion if it ends a post, or after this many requests or bytes.
	signalEvery = 32
	signalBytes = 256 << 10
)

// A Rail is one end of a reliable connection on one card. Requests complete in
// the order in which they were added.
//
// Read, Write, Flush, PutWord, GetWord, Post, Poll, Room and Arm are for the end
// that is not the target, and for one goroutine at a time. The other methods
// may be called at any time.
type Rail struct {
	// ID is the guest's number for the rail.
	ID uint32
	// Card is where to pin memory for the rail.
	Card *Card
	// Offered is the key that the other end's [RailConfig.Offer] returned.
	Offered Key

	id        *cm.ID
	cq        *verbs.CQ
	qp        *verbs.QP
	page      *verbs.MR
	closers   []io.Closer // in the order made
	peerPage  Key
	event     func()
	gone      func() // called once the queue pair is destroyed
	done      chan struct{}
	connected chan struct{} // signalled when the host's end is established
	destroy   sync.Once
	armed     atomic.Bool
	err       atomic.Pointer[error]

	requests    []verbs.SendWR // added but not posted
	entries     []verbs.SGE
	completions [16]verbs.WC
	added       uint64
	completed   uint64
	quiet       struct{ requests, bytes int } // since the last signalled request
}

// newRail takes over an id and its reference to eventChannel.
func newRail(id *cm.ID, number uint32, config RailConfig) *Rail {
	r := &Rail{ID: number, id: id, event: config.Event, gone: func() {}, done: make(chan struct{}), connected: make(chan struct{}, 1)}
	if r.event == nil {
		r.event = func() {}
	}
	return r
}

// create makes the queues, and readies them for connecting.
func (r *Rail) create(device *verbs.Context, config RailConfig, mtu verbs.MTU) error {
	c, err := config.Domain.card(device)
	if err != nil {
		return err
	}
	c.mu.RLock() // the card's close waits until the rail is whole
	defer c.mu.RUnlock()
	if c.closed {
		return net.ErrClosed
	}
	r.Card = c
	c.railsMu.Lock()
	c.rails[r] = struct{}{}
	c.railsMu.Unlock()

	depth, access := RailDepth, verbs.Access(0)
	if config.Target {
		depth, access = 1, verbs.RemoteRead|verbs.RemoteWrite
	} else {
		r.requests, r.entries = make([]verbs.SendWR, 0, depth), make([]verbs.SGE, depth)
	}
	if r.page, err = c.pd.AllocMR(pageSize, verbs.LocalWrite|access); err != nil {
		return err
	}
	r.closers = append(r.closers, r.page)
	if r.cq, err = device.CreateCQ(verbs.CQConfig{Entries: depth + 1, Channel: c.channel, UserData: r, Vector: int(vectors.Add(1) % 1024)}); err != nil {
		return err
	}
	r.closers = append(r.closers, r.cq)
	if r.qp, err = c.pd.CreateQP(verbs.QPConfig{SendCQ: r.cq, Cap: verbs.QPCap{MaxSendWR: depth}}); err != nil {
		return err
	}
	r.closers = append(r.closers, r.qp)
	return r.id.AttachQP(r.qp, cm.QPConfig{Access: access, MaxMTU: mtu, ACKTimeout: ackTimeout})
}

// vectors spreads the rails over the devices' interrupts.
var vectors atomic.Uint32

// ackTimeout, times the seven tries, is about how long a silent path takes to fail.
const ackTimeout = 250 * time.Millisecond

// cmEvent runs on the event channel's goroutine.
func (r *Rail) cmEvent(e cm.Event) {
	switch {
	case e.Err != nil:
		r.fail(e.Err)
	case e.Type == cm.EventEstablished:
		select {
		case r.connected <- struct{}{}:
		default:
		}
	case e.Type == cm.EventDisconnected:
		r.fail(io.EOF)
	case e.Type == cm.EventDeviceRemoval || e.Type == cm.EventChannelError:
		r.fail(verbs.ErrDeviceRemoved)
	}
}

// fail records the first failure, reports it, and destroys the rail without waiting.
func (r *Rail) fail(cause error) {
	if r.err.CompareAndSwap(nil, &cause) {
		go func() {
			r.event()
			r.Close()
		}()
	}
}

// AwaitConnected waits until the guest has confirmed a host's rail. A host that
// posts requests must call it first.
func (r *Rail) AwaitConnected(ctx context.Context) error {
	select {
	case <-r.connected:
		return nil
	case <-r.done:
		return r.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Err returns why the rail has stopped, or nil.
func (r *Rail) Err() error {
	if err := r.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Done is closed once the rail has been destroyed, by Close or after a failure.
func (r *Rail) Done() <-chan struct{} { return r.done }

// Close destroys the rail. When it returns, the device touches no memory on the rail's behalf.
func (r *Rail) Close() {
	r.destroy.Do(func() {
		closed := net.ErrClosed
		r.err.CompareAndSwap(nil, &closed)
		closeID(r.id)
		for _, c := range slices.Backward(r.closers) {
			insist(c)
		}
		if c := r.Card; c != nil {
			c.railsMu.Lock()
			delete(c.rails, r)
			c.railsMu.Unlock()
		}
		r.gone()
		close(r.done)
	})
}

// Room returns how many more requests may be added.
func (r *Rail) Room() int { return RailDepth - int(r.added-r.completed) }

// Read adds an RDMA READ. The device holds back those beyond the negotiated initiator depth.
func (r *Rail) Read(local, remote Key, n int) { r.add(verbs.OpRead, local, remote, n) }

// Write adds an RDMA WRITE.
func (r *Rail) Write(local, remote Key, n int) { r.add(verbs.OpWrite, local, remote, n) }

// Word returns one of the 16 words of this end's page.
func (r *Rail) Word(n int) *atomic.Uint64 { return word(r.page.Bytes(), n) }

// PutWord adds a request that copies a word to the target's page.
func (r *Rail) PutWord(n int) { r.onPages(verbs.OpWrite, n*wordSpacing, 8) }

// GetWord adds a request that copies a word from the target's page.
func (r *Rail) GetWord(n int) { r.onPages(verbs.OpRead, n*wordSpacing, 8) }

// Flush adds a request that completes only when earlier writes are visible to
// the target's processors. A write's own completion shows just that the target's
// card has it, but on the card's bus a read cannot pass it.
func (r *Rail) Flush() { r.onPages(verbs.OpRead, wordsSize, 8) }

func (r *Rail) onPages(op verbs.Opcode, offset, n int) {
	r.add(op, Key{r.page.Addr(), r.page.LKey()}.Add(int64(offset)), r.peerPage.Add(int64(offset)), n)
}

func (r *Rail) add(op verbs.Opcode, local, remote Key, n int) {
	i := len(r.requests)
	r.added++
	r.entries[i] = verbs.SGE{Addr: local.Address, Length: uint32(n), LKey: local.Key}
	r.requests = append(r.requests, verbs.SendWR{ID: r.added, Op: op, SGL: r.entries[i : i+1], RemoteAddr: remote.Address, RKey: remote.Key})
	r.quiet.requests++
	if r.quiet.bytes += n; r.quiet.requests == signalEvery || r.quiet.bytes >= signalBytes {
		r.signalLast()
	}
}

func (r *Rail) signalLast() {
	r.requests[len(r.requests)-1].Flags = verbs.Signaled
	r.quiet.requests, r.quiet.bytes = 0, 0
}

// Post hands the added requests to the device, with one doorbell. Poll reports a failure.
func (r *Rail) Post() {
	if len(r.requests) == 0 {
		return
	}
	r.signalLast()
	if _, err := r.qp.PostSend(r.requests); err != nil {
		r.fail(err)
	}
	r.requests = r.requests[:0]
}

// Poll returns how many more requests have completed. With an error, the rest never will.
func (r *Rail) Poll() (int, error) {
	before := r.completed
	for r.completed != r.added && r.Err() == nil {
		n, err := r.cq.Poll(r.completions[:])
		for i := range r.completions[:n] {
			if c := &r.completions[i]; c.Status != verbs.Success {
				err = fmt.Errorf("%w (vendor error %#x)", c.Status, c.VendorErr)
				break
			}
			r.completed = r.completions[i].ID
		}
		if err != nil {
			r.fail(err)
		}
		if n < len(r.completions) {
			break
		}
	}
	return int(r.completed - before), r.Err()
}

// Arm asks for a call of [RailConfig.Event] at the next completion. If it
// returns true, poll again: the completion may have come just before.
func (r *Rail) Arm() bool {
	if r.armed.Swap(true) {
		return false
	}
	if err := r.cq.Arm(); err != nil {
		r.fail(err)
	}
	return true
}

// Probe sends a full-sized packet each way, and waits for both.
// The connection manager's small packets can pass where those are dropped.
func (r *Rail) Probe(ctx context.Context) error {
	r.onPages(verbs.OpWrite, wordsSize, probeSize)
	r.onPages(verbs.OpRead, wordsSize, probeSize)
	r.Post()
	for pause := 50 * time.Microsecond; ctx.Err() == nil; pause = min(2*pause, 10*time.Millisecond) {
		if _, err := r.Poll(); err != nil || r.completed == r.added {
			return err
		}
		time.Sleep(pause)
	}
	return ctx.Err()
}
