//go:build race

package pubsub_test

import (
	"testing"
	"time"

	"github.com/ringlane/ringlane/pubsub"
)

// Only the message orders the two uses of each note, so the race detector fails this test unless it sees that.
func TestPublishComesBeforeReceive(t *testing.T) {
	for _, m := range hostModes {
		t.Run(m.name, func(t *testing.T) {
			v := m.venue(t)
			p := v.publisher(t, pubsub.PublisherConfig{})
			s := v.subscriber(t, pubsub.SubscriberConfig{Replay: true}, "t")
			check(t, p.WaitForSubscribers(patient(t), 1))
			var notes [2]int
			for i, send := range []func() error{
				func() error { notes[0] = 1; return p.Publish("t", nil) },
				func() error { return p.PublishFunc("t", 0, func([]byte) (int, error) { notes[1] = 2; return 0, nil }) },
			} {
				sent := make(chan error, 1)
				go func() { sent <- send() }()
				time.Sleep(20 * time.Millisecond) // a wake-up would order them
				if receiveMessage(t, s); notes[i] != i+1 {
					t.Errorf("note %d is %d", i, notes[i])
				}
				check(t, <-sent)
			}
		})
	}
}
