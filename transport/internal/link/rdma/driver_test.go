//go:build linux

package rdma

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// The contract of link.Driver, as cases that run on every kind of device.
var contract = []struct {
	name string
	test func(*testing.T, *server)
}{
	{"bytes in both directions", bothDirections},
	{"the listener speaks first", listenerFirst},
	{"news comes unasked", newsUnasked},
	{"end markers", endMarkers},
	{"shut after the peer has closed", shutAfterClosed},
	{"hurried credit", hurriedCredit},
	{"stop", stopping},
	{"a loan outlives Free", loanOutlivesFree},
	{"a quiet path is not dead", quietPath},
}

func runContract(t *testing.T, s *server) {
	for _, c := range contract {
		t.Run(c.name, func(t *testing.T) {
			own := *s
			c.test(t, &own)
		})
	}
}

func TestContract(t *testing.T) {
	for name, card := range map[string]model.Card{
		"ConnectX":                   {},
		"96 inline bytes":            {MaxInline: 96},
		"no inline bytes":            {MaxInline: model.IgnoresInline},
		"no immediates":              {NoWriteImm: true},
		"no immediates, none inline": {NoWriteImm: true, MaxInline: model.IgnoresInline},
	} {
		t.Run(name, func(t *testing.T) {
			startModel(t, card)
			runContract(t, newServer(t, loopback))
		})
	}
}

func TestLabContract(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	runContract(t, newServer(t, labtest.Self.IPv4()))
	a, b := newServer(t, labtest.Self.IPv6()).pair(t)
	carries(t, a, b, "over IPv6")
}

func bothDirections(t *testing.T, s *server) {
	for _, mode := range []wait.Mode{wait.Adaptive, wait.Sleep} {
		s.options.Wait = link.WaitMode(mode)
		a, b := s.pair(t)
		exchange(t, a, b, 300<<10)
	}
}

func listenerFirst(t *testing.T, s *server) {
	ctx := bounded(t)
	var listener *end
	lane, err := s.dial(ctx, func(q link.Request) {
		listener = start(t, must(q.Accept(ctx, secret, s.ring, s.options)))
		listener.write([]byte("early")) // perhaps before the peer is ready, so it must be held back
	})
	check(t, err)
	dialer := start(t, lane)
	if got := dialer.read(5); string(got) != "early" || !dialer.PeerReady() || !listener.PeerReady() {
		t.Errorf("read %q; ready: %v, %v", got, dialer.PeerReady(), listener.PeerReady())
	}
}

// changesAfter calls act, and waits for news with no call of the driver that would poll.
func changesAfter(t *testing.T, e *end, what string, act func(), holds func(*driver) bool) {
	t.Helper()
	before := e.changes.Load()
	act()
	eventually(t, what, func() bool { return e.changes.Load() > before && e.state(holds)() })
}

func newsUnasked(t *testing.T, s *server) {
	a, b := s.pair(t)
	eventually(t, "the listener is ready", b.driver().ready.Load)
	changesAfter(t, b, "the first bytes are reported", func() { a.write([]byte("one")) }, func(d *driver) bool { return d.inbound.Len() == 3 })
	b.Watch()
	changesAfter(t, b, "a watched arrival is reported", func() { a.write([]byte("two")) }, func(d *driver) bool { return d.inbound.Len() == 6 })
	b.Watch()
	changesAfter(t, b, "the marker is reported", func() { a.Shut(link.Finished) }, func(d *driver) bool { return d.Peer() == link.Finished })
	changesAfter(t, b, "delivery is reported", func() { b.Shut(link.Finished) }, func(d *driver) bool { return d.delivered })
	changesAfter(t, b, "the peer's stop is reported", a.free, func(d *driver) bool { return d.Peer()&link.Broken != 0 })
}

func endMarkers(t *testing.T, s *server) {
	const clean, reset, leaving = link.Finished | link.Closed, link.Closed | link.Reset, link.Finished | link.Leaving
	for _, ends := range [][]link.End{{clean}, {reset}, {leaving}, {link.Finished, leaving}, {link.Finished, reset}} {
		a, b := s.pair(t)
		// The reader does nothing, so the writer runs out of its receives.
		const total = 3 * receives
		for range total {
			a.write([]byte{'x'})
		}
		var want link.End
		for _, end := range ends {
			if want == 0 && a.Delivered() {
				t.Error("delivered before Shut")
			}
			a.Shut(end)
			eventually(t, fmt.Sprint(end, " is delivered"), a.state(func(d *driver) bool { return d.delivered }))
			want |= end
		}
		a.Stop(nil)
		b.Stop(nil)
		if got := b.Peer(); got != want|link.Broken || b.Receive.Len() != total || !a.Delivered() {
			t.Errorf("after %v the peer has end %v and %d bytes; delivered: %v", ends, got, b.Receive.Len(), a.Delivered())
		}
	}
}

func shutAfterClosed(t *testing.T, s *server) {
	a, b := s.pair(t)
	a.Shut(link.Finished | link.Closed)
	eventually(t, "the marker is delivered", a.Delivered)
	a.free()
	eventually(t, "the lane breaks", func() bool { return b.Peer() == link.Finished|link.Closed|link.Broken })
	b.Shut(link.Finished | link.Closed)
	if !b.Delivered() {
		t.Error("a marker for a peer that has closed is not delivered")
	}
}

func hurriedCredit(t *testing.T, s *server) {
	for _, end := range []link.End{0, link.Finished | link.Leaving, link.Finished | link.Closed} {
		a, b := s.pair(t)
		a.write([]byte("a cut and more"))
		if end != 0 {
			a.Shut(end)
			eventually(t, "the marker is delivered", a.Delivered)
		}
		b.read(5)
		if got := a.Confirmed(); got != 0 {
			t.Errorf("%d bytes are confirmed before any credit", got)
		}
		b.Hurry()
		eventually(t, "five bytes are confirmed", func() bool { return a.Confirmed() == 5 })
	}
}

func stopping(t *testing.T, s *server) {
	a, b := s.pair(t)
	carries(t, a, b, "x")
	if b.Locked() < 2*MinRing {
		t.Errorf("%d bytes are locked", b.Locked())
	}
	woken, released := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(woken)
		b.read(1)
	}()
	b.Stop(func() { close(released) })
	b.Stop(func() { t.Error("the second Stop counted") })
	<-woken
	<-released
	eventually(t, "the peer's lane breaks and unpins its rings", func() bool { return a.Peer() == link.Broken && a.Locked() == 0 })
	if err := a.Err(); b.Locked() != 0 || !errors.Is(err, unix.ECONNRESET) || reason.KindOf(err) != reason.Peer {
		t.Errorf("%d bytes are locked; the peer's error is %v", b.Locked(), err)
	}
	late := make(chan struct{})
	a.Stop(func() { close(late) })
	<-late
	b.Shut(link.Finished)
	if b.Delivered() {
		t.Error("a marker was delivered after Stop")
	}
	for _, e := range []*end{a, b} {
		e.Poll()
		e.Sent()
		e.Consumed()
		e.Hurry()
		e.Watch()
	}
}

func loanOutlivesFree(t *testing.T, s *server) {
	ctx := bounded(t)
	var listener *end
	lane, err := s.dial(ctx, func(q link.Request) { listener = start(t, must(q.Accept(ctx, secret, s.ring, s.options))) })
	check(t, err)
	listener.write([]byte("lent"))
	check(t, Await(ctx, lane, func() bool { return lane.Receive.Len() == 4 }))
	lent := [2][]byte{must(lane.Receive.Peek(4)), must(lane.Send.Reserve(8))}
	lane.Stop(nil)
	release := lane.Free(lent)
	release[link.Out]() // probably before the teardown has ended
	eventually(t, "the rings are unmapped", func() bool { return lane.Driver.(*driver).memory.Bytes() == nil })
	if string(lent[link.In]) != "lent" {
		t.Errorf("the loan holds %q", lent[link.In])
	}
	release[link.In]()
}

func quietPath(t *testing.T, s *server) {
	s.options.Fixed = false
	a, b := s.pair(t)
	a.write([]byte("never read"))
	eventually(t, "the watchdog has had its answer", a.state(func(d *driver) bool { return d.watchdog.idle || !d.running }))
	carries(t, b, a, "still there")
}

func TestBusyMode(t *testing.T) {
	startModel(t)
	s := newServer(t, loopback)
	s.options.Wait = link.WaitMode(wait.Busy)
	newsUnasked(t, s)
	a, b := s.pair(t)
	exchange(t, a, b, 64<<10)
}

// The device of one end has immediates, and that of the other has none.
func TestMixedCards(t *testing.T) {
	m := startModel(t, model.Card{}, model.Card{NoWriteImm: true, MaxInline: 96})
	s := newServer(t, loopback)
	for from := range 2 {
		s.from, s.ip = m.Card(from).Addr(), m.Card(1-from).Addr()
		a, b := s.pair(t)
		if a.Device != m.Card(from).Name() || b.Device != m.Card(1-from).Name() || a.Local != s.from || b.Remote != s.from || a.Remote != s.ip {
			t.Errorf("the routes are %+v and %+v", a.Route, b.Route)
		}
		exchange(t, a, b, 100<<10)
	}
}

func TestLargestWindow(t *testing.T) {
	startModel(t)
	s := newServer(t, loopback)
	s.ring = MaxRing
	a, b := s.pair(t)
	for range 2 {
		a.write(make([]byte, MaxRing))
		b.block(link.In, func() bool { return b.Receive.Len() == MaxRing })
		check(t, b.Receive.Discard(MaxRing)) // one byte more than a credit holds
		b.Hurry()
		eventually(t, "the whole ring is free", func() bool { return a.Confirmed() == a.Send.Position() })
	}
}

// Nobody polls the writer's lane: its own timer has to find the fault.
func TestDeadPath(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	fixed, _ := s.pair(t)
	s.options.Fixed = false
	a, b := s.pair(t)
	carries(t, a, b, "alive")
	m.Cut()
	defer m.Mend()
	fixed.write([]byte("lost"))
	changesAfter(t, a, "the lane breaks", func() { a.write([]byte("lost")) }, func(d *driver) bool { return d.Peer() == link.Broken })
	if err := a.Err(); reason.KindOf(err) != reason.Timeout || !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the error is %v, of kind %v", err, reason.KindOf(err))
	}
	if fixed.state(func(d *driver) bool { return d.watchdog.timer != nil })() {
		t.Error("a fixed lane has a watchdog")
	}
}

// The peer's queue pair fails after it has acknowledged bytes that were never read.
func TestWatchFindsADeadPeer(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	s.options.Fixed = false
	a, b := s.pair(t)
	a.write([]byte("unread"))
	eventually(t, "the bytes are acknowledged", a.state(func(d *driver) bool { return d.watchdog.idle }))
	m.SilenceQP(b.qpNumber(), true)
	changesAfter(t, a, "the lane breaks", a.Watch, func(d *driver) bool { return d.Peer() == link.Broken })
}

func TestDeviceRemoval(t *testing.T) {
	m := startModel(t)
	s := newServer(t, loopback)
	for range 2 {
		a, b := s.pair(t)
		carries(t, a, b, "plugged in")
		m.Unplug()
		eventually(t, "both ends break and let go of the device", func() bool {
			return a.Peer()&b.Peer() == link.Broken && m.Counters().Live.Contexts == 0
		})
		m.Plug()
	}
}
