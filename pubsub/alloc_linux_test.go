//go:build !race

package pubsub_test

import (
	"testing"

	"github.com/ringlane/ringlane/pubsub"
)

// The count covers the whole process: both ends and their goroutines.
func TestAllocNonePerMessage(t *testing.T) {
	p, subs := onLoopback(t, "udp", pubsub.PublisherConfig{}, 1)
	check(t, subs[0].Subscribe(pubsub.AllTopics))
	ctx := patient(t)
	for _, c := range []struct{ burst, size int }{{1, 64}, {1000, 64}, {1, 100_000}} {
		message := make([]byte, c.size)
		round := func() {
			for i := range c.burst {
				check(t, p.Publish([]string{"t", "other"}[i%2], message))
			}
			for range c.burst {
				_, err := subs[0].Receive(ctx)
				check(t, err)
			}
		}
		if allocs := testing.AllocsPerRun(300, round); allocs != 0 {
			t.Errorf("%d messages of %d bytes made %v allocations", c.burst, c.size, allocs)
		}
	}
}
