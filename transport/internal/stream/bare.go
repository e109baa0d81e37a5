package stream

import (
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// NewBare returns a stream that has one lane for life and no socket to carry
// bytes, as the first release's connections and those on a socket path do. Its
// bytes start at the rings' present positions, with no cut. It calls closed,
// which may be nil, at the end of Close.
func NewBare(raw *link.Lane, t Terms, closed func()) (*Stream, *Lane) {
	socket := &noSocket{closed: closed}
	s := New(socket, raw.Ring/2, nil)
	t.Fixed = true
	socket.lane = s.newLane(raw, t)
	socket.lane.bare = true
	_, _ = s.attach(socket.lane) // a new stream refuses nothing
	return s, socket.lane
}

// noSocket stands in for the socket of a bare stream. A call reaches it only
// when the lane has no more to give or take, and gets what TCP would say then.
type noSocket struct {
	lane        *Lane
	closed      func()
	writeFailed atomic.Bool
}

// peer returns how the peer has ended, and the error if the link has failed.
func (n *noSocket) peer() (end link.End, failure error) {
	l := n.lane
	if l.use(func() { end = l.Peer() }) {
		return end, nil
	}
	if l.final&endReset == 0 {
		failure = l.lossError()
	}
	return l.final, failure
}

func (n *noSocket) Read([]byte) (int, error) {
	end, failure := n.peer()
	switch {
	case end&link.Finished != 0:
		return 0, io.EOF
	case failure != nil:
		return 0, failure
	}
	return 0, syscall.ECONNRESET
}

func (n *noSocket) TryRead(p []byte) (int, error) { return n.Read(p) }

// Write accepts one write to a peer that has closed, as TCP does. Programs rely
// on it: crypto/tls reports a failed goodbye as an error.
func (n *noSocket) Write(p []byte) (int, error) {
	end, failure := n.peer()
	first := len(p) == 0 && !n.writeFailed.Load() || !n.writeFailed.Swap(true)
	switch {
	case first && end&(endClose|link.Reset) == endClose && len(p) <= n.lane.Ring:
		return len(p), nil
	case failure != nil && end&link.Finished == 0:
		return 0, failure
	case first && end&link.Finished == 0:
		return 0, syscall.ECONNRESET
	}
	return 0, syscall.EPIPE
}

func (n *noSocket) WriteBuffers(v *net.Buffers) (int64, error) {
	var all []byte
	for _, b := range *v {
		all = append(all, b...)
	}
	written, err := n.Write(all)
	return int64(written), err
}

func (n *noSocket) Close() error {
	if n.closed != nil {
		n.closed()
	}
	return nil
}

func (*noSocket) CloseWrite() error                { return nil }
func (*noSocket) SetReadDeadline(time.Time) error  { return nil }
func (*noSocket) SetWriteDeadline(time.Time) error { return nil }
func (*noSocket) SetLinger(int) error              { return nil }
func (*noSocket) Plain() *net.TCPConn              { return nil }
func (*noSocket) Watch(func()) (func(), error)     { return func() {}, nil }
func (*noSocket) Unacknowledged() int              { return 0 }
func (*noSocket) GreetingDue() time.Duration       { return 0 }
func (*noSocket) Abort()                           {}
