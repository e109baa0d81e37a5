//go:build linux

package model

import (
	"net/netip"
	"strings"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// control makes a call that fails only if the model has ended, which Close reports.
func (m *Model) control(c call) uint64 {
	value, _ := m.client.do(&c)
	return value
}

// Counters returns the counts so far. They include every doorbell rung before the call.
func (m *Model) Counters() (c Counters) {
	m.control(call{op: wire.GetCounts, out: [2][]byte{abi.Bytes(&c)}})
	return c
}

// Faults returns, and forgets, what the device has seen that correct software
// never does: malformed queue entries, overfilled work queues, doorbells for
// the wrong queue, and memory unmapped while in use.
func (m *Model) Faults() []string {
	text := make([]byte, wire.MaxPacket*3/4)
	text = text[:m.control(call{op: wire.TakeFaults, out: [2][]byte{text}})]
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
}

// SetLockedLimit limits the memory that each process may pin for regions and
// queues, as RLIMIT_MEMLOCK would. At first the limit is 0, which means none.
func (m *Model) SetLockedLimit(bytes int) {
	m.control(call{op: wire.SetLocked, args: [3]uint64{uint64(bytes)}})
}

// SetCommandDelay makes each firmware command take this long. A card does one at
// a time, and its data path goes on meanwhile. Creating, changing or destroying
// a PD, region or queue is one command, and querying a port is two.
func (m *Model) SetCommandDelay(d time.Duration) {
	m.control(call{op: wire.SetDelay, args: [3]uint64{uint64(d)}})
}

// LoseRequests loses the next n connection or SIDR requests. The kernel sends each again after 4 seconds.
func (m *Model) LoseRequests(n int) {
	m.control(call{op: wire.LoseRequests, args: [3]uint64{uint64(n)}})
}

// QPs lists the queue pairs of all processes, oldest first.
func (m *Model) QPs() (all []QP) {
	for after := uint32(0); ; after = all[len(all)-1].Number {
		page := make([]QP, 256)
		n := m.control(call{op: wire.ListQPs, args: [3]uint64{uint64(after)}, out: [2][]byte{abi.SliceBytes(page)}})
		if all = append(all, page[:n]...); int(n) < len(page) {
			return all
		}
	}
}

// FailQP puts a queue pair in the error state, with a fatal event. Its peer is told nothing.
func (m *Model) FailQP(number uint32) {
	m.control(call{op: wire.FailQP, args: [3]uint64{uint64(number)}})
}

// SilenceQP loses every packet to and from a queue pair, or stops doing so.
func (m *Model) SilenceQP(number uint32, silent bool) {
	c := call{op: wire.SilenceQP, args: [3]uint64{uint64(number)}}
	if silent {
		c.args[1] = 1
	}
	m.control(c)
}

// Unplug is [Device.Unplug] for every card.
func (m *Model) Unplug() { m.eachCard(Device.Unplug) }

// Plug is [Device.Plug] for every card.
func (m *Model) Plug() { m.eachCard(Device.Plug) }

// Cut is [Device.Cut] for every card.
func (m *Model) Cut() { m.eachCard(Device.Cut) }

// Mend is [Device.Mend] for every card.
func (m *Model) Mend() { m.eachCard(Device.Mend) }

func (m *Model) eachCard(f func(Device)) {
	for n := range m.client.machine.Cards {
		f(m.Card(n))
	}
}

// A Device is one card of a running model.
type Device struct {
	model  *Model
	number int
}

// Card returns the device that Machine.Cards[n] describes.
func (m *Model) Card(n int) Device {
	_ = m.client.machine.Cards[n]
	return Device{m, n}
}

// Name returns the device's name: mlx5_0, mlx5_1 and so on.
func (d Device) Name() string { return wire.CardName(d.number) }

// Addr returns the card's first address, 127.0.N.1. It also starts with 127.0.N.2.
func (d Device) Addr() netip.Addr { return wire.CardAddr(d.number, 1) }

func (d Device) change(what wire.Change, addr netip.Addr) {
	d.model.control(call{op: wire.ChangeCard, args: [3]uint64{uint64(d.number), uint64(what)}, in: [2][]byte{addr.AsSlice()}})
}

// Unplug removes the device. Its ids get a removal event, its contexts a fatal
// event, and commands on them fail from then on.
func (d Device) Unplug() { d.change(wire.Unplug, netip.Addr{}) }

// Plug brings the device back, with a new index.
func (d Device) Plug() { d.change(wire.Plug, netip.Addr{}) }

// Cut loses every packet of the card, with no event, until [Device.Mend]. Reliable
// requests fail when their retries run out; the connection manager's messages wait.
func (d Device) Cut() { d.change(wire.Cut, netip.Addr{}) }

// Mend ends a [Device.Cut].
func (d Device) Mend() { d.change(wire.Mend, netip.Addr{}) }

// PortDown is like [Device.Cut], but the port reports it by an event and by its state.
func (d Device) PortDown() { d.change(wire.PortDown, netip.Addr{}) }

// PortUp ends a [Device.PortDown].
func (d Device) PortUp() { d.change(wire.PortUp, netip.Addr{}) }

// FailQPs is [Model.FailQP] for every queue pair of the card.
func (d Device) FailQPs() { d.change(wire.FailQPs, netip.Addr{}) }

// DropGroups fails every multicast membership of the card with an event, as a
// subnet manager's restart does. The card gets no more of a group's datagrams until it joins again.
func (d Device) DropGroups() { d.change(wire.DropGroups, netip.Addr{}) }

// StopManager makes the path queries of an InfiniBand card time out from now on.
func (d Device) StopManager() { d.change(wire.StopManager, netip.Addr{}) }

// AddAddr gives the card another address.
func (d Device) AddAddr(addr netip.Addr) { d.change(wire.AddAddr, addr) }

// RemoveAddr takes an address from the card. Its ids are not told.
func (d Device) RemoveAddr(addr netip.Addr) { d.change(wire.RemoveAddr, addr) }

// TakeAddr moves an address here from another card, as a bond's failover does.
// The ids that are bound to it stay on the old card, and get an address-change event.
func (d Device) TakeAddr(addr netip.Addr) { d.change(wire.TakeAddr, addr) }
