//go:build linux

package legacy

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// maxRDMAHandshakes bounds a listener's unfinished handshakes, and with them
	// the memory that unknown dialers can make it pin.
	maxRDMAHandshakes = 512
	// rdmaHandshakeTimeout bounds the wait for the TCP connection, and then for the dialer's answer.
	rdmaHandshakeTimeout = 30 * time.Second
)

// An RDMAQueue takes the new connections of an [RDMAListener]. Its methods are
// called concurrently, and with no lock held.
type RDMAQueue interface {
	// Admit reserves a place for a lane, and returns the size of its rings, which
	// is at most that asked for. The kind of its error is passed on to the dialer.
	Admit(asked int) (ring int, err error)
	// Withdraw gives back a place whose lane will not be delivered.
	Withdraw(ring int)
	// Expect changes the number of TCP connections that Divert is waiting for.
	Expect(delta int)
	// Deliver hands over a lane with its socket, which carries no bytes. The receive
	// ring is past the handshake's bytes. If lane is nil, the socket is a plain TCP
	// connection after all.
	Deliver(lane *link.Lane, socket *net.TCPConn)
}

// An RDMAListener serves the first release's dialers beside a listening TCP socket.
type RDMAListener struct {
	port    *rdma.Port
	options link.Options
	queue   RDMAQueue
	ctx     context.Context //nolint:containedctx // ends at Close
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	handshakes int
	expected   map[tcpRoute]chan<- *net.TCPConn
}

// A tcpRoute names the TCP connection that a request is for.
type tcpRoute struct {
	from netip.AddrPort
	to   netip.Addr
}

func newTCPRoute(from netip.AddrPort, to netip.Addr) tcpRoute {
	return tcpRoute{netip.AddrPortFrom(from.Addr().Unmap(), from.Port()), to.Unmap()}
}

// ListenRDMA takes the RDMA port with the TCP socket's address. While that port is
// taken or has no device, it keeps trying in the background and Err says why.
func ListenRDMA(address netip.AddrPort, v6only bool, o link.Options, q RDMAQueue) (*RDMAListener, error) {
	if !address.IsValid() || address.Port() == 0 {
		return nil, fmt.Errorf("listen for RDMA on %v: %w (give the address of a listening socket)", address, unix.EINVAL)
	}
	address = netip.AddrPortFrom(address.Addr().Unmap(), address.Port())
	l := &RDMAListener{options: o, queue: q, expected: map[tcpRoute]chan<- *net.TCPConn{}}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.port = rdma.OpenPort(rdma.PortConfig{
		Addresses: func() ([]netip.AddrPort, error) { return rdmaAddresses(address, v6only) },
		V6Only:    v6only,
		Request:   l.receive,
	})
	return l, nil
}

// rdmaAddresses returns where to listen for a TCP socket's address.
func rdmaAddresses(address netip.AddrPort, v6only bool) ([]netip.AddrPort, error) {
	if err := rdma.CheckHost(); err != nil {
		return nil, err
	}
	if !rdma.HasIWARP() {
		return []netip.AddrPort{address}, nil
	}
	all, err := rdma.Addresses()
	if err != nil {
		return nil, err
	}
	return withoutIWARP(all, address, v6only)
}

// withoutIWARP returns those of the host's addresses that a socket serves, except
// on iWARP devices. Such a device would take the socket's own TCP connections.
func withoutIWARP(all []rdma.Address, address netip.AddrPort, v6only bool) (usable []netip.AddrPort, err error) {
	ip := address.Addr()
	for _, a := range all {
		inWildcard := ip.IsUnspecified() && (a.IP.Is4() == ip.Is4() || ip.Is6() && !v6only)
		if !a.IWARP && (a.IP == ip || inWildcard) {
			usable = append(usable, netip.AddrPortFrom(a.IP, address.Port()))
		}
	}
	if len(usable) == 0 {
		err = reason.New(reason.Unsupported, "%w: dialers of the first release need RoCE or InfiniBand on %v (upgrade them)", errors.ErrUnsupported, ip)
	}
	return usable, err
}

// Err returns nil while the listener has its RDMA port, and otherwise why it does not.
func (l *RDMAListener) Err() error { return l.port.Err() }

// Close stops the listener and ends its unfinished handshakes. The queue is not
// called once it has returned.
func (l *RDMAListener) Close() error {
	l.port.Close()
	l.cancel()
	l.running.Wait()
	return nil
}

func (l *RDMAListener) receive(id *cm.ID, data []byte) {
	request, err := parseRDMAHello(data, rdmaRequestMagic)
	if err == nil && request.features&rdmaCanBeGreeted != 0 {
		err = ErrGreet
	}
	if err == nil && !l.countHandshake(1) {
		err = errRDMABacklog
	}
	if err != nil {
		rdma.Reject(id, encodeRDMARejection(err))
		return
	}
	l.running.Go(func() {
		defer l.countHandshake(-1)
		l.handshake(id, request)
	})
}

// countHandshake changes the number of handshakes, unless that would be too many.
func (l *RDMAListener) countHandshake(delta int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.handshakes+delta > maxRDMAHandshakes {
		return false
	}
	l.handshakes += delta
	return true
}

// handshake takes one request to its end: a delivery, or nothing.
func (l *RDMAListener) handshake(id *cm.ID, request rdmaHello) {
	ring, err := l.queue.Admit(request.Ring)
	if err != nil {
		if reason.KindOf(err) != reason.LockedMemory {
			err = errRDMABacklog
		}
		rdma.Reject(id, encodeRDMARejection(err))
		return
	}
	lane, socket := l.acceptBoth(id, request, ring)
	if lane != nil && (socket == nil || !prove(l.ctx, lane, socket, request.nonce)) {
		rdma.Discard(lane)
		lane = nil
	}
	if lane == nil {
		l.queue.Withdraw(ring)
	}
	if socket != nil {
		l.queue.Deliver(lane, socket)
	}
}

// acceptBoth answers a request and waits for its TCP connection. Either may be missing.
func (l *RDMAListener) acceptBoth(id *cm.ID, request rdmaHello, ring int) (lane *link.Lane, socket *net.TCPConn) {
	ctx, cancel := context.WithTimeout(l.ctx, rdmaHandshakeTimeout)
	defer cancel()
	route := newTCPRoute(netip.AddrPortFrom(id.RemoteAddr().AddrPort().Addr(), request.port), id.LocalAddr().AddrPort().Addr())
	arrival := make(chan *net.TCPConn, 1)
	if !l.expect(route, arrival) {
		rdma.Reject(id, encodeRDMARejection(errRDMABacklog))
		return nil, nil
	}
	lane, err := rdma.Accept(ctx, id, request.Hello, ring, l.options, rdmaFormat{})
	if err == nil {
		l.queue.Expect(1)
		broken := make(chan struct{})
		go func() {
			defer close(broken)
			_ = rdma.Await(ctx, lane, func() bool { return false }) // until the dialer gives up, or ctx ends
		}()
		select {
		case socket = <-arrival:
		case <-broken:
		}
		cancel()
		<-broken
		l.queue.Expect(-1)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.expected[route] == arrival {
		delete(l.expected, route)
	} else if socket == nil {
		socket = <-arrival // Divert has just taken it
	}
	return lane, socket
}

// expect makes Divert wait for a TCP connection, unless another request has named it.
func (l *RDMAListener) expect(route tcpRoute, arrival chan<- *net.TCPConn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.expected[route] != nil {
		return false
	}
	l.expected[route] = arrival
	return true
}

// Divert takes over an accepted TCP connection if a request has named it and its
// dialer has marked it. The connection comes back through Deliver.
func (l *RDMAListener) Divert(socket *net.TCPConn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.expected) == 0 {
		return false
	}
	from, _ := socket.RemoteAddr().(*net.TCPAddr)
	to, _ := socket.LocalAddr().(*net.TCPAddr)
	route := newTCPRoute(from.AddrPort(), to.AddrPort().Addr())
	arrival := l.expected[route]
	if arrival == nil || !isMarked(socket, route.from.Addr()) {
		return false
	}
	delete(l.expected, route)
	arrival <- socket
	return true
}

// prove shows the dialer that one listener has both connections, and reports
// whether the dialer has shown the same of itself. It reads nothing from the
// socket, which a dialer that has given up uses as plain TCP.
func prove(ctx context.Context, lane *link.Lane, socket *net.TCPConn, theirs [nonceSize]byte) bool {
	var proof [proofSize]byte
	copy(proof[:], theirs[:])
	_, _ = rand.Read(proof[nonceSize:]) // never fails
	if ctx.Err() != nil || lane.Peer() != 0 {
		return false
	}
	if _, err := socket.Write(proof[:]); err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, rdmaHandshakeTimeout)
	var watching sync.WaitGroup
	watching.Go(func() {
		_, _ = peekSocket(ctx, socket, make([]byte, 1))
		cancel() // an answer that has arrived still counts
	})
	err := rdma.Await(ctx, lane, func() bool { return lane.Receive.Len() >= nonceSize })
	cancel()
	watching.Wait()
	if err != nil {
		return false
	}
	answer, _ := lane.Receive.Peek(nonceSize)
	right := subtle.ConstantTimeCompare(answer, proof[nonceSize:]) == 1
	_ = lane.Receive.Discard(nonceSize) // they are there
	return right
}
