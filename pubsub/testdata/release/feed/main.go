// Feed is a publisher or a subscriber that uses only the API of the first release. It
// drops 5% of the datagrams that it receives.
//
//	feed publish|subscribe NETWORK ADDRESS INTERFACE COUNT
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

type lossy struct{ net.PacketConn }

func (c lossy) ReadFrom(b []byte) (int, net.Addr, error) {
	for {
		if n, from, err := c.PacketConn.ReadFrom(b); err != nil || rand.IntN(20) > 0 {
			return n, from, err
		}
	}
}

// message is the tests' payload for their mixed sizes.
func message(i uint64) []byte {
	b := make([]byte, i%129)
	if i%1000 == 999 {
		b = make([]byte, 1100+i%7001)
	}
	for at := range b {
		b[at] = byte((i<<26 + uint64(at)) * 0x9e3779b97f4a7c15 >> 56)
	}
	return b
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	network, group := os.Args[2], must(net.ResolveUDPAddr("udp", os.Args[3]))
	packet := transport.PacketConfig{Interface: must(net.InterfaceByName(os.Args[4]))}
	count := must(strconv.ParseUint(os.Args[5], 10, 64))
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()

	if os.Args[1] == "publish" {
		conn := lossy{must(packet.ListenPacket(ctx, network, "127.0.0.1:0"))}
		cfg := pubsub.PublisherConfig{History: 256 << 10, DatagramSize: 1000, Heartbeat: 20 * time.Millisecond, Linger: -1}
		p := must(pubsub.NewPublisher(conn, group, &cfg))
		for i := range count {
			must(0, p.Publish("t", message(i)))
		}
		must(0, p.Flush())
		fmt.Println("published")
		must(io.Copy(io.Discard, os.Stdin))
		must(0, p.Close())
		fmt.Println("rejects", p.Stats().Rejects)
		return
	}
	conn := lossy{must(packet.ListenMulticast(ctx, network, group))}
	s := must(pubsub.NewSubscriber(conn, &pubsub.SubscriberConfig{Timeout: 2 * time.Minute}, "t"))
	fmt.Println("ready")
	for i := range count {
		if m := must(s.Receive(ctx)); m.Sequence != i || !bytes.Equal(m.Data, message(i)) {
			log.Fatalf("got message %d with %d bytes, want number %d intact", m.Sequence, len(m.Data), i)
		}
	}
	fmt.Println("repaired", s.Stats().Repaired > 0, "rejects", s.Stats().Rejects)
}
