//go:build linux

package device

import (
	"cmp"
	"math/bits"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// A card is one RDMA device with one RoCE port. All cards are on one fabric.
type card struct {
	wire.Card
	dev     *device
	number  int
	counts  *wire.CardCounters
	gids    []gid               // by index
	dropped map[netip.Addr]bool // groups that it must join again

	present   bool
	index     uint32    // changes when the card comes back
	cut       bool      // every packet is lost, with no event
	down      bool      // the port is down
	unmanaged bool      // the subnet manager does not answer
	busyUntil time.Time // when the firmware will have done the commands so far
}

func (d *device) addCard(cfg wire.Card) {
	n := len(d.cards)
	c := &card{Card: cfg, dev: d, number: n, counts: &d.counts.Cards[n], present: !cfg.Unplugged, dropped: map[netip.Addr]bool{}}
	c.Vectors, c.FirstUAR = cmp.Or(c.Vectors, 4), cmp.Or(c.FirstUAR, 0x40)
	// Unique, so that what a process has learnt of one model does not pass for true of the next.
	c.index = uint32(os.Getpid())<<8 + uint32(n)
	if n == 0 {
		c.setGIDs(0, netip.IPv6Loopback())
	}
	if c.ForeignGID {
		c.setGIDs(2, wire.ForeignAddr)
	}
	c.setGIDs(firstFreeGID, wire.CardAddr(n, 1))
	c.setGIDs(firstFreeGID+2, wire.CardAddr(n, 2))
	d.cards = append(d.cards, c)
}

func (c *card) guid() uint64 {
	if c.ZeroGUID {
		return 0
	}
	return wire.NodeGUID + uint64(c.number)
}

// wireGUID is big-endian, as replies hold it.
func (c *card) wireGUID() uint64 { return bits.ReverseBytes64(c.guid()) }

// pathMTU returns the code of the largest packet that the card's interface carries.
func (c *card) pathMTU() uint8 {
	return uint8(bits.Len(uint(cmp.Or(c.PathMTU, 4096))) - 8)
}

// reaches says whether packets pass between two cards. other may be nil, for a place beyond the model.
func (c *card) reaches(other *card) bool {
	return !c.cut && !c.down && (other == nil || !other.cut && !other.down) && (c != other || !c.NoLoopback)
}

// runFirmware queues commands for the firmware, which does one at a time, and returns how long the caller waits.
func (c *card) runFirmware(commands int) time.Duration {
	c.dev.counts.FirmwareCommands += uint64(commands)
	if commands == 0 || c.dev.commandDelay == 0 {
		return 0
	}
	now := time.Now()
	wait := max(c.busyUntil.Sub(now), 0) + time.Duration(commands)*c.dev.commandDelay
	c.busyUntil = now.Add(wait)
	return wait
}

func (d *device) listCards(c *call) {
	d.counts.Listings++
	var list []wire.Listing
	for _, k := range d.cards {
		if k.present {
			list = append(list, wire.Listing{GUID: k.guid(), Card: uint32(k.number), Index: k.index})
		}
	}
	copy(c.out[0], abi.SliceBytes(list))
	c.value = uint64(len(list))
}

func (d *device) card(number uint64) (*card, error) {
	if number >= uint64(len(d.cards)) {
		return nil, refuse(unix.ENOENT, "no card %d", number)
	}
	return d.cards[number], nil
}

// cardWith returns the card that has an address, or nil.
func (d *device) cardWith(addr netip.Addr) *card {
	for _, c := range d.cards {
		if _, ok := c.gidOf(addr); ok {
			return c
		}
	}
	return nil
}

func (c *card) change(what wire.Change, addr netip.Addr) {
	d := c.dev
	switch what {
	case wire.Unplug:
		c.unplug()
	case wire.Plug:
		if !c.present {
			c.present, c.index = true, c.index+wire.MaxCards
		}
	case wire.Cut, wire.Mend:
		c.cut = what == wire.Cut
	case wire.PortDown:
		c.down = true
		c.announce(eventPortError)
	case wire.PortUp:
		c.down = false
		c.announce(eventPortActive)
	case wire.FailQPs:
		for _, q := range d.qps {
			if q.ctx.card == c {
				q.failWith(eventQPFatal)
			}
		}
	case wire.DropGroups:
		d.dropGroups(c)
	case wire.StopManager:
		c.unmanaged = true
	case wire.AddAddr:
		c.addAddr(addr)
	case wire.RemoveAddr:
		c.removeAddr(addr)
	case wire.TakeAddr:
		if old := d.cardWith(addr); old != nil {
			old.removeAddr(addr)
			defer d.announceAddrChange(old, addr)
		}
		c.addAddr(addr)
	}
	d.retransmit()
}

// unplug removes the card. The driver supports disassociation
// (core/uverbs_main.c), so removal does not wait for its users.
func (c *card) unplug() {
	c.present = false
	c.dev.removeFromManager(c)
	for _, ctx := range slices.Clone(c.dev.contexts) {
		if ctx.card == c {
			ctx.disassociate()
		}
	}
}

// announce gives every context of the card an event about its port.
func (c *card) announce(event uint32) {
	for _, ctx := range c.dev.contexts {
		if ctx.card == c && ctx.async != nil {
			ctx.async.pushAsync(portNumber, event, nil)
		}
	}
}

// A gid is an entry of a port's GID table.
type gid struct {
	index uint8
	addr  netip.Addr
	kind  uint32
}

func (g gid) foreign() bool { return g.addr == wire.ForeignAddr }

// firstFreeGID leaves a hole in the table, as cards have.
const firstFreeGID = 4

// setGIDs gives an address a RoCE v1 entry ahead of its v2 entry, as on a card.
func (c *card) setGIDs(index uint8, addr netip.Addr) {
	c.gids = append(c.gids, gid{index, addr, abi.IB_UVERBS_GID_TYPE_ROCE_V1}, gid{index + 1, addr, abi.IB_UVERBS_GID_TYPE_ROCE_V2})
	slices.SortFunc(c.gids, func(a, b gid) int { return cmp.Compare(a.index, b.index) })
}

func (c *card) addAddr(addr netip.Addr) {
	for index := uint8(firstFreeGID); ; index += 2 {
		if _, used := c.gidAt(index); !used {
			c.setGIDs(index, addr)
			c.announce(eventGIDChange)
			return
		}
	}
}

func (c *card) removeAddr(addr netip.Addr) {
	c.gids = slices.DeleteFunc(c.gids, func(g gid) bool { return g.addr == addr })
	c.announce(eventGIDChange)
}

func (c *card) findGID(match func(gid) bool) (gid, bool) {
	if i := slices.IndexFunc(c.gids, match); i >= 0 {
		return c.gids[i], true
	}
	return gid{}, false
}

func (c *card) gidAt(index uint8) (gid, bool) {
	return c.findGID(func(g gid) bool { return g.index == index })
}

// gidOf returns the RoCE v2 entry of one of the card's own addresses.
func (c *card) gidOf(addr netip.Addr) (gid, bool) {
	return c.findGID(func(g gid) bool { return g.addr == addr && !g.foreign() && g.kind == abi.IB_UVERBS_GID_TYPE_ROCE_V2 })
}

func (c *card) listGIDs(call *call) {
	var entries []abi.GIDEntry
	for _, g := range c.gids {
		raw := g.addr.As16()
		entries = append(entries, abi.GIDEntry{
			GID: abi.Decode[[2]uint64](raw[:]), GIDIndex: uint32(g.index),
			PortNum: portNumber, GIDType: g.kind, NetdevIfindex: loopbackIndex,
		})
	}
	copy(call.out[0], abi.SliceBytes(entries))
	call.value = uint64(len(entries))
}
