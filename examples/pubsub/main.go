// Pubsub sends price quotes from one publisher to three subscribers, each of which
// wants other topics. With no flags they all run here, over loopback:
//
//	go run ./pubsub
//
// To spread them over hosts, start the subscribers first, and add -network ud
// everywhere for RDMA:
//
//	go run ./pubsub -role subscribe -interface eth0 -topics ACME,GLOBEX
//	go run ./pubsub -role publish -interface eth0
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

	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

var (
	role     = flag.String("role", "all", "what to run here: all, publish or subscribe")
	network  = flag.String("network", "udp", "udp, or ud for RDMA")
	group    = flag.String("group", "239.255.74.0:7400", "the multicast group and port")
	ifName   = flag.String("interface", "", "the network interface (default: loopback)")
	topics   = flag.String("topics", pubsub.AllTopics, "with -role subscribe, the topics, separated by commas")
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

func run(ctx context.Context) error {
	ifi, err := chooseInterface(*ifName)
	if err != nil {
		return err
	}
	packet := transport.PacketConfig{Interface: ifi}
	subscriptions, ok := map[string][]string{
		"all":       {"ACME", "GLOBEX,INITECH", pubsub.AllTopics},
		"subscribe": {*topics},
		"publish":   nil,
	}[*role]
	if !ok || flag.NArg() > 0 {
		return errors.New("-role must be all, publish or subscribe, and there are no other arguments; see -h")
	}

	done := make(chan error, len(subscriptions))
	for _, wanted := range subscriptions {
		sub, err := pubsub.Listen(*network, *group, &pubsub.SubscriberConfig{Packet: packet},
			append(strings.Split(wanted, ","), closingBell)...)
		if err != nil {
			return err
		}
		defer sub.Close()
		fmt.Printf("subscriber to %s: listening to %s on %s\n", wanted, *group, ifi.Name)
		go func() { done <- follow(ctx, sub, wanted) }()
	}
	if *role != "subscribe" {
		if err := publish(ctx, packet); err != nil {
			return err
		}
	}
	for range subscriptions {
		err = errors.Join(err, <-done)
	}
	return err
}

func publish(ctx context.Context, packet transport.PacketConfig) error {
	pub, err := pubsub.Dial(*network, *group, &pubsub.PublisherConfig{Name: "exchange", Rate: *byteRate, Packet: packet})
	if err != nil {
		return err
	}
	var quote []byte
	for i := uint(0); i < *count && err == nil && ctx.Err() == nil; i++ {
		symbol := symbols[i%uint(len(symbols))]
		quote = fmt.Appendf(quote[:0], "%s %.2f", symbol, 100+float64(i%1000)/100)
		err = pub.Publish(symbol, quote)
	}
	// Close stays a moment, so that subscribers can have the last gaps repaired.
	if err := errors.Join(err, pub.Publish(closingBell, nil), pub.Close()); err != nil {
		return err
	}
	stats := pub.Stats()
	fmt.Printf("publisher: %d quotes in %d datagrams, %d of them sent again\n", stats.Messages-1, stats.Datagrams, stats.Repairs)
	return nil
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
