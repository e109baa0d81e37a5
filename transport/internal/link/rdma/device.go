//go:build linux

package rdma

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/shared"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

// eventChannel serves every id of the process.
var eventChannel = shared.Resource[*cm.Channel]{Open: cm.Open}

// deviceGrace spares a run of short connections from reopening the device.
const deviceGrace = 250 * time.Millisecond

// A device is what the links on one device share: a completion channel, and
// the goroutine that hears from it.
type device struct {
	context *verbs.Context
	channel *verbs.CompChannel
	near    []int // cores

	// Guarded by devices.
	links map[*link]struct{}
	idle  *time.Timer
}

var devices struct {
	sync.Mutex
	open map[*verbs.Context]*device
}

func joinDevice(c *verbs.Context, l *link) (*device, error) {
	devices.Lock()
	defer devices.Unlock()
	d := devices.open[c]
	if d == nil {
		channel, err := c.CreateCompChannel()
		if err != nil {
			return nil, err
		}
		d = &device{context: c, channel: channel, near: nearCores(c.Device().Name), links: map[*link]struct{}{}}
		if devices.open == nil {
			devices.open = map[*verbs.Context]*device{}
		}
		devices.open[c] = d
		go d.dispatch()
	}
	d.links[l] = struct{}{}
	return d, nil
}

// leave follows the destruction of the link's completion queue.
func (d *device) leave(l *link) {
	devices.Lock()
	defer devices.Unlock()
	if delete(d.links, l); len(d.links) == 0 && d.idle == nil {
		d.idle = time.AfterFunc(deviceGrace, d.closeIfIdle)
	}
}

func (d *device) closeIfIdle() {
	devices.Lock()
	defer devices.Unlock()
	if d.idle = nil; len(d.links) == 0 {
		d.forget()
		_ = d.channel.Close() // it has no queues left
	}
}

func (d *device) forget() {
	if devices.open[d.context] == d {
		delete(devices.open, d.context)
	}
}

// dispatch wakes sleepers and makes progress for links that nobody is polling.
func (d *device) dispatch() {
	for {
		cq, err := d.channel.Wait(context.Background())
		if err != nil {
			d.failAll(err)
			return
		}
		if l, ok := cq.UserData().(*link); ok {
			l.notified()
		}
	}
}

func (d *device) failAll(err error) {
	devices.Lock()
	d.forget()
	links := make([]*link, 0, len(d.links))
	for l := range d.links {
		links = append(links, l)
	}
	devices.Unlock()
	for _, l := range links {
		l.fail(err)
	}
}

// nearCores returns the cores of the device's NUMA node, if it has one.
func nearCores(name string) []int {
	b, _ := os.ReadFile("/sys/class/infiniband/" + name + "/device/local_cpulist")
	return parseCores(string(b))
}

// parseCores parses a list such as "0-3,8".
func parseCores(list string) (cores []int) {
	for span := range strings.SplitSeq(strings.TrimSpace(list), ",") {
		from, to, isRange := strings.Cut(span, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 12)
		last, lastErr := strconv.ParseUint(to, 10, 12)
		if firstErr != nil || lastErr != nil {
			return nil
		}
		for core := first; core <= last; core++ {
			cores = append(cores, int(core))
		}
	}
	return cores
}

// classify gives an error from the layers below its kind.
func classify(err error) error {
	for _, c := range [...]struct {
		cause error
		kind  reason.Kind
	}{
		{verbs.ErrLockedMemory, reason.LockedMemory},
		{verbs.ErrPermission, reason.Permission},
		{verbs.ErrNoDevice, reason.NoDevice},
		{verbs.ErrDeviceRemoved, reason.NoDevice},
		{verbs.ErrNoProvider, reason.Unsupported},
	} {
		if errors.Is(err, c.cause) {
			return reason.New(c.kind, "%w", err)
		}
	}
	return err
}
