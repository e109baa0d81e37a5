package connect

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// keptMoves is how many of its latest moves a connection remembers.
const keptMoves = 16

// A Conn is a stream, its addresses and the story of its links.
type Conn struct {
	*stream.Stream
	Local, Remote *net.TCPAddr
	// Socket is nil if the connection has no TCP socket.
	Socket *net.TCPConn
	Dialed bool
	Opened time.Time

	role       role // nil if the link can never change
	closed     atomic.Bool
	queuedSize int // what it counts against a backlog while it waits for Accept

	mu        sync.Mutex
	failures  Failures
	lane      *stream.Lane // the newest
	moves     []Move
	unordered []Move
	account   account
}

// A role is what gets a connection its lanes: a dialer or an acceptor.
type role interface {
	// settle waits for a lane that is being set up.
	settle()
	// ownSocket comes before the program sets options on the socket.
	ownSocket()
	// closing comes before the stream is closed, and closed after.
	closing()
	closed()
}

// A Move is one change of link.
type Move struct {
	Time     time.Time
	From, To link.Kind
	Reason   reason.Kind
	Err      error // nil for a move onto a lane
}

func newConn(socket *net.TCPConn) *Conn {
	c := &Conn{Socket: socket, Opened: time.Now()}
	c.Local, _ = socket.LocalAddr().(*net.TCPAddr)
	c.Remote, _ = socket.RemoteAddr().(*net.TCPAddr)
	return c
}

// plainConn returns a connection that stays on its socket.
func plainConn(tcp *net.TCPConn, s *Settings) *Conn {
	c := newConn(tcp)
	c.Stream = stream.New(new(newSocket(tcp)), s.maxLoan(), nil)
	return c
}

// Settle waits, within the handshake timeout, for a lane that is being set up.
func (c *Conn) Settle() {
	if c.role != nil && !c.closed.Load() {
		c.role.settle()
	}
}

// OwnSocket must come before the program sets options on the socket.
func (c *Conn) OwnSocket() {
	if c.role != nil {
		c.role.ownSocket()
	}
}

func (c *Conn) hasTraffic() bool {
	counts := c.Counts()
	return counts.Read+counts.Written > 0
}

// IsClosed reports whether Close has been called.
func (c *Conn) IsClosed() bool { return c.closed.Load() }

// Close closes the stream, and takes the connection off the process's list.
func (c *Conn) Close() error {
	if c.closed.Swap(true) {
		return net.ErrClosed
	}
	if c.role != nil {
		c.role.closing()
	}
	err := c.Stream.Close()
	if c.role != nil {
		c.role.closed()
	}
	process.remove(c)
	return err
}

// reset ends a connection that no user will see.
func (c *Conn) reset() {
	_ = c.SetLinger(0)
	_ = c.Close()
}

// Failures says why the connection is not on each link that is faster than its own.
func (c *Conn) Failures() Failures {
	kind := c.Link()
	c.mu.Lock()
	defer c.mu.Unlock()
	f := c.failures
	switch kind {
	case link.SHM:
		return Failures{}
	case link.RDMA:
		f[link.RDMA] = nil
	}
	return f
}

var (
	errNotAsked  = reason.New(reason.Peer, "the dialer has not asked for it (its Conn.Fallback says why)")
	errNotMarked = reason.New(reason.Peer, "the dialer was not greeted: it is a plain TCP client, has no fast link to this host, or is behind a proxy; or this listener offers none")
)

// Explain is Failures with a reason for every faster link, also on an accepted connection.
func (c *Conn) Explain() Failures {
	f, why := c.Failures(), errNotAsked
	if c.role == nil {
		why = errNotMarked
	}
	if !c.Dialed && c.Link() == link.TCP {
		f.fill(why)
	}
	return f
}

func (c *Conn) setFailures(f Failures) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failures = f
}

// Moves returns the connection's latest changes of link, oldest first.
func (c *Conn) Moves() []Move {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.moves)
}

// MoveCount returns how many changes of link the connection has made, and the reason for the last.
func (c *Conn) MoveCount() (total uint64, last reason.Kind) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.moves) > 0 {
		last = c.moves[len(c.moves)-1].Reason
	}
	return c.account.moves, last
}

// Lane returns the connection's lane if that is up, and otherwise nil.
func (c *Conn) Lane() *stream.Lane {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lane == nil || !c.lane.Up() {
		return nil
	}
	return c.lane
}

// lost records that the stream has left a lane.
func (c *Conn) lost(kind link.Kind, cause error) {
	c.mu.Lock()
	c.failures[kind] = cause
	c.mu.Unlock()
	why := reason.KindOf(cause)
	if why != reason.Evicted && why != reason.Stopped {
		why = reason.Failed
	}
	c.moved(Move{From: kind, To: link.TCP, Reason: why, Err: cause})
}

// moved records a move. A lane can be lost just before its arrival is recorded,
// so a move that does not start where the last one ended waits for its turn.
func (c *Conn) moved(m Move) {
	c.mu.Lock()
	var made []Move
	for c.unordered = append(c.unordered, m); ; {
		next := slices.IndexFunc(c.unordered, func(m Move) bool { return m.From == c.account.link })
		if next < 0 {
			break
		}
		m = c.unordered[next]
		m.Time, c.unordered = time.Now(), slices.Delete(c.unordered, next, next+1)
		c.moves = append(c.moves[max(len(c.moves)+1-keptMoves, 0):], m)
		c.account.move(m, c.Counts())
		made = append(made, m)
	}
	c.mu.Unlock()
	for _, m := range made {
		process.moved(c, m)
	}
}

// ErrNotPlain means that the socket's bytes are not, or may not stay, the stream's.
var ErrNotPlain = fmt.Errorf("%w: the connection's bytes may bypass its socket (use Write, or keep it on TCP with Options.Links)", errors.ErrUnsupported)
