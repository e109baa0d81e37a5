//go:build linux

package transport_test

import (
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

func roundTrip(c net.Conn, buffer []byte) error {
	if _, err := c.Write(buffer); err != nil {
		return err
	}
	_, err := io.ReadFull(c, buffer)
	return err
}

// quantile times a function a number of times.
func quantile(q float64, count int, f func()) time.Duration {
	times := make([]time.Duration, count)
	for i := range times {
		start := time.Now()
		f()
		times[i] = time.Since(start)
	}
	slices.Sort(times)
	return times[int(q*float64(count))]
}

// More connections poll than there are processors. A socket or a timer that they starved would wait
// 10 ms or more for the runtime's monitor, each time.
func TestStreamSharesTheProcess(t *testing.T) {
	st.CheckLeaks(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, mode := range []transport.WaitMode{transport.WaitAdaptive, transport.WaitBusy} {
		p := shmLink.Waiting(mode).Serve(t)
		for _, procs := range []int{1, 2} {
			runtime.GOMAXPROCS(procs)
			var busy []st.Conn
			var loops []st.Call
			for range 4 {
				c := p.Open(t, st.Echo)
				busy, loops = append(busy, c), append(loops, st.Go(func() (err error) {
					for buffer := make([]byte, 64); err == nil; {
						err = roundTrip(c, buffer)
					}
					return err
				}))
			}
			plain, buffer := plainLink.Serve(t).Open(t, st.Echo), make([]byte, 64)
			for _, neighbour := range []struct {
				name  string
				limit time.Duration
				count int
				do    func()
			}{
				{"a TCP round trip", 5 * time.Millisecond, 20, func() { st.Must(t, roundTrip(plain, buffer)) }},
				{"a timer", 5 * time.Millisecond, 20, func() { time.Sleep(100 * time.Microsecond) }},
				{"a collection", 500 * time.Millisecond, 1, runtime.GC},
			} {
				st.AtBest(t, neighbour.name, neighbour.limit, func() time.Duration { return quantile(0.25, neighbour.count, neighbour.do) })
			}
			for i, c := range busy {
				st.Eventually(t, "each connection to have its turn", func() bool { return st.Ours(c).Stats().BytesRead > 10*64 })
				st.Must(t, c.Close())
				st.WantAny(t, loops[i].Wait(t), net.ErrClosed)
			}
		}
	}
}

func cpuTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // the clock exists
	return time.Duration(now.Nano())
}

// Blocked reads on idle connections go to sleep and stay there.
func TestStreamIdle(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		p := l.Serve(t)
		var conns []*transport.Conn
		var reads []st.Call
		for range st.Scale(50, 50, 1000) {
			c := st.Ours(p.Open(t, st.Echo))
			st.Pass(t, c, c, 64)
			slept := c.Stats().Sleeps
			conns, reads = append(conns, c), append(reads, st.GoRead(c))
			for c.Stats().Sleeps == slept && !t.Failed() {
				runtime.Gosched()
			}
		}
		// Unlike elapsed time, processor time does not grow with the machine's load.
		st.AtBest(t, "processor time in 100 ms of idleness", time.Millisecond, func() time.Duration {
			before := cpuTime()
			time.Sleep(100 * time.Millisecond)
			return cpuTime() - before
		})
		for i, c := range conns {
			_, err := c.Write([]byte{1})
			st.Must(t, errors.Join(err, reads[i].Wait(t)))
		}
	})
}
