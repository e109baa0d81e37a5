//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
)

// The machine link is the least that any transport through shared memory must do, with no
// framing, checks or sleeping: pass a counter on one cache line each way, or copy into a shared
// buffer on one core and out of it on another.
var machineDrivers = map[string]driver{
	"latency": {bareClient((*bare).ping), bareServer((*bare).pong)},
	"crowd":   {bareClient((*bare).ping), bareServer((*bare).pong)},
	"bulk":    {bareClient((*bare).copyIn), bareServer((*bare).copyOut)},
	"read":    plainCopy,
	"write":   plainCopy,
}

const (
	bareHeader = 4096
	bareBuffer = 1 << 20
	bareChunk  = 32 << 10
)

// bare is one end's view of the shared memory.
type bare struct {
	sent, answered *atomic.Uint64 // stored by the client and by the server
	buffer         []byte
	message        []byte
	over           stopFlag
}

func withBare(ctx context.Context, f *mmap.File, size int, use func(*bare) error) error {
	m, err := f.Map()
	if err != nil {
		return err
	}
	defer m.Close()
	b := &bare{sent: wordAt(m.Bytes(), 0), answered: wordAt(m.Bytes(), 256), buffer: m.Bytes()[bareHeader:], message: payload(size)}
	defer context.AfterFunc(ctx, func() { b.over.Store(true) })()
	return use(b)
}

func bareServer(loop func(*bare)) func(*service) error {
	return func(v *service) error {
		f, err := mmap.NewFile("ringlane-bench", bareHeader+bareBuffer)
		if err != nil {
			return err
		}
		defer f.Close()
		return withBare(v.ctx, f, v.Size, func(b *bare) error {
			v.ready <- fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), f.Fd())
			loop(b)
			return nil
		})
	}
}

func bareClient(loop func(*bare, *worker)) func(*trial) error {
	return func(t *trial) error {
		fd, err := unix.Open(t.address, unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return unavailable{err}
		}
		f, err := mmap.AdoptFile(fd)
		if err != nil {
			return err
		}
		defer f.Close()
		return withBare(t.ctx, f, t.Size, func(b *bare) error {
			work := func(w *worker) error { loop(b, w); return nil }
			err := errors.Join(t.warmUp(1, work), t.measure(1, work))
			if t.Test == "bulk" {
				t.sample.Bytes = t.sample.Ops * float64(t.Size)
			}
			return err
		})
	}
}

// await spins until the counter reaches n, and reports whether the trial is still on.
func (b *bare) await(counter *atomic.Uint64, n uint64) bool {
	for counter.Load() < n {
		if b.over.Load() {
			return false
		}
	}
	return true
}

func (b *bare) ping(w *worker) {
	last := time.Duration(-1)
	for n, more := b.sent.Load()+1, true; more; n++ {
		b.sent.Store(n)
		now := w.now()
		if last >= 0 {
			w.times.Record(now - last)
			more = !w.stop.Load()
		}
		last = now
		w.ops++
		b.await(b.answered, n)
	}
}

func (b *bare) pong() {
	for n := uint64(1); b.await(b.sent, n); n++ {
		b.answered.Store(n)
	}
}

// span returns the piece of the buffer at a stream offset, and that of the message that goes with it.
func (b *bare) span(at uint64) (shared, own []byte) {
	shared, own = b.buffer[at%bareBuffer:], b.message[at%uint64(len(b.message)):]
	n := min(len(shared), len(own), bareChunk)
	return shared[:n], own[:n]
}

func (b *bare) copyIn(w *worker) {
	at := b.sent.Load()
	for ; w.ops == 0 || !w.stop.Load(); w.ops++ {
		for end := at + uint64(len(b.message)); at < end; b.sent.Store(at) {
			shared, own := b.span(at)
			if at += uint64(len(own)); at > bareBuffer && !b.await(b.answered, at-bareBuffer) {
				return
			}
			copy(shared, own)
		}
	}
	b.await(b.answered, at)
}

func (b *bare) copyOut() {
	for at := uint64(0); ; b.answered.Store(at) {
		shared, own := b.span(at)
		if at += uint64(len(own)); !b.await(b.sent, at) {
			return
		}
		copy(own, shared)
	}
}
