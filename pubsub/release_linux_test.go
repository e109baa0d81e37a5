package pubsub_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/release"
	"github.com/ringlane/ringlane/pubsub"
)

func TestFirstRelease(t *testing.T) {
	feed := release.First.Cmd(t, "feed")
	for _, network := range []string{"udp", "ud"} {
		// run starts the old program, and returns a venue at which today's code meets it.
		run := func(t *testing.T, role string, count int, before func(venue)) (venue, *proctest.Proc) {
			if network == "ud" {
				model.Start(t)
			}
			v := udpMulticast(t)
			v.Network, v.Loss = network, 0.05
			before(v)
			return v, proctest.Start(t, feed(role, network, v.Address, v.Interface, fmt.Sprint(count)))
		}
		wantLine := func(t *testing.T, old *proctest.Proc, line string) {
			if old.CloseStdin(); !strings.Contains(old.Success(), line) {
				t.Errorf("the first release printed %q, want %q", old.Stdout(), line)
			}
		}

		t.Run(network+" to an old subscriber", func(t *testing.T) {
			const count = 5 * lap
			v, old := run(t, "subscribe", count, func(venue) {})
			old.Expect("ready")
			beside := v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t")
			p := v.publisher(t, pubsub.PublisherConfig{History: 1 << 20, DatagramSize: 1000, MaxStall: patience})
			check(t, p.WaitForSubscribers(patient(t), 1))
			check(t, publish(p, 0, count, mixed))
			expectAll(t, beside, 0, count, mixed)
			wantLine(t, old, "repaired true rejects {0 0 0}")
		})

		t.Run(network+" from an old publisher", func(t *testing.T) {
			var s *pubsub.Subscriber
			_, old := run(t, "publish", lap, func(v venue) { s = v.subscriber(t, pubsub.SubscriberConfig{Lossless: true}, "t") })
			if expectAll(t, s, 0, lap, mixed); s.Stats().Repaired == 0 {
				t.Errorf("%+v", s.Stats())
			}
			check(t, s.Close())
			wantLine(t, old, "rejects {0 0 0}")
		})

		t.Run(network+" replay from an old publisher", func(t *testing.T) {
			const count = 5 * lap
			v, old := run(t, "publish", count, func(venue) {})
			old.Expect("published")
			time.Sleep(100 * time.Millisecond) // makes the publisher older than the subscriber
			s := v.subscriber(t, pubsub.SubscriberConfig{Replay: true}, "t")
			m, err := s.Receive(patient(t))
			if check(t, err); m.Sequence == 0 || m.Sequence > count-lap {
				t.Errorf("the replay began at %d", m.Sequence)
			}
			expectAll(t, s, m.Sequence+1, count, mixed)
		})
	}
}
