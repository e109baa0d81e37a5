package message

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/release"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// server listens on a link and a host, and runs one of the scripts with a size.
var server = proctest.Register("server", func(args []string) error {
	listen := st.Link{Name: args[0]}.ListenConfig().Listen
	if args[0] == st.Net {
		listen = new(net.ListenConfig).Listen
	}
	l, err := listen(context.Background(), "tcp", net.JoinHostPort(args[1], "0"))
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	conn, err := l.Accept()
	if err != nil {
		return err
	}
	size, _ := strconv.Atoi(args[3])
	return scripts[args[2]](conn, size)
})

var scripts = map[string]func(conn net.Conn, size int) error{
	"echo": opened(func(c *Conn, _ int) error {
		return each(c, func(p []byte) error { return c.Send(p) })
	}),
	"send":          opened(sendAndExit),
	"answer":        opened(answerAndExit),
	"acknowledge":   opened(acknowledge),
	"hash messages": opened(hashMessages),
	"hash stream":   hashStream,
	"count":         opened(count),
	"acknowledge and idle": opened(func(c *Conn, size int) error {
		idleAfter.Store(0)
		return acknowledge(c, size)
	}),
}

// sendAndExit echoes until it gets an empty message. Then it sends, and exits without Close.
func sendAndExit(c *Conn, size int) error {
	return each(c, func(p []byte) error {
		if len(p) > 0 {
			return c.Send(p)
		}
		if err := cmp.Or(c.Send(st.Bytes(size, size)), c.Send(nil)); err != nil {
			return err
		}
		if st.LinkOf(c.NetConn()) == st.RDMA && c.Close() != nil { // the card must be done with the ring
			os.Exit(1)
		}
		os.Exit(0)
		return nil
	})
}

// answerAndExit answers one message, and exits without Release or Close.
func answerAndExit(c *Conn, _ int) error {
	return each(c, func(p []byte) error {
		if err := c.Send(p); err != nil {
			return err
		}
		_, _ = fmt.Scanln() // until the answer has arrived
		os.Exit(0)
		return nil
	})
}

func opened(script func(c *Conn, size int) error) func(net.Conn, int) error {
	return func(conn net.Conn, size int) error {
		c, err := Open(context.Background(), conn, Config{})
		if err != nil {
			return err
		}
		return cmp.Or(script(c, size), c.Close())
	}
}

// each calls f with every message until the end.
func each(c *Conn, f func([]byte) error) error {
	for {
		m, err := c.Receive()
		if err == io.EOF {
			return nil
		}
		p, _ := m.Bytes()
		if err == nil {
			err = f(p)
		}
		if err != nil {
			return err
		}
	}
}

func start(t testing.TB, l st.Link, script string, size int) (net.Conn, *proctest.Proc) {
	p := l.Start(t, server.Cmd(l.Name, l.PeerHost, script, strconv.Itoa(size)))
	return l.Dial(t, strings.TrimSpace(p.Line())), p
}

func startOpen(t testing.TB, l st.Link, script string, size int) (*Conn, *proctest.Proc) {
	conn, p := start(t, l, script, size)
	c, err := Open(context.Background(), conn, Config{})
	st.Must(t, err)
	return st.Keep(t, c), p
}

func echoes(t *testing.T, l st.Link, sizes ...int) {
	c, p := startOpen(t, l, "echo", 0)
	pass(t, c, c, 0)
	for _, n := range sizes {
		warm(t, l, c, c, n)
	}
	st.Must(t, c.CloseWrite())
	st.WantEOF(t, receiveError(c))
	p.Success()
}

func testBetweenProcesses(t *testing.T, l st.Link) { echoes(t, l, large, 2*large, large) }

func testSenderExits(t *testing.T, l st.Link) {
	c, p := startOpen(t, l, "send", large)
	warm(t, l, c, c, large)
	st.Must(t, c.Send(nil))
	if l.HasRings() { // elsewhere so large a message needs a receiver
		p.Success()
	}
	st.Must(t, cmp.Or(expect(c, st.Bytes(large, large)), expect(c, nil)))
	st.WantEOF(t, receiveError(c))
}

func testAnswerAndExit(t *testing.T, l st.Link) {
	c, p := startOpen(t, l, "answer", 0)
	pass(t, c, c, 1000)
	p.Send("")
	p.Success()
	if l.Name == st.RDMA { // where an exit may have lost bytes that the card had not sent
		st.WantAny(t, receiveError(c), io.EOF, syscall.ECONNRESET)
	} else {
		st.WantEOF(t, receiveError(c))
	}
}

func TestFirstRelease(t *testing.T) { testFirstRelease(t, shm) }

func TestLabFirstRelease(t *testing.T) {
	labtest.Need(t)
	testFirstRelease(t, st.Lab())
}

// testFirstRelease has each release be the server of the other.
func testFirstRelease(t *testing.T, l st.Link) {
	old, today := release.First.Cmd(t, "echo"), release.Today.Cmd(t, "echo")
	for _, ends := range [][2]func(...string) proctest.Cmd{{old, today}, {today, old}} {
		server := l.Start(t, ends[0]("listen", l.Name, l.PeerHost+":0"))
		got := proctest.Run(t, ends[1]("dial", l.Name, server.Line()))
		st.Equal(t, "the client's report", got, l.Name+" {{0 0 4} {0 0 4}}\n")
		server.Success()
	}
}

func TestLabLargerThanLockedMemory(t *testing.T) {
	labtest.Need(t)
	st.CheckLeaks(t)
	c, _ := startOpen(t, st.Lab().Through(labtest.Unprivileged), "echo", 0)
	for range 3 {
		pass(t, c, c, 2<<20) // its pool would take all 8 MiB
	}
	st.Equal(t, "paths", c.Stats().Sent, Paths{Copied: 3})
}

func TestLargest(t *testing.T) {
	labtest.NeedLong(t)
	size := MaxSize
	if labtest.Race { // whose shadow memory would take 10 GiB
		size /= 16
	}
	for _, link := range []string{st.SHM, st.TCP} {
		t.Run(link, func(t *testing.T) {
			a, b := pair(t, st.Loopback(link), Config{Checksum: true})
			pass(t, a, b, size)
		})
	}
}
