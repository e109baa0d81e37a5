package side

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/shared"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

// eventChannel serves every id of this package.
var eventChannel = shared.Resource[*cm.Channel]{Open: cm.Open}

// newID returns an id that holds a reference to eventChannel.
func newID(handler cm.Handler) (*cm.ID, error) {
	channel, err := eventChannel.Acquire()
	if err != nil {
		return nil, err
	}
	id, err := channel.NewID(cm.Config{Handler: handler})
	if err != nil {
		eventChannel.Release()
	}
	return id, err
}

func closeID(id *cm.ID) {
	_ = id.Close() // the kernel forgets the id whatever it reports
	eventChannel.Release()
}

// A localAddress is an address that RDMA can use, with the length of its subnet's prefix.
type localAddress struct {
	prefix netip.Prefix
	card   string // the device and port
}

// localAddresses returns this network namespace's addresses on active ports of
// the allowed devices. What cannot be found out is left out.
func localAddresses(allowed func(device string) bool) (found []localAddress) {
	var candidates []netip.Prefix
	subnets := interfacePrefixes()
	// RoCE lists its addresses as GIDs. On InfiniBand they are those of IPoIB interfaces.
	devices, _ := verbs.Devices()
	for _, d := range devices {
		if !allowed(d.Name) {
			continue
		}
		device, err := d.OpenShared()
		if err != nil {
			continue
		}
		defer device.Release() //nolint:errcheck // it was acquired just above
		gids, _ := device.GIDs()
		for _, entry := range gids {
			addr := entry.GID.Addr()
			if i := slices.IndexFunc(subnets, func(p netip.Prefix) bool { return p.Contains(addr) }); i >= 0 {
				candidates = append(candidates, netip.PrefixFrom(addr, subnets[i].Bits()))
			}
		}
	}
	seen := map[netip.Addr]bool{}
	for _, p := range slices.Concat(subnets, candidates) {
		if !seen[p.Addr()] {
			seen[p.Addr()] = true
			if card, ok := cardOf(p.Addr(), allowed); ok {
				found = append(found, localAddress{p, card})
			}
		}
	}
	return found
}

func interfacePrefixes() (prefixes []netip.Prefix) {
	addresses, _ := net.InterfaceAddrs()
	for _, a := range addresses {
		if p, err := netip.ParsePrefix(a.String()); err == nil && !p.Addr().IsLinkLocalUnicast() {
			prefixes = append(prefixes, p)
		}
	}
	return prefixes
}

// cardOf asks the connection manager which device and port an address is on.
func cardOf(addr netip.Addr, allowed func(string) bool) (string, bool) {
	id, err := newID(nil)
	if err != nil {
		return "", false
	}
	defer closeID(id)
	if id.Bind(cm.IP(netip.AddrPortFrom(addr, 0))) != nil {
		return "", false
	}
	device, err := id.Device()
	if err != nil || !allowed(device.Device().Name) {
		return "", false
	}
	port, err := device.QueryPort(id.Port())
	return fmt.Sprintf("%s/%d", device.Device().Name, id.Port()), err == nil && port.State == verbs.PortActive
}

// advertise numbers the cards for an invitation.
func advertise(local []localAddress) (addresses []cardAddress) {
	numbers := map[string]uint8{}
	for _, a := range local {
		if _, ok := numbers[a.card]; !ok {
			numbers[a.card] = uint8(len(numbers))
		}
		addresses = append(addresses, cardAddress{numbers[a.card], a.prefix.Addr()})
	}
	return addresses
}

// Paths pairs this end's cards with the host's, each at most once. It uses the
// named devices, or all if there are none.
func (g *Guest) Paths(devices []string) []Path {
	return pair(g.FirstPath(), localAddresses(allow(devices)), g.host.addresses, len(devices) > 0)
}

// pair starts with the connection's own path. Other pairs must share a subnet,
// so that a peer cannot make this end dial whatever it likes, unless the user
// has named the devices. Closer addresses are paired first.
func pair(first Path, local []localAddress, remote []cardAddress, named bool) (paths []Path) {
	type candidate struct {
		Path
		remoteCard uint8
		closeness  int
	}
	const ownPath, onLink = 1000, 500
	var candidates []candidate
	for _, l := range local {
		for _, r := range remote {
			c := candidate{Path{l.prefix.Addr(), r.addr, l.card}, r.card, commonBits(l.prefix.Addr(), r.addr)}
			switch {
			case c.Local == first.Local && c.Remote == first.Remote:
				c.closeness = ownPath
			case l.prefix.Contains(r.addr):
				c.closeness += onLink
			case !named || c.Local.Is4() != r.addr.Is4() || !r.addr.IsGlobalUnicast():
				continue
			}
			candidates = append(candidates, c)
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return b.closeness - a.closeness })
	var taken [256]bool
	for _, c := range candidates {
		if len(paths) < MaxRails && !taken[c.remoteCard] && !slices.ContainsFunc(paths, func(p Path) bool { return p.Card == c.Card }) {
			paths, taken[c.remoteCard] = append(paths, c.Path), true
		}
	}
	if len(paths) == 0 && !named { // such as between link-local addresses
		return []Path{first}
	}
	return paths
}

func commonBits(a, b netip.Addr) (n int) {
	x, y := a.As16(), b.As16()
	for i := range x {
		if n += bits.LeadingZeros8(x[i] ^ y[i]); x[i] != y[i] {
			break
		}
	}
	return n
}

type deviceKey struct {
	guid  verbs.GUID
	index int // a device that comes back after removal has a new one
}

// passed holds the keys of the devices that have passed their self-test.
var passed sync.Map

// checkDevice returns why rails cannot run on a device, if so.
func checkDevice(ctx context.Context, device *verbs.Context) error {
	d := device.Device()
	if d.IWARP {
		return fmt.Errorf("%s is an iWARP device: %w (use RoCE or InfiniBand)", d.Name, errors.ErrUnsupported)
	}
	key := deviceKey{d.GUID, d.Index}
	if _, ok := passed.Load(key); ok {
		return nil
	}
	if err := conformance.SelfTest(ctx, device); err != nil {
		return fmt.Errorf("%s failed its self-test: %w (run doctor)", d.Name, err)
	}
	passed.Store(key, true)
	return nil
}
