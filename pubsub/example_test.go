package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ringlane/ringlane/pubsub"
)

// With a group such as "239.1.2.3:7400" in the place of both addresses, any number
// of subscribers get the messages. With "ud" in the place of "udp", RDMA carries them.
func Example() {
	sub, err := pubsub.Listen("udp", "127.0.0.1:0", nil, "prices")
	if err != nil {
		log.Fatal(err)
	}
	defer sub.Close()

	pub, err := pubsub.Dial("udp", sub.LocalAddr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer pub.Close()
	if err := pub.Publish("prices", []byte("ACME 101.25")); err != nil {
		log.Fatal(err)
	}

	m, err := sub.Receive(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s: %s\n", m.Topic, m.Data)
	// Output: prices: ACME 101.25
}

// A cache drops one key for each message, and everything when it may have missed one.
func ExampleSubscriber_Receive() {
	sub, err := pubsub.Listen("udp", "127.0.0.1:0", nil, "invalidate")
	if err != nil {
		log.Fatal(err)
	}
	defer sub.Close()
	pub, err := pubsub.Dial("udp", sub.LocalAddr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer pub.Close()
	if err := pub.Publish("invalidate", []byte("ACME")); err != nil {
		log.Fatal(err)
	}

	cache := map[string]float64{"ACME": 101.25, "GLOBEX": 17.5}
	m, err := sub.Receive(context.Background())
	_, lost := errors.AsType[*pubsub.LossError](err)
	switch {
	case lost || m.Restarted:
		clear(cache)
	case err != nil:
		log.Fatal(err)
	default:
		delete(cache, string(m.Data))
	}
	fmt.Println(cache)
	// Output: map[GLOBEX:17.5]
}

// Without multicast, subscribers name the publisher's address. This publisher waits until
// its subscriber has joined, and would wait for it again if it fell behind.
func ExampleBind() {
	pub, err := pubsub.Bind("udp", "127.0.0.1:0", &pubsub.PublisherConfig{MaxStall: 5 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	defer pub.Close()
	sub, err := pubsub.Connect("udp", pub.LocalAddr().String(), &pubsub.SubscriberConfig{Lossless: true}, "trades")
	if err != nil {
		log.Fatal(err)
	}
	defer sub.Close()

	if err := pub.WaitForSubscribers(context.Background(), 1); err != nil {
		log.Fatal(err)
	}
	if err := pub.Publish("trades", []byte("ACME 300 at 101.25")); err != nil {
		log.Fatal(err)
	}
	m, err := sub.Receive(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", m.Data)
	// Output: ACME 300 at 101.25
}
