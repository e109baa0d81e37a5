//go:build linux

package main

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/ringlane/ringlane/bench/internal/results"
)

func TestScheduleChargesAStallToAllItDelays(t *testing.T) {
	s := schedule{interval: 10}
	for i, step := range []struct{ took, want time.Duration }{{1, 1}, {35, 35}, {1, 26}, {1, 17}, {1, 8}, {1, 1}} {
		if got := s.serve(step.took); got != step.want {
			t.Errorf("operation %d: got %d, want %d", i, got, step.want)
		}
	}
}

func newTrial(t *testing.T, c results.Case, duration time.Duration) *trial {
	tr := &trial{spec: spec{Case: c}, duration: duration}
	tr.ctx, tr.cancel = context.WithCancelCause(t.Context())
	return tr
}

func TestPaceCountsWhatNeverLeft(t *testing.T) {
	tr, w := newTrial(t, results.Case{Conns: 1, Pace: 1000}, 20*time.Millisecond), make([]worker, 1)
	_, err := tr.phase(w, tr.duration, func(w *worker) error {
		return tr.pace(w, func() error {
			for start := w.now(); w.now() < start+tr.duration || !w.stop.Load(); {
				time.Sleep(time.Millisecond)
			}
			return nil
		})
	})
	// One operation stalled for the whole run, and nineteen waited behind it, each 1 ms less.
	shortest, longest := w[0].times.Quantile(0), w[0].times.Max()
	if err != nil || w[0].ops != 1 || longest < tr.duration || shortest > (longest-19*time.Millisecond)*101/100 {
		t.Errorf("%d operations with times from %v to %v (error: %v)", w[0].ops, shortest, longest, err)
	}
}

// flipper damages the last byte of each write.
type flipper struct{ net.Conn }

func (c flipper) Write(b []byte) (int, error) {
	damaged := append([]byte(nil), b...)
	damaged[len(b)-1] ^= 1
	return c.Conn.Write(damaged)
}

func TestDamageIsNoticed(t *testing.T) {
	const size = 100
	w := &worker{stop: new(stopFlag)}
	w.stop.Store(true)
	for name, c := range map[string]struct {
		serve func(*service, net.Conn) error
		use   func(net.Conn) error
	}{
		"echo": {echo, func(c net.Conn) error { return checkedExchange(flipper{c}, payload(size), make([]byte, size)) }},
		"sink": {sink, func(c net.Conn) error { return sendHashed(w, flipper{c}, size) }},
	} {
		near, far := net.Pipe()
		go func() { _ = c.serve(&service{spec: spec{Case: results.Case{Size: size, Conns: 1}}}, far) }()
		if err := c.use(near); !errors.Is(err, errCorrupt) {
			t.Errorf("%s: got %v", name, err)
		}
		near.Close()
	}
	message := seal(payload(size))
	message[size-1] ^= 1
	if err := checkSeal(message, size); !errors.Is(err, errCorrupt) {
		t.Errorf("multicast: got %v", err)
	}
}

// free is a connection that costs nothing, so that what remains is the measuring loop.
type free struct {
	stream
	left int
	stop *stopFlag
}

func (c *free) Write(b []byte) (int, error) {
	if c.left--; c.left == 0 {
		c.stop.Store(true)
	}
	return len(b), nil
}

func (*free) Read(b []byte) (int, error) { return len(b), nil }
func (*free) CloseWrite() error          { return io.ErrClosedPipe }

func BenchmarkFloodLoop(b *testing.B) {
	w := &worker{stop: new(stopFlag)}
	_ = flood(w, &free{left: b.N, stop: w.stop}, payload(64))
}

// With a real peer, the clock and the histogram overlap the message's flight.
func BenchmarkPingPongLoop(b *testing.B) {
	w := &worker{start: time.Now(), stop: new(stopFlag)}
	_ = pingPong(w, &free{left: b.N, stop: w.stop}, payload(64), payload(64))
}

func TestAServerMayEndOnceItIsReady(t *testing.T) {
	for range 1000 {
		if _, err := new(service).start(otherServer); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := new(service).start(func(*service) error { return io.ErrClosedPipe }); err != io.ErrClosedPipe {
		t.Errorf("a server that failed before it was ready gave %v", err)
	}
}
