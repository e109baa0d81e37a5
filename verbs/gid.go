//go:build linux

package verbs

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
)

// LocalGIDs returns the used entries of every port's GID table, without those of
// other network namespaces. The kernel lists those too when containers share a device, but
// some drivers refuse to use them.
func (c *Context) LocalGIDs() ([]GIDEntry, error) {
	entries, err := c.GIDs()
	if err != nil {
		return nil, err
	}
	own, err := interfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("verbs: list this host's addresses: %w", err)
	}
	return slices.DeleteFunc(entries, func(e GIDEntry) bool {
		addr := e.GID.Addr()
		// An interface index alone proves nothing, since each namespace counts from 1.
		return e.Type != GIDTypeIB && !addr.IsLoopback() && !slices.Contains(own[e.IfIndex], addr)
	}), nil
}

// interfaceAddrs returns the addresses of this network namespace, by interface index.
func interfaceAddrs() (map[int][]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	own := map[int][]netip.Addr{}
	for _, i := range interfaces {
		addrs, err := i.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				own[i.Index] = append(own[i.Index], prefix.Addr())
			}
		}
	}
	return own, nil
}
