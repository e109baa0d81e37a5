//go:build linux

package handover

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cloudflare/tableflip"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
)

// timeout bounds every wait. Only a test that fails reaches it.
const timeout = time.Minute

func TestMain(m *testing.M) { proctest.Main(m) }

// server is one generation. On SIGHUP it starts the next, stops accepting, and exits once its
// clients have left. It prints "ready PID ADDRESS", and then "alone" when its parent has exited.
var server = proctest.Register("server", func([]string) error {
	if err := os.Setenv("RINGLANE_ROLE", "server"); err != nil { // for the next generation
		return err
	}
	hangup := make(chan os.Signal, 1)
	signal.Notify(hangup, syscall.SIGHUP)
	upgrader, err := tableflip.New(tableflip.Options{UpgradeTimeout: timeout})
	if err != nil {
		return err
	}
	socket, err := upgrader.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	l := transport.Wrap(socket.(*net.TCPListener))

	var wg sync.WaitGroup
	var acceptErr error
	wg.Go(func() {
		for acceptErr == nil {
			var c net.Conn
			if c, acceptErr = l.Accept(); acceptErr == nil {
				wg.Go(func() { answer(c.(*transport.Conn)) })
			}
		}
	})
	if err := upgrader.Ready(); err != nil {
		return err
	}
	fmt.Println("ready", os.Getpid(), l.Addr())
	if err := upgrader.WaitForParent(context.Background()); err != nil {
		return err
	}
	fmt.Println("alone")

	<-hangup
	if err := errors.Join(upgrader.Upgrade(), l.Close()); err != nil {
		return err
	}
	if wg.Wait(); !errors.Is(acceptErr, net.ErrClosed) {
		return acceptErr
	}
	return nil
})

// answer replies to each line with this process's id and the line, or to "link" with the link.
func answer(c *transport.Conn) {
	defer c.Close()
	for lines := bufio.NewScanner(c); lines.Scan(); {
		reply := lines.Text()
		if reply == "link" {
			reply = c.Link().String()
		}
		fmt.Fprintln(c, os.Getpid(), reply)
	}
}

type dialFunc func(network, address string) (net.Conn, error)

type client struct {
	net.Conn
	replies *bufio.Reader
}

func connect(dial dialFunc, address string) (client, error) {
	c, err := dial("tcp", address)
	return client{c, bufio.NewReader(c)}, err
}

func (c client) ask(request string) (pid int, reply string, err error) {
	if err := c.SetDeadline(time.Now().Add(timeout)); err != nil {
		return 0, "", err
	}
	if _, err := fmt.Fprintln(c, request); err != nil {
		return 0, "", err
	}
	_, err = fmt.Fscanln(c.replies, &pid, &reply)
	return pid, reply, err
}

// A load makes one connection after another, each for the same number of requests.
type load struct {
	name     string
	dial     dialFunc
	requests int

	answered atomic.Int64
	lastPid  atomic.Int64 // the generation that answered last
}

func (l *load) session(address string) error {
	c, err := connect(l.dial, address)
	if err != nil {
		return err
	}
	defer c.Close()
	for range l.requests {
		request := fmt.Sprint(l.answered.Load())
		pid, reply, err := c.ask(request)
		if err != nil || reply != request {
			return errors.Join(fmt.Errorf("request %s got the reply %q", request, reply), err)
		}
		l.answered.Add(1)
		l.lastPid.Store(int64(pid))
	}
	return nil
}

// until calls done until it returns true, and ends the test if that has failed.
func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !done(); {
		if t.Failed() || time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func TestHandOversLoseNoRequest(t *testing.T) {
	handOvers := 20
	if labtest.Long() {
		handOvers = 300
	}
	// The shell outlives the first generation, so that the later ones are not killed with it.
	servers := proctest.Start(t, server.Cmd().Under("sh", "-c", `"$@"; read line`, "sh"))
	var pid int
	var address string
	nextGeneration := func() {
		if _, err := fmt.Sscanf(servers.Line(), "ready %d %s", &pid, &address); err != nil {
			t.Fatal(err)
		}
	}
	nextGeneration()

	loads := []*load{
		{name: "plain, short", dial: net.Dial, requests: 1},
		{name: "plain", dial: net.Dial, requests: 20},
		{name: "Ringlane, short", dial: transport.Dial, requests: 1},
		{name: "Ringlane", dial: transport.Dial, requests: 200},
	}
	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()
	for _, l := range loads {
		target := address
		wg.Go(func() {
			for ctx.Err() == nil {
				if err := l.session(target); err != nil {
					t.Errorf("%s: %v", l.name, err)
					return
				}
			}
			t.Logf("%s: %d requests", l.name, l.answered.Load())
		})
	}

	for generation := 0; ; generation++ {
		servers.Expect("alone")
		probe, err := connect(transport.Dial, address)
		if err != nil {
			t.Fatal(err)
		}
		owner := pid
		onSHM := func() bool {
			answerer, link, err := probe.ask("link")
			if err != nil || answerer != owner {
				t.Fatalf("generation %d is process %d, but %d answered: %v", generation, owner, answerer, err)
			}
			return link == "shm" && probe.Conn.(*transport.Conn).Link() == transport.LinkSHM
		}
		until(t, fmt.Sprintf("a busy connection to generation %d is on shm", generation), onSHM)
		for _, l := range loads {
			until(t, fmt.Sprintf("generation %d serves %q", generation, l.name), func() bool {
				time.Sleep(time.Millisecond)
				return l.lastPid.Load() == int64(owner)
			})
		}
		if generation == handOvers {
			probe.Close()
			break
		}
		if err := syscall.Kill(owner, syscall.SIGHUP); err != nil {
			t.Fatal(err)
		}
		nextGeneration()
		until(t, "the old generation's connection is still on shm", onSHM)
		probe.Close()
	}
	if errs := servers.Stderr(); errs != "" {
		t.Errorf("a server failed: %s", errs)
	}
}
