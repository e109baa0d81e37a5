package pubsub_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ringlane/ringlane/pubsub"
)

// A late subscriber on shared memory replays the equity quotes, which were built in place.
func ExampleSubscriber_SubscribePattern() {
	name := fmt.Sprint("quotes-", os.Getpid())
	pub, err := pubsub.Dial("shm", name, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer pub.Close()
	for i, topic := range []string{"md.eq.ACME", "md.fx.EURUSD", "md.eq.GLOBEX"} {
		err := pub.PublishFunc(topic, 64, func(b []byte) (int, error) {
			return len(fmt.Appendf(b[:0], "quote %d", i)), nil
		})
		if err != nil {
			log.Fatal(err)
		}
	}

	sub, err := pubsub.Listen("shm", name, &pubsub.SubscriberConfig{Replay: true})
	if err != nil {
		log.Fatal(err)
	}
	defer sub.Close()
	if err := sub.SubscribePattern("md.eq.*"); err != nil {
		log.Fatal(err)
	}
	for range 2 {
		m, err := sub.Receive(context.Background())
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%s: %s\n", m.Topic, m.Data)
	}
	// Output:
	// md.eq.ACME: quote 0
	// md.eq.GLOBEX: quote 2
}
