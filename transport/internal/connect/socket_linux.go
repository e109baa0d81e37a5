package connect

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/watch"
)

func (s *socket) TryRead(p []byte) (n int, err error) {
	if closed := s.raw.Control(func(fd uintptr) { n, err = receiveNow(fd, p, 0) }); closed != nil {
		return 0, closed
	}
	return n, err
}

func (s *socket) Watch(f func()) (stop func(), err error) {
	w, err := watch.Start(s.raw, watch.Data, func(bool) { f() })
	return w.Stop, err
}

func (s *socket) Unacknowledged() (n int) {
	_ = s.raw.Control(func(fd uintptr) {
		// The queue of a connection that has been reset is never acknowledged.
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.State != unix.BPF_TCP_CLOSE {
			n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
		}
	})
	return n
}

func (s *socket) Abort() { _ = s.raw.Control(disconnect) }

// hungUp reports whether the peer has closed its sending half, or the connection has failed.
func (s *socket) hungUp() bool {
	_, hungUp := watch.State(s.raw)
	return hungUp
}

// roundTrip returns the kernel's estimate of the connection's round-trip time.
func (s *socket) roundTrip() (rtt time.Duration) {
	_ = s.raw.Control(func(fd uintptr) {
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			rtt = time.Duration(info.Rtt) * time.Microsecond
		}
	})
	return rtt
}
