package connect

import (
	"net"
	"os"
	"sync"
	"time"
)

// An acceptQueue holds the connections that were set up without an Accept, and
// lets one goroutine at a time wait at the listening socket.
type acceptQueue struct {
	limit      Backlog
	socket     *net.TCPListener
	startAhead func() // starts a goroutine that calls takeTurnAhead
	done       chan struct{}

	mu       sync.Mutex
	changed  sync.Cond // for Accept
	wanted   sync.Cond // for the goroutine that accepts ahead
	ready    []*Conn
	admitted int // places held by handshakes
	charged  int // bytes of rings, of handshakes and of ready connections
	waiting  int // Accepts that are blocked here
	expected int
	turn     turn
	ahead    bool  // the goroutine is running
	accepted bool  // Accept has been called
	failure  error // of accepting ahead, for the next Accept
	closed   bool
	deadline time.Time
	timer    *time.Timer
}

// A turn says who is waiting at the socket.
type turn uint8

const (
	nobodysTurn turn = iota
	acceptsTurn
	aheadsTurn
)

func newAcceptQueue(limit Backlog, socket *net.TCPListener, startAhead func()) *acceptQueue {
	q := &acceptQueue{limit: limit, socket: socket, startAhead: startAhead, done: make(chan struct{})}
	q.changed.L, q.wanted.L = &q.mu, &q.mu
	return q
}

// admit holds a place, and the size of its rings, for a handshake, which must end with withdraw.
func (q *acceptQueue) admit(size int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || len(q.ready)+q.admitted >= q.limit.Conns || q.charged+max(size, 1) > q.limit.Bytes {
		return false
	}
	q.admitted++
	q.charged += size
	return true
}

func (q *acceptQueue) withdraw(size int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.admitted--
	q.charged -= size
}

func (q *acceptQueue) push(c *Conn) {
	c.queuedSize = 2 * c.Route().Ring
	q.mu.Lock()
	open := !q.closed
	if open {
		q.ready = append(q.ready, c)
		q.charged += c.queuedSize
		q.changed.Signal()
		q.interrupt(acceptsTurn)
	}
	q.mu.Unlock()
	if !open {
		c.reset()
	}
}

// fail passes an error to the next Accept. It may have cost a client its connection.
func (q *acceptQueue) fail(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.failure = err
	q.changed.Signal()
}

// interrupt ends the wait at the socket, if it is that party's turn.
func (q *acceptQueue) interrupt(t turn) {
	if q.turn == t {
		_ = q.socket.SetDeadline(time.Unix(1, 0)) // a closed socket ends it too
	}
}

// popOrTakeTurn waits for a ready connection. If it returns neither that nor an
// error, the caller has the turn at the socket.
func (q *acceptQueue) popOrTakeTurn() (*Conn, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.accepted = true
	for {
		switch {
		case q.closed:
			return nil, net.ErrClosed
		case !q.deadline.IsZero() && time.Until(q.deadline) <= 0:
			return nil, os.ErrDeadlineExceeded
		case len(q.ready) > 0:
			c := q.ready[0]
			q.ready[0], q.ready = nil, q.ready[1:]
			q.charged -= c.queuedSize
			q.changed.Signal() // the turn may be free for another Accept
			q.wanted.Signal()
			return c, nil
		case q.failure != nil:
			err := q.failure
			q.failure = nil
			return nil, err
		case q.turn == nobodysTurn && q.socket != nil:
			q.beginTurn(acceptsTurn)
			return nil, nil
		}
		q.waiting++
		q.changed.Wait()
		q.waiting--
		q.wanted.Signal()
	}
}

func (q *acceptQueue) beginTurn(t turn) {
	q.turn = t
	_ = q.socket.SetDeadline(time.Time{}) // accept reports a closed socket
}

func (q *acceptQueue) endTurn() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.turn = nobodysTurn
	q.changed.Signal()
	q.wanted.Signal()
}

// expect changes the number of parties that need a connection taken from the
// kernel without an Accept.
func (q *acceptQueue) expect(delta int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch q.expected += delta; {
	case q.expected == 0:
		q.interrupt(aheadsTurn)
		q.wanted.Signal()
	case !q.ahead && !q.closed:
		q.ahead = true
		q.startAhead()
	}
}

// takeTurnAhead waits for the turn at the socket. It returns false once nothing is expected.
func (q *acceptQueue) takeTurnAhead() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.expected > 0 && !q.closed {
		// One more than fits is taken, so that its dialer is refused and does not wait.
		if q.turn == nobodysTurn && q.waiting == 0 && len(q.ready) <= q.limit.Conns {
			q.beginTurn(aheadsTurn)
			return true
		}
		q.wanted.Wait()
	}
	q.ahead = false
	return false
}

// isAccepting reports whether someone is waiting at the socket.
func (q *acceptQueue) isAccepting() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.turn != nobodysTurn || q.expected > 0
}

func (q *acceptQueue) hasAccepted() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.accepted
}

func (q *acceptQueue) setDeadline(t time.Time) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return net.ErrClosed
	}
	q.stopTimer()
	if q.deadline = t; !t.IsZero() {
		// The timer runs on the monotonic clock, so the deadline must too.
		left := time.Until(t)
		q.deadline = time.Now().Add(left)
		q.timer = time.AfterFunc(left, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.changed.Broadcast()
			q.wanted.Signal()
			q.interrupt(acceptsTurn)
		})
	}
	return nil
}

func (q *acceptQueue) stopTimer() {
	if q.timer != nil {
		q.timer.Stop()
	}
}

// close fails every Accept, and returns the connections left over.
func (q *acceptQueue) close() []*Conn {
	q.mu.Lock()
	defer q.mu.Unlock()
	left := q.ready
	q.ready, q.closed = nil, true
	close(q.done)
	q.stopTimer()
	q.changed.Broadcast()
	q.wanted.Broadcast()
	return left
}
