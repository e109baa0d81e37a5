//go:build linux

package legacy

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
)

const patience = 30 * time.Second

var testGeometry = shm.Geometry{Ring: shm.MinRing, Slot: 256}

func TestMain(m *testing.M) { proctest.Main(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testFile(t *testing.T, size int) *mmap.File {
	f := must(mmap.NewFile("test", size))
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// A server is a TCP listener, with or without shared memory beside it.
type server struct {
	address  netip.AddrPort
	name     string // of the rendezvous
	fd       int
	inode    uint32
	accepted chan SHMConn
}

func (s *server) Withdraw() {}

func (s *server) Deliver(c SHMConn) {
	c.Closed()
	s.accepted <- c
}

func plainServer(t *testing.T) *server {
	tcp := must(net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()}))
	t.Cleanup(func() { _ = tcp.Close() })
	s := &server{address: netip.MustParseAddrPort(tcp.Addr().String()), accepted: make(chan SHMConn, 16)}
	check(t, must(tcp.SyscallConn()).Control(func(fd uintptr) { s.fd = int(fd) }))
	var st unix.Stat_t
	check(t, unix.Fstat(s.fd, &st))
	s.inode = uint32(st.Ino)
	s.name = shmName(s.inode)
	return s
}

func newServer(t *testing.T) *server {
	s := plainServer(t)
	l := ListenSHM(s.inode, s.address, SHMConfig{Admit: func(int) (Admission, error) { return s, nil }})
	t.Cleanup(func() { _ = l.Close() })
	return s
}

func (s *server) dial(ctx context.Context) (SHMConn, error) {
	return must(FindLocal(loopback, s.address, 1)).Dial(ctx, testGeometry, link.Options{})
}

// serves checks that an honest client's byte gets through.
func (s *server) serves(t *testing.T) {
	t.Helper()
	client, err := s.dial(t.Context())
	check(t, err)
	defer shm.Discard(client.Lane)
	accepted := <-s.accepted
	defer shm.Discard(accepted.Lane)
	if accepted.Remote != client.Local {
		t.Fatalf("accepted %v in place of %v", accepted.Remote, client.Local)
	}
	must(client.Send.Write([]byte{7}))
	if b, err := accepted.Receive.Peek(1); err != nil || b[0] != 7 {
		t.Fatalf("read %v, %v", b, err)
	}
}

func (s *server) hello() shmHello {
	return shmHello{Geometry: testGeometry, from: loopback, to: s.address}
}

// connect opens the rendezvous by hand, and sends any bytes and descriptors.
func (s *server) connect(t *testing.T, b []byte, fds ...int) *net.UnixConn {
	c := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: s.name}))
	t.Cleanup(func() { _ = c.Close() })
	check(t, c.SetDeadline(time.Now().Add(patience)))
	if len(b) > 0 {
		var rights []byte
		if len(fds) > 0 {
			rights = unix.UnixRights(fds...)
		}
		_, _, err := c.WriteMsgUnix(b, rights, nil)
		check(t, err)
	}
	return c
}
