//go:build !linux

package connect

import (
	"context"
	"errors"
	"net"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

var errNeedsLinux = reason.New(reason.Unsupported, "%w: it needs Linux (use the \"tcp\" network)", errors.ErrUnsupported)

func needLinux() (f Failures) {
	f.fill(errNeedsLinux)
	return f
}

// Dial connects as d does.
func Dial(ctx context.Context, s *Settings, d *net.Dialer, address string) (*Conn, error) {
	if s.required() {
		return nil, s.only(needLinux())
	}
	plain, err := d.DialContext(ctx, s.TCP, address)
	if err != nil {
		return nil, err
	}
	tcp, _ := plain.(*net.TCPConn)
	c := plainConn(tcp, s)
	c.Dialed, c.failures = true, needLinux()
	process.passedOver(c)
	return c, nil
}

// ListenPath refuses every network that has no TCP.
func ListenPath(s *Settings, _ Backlog, _ string) (l *Listener, isPath bool, err error) {
	return nil, s.required(), s.only(needLinux())
}

type fastLinks struct{}

func (l *Listener) addFastLinks() (Failures, error) {
	if l.required() {
		return needLinux(), l.only(needLinux())
	}
	return needLinux(), nil
}

func (l *Listener) closeFastLinks()              {}
func (l *Listener) adopt(tcp *net.TCPConn) *Conn { return plainConn(tcp, l.Settings) }

// RDMAPortTaken is never true, since there is no RDMA.
func (l *Listener) RDMAPortTaken() bool { return false }

// Failures says why the listener offers no fast link.
func (l *Listener) Failures() Failures { return l.first }

func makeRoom() bool { return false }

// A stream that never has a lane or a greeting makes no use of these.

func (s *socket) TryRead([]byte) (int, error)  { return 0, nil }
func (s *socket) Watch(func()) (func(), error) { return nil, errors.ErrUnsupported }
func (s *socket) Unacknowledged() int          { return 0 }
func (s *socket) Abort()                       {}

// CheckCores has nothing to check, since there are no pollers.
func (s *Settings) CheckCores() error { return nil }

// SyscallConn returns the socket's own.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return c.Socket.SyscallConn() }

// AwaitBytes never finds any, so nothing is spliced.
func AwaitBytes(syscall.Conn) (int64, error) { return 0, nil }
