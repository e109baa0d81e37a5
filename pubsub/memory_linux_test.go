package pubsub_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/pubsub"
)

// Each publisher sends four times its History, while no subscriber reads.
const (
	crowdBound = 64 << 10 // every History and Buffer
	crowdSize  = 8000
	crowdCount = 4 * crowdBound / crowdSize
)

// What each end may take besides its History or Buffer, as docs/pubsub.md says.
const (
	publisherExtra  = 192 << 10
	subscriberExtra = 1280 << 10 // mostly the memory into which it reads a batch of datagrams
	datagramPair    = 2 << 10
	shmPair         = 16 << 10 // mostly a goroutine's stack
)

// liveMemory returns the size of the live heap and the goroutines' stacks.
func liveMemory() int {
	var m runtime.MemStats
	heap := liveHeap()
	runtime.ReadMemStats(&m)
	return heap + int(m.StackInuse)
}

// sharedMemory returns the resident size of the logs, bells and slots that the process has mapped.
func sharedMemory(t *testing.T) (total int) {
	mappings, err := os.ReadFile("/proc/self/smaps")
	check(t, err)
	for _, mapping := range strings.Split(string(mappings), "/memfd:ringlane-pubsub-")[1:] {
		_, size, _ := strings.Cut(mapping, "\nRss:")
		var kib int
		_, err := fmt.Sscan(size, &kib)
		check(t, err)
		total += kib << 10
	}
	if total == 0 {
		t.Error("no log is mapped")
	}
	return total
}

// crowdRole has as many subscribers as there are publishers, and each follows them all.
// After a line of input it prints the memory that they take, and then accounts for the messages.
var crowdRole = proctest.Register("crowd", func(args []string) error {
	var venues []venue
	if err := json.Unmarshal([]byte(args[0]), &venues); err != nil {
		return err
	}
	before := liveMemory()
	subs := make([]*pubsub.Subscriber, len(venues))
	for i := range subs {
		var err error
		if subs[i], err = followAll(venues); err != nil {
			return err
		}
	}
	fmt.Println("ready")
	if _, err := fmt.Scanln(); err != nil {
		return err
	}
	fmt.Println(liveMemory() - before)
	for i, s := range subs {
		// A report of loss may overdraw the Buffer, once for each publisher.
		if stats := s.Stats(); stats.Buffered > crowdBound+len(venues)*1024 || stats.Publishers != len(venues) {
			return fmt.Errorf("subscriber %d: %+v", i, stats)
		}
		if i == 0 || venues[0].Network == "shm" { // to send every history again for each takes long
			if err := account(s, uint64(len(venues)*crowdCount)); err != nil {
				return err
			}
		}
	}
	return nil
})

func followAll(venues []venue) (*pubsub.Subscriber, error) {
	s, err := venues[0].listen(pubsub.SubscriberConfig{Buffer: crowdBound}, "t")
	for _, v := range venues[1:] {
		if err == nil && v.Unicast {
			err = s.AddPublisher(net.UDPAddrFromAddrPort(netip.MustParseAddrPort(v.Address)))
		}
	}
	return s, err
}

// account receives until the given number of messages have come or been reported lost.
func account(s *pubsub.Subscriber, left uint64) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for left > 0 {
		_, err := s.Receive(ctx)
		if loss, ok := errors.AsType[*pubsub.LossError](err); ok {
			left -= loss.Count
		} else if left--; err != nil {
			return fmt.Errorf("with %d messages to go: %w", left+1, err)
		}
	}
	return nil
}

// The publishers are in this process and the subscribers in another. A long run has 100 of each.
func TestMemoryWithManyOfEach(t *testing.T) {
	many := 8
	if labtest.Long() && !labtest.Race {
		many = 100
	}
	for _, m := range []mode{{"shm", shmName}, {"multicast", udpMulticast}, {"unicast", udpUnicast}} {
		t.Run(m.name, func(t *testing.T) {
			before, v := liveMemory(), m.venue(t)
			var venues []venue
			var pubs []*pubsub.Publisher
			for range many {
				if v.Unicast {
					v = m.venue(t)
				}
				venues = append(venues, v)
				pubs = append(pubs, v.publisher(t, pubsub.PublisherConfig{History: crowdBound, Heartbeat: 2 * time.Second}))
			}
			argument, err := json.Marshal(venues)
			check(t, err)
			crowd := proctest.Start(t, crowdRole.Cmd(string(argument)))
			crowd.Expect("ready")
			for _, p := range pubs {
				check(t, errors.Join(p.WaitForSubscribers(patient(t), many), publish(p, 0, crowdCount, fixed(crowdSize))))
			}

			within := func(what string, took, each, pair int) {
				allowed := many*each + many*many*pair
				if t.Logf("%d %s take %d KiB of the %d allowed", many, what, took>>10, allowed>>10); took > allowed {
					t.Fail()
				}
			}
			pair, page := datagramPair, os.Getpagesize()
			if v.Network == "shm" {
				pair = shmPair
				within("logs", sharedMemory(t), crowdBound+2*page, page)
			}
			within("publishers", liveMemory()-before, crowdBound*6/5+publisherExtra, pair)
			crowd.Send("")
			took, err := strconv.Atoi(crowd.Line())
			check(t, err)
			within("subscribers", took, crowdBound+subscriberExtra, pair)
			crowd.Success()
		})
	}
}
