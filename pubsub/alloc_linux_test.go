//go:build !race

package pubsub_test

import (
	"testing"

	"github.com/ringlane/ringlane/pubsub"
)

// The count covers the whole process: both ends and their goroutines.
func TestAllocNonePerMessage(t *testing.T) {
	for _, m := range hostModes {
		t.Run(m.name, func(t *testing.T) {
			v := m.venue(t)
			s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
			check(t, s.SubscribePattern("md.*"))
			p := v.publisher(t, pubsub.PublisherConfig{MaxStall: patience, History: 8 << 20})
			ctx := patient(t)
			check(t, p.WaitForSubscribers(ctx, 1))
			for _, c := range []struct{ burst, size int }{{1, 64}, {500, 64}, {1, 100_000}} {
				message := make([]byte, c.size)
				round := func() {
					for range c.burst {
						check(t, p.Publish("t", message))
						check(t, p.PublishFunc("md.eq", c.size, func(b []byte) (int, error) { return copy(b, message), nil }))
					}
					for range 2 * c.burst {
						_, err := s.Receive(ctx)
						check(t, err)
					}
				}
				if allocs := testing.AllocsPerRun(100, round); allocs != 0 {
					t.Errorf("%d messages of %d bytes made %v allocations", 2*c.burst, c.size, allocs)
				}
			}
		})
	}
}

// Each message finds the subscriber asleep, and each few fill the log.
func TestAllocNoneForWakingAndStalling(t *testing.T) {
	v := shmName(t)
	s := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
	p := v.publisher(t, pubsub.PublisherConfig{MaxStall: patience, History: smallHistory})
	ctx, got := patient(t), make(chan error)
	go func() {
		for err := error(nil); err == nil; got <- err {
			for range 10 {
				_, err = s.Receive(ctx)
			}
		}
	}()
	message := make([]byte, 20_000)
	allocs := testing.AllocsPerRun(100, func() {
		for range 10 {
			check(t, p.Publish("t", message))
		}
		check(t, <-got)
	})
	check(t, s.Close())
	if err := <-got; err == nil || allocs != 0 || p.Stats().Stalls == 0 {
		t.Errorf("%v allocations, and then %v; %+v", allocs, err, p.Stats())
	}
}
