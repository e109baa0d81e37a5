//go:build linux

package cm_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs"
)

type refusingKernel struct {
	kernel.Kernel
	errno unix.Errno
}

func (k refusingKernel) OpenCM(bool) (kernel.CM, error) { return nil, k.errno }

func TestOpenErrors(t *testing.T) {
	r := &rig{T: t}
	open := func(errno unix.Errno) error {
		defer kernel.Use(refusingKernel{errno: errno})()
		_, err := cm.Open()
		return err
	}
	r.fails(open(unix.ENOENT), cm.ErrNoDevice, "modprobe rdma_ucm")
	r.fails(open(unix.EACCES), fs.ErrPermission, "0666")
}

func TestBadArguments(t *testing.T) {
	r := modelRig(t)
	for config, words := range map[*cm.Config]string{
		{PortSpace: 5}:     "unknown port space",
		{QPType: verbs.UD}: "PortSpaceIB takes",
		{PortSpace: cm.PortSpaceUDP, QPType: verbs.RC}: "PortSpaceIB takes",
		{PortSpace: cm.PortSpaceIB, QPType: 9}:         "PortSpaceIB takes",
	} {
		_, err := r.channel.NewID(*config)
		r.fails(err, unix.EINVAL, words)
	}
	for space, want := range map[cm.PortSpace]verbs.QPType{
		cm.PortSpaceTCP: verbs.RC, cm.PortSpaceIB: verbs.RC, cm.PortSpaceUDP: verbs.UD, cm.PortSpaceIPoIB: verbs.UD,
	} {
		if got := r.id(cm.Config{PortSpace: space}).QPType(); got != want {
			t.Errorf("port space %v has %v", space, got)
		}
	}

	id := r.id(cm.Config{})
	r.fails(id.Bind(cm.Addr{}), unix.EINVAL, "an address is needed")
	r.fails(id.Bind(at(netip.MustParseAddr("fe80::1"), 0)), unix.EINVAL, "needs its interface")
	r.fails(id.Bind(at(netip.MustParseAddr("fe80::1%none"), 0)), unix.EINVAL, "no network interface")
	r.fails(id.ResolveAddr(r.ctx, at(netip.IPv6Loopback(), 0), at(r.peer, 9)), unix.EINVAL, "different families")
	r.fails(id.Listen(-1), unix.EINVAL, "negative")
	r.fails(id.StartConnect(cm.Params{}), unix.EINVAL, "resolve the address")
	r.fails(id.StartAccept(cm.Params{}), unix.EINVAL, "not an unanswered request")
	r.fails(id.Reject(nil), unix.EINVAL, "not an unanswered request")
	r.fails(id.Establish(), unix.EINVAL, "by hand")
	r.fails(id.Notify(), unix.EINVAL, "has not accepted")
	r.fails(id.Migrate(nil), unix.EINVAL, "a channel is needed")
	r.fails(id.SetACKTimeout(0), unix.EINVAL, "not between")
	r.fails(id.AttachQP(nil, cm.QPConfig{}), cm.ErrNoDevice, "until it is resolved")
	_, _, err := id.NextRequest(r.ctx)
	r.fails(err, unix.EINVAL, "not listening")
	r.ok(id.Resolve(r.ctx, cm.Addr{}, at(r.peer, 9)))
	r.fails(id.AttachQP(nil, cm.QPConfig{}), unix.EINVAL, "of type RC")
	r.fails(id.StartConnect(cm.Params{QPN: 1 << 24}), unix.EINVAL, "24-bit")
}

func TestOneGoroutineServesManyIDs(t *testing.T) {
	const ids = 10_000
	r := modelRig(t)
	before := runtime.NumGoroutine()
	var served [ids]atomic.Int32
	var total atomic.Int32
	for i := range ids {
		id, err := r.channel.NewID(cm.Config{Context: i, Handler: func(event cm.Event) {
			served[event.Context.(int)].Add(1)
			total.Add(1)
		}})
		r.ok(err)
		r.ok(id.StartResolveAddr(cm.Addr{}, at(r.peer, 9)))
	}
	r.until("each id has had its event", func() bool { return total.Load() == ids })
	for i := range served {
		if n := served[i].Load(); n != 1 {
			t.Fatalf("id %d had %d events", i, n)
		}
	}
	if after := runtime.NumGoroutine(); after > before {
		t.Errorf("%d goroutines became %d", before, after)
	}
}

func TestCloseWaitsForTheHandler(t *testing.T) {
	r := modelRig(t)
	entered, release := make(chan struct{}), make(chan struct{})
	var left atomic.Bool
	id := r.id(cm.Config{Handler: func(cm.Event) {
		close(entered)
		<-release
		left.Store(true)
	}})
	r.ok(id.StartResolveAddr(cm.Addr{}, at(r.peer, 9)))
	<-entered
	var wg sync.WaitGroup
	for _, closeIt := range []func() error{id.Close, id.Close, r.channel.Close} {
		wg.Go(func() {
			if err := closeIt(); err != nil || !left.Load() {
				t.Errorf("Close gave %v; the handler had returned: %v", err, left.Load())
			}
		})
	}
	r.until("the id is closed", func() bool { return errors.Is(id.SetTOS(0), cm.ErrClosed) })
	close(release)
	wg.Wait()
}

func TestCallsFromAHandler(t *testing.T) {
	r := modelRig(t)
	other, idle := r.another(), r.id(cm.Config{})
	var waits, rest [3]error
	done := make(chan struct{})
	r.ok(r.id(cm.Config{Handler: func(event cm.Event) {
		defer close(done)
		waits[0] = event.ID.ResolveRoute(r.ctx)
		waits[1] = idle.ResolveAddr(r.ctx, cm.Addr{}, at(r.peer, 9))
		_, waits[2] = idle.NextEvent(r.ctx)
		rest = [...]error{event.ID.Migrate(other.channel), event.ID.Close(), r.channel.Close()}
	}}).StartResolveAddr(cm.Addr{}, at(r.peer, 9)))
	<-done
	for _, err := range waits {
		r.fails(err, cm.ErrInHandler, "Start form")
	}
	r.ok(errors.Join(rest[:]...))
}

func TestWaitsEnd(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*rig, *cm.ID, context.CancelFunc)
		want error
	}{
		"cancel":         {func(_ *rig, _ *cm.ID, cancel context.CancelFunc) { cancel() }, context.Canceled},
		"close id":       {func(r *rig, id *cm.ID, _ context.CancelFunc) { r.ok(id.Close()) }, cm.ErrClosed},
		"close channel":  {func(r *rig, _ *cm.ID, _ context.CancelFunc) { r.ok(r.channel.Close()) }, cm.ErrClosed},
		"device removal": {func(r *rig, _ *cm.ID, _ context.CancelFunc) { r.model.Unplug() }, cm.ErrDeviceRemoved},
	} {
		t.Run(name, func(t *testing.T) {
			r := modelRig(t)
			listener := r.another().listener(cm.Config{}, r.self)
			id := r.resolved(cm.Config{}, listener.LocalAddr())
			ctx, cancel := context.WithCancel(r.ctx)
			defer cancel()
			results := make(chan error)
			go func() {
				_, err := id.Connect(ctx, cm.Params{QPN: spareQPN})
				results <- err
			}()
			go func() {
				event, err := id.NextEvent(ctx)
				results <- errors.Join(err, event.Err)
			}()
			r.request(listener)
			c.end(r, id, cancel)
			r.fails(<-results, c.want, "")
			r.fails(<-results, c.want, "")
		})
	}
}

func TestDisconnectFromSeveralGoroutines(t *testing.T) {
	r := modelRig(t)
	client, server := r.connect(r.listener(cm.Config{}, r.self))
	results := make(chan error)
	for range 3 {
		go func() { results <- client.Disconnect(r.ctx) }()
	}
	r.next(server.ID, cm.EventDisconnected)
	r.ok(server.Disconnect(r.ctx))
	for range 3 {
		r.ok(<-results)
	}
}

// Ids hop between channels while their events arrive, and get each once and in order.
func TestMigrateUnderEvents(t *testing.T) {
	r := modelRig(t)
	channels := []*cm.Channel{r.open(), r.channel}
	var wg sync.WaitGroup
	for worker := range 3 {
		wg.Go(func() {
			for range 50 {
				if err := hop(r.ctx, channels[worker%2], channels[1-worker%2], at(r.peer, 9)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func hop(ctx context.Context, from, to *cm.Channel, dst cm.Addr) error {
	id, err := from.NewID(cm.Config{})
	if err != nil {
		return err
	}
	defer id.Close()
	for _, step := range []struct {
		start func() error
		want  cm.EventType
	}{
		{func() error { return id.StartResolveAddr(cm.Addr{}, dst) }, cm.EventAddrResolved},
		{id.StartResolveRoute, cm.EventRouteResolved},
		{func() error { return id.StartConnect(cm.Params{QPN: spareQPN}) }, cm.EventRejected},
	} {
		if err := errors.Join(step.start(), id.Migrate(to)); err != nil {
			return err
		}
		from, to = to, from
		if event, err := id.NextEvent(ctx); err != nil || event.Type != step.want {
			return fmt.Errorf("got %v, want %v: %w", event.Type, step.want, errors.Join(err, event.Err))
		}
	}
	return nil
}
