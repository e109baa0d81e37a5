//go:build linux

package main

import (
	"context"
	"errors"
	"io"
	"net"
	"time"
)

// echo returns each message whole.
func echo(v *service, c net.Conn) error {
	buf := make([]byte, v.Size)
	for {
		if _, err := io.ReadFull(c, buf); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := c.Write(buf); err != nil {
			return err
		}
	}
}

func exchange(c net.Conn, out, in []byte) error {
	if _, err := c.Write(out); err != nil {
		return err
	}
	_, err := io.ReadFull(c, in)
	return err
}

func checkedExchange(c net.Conn, out, in []byte) error {
	if err := exchange(c, out, in); err != nil {
		return err
	}
	return compare(out, in)
}

// replies returns a buffer for each connection, already touched.
func (t *trial) replies() [][]byte {
	buffers := make([][]byte, t.Conns)
	for i := range buffers {
		buffers[i] = fill(make([]byte, t.Size, t.Size+128), 1) // the spare room keeps them off one cache line
	}
	return buffers
}

func latencyClient(t *trial) error {
	out, in := payload(t.Size), t.replies()
	return t.withConns(func(conns []stream) error {
		err := t.warmUp(t.Conns, func(w *worker) error {
			varied := make([]byte, t.Size)
			return w.repeat(func() error { return checkedExchange(conns[w.index], fill(varied, w.seed()), in[w.index]) })
		})
		if err != nil {
			return err
		}
		err = t.measure(t.Conns, func(w *worker) error {
			c, in := conns[w.index], in[w.index]
			if t.Pace > 0 {
				return t.pace(w, func() error { return exchange(c, out, in) })
			}
			return pingPong(w, c, out, in)
		})
		// A new message comes back intact only if the timed part lost and added nothing.
		fill(out, 1<<63)
		for i := 0; i < len(conns) && err == nil; i++ {
			err = checkedExchange(conns[i], out, in[i])
		}
		return err
	})
}

// pingPong reads the clock and records while the message is in flight, when there is nothing else
// to do. From one such reading to the next is exactly one Read and one Write.
func pingPong(w *worker, c net.Conn, out, in []byte) error {
	last := time.Duration(-1)
	for more := true; more; w.ops++ {
		if _, err := c.Write(out); err != nil {
			return err
		}
		now := w.now()
		if last >= 0 {
			w.times.Record(now - last)
			more = !w.stop.Load()
		}
		last = now
		if _, err := io.ReadFull(c, in); err != nil {
			return err
		}
	}
	return nil
}

// warmDials is enough connections for a dialer to learn that those to a new address are short.
const warmDials = 32

func dialClient(t *trial) error {
	out, in := payload(t.Size), t.replies()
	last := make([]stream, t.Conns)
	visit := func(w *worker, use func(c net.Conn, out, in []byte) error) error {
		c, err := t.dial()
		if err != nil {
			return err
		}
		last[w.index] = c
		defer context.AfterFunc(t.ctx, func() { c.Close() })()
		return errors.Join(use(c, out, in[w.index]), c.Close())
	}
	err := t.warmUp(t.Conns, func(w *worker) error {
		for range warmDials / t.Conns {
			if err := visit(w, checkedExchange); err != nil {
				return err
			}
		}
		return w.repeat(func() error { return visit(w, checkedExchange) })
	})
	if err != nil {
		return err
	}
	err = t.measure(t.Conns, func(w *worker) error {
		return t.timeEach(w, func() error { return visit(w, exchange) })
	})
	return errors.Join(err, t.checkLinks(last...))
}
