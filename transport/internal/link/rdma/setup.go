//go:build linux

package rdma

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

// resources are what a lane has to release. Only the handshake changes them.
type resources struct {
	id      *cm.ID
	closers []io.Closer // in the order made
	memory  *mmap.Mapping
	policy  *wait.Policy
}

// closerFunc is a release that cannot fail.
type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}

// A Hello is what each end tells the other in a handshake.
type Hello struct {
	Ring     int       // the largest ring that it takes
	Receives int       // how many it grants
	MTU      verbs.MTU // the largest that it takes
	Address  uint64    // of its receive ring
	Key      uint32    // of its receive ring; not in a request of version 2
	// NoImmediates says that its device cannot write with immediate data.
	NoImmediates bool
}

// Valid reports whether a peer's hello is within the protocol's limits.
func (h Hello) Valid() bool {
	return checkRing(h.Ring) == nil && h.Receives >= flow.MinReceives && h.Receives <= flow.MaxReceives &&
		h.MTU >= verbs.MTU256 && h.MTU <= verbs.MTU4096
}

// A builder makes one end of a lane. After any error its driver must be discarded.
type builder struct {
	*driver
	options      link.Options
	firstRelease bool // the peer speaks version 1

	device    *device
	caps      conformance.Capabilities
	own       Hello
	pd        *verbs.PD
	receiveMR *verbs.MR
}

// newBuilder takes over an id and a reference to eventChannel.
func newBuilder(id *cm.ID, o link.Options, firstRelease bool) *builder {
	b := &builder{driver: newDriver(), options: o, firstRelease: firstRelease}
	b.id, b.closers = id, []io.Closer{closerFunc(eventChannel.Release)}
	id.SetHandler(b.event)
	return b
}

// useDevice checks the id's device, and learns what it and its port can do.
func (b *builder) useDevice(ctx context.Context) error {
	context, err := b.id.Device()
	if err != nil {
		return err
	}
	if b.caps, err = capabilities(ctx, context.Device(), b.options.SelfTest); err != nil {
		return err
	}
	if b.firstRelease && (!b.caps.WriteImm || context.Device().IWARP) {
		return reason.New(reason.Unsupported, "%w: the peer is of the first release, which cannot use a device like %s (upgrade the peer)",
			errors.ErrUnsupported, context.Device().Name)
	}
	device, d := joinDevice(context, b.driver), b.driver
	b.device, b.closers = device, append(b.closers, closerFunc(func() { device.leave(d) }))
	b.own.Receives, b.own.NoImmediates = receives, !b.caps.WriteImm
	b.own.MTU, err = portMTU(context, b.id.Port())
	return err
}

// commandSlots bounds the threads that handshakes block in a card's firmware,
// which does one command at a time.
var commandSlots = make(chan struct{}, 4)

// inTurn calls f when a slot is free, unless ctx has ended by then.
func inTurn(ctx context.Context, f func() error) error {
	select {
	case commandSlots <- struct{}{}:
		defer func() { <-commandSlots }()
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return f()
}

// A lane's mapping has these parts, each as long as the largest ring that it may get:
//
//	receive ring, room, send ring, room
//
// The room is for loans that cross a ring's end, and is not pinned. A mirror
// would count twice against the limit. Loans take half of it at most, so the
// notes, if there are any, lie at the very end.
func mappingSize(ring int) int { return 4 * ring }

// createQueues maps rings of the size given and prepares a queue pair to connect.
func (b *builder) createQueues(size int) (err error) {
	if b.memory, err = mmap.Anonymous(mappingSize(size)); err != nil {
		return err
	}
	b.own.Ring, b.own.Address = size, addressOf(b.memory.Bytes())
	context := b.device.context
	if b.pd, err = context.AllocPD(); err != nil {
		return err
	}
	b.closers = append(b.closers, b.pd)
	channel, vector, err := b.device.channelFor(b.driver)
	if err != nil {
		return err
	}
	// The driver's own lock serialises every use of the queues.
	cq, err := context.CreateCQ(verbs.CQConfig{Entries: allSlots, Channel: channel, Vector: vector, UserData: b.driver, Serial: true})
	if err != nil {
		return err
	}
	b.closers = append(b.closers, cq)
	b.inline = min(b.caps.MaxInline, maxInline)
	qp, err := b.pd.CreateQP(verbs.QPConfig{SendCQ: cq, Serial: true, Cap: verbs.QPCap{MaxSendWR: sendSlots, MaxRecvWR: allReceives, MaxInline: b.inline}})
	if err != nil {
		return err
	}
	b.closers = append(b.closers, qp)
	b.cq, b.qp, b.inline = cq, qp, min(b.inline, qp.Cap().MaxInline)
	config := cm.QPConfig{Access: verbs.RemoteWrite, MaxMTU: b.own.MTU}
	if !b.options.Fixed {
		config.ACKTimeout = ackTimeout
	}
	return b.id.AttachQP(qp, config)
}

// pin registers memory until the teardown.
func (b *builder) pin(memory []byte, access verbs.Access) (*verbs.MR, error) {
	mr, err := b.pd.RegisterMR(memory, access)
	if err != nil {
		return nil, err
	}
	// The queue pair stays last in the list, so that it is destroyed first.
	b.closers = slices.Insert(b.closers, len(b.closers)-1, io.Closer(mr))
	b.locked.Add(wholePages(len(memory)))
	return mr, nil
}

// ordering returns the access flag that lets the device reorder its accesses to
// the rings. A completion still follows all that came before it. The first
// release's probe overlaps its first bytes with no completion in between.
func (b *builder) ordering() verbs.Access {
	if b.options.StrictOrdering || b.firstRelease {
		return 0
	}
	return verbs.RelaxedOrdering
}

func (b *builder) pinReceiveRing(size int) (err error) {
	b.receiveMR, err = b.pin(b.memory.Bytes()[:size], verbs.LocalWrite|verbs.RemoteWrite|b.ordering())
	if err == nil {
		b.own.Key, b.fenceTarget = b.receiveMR.RKey(), b.receiveMR.SGE(0, 0)
	}
	return err
}

// pinAndPost pins what is not pinned yet, and posts the receives. The listener
// sends nothing before it has heard from the dialer, so neither end is late.
func (b *builder) pinAndPost(send []byte, useNotes bool) error {
	if b.receiveMR == nil {
		if err := b.pinReceiveRing(len(send)); err != nil {
			return err
		}
	}
	mr, err := b.pin(send, b.ordering())
	if err != nil {
		return err
	}
	b.sendBytes, b.sendRing = send, mr.SGE(0, len(send))
	if !useNotes {
		_, err = b.qp.PostRecv(emptyReceives[:])
		return err
	}
	all := b.memory.Bytes()
	if mr, err = b.pin(all[len(all)-notesSize:], verbs.LocalWrite); err != nil {
		return err
	}
	b.notes = newNotes(mr.Bytes(), mr.SGE(0, notesSize))
	return b.postNoteReceives(allReceives)
}

// open makes the lane, once the peer's hello is known.
func (b *builder) open(peer Hello) (*link.Lane, error) {
	// Both rings run at the smaller side's size, so positions mean the same in all four.
	window := min(b.own.Ring, peer.Ring)
	all := b.memory.Bytes()
	in := ring.Memory{Cursors: make([]byte, ring.CursorsSize()), Data: all[:window+window/2], Size: window}
	out := ring.Memory{Cursors: make([]byte, ring.CursorsSize()), Data: all[len(all)/2:][:window+window/2], Size: window}
	inbound, err1 := ring.NewWriter(in)
	receive, err2 := ring.NewReader(in)
	send, err3 := ring.NewWriter(out)
	outbound, err4 := ring.NewReader(out)
	err := errors.Join(err1, err2, err3, err4)
	if err == nil {
		err = b.pinAndPost(out.Data[:window], b.own.NoImmediates || peer.NoImmediates)
	}
	if err == nil {
		b.policy, err = wait.NewPolicy(wait.Mode(b.options.Wait), wait.Cores{Chosen: b.options.Cores, Near: b.device.near})
	}
	if err != nil {
		return nil, err
	}
	device := b.device.context.Device()
	config := flow.Config{
		Window: window, Receives: receives, PeerReceives: peer.Receives, Slots: sendSlots,
		MayLeave: !b.firstRelease, LocalCompletions: device.IWARP,
	}
	if b.notes != nil {
		config.Slots = noteSlots
	}
	route := routeOf(b.id, device.Name, window)
	route.TrafficClass = b.options.TrafficClass

	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err != nil {
		return nil, b.err
	}
	b.inbound, b.outbound, b.flow = inbound, outbound, flow.New(config)
	b.remoteAddress, b.remoteKey = peer.Address, peer.Key
	b.chore = b.policy.Chore((*backlog)(b.driver))
	b.watchdog.idle = !b.options.Fixed
	b.running = true
	return &link.Lane{Driver: b.driver, Route: route, Receive: receive, Send: send, Chunk: window / 4}, nil
}

func routeOf(id *cm.ID, device string, ring int) link.Route {
	return link.Route{
		Kind: link.RDMA, Ring: ring, Device: device, Port: int(id.Port()),
		Local: id.LocalAddr().AddrPort().Addr().Unmap(), Remote: id.RemoteAddr().AddrPort().Addr().Unmap(),
	}
}

// params returns the connection parameters around a hello. Only a fence on iWARP is a read.
func (b *builder) params(privateData []byte) cm.Params {
	if b.device.context.Device().IWARP {
		return cm.Params{PrivateData: privateData, ResponderResources: 1, InitiatorDepth: 1}
	}
	return cm.Params{PrivateData: privateData}
}
