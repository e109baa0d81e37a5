//go:build linux

package rdma

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// How long a failure to reach an address is remembered. Silence costs a dial
// its whole timeout, and a refusal only a round trip.
const (
	silenceMemory = 5 * time.Minute
	refusalMemory = 5 * time.Second
	maxRemembered = 16 << 10
)

type failure struct {
	err   error
	until time.Time
}

// failures spares later dials the wait for an address that has no RDMA.
var failures struct {
	sync.Mutex
	byAddress map[netip.AddrPort]failure
}

// Recall returns the recent failure to reach an address, if there is one.
func Recall(to netip.AddrPort) error {
	failures.Lock()
	defer failures.Unlock()
	f, ok := failures.byAddress[to]
	if !ok {
		return nil
	}
	if left := time.Until(f.until); left > 0 {
		return fmt.Errorf("%w; not tried again for %v", f.err, left.Round(time.Second))
	}
	delete(failures.byAddress, to)
	return nil
}

// Remember notes a failure that is the peer's or the network's.
func Remember(to netip.AddrPort, err error) {
	var span time.Duration
	switch reason.KindOf(err) { //nolint:exhaustive // the other kinds are local, or pass quickly
	case reason.Timeout, reason.Untrusted:
		span = silenceMemory
	case reason.Peer, reason.Version:
		span = refusalMemory
	default:
		return
	}
	failures.Lock()
	defer failures.Unlock()
	if failures.byAddress == nil || len(failures.byAddress) >= maxRemembered {
		failures.byAddress = map[netip.AddrPort]failure{}
	}
	failures.byAddress[to] = failure{err, time.Now().Add(span)}
}
