//go:build linux

package model_test

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
)

// BenchmarkModel measures the model itself, which bounds how much a test can ask of it.
func BenchmarkModel(b *testing.B) {
	m := model.Start(b)
	from, to := pair(b, openDevice(b), nil)
	cpuTime := func() time.Duration {
		var now unix.Timespec
		check(b, unix.ClockGettime(^int32(m.Pid())<<3|2, &now)) // the clock of a process's CPU time
		return time.Duration(now.Nano())
	}
	measure := func(name string, op func()) {
		b.Run(name, func(b *testing.B) {
			before := cpuTime()
			for b.Loop() {
				op()
			}
			b.ReportMetric(100*float64(cpuTime()-before)/float64(b.Elapsed()), "model-cpu-%")
		})
	}
	write := to.writeOf("x")
	write.Flags = verbs.Signaled
	var wcs [1]verbs.WC
	measure("write and poll", func() {
		for from.post(write); must(from.cq.Poll(wcs[:])) == 0; {
			continue
		}
	})
	measure("write and sleep", func() {
		from.post(write)
		from.next(b, verbs.Success)
	})
	measure("idle", func() { time.Sleep(100 * time.Millisecond) })
}
