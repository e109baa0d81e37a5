//go:build linux

package shm

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/mmap"
)

const patience = 30 * time.Second

var testGeometry = geometry{ring: MinRing, slot: 256}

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

func mapFile(t *testing.T, f *mmap.File) *segment {
	seg := must(mapSegment(f, testGeometry))
	t.Cleanup(func() { _ = seg.mapping.Close() })
	return seg
}

func testSegment(t *testing.T) *segment { return mapFile(t, testFile(t, testGeometry.fileSize())) }

// A server is a TCP listener, with or without shared memory beside it.
type server struct {
	address  netip.AddrPort
	name     string // of the rendezvous
	fd       int
	accepted chan *Conn
}

func (s *server) Admit(int) bool { return true }
func (s *server) Withdraw(int)   {}

func (s *server) Deliver(c *Conn, release func()) {
	release()
	s.accepted <- c
}

func plainServer(t *testing.T) *server {
	tcp := must(net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()}))
	t.Cleanup(func() { _ = tcp.Close() })
	s := &server{address: netip.MustParseAddrPort(tcp.Addr().String()), accepted: make(chan *Conn, 16)}
	check(t, must(tcp.SyscallConn()).Control(func(fd uintptr) { s.fd = int(fd) }))
	var st unix.Stat_t
	check(t, unix.Fstat(s.fd, &st))
	s.name = rendezvous(uint32(st.Ino))
	return s
}

func newServer(t *testing.T) *server {
	s := plainServer(t)
	l := must(Listen(s.fd, s.address, Options{}, s))
	t.Cleanup(func() { _ = l.Close() })
	return s
}

func (s *server) dial(t *testing.T) (Conn, error) {
	return Dial(t.Context(), loopback, s.address, 1, Options{})
}

// serves checks that an honest client's byte gets through.
func (s *server) serves(t *testing.T) {
	t.Helper()
	client, err := s.dial(t)
	check(t, err)
	defer client.Close()
	accepted := <-s.accepted
	defer accepted.Close()
	if accepted.Remote != client.Local {
		t.Fatalf("accepted %v in place of %v", accepted.Remote, client.Local)
	}
	must(client.Write([]byte{7}))
	check(t, accepted.SetReadDeadline(time.Now().Add(patience)))
	var b [1]byte
	if _, err := io.ReadFull(accepted, b[:]); err != nil || b[0] != 7 {
		t.Fatalf("read %v, %v", b, err)
	}
}

func (s *server) hello() hello { return hello{geometry: testGeometry, from: loopback, to: s.address} }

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
