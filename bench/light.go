//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"time"
)

// This file measures the memory of connections that are in light use.

// fetchServer answers each four-byte count with that many bytes, up to the test's size.
func fetchServer(v *service) error {
	answer := payload(v.Size)
	return streamServer(func(_ *service, c net.Conn) error {
		for count := make([]byte, 4); ; {
			if _, err := io.ReadFull(c, count); err == io.EOF {
				return nil
			} else if err != nil {
				return err
			}
			if _, err := c.Write(answer[:min(int(binary.LittleEndian.Uint32(count)), len(answer))]); err != nil {
				return err
			}
		}
	})(v)
}

// fetchEach asks each connection for so many bytes, and reads so many.
func fetchEach(conns []stream, ask int, read []byte) error {
	request := binary.LittleEndian.AppendUint32(nil, uint32(ask))
	for _, c := range conns {
		if err := exchange(c, request, read); err != nil {
			return err
		}
	}
	return nil
}

// every calls f at intervals for the trial's duration.
func (t *trial) every(interval time.Duration, f func() error) error {
	return t.account(func() (time.Duration, error) {
		start := time.Now()
		for due := interval; due <= max(t.duration, interval) && t.ctx.Err() == nil; due += interval {
			t.sleep(min(due, t.duration) - time.Since(start))
			if err := f(); err != nil {
				return 0, err
			}
		}
		return time.Since(start), context.Cause(t.ctx)
	})
}

// burstClient fetches the test's size on each connection, and then 64 bytes each second.
func burstClient(t *trial) error {
	in := payload(t.Size)
	return t.withMemory(0, func(conns []stream) error {
		if err := fetchEach(conns, len(in), in); err != nil {
			return err
		}
		ping := in[:min(len(in), 64)]
		return t.every(time.Second, func() error { return fetchEach(conns, len(ping), ping) })
	})
}

// lagClient fetches the test's size each second on each connection, and reads it a second late.
func lagClient(t *trial) error {
	const steps = 10
	in := payload(t.Size)
	piece := in[:max(len(in)/steps, 1)]
	return t.withMemory(len(in), func(conns []stream) error {
		if err := fetchEach(conns, len(in), nil); err != nil {
			return err
		}
		return t.every(time.Second/steps, func() error { return fetchEach(conns, len(piece), piece) })
	})
}
