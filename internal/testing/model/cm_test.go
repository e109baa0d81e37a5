//go:build linux

package model_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

var remoteAccess = cm.QPConfig{Access: allAccess &^ verbs.LocalWrite}

func addr(text string) cm.Addr { return cm.IP(netip.MustParseAddrPort(text)) }

func newID(t *testing.T, space cm.PortSpace) *cm.ID {
	return keep(t, must(keep(t, must(cm.Open())).NewID(cm.Config{PortSpace: space})))
}

func listen(t *testing.T, space cm.PortSpace, at string) *cm.ID {
	t.Helper()
	id := newID(t, space)
	check(t, id.Bind(addr(at)))
	check(t, id.Listen(0))
	return id
}

func resolve(t *testing.T, space cm.PortSpace, to string) *cm.ID {
	t.Helper()
	id := newID(t, space)
	check(t, id.Resolve(patient(t), cm.Addr{}, addr(to)))
	return id
}

// attach gives an id a queue pair with a receive posted.
func attach(id *cm.ID) *end {
	e := newEnd(must(id.Device()), id.QPType(), 64)
	must(0, id.AttachQP(e.qp, remoteAccess))
	e.receive()
	return e
}

func request(t *testing.T, listener *cm.ID) (*cm.ID, cm.Peer) {
	t.Helper()
	id, peer, err := listener.NextRequest(patient(t))
	check(t, err)
	return keep(t, id), peer
}

func nextEvent(t *testing.T, id *cm.ID, want cm.EventType) cm.Event {
	t.Helper()
	e, err := id.NextEvent(patient(t))
	if err != nil || e.Type != want {
		t.Fatalf("got %v (%v, %v), want %v", e.Type, e.Err, err, want)
	}
	return e
}

func wantPadded(t *testing.T, got []byte, text string, size int) {
	t.Helper()
	if want := append([]byte(text), make([]byte, size-len(text))...); !bytes.Equal(got, want) {
		t.Errorf("private data %q, want %q in %d bytes", got, text, size)
	}
}

func TestConnection(t *testing.T) {
	for _, to := range []string{"127.0.0.1:7000", "127.0.0.2:7000", "[::1]:7000"} {
		t.Run(to, func(t *testing.T) {
			start(t)
			listener, client := listen(t, cm.PortSpaceTCP, "[::]:7000"), resolve(t, cm.PortSpaceTCP, to)
			a := keep(t, attach(client))
			check(t, client.StartConnect(cm.Params{PrivateData: []byte("ask"), ResponderResources: 8, InitiatorDepth: 4}))

			server, peer := request(t, listener)
			wantPadded(t, peer.PrivateData, "ask", 56)
			if peer.ResponderResources != 4 || peer.InitiatorDepth != 8 || server.RemoteAddr() != client.LocalAddr() || server.LocalAddr() != addr(to) {
				t.Errorf("request %+v from %v to %v", peer, server.RemoteAddr(), server.LocalAddr())
			}
			b := keep(t, attach(server))
			check(t, server.Accept(patient(t), cm.Params{PrivateData: []byte("answer"), ResponderResources: 2, InitiatorDepth: 1}))
			wantPadded(t, nextEvent(t, client, cm.EventEstablished).Peer.PrivateData, "answer", 196)
			if attr := must(a.qp.Query()); attr.InitiatorDepth != 2 || attr.ResponderResources != 1 {
				t.Errorf("the client's queue pair has %+v", attr)
			}
			if paths := must(client.Paths()); len(paths) != 1 || netip.AddrFrom16(paths[0].DGID).Unmap() != addr(to).AddrPort().Addr() {
				t.Errorf("paths: %+v", paths)
			}

			a.post(message("ping"))
			a.next(t, verbs.Success)
			b.next(t, verbs.Success)
			b.post(verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, SGL: []verbs.SGE{b.mr.SGE(4, 1)}, RemoteAddr: a.mr.Addr(), RKey: a.mr.RKey()})
			b.next(t, verbs.Success)
			if got := string(b.mr.Bytes()[:4]); got != "ping" {
				t.Errorf("received %q", got)
			}

			check(t, client.StartDisconnect())
			nextEvent(t, server, cm.EventDisconnected)
			check(t, server.Close())
			nextEvent(t, client, cm.EventDisconnected)
			a.next(t, verbs.Flushed)
		})
	}
}

func TestRefusals(t *testing.T) {
	start(t)
	const at = "127.0.0.1:7000"
	dial := func() *cm.ID {
		client := resolve(t, cm.PortSpaceTCP, at)
		keep(t, attach(client))
		check(t, client.StartConnect(cm.Params{}))
		return client
	}
	wantError(t, "no listener", nextEvent(t, dial(), cm.EventRejected).Err, cm.RejectInvalidServiceID)

	listener := listen(t, cm.PortSpaceTCP, at)
	wantError(t, "same address", newID(t, cm.PortSpaceTCP).Bind(addr(at)), cm.ErrPortInUse)
	wantError(t, "wildcard", newID(t, cm.PortSpaceTCP).Bind(addr("0.0.0.0:7000")), cm.ErrPortInUse)
	check(t, newID(t, cm.PortSpaceUDP).Bind(addr(at)))
	wantError(t, "no route", newID(t, cm.PortSpaceTCP).Resolve(patient(t), cm.Addr{}, addr("127.0.0.3:1")), cm.ErrNoDevice)

	client := dial()
	server, _ := request(t, listener)
	check(t, server.Reject([]byte("busy")))
	rejection, ok := errors.AsType[*cm.RejectError](nextEvent(t, client, cm.EventRejected).Err)
	if !ok || rejection.Reason != cm.RejectConsumer {
		t.Fatalf("rejected with %v", rejection)
	}
	wantPadded(t, rejection.PrivateData, "busy", 148)

	client = dial()
	server, _ = request(t, listener)
	check(t, server.Close())
	wantError(t, "request closed", nextEvent(t, client, cm.EventRejected).Err, cm.RejectConsumer)

	client = dial()
	server, _ = request(t, listener)
	keep(t, attach(server))
	check(t, client.Close())
	if server.Accept(patient(t), cm.Params{}) == nil {
		t.Error("accepted a client that had given up")
	}
}

func TestDatagramService(t *testing.T) {
	m := start(t)
	const at = "127.0.0.1:7000"
	_, err := resolve(t, cm.PortSpaceUDP, at).Connect(patient(t), cm.Params{})
	wantError(t, "no service", err, cm.SIDRNoService)

	listener, client := listen(t, cm.PortSpaceUDP, at), resolve(t, cm.PortSpaceUDP, at)
	a, b := keep(t, attach(client)), keep(t, attach(listener))
	check(t, client.StartConnect(cm.Params{PrivateData: []byte("where")}))
	server, peer := request(t, listener)
	wantPadded(t, peer.PrivateData, "where", 180)
	check(t, server.StartAccept(cm.Params{QPN: b.qp.Num()}))
	peer = nextEvent(t, client, cm.EventEstablished).Peer

	ah := keep(t, must(a.pd.CreateAH(peer.AH)))
	wrong, right := message("wrong key"), message("right key")
	wrong.Dest, right.Dest = ah.Dest(peer.QPN, peer.QKey+1), ah.Dest(peer.QPN, peer.QKey)
	a.post(wrong, right)
	wc := b.next(t, verbs.Success)
	if got := string(b.mr.Bytes()[verbs.GRHSize:wc.Len]); got != "right key" || wc.SrcQPN != a.qp.Num() || m.Counters().Dropped != 1 {
		t.Errorf("received %q with %+v", got, wc)
	}
}

func TestMulticast(t *testing.T) {
	start(t)
	var members []*end
	var group *cm.Group
	for range 3 {
		id := newID(t, cm.PortSpaceUDP)
		check(t, id.Bind(addr("127.0.0.1:0")))
		members = append(members, keep(t, attach(id)))
		group = must(id.Join(patient(t), addr("239.1.2.3:0"), cm.FullMember))
	}
	news := message("news")
	news.Flags, news.Dest = 0, keep(t, must(members[0].pd.CreateAH(group.AH()))).Dest(verbs.MulticastQPN, group.QKey())
	members[0].post(news)
	for _, e := range members {
		e.next(t, verbs.Success)
		if grh := must(verbs.ParseGRH(e.mr.Bytes())); grh.Src.Addr() != loopback || grh.Dst.Addr() != group.Addr().AddrPort().Addr() {
			t.Errorf("header %+v", grh)
		}
	}
}

func TestMigration(t *testing.T) {
	start(t)
	listener := listen(t, cm.PortSpaceTCP, "127.0.0.1:7000")
	check(t, listener.Migrate(keep(t, must(cm.Open()))))
	client := resolve(t, cm.PortSpaceTCP, "127.0.0.1:7000")
	keep(t, attach(client))
	check(t, client.StartConnect(cm.Params{}))
	server, _ := request(t, listener)
	keep(t, attach(server))
	check(t, server.Accept(patient(t), cm.Params{}))
}

func TestUnplug(t *testing.T) {
	m := start(t)
	wildcard, client := listen(t, cm.PortSpaceTCP, "0.0.0.0:7000"), resolve(t, cm.PortSpaceTCP, "127.0.0.1:7000")
	a := attach(client)
	m.Unplug()
	nextEvent(t, client, cm.EventDeviceRemoval)
	_, err := a.cq.Wait(patient(t), make([]verbs.WC, 1))
	wantError(t, "waiting", err, verbs.ErrDeviceRemoved)
	_, err = verbs.Open("")
	wantError(t, "opening", err, verbs.ErrNoDevice)
	check(t, errors.Join(a.Close(), client.Close()))

	m.Plug()
	client = resolve(t, cm.PortSpaceTCP, "127.0.0.1:7000")
	a = keep(t, attach(client))
	check(t, client.StartConnect(cm.Params{}))
	server, _ := request(t, wildcard)
	b := keep(t, attach(server))
	check(t, server.Accept(patient(t), cm.Params{}))
	a.post(message("back"))
	b.next(t, verbs.Success)
}

// The peer connects, says where its memory is, and prints the first message that it gets.
var peerRole = proctest.Register("peer", func(args []string) error {
	ctx := context.Background()
	id := must(must(cm.Open()).NewID(cm.Config{}))
	must(0, id.Resolve(ctx, cm.Addr{}, addr(args[0])))
	e := attach(id)
	must(id.Connect(ctx, cm.Params{ResponderResources: 1}))
	fmt.Println(e.mr.Addr(), e.mr.RKey())
	var wcs [1]verbs.WC
	must(e.cq.Wait(ctx, wcs[:]))
	fmt.Printf("%s\n", e.mr.Bytes()[:wcs[0].Len])
	_, err := id.NextEvent(ctx)
	return err
})

func TestStoppedAndKilledProcess(t *testing.T) {
	m := start(t)
	listener := listen(t, cm.PortSpaceTCP, "127.0.0.1:7000")
	child := proctest.Start(t, peerRole.Cmd("127.0.0.1:7000"))
	server, _ := request(t, listener)
	e := keep(t, attach(server))
	check(t, server.Accept(patient(t), cm.Params{InitiatorDepth: 1}))
	read := verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, SGL: []verbs.SGE{e.mr.SGE(0, 5)}}
	must(fmt.Sscan(child.Line(), &read.RemoteAddr, &read.RKey))

	child.Signal(syscall.SIGSTOP)
	e.post(message("hello"), read)
	e.next(t, verbs.Success)
	e.next(t, verbs.Success)
	if got := string(e.mr.Bytes()[:5]); got != "hello" {
		t.Errorf("read %q back from the stopped process", got)
	}
	child.Signal(syscall.SIGCONT)
	if got := child.Line(); got != "hello" {
		t.Errorf("it received %q", got)
	}

	child.Kill()
	nextEvent(t, server, cm.EventDisconnected)
	got := m.Counters().Live
	got.LockedBytes = 0
	if want := (model.Live{Contexts: 1, PDs: 1, MRs: 1, CQs: 1, QPs: 1, CompletionChannels: 1, CMChannels: 1, IDs: 2}); got != want {
		t.Errorf("left after the kill: %+v", got)
	}
}
