package transport

import (
	"os"
	"sync"
	"time"
)

// An acceptQueue holds the connections that every link has finished setting
// up, until Accept takes them.
type acceptQueue struct {
	backlog int
	budget  int // bytes of rings

	mu       sync.Mutex
	arrival  sync.Cond // for Accept
	demand   sync.Cond // for the goroutine that accepts TCP
	ready    []*endpoint
	readyTCP int   // how many of those are on tcp
	admitted int   // places held by handshakes
	charged  int   // bytes of rings, of handshakes and of ready connections
	waiting  int   // blocked Accepts
	expected int   // TCP connections that handshakes wait for
	failure  error // of the last TCP accept, for one waiting Accept
	closed   error
	deadline time.Time
	timer    *time.Timer
}

func newAcceptQueue(backlog, budget int) *acceptQueue {
	q := &acceptQueue{backlog: backlog, budget: budget}
	q.arrival.L, q.demand.L = &q.mu, &q.mu
	return q
}

// admit holds a place, and the size of its rings, for a handshake, which must end with withdraw.
func (q *acceptQueue) admit(size int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed != nil || len(q.ready)-q.readyTCP+q.admitted >= q.backlog || q.charged+size > q.budget {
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

func (q *acceptQueue) push(e *endpoint) {
	q.mu.Lock()
	open := q.closed == nil
	if open {
		q.ready = append(q.ready, e)
		q.charged += e.ringBytes()
		if e.link == LinkTCP {
			q.readyTCP++
		}
		q.arrival.Signal()
	}
	q.mu.Unlock()
	if !open {
		e.reset()
	}
}

func (q *acceptQueue) pop() (*endpoint, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting++
	defer func() { q.waiting-- }()
	for {
		switch {
		case q.closed != nil:
			return nil, q.closed
		case !q.deadline.IsZero() && time.Until(q.deadline) <= 0:
			return nil, os.ErrDeadlineExceeded
		case len(q.ready) > 0:
			e := q.ready[0]
			q.ready[0], q.ready = nil, q.ready[1:]
			q.charged -= e.ringBytes()
			if e.link == LinkTCP {
				q.readyTCP--
			}
			q.demand.Signal()
			return e, nil
		case q.failure != nil:
			err := q.failure
			q.failure = nil
			q.demand.Signal()
			return nil, err
		}
		q.demand.Signal()
		q.arrival.Wait()
	}
}

// fail passes an error to a waiting Accept, and reports whether there was one.
func (q *acceptQueue) fail(err error) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting == 0 || q.failure != nil {
		return false
	}
	q.failure = err
	q.arrival.Signal()
	return true
}

// expect changes the number of TCP connections that are wanted without an Accept.
func (q *acceptQueue) expect(delta int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.expected += delta
	q.demand.Signal()
}

// awaitDemand waits until a TCP connection is wanted. It returns false once closed.
func (q *acceptQueue) awaitDemand() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.closed == nil {
		// With none of TCP's in the queue one is always wanted, so that a flood
		// on a fast link cannot starve it.
		if q.failure == nil && q.readyTCP < max(q.waiting, 1) || q.expected > 0 && q.readyTCP < q.backlog {
			return true
		}
		q.demand.Wait()
	}
	return false
}

func (q *acceptQueue) setDeadline(t time.Time) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed != nil {
		return q.closed
	}
	q.stopTimer()
	if q.deadline = t; !t.IsZero() {
		// The timer runs on the monotonic clock, so the deadline must too.
		left := time.Until(t)
		q.deadline = time.Now().Add(left)
		q.timer = time.AfterFunc(left, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.arrival.Broadcast()
		})
	}
	return nil
}

func (q *acceptQueue) stopTimer() {
	if q.timer != nil {
		q.timer.Stop()
	}
}

// close fails every Accept with err, and returns the connections left over.
func (q *acceptQueue) close(err error) []*endpoint {
	q.mu.Lock()
	defer q.mu.Unlock()
	left := q.ready
	q.ready, q.closed = nil, err
	q.stopTimer()
	q.arrival.Broadcast()
	q.demand.Broadcast()
	return left
}
