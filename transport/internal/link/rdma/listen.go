//go:build linux

package rdma

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
	"github.com/ringlane/ringlane/verbs"
)

const (
	// maxHandshakes bounds a listener's unfinished handshakes, and with them
	// the memory that strangers can make it pin.
	maxHandshakes = 512
	// handshakeTimeout is how long one may last.
	handshakeTimeout = 30 * time.Second
	// setupThreads bounds the handshakes that are in system calls at once.
	setupThreads = 4
	// relistenEvery is how often a listener tries to return to a removed device.
	relistenEvery = time.Second
)

// A Queue takes a listener's new connections.
type Queue interface {
	// Admit reserves a place for rings of that size, if there is one, until Withdraw.
	Admit(size int) bool
	Withdraw(size int)
	// Expect changes the number of TCP connections that Divert is waiting for.
	Expect(delta int)
	// Deliver hands over a connection with its socket. If c is nil, the socket
	// is a plain TCP connection after all.
	Deliver(c *Conn, socket *net.TCPConn)
}

// A Listener accepts RDMA offers beside a listening TCP socket.
type Listener struct {
	address netip.AddrPort
	v6only  bool
	options Options
	queue   Queue
	ctx     context.Context //nolint:containedctx // ends at Close
	cancel  context.CancelFunc
	setups  chan struct{} // a semaphore
	running sync.WaitGroup

	mu         sync.Mutex
	id         *cm.ID // nil while the device is away
	handshakes int
	offers     map[route]chan<- *net.TCPConn
}

// A route names the TCP connection that an offer is for.
type route struct {
	from netip.AddrPort
	to   netip.Addr
}

func newRoute(from netip.AddrPort, to netip.Addr) route {
	return route{netip.AddrPortFrom(from.Addr().Unmap(), from.Port()), to.Unmap()}
}

// Listen takes the RDMA port with the TCP socket's address.
func Listen(address netip.AddrPort, v6only bool, o Options, q Queue) (*Listener, error) {
	if err := checkAnyDevice(o); err != nil {
		return nil, classify(err)
	}
	l := &Listener{
		address: address, v6only: v6only, options: o, queue: q,
		setups: make(chan struct{}, setupThreads), offers: map[route]chan<- *net.TCPConn{},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	if err := l.listen(); err != nil {
		l.cancel()
		return nil, classify(err)
	}
	return l, nil
}

func (l *Listener) listen() error {
	id, err := newID(l.event)
	if err != nil {
		return err
	}
	if l.address.Addr().Is6() {
		err = id.SetIPv6Only(l.v6only)
	}
	// A restarted server's earlier connections may still hold the port.
	if err == nil {
		err = id.SetReuseAddr(true)
	}
	if err == nil {
		err = id.Bind(cm.IP(l.address))
	}
	l.mu.Lock()
	if err == nil {
		err = l.ctx.Err()
	}
	if err == nil {
		if err = id.Listen(0); err == nil {
			l.id = id
		}
	}
	l.mu.Unlock()
	if err != nil {
		closeID(id)
	}
	return err
}

// stopListening closes the listening id, if there is one.
func (l *Listener) stopListening() {
	l.mu.Lock()
	id := l.id
	l.id = nil
	l.mu.Unlock()
	if id != nil {
		closeID(id)
	}
}

// Close stops the listener and ends its unfinished handshakes.
func (l *Listener) Close() error {
	l.mu.Lock()
	l.cancel()
	l.mu.Unlock()
	l.stopListening()
	l.running.Wait()
	return nil
}

// event runs on the event channel's goroutine, so it leaves the work to others.
func (l *Listener) event(e cm.Event) {
	l.mu.Lock()
	open, own, size := l.ctx.Err() == nil, e.ID == l.id, 2*ringSize(l.options.RingSize)
	switch {
	case e.Type != cm.EventConnectRequest:
		if open && own && (e.Type == cm.EventDeviceRemoval || e.Type == cm.EventChannelError) {
			l.running.Go(l.relisten)
		}
	case open && l.handshakes < maxHandshakes && l.queue.Admit(size):
		l.handshakes++
		l.running.Go(func() {
			defer l.queue.Withdraw(size)
			l.handshake(e.ID, e.Peer)
		})
	default:
		defer reject(e.ID, refusedBacklog, 0)
	}
	l.mu.Unlock()
}

// relisten lets go of a removed device, and listens again when it is back.
func (l *Listener) relisten() {
	l.stopListening()
	for {
		select {
		case <-l.ctx.Done():
			return
		case <-time.After(relistenEvery):
			if l.listen() == nil {
				return
			}
		}
	}
}

func reject(id *cm.ID, v verdict, mtu verbs.MTU) {
	_ = id.Reject(v.encode(mtu)) // the dialer may have given up
	_ = id.Close()
}

// handshake takes one request to its end: a delivery, or nothing.
func (l *Listener) handshake(id *cm.ID, peer cm.Peer) {
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.handshakes--
	}()
	ctx, cancel := context.WithTimeout(l.ctx, handshakeTimeout)
	defer cancel()

	request, v := parseHello(peer.PrivateData, requestMagic)
	if v != accepted {
		reject(id, v, 0)
		return
	}
	key := newRoute(netip.AddrPortFrom(id.RemoteAddr().AddrPort().Addr(), request.port), id.LocalAddr().AddrPort().Addr())
	l.setups <- struct{}{}
	c, arrival := l.accept(ctx, id, peer, request, key, cancel)
	<-l.setups
	if c == nil {
		return
	}
	l.queue.Expect(1)
	var socket *net.TCPConn
	select {
	case socket = <-arrival:
	case <-ctx.Done():
	}
	l.queue.Expect(-1)
	if socket == nil {
		l.revoke(key, arrival)
		c.abort()
		return
	}
	if !prove(l.ctx, c, socket, request.nonce) {
		c.abort()
		c = nil
	}
	l.queue.Deliver(c, socket)
}

// accept answers a request. The connection calls down if it fails later.
func (l *Listener) accept(ctx context.Context, id *cm.ID, peer cm.Peer, request hello, key route, down func()) (*Conn, chan *net.TCPConn) {
	if v, mtu := l.vet(ctx, id, request); v != accepted {
		reject(id, v, mtu)
		return nil, nil
	}
	if _, err := eventChannel.Acquire(); err != nil {
		reject(id, refusedResources, 0)
		return nil, nil
	}
	link, err := newLink(id, l.options, request.mtu, func(err error) { _ = id.Reject(refusalFor(err).encode(0)) })
	if err != nil {
		return nil, nil
	}
	params := link.params(link.hello(request.mtu).encode(acceptMagic), peer.ResponderResources, peer.InitiatorDepth)
	link.depth = int(params.InitiatorDepth)
	link.mu.Lock()
	link.onDown = down
	link.mu.Unlock()
	c, err := link.open(request)
	if err != nil {
		_ = id.Reject(refusalFor(err).encode(0))
		link.discard()
		return nil, nil
	}
	arrival, ok := l.register(key)
	if !ok {
		_ = id.Reject(refusedBacklog.encode(0))
	} else if id.StartAccept(params) == nil {
		return c, arrival
	} else {
		l.revoke(key, arrival)
	}
	c.abort()
	return nil, nil
}

// vet checks that the request's device can carry it.
func (l *Listener) vet(ctx context.Context, id *cm.ID, request hello) (verdict, verbs.MTU) {
	device, err := id.Device()
	if err == nil {
		err = errors.Join(ctx.Err(), checkDevice(ctx, device.Device(), l.options))
	}
	if err != nil {
		return refusalFor(err), 0
	}
	port, err := device.QueryPort(id.Port())
	if err != nil {
		return refusalFor(err), 0
	}
	if port.ActiveMTU < request.mtu {
		return refusedMTU, port.ActiveMTU
	}
	return accepted, 0
}

func refusalFor(err error) verdict {
	switch reason.KindOf(classify(err)) { //nolint:exhaustive // the rest are about the device
	case reason.LockedMemory:
		return refusedLockedMemory
	case reason.Limit, reason.Failed:
		return refusedResources
	default:
		return refusedDevice
	}
}

// register makes Divert wait for the offer's TCP connection.
func (l *Listener) register(key route) (chan *net.TCPConn, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.offers[key] != nil {
		return nil, false
	}
	arrival := make(chan *net.TCPConn, 1)
	l.offers[key] = arrival
	return arrival, true
}

// revoke undoes register. A connection that has just arrived is a plain one.
func (l *Listener) revoke(key route, arrival chan *net.TCPConn) {
	l.mu.Lock()
	if l.offers[key] == arrival {
		delete(l.offers, key)
	}
	l.mu.Unlock()
	select {
	case socket := <-arrival:
		l.queue.Deliver(nil, socket)
	default:
	}
}

// Divert takes over an accepted TCP connection if an offer has named and marked it.
func (l *Listener) Divert(socket *net.TCPConn) bool {
	from, _ := socket.RemoteAddr().(*net.TCPAddr)
	to, _ := socket.LocalAddr().(*net.TCPAddr)
	key := newRoute(from.AddrPort(), to.AddrPort().Addr())
	l.mu.Lock()
	defer l.mu.Unlock()
	arrival := l.offers[key]
	if arrival == nil || !isMarked(socket, key.from.Addr()) {
		return false
	}
	delete(l.offers, key)
	arrival <- socket
	return true
}

// prove shows the dialer that one listener has both connections, and reports
// whether the dialer has shown the same of itself. It reads nothing from the
// socket, which a dialer that has given up uses as plain TCP.
func prove(ctx context.Context, c *Conn, socket *net.TCPConn, theirs [nonceSize]byte) bool {
	var proof [ProofSize]byte
	copy(proof[:], theirs[:])
	_, _ = rand.Read(proof[nonceSize:]) // never fails
	if _, err := socket.Write(proof[:]); err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	answered, watching := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(watching)
		_, _ = peek(ctx, socket, make([]byte, 1))
		select {
		case <-answered:
		default: // an answer that has arrived stays readable
			c.link.fail(errHungUp)
		}
	}()
	var answer [nonceSize]byte
	_, err := io.ReadFull(c, answer[:])
	close(answered)
	cancel()
	<-watching
	if err != nil || subtle.ConstantTimeCompare(answer[:], proof[nonceSize:]) != 1 {
		return false
	}
	c.skipped[stream.In] = nonceSize
	watch, err := c.link.startWatch(socket)
	if c.link.adopt(socket, watch); err != nil {
		c.link.fail(err) // the dialer is committed to RDMA, so both ends see a reset
	}
	return true
}
