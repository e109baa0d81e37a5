//go:build linux

package rdma

import (
	"net"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
)

func TestCostIsWhatTheKernelCounts(t *testing.T) {
	for _, pageSize := range []int{0, 64 << 10} {
		t.Run("", func(t *testing.T) {
			leaktest.Check(t)
			m := model.StartWith(t, model.Machine{PageSize: pageSize, PinsZeroPage: true})
			s := newServer(t, loopback)
			s.pair(t) // pins the page of doorbell records that lanes share
			for _, c := range []struct{ dialer, listener int }{{MinRing, DefaultRing}, {DefaultRing, MinRing}, {DefaultRing, DefaultRing}} {
				before, ring := m.Counters().Live.LockedBytes, min(c.dialer, c.listener)
				s.ring = c.dialer
				a, b := s.pairOf(t, c.listener)
				pinned, rings := m.Counters().Live.LockedBytes-before, 2*max(ring, kernel.CurrentPinning().PageSize)
				if pinned != 2*Cost(ring).Locked || a.Ring != ring || b.Ring != ring || a.Locked() != rings || b.Locked() != rings {
					t.Errorf("%+v: two ends pin %d bytes, and each costs %d; they report %d and %d", c, pinned, Cost(ring).Locked, a.Locked(), b.Locked())
				}
				exchange(t, a, b, 2*ring)
			}
		})
	}
}

func TestNothingIsPinnedForARefusedRequest(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	check(t, SelfTest(bounded(t)))
	before := m.Counters().Registrations
	_, err := s.dial(bounded(t), func(q link.Request) {
		q.Route()
		if live := m.Counters().Live; live.QPs != 1 {
			t.Errorf("before Accept there are %d queue pairs; only the dialer needs one", live.QPs)
		}
		q.Refuse(errAnswered)
	})
	if after := m.Counters(); err == nil || after.Registrations != before || after.Live.LockedBytes != 0 {
		t.Errorf("%d registrations, and %d bytes still pinned: %v", after.Registrations-before, after.Live.LockedBytes, err)
	}
}

func TestTooLittleLockedMemory(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	check(t, SelfTest(bounded(t)))
	s.ring = MaxRing
	// Both ends count against one limit here. The listener pins its rings first.
	for limit, text := range map[int]string{MaxRing: "the listener has too little", 3 * MaxRing: "while setting up the local device"} {
		m.SetLockedLimit(limit)
		_, err := s.dial(bounded(t), func(q link.Request) {
			if lane, err := q.Accept(t.Context(), secret, MaxRing, s.options); err == nil {
				start(t, lane)
			}
		})
		wantError(t, err, reason.LockedMemory, text)
		eventually(t, "nothing is pinned", func() bool { return m.Counters().Live.LockedBytes == 0 })
	}
}

func TestCommandsPerLane(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	s.pair(t)
	const pairs = 10
	before, began := m.Counters(), time.Now()
	for range pairs {
		s.pair(t)
	}
	after := m.Counters()
	// Each end makes a PD, two regions and two queues, and changes its queue pair
	// three times. The port is queried, with two commands, once a second.
	most := uint64(pairs*2*8 + 2*(1+time.Since(began)/cacheLifetime))
	if commands := after.FirmwareCommands - before.FirmwareCommands; commands > most || after.Listings != before.Listings {
		t.Errorf("%d firmware commands, want at most %d; the devices were listed %d times", commands, most, after.Listings-before.Listings)
	}
}

func TestDeviceStaysOpenWhileListening(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	a, b := s.pair(t)
	device := func() (d *device) {
		devices.Lock()
		defer devices.Unlock()
		for _, open := range devices.open {
			if len(open.lanes) == 0 && open.idle == nil {
				d = open
			}
		}
		return d
	}
	a.free()
	b.free()
	eventually(t, "the device is open, with no lane and no timer to close it", func() bool { return device() != nil })
	s.Close()
	eventually(t, "it is closed", func() bool { return m.Counters().Live.Contexts == 0 })
}

func TestLanesSpreadOverVectors(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	m := startModel(t, model.Card{Vectors: 4})
	s := newServer(t, loopback)
	for range 4 {
		a, b := s.pair(t)
		carries(t, a, b, "awake")
	}
	if c := m.Counters(); !slices.Equal(c.Cards[0].CQs[:4], []int64{2, 2, 2, 2}) || c.Live.CompletionChannels != 4 {
		t.Errorf("queues by vector: %v, on %d channels", c.Cards[0].CQs[:4], c.Live.CompletionChannels)
	}
}

func TestNoArmingWhileACallerSpins(t *testing.T) {
	startModel(t)
	a, b := newServer(t, loopback).pair(t)
	carries(t, b, a, "the first bytes end the arming that Start asks for")
	armed := a.state(func(d *driver) bool { return d.armed })
	eventually(t, "the queue is not armed", func() bool {
		carries(t, b, a, "an event disarms it")
		b.Poll()
		return !armed()
	})
	eventually(t, "the reader's queue is not armed either", func() bool {
		a.write([]byte{'x'})
		return b.state(func(d *driver) bool { return !d.armed && !d.awaitsBytes })()
	})
	a.driver().spinners.Add(1)
	for range 2 * receives { // more than the idle reader has receives for
		a.write([]byte{'x'})
	}
	if armed() {
		t.Error("the queue was armed under a spinning caller")
	}
	a.driver().endSpin()
	eventually(t, "the bytes that were held back arrive with no further call", func() bool {
		b.Poll()
		return b.driver().inbound.Published() == a.Send.Position()
	})
}

func TestCachesFollowTheKernel(t *testing.T) {
	for _, card := range []model.Card{{}, {Unplugged: true}, {}} {
		t.Run("", func(t *testing.T) {
			m := startModel(t, card)
			before, began := m.Counters().Listings, time.Now()
			for range 100 {
				if err := CheckHost(); (err != nil) != card.Unplugged || err != nil && reason.KindOf(err) != reason.NoDevice {
					t.Fatalf("CheckHost gave %v for %+v", err, card)
				}
			}
			if n := m.Counters().Listings - before; n > uint64(1+time.Since(began)/cacheLifetime) {
				t.Errorf("the devices were listed %d times", n)
			}
			m.Plug()
			eventually(t, "the device is found", func() bool { return CheckHost() == nil })
		})
	}
}

func TestSelfTestNeedsOneGoodDevice(t *testing.T) {
	m := startModel(t, model.Card{NoLoopback: true}, model.Card{})
	check(t, SelfTest(bounded(t)))
	s := newServer(t, m.Card(1).Addr())
	s.from, s.options.SelfTest = m.Card(0).Addr(), true
	_, err := s.dial(bounded(t), nil)
	wantError(t, err, reason.SelfTest, "mlx5_0 failed its loopback self-test")
	before := m.Counters().Commands
	if check(t, SelfTest(t.Context())); m.Counters().Commands != before {
		t.Error("a known result cost a command")
	}
	s.options.SelfTest = false
	a, b := s.pair(t)
	carries(t, a, b, "the rdma network does without the test")
}

func TestFailedSelfTestIsForgotten(t *testing.T) {
	m := startModel(t)
	m.Card(0).PortDown()
	wantError(t, SelfTest(bounded(t)), reason.SelfTest, "self-test")
	m.Card(0).PortUp()
	eventually(t, "the device passes", func() bool { return SelfTest(t.Context()) == nil })
}

func TestAddresses(t *testing.T) {
	m := startModel(t, model.Card{ForeignGID: true}, model.Card{NUMANode: 1})
	second := m.Card(1)
	want := Address{IP: second.Addr(), Interface: "lo", Device: second.Name(), NUMANode: 1}
	all := must(Addresses())
	if !slices.Contains(all, want) || slices.ContainsFunc(all, func(a Address) bool { return !a.IP.IsLoopback() }) {
		t.Errorf("the addresses are %v", all)
	}
	if got, err := Locate(second.Addr()); got != want {
		t.Errorf("Locate gave %v, %v", got, err)
	}
	if got, err := Locate(netip.MustParseAddr("127.9.9.9")); got.IP != loopback {
		t.Errorf("by the route, Locate gave %v, %v", got, err)
	}
	second.PortDown()
	eventually(t, "a port that is down has no address", func() bool { return !slices.Contains(must(Addresses()), want) })
}

func TestLabAddresses(t *testing.T) {
	labtest.Need(t)
	want := Address{IP: labtest.Self.IPv4(), Interface: labtest.Interface, Device: labtest.Device(), NUMANode: -1, IWARP: labtest.Driver() == "siw"}
	if got, err := Locate(labtest.Peer.IPv4()); got != want {
		t.Errorf("Locate gave %+v, %v; want %+v", got, err, want)
	}
	if got, err := Locate(labtest.Peer.IPv6()); got.IP != labtest.Self.IPv6() {
		t.Errorf("for IPv6, Locate gave %+v, %v", got, err)
	}
	_, err := Locate(loopback)
	wantError(t, err, reason.NoDevice, "Options.Fabric")
}

func TestInfiniBandAddresses(t *testing.T) {
	lo := must(net.InterfaceByName("lo"))
	gid := verbs.GIDEntry{Type: verbs.GIDTypeIB, GID: verbs.GID{0xfe, 0x80, 8: 1, 15: 9}}
	lo.HardwareAddr = append(make([]byte, 4), gid.GID[:]...)
	if got := gidAddresses(gid, false, lo); !slices.Contains(got, loopback) {
		t.Errorf("an interface on the port has addresses %v", got)
	}
	gid.GID[15]++
	if got := gidAddresses(gid, false, lo); got != nil {
		t.Errorf("an interface on another port has addresses %v", got)
	}
}

func TestTrafficClass(t *testing.T) {
	startModel(t)
	trafficClass(t, loopback)
}

func TestLabTrafficClass(t *testing.T) {
	labtest.Need(t)
	trafficClass(t, labtest.Self.IPv4())
}

// The class is part of the path, which the dialer's request gives to the listener.
func trafficClass(t *testing.T, ip netip.Addr) {
	s := newServer(t, ip)
	s.options.TrafficClass = 106
	var accepted *end
	lane, err := s.dial(bounded(t), func(q link.Request) {
		accepted = start(t, must(q.Accept(bounded(t), secret, s.ring, link.Options{Fixed: true, TrafficClass: 32})))
	})
	check(t, err)
	for _, e := range []*end{start(t, lane), accepted} {
		if attr := must(e.driver().qp.(*verbs.QP).Query()); attr.Path.TrafficClass != 106 || attr.Access&verbs.RemoteRead != 0 {
			t.Errorf("a queue pair has class %d and access %v", attr.Path.TrafficClass, attr.Access)
		}
	}
}
