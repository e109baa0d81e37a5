//go:build linux && !race

package transport_test

import (
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

func TestModelAllocNone(t *testing.T) {
	for name, mode := range map[string]transport.WaitMode{"adaptive": transport.WaitAdaptive, "busy": transport.WaitBusy, "sleep": transport.WaitSleep} {
		t.Run(name, func(t *testing.T) {
			_, a, b := modelPair(t, mode)
			message := make([]byte, 8<<10)
			allocs := testing.AllocsPerRun(300, func() {
				for _, size := range [...]int{smallMessage, len(message)} {
					writeAll(t, a, message[:size])
					readAll(t, b, message[:size])
				}
			})
			st.Equal(t, "the count of allocations", allocs, 0)
		})
	}
}

// BenchmarkStreamOverhead compares a 64-byte Write and its Read on the mlx5
// provider with the verbs that they cannot do without: one inline write with
// immediate data, one poll and one receive. The device's share is left out by
// stopping the model while a burst is timed. The results are medians per message.
func BenchmarkStreamOverhead(b *testing.B) {
	const burst = 24 // fewer than the credits that a writer always has
	m, from, to := modelPair(b, transport.WaitAdaptive)
	message := make([]byte, smallMessage)
	post, poll := bareVerbs(b, message)

	timeBurst := func(op func()) time.Duration {
		var stopped unix.Siginfo
		st.Must(b, syscall.Kill(m.Pid(), syscall.SIGSTOP))
		for unix.Waitid(unix.P_PID, m.Pid(), &stopped, unix.WSTOPPED, nil) == unix.EINTR {
			continue
		}
		defer m.Counters() // waits for the model to catch up
		defer func() { st.Must(b, syscall.Kill(m.Pid(), syscall.SIGCONT)) }()
		op() // warms the caches after the context switch
		start := time.Now()
		for range burst - 1 {
			op()
		}
		return time.Since(start)
	}
	var stream, bare, ratios []float64
	for b.Loop() {
		s := timeBurst(func() { writeAll(b, from, message) }) + timeBurst(func() { readAll(b, to, message) })
		v := timeBurst(post) + timeBurst(poll)
		stream, bare = append(stream, float64(s)/(burst-1)), append(bare, float64(v)/(burst-1))
		ratios = append(ratios, float64(s)/float64(v))
	}
	for unit, samples := range map[string][]float64{"ns/op": stream, "verbs-ns/op": bare, "stream/verbs": ratios} {
		slices.Sort(samples)
		b.ReportMetric(samples[len(samples)/2], unit)
	}
}

// bareVerbs returns the two halves of passing a message on a queue pair that is connected to itself.
func bareVerbs(t testing.TB, message []byte) (post, poll func()) {
	device, err := verbs.Open(model.DeviceName)
	st.Must(t, err)
	pd, err := st.Keep(t, device).AllocPD()
	st.Must(t, err)
	mr, err := st.Keep(t, pd).AllocMR(len(message), verbs.LocalWrite|verbs.RemoteWrite)
	st.Must(t, err)
	st.Keep(t, mr)
	cq, err := device.CreateCQ(verbs.CQConfig{Entries: 128, Serial: true})
	st.Must(t, err)
	qp, err := pd.CreateQP(verbs.QPConfig{SendCQ: st.Keep(t, cq), Serial: true, Cap: verbs.QPCap{MaxSendWR: 128, MaxRecvWR: 64, MaxInline: len(message)}})
	st.Must(t, err)
	st.Must(t, st.Keep(t, qp).Activate(verbs.QPAttr{
		Port: 1, Access: verbs.RemoteWrite, PathMTU: verbs.MTU4096, DestQPN: qp.Num(),
		Path: verbs.AHAttr{Port: 1, Global: true, DGID: netip.IPv6Loopback().As16(), SGIDIndex: 1},
	}))
	receives := make([]verbs.RecvWR, 64)
	_, err = qp.PostRecv(receives)
	st.Must(t, err)

	write := []verbs.SendWR{{Op: verbs.OpWriteImm, Inline: message, RemoteAddr: mr.Addr(), RKey: mr.RKey()}}
	post = func() {
		if write[0].ID++; write[0].ID%32 == 0 {
			write[0].Flags = verbs.Signaled
		}
		if _, err := qp.PostSend(write); err != nil {
			t.Fatal(err)
		}
		write[0].Flags = 0
	}
	wcs := make([]verbs.WC, 1)
	poll = func() {
		for wcs[0].Op = verbs.WCWrite; wcs[0].Op != verbs.WCRecvImm; {
			if n, err := cq.Poll(wcs); n == 0 || wcs[0].Status != verbs.Success {
				t.Fatal(n, err, wcs[0].Status)
			}
		}
		if _, err := qp.PostRecv(receives[:1]); err != nil {
			t.Fatal(err)
		}
	}
	return post, poll
}
