//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"fmt"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/verbs"
)

// BenchmarkPostAndPoll compares CPU time with libmlx5's, for 64-byte inline
// writes: PostSend plus Poll against ibv_post_send plus ibv_poll_cq.
//
// An iteration times a few thousand writes on each side, in turn and on the same
// processor. Their completions are written beforehand, so the fake device adds
// nothing. The results are medians: nanoseconds per write, and ours over libmlx5's.
// "serial" sets Serial here and MLX5_SINGLE_THREADED there.
func BenchmarkPostAndPoll(b *testing.B) {
	for _, s := range []setup{{name: "locked"}, {name: "serial", serial: true}, {name: "BlueFlame", blueFlame: true}} {
		for _, shape := range []struct{ batch, signaled int }{{1, 1}, {16, 16}, {16, 1}} {
			if s.blueFlame && shape.batch > 1 {
				continue
			}
			b.Run(fmt.Sprintf("%s/batch=%d/signaled=%d", s.name, shape.batch, shape.signaled), func(b *testing.B) {
				check(b, differences(b, s, func(w *twin) { race(b, w, shape.batch, shape.signaled) }))
			})
		}
	}
}

func cpuNanoseconds() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // fails only for an unknown clock
	return now.Nano()
}

// shareProcessor confines this goroutine and a process to one processor, until b ends.
func shareProcessor(b *testing.B, pid int) {
	runtime.LockOSThread()
	var allowed, one unix.CPUSet
	check(b, unix.SchedGetaffinity(0, &allowed))
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	one.Set(cpu)
	check(b, unix.SchedSetaffinity(0, &one))
	check(b, unix.SchedSetaffinity(pid, &one))
	b.Cleanup(func() {
		check(b, unix.SchedSetaffinity(0, &allowed))
		runtime.UnlockOSThread()
	})
}

func race(b *testing.B, w *twin, batch, signaled int) {
	const writes, blocksPerWrite = 4096, 2
	l := newWorkload(w, 1)
	c := l.createCQ(writes-1, false)
	q := l.addQP(verbs.QPConfig{Type: verbs.RC, Cap: verbs.QPCap{MaxSendWR: 64, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInline: 64}}, c, c, nil)
	wrs, wcs := make([]verbs.SendWR, batch), make([]verbs.WC, signaled)
	for i := range wrs {
		wrs[i] = verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Inline: inlineSource[:64], RemoteAddr: 0x10000, RKey: 0x1234}
		if i >= batch-signaled {
			wrs[i].Flags = verbs.Signaled
		}
	}
	rounds := writes / batch
	args := w.lib.appendSends([]uint64{q.name, c.name, uint64(rounds), uint64(signaled)}, wrs, w.nameOf)
	shareProcessor(b, w.lib.pid)

	var ours, lib, ratios []float64
	var entries []completion
	for posted := 0; b.Loop(); posted += writes {
		entries = entries[:0]
		for i := range writes {
			if wrs[i%batch].Flags != 0 {
				entries = append(entries, *new(completion).address(cqeSend, cardWrite, q.lib, uint16((posted+i)*blocksPerWrite)))
			}
		}

		w.ours.complete(c.ours, c.produced, entries...)
		start := cpuNanoseconds()
		for range rounds {
			_, err1 := q.qp.PostSend(wrs)
			if n, err2 := c.cq.Poll(wcs); err1 != nil || n != signaled {
				b.Fatal(err1, n, err2)
			}
		}
		mine := float64(cpuNanoseconds() - start)

		w.lib.complete(c.lib, c.produced, entries...)
		theirs := w.mirror("time", nil, args...) // which also shows that both did the same work
		c.produced += len(entries)
		ours, lib, ratios = append(ours, mine/writes), append(lib, float64(theirs[0])/writes), append(ratios, mine/float64(theirs[0]))
	}
	for unit, samples := range map[string][]float64{"ns/op": ours, "libmlx5-ns/op": lib, "ours/libmlx5": ratios} {
		slices.Sort(samples)
		b.ReportMetric(samples[len(samples)/2], unit)
	}
}
