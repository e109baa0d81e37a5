package connect

import (
	"net"
	"syscall"
	"time"
)

// A socket is a plain TCP connection as a [stream.Socket]. The sockets of
// dialers and acceptors build on it.
type socket struct {
	*net.TCPConn
	raw syscall.RawConn
}

func newSocket(c *net.TCPConn) socket {
	raw, _ := c.SyscallConn() // fails only for a zero TCPConn
	return socket{TCPConn: c, raw: raw}
}

func (s *socket) WriteBuffers(v *net.Buffers) (int64, error) { return v.WriteTo(s.TCPConn) }

func (s *socket) Plain() *net.TCPConn { return s.TCPConn }

func (s *socket) GreetingDue() time.Duration { return 0 }
