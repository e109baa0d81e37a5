//go:build linux

package transport_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

// udCases hold on every RDMA device.
var udCases = []packetCase{
	{"ResolvesOnce", packetRig.resolvesOnce}, {"BoundedPeers", packetRig.boundedPeers},
	{"Refused", packetRig.refused}, {"Strangers", packetRig.strangers},
}

func (r packetRig) resolvesOnce() {
	cfg := transport.PacketConfig{PeerLifetime: time.Hour}
	a, b := r.listenOn(0, cfg), r.listenOn(0, cfg)
	const writers = 8
	errs := make(chan error)
	for range writers {
		go func() { _, err := a.WriteTo([]byte("x"), b.LocalAddr()); errs <- err }()
	}
	for range writers {
		r.check(<-errs)
		r.send(b, "y", r.expect(b, "x"))
		r.expect(a, "y")
	}
	if asked, answered := a.Stats().Resolutions, b.Stats().Resolutions; asked != 1 || answered != 0 {
		r.Errorf("%d look-ups to ask and %d to answer, want 1 and 0", asked, answered)
	}
}

func (r packetRig) boundedPeers() {
	c := r.listenOn(0, transport.PacketConfig{MaxPeers: 2, PeerLifetime: time.Hour})
	peers := []*transport.PacketConn{r.listen(), r.listen(), r.listen()}
	for _, i := range []int{0, 1, 0, 2, 0, 1} { // 2 displaces 1, and 1 then displaces 2
		r.send(c, "x", packetAddr(peers[i]))
		r.expect(peers[i], "x")
	}
	if got := c.Stats().Resolutions; got != 4 {
		r.Errorf("%d look-ups, want 4", got)
	}
	// Groups share the table, and are joined again while a send may be in flight.
	member := r.join(netip.AddrPortFrom(r.group, 7), transport.PacketConfig{})
	for range 2 {
		for _, group := range []netip.Addr{r.group, r.group.Next(), r.group.Prev()} {
			r.send(c, "x", netip.AddrPortFrom(group, 7))
		}
		r.expect(member, "x")
	}
}

func (r packetRig) refused() {
	c, port := r.listen(), quietPort()
	_, err := c.WriteToAddrPort(nil, netip.AddrPortFrom(r.ip, port))
	r.fails(err, syscall.ECONNREFUSED)
	_, err = c.WriteToAddrPort(nil, netip.AddrPortFrom(netip.IPv6Loopback(), port))
	r.fails(err, syscall.EAFNOSUPPORT)
	late := r.listenOn(port, transport.PacketConfig{})
	r.send(c, "now", packetAddr(late))
	r.expect(late, "now")
}

func made[T interface{ Close() error }](r packetRig) func(T, error) T {
	return func(object T, err error) T {
		r.Helper()
		r.check(err)
		r.Cleanup(func() { r.check(object.Close()) })
		return object
	}
}

// strangers sends from a bare queue pair.
func (r packetRig) strangers() {
	r.Setenv("RINGLANE_TRAFFIC_CLASS", "104")
	c := r.listen()
	channel := made[*cm.Channel](r)(cm.Open())
	id := made[*cm.ID](r)(channel.NewID(cm.Config{PortSpace: cm.PortSpaceUDP}))
	r.check(id.Resolve(r.Context(), cm.Addr{}, cm.IP(packetAddr(c))))
	device, err := id.Device()
	r.check(err)
	pd := made[*verbs.PD](r)(device.AllocPD())
	mr := made[*verbs.MR](r)(pd.AllocMR(8192, verbs.LocalWrite))
	cq := made[*verbs.CQ](r)(device.CreateCQ(verbs.CQConfig{Entries: 8, Waitable: true}))
	qp := made[*verbs.QP](r)(pd.CreateQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, SignalAll: true, Cap: verbs.QPCap{MaxSendWR: 4, MaxInline: 32}}))
	r.check(id.AttachQP(qp, cm.QPConfig{}))
	service, err := id.Connect(r.Context(), cm.Params{})
	if err != nil || service.QKey != cm.UDQKey {
		r.Fatalf("%+v, %v", service, err)
	}
	ah := made[*verbs.AH](r)(pd.CreateAH(service.AH))
	wcs := make([]verbs.WC, 1)
	complete := func(_ int, err error) {
		r.Helper()
		r.check(err)
		_, err = cq.Wait(r.Context(), wcs)
		r.check(errors.Join(err, wcs[0].Err()))
	}
	dest, port := ah.Dest(service.QPN, cm.UDQKey), uint32(packetAddr(c).Port())
	strays := uint64(1)
	if r.ip.IsLoopback() { // the model's port has a second address
		elsewhere := service.AH
		elsewhere.DGID = r.ip.Next().As16()
		to := made[*verbs.AH](r)(pd.CreateAH(elsewhere)).Dest(service.QPN, cm.UDQKey)
		complete(qp.PostSend([]verbs.SendWR{{Op: verbs.OpSendImm, Imm: 1<<16 | port, Inline: []byte("another GID"), Dest: to}}))
		strays++
	}
	for _, wr := range []verbs.SendWR{
		{Op: verbs.OpSendImm, Imm: 1<<16 | port, Inline: []byte("another Q_Key"), Dest: ah.Dest(service.QPN, cm.UDQKey+1)},
		{Op: verbs.OpSendImm, Imm: 1<<16 | port ^ 1, Inline: []byte("another port"), Dest: dest},
		{Op: verbs.OpSend, Inline: []byte("no ports"), Dest: dest},
	} {
		complete(qp.PostSend([]verbs.SendWR{wr}))
	}
	from := r.expect(c, "no ports")
	if s := c.Stats(); s.Strays != strays || from.Addr() != r.ip {
		r.Errorf("from %v; %+v", from, s)
	}
	_, err = qp.PostRecv([]verbs.RecvWR{{SGL: []verbs.SGE{mr.SGE(0, 8192)}}})
	r.send(c, "answer", from)
	complete(0, err)
	if got := mr.Bytes()[verbs.GRHSize:wcs[0].Len]; string(got) != "answer" || wcs[0].Imm != service.QPN {
		r.Errorf("got %q, %+v", got, wcs[0])
	}
	if header, err := verbs.ParseGRH(mr.Bytes()); err != nil || header.TrafficClass != 104 {
		r.Errorf("the answer's header is %+v, %v", header, err)
	}
}

// Loopback has no device, whether or not the host has one.
func TestPacketUDWithoutDevice(t *testing.T) {
	leaktest.Check(t)
	_, err := transport.ListenPacket("ud", "127.0.0.1:0")
	packetRig{T: t, network: "ud"}.fails(err, verbs.ErrNoDevice)
}

func TestLabPacketNoDevice(t *testing.T) {
	r := labRig(t)
	leaktest.Check(t)
	_, err := transport.ListenPacket("ud", "127.0.0.1:0")
	r.fails(err, verbs.ErrNoDevice)
}

func TestPacketUDHostFaults(t *testing.T) {
	leaktest.Check(t)
	r, m := modelRig(t)
	r.listen()
	r.listen()

	// Every step of the set-up that locks memory fails in turn, and leaves nothing.
	before := m.Counters().Live
	for limit := 2<<20 + 512<<10; ; limit += 32 << 10 {
		m.SetLockedLimit(limit)
		extra, err := transport.ListenPacket("ud", "127.0.0.1:0")
		if err == nil {
			r.check(extra.Close())
			break
		}
		if r.fails(err, syscall.ENOMEM); m.Counters().Live != before || t.Failed() {
			t.Fatalf("with %d bytes: %+v, and before: %+v", limit, m.Counters().Live, before)
		}
	}
}

func TestPacketUDBatchIsNotHeldByALookup(t *testing.T) {
	leaktest.Check(t)
	r, m := modelRig(t)
	c, known, unknown := r.listenOn(0, transport.PacketConfig{PeerLifetime: time.Hour}), r.listen(), r.listen()
	r.send(c, "x", packetAddr(known))
	r.expect(known, "x")
	m.Cut()
	done := make(chan struct{})
	go func() {
		defer close(done)
		n, err := c.WriteBatch([]transport.Packet{{Addr: packetAddr(known)}, {Addr: packetAddr(unknown)}})
		if r.fails(err, os.ErrDeadlineExceeded); n != 1 {
			t.Errorf("sent %d of the batch, want 1: %v", n, err)
		}
	}()
	for start := time.Now(); c.Stats().Resolutions < 2 && time.Since(start) < packetPatience; {
		time.Sleep(time.Millisecond)
	}
	r.check(c.SetWriteDeadline(time.Unix(1, 0)))
	<-done
}

// Removing a device blocks until its users let go, which must not wait for Close.
func TestLabPacketDeviceRemoval(t *testing.T) {
	r := labRig(t)
	leaktest.Check(t)
	c := r.join(netip.AddrPortFrom(r.group, 7400), transport.PacketConfig{})
	errs, count := blockedReads(c)
	labtest.Self.Restore(t) // deletes the device and makes it anew
	sender := r.listen()
	for start := time.Now(); count > 0; {
		r.send(sender, "still a member", netip.AddrPortFrom(r.group, 7400))
		select {
		case err := <-errs:
			r.check(err)
			count--
		case <-time.After(50 * time.Millisecond):
			if time.Since(start) > packetPatience {
				t.Fatal("the reads did not go on with the new device")
			}
		}
	}
	r.insist(sender, c, "to its own port")
}

// packetEcho answers datagrams on a port, or in a group. After "bye" it answers
// and exits at once.
var packetEcho = proctest.Register("packet-echo", func(args []string) (err error) {
	var c net.PacketConn
	if addr := netip.MustParseAddrPort(args[0]); addr.Addr().IsMulticast() {
		c, err = transport.ListenMulticast("ud", nil, net.UDPAddrFromAddrPort(addr))
	} else {
		c, err = transport.ListenPacket("ud", args[0])
	}
	if err != nil {
		return err
	}
	fmt.Println("ready")
	for b := make([]byte, 4096); ; {
		n, from, err := c.ReadFrom(b)
		if err == nil {
			_, err = c.WriteTo(b[:n], from)
		}
		if err != nil || string(b[:n]) == "bye" {
			return errors.Join(err, c.Close())
		}
	}
})

func startPacketEcho(t *testing.T, addr netip.AddrPort) *proctest.Proc {
	p := labtest.Peer.Start(t, labtest.Unprivileged(packetEcho.Cmd(addr.String())))
	p.Expect("ready")
	return p
}

// echoed repeats a datagram until its echo comes.
func (r packetRig) echoed(c *transport.PacketConn, data string, to netip.AddrPort) {
	r.Helper()
	b := make([]byte, 100)
	for start := time.Now(); time.Since(start) < packetPatience; {
		_, _ = c.WriteToAddrPort([]byte(data), to) // it may fail while the fault lasts
		r.check(c.SetReadDeadline(time.Now().Add(200 * time.Millisecond)))
		if n, _, _ := c.ReadFromAddrPort(b); string(b[:n]) == data {
			return
		}
	}
	r.Fatalf("%q was never echoed; %+v", data, c.Stats())
}

func TestLabPacketBetweenHosts(t *testing.T) {
	r := labRig(t)
	group := netip.AddrPortFrom(r.group, 7400)
	c, echo := r.listen(), startPacketEcho(t, group)
	r.send(c, "another port", netip.AddrPortFrom(r.group, 7401))
	r.send(c, strings.Repeat("x", 4096), group)
	member := r.expect(c, strings.Repeat("x", 4096))
	r.send(c, "bye", member)
	r.expect(c, "bye")
	echo.Success()
	if member.Addr() != labtest.Peer.IPv4() {
		t.Errorf("the member answered from %v", member)
	}
	r.check(c.Close())
	labtest.Self.AwaitIdle(t)
}

func TestLabPacketFaults(t *testing.T) {
	r := labRig(t)
	at := netip.AddrPortFrom(labtest.Peer.IPv4(), 7400)
	c, echo := r.listenOn(0, transport.PacketConfig{PeerLifetime: time.Second}), startPacketEcho(t, at)
	r.echoed(c, "first", at)

	echo.Kill()
	<-echo.Done()
	startPacketEcho(t, at)
	r.echoed(c, "restarted", at)
	if c.Stats().Resolutions < 2 {
		t.Errorf("the new queue pair was not looked up: %+v", c.Stats())
	}

	// A transmit queue that refuses a packet makes Soft-RoCE fail the queue pair,
	// except on Linux 6.1. The peer is not looked up meanwhile, for that would fail
	// the kernel's own queue pair too.
	group := netip.AddrPortFrom(r.group, 7400)
	c = r.join(group, transport.PacketConfig{PeerLifetime: time.Hour})
	r.echoed(c, "before", at)
	labtest.Self.Disturb(t, "tc qdisc replace dev eth0 root pfifo limit 0")
	r.send(c, "refused", at)
	for start := time.Now(); c.Stats().Failed == 0 && labtest.Kernel() != "6.1"; time.Sleep(10 * time.Millisecond) {
		if _, err := c.WriteToAddrPort(nil, at); time.Since(start) > packetPatience {
			t.Fatalf("no send failed: %v", err)
		}
	}
	labtest.Self.Shell(t, "tc qdisc del dev eth0 root")
	r.echoed(c, "revived", at)
	r.check(c.SetDeadline(time.Now().Add(packetPatience)))
	r.send(r.listen(), "still a member", group)
	for b := make([]byte, 100); !strings.HasPrefix(string(b), "still a member"); {
		_, _, err := c.ReadFrom(b)
		r.check(err)
	}
}

func TestLabPacketUnequalMTUs(t *testing.T) {
	r := labRig(t)
	labtest.Peer.Disturb(t, "ip link set eth0 mtu 1500")
	at := netip.AddrPortFrom(labtest.Peer.IPv4(), 7400)
	c := r.listen()
	startPacketEcho(t, at)
	if limit, err := c.MaxPayload(at); limit != 1024 || err != nil {
		t.Fatalf("the limit is %d, %v; want the peer's 1024", limit, err)
	}
	_, err := c.WriteToAddrPort(make([]byte, 1025), at)
	r.fails(err, syscall.EMSGSIZE)
	r.send(c, strings.Repeat("x", 1024), at)
	r.expect(c, strings.Repeat("x", 1024))
}

func TestLabPacketUnansweredLookup(t *testing.T) {
	r := labRig(t)
	leaktest.Check(t)
	cfg := transport.PacketConfig{ResolveTimeout: time.Second}
	c, sink := r.adopt(cfg.ListenPacket(t.Context(), "ud", netip.AddrPortFrom(r.ip, 0).String())), r.listen()
	labtest.Peer.Netem(t, "loss 100%")
	mute := netip.AddrPortFrom(labtest.Peer.IPv4(), 7400)
	r.check(c.SetWriteDeadline(time.Now().Add(20 * time.Millisecond)))
	_, err := c.WriteToAddrPort(nil, mute)
	r.fails(err, os.ErrDeadlineExceeded)
	r.check(c.SetWriteDeadline(time.Time{}))
	_, err = c.WriteToAddrPort(nil, mute)
	r.fails(err, syscall.EHOSTUNREACH)
	r.insist(c, sink, "others are served")
}

func TestLabPacketWithRDMACore(t *testing.T) {
	r := labRig(t)
	const count, port = 10, 7174
	// These tools answer one look-up at most.
	foreign, message := transport.PacketConfig{NoPorts: true, PeerLifetime: time.Hour}, string(make([]byte, 100))
	self, peer := r.ip.String(), labtest.Peer.IPv4().String()
	read := func(c *transport.PacketConn) netip.AddrPort {
		n, from, err := c.ReadFromAddrPort(make([]byte, 200))
		if n != len(message) || err != nil || from.Addr() != labtest.Peer.IPv4() {
			t.Fatalf("%d bytes from %v, %v", n, from, err)
		}
		return from
	}

	server, tool := r.listenOn(port, foreign), labtest.Peer.Start(t, proctest.Command("udaddy", "-s", self))
	for range count {
		r.send(server, message, read(server))
	}
	tool.Success()

	// A look-up that is repeated, because its answer is slow, takes another udaddy.
	client, at := r.adopt(foreign.ListenPacket(t.Context(), "ud", self+":0")), netip.AddrPortFrom(labtest.Peer.IPv4(), port)
	for attempt := 1; ; attempt++ {
		tool = labtest.Peer.Start(t, proctest.Command("udaddy", "-b", peer))
		labtest.Peer.AwaitListener(t, port)
		r.check(client.SetDeadline(time.Now().Add(packetPatience)))
		if _, err := client.MaxPayload(at); err == nil || attempt == 5 {
			r.check(err)
			break
		}
		tool.Kill()
	}
	for range count {
		r.send(client, message, at)
	}
	if from := read(client); from != at { // it may exit before the other answers have left
		t.Errorf("udaddy answered from %v", from)
	}
	for done := false; !done; { // it then waits for as many again
		select {
		case <-tool.Done():
			done = true
		case <-time.After(50 * time.Millisecond):
			_, _ = client.WriteToAddrPort([]byte(message), at) // it may have gone
		}
	}
	tool.Success()

	member := r.join(netip.AddrPortFrom(r.group, port), foreign)
	tool = labtest.Peer.Start(t, proctest.Command("mckey", "-m", r.group.String(), "-b", peer, "-s", "-C", "2000"))
	read(member)
	tool.Success()
}
