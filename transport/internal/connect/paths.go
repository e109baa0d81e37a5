//go:build linux

package connect

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// failedPathMemory is how long a path that has failed is tried last.
const failedPathMemory = 10 * time.Second

// A path is one way for RDMA to reach a listener.
type path struct {
	from rdma.Address
	to   netip.Addr
}

func (f Fabric) contains(ip netip.Addr) bool {
	return slices.ContainsFunc(f.Prefixes, func(p netip.Prefix) bool { return p.Contains(ip) })
}

func (f Fabric) names(a rdma.Address) bool {
	return slices.Contains(f.Names, a.Interface) || slices.Contains(f.Names, a.Device)
}

func (f Fabric) String() string {
	parts := slices.Clone(f.Names)
	for _, p := range f.Prefixes {
		parts = append(parts, p.String())
	}
	return strings.Join(parts, ",")
}

// localAddresses returns this host's RDMA addresses on the fabric, or an error if it has none.
func (f Fabric) localAddresses() ([]netip.Addr, error) {
	all, err := rdma.Addresses()
	var on []netip.Addr
	var have []string
	for _, a := range all {
		if f.names(a) || f.contains(a.IP) {
			on = append(on, a.IP)
		}
		have = append(have, a.IP.String()+" on "+a.Interface+" and "+a.Device)
	}
	if err == nil && len(on) == 0 {
		err = reason.New(reason.Unsupported, "no RDMA address of this host is on the fabric %q (correct Options.Fabric or RINGLANE_FABRIC; the host has %s)",
			f.String(), strings.Join(have, ", "))
	}
	return on, err
}

var (
	errTranslated = reason.New(reason.Route, "the dialed address is translated on its way to the listener (set Options.Fabric on both ends)")
	errOffFabric  = reason.New(reason.Route, "none of the listener's addresses is reached through this end's fabric (give both ends the same Options.Fabric)")
)

// findPaths returns the ways to the listener that the fabric allows. Without a
// fabric there is only the address that was dialed. fixed says that the error will not pass.
func findPaths(f Fabric, g *greeting, dialed netip.Addr) (paths []path, fixed bool, err error) {
	var targets []netip.Addr
	if f.IsSet() {
		if _, err := f.localAddresses(); err != nil {
			return nil, false, err
		}
		targets = g.addresses[1:]
	}
	if len(targets) == 0 && g.addresses[0] == dialed {
		targets = g.addresses[:1]
	}
	if len(targets) == 0 {
		return nil, true, errTranslated
	}
	for _, to := range targets {
		from, locateErr := rdma.Locate(to)
		if err = cmp.Or(err, locateErr); locateErr == nil && (!f.IsSet() || f.names(from) || f.contains(to)) {
			paths = append(paths, path{from, to})
		}
	}
	if len(paths) > 0 {
		return paths, false, nil
	}
	return nil, err == nil, cmp.Or(err, errOffFabric)
}

// order puts the best path first: one that has not failed lately, on the caller's
// NUMA node. Equal paths take turns, so that connections spread over the cards.
func (h *history) order(paths []path) []path {
	if len(paths) == 1 {
		return paths
	}
	node := currentNode()
	h.mu.Lock()
	defer h.mu.Unlock()
	rank := func(p path) (r int) {
		if time.Since(h.failedPath[p.to]) < failedPathMemory {
			r += 2
		}
		if p.from.NUMANode >= 0 && p.from.NUMANode != node {
			r++
		}
		return r
	}
	// A card with two addresses must not get two turns, so its later ones come last.
	var first, later []path
	slices.SortStableFunc(paths, func(a, b path) int { return rank(a) - rank(b) })
	for _, p := range paths {
		if rank(p) == rank(paths[0]) && !slices.ContainsFunc(first, func(q path) bool { return q.from.Device == p.from.Device && q.from.Interface == p.from.Interface }) {
			first = append(first, p)
		} else {
			later = append(later, p)
		}
	}
	h.nextPath++
	turn := h.nextPath % len(first)
	return slices.Concat(first[turn:], first[:turn], later)
}

func (h *history) pathFailed(to netip.Addr) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.failedPath == nil || len(h.failedPath) >= 4*maxAddresses {
		h.failedPath = map[netip.Addr]time.Time{}
	}
	h.failedPath[to] = time.Now()
}
