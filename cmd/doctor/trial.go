//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

// A trial is what -report did over one route: to the peer, or from a port to itself.
type trial struct {
	Address   string     `json:"address"`
	Peer      *identity  `json:"peer,omitempty"`
	Outage    *outage    `json:"outage,omitempty"`
	Benchmark []measured `json:"benchmark,omitempty"`
}

// An outage is a stream that lost its device in mid-transfer.
type outage struct {
	Bytes          int64    `json:"bytes"`           // that came back intact
	RecoveryMillis float64  `json:"recovery_millis"` // until it was on rdma again
	Moves          []string `json:"moves"`           // from link to link, with the causes
}

// measured holds one link's medians over the rounds of the benchmark.
type measured struct {
	Link           string  `json:"link"`
	RoundTripNanos float64 `json:"round_trip_nanos"` // of 64 bytes
	BytesPerSecond float64 `json:"bytes_per_second"` // echoed, so as many flow each way
}

// runTrials tries the rdma link against the peer, or else from each usable port to itself.
func (e *exam) runTrials(ctx context.Context, usable []endpoint) {
	if e.address != "" {
		e.runTrial(ctx, e.address, e.address, usable)
		return
	}
	for _, end := range usable {
		stop, address, err := serveBriefly(ctx, netip.AddrPortFrom(end.ip, 0).String())
		if err != nil {
			e.add(failure, "outage", end.port, err.Error(), fixForConnection(err, end.ip.String())...)
			continue
		}
		e.runTrial(ctx, end.port, address, []endpoint{end})
		stop()
	}
}

func (e *exam) runTrial(ctx context.Context, subject, address string, ports []endpoint) {
	e.Trials = append(e.Trials, trial{Address: address})
	t := &e.Trials[len(e.Trials)-1]
	// within runs one step on a connection of its own, and reports its failure.
	within := func(check string, links []transport.Link, step func(*transport.Conn) error) bool {
		ctx, cancel := context.WithTimeout(ctx, 3*e.timeout)
		defer cancel()
		conn, peer, err := dialDoctor(ctx, e.dialer(links), address)
		if err == nil {
			if e.address != "" {
				t.Peer = peer
			}
			stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
			err = step(conn)
			stop()
			_ = conn.Close() // the step has checked all that was sent
		}
		if linkErr, classified := errors.AsType[*transport.LinkError](err); classified {
			e.add(failure, check, subject, err.Error(), e.fixFor(linkErr)...)
		} else if errors.Is(err, errNotDoctor) {
			e.add(failure, check, subject, err.Error(), "doctor -serve "+quote(address)+"  # on that host, with a free port")
		} else if err != nil {
			e.add(failure, check, subject, err.Error(), showKernelLog, withoutRDMALink)
		}
		return err == nil
	}

	if within("outage", []transport.Link{transport.LinkRDMA, transport.LinkTCP}, func(conn *transport.Conn) (err error) {
		t.Outage, err = rideOutage(conn, func() error { return dropDevices(ports) })
		return err
	}) {
		e.add(ok, "outage", subject, fmt.Sprintf("%s came back intact while the device was taken away; the stream was on rdma again after %.0f ms",
			size(t.Outage.Bytes), t.Outage.RecoveryMillis))
	} else if t.Outage == nil {
		return // it never reached rdma
	}

	const rounds = 3
	links := []transport.Link{transport.LinkRDMA, transport.LinkTCP}
	var trips, rates [2][]float64
	for range rounds {
		for i, link := range links {
			if !within("benchmark", []transport.Link{link}, func(conn *transport.Conn) error {
				trip, rate, err := measure(conn, link)
				trips[i], rates[i] = append(trips[i], trip), append(rates[i], rate)
				return err
			}) {
				return
			}
		}
	}
	for i, link := range links {
		m := measured{link.String(), median(trips[i]), median(rates[i])}
		t.Benchmark = append(t.Benchmark, m)
		e.add(ok, "benchmark", subject, fmt.Sprintf("%v: round trip %s, %s/s each way", link, units.Nanoseconds(m.RoundTripNanos), size(int64(m.BytesPerSecond))))
	}
}

// dropDevices makes this process treat the devices of some ports as removed. It then
// destroys its queue pairs on them and opens them anew. Other processes are not affected.
func dropDevices(ports []endpoint) error {
	devices, err := verbs.Devices()
	for _, d := range devices {
		if !slices.ContainsFunc(ports, func(p endpoint) bool { return p.device == d.Name }) {
			continue
		}
		c, err := d.OpenShared()
		if err != nil {
			return err
		}
		c.MarkRemoved()
		if err := c.Release(); err != nil {
			return err
		}
	}
	return err
}

const blockSize = 64 << 10

// echo keeps random bytes flowing to an echo server and back, and checks them. It calls
// more after each block that has returned, until that says to stop.
func echo(conn net.Conn, more func(returned int64) (bool, error)) (returned int64, err error) {
	const window = 32 // blocks on their way
	var stop atomic.Bool
	sent, written := make(chan struct{}, window), make(chan error, 1)
	go func() {
		defer close(sent)
		source, block := rand.NewChaCha8([32]byte{}), make([]byte, blockSize)
		var err error
		for err == nil && !stop.Load() {
			_, _ = source.Read(block) // never fails
			sent <- struct{}{}
			_, err = conn.Write(block)
		}
		written <- err
	}()
	source, got, want := rand.NewChaCha8([32]byte{}), make([]byte, blockSize), make([]byte, blockSize)
	for range sent {
		if err != nil {
			continue
		}
		_, _ = source.Read(want)
		if _, err = io.ReadFull(conn, got); err == nil && !bytes.Equal(got, want) {
			err = fmt.Errorf("the bytes that came back differ from those sent, after %d good ones", returned)
		}
		if err == nil {
			if returned += blockSize; !stop.Load() {
				var goOn bool
				goOn, err = more(returned)
				stop.Store(!goOn)
			}
		}
		if err != nil {
			stop.Store(true)
			_ = conn.SetWriteDeadline(time.Unix(1, 0)) // ends the write
		}
	}
	if writeErr := <-written; err == nil {
		err = writeErr
	}
	return returned, err
}

// reach keeps a connection busy until it is on a link, and for at least the given time.
func reach(conn *transport.Conn, link transport.Link, least time.Duration) error {
	start := time.Now()
	_, err := echo(conn, func(int64) (bool, error) {
		if conn.Link() == link {
			return time.Since(start) < least, nil
		}
		if f := fallbackFor(conn, link); f != nil && (expected(f) || f.Reason == transport.ReasonPeer) {
			return false, f // waiting would not help
		}
		return true, nil
	})
	return explainTimeout(conn, link, err)
}

// fallbackFor returns why a connection is not on a link, or nil.
func fallbackFor(conn *transport.Conn, link transport.Link) *transport.LinkError {
	for _, f := range conn.Fallbacks() {
		if f.Link == link {
			return f
		}
	}
	return nil
}

// explainTimeout replaces the error of a wait for a link with the reason why the link did not come.
func explainTimeout(conn *transport.Conn, link transport.Link, err error) error {
	if f := fallbackFor(conn, link); f != nil && errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("the connection stayed on %v: %w", conn.Link(), f)
	}
	return err
}

// rideOutage causes an outage in the middle of a transfer on rdma, which must go on over
// TCP and then return. The result is nil if the connection never reached rdma.
func rideOutage(conn *transport.Conn, cause func() error) (*outage, error) {
	if err := reach(conn, transport.LinkRDMA, 0); err != nil {
		return nil, err
	}
	const lead = 1 << 20 // bytes before the outage, and after the return
	o := new(outage)
	var began time.Time
	var movesBefore uint64
	var backAt int64
	var err error
	o.Bytes, err = echo(conn, func(returned int64) (bool, error) {
		switch moves := conn.Stats().Moves; {
		case began.IsZero() && returned >= lead && conn.Link() == transport.LinkRDMA:
			began, movesBefore = time.Now(), moves
			return true, cause()
		case !began.IsZero() && backAt == 0 && moves >= movesBefore+2 && conn.Link() == transport.LinkRDMA:
			backAt, o.RecoveryMillis = returned, time.Since(began).Seconds()*1000
		}
		return backAt == 0 || returned < backAt+lead, nil
	})
	for _, m := range conn.Moves() {
		o.Moves = append(o.Moves, strings.TrimSuffix(fmt.Sprintf("%v to %v: %s: %v", m.From, m.To, m.Reason, m.Err), ": <nil>"))
	}
	return o, explainTimeout(conn, transport.LinkRDMA, err)
}

// measure returns the median round trip in nanoseconds, and the bytes echoed per second,
// of a connection that is held to its link.
func measure(conn *transport.Conn, link transport.Link) (trip, rate float64, err error) {
	const each = 150 * time.Millisecond
	if err := reach(conn, link, each); err != nil { // as a warm-up
		return 0, 0, err
	}
	var trips []float64
	message := make([]byte, 64)
	for start := time.Now(); len(trips) == 0 || time.Since(start) < each; {
		sent := time.Now()
		if _, err := conn.Write(message); err != nil {
			return 0, 0, err
		}
		if _, err := io.ReadFull(conn, message); err != nil {
			return 0, 0, err
		}
		trips = append(trips, float64(time.Since(sent)))
	}
	rate, err = flood(conn, each)
	return median(trips), rate, err
}

// flood returns how many bytes a second come back. It does not check them, which would cost more than the link does.
func flood(conn *transport.Conn, length time.Duration) (float64, error) {
	start, written := time.Now(), make(chan error, 1)
	go func() {
		block := make([]byte, 4*blockSize)
		_, err := conn.Write(block)
		for err == nil && time.Since(start) < length {
			_, err = conn.Write(block)
		}
		written <- errors.Join(err, conn.CloseWrite())
	}()
	n, err := io.Copy(io.Discard, conn)
	return float64(n) / time.Since(start).Seconds(), errors.Join(err, <-written)
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
