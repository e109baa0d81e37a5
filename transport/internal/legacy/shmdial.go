//go:build linux

package legacy

import (
	"context"
	"errors"
	"net/netip"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// An SHMConn is a lane and the addresses that its connection goes by.
type SHMConn struct {
	*link.Lane
	Local, Remote netip.AddrPort
	// Closed, which may be nil, must be called when the connection is closed.
	Closed func()
}

// The claim settles a dial that times out just as it is accepted: each end
// changes it from pending, and only one can.
const (
	claimPending   = 0
	claimAbandoned = 1
	claimAccepted  = 1 << 16 // plus the dialer's port
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// IsPath reports whether an address names a socket file or an abstract socket
// rather than a host and port.
func IsPath(address string) bool {
	return strings.Contains(address, "/") || strings.HasPrefix(address, "@")
}

func checkPath(path string) error {
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return reason.New(reason.Unsupported, "the socket path is %d bytes long: %w (use at most %d)", len(path), unix.EINVAL, limit)
	}
	return nil
}

// shmName returns the abstract name that belongs to a listening TCP socket.
func shmName(inode uint32) string { return "@ringlane/" + strconv.FormatUint(uint64(inode), 10) }

// greeterName returns the name that a listener holds as well if it greets its dialers.
func greeterName(inode uint32) string { return shmName(inode) + "/greets" }

// A Release is the kind of a local listener.
type Release int

// The releases.
const (
	Plain   Release = iota // it offers no shared memory
	First                  // it takes only this package's handshake
	Greeter                // it greets marked dialers
)

// A Local is a listening TCP socket on this host.
type Local struct {
	Release Release
	from    netip.Addr
	to      netip.AddrPort
	socket  hostnet.Listener
}

// FindLocal finds the listener that TCP would reach from a local address at
// another, on the given interface. It needs no answer from the listener's process.
func FindLocal(from netip.Addr, to netip.AddrPort, ifindex int) (Local, error) {
	socket, err := hostnet.FindListener(from, to, ifindex)
	if errors.Is(err, hostnet.ErrNoListener) {
		return Local{}, reason.New(reason.Peer, "%w: sock_diag knows no listener on %v (start the server; if it runs, load the tcp_diag module)", unix.ECONNREFUSED, to)
	}
	l := Local{from: from, to: to, socket: socket}
	switch {
	case err != nil:
	case isHeld(greeterName(socket.Inode), unix.SOCK_DGRAM):
		l.Release = Greeter
	case isHeld(shmName(socket.Inode), unix.SOCK_STREAM):
		l.Release = First
	}
	return l, err
}

func isHeld(name string, kind int) bool {
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	err = unix.Connect(fd, &unix.SockaddrUnix{Name: name})
	return err == nil || errors.Is(err, unix.EAGAIN)
}

// Dial connects to the listener by shared memory.
func (l Local) Dial(ctx context.Context, g shm.Geometry, o link.Options) (SHMConn, error) {
	sock, err := shm.Connect(ctx, shmName(l.socket.Inode))
	if errors.Is(err, unix.ECONNREFUSED) {
		return SHMConn{}, reason.New(reason.Peer, "%w: the listener on %v offers no shared memory (create it with transport.Listen or transport.Wrap)", unix.ECONNREFUSED, l.to)
	}
	if err != nil {
		return SHMConn{}, err
	}
	if err := checkOwner(sock, l.socket.Owner); err != nil {
		sock.Close()
		return SHMConn{}, err
	}
	return offerSHM(ctx, sock, shmHello{Geometry: g, from: l.from, to: l.to}, o)
}

// DialPath connects to the listener at a socket path, which the file system's
// permissions vouch for.
func DialPath(ctx context.Context, path string, g shm.Geometry, o link.Options) (SHMConn, error) {
	if err := checkPath(path); err != nil {
		return SHMConn{}, err
	}
	sock, err := shm.ConnectPath(ctx, path)
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
		return SHMConn{}, reason.New(reason.Peer, "%w (start a listener on that path, and share its directory)", err)
	}
	if err != nil {
		return SHMConn{}, err
	}
	return offerSHM(ctx, sock, shmHello{Geometry: g, from: loopback, to: netip.AddrPortFrom(loopback, 0)}, o)
}

// unmappedUser is the id that this user namespace shows for every user it
// cannot name, or -1 if it can name them all.
var unmappedUser = sync.OnceValue(func() int {
	if hostnet.NamesEveryUser() {
		return -1
	}
	return hostnet.Sysctl("kernel/overflowuid", 65534)[0]
})

// checkOwner makes sure that the abstract name, which anyone may take, is held
// by the user who owns the TCP socket.
func checkOwner(sock *shm.Socket, owner uint32) error {
	user, err := sock.PeerUser()
	switch {
	case err != nil:
		return err
	case user != owner:
		return reason.New(reason.Untrusted, "%w: user %d offers shared memory for a port of user %d (upgrade the listener, or have one user create and serve its socket)",
			unix.EACCES, user, owner)
	case int(owner) == unmappedUser():
		return reason.New(reason.Untrusted, "%w: the listener runs as user %d, which stands for every user that this namespace cannot name (upgrade it, or give it another uid)",
			unix.EACCES, owner)
	}
	return nil
}

// offerSHM creates the memory file and waits for the listener to claim it. It takes over sock.
func offerSHM(ctx context.Context, sock *shm.Socket, h shmHello, o link.Options) (SHMConn, error) {
	// All that can fail here comes first: once claimed, the connection exists.
	l, file, err := shm.Offer(sock, h.Geometry, o)
	if err != nil {
		return SHMConn{}, err
	}
	defer file.Close()
	answer, err := sock.Ask(ctx, h.encode(), file, shmAnswerSize)
	if !shm.Claim(l).CompareAndSwap(claimPending, claimAbandoned) {
		if claim := shm.Claim(l).Load(); claim&^0xffff == claimAccepted {
			return SHMConn{Lane: l, Local: netip.AddrPortFrom(h.from, uint16(claim)), Remote: h.to}, nil
		}
	}
	shm.Discard(l)
	switch {
	case err != nil:
		return SHMConn{}, err
	case len(answer) == 0 && ctx.Err() != nil:
		return SHMConn{}, shm.Unanswered(ctx)
	}
	return SHMConn{}, shmRefusal(answer)
}
