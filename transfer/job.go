package transfer

import (
	"context"
	"sync/atomic"
)

// A job is a batch in flight. While it is, its peer's mu guards the fields.
type job struct {
	// inFlight is cleared last. After that the job is its caller's again.
	inFlight atomic.Bool
	peer     *Peer
	need     Access // RemoteRead or RemoteWrite
	err      error

	local  *Region // held; nil if there is only a notice
	token  token
	ranges []Range // those from next on have yet to be sent, less what has been cut off them
	next   int
	redo   []Range // pieces to send again

	hasNotice bool // until it is queued
	notice    []byte

	index   int  // in the peer's active
	queued  bool // in railJobs or stream.jobs
	pending int  // pieces and notices in flight, and loans of local memory to the stream
	onRails int  // of those, the pieces on rails
	started bool // by StartRead or StartWrite, so it counts towards MaxBatches
	urgent  bool
	waiting bool // a goroutine will receive from wake
	wake    chan struct{}
}

func (j *job) reset(p *Peer, need Access) {
	j.peer, j.need, j.err, j.local = p, need, nil, nil
	j.ranges, j.next, j.redo, j.notice = j.ranges[:0], 0, j.redo[:0], j.notice[:0]
	j.hasNotice, j.started = false, false
}

// setRanges takes a batch that has been checked.
func (j *job) setRanges(local *Region, remote Handle, ranges []Range) {
	j.local, j.token = local, (*handle)(remote).token()
	for _, r := range ranges {
		if r.Length > 0 {
			j.ranges = append(j.ranges, r)
		}
	}
	if len(j.ranges) == 0 { // the owner still checks the handle
		j.redo = append(j.redo, Range{})
	}
}

func (j *job) hasPieces() bool { return len(j.redo) > 0 || j.next < len(j.ranges) }

// cut returns the next piece, of at most the given size, and counts it as pending.
func (j *job) cut(most int64) Range {
	j.pending++
	if last := len(j.redo) - 1; last >= 0 { // it was cut for a rail, so it is small enough
		piece := j.redo[last]
		j.redo = j.redo[:last]
		return piece
	}
	rest := &j.ranges[j.next]
	piece := Range{rest.Local, rest.Remote, min(rest.Length, most)}
	*rest = Range{rest.Local + piece.Length, rest.Remote + piece.Length, rest.Length - piece.Length}
	if rest.Length == 0 {
		j.next++
	}
	return piece
}

func (j *job) bytesOf(piece Range) []byte { return j.local.memory.Bytes[piece.Local:][:piece.Length] }

// submit puts a job in flight, unless it returns an error. The caller of a blocking job must then wait.
func (p *Peer) submit(j *job) error {
	local := j.local
	if local != nil && !local.hold() {
		return ErrRegionClosed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if local != nil {
		p.pinLocal(local)
	}
	err := p.failure()
	switch {
	case err != nil:
	case local != nil && local.users.isShut(): // its Close may have looked for jobs already
		err = ErrRegionClosed
	case local != nil && j.started:
		err = p.admit()
	}
	if err != nil {
		if local != nil {
			local.release()
		}
		return err
	}
	j.inFlight.Store(true)
	j.index, p.active = len(p.active), append(p.active, j)
	if j.started {
		p.started++
	}
	if j.hasNotice {
		p.urge(j)
	}
	p.reconnectIfDue()
	p.advance(j)
	if j.started { // a blocking call posts as it begins to poll, and so asks for no event
		p.tend()
	}
	return nil
}

// admit applies MaxBatches.
func (p *Peer) admit() error {
	if p.started >= MaxBatches {
		if p.tend(); p.started >= MaxBatches {
			return ErrBusy
		}
	}
	return nil
}

// urge makes a job advance even if nobody polls the rails.
func (p *Peer) urge(j *job) {
	if !j.urgent {
		j.urgent = true
		p.urgent++
	}
}

// advance takes a job to its next stage, if it has finished one. The job may be
// its caller's again afterwards.
func (p *Peer) advance(j *job) {
	switch {
	case j.queued:
	case j.err == nil && j.hasPieces():
		j.queued = true
		if len(j.ranges) > 0 && p.reachable(j) {
			p.railJobs.push(j)
		} else {
			p.streamJob(j)
		}
	case j.pending > 0:
	case j.err == nil && j.hasNotice:
		j.hasNotice = false
		j.pending++
		p.notices.unsent.push(j)
		p.stream.output.Signal()
	default:
		p.finish(j)
	}
}

// complete ends one of a job's pending things.
func (p *Peer) complete(j *job) {
	if j.pending--; j.pending == 0 {
		p.advance(j)
	}
}

func (p *Peer) finish(j *job) {
	last := len(p.active) - 1
	p.active[j.index], p.active[last].index = p.active[last], j.index
	p.active[last], p.active = nil, p.active[:last]
	if j.started {
		p.started--
	}
	if j.urgent {
		p.urgent--
	}
	if j.local != nil {
		j.local.release()
	}
	waiting, wake := j.waiting, j.wake
	j.local, j.urgent, j.waiting = nil, false, false
	j.inFlight.Store(false)
	if waiting {
		wake <- struct{}{}
	}
}

// abort fails a job. It finishes as soon as nothing can touch its local memory.
// The caller must then call tend.
func (p *Peer) abort(j *job, cause error) {
	if j.err != nil {
		return
	}
	j.err = cause
	p.urge(j)
	if j.queued {
		j.queued = false
		isThis := func(other *job) bool { return other == j }
		p.railJobs.removeFunc(isThis)
		p.stream.jobs.removeFunc(isThis)
	}
	p.disownRequests(j)
	p.disownNotice(j)
	if j.pending > j.onRails { // the reader or the writer has its memory
		p.reading.trip()
		p.writing.trip()
	}
	if j.onRails > 0 {
		p.watchRails()
	}
	p.advance(j)
}

func (p *Peer) abortAll(cause error) {
	p.tend()
	for i := len(p.active) - 1; i >= 0; i-- {
		p.abort(p.active[i], cause)
	}
	p.tend()
}

// wait returns the job's outcome, and cancels it if ctx ends first.
func (j *job) wait(ctx context.Context) error {
	p := j.peer
	if j.inFlight.Load() {
		p.spinFor(ctx, j)
	}
	if !j.inFlight.Load() {
		return j.err
	}
	p.mu.Lock()
	if !j.inFlight.Load() {
		p.mu.Unlock()
		return j.err
	}
	if j.waiting = true; j.wake == nil {
		j.wake = make(chan struct{}, 1)
	}
	p.urge(j)
	p.tend()
	p.mu.Unlock()
	select {
	case <-j.wake:
	case <-ctx.Done():
		p.mu.Lock()
		if p.tend(); j.inFlight.Load() {
			p.abort(j, ctx.Err())
			p.tend()
		}
		p.mu.Unlock()
		<-j.wake
	}
	return j.err
}
