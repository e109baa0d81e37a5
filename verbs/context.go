//go:build linux

package verbs

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A Context is an open device. It has two descriptors and one goroutine, which
// reads async events.
type Context struct {
	life       life
	p          provider.Context
	provider   string
	kernel     kernel.Kernel
	device     Device
	attr       DeviceAttr
	references int // from OpenShared; guarded by shared

	removed    atomic.Bool
	closing    chan struct{}
	background sync.WaitGroup

	mu            sync.RWMutex
	sources       map[provider.Token]source // the open CQs, QPs and SRQs
	channels      map[*CompChannel]struct{}
	regions       map[*MR]struct{} // keeps the collector away from pinned memory
	subscriptions []*Subscription
}

// lastToken is shared by all contexts, so that a PD's token also tells contexts apart.
var lastToken atomic.Uint64

func newToken() provider.Token { return provider.Token(lastToken.Add(1)) }

func newContext(d Device, p provider.Provider) (*Context, error) {
	c := &Context{
		life: life{kind: "context"}, provider: p.Name, kernel: kernel.Current(), device: d,
		closing:  make(chan struct{}),
		sources:  map[provider.Token]source{},
		channels: map[*CompChannel]struct{}{},
		regions:  map[*MR]struct{}{},
	}
	var err error
	if c.p, err = p.Open(provider.Device(d.raw)); err != nil {
		return nil, err
	}
	if c.attr, err = c.p.QueryDevice(); err != nil {
		return nil, errors.Join(err, c.p.Close())
	}
	c.background.Go(c.readEvents)
	if isSoftware(d) {
		c.background.Go(c.watchForRemoval)
	}
	return c, nil
}

// Close closes the device and ends its subscriptions. A shared context takes
// [Context.Release] instead.
func (c *Context) Close() error {
	if c.life.unused != nil {
		return invalid("close "+c.device.Name, "the context is shared; call Release")
	}
	return c.life.end(c.destroy)
}

func (c *Context) destroy() error {
	close(c.closing)
	_ = c.p.Close() // a descriptor is gone whatever close reports
	c.background.Wait()
	return nil
}

// Device returns the device that the context is for.
func (c *Context) Device() Device { return c.device }

// Provider returns the name of the provider in use: "mlx5", "rxe", "siw" or a registered one.
func (c *Context) Provider() string { return c.provider }

// Attr returns the device's identity and limits.
func (c *Context) Attr() DeviceAttr { return c.attr }

// Err returns an error matching [ErrDeviceRemoved] once the device has failed
// or gone, and nil before. Every object can still be closed then, and must be:
// the removal of a software device waits for that.
func (c *Context) Err() error {
	if c.removed.Load() {
		return c.removedError()
	}
	return nil
}

// call runs a provider's operation on an open object of a working device.
func (c *Context) call(l *life, op string, f func() error) error {
	return l.use(func() error {
		if err := c.Err(); err != nil {
			return err
		}
		return c.wrap(op, f())
	})
}

// create begins the life of an object on a working device.
func (c *Context) create(l *life, kind string, f func() error, parents ...*life) error {
	if err := c.Err(); err != nil {
		return err
	}
	return l.begin(kind, f, parents...)
}

// QueryPort returns the present state of a port. Ports are numbered from 1.
func (c *Context) QueryPort(port uint8) (attr PortAttr, err error) {
	if err := checkBounds("query port", bound{"the port", int(port), 1, c.attr.Ports}); err != nil {
		return attr, err
	}
	err = c.call(&c.life, "query port", func() error {
		attr, err = c.p.QueryPort(port)
		return err
	})
	return attr, err
}

// GIDs returns the used entries of every port's GID table.
func (c *Context) GIDs() (entries []GIDEntry, err error) {
	err = c.call(&c.life, "query GIDs", func() error {
		entries, err = c.p.GIDs()
		return err
	})
	return entries, err
}

// QueryGID returns one entry of a port's GID table.
func (c *Context) QueryGID(port uint8, index int) (GIDEntry, error) {
	entries, err := c.GIDs()
	if err != nil {
		return GIDEntry{}, err
	}
	i := slices.IndexFunc(entries, func(e GIDEntry) bool { return e.Port == port && e.Index == index })
	if i < 0 {
		return GIDEntry{}, invalid("query GID", "port %d of %s has no GID at index %d; GIDs lists those it has", port, c.device.Name, index)
	}
	return entries[i], nil
}

// QueryPKey returns one entry of a port's partition key table.
func (c *Context) QueryPKey(port uint8, index int) (uint16, error) {
	attr, err := c.QueryPort(port)
	if err == nil {
		err = checkBounds("query P_Key", bound{"the index", index, 0, attr.PKeyTableLen - 1})
	}
	if err != nil {
		return 0, err
	}
	text, err := c.kernel.Attribute(c.device.raw, fmt.Sprintf("ports/%d/pkeys/%d", port, index))
	if err != nil {
		return 0, c.wrap("query P_Key", err)
	}
	key, err := strconv.ParseUint(text, 0, 16)
	return uint16(key), c.wrap("query P_Key", err)
}

// update changes the context's tables.
func (c *Context) update(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}
