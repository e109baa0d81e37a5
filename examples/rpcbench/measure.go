//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/internal/cpu"
)

var quota = cpu.ReadQuota(os.DirFS("/"))

func measure(c *config, args []string, out io.Writer) (err error) {
	s, err := startServer(args)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.stop()) }()
	stopProfile, err := c.startProfile("client")
	if err != nil {
		return err
	}
	defer stopProfile()

	r := newReport(c, args, out)
	for _, test := range c.tests {
		sides := c.sides(test)
		for _, callers := range c.callers {
			var pair [2]result
			for i, side := range sides {
				pair[i] = result{Test: test, Size: c.size, Conns: callers, Pace: c.pace, Link: side.name, Baseline: sides[0].name}
			}
			for round := range c.rounds {
				for _, i := range []int{round % 2, 1 - round%2} { // each goes first in turn
					sides[i].labelled(func() { err = trial(c, s, sides[i], &pair[i]) })
					if err != nil {
						return fmt.Errorf("%s on %s: %w", test, sides[i].name, err)
					}
				}
			}
			r.add(pair[0], pair[1])
		}
	}
	return r.save(c.json)
}

// trial adds one sample to r, on connections of its own.
func trial(c *config, s *server, side side, r *result) error {
	client, err := side.connect(side.dial, s.addresses[r.Test+side.name], r.Conns, demo.Payload(c.size))
	if err != nil {
		return err
	}
	defer client.close()
	batch, callers := tests[r.Test].batch, make([]func() error, r.Conns)
	for i := range callers {
		callers[i] = client.caller()
	}
	var gap time.Duration
	if c.pace > 0 {
		gap = time.Duration(batch) * time.Second / time.Duration(c.pace)
	}
	if _, err := load(callers, gap, min(c.duration/4, 200*time.Millisecond)); err != nil { // warm up
		return err
	}

	serverBefore, err := s.cpuTime()
	if err != nil {
		return err
	}
	throttledBefore, clientBefore, start := quota.Throttled(), cpuTime(), time.Now()
	each, err := load(callers, gap, c.duration)
	if err != nil {
		return err
	}
	elapsed, clientCPU, throttled := time.Since(start), cpuTime()-clientBefore, quota.Throttled()-throttledBefore
	serverAfter, err := s.cpuTime()
	if err != nil {
		return err
	}

	all := slices.Concat(each...)
	slices.Sort(all)
	quantile := func(q float64) float64 { return float64(all[int(q*float64(len(all)-1)+0.5)]) }
	r.Samples = append(r.Samples, sample{
		Seconds: elapsed.Seconds(), Ops: float64(batch * len(all)),
		ClientCPU: clientCPU.Seconds(), ServerCPU: (serverAfter - serverBefore).Seconds(),
		P50: quantile(0.5), P99: quantile(0.99), P999: quantile(0.999), Max: quantile(1), Throttled: throttled.Seconds(),
	})
	return nil
}

// load returns each caller's latencies. Each makes at least one request. gap
// is the time between the requests of all together, or 0.
func load(callers []func() error, gap, duration time.Duration) ([][]time.Duration, error) {
	each, errs := make([][]time.Duration, len(callers)), make([]error, len(callers))
	var running sync.WaitGroup
	start := time.Now()
	for i, call := range callers {
		running.Go(func() {
			each[i], errs[i] = callUntil(call, start.Add(time.Duration(i)*gap), time.Duration(len(callers))*gap, start.Add(duration))
		})
	}
	running.Wait()
	return each, cmp.Or(errs...)
}

// callUntil makes a request every period, or back to back if that is 0. A
// request that its predecessor delayed is timed from when it was due.
func callUntil(call func() error, due time.Time, period time.Duration, end time.Time) ([]time.Duration, error) {
	var latencies []time.Duration
	for now := time.Now(); len(latencies) == 0 || now.Before(end) && due.Before(end); due = due.Add(period) {
		if period == 0 {
			due = now
		}
		begin := due
		if due.After(now) {
			time.Sleep(due.Sub(now))
			begin = time.Now()
		}
		if err := call(); err != nil {
			return nil, err
		}
		now = time.Now()
		latencies = append(latencies, now.Sub(begin))
	}
	return latencies, nil
}
