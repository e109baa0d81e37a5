package transfer

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
)

// noticeBacklog is how many notices may wait for Receive before their senders have to wait too.
const noticeBacklog = 1024

// noticeState is a peer's notices in both directions. The peer's mu guards it.
type noticeState struct {
	unsent fifo[*job]
	sent   fifo[*job] // nil for one that has been cancelled

	inbox   fifo[[]byte]
	arrived chan struct{}
	acks    uint64 // for the writer to send; those of notices beyond the backlog are held back
}

func checkNotice(notice []byte) error {
	if len(notice) > MaxNotice {
		return invalid("a notice of %d bytes", "put more than 4096 in a region, and send its handle", len(notice))
	}
	return nil
}

// Notify sends a notice by itself, such as a request or a handle. It returns when
// the notice has reached the peer's process, which it may also have done if ctx
// ends first. It waits while the peer has 1024 notices that it has not received.
func (p *Peer) Notify(ctx context.Context, notice []byte) error {
	err := checkNotice(notice)
	if ctx == nil {
		err = errNilContext
	} else if err == nil {
		err = ctx.Err()
	}
	if err != nil {
		return opError("notify", err)
	}
	j := jobs.Get().(*job)
	defer jobs.Put(j)
	j.reset(p, RemoteWrite)
	j.hasNotice, j.notice = true, append(j.notice, notice...)
	if err = p.submit(j); err == nil {
		err = j.wait(ctx)
	}
	return opError("notify", err)
}

// Receive waits for the peer's next notice, and returns it in a slice that the
// caller may keep. Notices come in the order in which their batches landed. After
// the last notice of a peer that has closed, it returns [io.EOF].
func (p *Peer) Receive(ctx context.Context) ([]byte, error) {
	if ctx == nil {
		return nil, opError("receive", errNilContext)
	}
	for {
		notice, err := p.takeNotice()
		if notice != nil || err == io.EOF {
			return notice, err
		}
		if err != nil {
			return nil, opError("receive", err)
		}
		select {
		case <-p.notices.arrived:
		case <-p.life.Done():
		case <-ctx.Done():
			return nil, opError("receive", ctx.Err())
		}
	}
}

func (p *Peer) takeNotice() ([]byte, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := &p.notices
	switch {
	case p.closing:
		return nil, net.ErrClosed
	case n.inbox.len() == 0:
		return nil, p.err
	case n.inbox.len() > noticeBacklog:
		n.acks++
		p.stream.output.Signal()
	}
	if n.inbox.len() > 1 {
		signal(n.arrived) // for another caller
	}
	return n.inbox.pop(), nil
}

func (p *Peer) noticeArrived(notice []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := &p.notices
	if n.inbox.len() == noticeBacklog+maxRequests {
		return violation("more than %d notices ahead of their acknowledgements", maxRequests)
	}
	if n.inbox.push(bytes.Clone(notice)); n.inbox.len() <= noticeBacklog {
		n.acks++
		p.stream.output.Signal()
	}
	signal(n.arrived)
	return nil
}

func (p *Peer) noticesAcknowledged(count uint64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := &p.notices
	if count > uint64(n.sent.len()) {
		return violation("%d acknowledgements for %d notices", count, n.sent.len())
	}
	for range count {
		if j := n.sent.pop(); j != nil {
			p.complete(j)
		}
	}
	if n.unsent.len() > 0 {
		p.stream.output.Signal()
	}
	return nil
}

// disownNotice withdraws a job's notice, or stops waiting for its acknowledgement.
func (p *Peer) disownNotice(j *job) {
	n := &p.notices
	if i := slices.Index(n.sent.all(), j); i >= 0 {
		n.sent.all()[i] = nil
		j.pending--
	} else if slices.Contains(n.unsent.all(), j) {
		n.unsent.removeFunc(func(other *job) bool { return other == j })
		j.pending--
	}
}
