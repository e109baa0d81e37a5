//go:build linux

// Package rdma is the link between two hosts with RDMA devices: each side
// writes into the other's receive ring, by the protocol of package flow. A TCP
// connection beside it proves who the peer is and notices a dead host.
//
// Each connection has its own protection domain, completion queue and receive
// queue, so a peer can write its own connection's receive ring and nothing
// else, and can starve nobody.
package rdma

import (
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/hangup"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/transport/internal/stream"
	"github.com/ringlane/ringlane/verbs"
)

// The queues. Together they fit a completion queue of 128 entries.
const (
	sendSlots = 64
	receives  = 60
	allSlots  = sendSlots + receives + flow.EndReceives
	// maxInline fills a 256-byte send queue entry on mlx5.
	maxInline = 204
	// maxReads is the most RDMA READs outstanding each way.
	maxReads = 16
)

// Options are the settings of one end.
type Options struct {
	RingSize int
	Mode     wait.Mode
	Cores    []int
	// Optional says that TCP would do instead.
	Optional bool
}

// A Conn is a stream over RDMA.
type Conn struct {
	*stream.Stream
	link *link
	// skipped is the handshake's share of the bytes read and written.
	skipped [2]uint64
}

// Bytes returns how many bytes the application has read and written.
func (c *Conn) Bytes() (read, written uint64) {
	read, written = c.Stream.Bytes()
	return read - c.skipped[stream.In], written - c.skipped[stream.Out]
}

// LockedBytes returns the size of the connection's registered rings.
func (c *Conn) LockedBytes() int { return int(c.link.locked.Load()) }

// abort ends a connection that was never handed out.
func (c *Conn) abort() {
	_ = c.SetLinger(0)
	_ = c.Close()
}

// resources are a link's kernel objects.
type resources struct {
	id        *cm.ID
	device    *device
	pd        *verbs.PD
	receiveMR *verbs.MR
	// closers holds the above in the order made.
	closers []io.Closer
}

// newLink takes over a reference to eventChannel and an id, which it releases
// on failure too, after calling failed. It prepares the id's queue pair to connect.
func newLink(id *cm.ID, o Options, mtu verbs.MTU, failed func(error)) (*link, error) {
	l := idleLink()
	l.id, l.options = id, o
	if err := l.create(mtu); err != nil {
		failed(err)
		l.discard()
		return nil, err
	}
	id.SetHandler(l.event)
	return l, nil
}

// discard releases a link that has no stream.
func (l *link) discard() {
	l.mu.Lock()
	l.stop(net.ErrClosed)
	l.mu.Unlock()
	l.teardown()
	l.Free()
}

func (l *link) create(mtu verbs.MTU) error {
	if err := hostnet.CheckMappings(); err != nil {
		return err
	}
	context, err := l.id.Device()
	if err != nil {
		return err
	}
	if l.device, err = joinDevice(context, l); err != nil {
		return err
	}
	if l.pd, err = context.AllocPD(); err != nil {
		return err
	}
	l.closers = append(l.closers, l.pd)
	size := ringSize(l.options.RingSize)
	if err = l.register(size); errors.Is(err, verbs.ErrLockedMemory) && size > minRing {
		err = l.register(minRing)
	}
	if err != nil {
		return err
	}
	return l.createQueues(context, mtu)
}

func (l *link) createQueues(context *verbs.Context, mtu verbs.MTU) error {
	// The link's own lock serialises every use of the queues.
	cq, err := context.CreateCQ(verbs.CQConfig{Entries: allSlots, Channel: l.device.channel, UserData: l, Serial: true})
	if err != nil {
		return err
	}
	l.closers = append(l.closers, cq)
	config := verbs.QPConfig{SendCQ: cq, Serial: true, Cap: verbs.QPCap{MaxSendWR: sendSlots, MaxRecvWR: len(emptyReceives), MaxInline: maxInline}}
	qp, err := l.pd.CreateQP(config)
	if errors.Is(err, verbs.ErrInvalid) { // some cards take less inline, and do not say how much
		config.Cap.MaxInline = 0
		qp, err = l.pd.CreateQP(config)
	}
	if err != nil {
		return err
	}
	l.closers = append(l.closers, qp)
	l.cq, l.qp, l.inline = cq, qp, min(qp.Cap().MaxInline, maxInline)
	if err := l.id.AttachQP(qp, cm.QPConfig{Access: verbs.RemoteWrite | verbs.RemoteRead, MaxMTU: mtu}); err != nil {
		return err
	}
	_, err = qp.PostRecv(emptyReceives[:])
	return err
}

// register maps and pins two rings. Each is followed by unpinned room for
// loans that cross its end: a mirror would count twice against the limit.
func (l *link) register(size int) error {
	m, err := mmap.Anonymous(4 * size)
	if err != nil {
		return err
	}
	b := m.Bytes()
	receiveMR, err := l.pd.RegisterMR(b[:size], verbs.LocalWrite|verbs.RemoteWrite)
	if err != nil {
		return errors.Join(err, m.Close())
	}
	sendMR, err := l.pd.RegisterMR(b[2*size:3*size], 0)
	if err != nil {
		return errors.Join(err, receiveMR.Close(), m.Close())
	}
	l.memory, l.receiveMR = m, receiveMR
	l.sendRing = sendMR.SGE(0, size)
	l.closers = append(l.closers, receiveMR, sendMR)
	l.locked.Store(int64(2 * size))
	pinned.Add(int64(2 * size))
	return nil
}

// hello describes the link to its peer.
func (l *link) hello(mtu verbs.MTU) hello {
	return hello{ring: len(l.receiveMR.Bytes()), receives: receives, mtu: mtu, address: l.receiveMR.Addr(), key: l.receiveMR.RKey()}
}

// params returns the connection parameters around a hello.
func (l *link) params(privateData []byte, responder, initiator uint8) cm.Params {
	limits := l.device.context.Attr()
	return cm.Params{
		PrivateData:        privateData,
		ResponderResources: uint8(min(int(responder), limits.MaxResponderResources, maxReads)),
		InitiatorDepth:     uint8(min(int(initiator), limits.MaxInitiatorDepth, maxReads)),
	}
}

// open makes the stream, once the peer's hello is known. On failure the link
// is still the caller's to discard.
func (l *link) open(peer hello) (*Conn, error) {
	// Both rings run at the smaller side's size, so positions mean the same in all four.
	window := min(len(l.receiveMR.Bytes()), peer.ring)
	b := l.memory.Bytes()
	in := ring.Memory{Cursors: make([]byte, ring.CursorsSize()), Data: b[:len(b)/2], Size: window}
	out := ring.Memory{Cursors: make([]byte, ring.CursorsSize()), Data: b[len(b)/2:], Size: window}
	inbound, err1 := ring.NewWriter(in)
	receive, err2 := ring.NewReader(in)
	send, err3 := ring.NewWriter(out)
	outbound, err4 := ring.NewReader(out)
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return nil, err
	}
	policy, err := wait.NewPolicy(l.options.Mode, wait.Cores{Chosen: l.options.Cores, Near: l.device.near})
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.down {
		policy.Close()
		return nil, l.err
	}
	l.inbound, l.outbound, l.sendBytes, l.remote = inbound, outbound, out.Data[:window], peer
	l.flow = flow.New(flow.Config{Window: window, Receives: receives, PeerReceives: peer.receives, Slots: sendSlots})
	l.chore = policy.Chore((*backlog)(l))
	l.running = true
	s := stream.New(stream.Config{Link: l, Receive: receive, Send: send, MaxLoan: window / 2, Chunk: window / 4, Policy: policy})
	return &Conn{Stream: s, link: l}, nil
}

// startWatch makes the end of a TCP connection the end of the link.
func (l *link) startWatch(socket *net.TCPConn) (watch hangup.Watch, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return watch, err
	}
	if closed := raw.Control(func(fd uintptr) { watch, err = hangup.Start(int(fd), func() { l.fail(errHungUp) }) }); closed != nil {
		return watch, closed
	}
	return watch, err
}

// adopt makes the link close the socket and stop its watch.
func (l *link) adopt(socket *net.TCPConn, watch hangup.Watch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.socket, l.watch = socket, watch
}

// teardown destroys the kernel objects of a link that has stopped. It runs as
// soon as the link does stop, not at Close: removing a device waits for it.
func (l *link) teardown() {
	l.destroy.Do(func() {
		defer close(l.gone)
		l.pinning.Lock()
		defer l.pinning.Unlock()
		l.mu.Lock()
		socket, closers := l.socket, l.closers
		for mr := range l.borrowed {
			closers = slices.Insert(closers, 1, io.Closer(mr)) // after the queue pair, before the domain
		}
		l.borrowed = nil
		l.mu.Unlock()

		if socket != nil {
			// This reaches a peer that RDMA no longer does. A half-close would
			// look like a whole, empty stream to a listener still in prove.
			_ = socket.Close()
		}
		_ = l.id.Close()
		for _, c := range slices.Backward(closers) {
			insist(c)
		}
		if l.device != nil {
			l.device.leave(l)
		}
		eventChannel.Release()
		pinned.Add(-l.locked.Swap(0))
	})
}

// insist closes an object that nothing depends on any more. A driver short of
// memory can refuse even that, and the object would then hold its pages and its
// device for good, so it is asked again for about a minute.
func insist(c io.Closer) {
	for pause := time.Millisecond; pause < time.Minute; pause *= 2 {
		if err := c.Close(); err == nil || errors.Is(err, verbs.ErrClosed) {
			return
		}
		time.Sleep(pause)
	}
}

// teardownPatience bounds Close's wait for the kernel to destroy the objects.
// Soft-RoCE can take most of a minute when a packet is stuck in a queue.
const teardownPatience = 2 * time.Second
