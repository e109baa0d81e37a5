//go:build linux

package rdma

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/tcp"
	"github.com/ringlane/ringlane/verbs"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) { proctest.Main(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestHostilePeers(t *testing.T) {
	leaktest.Check(t)
	model.Start(t)
	hostilePeers(t, netip.MustParseAddr("127.0.0.1"))
}

// The dialer has chosen RDMA, which fails before the listener knows. The socket
// is then accepted as a plain one, and must not look like an empty stream.
func TestLostAnswer(t *testing.T) {
	leaktest.Check(t)
	m := model.Start(t)
	s := newServer(t, netip.MustParseAddr("127.0.0.1"))
	s.listen(t)
	o, socket, err := s.offer(t)
	check(t, err)
	s.divert(t)
	m.Cut()
	must(o.Confirm(t.Context(), socket)).abort()
	d := <-s.accepted
	defer d.socket.Close()
	if d.conn != nil {
		t.Fatal("delivered on RDMA")
	}
	if got, err := io.ReadAll(d.socket); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the server read %q, %v; want a reset", got, err)
	}
}

func TestLabHostilePeers(t *testing.T) {
	labtest.Need(t)
	hostilePeers(t, labtest.Self.IPv4())
}

func hostilePeers(t *testing.T, ip netip.Addr) {
	for _, c := range []struct {
		name string
		test func(*testing.T, *server)
	}{
		{"bad requests", badRequests},
		{"bad immediates", badImmediates},
		{"another connection's key", foreignKey},
		{"fresh rings", freshRings},
		{"listeners that are not ours", impostors},
		{"late proof", lateProof},
		{"late proof that is never read", unreadProof},
		{"listener that closes during the dial", closedMeanwhile},
		{"proof followed by a reset", proofBeforeReset},
		{"wrong answer", wrongAnswer},
		{"offer for a plain client's connection", plainVictim},
	} {
		t.Run(c.name, func(t *testing.T) {
			leaktest.Check(t)
			c.test(t, newServer(t, ip))
		})
	}
}

// A server is a TCP listener whose accepting, and RDMA side, the test drives.
type server struct {
	socket   *net.TCPListener
	address  netip.AddrPort
	listener *Listener
	accepted chan delivery
	// plainClient makes offers name a connection that is not their own.
	plainClient bool
}

func newServer(t *testing.T, ip netip.Addr) *server {
	socket := must(net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))))
	t.Cleanup(func() { _ = socket.Close() })
	return &server{socket: socket, address: netip.MustParseAddrPort(socket.Addr().String()), accepted: make(chan delivery, 4)}
}

type delivery struct {
	conn   *Conn
	socket *net.TCPConn
}

func (s *server) Admit(int) bool                       { return true }
func (s *server) Withdraw(int)                         {}
func (s *server) Expect(int)                           {}
func (s *server) Deliver(c *Conn, socket *net.TCPConn) { s.accepted <- delivery{c, socket} }

func (s *server) listen(t *testing.T) {
	s.listener = must(Listen(s.address, false, Options{}, s))
	t.Cleanup(func() { _ = s.listener.Close() })
}

// offer makes an offer and the TCP connection that it names.
func (s *server) offer(t *testing.T) (*Offer, *net.TCPConn, error) {
	o := &Offer{To: s.address, Patience: func() time.Duration { return patience }}
	var d net.Dialer
	if !s.plainClient {
		d.Control = func(_, _ string, socket syscall.RawConn) error { return o.Mark(socket) }
	}
	socket := must(d.Dial("tcp", s.address.String())).(*net.TCPConn)
	o.From = netip.MustParseAddrPort(socket.LocalAddr().String())
	t.Cleanup(func() { o.Withdraw(); _ = socket.Close() })
	return o, socket, o.Make(t.Context())
}

func (s *server) divert(t *testing.T) {
	if !s.listener.Divert(must(s.socket.AcceptTCP())) {
		t.Fatal("the listener knows of no offer")
	}
}

func (s *server) pair(t *testing.T) (client, accepted *Conn) {
	o, socket, err := s.offer(t)
	check(t, err)
	s.divert(t)
	client = must(o.Confirm(t.Context(), socket))
	accepted = (<-s.accepted).conn
	for _, c := range []*Conn{client, accepted} {
		t.Cleanup(c.abort)
		check(t, c.SetReadDeadline(time.Now().Add(patience)))
	}
	return client, accepted
}

func carries(t *testing.T, from io.Writer, to io.Reader, text string) {
	t.Helper()
	must(from.Write([]byte(text)))
	got := make([]byte, len(text))
	if _, err := io.ReadFull(to, got); err != nil || string(got) != text {
		t.Fatalf("got %q, %v", got, err)
	}
}

func badRequests(t *testing.T, s *server) {
	s.listen(t)
	good := hello{ring: minRing, receives: receives, mtu: verbs.MTU256}
	edit := func(at int, b byte) []byte { return slices.Replace(good.encode(requestMagic), at, at+1, b) }
	for name, c := range map[string]struct {
		data []byte
		want verdict
	}{
		"nothing":       {nil, refusedMalformed},
		"a reply":       {good.encode(acceptMagic), refusedMalformed},
		"other version": {edit(4, 2), refusedVersion},
		"tiny ring":     {edit(12, 3), refusedMalformed},
		"huge ring":     {edit(12, 63), refusedMalformed},
		"no receives":   {edit(13, 0), refusedMalformed},
		"unknown MTU":   {edit(14, 9), refusedMalformed},
	} {
		id := must(newID(nil))
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		check(t, id.Resolve(ctx, cm.Addr{}, cm.IP(s.address)))
		_, err := id.Connect(ctx, cm.Params{PrivateData: c.data, QPN: 99})
		if rejection, ok := errors.AsType[*cm.RejectError](err); !ok || !bytes.HasPrefix(rejection.PrivateData, c.want.encode(0)) {
			t.Errorf("%s: %v", name, err)
		}
		cancel()
		closeID(id)
	}
	client, accepted := s.pair(t)
	carries(t, client, accepted, "still serving")
}

// forge posts a request behind the protocol's back, and waits for its outcome.
func forge(c *Conn, wr verbs.SendWR) error {
	if wr.RKey == 0 {
		wr.RemoteAddr, wr.RKey = c.link.remote.address+1024, c.link.remote.key
	}
	return <-c.link.submit(wr)
}

func badImmediates(t *testing.T, s *server) {
	s.listen(t)
	bystander, other := s.pair(t)
	for name, wr := range map[string]verbs.SendWR{
		"unknown kind":     {Op: verbs.OpWriteImm, Imm: 0xffffffff},
		"false credit":     {Op: verbs.OpWriteImm, Imm: 1000},
		"end out of range": {Op: verbs.OpWriteImm, Imm: 0x4fffffff},
		"plain send":       {Op: verbs.OpSend},
		"send with bytes":  {Op: verbs.OpSend, Inline: []byte("x")},
	} {
		attacker, victim := s.pair(t)
		_ = forge(attacker, wr)
		// Soft-RoCE reports some of these to the sender alone, whose end the victim then sees.
		if n, err := victim.Read(make([]byte, 1)); n != 0 || !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("%s: read %d, %v", name, n, err)
		}
		carries(t, bystander, other, name)
	}
}

func foreignKey(t *testing.T, s *server) {
	s.listen(t)
	bystander, other := s.pair(t)
	must(bystander.Write([]byte("genuine")))
	must(other.Peek(len("genuine")))
	key := bystander.link.remote

	attacker, _ := s.pair(t)
	if forge(attacker, verbs.SendWR{Op: verbs.OpWrite, Inline: []byte("forgery"), RemoteAddr: key.address + nonceSize, RKey: key.key}) == nil {
		t.Error("one connection's key worked on another")
	}
	attacker, _ = s.pair(t)
	own := attacker.link.remote
	if forge(attacker, verbs.SendWR{Op: verbs.OpWrite, Inline: []byte("x"), RemoteAddr: own.address + uint64(own.ring), RKey: own.key}) == nil {
		t.Error("a write past the receive ring worked")
	}
	if p := must(other.Peek(len("genuine"))); string(p) != "genuine" {
		t.Errorf("the bystander has %q", p)
	}
	must(other.Discard(0))
}

func freshRings(t *testing.T, s *server) {
	s.listen(t)
	for range 3 {
		client, accepted := s.pair(t)
		if b := accepted.link.memory.Bytes(); bytes.Contains(b, []byte("secret")) {
			t.Fatal("a new connection holds an earlier one's bytes")
		}
		carries(t, client, accepted, "a secret")
		carries(t, accepted, client, "a secret")
		check(t, errors.Join(client.Close(), accepted.Close()))
	}
}

// impersonate holds the server's RDMA port and answers one request as it likes.
func impersonate(t *testing.T, s *server, answer func(*cm.ID, *link, cm.Peer)) (stop func()) {
	id := must(newID(nil))
	check(t, id.SetReuseAddr(true))
	check(t, id.Bind(cm.IP(s.address)))
	check(t, id.Listen(0))
	var serving sync.WaitGroup
	var l *link
	serving.Go(func() {
		if child, peer, err := id.NextRequest(t.Context()); err == nil {
			must(eventChannel.Acquire())
			l = must(newLink(child, Options{}, 0, func(error) {}))
			answer(child, l, peer)
		}
	})
	return func() {
		closeID(id)
		if serving.Wait(); l != nil {
			l.discard()
		}
	}
}

func impostors(t *testing.T, s *server) {
	accept := func(edit func(own, theirs []byte) []byte) func(*cm.ID, *link, cm.Peer) {
		return func(id *cm.ID, l *link, peer cm.Peer) {
			_ = id.StartAccept(cm.Params{PrivateData: edit(l.hello(verbs.MTU256).encode(acceptMagic), peer.PrivateData)})
		}
	}
	for name, c := range map[string]struct {
		answer func(*cm.ID, *link, cm.Peer)
		kind   reason.Kind
		text   string
	}{
		"echo":          {accept(func(_, theirs []byte) []byte { return theirs }), reason.Peer, "not a Ringlane listener"},
		"other version": {accept(func(own, _ []byte) []byte { own[4] = 2; return own }), reason.Version, "version 2 and this program 1 (upgrade"},
		"rejecting version": {func(id *cm.ID, _ *link, _ cm.Peer) {
			_ = id.Reject([]byte(rejectMagic + "\x02\x00\x02\x00"))
		}, reason.Version, "upgrade"},
		"perfect mimic": {accept(func(own, _ []byte) []byte { return own }), reason.Untrusted, "not the one that TCP reaches"},
	} {
		stop := impersonate(t, s, c.answer)
		o, socket, err := s.offer(t)
		plain := must(s.socket.AcceptTCP())
		const greeting = "220 a server that speaks first, at some length\r\n"
		must(plain.Write([]byte(greeting)))
		if err == nil {
			_, err = o.Confirm(t.Context(), socket)
		}
		if err == nil || reason.KindOf(err) != c.kind || !strings.Contains(err.Error(), c.text) {
			t.Errorf("%s: %v", name, err)
		}
		check(t, plain.CloseWrite())
		if got := must(io.ReadAll(fallBack(o, socket))); string(got) != greeting {
			t.Errorf("%s: the client read %q", name, got)
		}
		check(t, socket.Close())
		if got := must(io.ReadAll(plain)); len(got) > 0 {
			t.Errorf("%s: the server read %q", name, got)
		}
		check(t, plain.Close())
		stop()
	}
}

func fallBack(o *Offer, socket *net.TCPConn) *tcp.Conn {
	if o.Late() == nil {
		return tcp.New(socket, nil)
	}
	return tcp.New(socket, &tcp.Late{Prefix: o.Late(), Size: ProofSize})
}

// giveUp has the listener write its proof just after the dialer has stopped waiting.
func giveUp(t *testing.T, s *server) (client *tcp.Conn, accepted *net.TCPConn) {
	s.listen(t)
	o, socket, err := s.offer(t)
	check(t, err)
	s.divert(t)
	if n := must(peek(t.Context(), socket, make([]byte, ProofSize))); n != ProofSize {
		t.Fatalf("the proof has %d bytes", n)
	}
	o.Withdraw()
	d := <-s.accepted
	t.Cleanup(func() { _ = d.socket.Close() })
	if d.conn != nil {
		t.Fatal("delivered on RDMA")
	}
	return fallBack(o, socket), d.socket
}

func lateProof(t *testing.T, s *server) {
	client, accepted := giveUp(t, s)
	carries(t, accepted, client, "greeting")
	carries(t, client, accepted, "request")
}

// The proof is not the application's, so leaving it unread resets nothing.
func unreadProof(t *testing.T, s *server) {
	client, accepted := giveUp(t, s)
	must(client.Write([]byte("request")))
	check(t, client.Close())
	if got, err := io.ReadAll(accepted); err != nil || string(got) != "request" {
		t.Errorf("the server read %q, %v", got, err)
	}
}

// That says nothing against the listener which takes the port next.
func closedMeanwhile(t *testing.T, s *server) {
	s.listen(t)
	o, socket, err := s.offer(t)
	check(t, err)
	check(t, s.socket.Close())
	if _, err := o.Confirm(t.Context(), socket); reason.KindOf(err) != reason.Peer {
		t.Errorf("the dial failed with kind %v: %v", reason.KindOf(err), err)
	}
}

func proofBeforeReset(t *testing.T, s *server) {
	s.listen(t)
	o, socket, err := s.offer(t)
	check(t, err)
	accepted := must(s.socket.AcceptTCP())
	must(accepted.Write(slices.Concat(o.nonce[:], make([]byte, nonceSize))))
	check(t, errors.Join(accepted.SetLinger(0), accepted.Close()))
	for n := 1; n > 0; { // until the reset has come
		n = must(peek(t.Context(), socket, make([]byte, ProofSize)))
	}
	if _, err := o.Confirm(t.Context(), socket); err == nil {
		t.Fatal("the offer was confirmed")
	}
	if got, err := io.ReadAll(fallBack(o, socket)); len(got) > 0 || !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the client read %q, %v; want only a reset", got, err)
	}
}

func plainVictim(t *testing.T, s *server) {
	s.listen(t)
	s.plainClient = true
	_, _, err := s.offer(t)
	check(t, err)
	accepted := must(s.socket.AcceptTCP())
	defer accepted.Close()
	if s.listener.Divert(accepted) {
		t.Error("a plain client was taken into the handshake")
	}
}

// An offer that names another dialer's TCP connection cannot learn the secret.
func wrongAnswer(t *testing.T, s *server) {
	s.listen(t)
	o, _, err := s.offer(t)
	check(t, err)
	s.divert(t)
	must(o.conn.Write(o.nonce[:]))
	d := <-s.accepted
	if d.conn != nil {
		t.Error("a guess selected RDMA")
		d.conn.abort()
	}
	_ = d.socket.Close()
}

func FuzzHello(f *testing.F) {
	f.Add(hello{ring: minRing, receives: receives, mtu: verbs.MTU1024}.encode(requestMagic))
	f.Add(refusedMTU.encode(verbs.MTU512))
	f.Fuzz(func(t *testing.T, b []byte) {
		if mtu, err := parseRejection(b); err == nil || mtu > verbs.MTU4096 {
			t.Errorf("rejection gave MTU %d, %v", mtu, err)
		}
		if h, v := parseHello(b, requestMagic); v == accepted {
			if again, _ := parseHello(h.encode(requestMagic), requestMagic); again != h || h.ring < probeSize {
				t.Errorf("accepted %+v", h)
			}
		}
	})
}

func FuzzCores(f *testing.F) {
	f.Add("0-3,8\n")
	f.Fuzz(func(t *testing.T, list string) {
		cores := parseCores(list)
		if slices.ContainsFunc(cores, func(core int) bool { return core < 0 || core >= 4096 }) || list == "0-3,8\n" && !slices.Equal(cores, []int{0, 1, 2, 3, 8}) {
			t.Errorf("cores %v", cores)
		}
	})
}
