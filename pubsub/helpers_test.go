package pubsub_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

const patience = 2 * time.Minute

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func (n *network) publisher(t testing.TB, addr name, cfg pubsub.PublisherConfig) *pubsub.Publisher {
	t.Helper()
	cfg.Linger = cmp.Or(cfg.Linger, -1)
	p, err := pubsub.NewPublisher(n.node(addr, false), group, &cfg)
	check(t, err)
	t.Cleanup(func() { p.Close() })
	return p
}

func (n *network) subscriber(t testing.TB, cfg pubsub.SubscriberConfig, topics ...string) *pubsub.Subscriber {
	t.Helper()
	cfg.Timeout = cmp.Or(cfg.Timeout, patience)
	s, err := pubsub.NewSubscriber(n.node(name(fmt.Sprint("subscriber", len(n.nodes))), true), &cfg, topics...)
	check(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

// payload returns the size bytes that message number i must hold. The race
// detector would spend most of the tests' time here.
//
//go:norace
func payload(b []byte, i uint64, size int) []byte {
	b = slices.Grow(b[:0], size)[:size]
	for at := range b {
		b[at] = byte((i<<26 + uint64(at)) * 0x9e3779b97f4a7c15 >> 56)
	}
	return b
}

func fixed(size int) func(uint64) int { return func(uint64) int { return size } }

// mixed has empty messages, small ones, and some of several datagrams.
func mixed(i uint64) int {
	if i%1000 == 999 {
		return 1100 + int(i%7001)
	}
	return int(i % 129)
}

// publish sends the messages from first to end-1 on topic "t".
func publish(p *pubsub.Publisher, first, end uint64, size func(uint64) int) error {
	var b []byte
	for i := first; i < end; i++ {
		b = payload(b, i, size(i))
		if err := p.Publish("t", b); err != nil {
			return err
		}
	}
	return p.Flush()
}

// tally is how a run of messages fared.
type tally struct {
	received, lost uint64
	cause          pubsub.Cause
}

// consume checks that each message from first to end-1 comes intact or is reported
// lost, once and in order.
func consume(ctx context.Context, s *pubsub.Subscriber, first, end uint64, size func(uint64) int) (got tally, err error) {
	var want []byte
	for next := first; next != end; {
		m, err := s.Receive(ctx)
		if loss, ok := errors.AsType[*pubsub.LossError](err); ok && loss.First == next && next+loss.Count <= end {
			got.lost, got.cause, next = got.lost+loss.Count, loss.Cause, next+loss.Count
			continue
		}
		if err != nil {
			return got, fmt.Errorf("at message %d: %w; %+v", next, err, s.Stats())
		}
		if want = payload(want, next, size(next)); m.Sequence != next || m.Topic != "t" || !bytes.Equal(m.Data, want) {
			return got, fmt.Errorf("got message %d on %q with %d bytes, want number %d intact", m.Sequence, m.Topic, len(m.Data), next)
		}
		got.received++
		next++
	}
	return got, nil
}

func expectAll(t testing.TB, s *pubsub.Subscriber, first, end uint64, size func(uint64) int) {
	t.Helper()
	got, err := consume(patient(t), s, first, end, size)
	if err != nil || got.lost != 0 {
		t.Fatalf("%+v, %v; want no loss", got, err)
	}
}

func expect(t testing.TB, s *pubsub.Subscriber, topic, data string) pubsub.Message {
	t.Helper()
	m, err := s.Receive(patient(t))
	if err != nil || m.Topic != topic || string(m.Data) != data {
		t.Fatalf("got %q on %q, %v; want %q on %q", m.Data, m.Topic, err, data, topic)
	}
	return m
}

func expectLoss(t testing.TB, s *pubsub.Subscriber, first, count uint64, cause pubsub.Cause) {
	t.Helper()
	_, err := s.Receive(patient(t))
	if loss, ok := errors.AsType[*pubsub.LossError](err); !ok || loss.First != first || loss.Count != count || loss.Cause != cause {
		t.Fatalf("got %v; want %d lost from %d because %v", err, count, first, cause)
	}
}

// say sends one message in a datagram of its own.
func say(t testing.TB, p *pubsub.Publisher, topic, data string) {
	t.Helper()
	check(t, p.Publish(topic, []byte(data)))
	check(t, p.Flush())
}

// forge returns a datagram with one message on topic "t".
func forge(publisher, sequence uint64, data string) []byte {
	h := wire.Header{Kind: wire.Messages, Count: 1, Publisher: publisher, Name: publisher, Sequence: sequence, Message: sequence}
	return wire.Seal(wire.AppendRecord(h.Append(nil), "t", []byte(data)))
}

func inject(t testing.TB, c net.PacketConn, b []byte, to net.Addr) {
	t.Helper()
	_, err := c.WriteTo(b, to)
	check(t, err)
}
