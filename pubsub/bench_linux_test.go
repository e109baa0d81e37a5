package pubsub_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ringlane/ringlane/pubsub"
)

// plainRate returns the 64-byte messages a second of a net.UDPConn that sends one
// per datagram to a reading peer. Datagrams that the reader misses count as well.
func plainRate(b *testing.B, count int) float64 {
	in, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(b, err)
	var reader sync.WaitGroup
	defer reader.Wait()
	defer in.Close()
	reader.Go(func() {
		for buffer := make([]byte, 2048); ; {
			if _, err := in.Read(buffer); err != nil {
				return
			}
		}
	})
	out, err := net.DialUDP("udp4", nil, in.LocalAddr().(*net.UDPAddr))
	check(b, err)
	defer out.Close()
	message, start := make([]byte, 64), time.Now()
	for range count {
		if _, err := out.Write(message); err != nil {
			b.Fatal(err)
		}
	}
	return float64(count) / time.Since(start).Seconds()
}

// pubsubRate returns the 64-byte messages a second from the first Publish to the
// last Receive. Every one must arrive.
func pubsubRate(b *testing.B, p *pubsub.Publisher, s *pubsub.Subscriber, count int) float64 {
	var sender sync.WaitGroup
	defer sender.Wait()
	start := time.Now()
	sender.Go(func() {
		message := make([]byte, 64)
		for range count {
			if err := p.Publish("t", message); err != nil {
				b.Error(err)
				s.Close()
				return
			}
		}
	})
	for range count {
		if m, err := s.Receive(context.Background()); err != nil || len(m.Data) != 64 {
			b.Fatal(len(m.Data), err)
		}
	}
	return float64(count) / time.Since(start).Seconds()
}

// BenchmarkShm publishes 64-byte messages and receives them in one goroutine, which shows
// the cost of the two calls without that of moving cache lines between cores.
func BenchmarkShm(b *testing.B) {
	v, message := shmName(b), make([]byte, 64)
	s, p := v.subscriber(b, pubsub.SubscriberConfig{}, "t"), v.publisher(b, pubsub.PublisherConfig{History: 1 << 20})
	for i := 1; b.Loop(); i++ {
		err := p.Publish("t", message)
		for n := 0; i%1000 == 0 && n < 1000 && err == nil; n++ {
			_, err = s.Receive(context.Background())
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkAgainstPlainUDP runs the two in turn and reports medians, with the
// datagrams that loopback allows and with those that ordinary Ethernet does.
func BenchmarkAgainstPlainUDP(b *testing.B) {
	median := func(xs []float64) float64 {
		slices.Sort(xs)
		return xs[len(xs)/2]
	}
	for _, size := range []int{8952, 1472} {
		b.Run(fmt.Sprint("datagram=", size), func(b *testing.B) {
			p, subs := onLoopback(b, "udp", pubsub.PublisherConfig{DatagramSize: size}, 1)
			var plain, ours, ratios []float64
			for b.Loop() {
				x, y := plainRate(b, 30_000), pubsubRate(b, p, subs[0], 500_000)
				plain, ours, ratios = append(plain, x), append(ours, y), append(ratios, y/x)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(plain), "plain-msg/s")
			b.ReportMetric(median(ours), "pubsub-msg/s")
			b.ReportMetric(median(ratios), "times")
			b.ReportMetric(float64(p.Stats().Messages)/float64(p.Stats().Datagrams), "msg/datagram")
			b.ReportMetric(float64(p.Stats().Repairs), "repairs")
		})
	}
}
