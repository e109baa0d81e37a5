//go:build linux

package connect

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/lanes"
	"github.com/ringlane/ringlane/transport/internal/legacy"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/watch"
)

// renewEvery is how long a listener uses one offer. Cards and addresses come and go.
const renewEvery = time.Second

// An offer is the fast links that a listener has at one time, and keeps their rendezvous open.
type offer struct {
	flags    greetingFlags
	port     uint16
	fabric   []netip.Addr
	failures Failures

	made  time.Time
	parts []*part
	users atomic.Int32
}

func (o *offer) release() {
	if o.users.Add(-1) == 0 {
		for _, p := range o.parts {
			p.Release()
		}
	}
}

func (o *offer) isEmpty() bool { return o.flags&(offersSHM|offersRDMA|offersDir) == 0 }

func (l *Listener) newOffer() *offer {
	o := &offer{flags: l.flags, failures: l.obstacles(nil), made: time.Now()}
	o.users.Store(1)
	add := func(p *part, flag greetingFlags) error {
		opened, err := p.Acquire()
		if err != nil {
			return err
		}
		if r, ok := opened.(rdmaPart); ok {
			o.port = r.Port()
		}
		o.parts, o.flags = append(o.parts, p), o.flags|flag
		return nil
	}
	if l.Allowed[link.SHM] {
		if o.failures[link.SHM] = add(&shmPart, offersSHM); l.Dir != "" && o.failures[link.SHM] == nil {
			o.failures[link.SHM] = add(dirPart(l.Dir), offersDir)
		}
	}
	if l.Allowed[link.RDMA] {
		err := rdma.CheckHost()
		if err == nil && l.Fabric.IsSet() {
			o.fabric, err = l.Fabric.localAddresses()
			o.fabric = o.fabric[:min(len(o.fabric), maxAddresses-1)]
		}
		if err == nil {
			err = add(&rdmaPort, offersRDMA)
		}
		o.failures[link.RDMA] = err
	}
	return o
}

// fastLinks is the part of a listener that exists only on Linux.
type fastLinks struct {
	address netip.AddrPort
	serial  uint64
	v6only  bool
	flags   greetingFlags
	// reflects says that accepted sockets take their DSCP from the dialer's handshake.
	reflects bool

	offerMu sync.Mutex
	offer   *offer // nil once closed

	oldSHM  *legacy.SHMListener
	oldRDMA *legacy.RDMAListener
}

// takeOffer returns the listener's present offer, which the caller must release, or nil once it is closed.
func (l *Listener) takeOffer() *offer {
	l.offerMu.Lock()
	defer l.offerMu.Unlock()
	if l.offer == nil {
		return nil
	}
	if old := l.offer; time.Since(old.made) >= renewEvery {
		l.offer = l.newOffer()
		old.release()
	}
	l.offer.users.Add(1)
	return l.offer
}

// addFastLinks offers shm and rdma beside the listener's TCP socket.
func (l *Listener) addFastLinks() (Failures, error) {
	bound, _ := l.socket.Addr().(*net.TCPAddr)
	l.address = addrPort(bound)
	var stat unix.Stat_t
	raw, err := l.socket.SyscallConn()
	if err == nil {
		err = raw.Control(func(socket uintptr) {
			isSet := func(level, option int) bool {
				value, _ := unix.GetsockoptInt(int(socket), level, option)
				return value != 0
			}
			_ = unix.Fstat(int(socket), &stat) // an open descriptor has a status
			// An MPTCP socket of an older kernel does not say whether it takes IPv4.
			l.v6only = isSet(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) || l.TCP == "tcp6"
			if isSet(unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT) {
				l.flags |= defersAccept
			}
			if isSet(unix.SOL_SOCKET, unix.SO_REUSEPORT) {
				l.Share()
			}
		})
	}
	if err != nil {
		return l.obstacles(err), nil //nolint:nilerr // Accept reports a closed socket
	}
	if l.fixed() {
		l.flags |= laneForLife
	}
	l.reflects = hostnet.Sysctl("net/ipv4/tcp_reflect_tos", 0)[0] != 0
	l.offer = l.newOffer()
	failures := l.offer.failures
	if l.required() && l.offer.isEmpty() {
		l.offer.release()
		return failures, l.only(failures)
	}
	if l.offer.flags&offersRDMA != 0 && !l.required() {
		go func() { _ = rdma.SelfTest(context.Background()) }() // so that the first dialer need not wait for it
	}
	if l.Allowed[link.SHM] {
		l.oldSHM = legacy.ListenSHM(uint32(stat.Ino), l.address, l.shmConfig())
	}
	if l.Allowed[link.RDMA] {
		// Its failure costs only the first release's dialers their link.
		l.oldRDMA, _ = legacy.ListenRDMA(l.address, l.v6only, l.laneOptions(true), &rdmaQueue{listener: l, admitted: map[int][]*admission{}})
	}
	if l.required() && !l.Allowed[link.SHM] && !l.Fabric.IsSet() && l.RDMAPortTaken() {
		failures[link.RDMA] = l.oldRDMA.Err()
		l.closeFastLinks()
		return failures, l.only(failures)
	}
	if !l.Allowed[link.SHM] && !l.Allowed[link.RDMA] {
		return failures, nil
	}
	l.joinProcess()
	return failures, nil
}

// RDMAPortTaken reports whether another program has the listener's port on RDMA. That
// hides the listener from dialers that have no TCP to fall back to.
func (l *Listener) RDMAPortTaken() bool {
	return l.oldRDMA != nil && !l.shared.Load() && errors.Is(l.oldRDMA.Err(), unix.EADDRINUSE)
}

// ListenPath listens on a socket path, if the address is one.
func ListenPath(s *Settings, b Backlog, address string) (l *Listener, isPath bool, err error) {
	if s.Network != "shm" || !legacy.IsPath(address) {
		return nil, false, nil
	}
	l = newListener(s, b, nil)
	if l.oldSHM, err = legacy.ListenPath(address, l.shmConfig()); err != nil {
		return nil, true, &NoLinkError{Failures{link.SHM: err}}
	}
	return l, true, nil
}

func (l *Listener) closeFastLinks() {
	l.leaveProcess()
	if l.oldSHM != nil {
		_ = l.oldSHM.Close() // only a second Close fails
	}
	if l.oldRDMA != nil {
		_ = l.oldRDMA.Close()
	}
	l.offerMu.Lock()
	defer l.offerMu.Unlock()
	if l.offer != nil {
		l.offer.release()
		l.offer = nil
	}
}

// Failures says why the listener does not offer each fast link at present.
func (l *Listener) Failures() Failures {
	o := l.takeOffer()
	if o == nil {
		return l.first
	}
	defer o.release()
	failures := o.failures
	if o.flags&offersRDMA != 0 && !l.required() {
		failures[link.RDMA] = rdma.SelfTest(context.Background())
	}
	return failures
}

// trusts reports whether a marked handshake from an address is greeted.
func (l *Listener) trusts(from netip.Addr) bool {
	if from.IsLoopback() || from.IsPrivate() || l.Fabric.IsSet() || l.Dir != "" || l.required() {
		return true
	}
	route, err := routeTo(from.WithZone(""))
	return err == nil && route.OnLink
}

// adopt makes a connection of an accepted socket. It returns nil if that is
// not for Accept, or not yet.
func (l *Listener) adopt(tcp *net.TCPConn) *Conn {
	if l.oldRDMA != nil && l.oldRDMA.Divert(tcp) {
		return nil
	}
	c, sock := newConn(tcp), newSocket(tcp)
	from, m := addrPort(c.Remote).Addr(), unmarked
	_ = sock.raw.Control(func(fd uintptr) { // the socket is open
		lanes.Opened(fd)
		if m = readMark(fd, from); m != unmarked && l.reflects {
			o := optionsFor(from)
			_ = setIntOption(fd, o.level, o.class, 0)
		}
	})
	atOnce := l.required()
	if m == markedEager && !atOnce {
		// Data or a FIN means that the dialer has stopped waiting, and may be gone.
		spoke, _ := watch.State(sock.raw)
		atOnce = !spoke || dialedInProcess(c)
	}
	var o *offer
	if m != unmarked && l.trusts(from) && (atOnce || !l.FixedLink) {
		if o = l.takeOffer(); o != nil && o.isEmpty() {
			o.release()
			o = nil
		}
	}
	switch {
	case l.required() && (o == nil || !l.queue.admit(0)):
		if plainConn(tcp, l.Settings).reset(); o != nil {
			o.release()
		}
		return nil
	case l.required():
		a := l.greet(c, sock, o, true)
		l.running.Go(func() { l.deliverOnLane(a) })
		return nil
	case o == nil:
		return plainConn(tcp, l.Settings)
	}
	return l.greet(c, sock, o, atOnce).conn
}

// deliverOnLane queues a connection for Accept once it is on a fast link.
func (l *Listener) deliverOnLane(a *acceptor) {
	defer l.queue.withdraw(0)
	if a.await(time.Now().Add(requiredTimeout), l.queue.done); a.conn.Link() == link.TCP {
		a.conn.reset()
		return
	}
	l.queue.push(a.conn)
}

// makeRoom gives up the descriptors of lanes, and reports whether there were any.
func makeRoom() bool { return lanes.Shed() }
