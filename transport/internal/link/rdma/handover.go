//go:build linux

package rdma

import (
	"cmp"
	"os"

	"github.com/ringlane/ringlane/internal/handover"
)

const (
	// readSize is the most that one RDMA READ moves.
	readSize = 256 << 10
	// maxPull is the most that is pulled between two looks at the deadline.
	maxPull = 4 << 20
	// minExposed is the least that is worth a round trip to the receiver.
	minExposed = 64 << 10
	// regionShare is the part of the remaining budget that one region may take,
	// so that a large message leaves room for new connections.
	regionShare = 4
)

// puller implements [handover.Remote].
type puller struct {
	*Conn
	token uint64
}

// Handover returns the connection's link, which can pull if it negotiated RDMA READs.
func (c *Conn) Handover(token uint64) handover.Link {
	if !c.CanPull() {
		return struct{ handover.Link }{puller{c, token}}
	}
	return puller{c, token}
}

func (p puller) Token() uint64 { return p.token }

// pinPrefix registers as much of b as it may, but no less than least if b has as much.
func pinPrefix(b []byte, least int, register func([]byte) (*Region, error)) (*Region, int, error) {
	n := min(len(b), max(int((budget()-pinned.Load())/regionShare), least))
	for ; ; n = max(n/2, least) {
		if region, err := register(b[:n]); err == nil || n <= least {
			return region, n, err
		}
	}
}

func (p puller) Expose(b []byte) (handover.Region, int, func(), error) {
	region, n, err := pinPrefix(b, minExposed, p.Conn.Expose)
	if err != nil {
		return handover.Region{}, 0, nil, err
	}
	address, key := region.Remote()
	return handover.Region{Address: address, Key: key}, n, func() { p.unpin(region) }, nil
}

// unpin ends the link rather than leave a key working.
func (p puller) unpin(region *Region) {
	if err := region.Close(); err != nil {
		p.link.fail(err)
	}
}

func (p puller) Pull(b []byte, from handover.Region) (int, error) {
	if _, err := p.Peek(0); err != nil { // Close, or the deadline
		return 0, err
	}
	region, n, err := pinPrefix(b[:min(len(b), maxPull)], os.Getpagesize(), p.Target)
	if err != nil {
		return 0, err
	}
	defer p.unpin(region)
	reads := make([]<-chan error, 0, maxPull/readSize)
	for at := 0; at < n; at += readSize {
		reads = append(reads, region.Pull(at, min(readSize, n-at), from.Address+uint64(at), from.Key))
	}
	// A READ cannot be withdrawn, but it ends when the link does.
	for _, done := range reads {
		err = cmp.Or(err, <-done)
	}
	if err != nil {
		_, stopped := p.Peek(0)
		return 0, cmp.Or(stopped, err)
	}
	return n, nil
}

func (p puller) Acknowledge() {
	p.link.mu.Lock()
	defer p.link.mu.Unlock()
	p.link.flow.Hurry()
	p.link.progress()
}
