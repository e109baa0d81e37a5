//go:build linux

package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"

	"github.com/cespare/xxhash/v2"
)

// A one-way test has two parts. In the first, each message differs and begins with 1, until one
// begins with 0; the server answers with the hash of them all. The second is timed: the client
// repeats the payload and half-closes, and the server answers with the number of bytes.

func floodClient(t *trial) error {
	out := payload(t.Size)
	return t.withConns(func(conns []stream) error {
		err := t.warmUp(t.Conns, func(w *worker) error { return sendHashed(w, conns[w.index], t.Size) })
		if err != nil {
			return err
		}
		err = t.measure(t.Conns, func(w *worker) error { return flood(w, conns[w.index], out) })
		t.sample.Bytes = t.sample.Ops * float64(t.Size)
		for i := 0; i < len(conns) && err == nil; i++ { // the server closes after its last check
			_, err = io.Copy(io.Discard, conns[i])
		}
		return err
	})
}

func sendHashed(w *worker, c net.Conn, size int) error {
	message, hash := make([]byte, size), xxhash.New()
	for seed, more := uint64(w.index)<<32, true; more; seed++ {
		fill(message, seed)[0] = 1
		if more = !w.stop.Load(); !more {
			message[0] = 0
		}
		_, _ = hash.Write(message)
		if _, err := c.Write(message); err != nil {
			return err
		}
	}
	var sum uint64
	if err := binary.Read(c, binary.LittleEndian, &sum); err != nil {
		return err
	}
	if sum != hash.Sum64() {
		return errCorrupt
	}
	return nil
}

// flood ends only when the server has read every byte, so what waits in buffers is not counted as sent.
func flood(w *worker, c stream, out []byte) error {
	var ops, received int64
	for stop := w.stop; ops == 0 || !stop.Load(); ops++ {
		if _, err := c.Write(out); err != nil {
			return err
		}
	}
	w.ops = ops
	if err := c.CloseWrite(); err != nil {
		return err
	}
	if err := binary.Read(c, binary.LittleEndian, &received); err != nil {
		return err
	}
	if sent := ops * int64(len(out)); received != sent {
		return fmt.Errorf("sent %d bytes, but the server received %d", sent, received)
	}
	return nil
}

// sink reads as a server would: whatever has arrived, up to 64 KiB or one message.
func sink(v *service, c net.Conn) error {
	buf, want := payload(max(v.Size, min(64<<10, 256<<20/v.Conns))), payload(v.Size)
	hash := xxhash.New()
	for r, more := bufio.NewReaderSize(c, 4096), true; more; more = buf[0] != 0 {
		if _, err := io.ReadFull(r, buf[:v.Size]); err == io.EOF {
			return nil // the client could not open all its connections
		} else if err != nil {
			return err
		}
		_, _ = hash.Write(buf[:v.Size])
	}
	if err := binary.Write(c, binary.LittleEndian, hash.Sum64()); err != nil {
		return err
	}

	total, last := 0, 0
	for {
		n, err := c.Read(buf)
		if n > 0 {
			total, last = total+n, n
		}
		if err == io.EOF {
			break
		} else if err != nil {
			return err
		}
	}
	if err := binary.Write(c, binary.LittleEndian, int64(total)); err != nil {
		return err
	}
	// The clock has stopped, and the buffer still holds the end of the stream.
	n := min(last, v.Size)
	return compare(want[v.Size-n:], buf[last-n:last])
}
