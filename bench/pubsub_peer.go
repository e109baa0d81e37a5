//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/ringlane/ringlane/bench/internal/histogram"
	"github.com/ringlane/ringlane/pubsub"
)

// This file is one process of a pubsub test on Ringlane, and peers/peer.c is the same for the rivals.
//
// Each prints a line when it is ready. The leader then reads durations in nanoseconds. For each it
// publishes for that long, and prints the count and four percentiles of the round trips. Each follower
// prints its count when the phase has ended. A message's first byte is its kind, and the rest are zero.
// The publisher writes every byte, and subscribers read every byte.

const (
	ordinaryMessage = 1 + iota
	phaseEndMessage
	quitMessage
)

const (
	peerCommand = "pubsub-peer"
	// inPlaceFrom is the size from which messages are built in place.
	inPlaceFrom = 4096
	// burstEvery is how often a paced publisher sends the messages that have become due.
	burstEvery = time.Millisecond
)

// A peer has none of the flags of the other commands, and is started only by bench itself.
func init() {
	if len(os.Args) != 10 || os.Args[1] != peerCommand {
		return
	}
	// This goroutine is locked to its thread until main begins, which would slow every wait.
	ended := make(chan error)
	go func() { ended <- runPubsubPeer(os.Args[2] == "true", os.Args[3:]) }()
	if err := <-ended; err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// ringlanePubsub is the pubsubSystem of the links shm and udp.
func ringlanePubsub(tr *troupe) (command []string, address string, err error) {
	self, err := os.Executable()
	address = fmt.Sprintf("bench-%d-", rand.Uint32())
	if tr.Link == "udp" { // a port below the ephemeral ones, to which a peer adds a digit
		address = fmt.Sprintf("239.255.76.%d:%d", 1+rand.IntN(254), 2000+rand.IntN(1000))
	}
	// A sample too short to mean anything, or an idle one, is not worth filling the history for.
	fills := tr.duration >= 20*time.Millisecond && !pubsubWorks[tr.Test].idle
	return []string{self, peerCommand, strconv.FormatBool(fills), tr.Link, strconv.Itoa(tr.Pace)}, address, err
}

type pubsubPeer struct {
	pub     *pubsub.Publisher
	sub     *pubsub.Subscriber
	message []byte
	pace    int
	echoed  bool
}

func runPubsubPeer(fills bool, args []string) error {
	network, leads, address := args[0], args[2] == "lead", args[3]
	pace, err1 := strconv.Atoi(args[1])
	size, err2 := strconv.Atoi(args[4])
	subscribers, err3 := strconv.Atoi(args[5])
	lo, err4 := net.InterfaceByName("lo")
	err := errors.Join(err1, err2, err3, err4)
	if err != nil {
		return err
	}
	p := &pubsubPeer{message: make([]byte, size), pace: pace, echoed: args[6] == "1"}
	out, in := address+"0", address+"1"
	if !leads {
		out, in = in, out
	}
	if !leads || p.echoed {
		cfg := pubsub.SubscriberConfig{Lossless: true}
		cfg.Packet.Interface = lo
		if p.sub, err = pubsub.Listen(network, in, &cfg, topic); err != nil {
			return err
		}
		defer p.sub.Close()
	}
	if leads || p.echoed {
		cfg := pubsub.PublisherConfig{MaxStall: patience, Linger: -1}
		cfg.Packet.Interface = lo
		if p.pub, err = pubsub.Dial(network, out, &cfg); err != nil {
			return err
		}
		defer p.pub.Close()
		if err := p.pub.WaitForSubscribers(context.Background(), subscribers); err != nil {
			return err
		}
		// A history gets its memory as it first fills. This nearly fills it, on a topic that nobody wants.
		for i, b := 0, make([]byte, 8000); fills && i < 8200; i++ {
			if err := p.pub.Publish("warm-up", b); err != nil {
				return err
			}
		}
	}
	fmt.Println("ready")
	if !leads {
		return p.follow()
	}
	for {
		var duration time.Duration
		if _, err := fmt.Scan(&duration); err != nil {
			return p.put(quitMessage)
		}
		if err := p.lead(duration); err != nil {
			return err
		}
	}
}

// mark sets the kind of p.message. A needless store would hold up the wider load that follows.
func (p *pubsubPeer) mark(kind byte) {
	if p.message[0] != kind {
		p.message[0] = kind
	}
}

func (p *pubsubPeer) put(kind byte) error {
	if len(p.message) < inPlaceFrom {
		p.mark(kind)
		return p.pub.Publish(topic, p.message)
	}
	return p.pub.PublishFunc(topic, len(p.message), func(b []byte) (int, error) {
		clear(b)
		b[0] = kind
		return len(b), nil
	})
}

func (p *pubsubPeer) get() (kind byte, err error) {
	m, err := p.sub.Receive(context.Background())
	if err != nil {
		return 0, err
	}
	if len(m.Data) != len(p.message) || !p.intact(m.Data) {
		return 0, errCorrupt
	}
	return m.Data[0], nil
}

// intact reads every byte. A comparison starts up faster, but a count reads half as much memory.
func (p *pubsubPeer) intact(b []byte) bool {
	if len(b) >= inPlaceFrom {
		return zeros(b) == uint64(len(b)-1)
	}
	p.mark(b[0])
	return string(b) == string(p.message)
}

func (p *pubsubPeer) lead(duration time.Duration) error {
	var times histogram.Histogram
	var sent int64
	for start, last := time.Now(), time.Duration(0); sent == 0 || last < duration; sent++ {
		if err := p.put(ordinaryMessage); err != nil {
			return err
		}
		switch {
		case p.echoed:
			if _, err := p.get(); err != nil {
				return err
			}
			now := time.Since(start)
			times.Record(now - last)
			last = now
		case p.pace > 0:
			if due := time.Duration(float64(sent+1) / float64(p.pace) * float64(time.Second)); due > last {
				last = sleepUntil(start, (due + burstEvery - 1).Truncate(burstEvery))
			}
		case len(p.message) >= inPlaceFrom || sent%256 == 0:
			last = time.Since(start)
		}
	}
	if err := p.put(phaseEndMessage); err != nil {
		return err
	}
	fmt.Println(sent, int64(times.Quantile(0.5)), int64(times.Quantile(0.99)), int64(times.Quantile(0.999)), int64(times.Max()))
	return nil
}

// sleepUntil sleeps until a time since start, and returns the time since start. It goes around Go's
// scheduler, since time.Sleep takes several times the CPU time of the burst that is being measured.
func sleepUntil(start time.Time, due time.Duration) time.Duration {
	for {
		now := time.Since(start)
		if now >= due {
			return now
		}
		rawSleep(due - now)
	}
}

func (p *pubsubPeer) follow() error {
	for received := 0; ; received++ {
		kind, err := p.get()
		switch {
		case err != nil || kind == quitMessage:
			return err
		case kind == phaseEndMessage:
			fmt.Println(received)
			received = -1
		case p.echoed:
			if err := p.put(ordinaryMessage); err != nil {
				return err
			}
		}
	}
}
