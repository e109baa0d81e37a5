//go:build linux

package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/transport"
)

const packetPatience = time.Minute

// packetRig is a test on one network and address.
type packetRig struct {
	*testing.T
	network string
	ip      netip.Addr
	ifi     string
	group   netip.Addr // invalid where there is no multicast
}

type packetCase struct {
	name string
	run  func(packetRig)
}

// packetCases hold on every network.
var packetCases = []packetCase{
	{"Answer", packetRig.answer}, {"Size", packetRig.size}, {"Truncation", packetRig.truncation},
	{"Batches", packetRig.batches}, {"Loans", packetRig.loans}, {"Deadlines", packetRig.deadlines},
	{"Close", packetRig.closing}, {"LastWords", packetRig.lastWords}, {"Overflow", packetRig.overflow},
	{"BadArguments", packetRig.badArguments}, {"Restart", packetRig.restart}, {"Multicast", packetRig.multicast},
	{"Messages", packetRig.messages}, {"RawSocket", packetRig.rawSocket}, {"NoIP", packetRig.noIP}, {"Dropped", packetRig.dropped},
}

var (
	packetGroup4 = netip.MustParseAddr("239.255.74.2")
	packetGroup6 = netip.MustParseAddr("ff15::7402")
	loopback4    = netip.MustParseAddr("127.0.0.1")
)

func (r packetRig) run(cases ...packetCase) {
	r.Run(fmt.Sprint(r.network, "/", r.ip), func(t *testing.T) {
		for _, c := range cases {
			if c.name != "Multicast" || r.group.IsValid() {
				t.Run(c.name, func(t *testing.T) {
					leaktest.Check(t)
					r.T = t
					c.run(r)
				})
			}
		}
	})
}

func hasIPv6Loopback() bool {
	c, err := net.ListenPacket("udp6", "[::1]:0")
	return err == nil && c.Close() == nil
}

func TestPacketUDP(t *testing.T) {
	packetRig{t, "udp", loopback4, "lo", packetGroup4}.run(packetCases...)
	if hasIPv6Loopback() {
		packetRig{t, "udp6", netip.IPv6Loopback(), "lo", netip.Addr{}}.run(packetCases...)
	}
}

func modelRig(t *testing.T) (packetRig, *model.Model) {
	m := model.Start(t)
	return packetRig{t, "ud", loopback4, "lo", packetGroup4}, m
}

func TestPacketUDOnModel(t *testing.T) {
	r, _ := modelRig(t)
	r.run(append(udCases, packetCases...)...)
	r.ip, r.group = netip.IPv6Loopback(), packetGroup6
	if hasIPv6Loopback() {
		r.run(packetCase{"Multicast", packetRig.multicast})
	}
}

func labRig(t *testing.T) packetRig {
	labtest.Need(t)
	return packetRig{t, "ud", labtest.Self.IPv4(), labtest.Interface, packetGroup4}
}

func TestLabPacket(t *testing.T) {
	labRig(t).run(append(udCases, packetCases...)...)
	for _, network := range []string{"ud", "udp"} {
		packetRig{t, network, labtest.Self.IPv6(), labtest.Interface, packetGroup6}.run(
			packetCase{"Answer", packetRig.answer}, packetCase{"Size", packetRig.size}, packetCase{"Multicast", packetRig.multicast},
			packetCase{"RawSocket", packetRig.rawSocket})
	}
}

func (r packetRig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// fails requires an error shaped as those of package net.
func (r packetRig) fails(err, want error) {
	r.Helper()
	if op, ok := err.(*net.OpError); !ok || op.Net != r.network || !errors.Is(err, want) { //nolint:errorlint // it must be outermost
		r.Errorf("got %v, want a *net.OpError around %v", err, want)
	}
}

func (r packetRig) adopt(c *transport.PacketConn, err error) *transport.PacketConn {
	r.Helper()
	r.check(err)
	r.Cleanup(func() {
		if err := c.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
			r.Error(err)
		}
	})
	r.check(c.SetDeadline(time.Now().Add(packetPatience)))
	return c
}

func (r packetRig) config(cfg transport.PacketConfig) *transport.PacketConfig {
	var err error
	cfg.Interface, err = net.InterfaceByName(r.ifi)
	r.check(err)
	cfg.ResolveTimeout = packetPatience
	return &cfg
}

func (r packetRig) listenOn(port uint16, cfg transport.PacketConfig) *transport.PacketConn {
	r.Helper()
	return r.adopt(r.config(cfg).ListenPacket(r.Context(), r.network, netip.AddrPortFrom(r.ip, port).String()))
}

func (r packetRig) listen() *transport.PacketConn { return r.listenOn(0, transport.PacketConfig{}) }

func (r packetRig) join(group netip.AddrPort, cfg transport.PacketConfig) *transport.PacketConn {
	r.Helper()
	return r.adopt(r.config(cfg).ListenMulticast(r.Context(), r.network, net.UDPAddrFromAddrPort(group)))
}

func packetAddr(c net.PacketConn) netip.AddrPort { return c.LocalAddr().(*net.UDPAddr).AddrPort() }

// quietPort returns a port below the ephemeral ones, which nobody is given by chance.
func quietPort() uint16 { return uint16(10000 + rand.IntN(20000)) }

func (r packetRig) send(c *transport.PacketConn, data string, to netip.AddrPort) {
	r.Helper()
	if n, err := c.WriteToAddrPort([]byte(data), to); n != len(data) || err != nil {
		r.Fatalf("wrote %d of %d bytes: %v", n, len(data), err)
	}
}

func (r packetRig) expect(c *transport.PacketConn, data string) netip.AddrPort {
	r.Helper()
	b := make([]byte, len(data)+100)
	n, from, err := c.ReadFromAddrPort(b)
	if err != nil || string(b[:n]) != data {
		r.Fatalf("read %d bytes, %.40q, %v; want %d, %.40q; %+v", n, b[:n], err, len(data), data, c.Stats())
	}
	return from
}

// insist repeats a datagram until it arrives.
func (r packetRig) insist(from, to *transport.PacketConn, data string) {
	r.Helper()
	b := make([]byte, 100)
	for start := time.Now(); time.Since(start) < packetPatience; {
		_, _ = from.WriteToAddrPort([]byte(data), packetAddr(to)) // it may fail while the fault lasts
		r.check(to.SetReadDeadline(time.Now().Add(50 * time.Millisecond)))
		if n, _, _ := to.ReadFromAddrPort(b); string(b[:n]) == data {
			r.check(to.SetReadDeadline(time.Now().Add(packetPatience)))
			return
		}
	}
	r.Fatalf("%q never arrived; %+v, %+v", data, from.Stats(), to.Stats())
}

func (r packetRig) answer() {
	client, server := r.listen(), r.listen()
	for _, data := range []string{"question", ""} {
		_, err := client.WriteTo([]byte(data), server.LocalAddr())
		r.check(err)
		b := make([]byte, 100)
		n, from, err := server.ReadFrom(b)
		if err != nil || string(b[:n]) != data || from.String() != client.LocalAddr().String() {
			r.Fatalf("got %q from %v, %v", b[:n], from, err)
		}
		_, err = server.WriteTo([]byte("answer"), from)
		r.check(err)
		if got := r.expect(client, "answer"); got != packetAddr(server) {
			r.Errorf("the answer came from %v, not %v", got, packetAddr(server))
		}
	}
	if s := server.Stats(); s != (transport.PacketStats{Received: 2, Sent: 2}) {
		r.Errorf("%+v", s)
	}
}

func (r packetRig) noIP() {
	a, b := r.listen(), r.listen()
	for _, ip := range []net.IP{nil, net.IPv4zero} {
		_, err := a.WriteTo([]byte("this host"), &net.UDPAddr{IP: ip, Port: int(packetAddr(b).Port())})
		r.check(err)
		r.expect(b, "this host")
	}
}

// dropped requires the collector to free the port of a connection that was not closed.
func (r packetRig) dropped() {
	address := netip.AddrPortFrom(r.ip, quietPort()).String()
	_, err := transport.ListenPacket(r.network, address)
	r.check(err)
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		runtime.GC()
		c, err := new(transport.PacketConfig).ListenPacket(r.Context(), r.network, address)
		if !errors.Is(err, syscall.EADDRINUSE) || time.Since(start) > packetPatience {
			r.adopt(c, err)
			return
		}
	}
}

func (r packetRig) size() {
	a, b := r.listen(), r.listen()
	limit, err := a.MaxPayload(packetAddr(b))
	if err != nil || limit < 1024 {
		r.Fatal(limit, err)
	}
	data := make([]byte, limit+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	_, err = a.WriteToAddrPort(data, packetAddr(b))
	r.fails(err, syscall.EMSGSIZE)
	if err == nil || !bytes.Contains([]byte(err.Error()), []byte(strconv.Itoa(limit))) {
		r.Errorf("the error does not give the limit: %v", err)
	}
	n, err := a.WriteBatch([]transport.Packet{{Data: data[:limit], Addr: packetAddr(b)}, {Data: data, Addr: packetAddr(b)}, {Addr: packetAddr(b)}})
	if r.fails(err, syscall.EMSGSIZE); n != 1 {
		r.Errorf("sent %d of the batch, want 1", n)
	}
	_, err = a.Reserve(1 << 16)
	r.fails(err, syscall.EMSGSIZE)
	r.send(a, "end", packetAddr(b))
	r.expect(b, string(data[:limit]))
	r.expect(b, "end")
}

func (r packetRig) truncation() {
	a, b := r.listen(), r.listen()
	r.send(a, "too long", packetAddr(b))
	r.send(a, "too long", packetAddr(b))
	buffer := []byte("......")
	if n, _, err := b.ReadFrom(buffer[:3]); n != 3 || err != nil || string(buffer) != "too..." {
		r.Errorf("%d, %q, %v", n, buffer, err)
	}
	ps := []transport.Packet{{Data: make([]byte, 0, 5)}}
	if _, err := b.ReadBatch(ps); err != nil || string(ps[0].Data) != "too l" || !ps[0].Truncated || b.Stats().Truncated != 2 {
		r.Errorf("%+v, %v, %+v", ps, err, b.Stats())
	}
}

func (r packetRig) batches() {
	const count = 150 // more than one system call, doorbell or send queue takes
	a, sinks := r.listen(), []*transport.PacketConn{r.listen(), r.listen()}
	var out []transport.Packet
	for i := range count {
		out = append(out, transport.Packet{Data: []byte(strconv.Itoa(i)), Addr: packetAddr(sinks[i%2])})
	}
	if n, err := a.WriteBatch(out); n != count || err != nil {
		r.Fatal(n, err)
	}
	for first, read := range []func([]transport.Packet) (int, error){sinks[0].ReadBatch, sinks[1].BorrowBatch} {
		in := make([]transport.Packet, 70)
		for i := range in {
			in[i].Data = make([]byte, 10)
		}
		// UDP on loopback may reorder when the sender changes processor.
		for seen := map[string]bool{}; len(seen) < count/2; {
			n, err := read(in)
			r.check(err)
			for _, p := range in[:n] {
				i, err := strconv.Atoi(string(p.Data))
				if err != nil || i%2 != first || seen[string(p.Data)] || p.Addr != packetAddr(a) || p.Truncated {
					r.Fatalf("got %+v", p)
				}
				seen[string(p.Data)] = true
			}
		}
	}
}

func (r packetRig) loans() {
	small := transport.PacketConfig{ReadBuffer: 16 << 10, WriteBuffer: 16 << 10}
	a, b := r.listenOn(0, small), r.listenOn(0, small)
	if a.Commit(0, packetAddr(b)) == nil {
		r.Error("Commit without Reserve succeeded")
	}
	var lent []byte
	in := make([]transport.Packet, 4)
	for i := range 20 { // several times round the slots
		var err error
		lent, err = a.Reserve(10)
		r.check(err)
		n := copy(lent, strconv.Itoa(i))
		r.send(a, "between", packetAddr(b))
		r.expect(b, "between")
		r.fails(a.Commit(11, packetAddr(b)), syscall.EINVAL)
		r.check(a.Commit(n, packetAddr(b)))
		if n, err := b.BorrowBatch(in); n != 1 || err != nil || string(in[0].Data) != strconv.Itoa(i) {
			r.Fatalf("%d, %v, %+v", n, err, in[0])
		}
	}
	lent, err := a.Reserve(10)
	r.check(errors.Join(err, a.Close(), b.Close()))
	if copy(lent, "after"); string(in[0].Data) != "19" {
		r.Errorf("after Close the loan holds %q", in[0].Data)
	}
	r.fails(a.Commit(5, packetAddr(b)), net.ErrClosed)
}

// blockedReads starts a read of each kind, and returns where their errors come.
func blockedReads(c *transport.PacketConn) (errs chan error, count int) {
	errs = make(chan error, 3)
	go func() { _, _, err := c.ReadFrom(nil); errs <- err }()
	go func() { _, err := c.ReadBatch(make([]transport.Packet, 1)); errs <- err }()
	go func() { _, err := c.BorrowBatch(make([]transport.Packet, 1)); errs <- err }()
	time.Sleep(10 * time.Millisecond) // lets them fall asleep; the outcome is the same if they have not
	return errs, cap(errs)
}

func (r packetRig) deadlines() {
	a, b := r.listen(), r.listen()
	for _, in := range []time.Duration{-time.Second, 5 * time.Millisecond} {
		r.check(b.SetReadDeadline(time.Time{}))
		errs, count := blockedReads(b)
		r.check(b.SetReadDeadline(time.Now().Add(in)))
		for range count {
			err := <-errs
			if r.fails(err, os.ErrDeadlineExceeded); !os.IsTimeout(err) {
				r.Errorf("%v is not a timeout", err)
			}
		}
	}
	r.check(a.SetWriteDeadline(time.Unix(1, 0)))
	_, err := a.WriteTo([]byte("late"), b.LocalAddr())
	r.fails(err, os.ErrDeadlineExceeded)
	r.check(errors.Join(a.SetDeadline(time.Time{}), b.SetDeadline(time.Now().Add(packetPatience))))
	r.send(a, "in time", packetAddr(b))
	r.expect(b, "in time")
}

func (r packetRig) closing() {
	c, sink := r.listen(), r.listen()
	errs, count := blockedReads(c)
	var writers sync.WaitGroup
	for range 2 {
		writers.Go(func() {
			var err error
			for err == nil {
				_, err = c.WriteTo([]byte("x"), sink.LocalAddr())
			}
			r.fails(err, net.ErrClosed)
		})
	}
	r.expect(sink, "x")
	r.check(c.Close())
	writers.Wait()
	for range count {
		r.fails(<-errs, net.ErrClosed)
	}
	_, reserve := c.Reserve(1)
	_, limit := c.MaxPayload(packetAddr(sink))
	for _, err := range []error{c.Close(), c.SetDeadline(time.Time{}), reserve, limit} {
		r.fails(err, net.ErrClosed)
	}
	if c.Stats().Sent == 0 || packetAddr(c).Port() == 0 {
		r.Errorf("after Close: %+v at %v", c.Stats(), c.LocalAddr())
	}
}

func (r packetRig) lastWords() {
	a, b := r.listen(), r.listen()
	for range 50 {
		r.send(a, "last", packetAddr(b))
	}
	r.check(a.Close())
	for range 50 {
		r.expect(b, "last")
	}
}

func (r packetRig) overflow() {
	a, b := r.listen(), r.listenOn(0, transport.PacketConfig{ReadBuffer: 1})
	for start := time.Now(); b.Stats().Overflows == 0 && time.Since(start) < packetPatience; {
		for range 100 {
			r.send(a, "flood", packetAddr(b))
		}
		r.expect(b, "flood")
	}
	if b.Stats().Overflows == 0 {
		r.Error("no overflow was counted")
	}
	r.insist(a, b, "afterwards")
}

func (r packetRig) badArguments() {
	c := r.listen()
	for _, to := range []net.Addr{nil, (*net.UDPAddr)(nil), &net.TCPAddr{Port: 1}, &net.UDPAddr{IP: r.ip.AsSlice()}, &net.UDPAddr{Port: 1 << 16}} {
		_, err := c.WriteTo(nil, to)
		r.fails(err, syscall.EINVAL)
	}
	_, empty := c.ReadBatch(nil)
	_, negative := c.Reserve(-1)
	_, nowhere := c.WriteBatch(make([]transport.Packet, 1))
	_, noGroup := transport.ListenMulticast(r.network, nil, nil)
	_, unicast := transport.ListenMulticast(r.network, nil, &net.UDPAddr{IP: r.ip.AsSlice(), Port: 1})
	errs := []error{empty, negative, nowhere, noGroup, unicast}
	for _, cfg := range []transport.PacketConfig{{HopLimit: 256}, {ReadBuffer: -1}, {WriteBuffer: 1<<30 + 1}, {MaxPeers: -1}} {
		_, err := cfg.ListenPacket(r.Context(), r.network, netip.AddrPortFrom(r.ip, 0).String())
		errs = append(errs, err)
	}
	for _, err := range errs {
		r.fails(err, syscall.EINVAL)
	}
	again, err := transport.ListenPacket(r.network, c.LocalAddr().String())
	if r.fails(err, syscall.EADDRINUSE); again != nil {
		r.Error("a connection came with the error")
	}
	if _, err := transport.ListenPacket(r.network, "no port"); !errors.As(err, new(*net.AddrError)) {
		r.Errorf("bad address: %v", err)
	}
	if _, err := transport.ListenPacket("tcp", ""); !errors.As(err, new(net.UnknownNetworkError)) {
		r.Errorf("bad network: %v", err)
	}
}

func (r packetRig) restart() {
	port := quietPort()
	client, server := r.listenOn(0, transport.PacketConfig{PeerLifetime: 200 * time.Millisecond}), r.listenOn(port, transport.PacketConfig{})
	r.send(client, "first", packetAddr(server))
	r.expect(server, "first")
	r.check(server.Close())
	r.listen() // takes the old queue pair's number, if the device reuses them
	r.insist(client, r.listenOn(port, transport.PacketConfig{}), "second")
}

func (r packetRig) multicast() {
	group := netip.AddrPortFrom(r.group, quietPort())
	otherPort, otherGroup := netip.AddrPortFrom(r.group, group.Port()+1), netip.AddrPortFrom(r.group.Next(), group.Port())
	var none transport.PacketConfig
	members, sender := []*transport.PacketConn{r.join(group, none), r.join(group, none)}, r.listen()
	r.send(sender, "for nobody", otherPort)
	neighbour := r.join(otherGroup, none)
	r.send(sender, "for another group", otherGroup)
	r.expect(neighbour, "for another group")
	r.send(sender, "for all", group)
	for _, m := range members {
		r.send(m, "heard", r.expect(m, "for all"))
		r.expect(sender, "heard")
	}
	// A member hears itself exactly once.
	for _, zone := range []string{"", r.ifi} { // only IPv6 has zones
		data := "from a member, in zone " + zone
		r.send(members[0], data, netip.AddrPortFrom(r.group.WithZone(zone), group.Port()))
		for _, m := range members {
			r.expect(m, data)
		}
	}
	r.send(sender, "end", group)
	for _, m := range members {
		r.expect(m, "end")
	}
	if s := members[0].Stats(); r.network == "ud" && (s.Strays != 1 || s.Looped != 2) {
		r.Errorf("%+v", s)
	}
	r.check(members[0].Close())
	r.send(sender, "for the one left", group)
	r.expect(members[1], "for the one left")
}

func TestPacketWithPackageNet(t *testing.T) {
	r := packetRig{T: t, network: "udp"}
	controlled := false
	lc := transport.ListenConfig{Control: func(string, string, syscall.RawConn) error { controlled = true; return nil }}
	ours, err := lc.ListenPacket(context.Background(), "udp", "127.0.0.1:0")
	r.check(err)
	c := r.adopt(ours.(*transport.PacketConn), nil)
	plain, err := net.Dial("udp", c.LocalAddr().String())
	r.check(err)
	defer plain.Close()
	_, err = plain.Write([]byte("ping"))
	r.check(errors.Join(err, plain.SetDeadline(time.Now().Add(packetPatience))))
	r.send(c, "pong", r.expect(c, "ping"))
	b := make([]byte, 10)
	if n, err := plain.Read(b); string(b[:n]) != "pong" || !controlled {
		t.Errorf("%q, %v; Control called: %v", b[:n], err, controlled)
	}
}

// The lab's network is ours alone, so wildcards can be bound there.
func TestLabPacketWildcard(t *testing.T) {
	r := labRig(t)
	leaktest.Check(t)
	for _, r.network = range []string{"ud", "udp"} {
		server := r.adopt(new(transport.PacketConfig).ListenPacket(t.Context(), r.network, ":0"))
		for _, r.ip = range []netip.Addr{labtest.Self.IPv4(), labtest.Self.IPv6()} {
			client := r.listen()
			r.send(server, "call", packetAddr(client))
			r.expect(client, "call")
			r.send(client, "hello", netip.AddrPortFrom(r.ip, packetAddr(server).Port()))
			in := make([]transport.Packet, 1)
			if _, err := server.BorrowBatch(in); err != nil || in[0].Addr != packetAddr(client) {
				t.Fatalf("%+v, %v", in, err)
			}
			_, err := server.WriteBatch(in)
			r.check(err)
			r.expect(client, "hello")
		}
	}
}

// Loopback's MTU is too large to show fragmentation.
func TestLabPacketFragment(t *testing.T) {
	r := labRig(t)
	r.network = "udp"
	group, long := netip.AddrPortFrom(r.group, 7400), make([]byte, 60000)
	member := r.join(group, transport.PacketConfig{})
	_, err := r.listen().WriteToAddrPort(long, group)
	r.fails(err, syscall.EMSGSIZE)
	r.send(r.listenOn(0, transport.PacketConfig{Fragment: true}), string(long), group)
	r.expect(member, string(long))
}
