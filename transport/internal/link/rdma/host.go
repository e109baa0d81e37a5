//go:build linux

package rdma

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

var errNoDevice = reason.New(reason.NoDevice,
	"%w on this host (for Soft-RoCE on an ordinary card run: modprobe rdma_rxe rdma_ucm; rdma link add rxe0 type rxe netdev eth0)", verbs.ErrNoDevice)

// A hostDevice is a device of one kernel, which tests replace.
type hostDevice struct {
	kernel kernel.Kernel
	verbs.Device
}

var (
	listings  cache[struct{}, []verbs.Device]
	checks    cache[struct{}, struct{}]
	opened    hostDevice // the last one that CheckHost could open; guarded by checks
	addresses cache[struct{}, []Address]
	locations cache[netip.Addr, Address]
)

// hostDevices returns the host's devices, or an error if there are none.
func hostDevices() ([]verbs.Device, error) {
	return listings.get(struct{}{}, func() ([]verbs.Device, error) {
		list, err := verbs.Devices()
		if err == nil && len(list) == 0 {
			err = errNoDevice
		}
		return list, classify(err)
	})
}

// CheckHost returns an error unless the host has a device that this process can
// open. The answer may be a second or two old.
func CheckHost() error {
	_, err := checks.get(struct{}{}, func() (struct{}, error) { return struct{}{}, classify(openAnyDevice()) })
	return err
}

func openAnyDevice() error {
	list, err := hostDevices()
	if opened.kernel == kernel.Current() && slices.Contains(list, opened.Device) {
		return nil
	}
	for _, d := range list {
		var c *verbs.Context
		if c, err = d.OpenShared(); err == nil {
			opened = hostDevice{kernel.Current(), d}
			return c.Release()
		}
	}
	return err
}

// HasIWARP reports whether the host has an iWARP device, whose ports are TCP's.
func HasIWARP() bool {
	list, _ := hostDevices() // then it has none
	return slices.ContainsFunc(list, func(d verbs.Device) bool { return d.IWARP })
}

// An Address is a local IP address on which RDMA can run.
type Address struct {
	IP        netip.Addr
	Interface string
	Device    string
	NUMANode  int // -1 if it is unknown
	IWARP     bool
}

// Addresses returns the addresses of this network namespace that are on an
// active port of a device, other than link-local ones. If there are none it
// returns an error. The answer may be a second or two old, and must not be changed.
func Addresses() ([]Address, error) { return addresses.get(struct{}{}, listAddresses) }

func listAddresses() (all []Address, err error) {
	list, err := hostDevices()
	if err != nil {
		return nil, err
	}
	interfaces, err := interfacesWithoutTunnels()
	if err != nil {
		return nil, err
	}
	failure := reason.New(reason.NoDevice, "%w has an active port with an IP address in this network namespace (see `rdma link` and `ip addr`)", verbs.ErrNoDevice)
	for _, d := range list {
		found, err := deviceAddresses(d, interfaces)
		if err != nil {
			failure = classify(err)
		}
		all = append(all, found...)
	}
	if len(all) == 0 {
		return nil, failure
	}
	return all, nil
}

// interfacesWithoutTunnels leaves out VXLAN interfaces. The kernel gives a device
// GIDs for every interface on top of its own, but RDMA packets are not encapsulated.
func interfacesWithoutTunnels() ([]net.Interface, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	table, err := syscall.NetlinkRIB(syscall.RTM_GETLINK, syscall.AF_UNSPEC)
	if err != nil {
		return nil, reason.Syscall("netlink", err)
	}
	messages, err := syscall.ParseNetlinkMessage(table)
	for _, m := range messages {
		if m.Header.Type != syscall.RTM_NEWLINK || len(m.Data) < syscall.SizeofIfInfomsg {
			continue
		}
		index := int(binary.NativeEndian.Uint32(m.Data[4:]))
		attributes, _ := syscall.ParseNetlinkRouteAttr(&m) // then it is no tunnel that we know
		for _, a := range attributes {
			// The interface's kind is the first of the nested attributes.
			if a.Attr.Type == syscall.IFLA_LINKINFO && bytes.HasPrefix(a.Value[min(len(a.Value), syscall.SizeofRtAttr):], []byte("vxlan\x00")) {
				interfaces = slices.DeleteFunc(interfaces, func(i net.Interface) bool { return i.Index == index })
			}
		}
	}
	return interfaces, err
}

func deviceAddresses(d verbs.Device, interfaces []net.Interface) (found []Address, err error) {
	c, err := d.OpenShared()
	if err != nil {
		return nil, err
	}
	defer c.Release() //nolint:errcheck // it fails only without a reference
	gids, err := c.LocalGIDs()
	if err != nil {
		return nil, err
	}
	active := map[uint8]bool{}
	node := d.NUMANode()
	for _, gid := range gids {
		if _, known := active[gid.Port]; !known {
			port, err := c.QueryPort(gid.Port)
			active[gid.Port] = err == nil && port.State == verbs.PortActive
		}
		for _, i := range interfaces {
			for _, ip := range gidAddresses(gid, d.IWARP, &i) {
				a := Address{IP: ip, Interface: i.Name, Device: d.Name, NUMANode: node, IWARP: d.IWARP}
				if active[gid.Port] && !ip.IsLinkLocalUnicast() && !slices.Contains(found, a) {
					found = append(found, a)
				}
			}
		}
	}
	return found, nil
}

// gidAddresses returns the addresses of an interface that a GID serves. A RoCE GID
// is an address. An iWARP GID begins with the interface's MAC address, and an
// InfiniBand GID ends with the port's GUID, as an IPoIB hardware address does.
func gidAddresses(gid verbs.GIDEntry, iwarp bool, i *net.Interface) (ips []netip.Addr) {
	const macSize, ipoibSize, guidSize = 6, 20, 8
	switch hardware := i.HardwareAddr; {
	case !iwarp && gid.Type != verbs.GIDTypeIB:
		if gid.IfIndex == i.Index {
			return []netip.Addr{gid.GID.Addr().Unmap()}
		}
	case iwarp && len(hardware) == macSize && bytes.HasPrefix(gid.GID[:], hardware),
		!iwarp && len(hardware) == ipoibSize && bytes.HasSuffix(hardware, gid.GID[guidSize:]):
		prefixes, _ := i.Addrs() // the interface may have gone
		for _, p := range prefixes {
			if prefix, err := netip.ParsePrefix(p.String()); err == nil {
				ips = append(ips, prefix.Addr())
			}
		}
	}
	return ips
}

// Locate returns the local address from which RDMA would reach an address, by the
// routing table. It sends nothing, and the answer may be a few seconds old.
func Locate(to netip.Addr) (Address, error) {
	to = to.Unmap()
	return locations.get(to, func() (Address, error) {
		all, err := Addresses()
		if err != nil {
			return Address{}, err
		}
		find := func(ip netip.Addr) int { return slices.IndexFunc(all, func(a Address) bool { return a.IP == ip }) }
		if i := find(to); i >= 0 {
			return all[i], nil
		}
		route, err := hostnet.RouteTo(to)
		if err != nil {
			return Address{}, reason.New(reason.Route, "%w", err)
		}
		if i := find(route.Source); i >= 0 {
			return all[i], nil
		}
		return Address{}, reason.New(reason.NoDevice, "%w serves the route to %v, which leaves from %v (if the device is on a second network, set Options.Fabric)",
			verbs.ErrNoDevice, to, route.Source)
	})
}
