package transfer

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"
)

// streamWindow is the most bytes that requests in the stream may have in flight.
// What a cancelled batch has asked for still has to cross.
const streamWindow = 32 << 20

// streamState is what waits for the stream, or for its answers. The peer's mu guards it.
type streamState struct {
	output sync.Cond // wakes the writer

	calls   fifo[*call]
	jobs    fifo[*job]
	sent    fifo[request] // awaiting their replies
	bytes   int64         // in those
	replies fifo[reply]   // and revocations
	owed    int           // of those, the replies
}

// A request is a call, or else a piece of a job.
type request struct {
	call  *call
	job   *job // nil once it has been aborted
	need  Access
	piece Range
}

// A reply is a frame for the peer. If it has a region, the body is read from there as it is sent.
type reply struct {
	header header
	body   []byte
	region *Region
}

// A call is a request that moves no data.
type call struct {
	header header
	remote *remote // for a kindAttach to complete
	done   chan struct{}
	body   []byte
	err    error
}

// request queues a call. It needs mu.
func (p *Peer) request(h header, r *remote) *call {
	c := &call{header: h, remote: r, done: make(chan struct{})}
	p.stream.calls.push(c)
	p.stream.output.Signal()
	return c
}

func (p *Peer) await(ctx context.Context, c *call) error {
	select {
	case <-c.done:
		return c.err
	case <-ctx.Done():
		return ctx.Err()
	case <-p.life.Done():
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.failure()
	}
}

func (p *Peer) streamJob(j *job) {
	p.stream.jobs.push(j)
	p.stream.output.Signal()
}

// disownRequests stops a job from waiting for the replies to its pieces.
func (p *Peer) disownRequests(j *job) {
	for i, q := range p.stream.sent.all() {
		if q.job == j {
			p.stream.sent.all()[i].job = nil
			if j.pending--; q.need == RemoteWrite {
				p.unsettled.Add(1)
			}
		}
	}
}

// A valve lets others interrupt a Read or Write of the connection that has been
// given a region's memory. It could otherwise keep that memory for as long as the
// peer cared to stall.
//
// The caller opens the valve before it checks that it may use the memory. So
// whoever forbids that, and then trips the valve, is either seen or interrupts it.
type valve struct {
	setDeadline func(time.Time) error

	mu              sync.Mutex
	isOpen, tripped bool
}

func (v *valve) open() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.isOpen = true
}

func (v *valve) trip() {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.isOpen && !v.tripped {
		v.tripped = true
		_ = v.setDeadline(time.Unix(1, 0)) // it fails only on a closed connection, whose calls end anyway
	}
}

// close takes the call's error, and returns it unless a trip caused it.
func (v *valve) close(err error) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.tripped {
		_ = v.setDeadline(time.Time{}) // likewise
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = nil
		}
	}
	v.isOpen, v.tripped = false, false
	return err
}
