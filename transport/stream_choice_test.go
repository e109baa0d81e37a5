//go:build linux

package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

// meetPlainServer checks that one dial gives a plain server one connection and no byte of ours.
// The server speaks first. It returns why the dial fell back.
func meetPlainServer(t *testing.T, d *transport.Dialer, ln *net.TCPListener) error {
	t.Helper()
	accepted := make(chan net.Conn, 1)
	greeting := st.Go(func() error {
		c, err := ln.Accept()
		if err == nil {
			accepted <- c
			_, err = c.Write(st.Bytes(1, 100))
		}
		return err
	})
	client := dialOn(t, d, ln.Addr().String(), st.TCP)
	st.Must(t, greeting.Wait(t))
	server := st.Keep(t, <-accepted)
	_, err := st.ReadPattern(client, 1, 100)
	st.Must(t, err)
	st.Works(t, client, server)
	st.Must(t, client.Close())
	st.WantEOF(t, st.ReadError(server))
	st.WantNoAccept(t, ln)
	return client.Fallback()
}

func TestStreamDefaults(t *testing.T) {
	st.CheckLeaks(t)
	ln, err := transport.Listen("tcp", "localhost:0")
	st.Must(t, err)
	st.Keep(t, ln)
	_, port, _ := net.SplitHostPort(ln.Addr().String())
	for _, host := range []string{"127.0.0.1", "localhost", "", "0.0.0.0", "::ffff:127.0.0.1"} {
		c := dialOn(t, shmLink.Dialer(), net.JoinHostPort(host, port), st.SHM)
		st.Must(t, c.Fallback())
		st.Works(t, c, shmLink.Accept(t, ln))
	}
	c, err := transport.Dial("tcp4", ln.Addr().String())
	st.Must(t, err)
	st.Works(t, st.Keep(t, c), shmLink.Accept(t, ln))
}

func TestStreamPlainServer(t *testing.T) { onRingLinks(t, testPlainServer) }

func testPlainServer(t *testing.T, l st.Link) {
	ln := listenPlain(t, l.Host)
	before := transport.ProcessStats()[linkNamed(t, l.Name)].Fallbacks[transport.ReasonPeer]
	for range 2 {
		wantReason(t, meetPlainServer(t, l.Dialer(), ln), l.Name, transport.ReasonPeer, "transport.Listen")
	}
	after := transport.ProcessStats()[linkNamed(t, l.Name)].Fallbacks[transport.ReasonPeer]
	st.Equal(t, "the fallbacks counted", after-before, 2)

	wantReason(t, dialError(t, l.Dialer(), l.Name, ln.Addr().String()), l.Name, transport.ReasonPeer, "transport.Listen")
	st.WantNoAccept(t, ln)
}

// The "shm" and "rdma" networks give their link or nothing.
func TestStreamRequiredLink(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		ln := listenOn(t, new(transport.ListenConfig), l.Name, l.Host+":0")
		address := ln.Addr().String()
		c, err := transport.Dial(l.Name, address)
		st.Must(t, err)
		st.Works(t, st.Keep(t, c), l.Accept(t, ln))
		st.Works(t, l.Dial(t, address), l.Accept(t, ln))

		plain, err := net.Dial("tcp", address)
		if err == nil {
			err = st.ReadError(st.Keep(t, plain))
		}
		st.WantAny(t, err, syscall.ECONNRESET)
		st.WantNoAccept(t, ln)

		st.WantOpError(t, listenError(t, new(transport.ListenConfig), l.Name, address), "listen", syscall.EADDRINUSE)
		st.Must(t, ln.Close())
		err = dialError(t, new(transport.Dialer), l.Name, address)
		st.WantOpError(t, err, "dial", syscall.ECONNREFUSED)
		wantReason(t, err, l.Name, transport.ReasonPeer, "server")
	})
}

// A client that keeps dialing while its server restarts must not end up on TCP.
func TestStreamRedial(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		address := spoiledAddress(l.Host)
		for range 2 {
			st.WantOpError(t, dialError(t, l.Dialer(), "tcp", address), "dial", syscall.ECONNREFUSED)
			p := l.StartPeerAt(t, address)
			c := p.Open(t, st.Echo)
			st.Pass(t, c, c, 1000)
			p.Process.Kill()
			st.WantAny(t, st.ReadError(c), io.EOF, syscall.ECONNRESET)
		}
	})
}

// A stranger answers on a fast link for a port that a plain server has. It returns its answer to
// a hello; nil means silence.
type stranger struct {
	name   string
	answer func(hello []byte) []byte
	reason transport.Reason
	cure   string
}

// strangers are given the magic of the link's answer.
func strangers(magic string) []stranger {
	return []stranger{
		{"Echo", func(hello []byte) []byte { return hello }, transport.ReasonPeer, "Ringlane"},
		{"Garbage", func([]byte) []byte { return st.Bytes(1, 48) }, transport.ReasonPeer, "Ringlane"},
		{"OtherVersion", func([]byte) []byte { return append([]byte(magic+"\x07"), make([]byte, 43)...) }, transport.ReasonVersion, "upgrade"},
		{"Silent", func([]byte) []byte { return nil }, transport.ReasonTimeout, "HandshakeTimeout"},
	}
}

func (s stranger) meet(t *testing.T, l st.Link, ln *net.TCPListener) {
	if s.reason == transport.ReasonTimeout {
		l.Options.HandshakeTimeout = 20 * time.Millisecond
	}
	wantReason(t, meetPlainServer(t, l.Dialer(), ln), l.Name, s.reason, s.cure)
	if s.reason != transport.ReasonTimeout {
		wantReason(t, dialError(t, l.Dialer(), l.Name, ln.Addr().String()), l.Name, s.reason, s.cure)
	}
}

// rendezvousOf returns the abstract socket name on which a listener offers shm.
func rendezvousOf(t *testing.T, ln syscall.Conn) string {
	t.Helper()
	raw, err := ln.SyscallConn()
	st.Must(t, err)
	var info unix.Stat_t
	st.Must(t, raw.Control(func(fd uintptr) { st.Must(t, unix.Fstat(int(fd), &info)) }))
	return fmt.Sprint("@ringlane/", uint32(info.Ino))
}

func TestStreamStrangerOnSHM(t *testing.T) {
	st.CheckLeaks(t)
	for _, s := range strangers("RLsa") {
		t.Run(s.name, func(t *testing.T) {
			ln := listenPlain(t, shmLink.Host)
			rendezvous, err := net.Listen("unix", rendezvousOf(t, ln))
			st.Must(t, err)
			st.Keep(t, rendezvous)
			go func() {
				for c, err := rendezvous.Accept(); err == nil; c, err = rendezvous.Accept() {
					hello := make([]byte, 64)
					_, _ = io.ReadFull(c, hello)
					_, _ = c.Write(s.answer(hello))
					_, _ = io.Copy(io.Discard, c)
					_ = c.Close()
				}
			}()
			s.meet(t, shmLink, ln)
		})
	}
}

// holdRDMAPort listens on an RDMA port, and accepts requests with the given private data.
func holdRDMAPort(t *testing.T, address string, answer func(hello []byte) []byte) *cm.ID {
	t.Helper()
	channel, err := cm.Open()
	st.Must(t, err)
	st.Keep(t, channel)
	id, err := channel.NewID(cm.Config{Handler: func(e cm.Event) {
		if e.Type != cm.EventConnectRequest {
			return
		}
		if data := answer(e.Peer.PrivateData); data != nil {
			_ = e.ID.StartAccept(cm.Params{PrivateData: data, QPN: 0x7777}) // the dialer may have left
		}
	}})
	st.Must(t, err)
	st.Must(t, id.Bind(cm.IP(netip.MustParseAddrPort(address))))
	st.Must(t, id.Listen(0))
	return id
}

func TestStreamStrangerOnRDMA(t *testing.T) {
	startModel(t)
	testStrangerOnRDMA(t, modelLink)
}

func testStrangerOnRDMA(t *testing.T, l st.Link) {
	for _, s := range strangers("RLra") {
		t.Run(s.name, func(t *testing.T) {
			ln := listenPlain(t, l.Host)
			holdRDMAPort(t, ln.Addr().String(), s.answer)
			s.meet(t, l, ln)
			// The next dial does not ask again, so it does not wait either.
			wantReason(t, meetPlainServer(t, l.Dialer(), ln), st.RDMA, s.reason, "not tried again")
		})
	}
	t.Run("Listen", func(t *testing.T) {
		address := spoiledAddress(l.Host)
		holdRDMAPort(t, address, strangers("")[0].answer)
		err := listenError(t, l.ListenConfig(), st.RDMA, address)
		st.WantOpError(t, err, "listen", syscall.EADDRINUSE)
		st.WantText(t, err, "rdma resource show")

		ln := listenOn(t, l.ListenConfig(), "tcp", address)
		st.WantAny(t, ln.Fallback(), syscall.EADDRINUSE)
		st.Works(t, dialOn(t, l.Dialer(), address, st.TCP), tcpLink.Accept(t, ln))
		st.WantNoAccept(t, ln)
	})
}

// The kernel's choice of a free TCP port may be taken on RDMA.
func TestStreamAnyPort(t *testing.T) {
	startModel(t)
	free := plainLink.Listen(t)
	config, taken := modelLink.ListenConfig(), free.Addr().String()
	st.Must(t, free.Close())
	holdRDMAPort(t, taken, strangers("")[0].answer)
	port, sockets := uint32(netip.MustParseAddrPort(taken).Port()), 0
	config.SetMultipathTCP(false)
	config.Control = func(_, _ string, c syscall.RawConn) (err error) {
		if sockets++; sockets == 1 {
			return steerToPort(c, port)
		}
		return nil
	}
	ln, err := config.Listen(t.Context(), "tcp", modelLink.Host+":0")
	if errors.Is(err, unix.ENOPROTOOPT) {
		t.Skip("choosing a socket's ephemeral ports takes Linux 6.3")
	}
	st.Must(t, err)
	st.Keep(t, ln)
	st.Works(t, modelLink.Dial(t, ln.Addr().String()), modelLink.Accept(t, ln))
	if sockets < 2 {
		t.Fatalf("the listener took %v at its first try, although RDMA has %s", ln.Addr(), taken)
	}
}

func steerToPort(c syscall.RawConn, port uint32) error {
	return setOption(c, unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE, int(int32(port<<16|port)))
}

func setOption(c syscall.RawConn, level, name, value int) (err error) {
	if closed := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, name, value) }); closed != nil {
		return closed
	}
	return err
}

func TestStreamNoDevice(t *testing.T) {
	startModel(t).Unplug()
	err := listenError(t, new(transport.ListenConfig), st.RDMA, "127.0.0.1:0")
	st.WantAny(t, err, verbs.ErrNoDevice)
	wantReason(t, err, st.RDMA, transport.ReasonNoDevice, "rdma link add")

	ln := listenOn(t, modelLink.ListenConfig(), "tcp", "127.0.0.1:0")
	wantReason(t, ln.Fallback(), st.RDMA, transport.ReasonNoDevice, "rdma link add")
	wantReason(t, dialError(t, new(transport.Dialer), st.RDMA, ln.Addr().String()), st.RDMA, transport.ReasonNoDevice, "rdma link add")
	c := dialOn(t, modelLink.Dialer(), ln.Addr().String(), st.TCP)
	wantReason(t, c.Fallback(), st.RDMA, transport.ReasonNoDevice, "rdma link add")
	wantReason(t, c.Fallback(), st.SHM, transport.ReasonDisabled, "Options.Links")
	if all := c.Fallbacks(); len(all) != 2 || all[0].Link != transport.LinkSHM {
		t.Fatalf("the fallbacks are %v, want shm's and then rdma's", all)
	}
	st.Works(t, c, tcpLink.Accept(t, ln))
}

func TestStreamLogger(t *testing.T) {
	startModel(t).SetLockedLimit(4096)
	ln := listenPlain(t, "127.0.0.1")
	var text bytes.Buffer
	transport.SetLogger(slog.New(slog.NewTextHandler(&text, &slog.HandlerOptions{Level: slog.LevelDebug})))
	defer transport.SetLogger(nil)
	d := &transport.Dialer{Options: transport.Options{HandshakeTimeout: st.Patience}}
	dialOn(t, d, ln.Addr().String(), st.TCP)
	for _, want := range []string{
		`level=DEBUG msg="ringlane: link not used" link=shm reason=peer address=` + ln.Addr().String(),
		`level=WARN msg="ringlane: link not used" link=rdma reason=locked-memory`,
		`level=DEBUG msg="ringlane: connection open" link=tcp`,
	} {
		if !strings.Contains(text.String(), want) {
			t.Errorf("the log lacks %s:\n%s", want, &text)
		}
	}
	transport.SetLogger(nil)
	text.Reset()
	dialOn(t, d, ln.Addr().String(), st.TCP)
	st.Equal(t, "the log with no logger", text.String(), "")
}

// A dial ends with its context, also while it waits for a fast link's answer, and the server
// is left with no connection.
func TestStreamDialCancelled(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		p := l.StartPeer(t)
		p.Freeze(t)
		for _, network := range []string{"tcp", l.Name} {
			ctx, cancel := context.WithCancel(t.Context())
			dialing := st.Go(func() error { _, err := l.Dialer().DialContext(ctx, network, p.Address); return err })
			dialing.Blocks(t)
			cancel()
			st.WantOpError(t, dialing.Wait(t), "dial", context.Canceled)
		}
		d := l.Dialer()
		d.Timeout = 20 * time.Millisecond
		if err, _ := errors.AsType[net.Error](dialError(t, d, l.Name, p.Address)); !err.Timeout() {
			t.Fatalf("%q is not a timeout", err)
		}
		p.Thaw()
		c := p.Open(t, st.Echo)
		st.Pass(t, c, c, 1000)
		p.Finish(t)
	})
}

// Timeouts that strike at every stage of the handshake still give one working Accept per Dial.
func TestStreamHandshakeRace(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		landed := map[string]int{}
		for timeout := time.Microsecond; landed[l.Name] < 5; timeout += timeout / 4 {
			ln := listenOn(t, l.ListenConfig(), "tcp", spoiledAddress(l.Host))
			d := l.Dialer()
			d.HandshakeTimeout = timeout
			conn, err := d.Dial("tcp", ln.Addr().String())
			st.Must(t, err)
			link := st.LinkOf(st.Keep(t, conn))
			landed[link]++
			server := st.Loopback(link).Accept(t, ln)
			st.Works(t, server, conn)
			st.Must(t, errors.Join(conn.Close(), server.Close(), ln.SetDeadline(time.Now().Add(time.Millisecond))))
			_, err = ln.Accept()
			st.WantTimeout(t, err, "accept")
			st.Must(t, ln.Close())
		}
		t.Log(landed)
	})
}
