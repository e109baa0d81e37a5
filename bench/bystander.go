//go:build linux

package main

import (
	"time"

	"github.com/ringlane/ringlane/bench/internal/histogram"
)

// A link that polls can starve the rest of its process. These tests keep the connections busy
// with round trips, and time something else that the same processes do meanwhile.

const bystanderPause = time.Millisecond

// tcpBystander times an exchange on the control connection, which is plain TCP.
func tcpBystander(t *trial) (time.Duration, error) {
	time.Sleep(bystanderPause)
	start := time.Now()
	_, err := t.server.call(request{Op: opPing}, patience)
	return time.Since(start), err
}

// timerBystander times a sleep of one millisecond.
func timerBystander(*trial) (time.Duration, error) {
	start := time.Now()
	time.Sleep(bystanderPause)
	return time.Since(start), nil
}

func bystanderClient(observe func(*trial) (time.Duration, error)) func(*trial) error {
	return func(t *trial) error {
		out, in := payload(t.Size), t.replies()
		return t.withConns(func(conns []stream) error {
			if err := t.useEach(conns, 0, out, in[0]); err != nil {
				return err
			}
			times := new(histogram.Histogram)
			elapsed, err := t.phase(make([]worker, t.Conns+1), t.duration, func(w *worker) error {
				if w.index < t.Conns {
					return pingPong(w, conns[w.index], out, in[w.index])
				}
				return w.repeat(func() error {
					took, err := observe(t)
					times.Record(took)
					return err
				})
			})
			t.sample.Seconds = elapsed.Seconds()
			t.setTimes(times)
			return err
		})
	}
}
