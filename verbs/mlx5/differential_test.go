//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/mlx5"
)

var firstSeed = flag.Uint64("seed", 1, "the first seed of the comparison with libmlx5")

var (
	uncached  = setup{name: "uncached"}
	blueFlame = setup{name: "BlueFlame", blueFlame: true}
	setups    = []setup{
		uncached,
		blueFlame,
		{name: "BlueFlame on large pages", blueFlame: true, device: func(f *fake) { f.context.NumUarsPerPage = 2 }},
		{name: "no write combining", blueFlame: true, serial: true, device: func(f *fake) { f.context.BFRegSize = 0 }},
	}
)

// expected lists what the random calls must have exercised between them.
func expected() []string {
	want := []string{
		"inline", "several SGEs", "too much inline", "entry across the ring's end", "CQ wrap", "arm",
		"BlueFlame", "BlueFlame across the ring's end", "refused QP", "purge on reset", "purge on destroy",
		"address: port 1, global true, GID 0", "address: port 1, global true, GID 3",
		"address: port 2, global true, GID 0", "address: port 2, global false, GID 0",
	}
	for _, queue := range []string{"send queue", "receive queue", "SRQ"} {
		want = append(want, "full "+queue, "invalid for "+queue)
	}
	for op := verbs.OpWrite; op <= verbs.OpFetchAdd; op++ {
		want = append(want, fmt.Sprint(verbs.RC, " ", op))
		if op <= verbs.OpSendImm {
			want = append(want, fmt.Sprint(verbs.UC, " ", op))
		}
	}
	want = append(want, fmt.Sprint(verbs.UD, " ", verbs.OpSend), fmt.Sprint(verbs.UD, " ", verbs.OpSendImm))
	for _, op := range []int{0, 1, 2, 3, 4, 128, 129} {
		want = append(want, fmt.Sprint("completion ", op))
	}
	for _, status := range []int{1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 21} {
		want = append(want, fmt.Sprint("status ", status))
	}
	return want
}

func checkExercised(t *testing.T, seen map[string]int, want ...string) {
	t.Helper()
	for _, what := range want {
		if seen[what] == 0 {
			t.Errorf("never exercised: %s", what)
		}
	}
}

func TestSameAsLibmlx5(t *testing.T) {
	leaktest.Check(t)
	seeds := uint64(1)
	if labtest.Long() {
		seeds = 25
	}
	seen, seed := map[string]int{}, *firstSeed
	for _, s := range setups {
		for range seeds {
			if err := differences(t, s, func(w *twin) {
				l := newWorkload(w, seed)
				l.seen = seen
				l.run(2000)
			}); err != nil {
				t.Fatalf("%s, seed %d: %v", s.name, seed, err)
			}
			seed++
		}
	}
	checkExercised(t, seen, expected()...)
	for _, m := range commandMasks {
		t.Logf("left out of commands: %s: %s", m.field, m.reason)
	}
	for _, m := range completionMasks {
		t.Logf("left out of completions: %s: %s", m.field, m.reason)
	}
}

func TestEveryInlineSizeAsInLibmlx5(t *testing.T) {
	check(t, differences(t, blueFlame, func(w *twin) {
		l := newWorkload(w, *firstSeed)
		l.addAH(0)
		c := l.createCQ(7, false)
		for _, kind := range []struct {
			typ     verbs.QPType
			largest int
			ops     []verbs.Opcode
		}{
			{verbs.RC, 972, []verbs.Opcode{verbs.OpWrite, verbs.OpSend}},
			{verbs.UD, 892, []verbs.Opcode{verbs.OpSend}}, // beyond that, libmlx5 reports a MaxInline that overflows the segment count
		} {
			size := verbs.QPCap{MaxSendWR: 4, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInline: kind.largest}
			q := l.addQP(verbs.QPConfig{Type: kind.typ, SignalAll: true, Cap: size}, c, c, nil)
			for n := range kind.largest + 1 {
				var wrs []verbs.SendWR
				for _, op := range kind.ops {
					wr := l.request(q)
					wr.Op, wr.SGL, wr.Inline = op, nil, inlineSource[l.IntN(1000):][:n]
					wrs = append(wrs, wr)
				}
				check(t, l.post(q, wrs))
				l.completeSends(q, len(wrs))
				l.take(c, len(wrs))
			}
		}
	}))
}

// The counters of work queues have 16 bits.
func TestWorkCountersWrapAsInLibmlx5(t *testing.T) {
	check(t, differences(t, blueFlame, func(w *twin) {
		l := newWorkload(w, *firstSeed)
		l.onlyValid = true
		c := l.createCQ(127, false)
		pastWrap := func(counter string, size verbs.QPCap, srq *cardSRQ, post, complete func(*cardQP, int)) {
			size.MaxSendSGE, size.MaxRecvSGE = 1, 1
			q := l.addQP(verbs.QPConfig{Type: verbs.RC, SignalAll: true, Cap: size}, c, c, srq)
			for after := 0; after < 20; after += l.seen[counter+" counter wrap"] {
				batch := 64 + l.IntN(64)
				if srq != nil {
					batch = maxSRQDepth
				}
				post(q, batch)
				complete(q, batch)
				l.take(c, 128)
			}
			l.destroy(q.object)
		}
		pastWrap("send", verbs.QPCap{MaxSendWR: 128, MaxRecvWR: 1, MaxInline: 900}, nil, l.send, l.completeSends)
		pastWrap("receive", verbs.QPCap{MaxSendWR: 1, MaxRecvWR: 128}, nil, l.receive, l.completeReceives)
		pastWrap("SRQ", verbs.QPCap{MaxSendWR: 1}, l.addSRQ(1), l.receive, l.completeReceives)
	}))
}

// A CQ's counter has 24 bits in its record and in arm requests.
func TestCompletionCounterWrapsAsInLibmlx5(t *testing.T) {
	const entries, laps = 256, 1<<24/256 - 2
	check(t, differences(t, uncached, func(w *twin) {
		l := newWorkload(w, *firstSeed)
		c := l.createCQ(entries-1, true)
		q := l.addQP(verbs.QPConfig{Type: verbs.RC, SignalAll: true, Cap: verbs.QPCap{MaxSendWR: 16, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1}}, c, c, nil)

		// To get near the wrap quickly, libmlx5 polls copies of one completion, and we skip as many.
		check(t, l.post(q, []verbs.SendWR{{Op: verbs.OpSend}}))
		q.sends = nil
		l.complete(c, slices.Repeat([]completion{*new(completion).address(cqeSend, cardSend, q.lib, 0)}, entries)...)
		l.take(c, entries)
		mlx5.SkipCompletions(c.cq, laps*entries)
		l.mirror("laps", nil, c.name, c.lib.buf, entries, laps)
		c.produced += laps * entries

		for c.produced < 1<<24+2*entries {
			l.send(q, 7)
			l.completeSends(q, 7)
			l.arm(c, false)
			l.take(c, 16)
		}
	}))
}

func TestOneBrokenByteIsCaught(t *testing.T) {
	expect := func(t *testing.T, err error, want string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a difference in %s", err, want)
		}
	}
	for name, c := range map[string]struct {
		table *uint8
		want  string
	}{
		"send opcode": {mlx5.ReadOpcode, "the queue of a qp"},
		"static rate": {mlx5.Rate40, "the queue of a qp"},
		"status":      {mlx5.FlushedStatus, "a completion"},
	} {
		t.Run(name, func(t *testing.T) {
			*c.table ^= 1
			defer func() { *c.table ^= 1 }()
			expect(t, differences(t, uncached, func(w *twin) { newWorkload(w, 1).run(10000) }), c.want)
		})
	}

	// The other outputs come from no table, so a bit is flipped after they are written.
	for want, c := range map[string]struct {
		call   string
		target func(*workload) *byte
	}{
		"the driver's part of command": {"create_qp", func(l *workload) *byte { return &l.ours.log[0].driverReq[16] }},
		"command 0x1a":                 {"modify_qp", func(l *workload) *byte { return &l.ours.log[0].req[100] }},
		"the record of a qp":           {"post_send", func(l *workload) *byte { return &at(l.qps[0].ours.record, 8)[7] }},
		"the record of a cq":           {"arm", func(l *workload) *byte { return &at(l.cqs[0].ours.record, 8)[4] }},
		"the queue of a srq":           {"post_recv", func(l *workload) *byte { return &at(l.srqs[0].ours.buf, 32)[31] }},
		"a doorbell page":              {"post_send", func(l *workload) *byte { return &at(l.ours.pages[0], 4096)[0x807] }},
	} {
		t.Run(want, func(t *testing.T) {
			expect(t, differences(t, uncached, func(w *twin) {
				l := newWorkload(w, 1)
				w.tamper = func(call string) {
					if call == c.call && (call != "create_qp" || len(w.ours.log) > 0) {
						*c.target(l) ^= 1
					}
				}
				l.run(1000)
			}), want)
		})
	}
}
