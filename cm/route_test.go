//go:build linux

package cm_test

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/verbs"
)

func TestLabAddressErrors(t *testing.T) {
	r := labRig(t)
	fresh := func() *cm.ID { return r.id(cm.Config{}) }
	wildcard := netip.IPv4Unspecified()

	for _, holder := range []netip.Addr{r.self, wildcard} {
		port := portOf(r.listener(cm.Config{}, holder))
		for _, ip := range []netip.Addr{r.self, wildcard} {
			err := fresh().Bind(at(ip, port))
			r.fails(err, cm.ErrPortInUse, "rdma resource show")
			r.fails(err, unix.EADDRINUSE, at(ip, port).String())
		}
	}
	r.fails(fresh().Bind(at(r.peer, 5000)), unix.EADDRNOTAVAIL, "address of this host")
	r.fails(fresh().Resolve(r.ctx, cm.Addr{}, at(netip.MustParseAddr("127.0.0.1"), 9)), cm.ErrNoDevice, "loopback")
	r.fails(fresh().Bind(cm.IB(cm.IBAddr{GID: r.self.As16(), PKey: 0xffff})), cm.ErrNoDevice, "need InfiniBand")
	r.fails(fresh().ResolveRoute(r.ctx), unix.EINVAL, "resolve the address first")
	r.fails(fresh().Disconnect(r.ctx), unix.ENOTCONN, "")
	_, err := r.listener(cm.Config{}, wildcard).Device()
	r.fails(err, cm.ErrNoDevice, "until it is resolved")

	labtest.Self.Shell(t, "ip route add unreachable 10.9.7.0/24")
	t.Cleanup(func() { labtest.Self.Shell(t, "ip route del unreachable 10.9.7.0/24") })
	err = fresh().Resolve(r.ctx, cm.Addr{}, at(netip.MustParseAddr("10.9.7.1"), 9))
	if _, ok := errors.AsType[*cm.UnreachableError](err); !ok {
		t.Errorf("with no route: %v", err)
	}
}

func TestLabOptions(t *testing.T) {
	r := labRig(t)

	r.run("address reuse", func(r *rig) {
		first, second := r.id(cm.Config{}), r.id(cm.Config{})
		r.ok(first.SetReuseAddr(true))
		r.ok(second.SetReuseAddr(true))
		r.ok(first.Bind(at(r.self, 0)))
		r.ok(second.Bind(first.LocalAddr()))
		r.fails(second.Listen(0), cm.ErrPortInUse, "listen")
	})

	r.run("IPv6 only", func(r *rig) {
		for _, only := range []bool{true, false} {
			var reached atomic.Bool
			listener := r.id(cm.Config{Handler: func(event cm.Event) {
				reached.Store(true)
				event.ID.Close()
			}})
			r.ok(listener.SetIPv6Only(only))
			r.ok(listener.Bind(at(netip.IPv6Unspecified(), 0)))
			r.ok(listener.Listen(0))
			r.fails(listener.SetIPv6Only(only), unix.EINVAL, "too late")
			_, err := r.resolved(cm.Config{}, at(r.self, portOf(listener))).Connect(r.ctx, cm.Params{QPN: spareQPN + uint32(portOf(listener))})
			r.fails(err, unix.ECONNREFUSED, "")
			if reached.Load() == only {
				r.Errorf("IPv6 only is %v, and IPv4 gets: %v", only, err)
			}
		}
	})
}

func TestLabPaths(t *testing.T) {
	r := labRig(t)
	peer := r.peer
	id := r.id(cm.Config{})
	r.ok(id.SetTOS(0x20))
	r.ok(id.ResolveAddr(r.ctx, cm.Addr{}, at(peer, 4000)))
	if paths, err := id.Paths(); len(paths) != 0 || err != nil {
		t.Errorf("before the route is resolved: %v, %v", paths, err)
	}
	r.ok(id.ResolveRoute(r.ctx))
	paths, err := id.Paths()
	if err != nil || len(paths) != 1 {
		t.Fatalf("got %v, %v", paths, err)
	}
	got := paths[0]
	want := sa.PathRecord{
		SGID: r.self.As16(), DGID: peer.As16(), PKey: 0xffff, Reversible: true, HopLimit: 64, TrafficClass: 0x20,
		MTUSelector: sa.Exactly, MTU: verbs.MTU4096, RateSelector: sa.Exactly, PacketLifetimeSelector: sa.Exactly,
		Preference: cm.PathGMP | cm.PathPrimary | cm.PathOutbound | cm.PathInboundReverse,
		// These vary with the kernel, the source port and the peer's MAC address.
		DLID: got.DLID, SLID: got.SLID, FlowLabel: got.FlowLabel, Rate: got.Rate, PacketLifetime: got.PacketLifetime,
	}
	if got != want || got.PacketLifetime < 16 {
		t.Errorf("\n got %+v\nwant %+v", got, want)
	}
	local, remote, err := id.GIDs()
	if err != nil || local.GID != want.SGID || remote.GID != want.DGID || remote.ServiceID != cm.PortSpaceTCP.ServiceID(4000) {
		t.Errorf("GIDs: %+v, %+v, %v", local, remote, err)
	}

	r.run("set by hand", func(r *rig) {
		listener := r.listener(cm.Config{}, r.self)
		path := want
		path.DGID, path.MTU = path.SGID, verbs.MTU512
		id := r.id(cm.Config{})
		r.ok(id.ResolveAddr(r.ctx, at(r.self, 0), listener.LocalAddr()))
		r.ok(id.SetPath(r.ctx, path))
		client := r.attach(id, cm.QPConfig{})
		r.ok(client.StartConnect(cm.Params{}))
		id, _ = r.request(listener)
		server := r.attach(id, cm.QPConfig{})
		r.ok(server.Accept(r.ctx, cm.Params{}))
		r.exchange(client, server)
		if a, b := r.attr(client).PathMTU, r.attr(server).PathMTU; a != path.MTU || b != path.MTU {
			r.Errorf("the MTUs are %v and %v", a, b)
		}
	})
}

func TestLabIBPortSpace(t *testing.T) { testIBPortSpace(labRig(t), verbs.RC, verbs.UC) }
func TestIBPortSpace(t *testing.T)    { testIBPortSpace(modelRig(t), verbs.RC) }

func testIBPortSpace(r *rig, connected ...verbs.QPType) {
	for _, qpType := range connected {
		r.run(qpType.String(), func(r *rig) {
			r.exchange(r.connect(r.listener(cm.Config{PortSpace: cm.PortSpaceIB, QPType: qpType}, r.self)))
		})
	}
	r.run("UD", func(r *rig) { r.datagramService(cm.Config{PortSpace: cm.PortSpaceIB, QPType: verbs.UD}, r.self) })
}
