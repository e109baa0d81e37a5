package message

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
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
	"send":          opened(func(c *Conn, size int) error { return cmp.Or(c.Send(st.Bytes(size, size)), c.Send(nil)) }),
	"acknowledge":   opened(acknowledge),
	"hash messages": opened(hashMessages),
	"hash stream":   hashStream,
	"count":         opened(count),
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
	for _, n := range append([]int{0, 64}, sizes...) {
		pass(t, c, c, n)
	}
	paths := pathsOn(l, uint64(len(sizes)))
	st.Equal(t, "paths", c.Stats(), Stats{paths, paths})
	st.Must(t, c.CloseWrite())
	st.WantEOF(t, receiveError(c))
	p.Success()
}

func testBetweenProcesses(t *testing.T, l st.Link) { echoes(t, l, large, 2*large, large) }

func testSenderExits(t *testing.T, l st.Link) {
	c, p := startOpen(t, l, "send", large)
	if l.Name == st.SHM { // elsewhere so large a message needs a receiver
		p.Success()
	}
	st.Must(t, cmp.Or(expect(c, st.Bytes(large, large)), expect(c, nil)))
	st.WantEOF(t, receiveError(c))
}

func TestLabLargerThanLockedMemory(t *testing.T) {
	labtest.Need(t)
	st.CheckLeaks(t)
	echoes(t, st.Lab().Through(labtest.Unprivileged), 9<<20)
}

func TestLargest(t *testing.T) {
	labtest.NeedLong(t)
	for _, link := range []string{st.SHM, st.TCP} {
		t.Run(link, func(t *testing.T) {
			a, b := pair(t, st.Loopback(link), Config{Checksum: true})
			pass(t, a, b, MaxSize)
		})
	}
}
