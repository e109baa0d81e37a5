package message

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// versus times two operations in alternation, between two processes. It reports
// the median time of each, and the median ratio of the second's to the first's.
func versus(b *testing.B, units [3]string, first, second func(n int) error, n int) {
	var figures [3][]float64
	st.Must(b, cmp.Or(first(n), second(n))) // to warm up
	for b.Loop() {
		var took [2]float64
		for i, run := range []func(int) error{first, second} {
			start := time.Now()
			st.Must(b, run(n))
			took[i] = float64(time.Since(start)) / float64(n)
		}
		for i, figure := range []float64{took[0], took[1], took[1] / took[0]} {
			figures[i] = append(figures[i], figure)
		}
	}
	b.ReportMetric(0, "ns/op")
	for i, values := range figures {
		b.ReportMetric(median(values), units[i])
	}
}

// digest reads every byte, about as fast as a core can.
func digest(p []byte) int { return bytes.Count(p, stamp[:1]) }

// fill writes every byte, as a producer does. It is the same for each message
// of a size, so that the receiver can check the digest.
func fill(p []byte) {
	for len(p) > 0 {
		p = p[copy(p, stamp):]
	}
}

var stamp = st.Bytes(1, 16<<10)

// burst is how many messages go by between two acknowledgements.
const burst = 100

func checker(size int) func([]byte) error {
	p := make([]byte, size)
	fill(p)
	want := digest(p)
	return func(p []byte) error {
		if digest(p) != want {
			return ErrChecksum
		}
		return nil
	}
}

func hashMessages(c *Conn, size int) error {
	check, n := checker(size), 0
	return each(c, func(p []byte) error {
		err := check(p)
		if n++; n%burst == 0 && err == nil {
			err = c.Send(nil)
		}
		return err
	})
}

func hashStream(conn net.Conn, size int) (err error) {
	check, p := checker(size), make([]byte, size)
	for n := 1; err == nil; n++ {
		if _, err = io.ReadFull(conn, p); err == nil {
			err = check(p)
		}
		if n%burst == 0 && err == nil {
			_, err = conn.Write(p[:1])
		}
	}
	return err
}

// BenchmarkMegabyte streams 1 MiB messages over shm and over package net's
// loopback TCP. On both the receiver reads every byte. The sender either writes
// every byte anew, or sends a buffer that it has filled before.
func BenchmarkMegabyte(b *testing.B) {
	b.Run("rewritten", func(b *testing.B) { benchmarkMegabyte(b, fill) })
	b.Run("resent", func(b *testing.B) {
		benchmarkMegabyte(b, func(p []byte) {
			if p[0] != stamp[0] {
				fill(p)
			}
		})
	})
}

func benchmarkMegabyte(b *testing.B, produce func([]byte)) {
	const size = 1 << 20
	c, _ := startOpen(b, shm, "hash messages", size)
	socket, _ := start(b, st.Loopback(st.Net), "hash stream", size)
	own := make([]byte, size)
	versus(b, [3]string{"shm-ns/msg", "tcp-ns/msg", "x-tcp"}, func(n int) error {
		for range n {
			d, err := c.Reserve(size)
			if err != nil {
				return err
			}
			p, _ := d.Bytes()
			produce(p)
			if err := d.Send(size); err != nil {
				return err
			}
		}
		return expect(c, nil)
	}, func(n int) error {
		for range n {
			produce(own)
			if _, err := socket.Write(own); err != nil {
				return err
			}
		}
		_, err := socket.Read(own[:1])
		return err
	}, burst)
}

func acknowledge(c *Conn, _ int) error {
	for {
		m, err := c.Receive()
		if err != nil {
			return err
		}
		p, _ := m.Bytes()
		last := [1]byte{p[len(p)-1]}
		if err := cmp.Or(m.Release(), c.Send(last[:])); err != nil {
			return err
		}
	}
}

// BenchmarkHandOver times a message of 64 bytes and one of 64 MiB on shm, from
// Reserve until the receiver has sent back its last byte.
func BenchmarkHandOver(b *testing.B) {
	c, _ := startOpen(b, shm, "acknowledge", 0)
	handOver := func(size int) func(int) error {
		return func(n int) error {
			for i := range n {
				d, err := c.Reserve(size)
				if err != nil {
					return err
				}
				p, _ := d.Bytes()
				p[size-1] = byte(i)
				if err := cmp.Or(d.Send(size), expect(c, []byte{byte(i)})); err != nil {
					return err
				}
			}
			return nil
		}
	}
	st.Eventually(b, "a pool", func() bool { return handOver(64<<20)(1) == nil && c.Stats().Sent.Shared > 0 })
	versus(b, [3]string{"64B-ns", "64MiB-ns", "x-cost"}, handOver(64), handOver(64<<20), 5000)
}

// BenchmarkFirstUse times large messages, each with its reply, on shm and on package net's
// loopback TCP: the first of a new process, and that with the seven after it, which set up a pool.
func BenchmarkFirstUse(b *testing.B) {
	for _, size := range coldSizes {
		b.Run(fmt.Sprint(size>>20, "MiB"), func(b *testing.B) {
			p := bytes.Repeat([]byte{1}, size)
			var first, eight [2][]float64
			for b.Loop() {
				// Each link follows the other as often as itself, since pages that were just freed are cheaper.
				for _, i := range []int{0, 1, 1, 0} {
					c, process := startOpen(b, coldLinks[i], "acknowledge", 0)
					took := timeMessages(b, c, p, 1)
					first[i], eight[i] = append(first[i], took), append(eight[i], took+timeMessages(b, c, p, 7))
					process.Kill()
					_ = c.Close() // it may report the reset
				}
			}
			reportCold(b, first)
			b.ReportMetric(median(eight[1])/median(eight[0]), "eight-x-tcp")
		})
	}
}

// BenchmarkAfterIdling times a large message and its reply on connections that have carried
// some, and have then been idle until they gave their memory back.
func BenchmarkAfterIdling(b *testing.B) {
	const rounds = 11
	defer idleAfter.Store(idleAfter.Swap(0))
	p := bytes.Repeat([]byte{1}, slices.Max(coldSizes))
	conns := map[int][]*Conn{}
	for _, size := range coldSizes {
		for i := range 2 * rounds {
			c, _ := startOpen(b, coldLinks[i%2], "acknowledge and idle", 0)
			timeMessages(b, c, p[:size], 1)
			conns[size] = append(conns[size], c)
		}
	}
	time.Sleep(2*idleTime() + time.Second)
	for _, size := range coldSizes {
		b.Run(fmt.Sprint(size>>20, "MiB"), func(b *testing.B) {
			var times [2][]float64
			for b.Loop() { // a connection can be timed only once
				for i, c := range conns[size] {
					times[i%2] = append(times[i%2], timeMessages(b, c, p[:size], 1))
				}
				delete(conns, size)
			}
			reportCold(b, times)
		})
	}
}

var (
	coldSizes = []int{1 << 20, 4 << 20, 16 << 20, 64 << 20}
	coldLinks = [2]st.Link{shm, st.Loopback(st.Net)}
)

func timeMessages(b *testing.B, c *Conn, p []byte, n int) float64 {
	start := time.Now()
	for range n {
		st.Must(b, cmp.Or(c.Send(p), expect(c, p[:1])))
	}
	return float64(time.Since(start))
}

func reportCold(b *testing.B, times [2][]float64) {
	ours, theirs := median(times[0]), median(times[1])
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ours, "shm-ns")
	b.ReportMetric(theirs, "tcp-ns")
	b.ReportMetric(theirs/ours, "x-tcp")
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}

// count answers each empty message, and looks at the others.
func count(c *Conn, size int) error {
	batch := make([]Message, 256)
	for {
		n, err := c.ReceiveBatch(batch)
		for _, m := range batch[:n] {
			if p, _ := m.Bytes(); len(p) == 0 {
				err = c.Send(nil)
			} else if len(p) != size || p[size-1] != stamp[size-1] {
				return ErrChecksum
			}
		}
		if err != nil {
			return err
		}
	}
}

// BenchmarkBatch sends 64-byte messages one way on shm, 64 at a time and singly.
func BenchmarkBatch(b *testing.B) {
	const size = 64
	c, _ := startOpen(b, shm, "count", size)
	batch := slices.Repeat([][]byte{stamp[:size]}, 64)
	oneWay := func(step int, send func() error) func(int) error {
		return func(n int) error {
			for range n / step {
				if err := send(); err != nil {
					return err
				}
			}
			return cmp.Or(c.Send(nil), expect(c, nil))
		}
	}
	versus(b, [3]string{"batched-ns/msg", "single-ns/msg", "x-single"},
		oneWay(len(batch), func() error { return c.SendBatch(batch) }), oneWay(1, func() error { return c.Send(batch[0]) }), 1<<18)
}
