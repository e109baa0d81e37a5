//go:build linux

package cm_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// testCloseUnderEvents closes ids just as their events arrive. The kernel reuses a
// handle at once, so a stale event would reach either a closed id or its successor.
func testCloseUnderEvents(r *rig) {
	type owner struct {
		closed atomic.Bool
		events atomic.Int32
	}
	const rounds, workers = 10_000, 4
	var delivered, dropped atomic.Int64
	var wg sync.WaitGroup
	for worker := range workers {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for range rounds / workers {
				o, seen := new(owner), make(chan struct{}, 2)
				id, err := r.channel.NewID(cm.Config{Context: o, Handler: func(event cm.Event) {
					seen <- struct{}{}
					if event.Type == cm.EventAddrResolved {
						_ = event.ID.StartResolveRoute() // may lose the race with Close
					}
					runtime.Gosched()
					if event.Context != o || o.closed.Load() || o.events.Add(1) > 2 {
						r.Errorf("stale event: %+v", event)
					}
				}})
				if err == nil {
					err = id.StartResolveAddr(cm.Addr{}, at(r.self, 9))
				}
				if err != nil {
					r.Error(err)
					return
				}
				switch random.IntN(4) {
				case 0:
					<-seen
				case 1:
					runtime.Gosched()
				}
				if err := id.Close(); err != nil {
					r.Error(err)
				}
				o.closed.Store(true)
				delivered.Add(int64(o.events.Load()))
				dropped.Add(2 - int64(o.events.Load()))
			}
		})
	}
	wg.Wait()
	r.Logf("%d events delivered, %d cut off", delivered.Load(), dropped.Load())
	if delivered.Load() == 0 || dropped.Load() == 0 {
		r.Error("Close never raced with an event")
	}
	r.awaitIdle()
}

func TestLabCloseUnderEvents(t *testing.T) { testCloseUnderEvents(labRig(t)) }
func TestCloseUnderEvents(t *testing.T)    { testCloseUnderEvents(modelRig(t)) }

func TestLabCloseListenerUnderRequests(t *testing.T) { testCloseListenerUnderRequests(labRig(t)) }
func TestCloseListenerUnderRequests(t *testing.T)    { testCloseListenerUnderRequests(modelRig(t)) }

func testCloseListenerUnderRequests(r *rig) {
	for round := range 20 {
		listener := r.listener(cm.Config{}, r.self)
		var clients []*cm.ID
		for range 4 {
			clients = append(clients, r.resolved(cm.Config{}, listener.LocalAddr()))
		}
		for i, client := range clients {
			r.ok(client.StartConnect(cm.Params{QPN: uint32(spareQPN + 100 + 4*round + i)}))
		}
		r.ok(listener.Close())
		for _, client := range clients {
			r.next(client, cm.EventRejected)
			r.ok(client.Close())
		}
	}
	r.awaitIdle()
}

func TestLabMigrate(t *testing.T) {
	r := labRig(t)
	listener := r.listener(cm.Config{}, r.self)
	client, server := r.connect(listener)

	// While a handler holds up the old channel, requests queue in the kernel.
	old := r.another()
	r.ok(listener.Migrate(old.channel))
	r.ok(server.Migrate(old.channel))
	held, release := make(chan struct{}), make(chan struct{})
	r.ok(old.id(cm.Config{Handler: func(cm.Event) {
		close(held)
		<-release
	}}).StartResolveAddr(cm.Addr{}, at(r.self, 9)))
	<-held
	before := labtest.Self.Resources(t).CMID
	late := r.attach(r.resolved(cm.Config{}, listener.LocalAddr()), cm.QPConfig{})
	r.ok(late.StartConnect(cm.Params{}))
	r.until("the request is queued", func() bool { return labtest.Self.Resources(t).CMID == before+2 })
	r.ok(client.StartDisconnect())

	r.ok(listener.Migrate(r.channel))
	r.ok(server.Migrate(r.channel))
	close(release)
	r.ok(old.channel.Close())
	r.fails(listener.Migrate(old.channel), cm.ErrClosed, "migrate")

	r.next(server.ID, cm.EventDisconnected)
	id, _ := r.request(listener)
	accepted := r.attach(id, cm.QPConfig{})
	r.ok(accepted.Accept(r.ctx, cm.Params{}))
	r.exchange(late, accepted)
}

// serveEcho answers every message of every connection until the listener fails.
func serveEcho(listener *cm.ID) error {
	ctx := context.Background()
	for {
		id, _, err := listener.NextRequest(ctx)
		if err != nil {
			return err
		}
		e, err := attachEnd(id, cm.QPConfig{})
		if err != nil {
			return err
		}
		e.SetHandler(func(event cm.Event) {
			if event.Type == cm.EventDisconnected {
				e.Close()
			}
		})
		if err := e.Accept(ctx, cm.Params{}); err != nil {
			return err
		}
		go func() {
			for message, _, err := e.recv(ctx); err == nil; message, _, err = e.recv(ctx) {
				_ = e.send(ctx, message) // a failure shows in the next receive
			}
		}()
	}
}

// echoServer prints its port. At each line of input it takes the next step in
// dropping its privileges, and then listens on one more channel.
var echoServer = proctest.Register("echo server", func(args []string) error {
	failed := make(chan error, 4)
	listen := func() error {
		listener, err := boundID(cm.Config{}, args[0])
		if err == nil {
			err = listener.Listen(0)
		}
		if err != nil {
			return err
		}
		go func() { failed <- serveEcho(listener) }()
		fmt.Println(portOf(listener))
		return nil
	}
	const nobody = 65534
	go func() {
		for _, step := range []func() error{
			listen,
			func() error { return errors.Join(syscall.Setgid(nobody), printLine(os.Getgid())) },
			func() error { return errors.Join(syscall.Setuid(nobody), printLine(os.Getuid())) },
			listen,
			func() error { return printLine(bindPrivileged()) },
		} {
			if err := step(); err != nil {
				failed <- err
			}
			_, _ = fmt.Scanln() // the test ends the process
		}
	}()
	return <-failed
})

func printLine[T any](v T) error {
	_, err := fmt.Println(v)
	return err
}

func bindPrivileged() error {
	channel, err := cm.Open()
	if err != nil {
		return err
	}
	defer channel.Close()
	id, err := channel.NewID(cm.Config{})
	if err != nil {
		return err
	}
	return id.Bind(at(netip.IPv4Unspecified(), 80))
}

func (r *rig) announcedAddr(server *proctest.Proc) cm.Addr {
	r.Helper()
	port, err := strconv.ParseUint(server.Line(), 10, 16)
	r.ok(err)
	return at(r.peer, uint16(port))
}

func (r *rig) echo(e *end) {
	r.Helper()
	r.ok(e.send(r.ctx, "echo"))
	r.expect(e, "echo")
}

func (r *rig) echoClient(addr cm.Addr) *end {
	r.Helper()
	e := r.attach(r.resolved(cm.Config{}, addr), cm.QPConfig{})
	_, err := e.Connect(r.ctx, cm.Params{})
	r.ok(err)
	r.echo(e)
	return e
}

func TestLabSetuid(t *testing.T) {
	r := labRig(t)
	server := labtest.Peer.Start(t, echoServer.Cmd("::"))
	addr := r.announcedAddr(server)
	early := r.echoClient(addr)

	for range 2 { // the group, then the user
		server.Send("")
		server.Expect("65534")
		// Several requests wait on the stale descriptor when the server finds out.
		server.Signal(unix.SIGSTOP)
		var clients []*end
		for range 3 {
			e := r.attach(r.resolved(cm.Config{}, addr), cm.QPConfig{})
			r.ok(e.StartConnect(cm.Params{}))
			clients = append(clients, e)
		}
		server.Signal(unix.SIGCONT)
		for _, e := range clients {
			r.next(e.ID, cm.EventEstablished)
			r.echo(e)
		}
		r.echo(early)
	}
	r.ok(early.Disconnect(r.ctx))

	server.Send("")
	r.echoClient(r.announcedAddr(server))
	server.Send("")
	server.Expect("CAP_NET_BIND_SERVICE")
}

func TestLabDeviceRemoval(t *testing.T) {
	r := labRig(t)
	addr := r.announcedAddr(labtest.Peer.Start(t, echoServer.Cmd("::")))
	wildcard := r.listener(cm.Config{}, netip.IPv4Unspecified())

	var removal *proctest.Proc
	r.run("under traffic", func(r *rig) {
		e := r.echoClient(addr)
		listener := r.listener(cm.Config{}, r.self)
		member := r.attach(r.bound(datagrams, r.self), cm.QPConfig{})
		r.join(member, netip.MustParseAddr("239.1.3.1"), cm.FullMember)

		labtest.Self.Disturb(t, "true")
		removal = labtest.Self.Start(t, proctest.Command("rdma", "link", "delete", labtest.Device()))
		var err error
		for err == nil {
			if err = e.send(r.ctx, "traffic"); err == nil {
				_, _, err = e.recv(r.ctx)
			}
		}
		r.ok(r.ctx.Err())
		r.fails(r.next(e.ID, cm.EventDeviceRemoval).Err, cm.ErrDeviceRemoved, "close the id")
		r.fails(e.Disconnect(r.ctx), cm.ErrDeviceRemoved, "")
		r.fails(e.send(r.ctx, "late"), cm.ErrDeviceRemoved, "")
		_, _, err = listener.NextRequest(r.ctx)
		r.fails(err, cm.ErrDeviceRemoved, "")
	})
	removal.Success() // it waits until all of the device's objects are closed

	r.fails(r.id(cm.Config{}).Resolve(r.ctx, cm.Addr{}, addr), cm.ErrNoDevice, "rdma link add")
	labtest.Self.Restore(t)
	r.run("back again", func(r *rig) {
		r.echoClient(addr)
		client := r.attach(r.resolved(cm.Config{}, at(r.self, portOf(wildcard))), cm.QPConfig{})
		r.ok(client.StartConnect(cm.Params{}))
		id, _ := r.request(wildcard)
		server := r.attach(id, cm.QPConfig{})
		r.ok(server.Accept(r.ctx, cm.Params{}))
		r.exchange(client, server)
	})
}
