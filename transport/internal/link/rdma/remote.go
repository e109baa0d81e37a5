//go:build linux

package rdma

import (
	"context"
	"errors"
	"fmt"

	"github.com/ringlane/ringlane/verbs"
)

// A request is a signalled work request beside the stream's own.
type request struct {
	wr     verbs.SendWR
	posted bool
	done   chan error // buffered
}

// submit queues a request. Its channel gets the outcome.
func (l *link) submit(wr verbs.SendWR) <-chan error {
	r := &request{wr: wr, done: make(chan error, 1)}
	r.wr.Flags |= verbs.Signaled
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.down {
		r.done <- l.err
	} else {
		l.requests = append(l.requests, r)
		l.progress()
	}
	return r.done
}

// startRequests posts what the send queue and the negotiated depth allow.
func (l *link) startRequests() {
	for _, r := range l.requests[:min(len(l.requests), max(l.depth, 1))] {
		if r.posted {
			continue
		}
		if r.wr.ID, r.posted = l.flow.Claim(); !r.posted {
			return
		}
		if l.post([]verbs.SendWR{r.wr}); !l.running {
			return
		}
	}
}

func (l *link) finishRequests() {
	for len(l.requests) > 0 && l.requests[0].posted && l.flow.Done(l.requests[0].wr.ID) {
		l.requests[0].done <- nil
		l.requests = l.requests[1:]
	}
}

// probeSize is more than one packet of the largest MTU.
const probeSize = 4096 + 1

// probe writes zeros to the peer's empty ring, unannounced. The connection
// manager's small packets can pass where full-sized ones are dropped.
func (l *link) probe(ctx context.Context) error {
	select {
	case err := <-l.submit(verbs.SendWR{
		Op: verbs.OpWrite, SGL: []verbs.SGE{l.sendEntry(0, probeSize)}, RemoteAddr: l.remote.address, RKey: l.remote.key,
	}):
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A Region is memory registered with one connection, apart from its rings.
// It is deregistered at the latest when the connection ends.
type Region struct {
	link *link
	mr   *verbs.MR
}

// Expose lets the peer, and nobody else, read b until the region is closed.
func (c *Conn) Expose(b []byte) (*Region, error) { return c.link.borrow(b, verbs.RemoteRead) }

// Target registers b as a destination for Pull.
func (c *Conn) Target(b []byte) (*Region, error) { return c.link.borrow(b, verbs.LocalWrite) }

func (l *link) borrow(b []byte, access verbs.Access) (*Region, error) {
	// Pinning can be slow, so it is done outside the lock that the stream needs.
	l.pinning.RLock()
	defer l.pinning.RUnlock()
	if err := l.Err(); err != nil {
		return nil, err
	}
	mr, err := l.pd.RegisterMR(b, access)
	if err != nil {
		return nil, classify(err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.borrowed == nil {
		l.borrowed = map[*verbs.MR]struct{}{}
	}
	l.borrowed[mr] = struct{}{}
	l.countPinned(len(b))
	return &Region{link: l, mr: mr}, nil
}

// Remote returns the address and key by which the peer reads an exposed region.
func (r *Region) Remote() (address uint64, key uint32) { return r.mr.Addr(), r.mr.RKey() }

// Close unpins the region and ends its key. A Pull into it must have finished.
func (r *Region) Close() error {
	l := r.link
	l.pinning.RLock()
	defer l.pinning.RUnlock()
	l.mu.Lock()
	_, open := l.borrowed[r.mr]
	delete(l.borrowed, r.mr)
	l.mu.Unlock()
	if !open {
		return nil
	}
	l.countPinned(-len(r.mr.Bytes()))
	return r.mr.Close()
}

// countPinned is called with pinning held, so never after teardown has settled the count.
func (l *link) countPinned(bytes int) {
	l.locked.Add(int64(bytes))
	pinned.Add(int64(bytes))
}

// CanPull reports whether the connection negotiated any RDMA READs.
func (c *Conn) CanPull() bool { return c.link.depth > 0 }

// Pull reads n bytes of the peer's exposed memory to an offset of a Target
// region. The channel gets the outcome. No more reads are outstanding than the
// negotiated depth; the rest queue. A wrong key or range breaks the connection.
func (r *Region) Pull(offset, n int, address uint64, key uint32) <-chan error {
	if r.link.depth == 0 {
		failed := make(chan error, 1)
		failed <- fmt.Errorf("%w: the connection negotiated no RDMA READs", errors.ErrUnsupported)
		return failed
	}
	return r.link.submit(verbs.SendWR{Op: verbs.OpRead, SGL: []verbs.SGE{r.mr.SGE(offset, n)}, RemoteAddr: address, RKey: key})
}
