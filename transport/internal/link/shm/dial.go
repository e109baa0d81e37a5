//go:build linux

package shm

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// A Conn is an established stream and the addresses that it goes by.
type Conn struct {
	*stream.Stream
	Local, Remote netip.AddrPort
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Dial connects to the listener that TCP would reach from a local address at
// another, on the given interface.
func Dial(ctx context.Context, from netip.Addr, to netip.AddrPort, ifindex int, o Options) (Conn, error) {
	target, err := hostnet.FindListener(from, to, ifindex)
	if errors.Is(err, hostnet.ErrNoListener) {
		return Conn{}, reason.New(reason.Peer, "%w: sock_diag knows no listener on %v (start the server; if it runs, load the tcp_diag module)", unix.ECONNREFUSED, to)
	}
	if err != nil {
		return Conn{}, err
	}
	sock, err := connect(ctx, rendezvous(target.Inode))
	if errors.Is(err, unix.ECONNREFUSED) {
		return Conn{}, reason.New(reason.Peer, "%w: the listener on %v offers no shared memory (create it with transport.Listen or transport.Wrap)", unix.ECONNREFUSED, to)
	}
	if err != nil {
		return Conn{}, err
	}
	if err := checkOwner(sock.fd, target.Owner); err != nil {
		return Conn{}, errors.Join(err, sock.file.Close())
	}
	return offer(ctx, sock, hello{from: from, to: to}, o)
}

// DialPath connects to the listener at a socket path, which the file system's
// permissions vouch for.
func DialPath(ctx context.Context, path string, o Options) (Conn, error) {
	if err := checkPath(path); err != nil {
		return Conn{}, err
	}
	sock, err := connect(ctx, path)
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
		return Conn{}, reason.New(reason.Peer, "%w (start a listener on that path, and share its directory)", err)
	}
	if err != nil {
		return Conn{}, err
	}
	return offer(ctx, sock, hello{from: loopback, to: netip.AddrPortFrom(loopback, 0)}, o)
}

func connect(ctx context.Context, name string) (socket, error) {
	fd, err := newSocket()
	if err != nil {
		return socket{}, err
	}
	// A full queue cannot be waited for without blocking a thread.
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: name}); err == nil {
			return adopt(fd)
		}
		if !errors.Is(err, unix.EAGAIN) {
			return socket{}, errors.Join(reason.Syscall("connect", err), unix.Close(fd))
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return socket{}, errors.Join(unanswered(ctx), unix.Close(fd))
		}
	}
}

func unanswered(ctx context.Context) error {
	return reason.New(reason.Timeout, "the listener did not answer: %w (it may be stopped or overloaded; see Options.HandshakeTimeout)", ctx.Err())
}

// unmappedUser is the id that this user namespace shows for every user it
// cannot name, or -1 if it can name them all.
var unmappedUser = sync.OnceValue(func() int {
	b, err := os.ReadFile("/proc/self/uid_map")
	if err != nil || strings.HasSuffix(strings.TrimSpace(string(b)), " 4294967295") {
		return -1
	}
	return hostnet.Sysctl("kernel/overflowuid", 65534)[0]
})

// checkOwner makes sure that the rendezvous, a name that anyone may take, is
// held by the user who owns the TCP socket.
func checkOwner(fd int, owner uint32) error {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return reason.Syscall("getsockopt", err)
	}
	if cred.Uid != owner {
		return reason.New(reason.Untrusted, "%w: user %d offers shared memory for a port of user %d (have one user create and serve the listening socket)",
			unix.EACCES, cred.Uid, owner)
	}
	if int(owner) == unmappedUser() {
		return reason.New(reason.Untrusted, "%w: the listener's user has no id in this user namespace (map it, or use a socket path)", unix.EACCES)
	}
	return nil
}

// offer creates the memory file and waits for the listener to claim it. It takes over sock.
func offer(ctx context.Context, sock socket, h hello, o Options) (Conn, error) {
	h.geometry = geometry{ring: DefaultRing, slot: ring.CursorsSize()}
	if o.RingSize != 0 {
		h.ring = max(o.RingSize, os.Getpagesize())
	}
	h.slot = min(h.slot, 512)
	file, err := mmap.NewFile("ringlane", h.fileSize())
	if err != nil {
		return Conn{}, errors.Join(err, sock.file.Close())
	}
	defer file.Close()
	seg, err := mapSegment(file, h.geometry)
	if err != nil {
		return Conn{}, errors.Join(err, sock.file.Close())
	}
	// All that can fail here comes first: once claimed, the connection exists.
	s, err := open(seg, dialer, sock, o)
	if err != nil {
		return Conn{}, errors.Join(err, sock.file.Close(), seg.mapping.Close())
	}
	// A listener that has refused already may have hung up; its answer says why.
	sendErr := unix.Sendmsg(sock.fd, h.encode(), unix.UnixRights(file.Fd()), nil, unix.MSG_NOSIGNAL)
	if sendErr != nil && !errors.Is(sendErr, unix.EPIPE) {
		return Conn{}, errors.Join(reason.Syscall("sendmsg", sendErr), s.Close())
	}
	answer := awaitAnswer(ctx, sock)
	if !seg.claim().CompareAndSwap(claimPending, claimAbandoned) {
		if claim := seg.claim().Load(); claim&^0xffff == claimAccepted {
			return Conn{Stream: s, Local: netip.AddrPortFrom(h.from, uint16(claim)), Remote: h.to}, nil
		}
	}
	_ = s.Close()
	if len(answer) == 0 && ctx.Err() != nil {
		return Conn{}, unanswered(ctx)
	}
	return Conn{}, refusal(answer)
}

// awaitAnswer returns the listener's answer, or nothing. It may leave the
// socket's deadline set, which costs the first sleep one needless wake-up.
func awaitAnswer(ctx context.Context, sock socket) []byte {
	defer context.AfterFunc(ctx, func() { _ = sock.file.SetReadDeadline(longAgo) })()
	answer := make([]byte, answerSize)
	n, _ := sock.file.Read(answer)
	return answer[:n]
}
