package transfer

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/transport"
)

const (
	// Open waits for the first side channel, and then a little for the other cards.
	// Slower ones join later.
	openWait  = 2 * time.Second
	cardsWait = 200 * time.Millisecond
	// lingerTime bounds the wait for the last frames, in either direction, when a peer ends.
	lingerTime = time.Second
)

// A Peer is a connection to another engine. Through it this process accesses the
// other's regions, and the other accesses this engine's.
type Peer struct {
	engine *Engine
	conn   net.Conn
	// direct says that a deadline can interrupt conn's calls without harming it,
	// so that they may be given a region's own memory.
	direct            bool
	reading, writing  valve
	life              context.Context // ends when the peer fails or is closed
	end               context.CancelFunc
	running           sync.WaitGroup // started only under mu, before err is set
	flushed, finished chan struct{}  // closed by the writer, and by teardown
	owner             owner

	last        atomic.Pointer[remote] // the mapping used last
	mappedBytes atomic.Uint64
	// unsettled counts the fences, and the abandoned writes, that the stream has not
	// yet answered. Until it is zero, old writes may still land, so new requests go
	// only through the stream, behind them. It is changed with mu held.
	unsettled atomic.Int32
	spin      spinState

	mu      sync.Mutex
	closing bool
	err     error // once set, no batch starts
	stats   Stats
	why     error // the last reason for using the stream

	remotes   map[token]*remote
	attaching map[handle]*call
	active    []*job
	started   int // of those, the ones that count towards MaxBatches
	urgent    int // and the ones that must advance with nobody polling

	channels channels
	railJobs fifo[*job]
	stream   streamState
	notices  noticeState
}

// Open starts to serve the engine's regions on conn, and returns the peer at its
// other end. Both ends must call it. It returns when the peer has done so and the
// fast paths are ready, or have had 2 seconds; ctx has no effect afterwards.
//
// The Peer owns conn, which must not be read, written or closed directly. If Open
// fails, it closes conn. RDMA and shared memory are used only if conn is a
// [*transport.Conn] that runs on that link, straight to the other engine's process.
func (e *Engine) Open(ctx context.Context, conn net.Conn) (*Peer, error) {
	if conn == nil {
		return nil, opError("open", invalid("a nil connection", "pass the result of Dial or Accept"))
	}
	if ctx == nil {
		_ = conn.Close()
		return nil, opError("open", errNilContext)
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := greet(conn)
	if !stop() {
		err = fmt.Errorf("no hello from the peer: %w (call Engine.Open on both ends)", ctx.Err())
	}
	if err != nil {
		return nil, opError("open", err)
	}
	_ = conn.SetDeadline(time.Time{}) // a connection without deadlines has none to clear
	p := e.newPeer(conn)
	connected, err := p.start()
	if err != nil {
		_ = conn.Close()
		return nil, opError("open", err)
	}
	for timer := time.NewTimer(openWait); ; {
		select {
		case <-p.channels.firstRail:
			timer.Reset(cardsWait)
			continue
		case <-connected:
		case <-timer.C:
		case <-ctx.Done():
		}
		return p, nil
	}
}

var errNilContext = invalid("a nil context", "pass context.Background()")

func (e *Engine) newPeer(conn net.Conn) *Peer {
	p := &Peer{
		engine: e, conn: conn, flushed: make(chan struct{}), finished: make(chan struct{}),
		remotes: map[token]*remote{}, attaching: map[handle]*call{},
	}
	switch conn.(type) {
	case *transport.Conn, *net.TCPConn, *net.UnixConn:
		p.direct = true
	}
	p.reading.setDeadline, p.writing.setDeadline = conn.SetReadDeadline, conn.SetWriteDeadline
	p.life, p.end = context.WithCancel(context.Background())
	p.stream.output.L = &p.mu
	p.notices.arrived = make(chan struct{}, 1)
	p.channels.firstRail = make(chan struct{}, 1)
	p.owner.attached = map[*Region]struct{}{}
	p.stats.Devices = map[string]uint64{}
	return p
}

// start adds the peer to its engine and starts its goroutines. The channel is
// closed after the first attempt to make side channels.
func (p *Peer) start() (<-chan struct{}, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	if p.engine.closed {
		p.end()
		return nil, errEngineClosed
	}
	p.engine.peers[p] = struct{}{}
	connected := make(chan struct{})
	p.channels.connecting = true
	p.running.Go(p.readFrames)
	p.running.Go(p.writeFrames)
	p.running.Go(func() {
		defer close(connected)
		p.connect()
	})
	return connected, nil
}

// Close closes the connection, which ends the peer's access to this engine's
// regions. Batches in flight fail with an error that matches [net.ErrClosed], as
// does a second Close. Views stay valid until they are closed.
func (p *Peer) Close() error {
	p.mu.Lock()
	wasClosing := p.closing
	p.closing = true
	p.abortAll(net.ErrClosed)
	p.stream.output.Signal()
	p.mu.Unlock()
	// The peer may be waiting to hear that its last notice has arrived.
	select {
	case <-p.flushed:
	case <-time.After(lingerTime):
	}
	p.fail(net.ErrClosed)
	<-p.finished
	if wasClosing {
		return opError("close", net.ErrClosed)
	}
	return nil
}

// Done returns a channel that is closed when the connection has ended, by Close
// at either end or by a failure. The Peer's resources are then freed even without Close.
func (p *Peer) Done() <-chan struct{} { return p.life.Done() }

// failure returns why no batch can start, if so. It needs mu.
func (p *Peer) failure() error {
	switch {
	case p.closing:
		return net.ErrClosed
	case p.err == io.EOF:
		return errPeerClosed
	}
	return p.err
}

var errPeerClosed = fmt.Errorf("the peer has closed the connection or exited: %w (connect again)", syscall.ECONNRESET)

// fail ends the peer, without waiting.
func (p *Peer) fail(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return
	}
	p.err = cause
	p.abortAll(p.failure())
	for len(p.channels.rails) > 0 {
		p.dropRail(p.channels.rails[0], cause)
	}
	for t := range p.remotes {
		p.forget(t)
	}
	p.stream.output.Signal()
	p.end()
	go p.teardown()
}

func (p *Peer) teardown() {
	_ = p.conn.Close() // every batch that mattered has been answered
	p.running.Wait()
	p.closeOwner()
	p.closeChannels()
	p.engine.mu.Lock()
	delete(p.engine.peers, p)
	p.engine.mu.Unlock()
	close(p.finished)
}

// Link returns the link of the peer's fast path, which is shm or rdma. If it has
// none, the result is the link of the connection's stream, or tcp for a
// connection that is not a [*transport.Conn]. It can change, such as when cards fail.
func (p *Peer) Link() transport.Link {
	p.mu.Lock()
	shared, remote := p.channels.socket != nil, len(p.channels.rails) > 0
	p.mu.Unlock()
	if shared {
		return transport.LinkSHM
	}
	if remote {
		return transport.LinkRDMA
	}
	if c, ok := p.conn.(*transport.Conn); ok {
		return c.Link()
	}
	return transport.LinkTCP
}

// Fallback returns the latest reason why a fast path was missing, failed or could
// not reach a region, or nil if there has been none since all paths were last up.
// Transfers work regardless.
func (p *Peer) Fallback() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.why
}

// NetConn returns the underlying connection, for its addresses and counters.
// Reading from it, writing to it or setting its deadlines breaks the Peer.
func (p *Peer) NetConn() net.Conn { return p.conn }

// Stats counts the bytes that this end has read and written, by the way they travelled.
type Stats struct {
	Mapped   uint64            // copied through a mapping of the remote region
	Streamed uint64            // through the connection's stream
	Devices  map[string]uint64 // by RDMA, for each local device that has been connected

	Cards     int    // cards that are connected now
	Failovers uint64 // times that a card's connection has failed
}

// Stats returns the peer's counters. It works after Close too.
func (p *Peer) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.stats
	s.Mapped, s.Devices, s.Cards = p.mappedBytes.Load(), maps.Clone(s.Devices), len(p.channels.rails)
	for _, r := range p.channels.rails {
		s.Devices[r.Card.Name] += r.moved
	}
	return s
}

// abandon makes the peer stop using a region that is being closed.
func (p *Peer) abandon(r *Region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tend()
	for i := len(p.active) - 1; i >= 0; i-- {
		if j := p.active[i]; j.local == r {
			p.abort(j, ErrRegionClosed)
		}
	}
	p.reading.trip()
	p.writing.trip()
	p.tend()
}

// channels are the side channels on which this end reaches the peer's regions.
type channels struct {
	socket *side.Socket
	rails  []*rail // replaced, never changed, so that a copy can be used without mu
	// epoch counts the channels made. A grant from an earlier epoch lacks the newer ones.
	epoch     uint64
	firstRail chan struct{} // signalled when there is one rail
	lastRail  uint32
	mostRails int
	turn      int // the rail to prefer among equals
	watchdog  *time.Timer

	connecting bool
	due        bool // the next batch starts another attempt
	backoff    time.Duration
	retry      *time.Timer
}
