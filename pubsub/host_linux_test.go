package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

// These tests change what the kernel does to a real socket.

// mtuRole runs in a network namespace of its own, and disturbs its loopback interface.
var mtuRole = registerErrand("mtu", func(ctx context.Context, e errand) error {
	link := func(args ...string) error {
		return exec.Command("ip", append([]string{"link", "set", "lo"}, args...)...).Run()
	}
	if err := link("up", "mtu", "1500"); err != nil {
		return err
	}
	s, err := e.listen(pubsub.SubscriberConfig{}, "t")
	if err != nil {
		return err
	}
	p, err := e.dial(pubsub.PublisherConfig{DatagramSize: 1472})
	if err != nil {
		return err
	}
	if err := p.WaitForSubscribers(ctx, 1); err != nil {
		return err
	}
	const count = 20
	var received uint64
	for i, step := range [][]string{{"mtu", "1400"}, {"mtu", "1500"}, {"down"}, {"up"}} {
		if err := link(step...); err != nil {
			return err
		}
		end := uint64(i+1) * count
		if err := publish(p, end-count, end, fixed(3000)); err != nil && step[0] == "mtu" {
			return err // while the link is down, Flush has failed writes to report
		}
		if step[0] != "down" {
			if got, err := consume(ctx, s, received, end, fixed(3000)); err != nil || got.lost > 0 {
				return fmt.Errorf("after %v: %+v, %w", step, got, err)
			}
			received = end
		}
	}
	return nil
})

func TestInterfaceChanges(t *testing.T) {
	proctest.NeedTool(t, "ip", "iproute2")
	for _, v := range []venue{udpMulticast(t), udpUnicast(t)} {
		proctest.Run(t, errand{venue: v}.cmd(t, mtuRole).Under("unshare", "--user", "--map-root-user", "--net"))
	}
}

// blindRole makes MaxPayload fail, by leaving it no descriptor to probe the route with.
var blindRole = proctest.Register("blind", func([]string) error {
	s, err := pubsub.Listen("udp", "127.0.0.1:0", nil, "t")
	if err != nil {
		return err
	}
	c, err := new(transport.PacketConfig).ListenPacket(context.Background(), "udp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{}); err != nil {
		return err
	}
	if size, err := c.MaxPayload(s.LocalAddr().(*net.UDPAddr).AddrPort()); err == nil {
		return fmt.Errorf("MaxPayload still gives %d", size)
	}
	p, err := pubsub.NewPublisher(c, s.LocalAddr(), nil)
	if err != nil {
		return err
	}
	if err := publish(p, 0, 1, fixed(3000)); err != nil {
		return err
	}
	got, err := consume(context.Background(), s, 0, 1, fixed(3000))
	fmt.Println(got.received, "message in", p.Stats().Datagrams, "datagrams")
	return err
})

func TestPathOfUnknownMTU(t *testing.T) {
	proctest.Start(t, blindRole.Cmd()).Expect("1 message in 3 datagrams")
}

// watcherRole has a small socket buffer, and prints each loss, and each message on "mark".
var watcherRole = registerErrand("watcher", func(ctx context.Context, e errand) error {
	s, err := e.listen(pubsub.SubscriberConfig{Packet: transport.PacketConfig{ReadBuffer: 64 << 10}}, "mark")
	if err != nil {
		return err
	}
	for fmt.Println("ready"); ; {
		m, err := s.Receive(ctx)
		if loss, ok := errors.AsType[*pubsub.LossError](err); ok {
			fmt.Println(loss.Cause == pubsub.Unheard, loss)
		} else if err != nil {
			return err
		} else {
			fmt.Printf("%s\n", m.Data)
		}
	}
})

func TestPublisherThatComesAndGoesDuringAPause(t *testing.T) {
	t.Parallel()
	for _, comes := range []bool{true, false} {
		t.Run(fmt.Sprint(comes), func(t *testing.T) {
			t.Parallel()
			v := udpMulticast(t)
			watcher := errand{venue: v}.start(t, watcherRole)
			known := v.publisher(t, pubsub.PublisherConfig{History: 4 << 20, Heartbeat: 50 * time.Millisecond})
			say(t, known, "mark", "before")
			watcher.Expect("before")
			watcher.Signal(syscall.SIGSTOP)
			time.Sleep(time.Second) // a pause long enough to count
			check(t, publish(known, 0, 200, fixed(5000)))
			for range 64 { // so that the socket has no room even for a publisher's last Status
				say(t, known, "t", "")
			}
			if comes {
				p := v.publisher(t, pubsub.PublisherConfig{History: 1 << 20})
				check(t, errors.Join(publish(p, 0, 200, fixed(5000)), p.Close()))
			}
			watcher.Signal(syscall.SIGCONT)
			if comes {
				watcher.Expect("true pubsub: datagrams were dropped")
				return
			}
			time.Sleep(3 * time.Second) // by when a report would have come
			say(t, known, "mark", "after")
			if line := watcher.Line(); line != "after" {
				t.Errorf("the known publisher explains every drop, but: %s", line)
			}
		})
	}
}

// The default Buffer holds these at once, on a real socket.
func TestLongMessagesAtFullSize(t *testing.T) {
	labtest.NeedLong(t)
	for _, c := range []struct{ publishers, size, history int }{{2, 32 << 20, 0}, {100, 1 << 20, 4 << 20}} {
		v := udpMulticast(t)
		s := v.subscriber(t, pubsub.SubscriberConfig{}, "t")
		message := make([]byte, c.size)
		var wg sync.WaitGroup
		for range c.publishers {
			p := v.publisher(t, pubsub.PublisherConfig{Rate: 20e6, History: c.history})
			wg.Go(func() {
				if err := p.Publish("t", message); err != nil {
					t.Error(err)
				}
			})
		}
		for range c.publishers {
			if m, err := s.Receive(patient(t)); err != nil || len(m.Data) != c.size {
				t.Errorf("%+v: %d bytes, %v", c, len(m.Data), err)
			}
		}
		wg.Wait()
	}
}
