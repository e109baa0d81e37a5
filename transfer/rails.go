package transfer

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/side"
)

const (
	// railPiece is the most that one RDMA request moves, and so the unit of striping.
	railPiece = 256 << 10
	// railWindow is the most bytes in flight on a rail. It covers 80 µs at 400 Gb/s,
	// and a cancelled batch waits for no more than this.
	railWindow = 4 << 20
	// cancelGrace is how long a rail that holds a cancelled batch may complete
	// nothing. A request cannot be withdrawn, so the rail is then destroyed.
	cancelGrace = 250 * time.Millisecond
)

// A rail is a queue pair to the peer, with what is in flight on it. Its peer's mu guards it.
type rail struct {
	*side.Rail
	path   side.Path
	flight fifo[railRequest]
	bytes  int64  // in flight
	moved  uint64 // in all
	active bool   // it has completed something since the watchdog last looked
}

// A railRequest is a piece of a job, or a flush if the piece is empty.
type railRequest struct {
	job   *job
	piece Range
}

// A route is how one rail reaches both regions of a job.
type route struct {
	rail          *rail
	local, remote side.Key
	used          bool
}

// pinLocal registers a region with the rails' cards, if that is still to do.
// It needs mu, and lets go of it meanwhile.
func (p *Peer) pinLocal(local *Region) {
	for _, r := range p.channels.rails {
		if _, ok := local.memory.Pinned(r.Card, false); !ok {
			p.mu.Unlock()
			_, err := local.memory.Pin(r.Card, 0)
			if p.mu.Lock(); err != nil {
				p.why = err
			}
		}
	}
}

// routes appends the ways in which the rails can carry a job.
func (p *Peer) routes(routes []route, j *job) []route {
	if len(p.channels.rails) == 0 {
		return routes
	}
	remote := p.remotes[j.token]
	if remote == nil {
		return routes
	}
	for _, r := range p.channels.rails {
		remoteKey, granted := remote.key(r.ID)
		if localKey, pinned := j.local.memory.Pinned(r.Card, j.need == RemoteRead); granted && pinned {
			routes = append(routes, route{rail: r, local: localKey, remote: remoteKey})
		}
	}
	return routes
}

func (p *Peer) reachable(j *job) bool {
	var room [4]route
	return len(p.routes(room[:0], j)) > 0
}

func (p *Peer) railEvent() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tend()
}

// tend takes the rails' completions and posts what fits. Unless a caller is
// polling, it asks for an event if anything depends on the next completion.
func (p *Peer) tend() {
	for again := true; again; {
		for _, r := range p.channels.rails {
			p.reap(r)
		}
		for p.railJobs.len() > 0 && p.unsettled.Load() == 0 {
			j := *p.railJobs.front()
			before := j.onRails
			reachable := p.stripe(j)
			if reachable && j.onRails == before { // the rails are full
				break
			}
			p.railJobs.pop()
			if j.queued = j.hasPieces(); !reachable {
				p.streamJob(j)
			} else if j.queued { // jobs take turns, so a large one does not hold up small ones
				p.railJobs.push(j)
			}
		}
		needed := !p.spin.polling.Load() && (p.urgent > 0 || p.railJobs.len() > 0)
		again = false
		for _, r := range p.channels.rails {
			if r.Post(); needed && r.flight.len() > 0 && r.Arm() {
				again = true
			}
		}
	}
}

func (p *Peer) reap(r *rail) {
	n, err := r.Poll()
	for range n {
		done := r.flight.pop()
		r.bytes, r.moved, r.active = r.bytes-done.piece.Length, r.moved+uint64(done.piece.Length), true
		done.job.onRails--
		p.complete(done.job)
	}
	if err != nil {
		p.dropRail(r, err)
	}
}

// stripe gives each piece of a job to the rail with the least in flight, so that
// faster cards carry more, while there is room. It returns false if no rail reaches the job's regions.
func (p *Peer) stripe(j *job) bool {
	var room [side.MaxRails]route
	routes := p.routes(room[:0], j)
	for len(routes) > 0 && j.hasPieces() {
		best := p.leastLoaded(routes)
		if best == nil {
			break
		}
		r, piece := best.rail, j.cut(railPiece)
		local, remote := best.local.Add(piece.Local), best.remote.Add(piece.Remote)
		if j.need == RemoteWrite {
			r.Write(local, remote, int(piece.Length))
		} else {
			r.Read(local, remote, int(piece.Length))
		}
		r.flight.push(railRequest{j, piece})
		r.bytes += piece.Length
		j.onRails++
		best.used = true
	}
	// The notice takes another path, so the writes must be in the peer's memory first.
	for _, route := range routes {
		if route.used && j.hasNotice && j.need == RemoteWrite {
			route.rail.Flush()
			route.rail.flight.push(railRequest{job: j})
			j.pending++
			j.onRails++
		}
	}
	return len(routes) > 0
}

func (p *Peer) leastLoaded(routes []route) (best *route) {
	p.channels.turn = (p.channels.turn + 1) % len(routes)
	for i := range routes {
		c := &routes[(p.channels.turn+i)%len(routes)]
		// One slot stays free for a flush.
		if c.rail.Room() > 1 && c.rail.bytes < railWindow && (best == nil || c.rail.bytes < best.rail.bytes) {
			best = c
		}
	}
	return best
}

// dropRail gives up a rail, and sends its pieces again once it is destroyed.
//
// Writes that it has sent may still be on their way. So the peer is told to destroy
// its end too, and until it has, all requests queue behind that one in the stream.
func (p *Peer) dropRail(r *rail, cause error) {
	p.channels.rails = slices.DeleteFunc(slices.Clone(p.channels.rails), func(other *rail) bool { return other == r })
	p.stats.Devices[r.Card.Name] += r.moved
	if p.failure() == nil {
		p.stats.Failovers++
		p.why = fmt.Errorf("RDMA on %s to %v failed: %w", r.Card.Name, r.path.Remote, cause)
		p.unsettled.Add(1)
		p.request(header{kind: kindFence, number: uint64(r.ID)}, nil)
		p.reconnectLater()
	}
	p.running.Go(func() {
		r.Close()
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, lost := range r.flight.all() {
			j := lost.job
			if lost.piece.Length > 0 {
				j.redo = append(j.redo, lost.piece)
			}
			j.onRails--
			j.pending--
			p.advance(j)
		}
		p.tend()
	})
}

// watchRails makes sure that cancelled jobs do not wait long for a silent rail.
func (p *Peer) watchRails() {
	c := &p.channels
	if c.watchdog != nil {
		return
	}
	for _, r := range c.rails {
		r.active = false
	}
	c.watchdog = time.AfterFunc(cancelGrace, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.tend()
		c.watchdog = nil
		holding := false
		for _, r := range c.rails {
			if !slices.ContainsFunc(r.flight.all(), func(q railRequest) bool { return q.job.err != nil }) {
				continue
			}
			if holding = holding || r.active; !r.active {
				p.dropRail(r, fmt.Errorf("a cancelled batch was stuck: %w", os.ErrDeadlineExceeded))
			}
		}
		if holding {
			p.watchRails()
		}
	})
}

// spinState lets one waiting caller at a time poll the rails, for all of them.
type spinState struct {
	ready   atomic.Bool // there is a spinner
	polling atomic.Bool

	mu      sync.Mutex
	spinner *side.Spinner
	job     *job
	ctx     context.Context // of the caller that holds mu
}

func (s *spinState) prepare(p *Peer) (err error) {
	if s.ready.Load() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spinner, err = side.NewSpinner(p.engine.config.Wait, func() bool {
		if p.mu.TryLock() {
			p.tend()
			p.mu.Unlock()
		}
		return !s.job.inFlight.Load() || s.ctx.Err() != nil
	})
	s.ready.Store(err == nil)
	return err
}

func (s *spinState) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ready.Swap(false) {
		s.spinner.Close()
	}
}

// spinFor polls the rails for a while, or until the job is done.
func (p *Peer) spinFor(ctx context.Context, j *job) {
	s := &p.spin
	if !s.ready.Load() || !s.mu.TryLock() {
		return
	}
	defer s.mu.Unlock()
	s.polling.Store(true)
	p.mu.Lock()
	p.tend()
	worthwhile := s.ready.Load() && j.inFlight.Load() && j.onRails > 0
	p.mu.Unlock()
	if worthwhile {
		s.job, s.ctx = j, ctx
		s.spinner.Spin()
		s.job, s.ctx = nil, nil
	}
	s.polling.Store(false)
	p.railEvent() // others may have counted on the polling
}
