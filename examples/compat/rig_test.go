//go:build linux

package compat

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// timeout bounds every wait. Only a test that fails reaches it.
const timeout = 2 * time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}

// A stack is what a program listens and dials with.
type stack struct {
	name string
	// link is where bytes must travel between two ends on this stack, or empty for package net.
	link        string
	listen      func(ctx context.Context, network, address string) (net.Listener, error)
	DialContext func(ctx context.Context, network, address string) (net.Conn, error)
}

var (
	onlyTCP = transport.Options{Links: []transport.Link{transport.LinkTCP}}
	stacks  = []stack{
		{"net", "", new(net.ListenConfig).Listen, new(net.Dialer).DialContext},
		{"tcp", "tcp", (&transport.ListenConfig{Options: onlyTCP}).Listen, (&transport.Dialer{Options: onlyTCP}).DialContext},
		{"shm", "shm", new(transport.ListenConfig).Listen, transport.DialContext}, // the defaults
	}
)

func (s stack) Dial(network, address string) (net.Conn, error) {
	return s.DialContext(context.Background(), network, address)
}

// serve calls handle for each connection to a new listener, whose address it returns.
// The end of the test closes the connections and waits for the handlers.
func (s stack) serve(t *testing.T, handle func(net.Conn)) string {
	l, err := s.listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { c.Close() })
			wg.Go(func() { handle(c) })
		}
	})
	t.Cleanup(func() {
		l.Close()
		wg.Wait()
	})
	return l.Addr().String()
}

// proxy returns the address of a proxy, on this stack, to a plain server.
func (s stack) proxy(t *testing.T, server string) string {
	forward := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil || to.(interface{ CloseWrite() error }).CloseWrite() != nil {
			to.Close()
		}
	}
	return s.serve(t, func(front net.Conn) {
		defer front.Close()
		back, err := net.Dial("tcp", server)
		if err != nil {
			return // the client sees the connection end
		}
		defer back.Close()
		var wg sync.WaitGroup
		wg.Go(func() { forward(back, front) })
		forward(front, back)
		wg.Wait()
	})
}

// wantLink runs a test, and checks that it wrote to the link, and to shm only if that is the link.
// On a busy host a test may end before its lanes are up, and is then run again.
func wantLink(t *testing.T, link string, test func()) {
	before := transport.ProcessStats()
	eventually(t, "bytes are written on shm", func() bool {
		test()
		return t.Failed() || link != "shm" || transport.ProcessStats()[transport.LinkSHM].BytesWritten > before[transport.LinkSHM].BytesWritten
	})
	for l, after := range transport.ProcessStats() {
		written := after.BytesWritten - before[l].BytesWritten
		if l.String() == link && written == 0 || l == transport.LinkSHM && link != "shm" && written > 0 {
			t.Errorf("%d bytes were written on %v, in a test of %q", written, l, link)
		}
	}
}

// onEachStack runs a test whose server and client are both on the stack.
func onEachStack(t *testing.T, test func(*testing.T, stack)) {
	for _, s := range stacks {
		t.Run(s.name, func(t *testing.T) { wantLink(t, s.link, func() { test(t, s) }) })
	}
}

// onEachRoute runs a test of a client whose server only listens with package net. The client
// reaches it directly, which is TCP on every stack, and through a proxy on the stack.
func onEachRoute(t *testing.T, server string, test func(t *testing.T, s stack, address string)) {
	for _, s := range stacks {
		t.Run(s.name+"/direct", func(t *testing.T) {
			link := s.link
			if link == "shm" {
				link = "tcp"
			}
			wantLink(t, link, func() { test(t, s, server) })
		})
		t.Run(s.name+"/proxied", func(t *testing.T) { wantLink(t, s.link, func() { test(t, s, s.proxy(t, server)) }) })
	}
}
