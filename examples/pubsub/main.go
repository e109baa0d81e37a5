// Pubsub sends price quotes from one publisher to three subscribers, each of which
// wants other topics. Unless -role says otherwise, they all run here:
//
//	go run ./pubsub                                 # UDP multicast on loopback
//	go run ./pubsub -network shm -lossless -rate 0  # shared memory, flat out and with no loss
//	go run ./pubsub -unicast 127.0.0.1:7400         # where there is no multicast
//	go run ./pubsub -network shm -replay            # the subscribers start after the last quote
//	go run ./pubsub -prefix md.eq. -patterns 'md.>' # a fourth subscriber, by pattern
//
// To spread them over processes or hosts, give each the same flags and a role. Add
// -network ud everywhere for RDMA.
//
//	go run ./pubsub -role subscribe -interface eth0 -topics ACME,GLOBEX
//	go run ./pubsub -role publish -interface eth0 -wait 1
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

var (
	role     = flag.String("role", "all", "what to run here: all, publish or subscribe")
	network  = flag.String("network", "udp", "udp, shm for shared memory, or ud for RDMA")
	group    = flag.String("group", "239.255.74.0:7400", "the multicast group and port")
	unicast  = flag.String("unicast", "", "the publisher's own address and port, to use in the place of a group")
	name     = flag.String("name", "quotes", "with -network shm, the name or the directory to meet at")
	ifName   = flag.String("interface", "", "the network interface (default: loopback)")
	topics   = flag.String("topics", pubsub.AllTopics, "with -role subscribe, the topics, separated by commas")
	patterns = flag.String("patterns", "", "patterns to subscribe to in the place of -topics, separated by commas")
	prefix   = flag.String("prefix", "", "what each topic has before its symbol, such as md.eq.")
	lossless = flag.Bool("lossless", false, "make the publisher wait for slow subscribers")
	replay   = flag.Bool("replay", false, "start subscribers at the oldest quote that the publisher holds")
	wait     = flag.Int("wait", 0, "with -role publish, how many subscribers to wait for")
	count    = flag.Uint("count", 300_000, "how many quotes to publish")
	byteRate = flag.Int("rate", 20_000_000, "the publisher's pace in bytes a second; 0 for no limit")
)

var symbols = []string{"ACME", "GLOBEX", "INITECH"}

// closingBell is the topic of the last message.
const closingBell = "closing-bell"

func main() {
	log.SetFlags(0)
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// An interest is what one subscriber wants: a list of topics, or of patterns.
type interest struct {
	list      string
	byPattern bool
}

func run(ctx context.Context) error {
	ifi, err := chooseInterface(*ifName)
	if err != nil {
		return err
	}
	packet := transport.PacketConfig{Interface: ifi}
	interests, ok := map[string][]interest{
		"all":       {{list: "ACME"}, {list: "GLOBEX,INITECH"}, {list: pubsub.AllTopics}},
		"subscribe": {{list: *topics}},
		"publish":   nil,
	}[*role]
	switch {
	case !ok || flag.NArg() > 0:
		return errors.New("-role must be all, publish or subscribe, and there are no other arguments; see -h")
	case *patterns != "" && *role == "all":
		interests = append(interests, interest{*patterns, true})
	case *patterns != "" && *role == "subscribe":
		interests = []interest{{*patterns, true}}
	}

	var pub *pubsub.Publisher
	if *role != "subscribe" {
		if pub, err = openPublisher(packet); err != nil {
			return err
		}
		defer pub.Close()
	}
	late := *replay && *role == "all"
	if late {
		if err := publish(ctx, pub, 0); err != nil {
			return err
		}
	}
	done := make(chan error, len(interests))
	for _, wanted := range interests {
		sub, err := openSubscriber(packet, wanted)
		if err != nil {
			return err
		}
		defer sub.Close()
		go func() { done <- follow(ctx, sub, wanted.list) }()
	}
	if pub != nil && !late {
		if err := publish(ctx, pub, max(*wait, len(interests))); err != nil {
			return err
		}
	}
	for range interests {
		err = errors.Join(err, <-done)
	}
	if pub != nil {
		// Close stays a moment, so that subscribers elsewhere can have the last gaps repaired.
		err = errors.Join(err, pub.Close())
		stats := pub.Stats()
		fmt.Printf("publisher: %d quotes in %d datagrams, %d of them sent again; it waited for subscribers %d times\n",
			stats.Messages-1, stats.Datagrams, stats.Repairs, stats.Stalls)
	}
	return err
}

func address() string {
	switch {
	case *network == "shm":
		return *name
	case *unicast != "":
		return *unicast
	}
	return *group
}

func openPublisher(packet transport.PacketConfig) (*pubsub.Publisher, error) {
	cfg := &pubsub.PublisherConfig{Name: "exchange", Rate: *byteRate, Packet: packet}
	if *lossless {
		cfg.MaxStall = 10 * time.Second
		cfg.OnDrop = func(s pubsub.SubscriberInfo) {
			log.Printf("publisher: dropped the subscriber at %v, %d quotes behind", s.Addr, s.Lag)
		}
	}
	if *unicast != "" {
		return pubsub.Bind(*network, address(), cfg)
	}
	return pubsub.Dial(*network, address(), cfg)
}

func openSubscriber(packet transport.PacketConfig, wanted interest) (*pubsub.Subscriber, error) {
	open := pubsub.Listen
	if *unicast != "" {
		open = pubsub.Connect
	}
	// Until its first subscription, a subscriber keeps the messages on every topic.
	sub, err := open(*network, address(), &pubsub.SubscriberConfig{Lossless: *lossless, Replay: *replay, Packet: packet})
	if err != nil {
		return nil, err
	}
	list := strings.FieldsFunc(wanted.list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	if wanted.byPattern {
		err, list = sub.SubscribePattern(list...), nil
	}
	for i, symbol := range list {
		if symbol != pubsub.AllTopics {
			list[i] = *prefix + symbol
		}
	}
	if err := errors.Join(err, sub.Subscribe(append(list, closingBell)...)); err != nil {
		return nil, errors.Join(err, sub.Close())
	}
	fmt.Printf("subscriber to %s: listening to %s on %s\n", wanted.list, address(), *network)
	return sub, nil
}

func publish(ctx context.Context, pub *pubsub.Publisher, subscribers int) error {
	var topics []string
	for _, symbol := range symbols {
		topics = append(topics, *prefix+symbol)
	}
	err := pub.WaitForSubscribers(ctx, subscribers)
	for i := uint(0); i < *count && err == nil && ctx.Err() == nil; i++ {
		which := i % uint(len(symbols))
		// The quote is built in place: on shm, in the memory that the subscribers read.
		err = pub.PublishFunc(topics[which], 32, func(b []byte) (int, error) {
			return len(fmt.Appendf(b[:0], "%s %.2f", symbols[which], 100+float64(i%1000)/100)), nil
		})
	}
	return errors.Join(err, pub.Publish(closingBell, nil))
}

func follow(ctx context.Context, sub *pubsub.Subscriber, name string) error {
	var quotes int
	var last []byte
	for {
		m, err := sub.Receive(ctx)
		if loss, ok := errors.AsType[*pubsub.LossError](err); ok && loss.Cause != pubsub.Silent {
			log.Printf("subscriber to %s: %v", name, loss)
			continue
		}
		if err != nil {
			return fmt.Errorf("subscriber to %s: %w", name, err)
		}
		if m.Topic == closingBell {
			fmt.Printf("subscriber to %s: %d quotes, %d lost, the last %q\n", name, quotes, sub.Stats().Lost, last)
			return nil
		}
		quotes++
		last = append(last[:0], m.Data...) // Data is only valid until the next Receive
	}
}

func chooseInterface(name string) (*net.Interface, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(all, func(ifi net.Interface) bool {
		return ifi.Name == name || name == "" && ifi.Flags&net.FlagLoopback != 0
	})
	if i < 0 {
		return nil, fmt.Errorf(`no interface %q; "ip link" lists them`, name)
	}
	return &all[i], nil
}
