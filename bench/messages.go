//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/ringlane/ringlane/message"
)

// The server reads every byte of every message, by counting the zeros in it, and answers an empty
// message with the count since the last one.

const (
	messageBatch = 64
	batchBytes   = 16 << 10
)

func zeros(b []byte) uint64 { return uint64(bytes.Count(b, []byte{0})) }

func messageSink(v *service, conn net.Conn) error {
	c, err := message.Open(v.ctx, conn, message.Config{MaxSize: v.Size})
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil // the client could not open all its connections
	} else if err != nil {
		return err
	}
	defer c.Close()
	var count uint64
	for batch := make([]message.Message, messageBatch); ; {
		n, err := c.ReceiveBatch(batch)
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		for _, m := range batch[:n] {
			b, err := m.Bytes()
			if err == nil && len(b) == 0 {
				err, count = c.Send(binary.LittleEndian.AppendUint64(nil, count)), 0
			} else if err == nil {
				err, count = checkSeal(b, v.Size), count+zeros(b)
			}
			if err != nil {
				return err
			}
		}
	}
}

// confirm waits until the server has read all that was sent.
func confirm(c *message.Conn, want uint64) error {
	if err := c.Send(nil); err != nil {
		return err
	}
	m, err := c.Receive()
	if err != nil {
		return err
	}
	got, err := m.Bytes()
	if err == nil && !bytes.Equal(got, binary.LittleEndian.AppendUint64(nil, want)) {
		err = fmt.Errorf("the server did not find the %d zero bytes that were sent", want)
	}
	return errors.Join(err, m.Release())
}

func messageClient(t *trial) error {
	out := payload(t.Size)
	clear(out[:8])
	batch, zerosEach := slices.Repeat([][]byte{out}, min(max(batchBytes/t.Size, 1), messageBatch)), zeros(out)
	return t.withConns(func(streams []stream) error {
		var conns []*message.Conn
		for _, s := range streams {
			c, err := message.Open(t.ctx, s, message.Config{})
			if err != nil {
				return err
			}
			defer c.Close()
			conns = append(conns, c)
		}
		err := t.warmUp(t.Conns, func(w *worker) error {
			c, varied, want := conns[w.index], make([]byte, t.Size), uint64(0)
			err := w.repeat(func() error {
				want += zeros(seal(fill(varied, w.seed())))
				return c.Send(varied)
			})
			if err != nil {
				return err
			}
			return confirm(c, want)
		})
		if err != nil {
			return err
		}
		err = t.measure(t.Conns, func(w *worker) error {
			c := conns[w.index]
			if err := w.repeat(func() error { return c.SendBatch(batch) }); err != nil {
				return err
			}
			w.ops *= int64(len(batch))
			return confirm(c, uint64(w.ops)*zerosEach)
		})
		t.sample.Bytes = t.sample.Ops * float64(t.Size)
		return err
	})
}
