//go:build linux

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/verbs/internal/siw"
	"github.com/ringlane/ringlane/verbs/mlx5"
	"github.com/ringlane/ringlane/verbs/provider"
	"github.com/ringlane/ringlane/verbs/rxe"
)

// builtin holds the native providers by driver id.
var builtin = map[uint32]provider.Provider{
	abi.RDMA_DRIVER_RXE:  {Name: "rxe", Open: rxe.Open},
	abi.RDMA_DRIVER_SIW:  {Name: "siw", Open: siw.Open},
	abi.RDMA_DRIVER_MLX5: {Name: "mlx5", Open: mlx5.Open},
}

const (
	providerVariable = "RINGLANE_PROVIDER"
	optInModule      = "github.com/ringlane/ringlane/verbs/libibverbs"
)

// A Device is an RDMA device of this host.
type Device struct {
	Name  string // such as "mlx5_0"
	Node  string // such as "/dev/infiniband/uverbs0"
	GUID  GUID
	Index int  // the kernel's index; a device that comes back has a new one
	IWARP bool // iWARP rather than InfiniBand or RoCE

	raw kernel.Device
}

// Devices lists the host's devices by name. A host without RDMA has none, and no error.
func Devices() ([]Device, error) {
	const nodeRNIC = 4
	raw, err := kernel.Current().Devices()
	if err != nil {
		return nil, fmt.Errorf("verbs: list devices: %w", withCure(err))
	}
	var devices []Device
	for _, d := range raw {
		devices = append(devices, Device{Name: d.Name, Node: d.Node, GUID: GUID(d.GUID), Index: int(d.Index), IWARP: d.NodeType == nodeRNIC, raw: d})
	}
	return devices, nil
}

// NUMANode returns the NUMA node to which the device is attached, or -1 if it
// has none or the host does not say.
func (d Device) NUMANode() int {
	text, _ := kernel.Current().Attribute(d.raw, "device/numa_node")
	if node, err := strconv.Atoi(text); err == nil {
		return node
	}
	return -1
}

// Open opens the device of that name, or the first device if name is empty.
func Open(name string) (*Context, error) {
	devices, err := Devices()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, d := range devices {
		if name == "" || d.Name == name {
			return d.Open()
		}
		names = append(names, d.Name)
	}
	if len(names) == 0 {
		return nil, noDevice("")
	}
	return nil, noDevice(fmt.Sprintf(" named %q among %q", name, names))
}

// Open opens the device with the provider that suits it.
func (d Device) Open() (*Context, error) { return d.OpenWith("") }

// OpenWith opens the device with the named provider, such as "libibverbs". An
// empty name means the one that RINGLANE_PROVIDER names. If that is not set
// either, OpenWith tries the built-in provider for the device. If there is none,
// or it does not support this card or kernel, the registered providers are tried in order.
func (d Device) OpenWith(providerName string) (*Context, error) {
	if d.raw.Name == "" {
		return nil, invalid("open", "the Device did not come from Devices")
	}
	providerName = cmp.Or(providerName, units.Clean(os.Getenv(providerVariable)))
	candidates := provider.Registered()
	native, hasNative := builtin[d.raw.Driver]
	if hasNative {
		candidates = slices.Insert(candidates, 0, native)
	}
	var failures error
	for i, p := range candidates {
		if providerName != "" && !strings.EqualFold(providerName, p.Name) {
			continue
		}
		c, err := newContext(d, p)
		if err == nil {
			return c, nil
		}
		if hasNative && i == 0 {
			if !isRefusal(err) {
				return nil, openError(d, err)
			}
			if len(candidates) == 1 {
				err = fmt.Errorf("%w (to try the system's libibverbs instead, import _ %q)", err, optInModule)
			}
		}
		failures = errors.Join(failures, err)
	}
	if failures != nil {
		return nil, openError(d, failures)
	}
	why := fmt.Sprintf("none is built in for driver id %d", d.raw.Driver)
	if providerName != "" {
		why = fmt.Sprintf("%q was asked for, and is not in this program or not for this card", providerName)
	}
	return nil, fmt.Errorf("verbs: open %s: %w: %s (to use the system's libibverbs, import _ %q)", d.Name, ErrNoProvider, why, optInModule)
}

// isRefusal reports whether another provider might succeed where one has failed with err.
func isRefusal(err error) bool {
	return errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.ENOTTY)
}

// shared holds the contexts that OpenShared has given out.
var shared struct {
	sync.Mutex
	contexts []*Context
}

// AnyIndex tells [OpenShared] to go by the GUID alone.
const AnyIndex = -1

// OpenShared returns the process's shared context for the device with this GUID
// and kernel index, as the connection manager reports them. Virtual functions can
// have equal GUIDs, often zero. If the index is [AnyIndex] or cannot be checked,
// and several devices match, OpenShared returns an error instead of guessing.
//
// While the context is open, a call with an index makes no system call. Give each
// reference back with [Context.Release]. The context closes once no reference and
// no object of it is left. One whose device was removed is not given out again.
func OpenShared(guid GUID, index int) (*Context, error) {
	shared.Lock()
	c := findShared(func(d Device) bool { return d.GUID == guid && d.Index == index })
	shared.Unlock()
	if c != nil {
		return c, nil
	}
	devices, err := Devices()
	if err != nil {
		return nil, err
	}
	// Where netlink is denied, every index is 0.
	if index != AnyIndex && slices.ContainsFunc(devices, func(d Device) bool { return d.Index != 0 }) {
		devices = slices.DeleteFunc(devices, func(d Device) bool { return d.Index != index })
	}
	switch devices = slices.DeleteFunc(devices, func(d Device) bool { return d.GUID != guid }); len(devices) {
	case 0:
		return nil, noDevice(" with GUID " + guid.String())
	case 1:
		return devices[0].OpenShared()
	}
	return nil, fmt.Errorf("verbs: %w: %s and %s both have GUID %v, and their indexes are unknown "+
		"(allow RDMA netlink, or give each virtual function a MAC address and bind its driver again)", ErrNoDevice, devices[0].Name, devices[1].Name, guid)
}

// OpenShared returns the process's shared context for the device; see [OpenShared].
func (d Device) OpenShared() (*Context, error) {
	shared.Lock()
	defer shared.Unlock()
	if c := findShared(func(other Device) bool { return other == d }); c != nil {
		return c, nil
	}
	c, err := d.Open()
	if err != nil {
		return nil, err
	}
	c.references = 1
	c.life.dependants.Store(1)
	c.life.unused = c.closeShared
	shared.contexts = append(shared.contexts, c)
	return c, nil
}

// findShared takes a reference to a matching context. The caller has locked shared.
func findShared(match func(Device) bool) *Context {
	for _, c := range shared.contexts {
		if c.kernel == kernel.Current() && match(c.device) && !c.removed.Load() && c.life.hold() == nil {
			c.references++
			return c
		}
	}
	return nil
}

// Release gives back a reference that OpenShared returned.
func (c *Context) Release() error {
	shared.Lock()
	if c.references == 0 {
		shared.Unlock()
		return invalid("release "+c.device.Name, "no reference from OpenShared is left")
	}
	c.references--
	shared.Unlock()
	c.life.release()
	return nil
}

// closeShared closes a shared context, unless someone has just taken it up again.
func (c *Context) closeShared() {
	if c.life.end(c.destroy) != nil {
		return
	}
	shared.Lock()
	defer shared.Unlock()
	shared.contexts = slices.DeleteFunc(shared.contexts, func(other *Context) bool { return other == c })
}
