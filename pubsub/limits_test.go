package pubsub_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

func liveHeap() int {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

func TestRejects(t *testing.T) {
	n := new(network)
	s, p, c := n.subscriber(t, pubsub.SubscriberConfig{}, "t"), n.publisher(t, "p", pubsub.PublisherConfig{}), n.node("c", false)
	good := forge(1, 0, "must not be delivered")
	var want pubsub.Rejects
	send := func(counter *uint64, b []byte) {
		*counter++
		inject(t, c, b, group)
		inject(t, c, b, p.LocalAddr())
	}
	random := rand.NewChaCha8([32]byte{})
	for size := range 200 {
		b := make([]byte, size)
		_, _ = random.Read(b)
		send(&want.Foreign, b)
	}
	for i := 4; i < len(good); i++ {
		send(&want.Corrupt, good[:i])
		flipped := bytes.Clone(good)
		if flipped[i] ^= 4; i == 8 {
			send(&want.Unsupported, flipped) // the version
		} else {
			send(&want.Corrupt, flipped)
		}
	}
	send(&want.Unsupported, wire.Seal((&wire.Header{Kind: 99}).Append(nil)))
	send(&want.Foreign, wire.Seal((&wire.Header{Kind: wire.Nak, Publisher: p.ID() + 1}).Append(nil)))
	say(t, p, "t", "real")
	expect(t, s, "t", "real")
	await(t, "the publisher's counters", func() bool { return p.Stats().Rejects == want })
	if got := s.Stats(); got.Rejects != want || got.Publishers != 1 {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// flood sends count datagrams, no faster than seen says they are being read.
func flood(t *testing.T, c *node, to name, count uint64, seen func() uint64, datagram func(i uint64) []byte) {
	for i := range count {
		if inject(t, c, datagram(i), to); i%1000 == 999 || i == count-1 {
			await(t, "the flood to be read", func() bool { return seen() > i })
		}
	}
}

func TestUnfinishedMessagesAreBounded(t *testing.T) {
	const buffer, publishers = 1 << 20, 100
	n := new(network)
	s, c := n.subscriber(t, pubsub.SubscriberConfig{Buffer: buffer}, "t"), n.node("c", false)
	n.setDrop(func(d wire.Datagram) bool { return d.Kind == wire.Nak }) // nobody reads them
	huge, offsets := make([]byte, pubsub.MaxMessageSize), make([]int, publishers)
	before := liveHeap()
	flood(t, c, group, 200*publishers, func() uint64 { return s.Stats().Datagrams }, func(i uint64) (b []byte) {
		id := i % publishers
		h := wire.Header{Kind: wire.Fragment, Publisher: id, Name: id + 1, Sequence: i / publishers << (id % 2)} // half leave gaps
		b, offsets[id] = wire.AppendPiece(h.Append(make([]byte, 0, 1200)), "t", huge, offsets[id])
		return wire.Seal(b)
	})
	if grown, stats := liveHeap()-before, s.Stats(); grown > 2*buffer || stats.Buffered > buffer {
		t.Errorf("24 MB of fragments took %d bytes; %+v", grown, stats)
	}
	runtime.KeepAlive(huge)

	// They give way to a message that is making progress.
	p := n.publisher(t, "p", pubsub.PublisherConfig{})
	check(t, p.Publish("t", huge[:buffer/4]))
	for ctx := patient(t); ; {
		m, err := s.Receive(ctx)
		if loss, ok := errors.AsType[*pubsub.LossError](err); ok && loss.Publisher != p.ID() {
			continue
		}
		if check(t, err); len(m.Data) != buffer/4 {
			t.Errorf("got %d bytes", len(m.Data))
		}
		return
	}
}

func TestPublishersAreBounded(t *testing.T) {
	const limit, count = 50, 20_000
	n := new(network)
	s, p := n.subscriber(t, pubsub.SubscriberConfig{MaxPublishers: limit}, "real"), n.publisher(t, "p", pubsub.PublisherConfig{})
	c, before := n.node("c", false), liveHeap()
	flood(t, c, group, count, func() uint64 { return s.Stats().Datagrams }, func(i uint64) []byte { return forge(i+1, 0, "x") })
	if grown, stats := liveHeap()-before, s.Stats(); grown > 1<<20 || stats.Publishers != limit || stats.Refused != count-limit+1 {
		t.Errorf("%d publishers took %d bytes; %+v", count, grown, stats)
	}
	say(t, p, "real", "still served")
	expect(t, s, "real", "still served")
}

func TestEndedPublishersMakeRoom(t *testing.T) {
	n := new(network)
	s := n.subscriber(t, pubsub.SubscriberConfig{MaxPublishers: 2}, "t")
	for _, addr := range []name{"a", "b", "c", "d", "e"} {
		p := n.publisher(t, addr, pubsub.PublisherConfig{})
		say(t, p, "t", string(addr))
		check(t, p.Close())
		expect(t, s, "t", string(addr))
	}
}

func TestForgottenPublisherIsNotDeliveredTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := new(network)
		s, c := n.subscriber(t, pubsub.SubscriberConfig{MaxPublishers: 1}, "t"), n.node("c", false)
		for round := range 3 {
			for id := uint64(1); id <= 2; id++ { // each takes the other's place
				end := wire.Header{Kind: wire.Status, Flags: wire.Closing, Publisher: id, Name: id, Sequence: 1, Message: 1}
				if round < 2 {
					inject(t, c, forge(id, 0, "once"), group)
				}
				inject(t, c, wire.Seal(wire.AppendOldest(end.Append(nil), 0)), group)
				if round == 0 {
					expect(t, s, "t", "once")
				}
				idle, stop := context.WithTimeout(t.Context(), time.Second)
				m, err := s.Receive(idle)
				if stop(); !errors.Is(err, context.DeadlineExceeded) {
					t.Fatalf("round %d: got %q, %v", round, m.Data, err)
				}
			}
		}
		if stats := s.Stats(); stats.Requests != 0 || stats.Refused != 0 || stats.Publishers != 1 {
			t.Errorf("%+v", stats)
		}
	})
}

func TestRequestFloodIsBounded(t *testing.T) {
	const rate, size, count = 1 << 20, 1000, 10_000
	n := new(network)
	p, c := n.publisher(t, "p", pubsub.PublisherConfig{RepairRate: rate}), n.node("c", false)
	check(t, publish(p, 0, 200, fixed(size)))
	nak := (&wire.Header{Kind: wire.Nak, Publisher: p.ID(), Count: wire.MaxRanges}).Append(nil)
	for range wire.MaxRanges {
		nak = wire.AppendRange(nak, 0, 65535)
	}
	before, start := liveHeap(), time.Now()
	flood(t, c, "p", count, func() uint64 { return p.Stats().Requests }, func(uint64) []byte { return wire.Seal(nak) })
	stats, allowed := p.Stats(), (time.Since(start).Seconds()+0.11)*rate/2/size
	if grown := liveHeap() - before; grown > 1<<20 || stats.Repairs == 0 || float64(stats.Repairs) > allowed || stats.Throttled == 0 {
		t.Errorf("took %d bytes, with %.0f repairs allowed; %+v", grown, allowed, stats)
	}
	if len(c.inbox) != 0 {
		t.Error("the asker was answered directly, so a forged address would be too")
	}
	s := n.subscriber(t, pubsub.SubscriberConfig{}, "late")
	n.setDrop(fresh)
	say(t, p, "late", "repaired")
	expect(t, s, "late", "repaired")
}

// FuzzSubscriber feeds in datagrams with valid checksums and arbitrary numbers.
func FuzzSubscriber(f *testing.F) {
	f.Add([]byte{0, 0, 0, 1, 1, 1, 1, 0, 1, 2, 1, 1, 2, 9, 9, 5, 0, 3, 2, 1, 3, 0, 0, 0})
	f.Add([]byte{1, 2, 0, 1, 1, 1, 0, 0, 0, 5, 200, 0, 1, 0, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		n := new(network)
		s, c := n.subscriber(t, pubsub.SubscriberConfig{Buffer: 64 << 10}, "t"), n.node("c", false)
		message := payload(nil, 0, 6000)
		for op := range slices.Chunk(script[:min(len(script), 2000)&^3], 4) {
			h := wire.Header{Publisher: 1, Count: 1, Sequence: uint64(op[1]), Message: uint64(op[2])}
			b := make([]byte, 0, wire.HeaderSize+8+3000+10*int(1-op[3]%2))
			switch op[0] % 4 {
			case 0:
				h.Kind = wire.Messages
				b = wire.AppendRecord(h.Append(b), "t", message)
			case 1:
				h.Kind = wire.Fragment
				b, _ = wire.AppendPiece(h.Append(b), "t", message, int(op[3]%2)*3000)
			case 2:
				h.Kind, h.Flags = wire.Status, wire.Flags(op[0]>>2)
				b = wire.AppendOldest(h.Append(b), uint64(op[3]))
			default:
				h.Kind = wire.Start
				b = h.Append(b)
			}
			inject(t, c, wire.Seal(b), group)
		}
		end := wire.Header{Kind: wire.Status, Flags: wire.Closing, Publisher: 1, Sequence: 300, Message: 300}
		inject(t, c, wire.Seal(wire.AppendOldest(end.Append(nil), 300)), group)
		ctx := patient(t)
		for next := uint64(0); next < 300; {
			m, err := s.Receive(ctx)
			if loss, ok := errors.AsType[*pubsub.LossError](err); ok && loss.First == next {
				next += loss.Count
			} else if next++; err != nil || m.Sequence != next-1 || !bytes.Equal(m.Data, message) {
				t.Fatalf("at %d: message %d with %d bytes, %v", next-1, m.Sequence, len(m.Data), err)
			}
		}
		if stats := s.Stats(); stats.Received+stats.Lost != 300 || stats.Buffered > 8<<10 {
			t.Fatalf("%+v", stats)
		}
	})
}
