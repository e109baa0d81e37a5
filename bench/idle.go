//go:build linux

package main

import (
	"context"
	"io"
	"time"
)

// useEach echoes at least one message, and at least volume bytes, on each connection.
func (t *trial) useEach(conns []stream, volume int, out, in []byte) error {
	for _, c := range conns {
		for moved := 0; moved == 0 || moved < volume; moved += t.Size {
			if err := checkedExchange(c, out, in); err != nil {
				return err
			}
		}
	}
	return nil
}

// withMemory runs f with the trial's connections, and records what they then add to both ends' memory.
// It then reads the bytes that f has left unread on each.
func (t *trial) withMemory(unread int, f func([]stream) error) error {
	client0, server0, err := t.usage(opMemory)
	if err != nil {
		return err
	}
	return t.withConns(func(conns []stream) error {
		if err := f(conns); err != nil {
			return err
		}
		client1, server1, err := t.usage(opMemory)
		t.sample.Memory = float64(max(client1.Memory-client0.Memory+server1.Memory-server0.Memory, 0))
		for _, c := range conns {
			if err == nil {
				_, err = io.CopyN(io.Discard, c, int64(unread))
			}
		}
		return err
	})
}

// idleClient measures connections that have moved a volume of bytes and then rest.
func idleClient(volume int) func(*trial) error {
	return func(t *trial) error {
		out, in := payload(t.Size), payload(t.Size)
		return t.withMemory(0, func(conns []stream) error {
			if err := t.useEach(conns, volume, out, in); err != nil {
				return err
			}
			t.sleep(min(t.duration/4, 500*time.Millisecond)) // for the last spinner to park
			return t.account(func() (time.Duration, error) {
				start := time.Now()
				t.sleep(t.duration)
				return time.Since(start), context.Cause(t.ctx)
			})
		})
	}
}

// crowdClient keeps one connection busy among idle ones.
func crowdClient(t *trial) error {
	out, in := payload(t.Size), make([]byte, t.Size)
	return t.withConns(func(conns []stream) error {
		if err := t.useEach(conns, 0, out, in); err != nil {
			return err
		}
		work := func(w *worker) error { return pingPong(w, conns[0], out, in) }
		if err := t.warmUp(1, work); err != nil {
			return err
		}
		if err := t.measure(1, work); err != nil {
			return err
		}
		return checkedExchange(conns[0], fill(out, 1), in)
	})
}
