//go:build linux

package legacy

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// retakeEvery is how often a listener tries for names that another holder of its socket has.
const retakeEvery = 250 * time.Millisecond

// An Admission is a listener's place for one new connection. It ends with one of its two methods.
type Admission interface {
	Deliver(SHMConn)
	Withdraw()
}

// SHMConfig holds the settings of an [SHMListener].
type SHMConfig struct {
	Options link.Options
	// AnyUser takes dialers of every user, and not only of this process's and root.
	AnyUser bool
	// Admit finds a place for a connection with rings of a size.
	Admit func(ring int) (Admission, error)
}

// An SHMListener accepts shared-memory connections in the background.
type SHMListener struct {
	SHMConfig
	address netip.AddrPort // invalid for a path

	mu      sync.Mutex
	server  *shm.Server
	greeter *net.UnixConn
	retry   *time.Timer
	closed  bool
}

// ListenSHM serves the listening TCP socket with the given inode and address.
// If the socket is shared, it waits in the background for its turn.
func ListenSHM(inode uint32, address netip.AddrPort, c SHMConfig) *SHMListener {
	l := &SHMListener{SHMConfig: c, address: address}
	l.takeNames(inode)
	return l
}

func (l *SHMListener) takeNames(inode uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return
	}
	if l.greeter == nil {
		l.greeter, _ = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: greeterName(inode)})
	}
	if l.server == nil {
		l.server, _ = shm.Serve(shmName(inode), l.answer)
	}
	if l.greeter == nil || l.server == nil {
		l.retry = time.AfterFunc(retakeEvery, func() { l.takeNames(inode) })
	}
}

// ListenPath listens on a socket path, whose permissions say who may connect.
func ListenPath(path string, c SHMConfig) (*SHMListener, error) {
	if err := checkPath(path); err != nil {
		return nil, err
	}
	c.AnyUser = true
	l := &SHMListener{SHMConfig: c}
	serve := shm.ServePath
	if path[0] == '@' {
		serve = shm.Serve
	}
	var err error
	if l.server, err = serve(path, l.answer); errors.Is(err, unix.EADDRINUSE) {
		return nil, reason.New(reason.Failed, "%w (stop the other listener, or remove the file if it is not a socket)", err)
	}
	return l, err
}

// Close stops the listener; nothing is delivered after it returns.
func (l *SHMListener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed = true; l.retry != nil {
		l.retry.Stop()
	}
	if l.server != nil {
		_ = l.server.Close() // never fails
	}
	if l.greeter != nil {
		return l.greeter.Close()
	}
	return nil
}

// answer accepts or refuses a client.
func (l *SHMListener) answer(c *shm.Caller) {
	h, v := parseSHMHello(c.Hello)
	switch {
	case v != shmAccepted:
	case !l.trusts(c):
		v = shmOtherUser
	case !l.serves(h):
		v = shmBadAddress
	default:
		v = l.admit(c, h)
	}
	if v != shmAccepted {
		c.Dismiss(v.encode())
	}
}

// trusts reports whether the caller may pass by the firewall, as this handshake does.
func (l *SHMListener) trusts(c *shm.Caller) bool {
	user, err := c.PeerUser()
	return l.AnyUser || err == nil && (user == 0 || int(user) == os.Geteuid() && int(user) != unmappedUser())
}

// serves reports whether a TCP connection with the hello's addresses could
// have come from this host to this listener. Servers trust RemoteAddr.
func (l *SHMListener) serves(h shmHello) bool {
	if !l.address.IsValid() {
		return h.from == loopback && h.to == netip.AddrPortFrom(loopback, 0)
	}
	bound, to := l.address.Addr(), h.to.Addr()
	matches := bound == to || bound.IsUnspecified() && (bound.Is6() || to.Is4())
	return matches && h.to.Port() == l.address.Port() && h.from.Is4() == to.Is4() && isLocal(h.from) && isLocal(to)
}

func isLocal(ip netip.Addr) bool {
	r, err := hostnet.RouteTo(ip)
	return err == nil && r.Local && !ip.IsUnspecified()
}

// admit finds room for a connection and claims its file. Unless it refuses, it has answered.
func (l *SHMListener) admit(c *shm.Caller, h shmHello) shmVerdict {
	place, err := l.Admit(h.Ring)
	if err != nil {
		if errors.Is(err, ErrBacklog) {
			return shmBacklog
		}
		return shmResources
	}
	port, ok := ports.take()
	if !ok {
		place.Withdraw()
		return shmResources
	}
	lane, err := c.Open(h.Geometry, l.Options)
	if err == nil && shm.Claim(lane).CompareAndSwap(claimPending, claimAccepted|uint32(port)) {
		c.Answer(shmAccepted.encode())
		place.Deliver(SHMConn{Lane: lane, Local: h.to, Remote: netip.AddrPortFrom(h.from, port), Closed: func() { ports.give(port) }})
		return shmAccepted
	}
	ports.give(port)
	place.Withdraw()
	switch {
	case err == nil:
		shm.Discard(lane) // the dialer has given up
	case errors.Is(err, shm.ErrBadFile):
		return shmMalformed
	}
	return shmResources
}
