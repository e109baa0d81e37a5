//go:build linux

package device

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"time"

	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

var (
	be     = binary.BigEndian // whatever the card reads or writes
	native = binary.NativeEndian
)

// A device is the whole machine: its cards, the fabric between them, and the kernel.
type device struct {
	cfg    Config
	counts wire.Counters
	faults []byte // lines of text

	cards        []*card
	lockLimit    int64  // per process; 0 for none
	pinUnit      uint64 // the page size, for counting pinned memory
	commandDelay time.Duration

	now    time.Time
	timers []timer // soonest first

	contexts []*context
	serial   uint32 // the last number given to a CQ, QP, SRQ or key
	qps      map[uint32]*qp
	keys     map[uint32]*mr
	groups   map[netip.Addr][]*qp // multicast attachments
	ready    []*qp                // those with send queue entries to carry out
	bounce   []byte               // payload on its way between two processes

	manager
}

func newDevice(cfg Config) *device {
	d := &device{
		cfg: cfg, serial: 0x100, pinUnit: cmp.Or(uint64(cfg.PageSize), pageSize),
		qps: map[uint32]*qp{}, keys: map[uint32]*mr{}, groups: map[netip.Addr][]*qp{},
		bounce:  make([]byte, 128<<10),
		manager: manager{ports: map[portKey][]*cmID{}},
	}
	for _, c := range cfg.Cards {
		d.addCard(c)
	}
	return d
}

// number returns a 24-bit number that no earlier object had, for 16 million objects.
func (d *device) number() uint32 {
	if d.serial++; d.serial == multicastQPN {
		d.serial = 0x101
	}
	return d.serial
}

// step notices doorbells and gives each busy queue pair one turn. It reports
// whether anything happened. If thorough, no doorbell is left for later.
func (d *device) step(thorough bool) (busy bool) {
	d.now = time.Now()
	for len(d.timers) > 0 && !d.timers[0].at.After(d.now) {
		t := d.timers[0]
		d.timers = d.timers[1:]
		t.fire()
	}
	for _, ctx := range d.contexts {
		for _, u := range ctx.uars.all() {
			busy = u.poll(thorough) || busy
		}
	}
	turn := len(d.ready)
	for _, q := range d.ready[:turn] {
		q.scheduled = false
		q.work()
	}
	d.ready = slices.Delete(d.ready, 0, turn)
	return busy || turn > 0
}

type timer struct {
	at   time.Time
	fire func()
}

func (d *device) after(delay time.Duration, fire func()) {
	at := time.Now().Add(delay)
	i, _ := slices.BinarySearchFunc(d.timers, at, func(t timer, at time.Time) int { return t.at.Compare(at) })
	d.timers = slices.Insert(d.timers, i, timer{at, fire})
}

// fault records something that correct software never does.
func (d *device) fault(format string, args ...any) {
	d.tracef(format, args...)
	if len(d.faults) < wire.MaxPacket/2 {
		d.faults = fmt.Appendf(d.faults, format+"\n", args...)
	}
}

func (d *device) tracef(format string, args ...any) {
	if d.cfg.Trace != nil {
		fmt.Fprintf(d.cfg.Trace, "model: "+format+"\n", args...)
	}
}

// ceilPow2 returns the least power of two that is at least n and at least 1.
func ceilPow2(n uint32) uint32 { return 1 << bits.Len32(max(n, 1)-1) }

// without removes v from s.
func without[T comparable](s []T, v T) []T {
	if i := slices.Index(s, v); i >= 0 {
		return slices.Delete(s, i, i+1)
	}
	return s
}
