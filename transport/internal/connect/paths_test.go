//go:build linux

package connect

import (
	"maps"
	"net/netip"
	"testing"

	"github.com/ringlane/ringlane/transport/internal/link/rdma"
)

// Dials take turns among the cards that are not on a far NUMA node, and use a far one when those have failed.
func TestPathsPreferNearCards(t *testing.T) {
	const unknown, far = -1, 1 << 20
	var h history
	to := func(n byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, n, 1}) }
	want := func(dials map[string]int) {
		t.Helper()
		got := map[string]int{}
		for range 4 {
			got[h.order([]path{
				{rdma.Address{Device: "far", NUMANode: far}, to(0)},
				{rdma.Address{Device: "a", NUMANode: unknown}, to(1)},
				{rdma.Address{Device: "b", NUMANode: unknown}, to(2)},
			})[0].from.Device]++
		}
		if !maps.Equal(got, dials) {
			t.Errorf("the dials went by %v, want %v", got, dials)
		}
	}
	want(map[string]int{"a": 2, "b": 2})
	h.pathFailed(to(1))
	want(map[string]int{"b": 4})
	h.pathFailed(to(2))
	want(map[string]int{"far": 4})
}
