package transfer

import (
	"context"
	"fmt"
	"sync"
)

// A Range pairs Length bytes of the local region, from the offset Local, with as
// many of the remote region, from the offset Remote.
type Range struct{ Local, Remote, Length int64 }

// A Batch describes a transfer that runs in the background. Set its fields, pass
// it to [Peer.StartRead] or [Peer.StartWrite], and then call [Batch.Wait]. The
// fields may be changed as soon as the start has returned.
//
// A Batch can be started again once it is done, which allocates nothing. It must
// not be copied after its first use.
type Batch struct {
	Local  *Region
	Remote Handle
	Ranges []Range
	// Notice, if not nil, is delivered to the peer's [Peer.Receive] after all the
	// ranges have landed. The batch is done when the notice has arrived there. If a
	// range fails, no notice is sent. It has at most [MaxNotice] bytes.
	Notice []byte

	job job
}

// Read copies the ranges from the remote region to the local one, in no
// particular order. It returns when all have arrived, one has failed, or ctx has
// ended. It no longer touches the local region then.
//
// The remote region needs [RemoteRead]. If any range is out of bounds, nothing is
// copied. With no ranges, Read only checks that the handle is still valid.
func (p *Peer) Read(ctx context.Context, local *Region, remote Handle, ranges ...Range) error {
	return opError("read", p.transfer(ctx, RemoteRead, local, remote, ranges))
}

// Write is like [Peer.Read], but copies from the local region to the remote one,
// which needs [RemoteWrite].
//
// If Write succeeds, none of its bytes land after it has returned. If it is
// cancelled, some may, but not after those of any later call on this Peer.
func (p *Peer) Write(ctx context.Context, local *Region, remote Handle, ranges ...Range) error {
	return opError("write", p.transfer(ctx, RemoteWrite, local, remote, ranges))
}

// StartRead is like [Peer.Read], but returns once the batch is in flight, and
// leaves the outcome to [Batch.Wait]. If it returns an error, the batch is done,
// with that error.
//
// Only the start is subject to ctx. It waits for the peer at the first use of a
// handle, and it does the whole copy if the remote region is mapped.
func (p *Peer) StartRead(ctx context.Context, b *Batch) error {
	return p.startBatch(ctx, RemoteRead, b)
}

// StartWrite is to [Peer.Write] what [Peer.StartRead] is to Read.
func (p *Peer) StartWrite(ctx context.Context, b *Batch) error {
	return p.startBatch(ctx, RemoteWrite, b)
}

// Wait waits until the batch is done, and returns its outcome. If ctx ends first,
// Wait cancels the batch and returns an error that matches ctx's. Either way the
// local region is no longer touched. Later calls return the same outcome.
func (b *Batch) Wait(ctx context.Context) error {
	j := &b.job
	switch {
	case j.need == 0:
		return opError("wait", invalid("the batch has not been started", "call StartRead or StartWrite first"))
	case ctx == nil:
		return opError("wait", errNilContext)
	}
	return opError(opName(j.need), j.wait(ctx))
}

// Done reports whether the batch is done, so that Wait would return at once.
func (b *Batch) Done() bool {
	j := &b.job
	if j.inFlight.Load() {
		j.peer.railEvent()
	}
	return !j.inFlight.Load()
}

func opName(need Access) string {
	if need == RemoteWrite {
		return "write"
	}
	return "read"
}

var jobs = sync.Pool{New: func() any { return new(job) }}

func (p *Peer) transfer(ctx context.Context, need Access, local *Region, remote Handle, ranges []Range) error {
	if copied, err := p.begin(ctx, need, local, remote, ranges); copied || err != nil {
		return err
	}
	j := jobs.Get().(*job)
	defer jobs.Put(j)
	j.reset(p, need)
	j.setRanges(local, remote, ranges)
	if err := p.submit(j); err != nil {
		return err
	}
	return j.wait(ctx)
}

func (p *Peer) startBatch(ctx context.Context, need Access, b *Batch) error {
	if b == nil || b.job.inFlight.Load() {
		return opError(opName(need), invalid("the batch is nil or still in flight", "wait for it first"))
	}
	j := &b.job
	j.reset(p, need)
	copied, err := false, checkNotice(b.Notice)
	if err == nil && b.Notice != nil { // a mapped copy cannot be taken back if its notice is refused
		p.mu.Lock()
		err = p.admit()
		p.mu.Unlock()
	}
	if err == nil {
		copied, err = p.begin(ctx, need, b.Local, b.Remote, b.Ranges)
	}
	if err == nil && (!copied || b.Notice != nil) {
		if !copied {
			j.setRanges(b.Local, b.Remote, b.Ranges)
		}
		j.started, j.hasNotice, j.notice = true, b.Notice != nil, append(j.notice, b.Notice...)
		if err = p.submit(j); err == nil {
			return nil
		}
	}
	j.err = err
	return opError(opName(need), err)
}

// begin checks a batch, and carries it out if the remote region is mapped.
func (p *Peer) begin(ctx context.Context, need Access, local *Region, remote Handle, ranges []Range) (copied bool, err error) {
	if ctx == nil {
		return false, errNilContext
	}
	if err := ctx.Err(); err != nil {
		return false, err
	}
	r := p.last.Load()
	if r != nil && string(r.handle[:]) == string(remote) {
		err = p.check(need, local, &r.handle, ranges)
	} else {
		var h handle
		if h, err = parseHandle(remote); err == nil {
			err = p.check(need, local, &h, ranges)
		}
		if err == nil {
			r, err = p.attach(ctx, h)
		}
	}
	if err != nil || r == nil || r.file == nil || p.unsettled.Load() != 0 || !r.hold() {
		return false, err
	}
	err = p.copyMapped(ctx, need, local, r, ranges)
	r.release()
	return true, err
}

func (p *Peer) check(need Access, local *Region, h *handle, ranges []Range) error {
	switch {
	case local == nil || local.engine != p.engine:
		return invalid("the local region is nil or another engine's", "use one from this peer's engine")
	case len(ranges) > MaxRanges:
		return invalid("%d ranges in a batch", "split it into batches of at most 65,536", len(ranges))
	case h.access()&need == 0 && need == RemoteRead:
		return fmt.Errorf("%w: the remote region lacks RemoteRead (its owner must grant that)", ErrAccess)
	case h.access()&need == 0:
		return fmt.Errorf("%w: the remote region lacks RemoteWrite (its owner must grant that)", ErrAccess)
	case need == RemoteRead && local.memory.ReadOnly:
		return fmt.Errorf("%w: the local region is read-only memory (read into another)", ErrAccess)
	}
	localSize, remoteSize := int64(len(local.memory.Bytes)), h.size()
	for i, r := range ranges {
		if r.Local|r.Remote|r.Length < 0 || r.Length > localSize-r.Local || r.Length > remoteSize-r.Remote {
			return fmt.Errorf("%w: range %d is %+v, the local region has %d bytes and the remote one %d", ErrOutOfRange, i, r, localSize, remoteSize)
		}
	}
	return nil
}
