//go:build linux

package rdma

import (
	"context"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

const (
	// deviceGrace is how long a device stays open after its last lane. It stays
	// open anyway while the process listens.
	deviceGrace = 250 * time.Millisecond
	// maxChannels bounds the descriptors and goroutines that take a device's interrupts.
	maxChannels = 8
)

// A device is what the lanes on one device share.
type device struct {
	context *verbs.Context
	near    []int // cores

	// Guarded by devices.
	lanes    map[*driver]*channel // nil until the lane has a completion queue
	channels []*channel
	idle     *time.Timer
	failed   bool
}

// A channel is a completion channel with its own interrupt vector and goroutine.
type channel struct {
	*verbs.CompChannel
	vector int
	lanes  int
}

var devices struct {
	sync.Mutex
	open  map[*verbs.Context]*device
	ports int // how many are listening
}

func joinDevice(c *verbs.Context, lane *driver) *device {
	devices.Lock()
	defer devices.Unlock()
	d := devices.open[c]
	if d == nil {
		d = &device{context: c, near: nearCores(c.Device().Name), lanes: map[*driver]*channel{}}
		if devices.open == nil {
			devices.open = map[*verbs.Context]*device{}
		}
		devices.open[c] = d
	}
	d.lanes[lane] = nil
	return d
}

type devicePort struct {
	device verbs.Device
	port   uint8
}

var mtus cache[devicePort, verbs.MTU]

// portMTU returns a port's active MTU. Asking a card takes several firmware commands.
func portMTU(c *verbs.Context, port uint8) (verbs.MTU, error) {
	return mtus.get(devicePort{c.Device(), port}, func() (verbs.MTU, error) {
		attr, err := c.QueryPort(port)
		return attr.ActiveMTU, err
	})
}

// channelFor gives a lane the channel that has the fewest, or a new one.
func (d *device) channelFor(lane *driver) (_ *verbs.CompChannel, vector int, _ error) {
	devices.Lock()
	defer devices.Unlock()
	var best *channel
	for _, c := range d.channels {
		if best == nil || c.lanes < best.lanes {
			best = c
		}
	}
	if best == nil || best.lanes > 0 && len(d.channels) < min(runtime.GOMAXPROCS(0), maxChannels) {
		made, err := d.context.CreateCompChannel()
		if err != nil {
			return nil, 0, err
		}
		// Processes start from different vectors, so that they do not all share the first.
		best = &channel{CompChannel: made, vector: os.Getpid() + len(d.channels)}
		d.channels = append(d.channels, best)
		go d.dispatch(made)
	}
	best.lanes++
	d.lanes[lane] = best
	return best.CompChannel, best.vector, nil
}

// leave follows the destruction of the lane's completion queue.
func (d *device) leave(lane *driver) {
	devices.Lock()
	defer devices.Unlock()
	if c := d.lanes[lane]; c != nil {
		c.lanes--
	}
	delete(d.lanes, lane)
	d.closeSoon()
}

// countPorts changes the number of listening ports, which keep devices open.
func countPorts(delta int) {
	devices.Lock()
	defer devices.Unlock()
	devices.ports += delta
	for _, d := range devices.open {
		d.closeSoon()
	}
}

// unused reports whether the device can be closed. Only its channels keep it
// open and learn of its removal, so without one it is not worth keeping.
func (d *device) unused() bool {
	return len(d.lanes) == 0 && (devices.ports == 0 || d.failed || len(d.channels) == 0)
}

func (d *device) closeSoon() {
	if d.unused() && d.idle == nil {
		d.idle = time.AfterFunc(deviceGrace, d.closeIfUnused)
	}
}

func (d *device) closeIfUnused() {
	devices.Lock()
	var channels []*channel
	d.idle = nil
	if d.unused() {
		d.forget()
		channels, d.channels = d.channels, nil
	}
	devices.Unlock()
	for _, c := range channels {
		_ = c.Close() // it has no queues left
	}
}

func (d *device) forget() {
	if devices.open[d.context] == d {
		delete(devices.open, d.context)
	}
}

// dispatch wakes sleepers and makes progress for lanes that nobody is polling.
func (d *device) dispatch(c *verbs.CompChannel) {
	for {
		cq, err := c.Wait(context.Background())
		if err != nil {
			d.failAll(err)
			return
		}
		if lane, ok := cq.UserData().(*driver); ok {
			lane.notified()
		}
	}
}

func (d *device) failAll(err error) {
	devices.Lock()
	defer devices.Unlock()
	if d.failed || len(d.channels) == 0 {
		return
	}
	d.failed = true
	d.forget()
	d.closeSoon()
	for lane := range d.lanes {
		go lane.fail(err)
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
