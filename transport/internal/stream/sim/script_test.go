package sim

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// send writes n bytes in one call, with no deadline.
func (e *end) send(n int) {
	n, _ = e.write(e.offer(n))
	e.written += n
	e.logf("has written %d", e.written)
}

func (e *end) queuePair() *rdma { return e.driver.medium.(*rdma) }

// Each script begins with a lane on both ends. The seed still picks the delays
// and the turns, and afterwards both ends read what is left and finish.
func TestScripts(t *testing.T) {
	for _, c := range []struct {
		name   string
		kind   link.Kind
		script func(w *world, a, b *end)
	}{
		{"a byte arrives while Close resends", link.RDMA, func(w *world, a, b *end) {
			w.buffer = 2
			a.queuePair().cut = true
			a.send(16)
			w.spawn(func() { a.finish(closeIt) })
			w.sleep(2 * time.Second)
			w.unlocked(func() { b.lane.Fail(errInjected) })
			b.send(1)
			w.sleep(100 * time.Millisecond)
		}},
		{"a write races with the end of its lane, and then an exit", link.SHM, func(w *world, a, b *end) {
			w.yields = 2
			a.send(1)
			go pick(w, a, b).lane.Fail(errInjected)
			w.yield()
			a.send(1)
			a.finish(exit)
		}},
		{"a resend begins before the peer knows of Close", link.RDMA, func(w *world, a, b *end) {
			w.buffer = 8
			a.queuePair().creditsLate, b.queuePair().creditsLate = true, true
			b.send(16)
			b.finish(shut)
			a.receive(16)
			a.send(16)
			a.finish(closeIt)
		}},
		{"a card dies during an eviction", link.RDMA, func(w *world, a, b *end) {
			a.send(1)
			w.sleep(time.Second)
			a.send(5)
			w.unlocked(func() { a.lane.Leave(errInjected) })
			w.await("the marker is not sent", func() bool { return len(a.queuePair().onWire) == 0 })
			b.queuePair().killCard()
			w.unlocked(func() { _ = b.stream.SetReadDeadline(time.Now().Add(hangAfter)) })
			var err error
			for b.read < a.written && err == nil {
				err = b.plainRead()
			}
			if err != nil && !isReset(err) {
				w.failf("B gets neither the bytes nor a reset: %v", err)
			}
		}},
		{"CloseWrite races with the loss of a lane for life", link.RDMA, func(w *world, a, _ *end) {
			w.yields, w.doomed = 2, true
			a.queuePair().cut = true
			a.send(1)
			go a.lane.Fail(errInjected)
			w.yield()
			a.finish(shut)
		}},
		{"a resend overtakes the cut of a healthy lane for life", link.RDMA, func(w *world, a, b *end) {
			w.delay, b.queuePair().lag = time.Millisecond, 10*time.Millisecond
			w.spawn(func() { b.receive(1) })
			a.send(1)
			a.finish(shut)
			w.await("the byte does not arrive", func() bool { return b.read == 1 })
			w.sleep(time.Second)
		}},
		{"a FIN overtakes the marker of a healthy lane for life", link.RDMA, func(w *world, a, b *end) {
			a.send(1)
			b.receive(1)
			w.sleep(time.Second)
			b.queuePair().lag = 200 * time.Millisecond
			a.finish(shut)
			w.sleep(2 * time.Second)
			if b.driver.broken != nil {
				w.failf("B has given the lane up")
			}
		}},
		{"CloseWrite interrupts a write that waits for its resend", link.SHM, func(w *world, a, b *end) {
			w.yields, w.buffer = 2, 2
			a.send(1)
			go b.lane.Fail(errInjected)
			w.yield()
			w.after(time.Second, func() { a.finish(shut) })
			a.send(16)
			a.writeCutShort = a.shut
			w.await("CloseWrite is not called", func() bool { return a.shut })
		}},
		{"a reset follows CloseWrite", link.SHM, func(w *world, a, b *end) {
			a.send(1)
			b.send(1)
			a.finish(shut)
			w.sleep(time.Second)
			a.finish(closeIt)
			w.sleep(time.Second)
			if b.receive(1); b.plainRead() != io.EOF {
				w.failf("B does not get the end of a whole stream")
			}
		}},
		{"a larger lane replaces that of a blocked writer", link.SHM, func(w *world, a, b *end) {
			w.yields = 2
			w.buffer = 16 * w.ring
			w.spawn(func() { b.send(3 * w.ring) })
			w.after(time.Millisecond, w.attach)
			a.send(3 * w.ring)
			w.await("the writes do not end", func() bool { return b.written > 0 })
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			simulate(t, 1, 100, func(w *world) {
				w.kinds, w.faults, w.forLife, w.bare = []link.Kind{c.kind}, 0, strings.HasSuffix(c.name, "for life"), false
				w.attach()
				w.sleep(w.delay)
				c.script(w, w.ends[0], w.ends[1])
				for _, e := range w.ends {
					e.total, e.abrupt, e.writesFirst = 0, false, false
					e.start()
				}
			})
		})
	}
}

// receive reads n bytes.
func (e *end) receive(n int) {
	for e.read < n {
		if err := e.plainRead(); err != nil {
			e.w.failf("%s: Read: %v", e.name, err)
			return
		}
	}
}
