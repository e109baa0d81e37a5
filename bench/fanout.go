//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

// The client publishes, and the server holds the subscribers. On net-udp each message is a bare
// multicast datagram, which nobody repairs.

const topic = "bench"

func interfaceWith(addr netip.Addr) (*net.Interface, error) {
	all, err := net.Interfaces()
	for _, ifi := range all {
		addrs, _ := ifi.Addrs()
		for _, a := range addrs {
			if ip, ok := a.(*net.IPNet); ok && ip.IP.Equal(addr.AsSlice()) {
				return &ifi, nil
			}
		}
	}
	return nil, errors.Join(fmt.Errorf("no interface has the address %v", addr), err)
}

// lossy drops a share of what it receives.
type lossy struct {
	net.PacketConn
	share float64
}

func (c lossy) ReadFrom(b []byte) (int, net.Addr, error) {
	for {
		if n, from, err := c.PacketConn.ReadFrom(b); err != nil || rand.Float64() >= c.share {
			return n, from, err
		}
	}
}

func fanoutServer(v *service) error {
	ifi, err := interfaceWith(v.address.Addr())
	if err != nil {
		return err
	}
	free, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(v.address))
	if err != nil {
		return err
	}
	group := &net.UDPAddr{IP: net.ParseIP("ff15::4c42"), Port: free.LocalAddr().(*net.UDPAddr).Port}
	if v.address.Addr().Is4() {
		group.IP = net.IPv4(239, 255, 76, 66)
	}
	free.Close()

	subscribe := v.subscribe
	if v.Link == "net-udp" {
		subscribe = v.subscribePlain
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	for range v.Conns {
		receive, err := subscribe(ifi, group)
		if err != nil {
			v.cancel(err)
			return nil
		}
		wg.Go(func() { v.cancel(receive()) })
	}
	v.ready <- group.String()
	return nil
}

// subscribe returns the loop of a new subscriber, which runs until the trial ends.
func (v *service) subscribe(ifi *net.Interface, group *net.UDPAddr) (func() error, error) {
	joined, err := (&transport.PacketConfig{Interface: ifi}).ListenMulticast(v.ctx, v.Link, group)
	if err != nil {
		return nil, err
	}
	var c net.PacketConn = joined
	if v.Drop > 0 {
		c = lossy{c, v.Drop}
	}
	sub, err := pubsub.NewSubscriber(c, nil, topic)
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	v.subscribers = append(v.subscribers, sub)
	return func() error {
		defer sub.Close()
		for {
			m, err := sub.Receive(v.ctx)
			if err == nil {
				err = checkSeal(m.Data, v.Size)
			} else if _, reported := errors.AsType[*pubsub.LossError](err); reported {
				continue
			}
			if err != nil {
				return err
			}
		}
	}, nil
}

func (v *service) subscribePlain(ifi *net.Interface, group *net.UDPAddr) (func() error, error) {
	c, err := plain(net.ListenMulticastUDP("udp", ifi, group))
	if err != nil {
		return nil, err
	}
	context.AfterFunc(v.ctx, func() { c.Close() })
	return func() error {
		for buf := make([]byte, 64<<10); ; {
			n, _, err := c.ReadFromAddrPort(buf)
			if err == nil {
				err = checkSeal(buf[:n], v.Size)
			}
			if err != nil {
				return err
			}
			if rand.Float64() >= v.Drop {
				v.received.Add(1)
			}
		}
	}, nil
}

// publisher returns the function that sends a message to the group, and the one that closes it.
func (t *trial) publisher() (publish func([]byte) error, stop func() error, err error) {
	group, err := netip.ParseAddrPort(t.address)
	if err != nil {
		return nil, nil, err
	}
	host, err := netip.ParseAddr(t.Host)
	if err != nil {
		host = hostOf(t.server.RemoteAddr())
	}
	local := t.localAddress(host)
	if t.Link == "net-udp" {
		c, err := t.listenPacket(t.ctx, local)
		if err != nil {
			return nil, nil, err
		}
		return func(b []byte) error { _, err := c.WriteToAddrPort(b, group); return err }, c.Close, nil
	}
	ifi, err := interfaceWith(local.Addr())
	if err != nil {
		return nil, nil, err
	}
	p, err := pubsub.Dial(t.Link, t.address, &pubsub.PublisherConfig{Linger: -1, Packet: transport.PacketConfig{Interface: ifi}})
	if err != nil {
		return nil, nil, err
	}
	return func(b []byte) error { return p.Publish(topic, b) }, p.Close, nil
}

func fanoutClient(t *trial) error {
	publish, stop, err := t.publisher()
	if err != nil {
		return unavailable{err}
	}
	defer func() { _ = stop() }()
	defer context.AfterFunc(t.ctx, func() { _ = stop() })()

	message, warm := make([]byte, t.Size), int64(min(max(1<<20/t.Size, 2), 64))
	for seed := range warm {
		if err := publish(seal(fill(message, uint64(seed)))); err != nil {
			return unavailable{err}
		}
	}
	before, _, err := t.awaitSubscribers(warm * int64(t.Conns))
	if err != nil {
		return err
	}
	clear(message[:8])
	err = t.account(func() (time.Duration, error) {
		w := make([]worker, 1)
		_, err := t.phase(w, t.duration, func(w *worker) error {
			return w.repeat(func() error { return publish(message) })
		})
		if err != nil {
			return 0, err
		}
		after, ended, err := t.awaitSubscribers(before.Received + before.Lost + w[0].ops*int64(t.Conns))
		t.sample.Ops = float64(after.Received-before.Received) / float64(t.Conns)
		t.sample.Lost = max(float64(w[0].ops)-t.sample.Ops, 0)
		return ended.Sub(w[0].start), err
	})
	t.sample.Bytes = t.sample.Ops * float64(t.Size)
	return err
}

// awaitSubscribers waits until the subscribers have received, or been told that they lost, a total
// of messages, and returns when that was. On net-udp nobody is told, so silence ends the wait.
func (t *trial) awaitSubscribers(total int64) (last consumption, at time.Time, err error) {
	for at = time.Now(); t.sleep(time.Millisecond); {
		_, now, err := t.usage(opUsage)
		if now.Received != last.Received || now.Lost != last.Lost {
			last, at = now, time.Now()
		}
		switch quiet := time.Since(at); {
		case err != nil || now.Received+now.Lost >= total:
			return now, at, err
		case t.Link == "net-udp" && now.Received > 0 && quiet > 50*time.Millisecond:
			return now, at, nil
		case now.Received == 0 && quiet > attempts*2*lossTick:
			return now, at, unavailable{errors.New("no multicast arrives; does the network between the hosts carry it?")}
		case quiet > patience/2:
			return now, at, fmt.Errorf("the subscribers account for %d of %d messages", now.Received+now.Lost, total)
		}
	}
	return last, at, context.Cause(t.ctx)
}
