package results

import (
	"slices"

	"github.com/ringlane/ringlane/internal/units"
)

// metric is a figure derived from a sample, and a column of the table.
type metric struct {
	heading, key string // for people and for programs
	of           func(Case, Sample) float64
	format       func(float64) string
	moreIsBetter bool
}

func (m *metric) gain(ours, theirs float64) float64 {
	if m.moreIsBetter {
		return per(ours, theirs)
	}
	return per(theirs, ours)
}

func per(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

var (
	rate = metric{"rate", "ops_per_second",
		func(_ Case, s Sample) float64 { return per(s.Ops, s.Seconds) }, units.PerSecond, true}
	throughput = metric{"throughput", "bytes_per_second",
		func(_ Case, s Sample) float64 { return per(s.Bytes, s.Seconds) }, units.Throughput, true}
	p50 = metric{"p50", "p50_ns",
		func(_ Case, s Sample) float64 { return s.P50 }, units.Nanoseconds, false}
	p99 = metric{"p99", "p99_ns",
		func(_ Case, s Sample) float64 { return s.P99 }, units.Nanoseconds, false}
	p999 = metric{"p99.9", "p999_ns",
		func(_ Case, s Sample) float64 { return s.P999 }, units.Nanoseconds, false}
	cpuPerOp = metric{"CPU/op", "cpu_ns_per_op",
		func(_ Case, s Sample) float64 { return per(1e9*(s.ClientCPU+s.ServerCPU), s.Ops) }, units.Nanoseconds, false}
	loss = metric{"lost", "lost_share",
		func(_ Case, s Sample) float64 { return per(s.Lost, s.Lost+s.Ops) }, units.Percent, false}
	slowest = metric{"slowest conn", "slowest_share",
		func(_ Case, s Sample) float64 { return s.Slowest }, units.Percent, true}
	idleCPU = metric{"idle CPU", "idle_cores", func(_ Case, s Sample) float64 {
		if s.Ops+s.Lost+s.P50 > 0 {
			return 0
		}
		return per(s.ClientCPU+s.ServerCPU, s.Seconds)
	}, units.Percent, false}
	memory = metric{"memory/conn", "memory_bytes_per_conn",
		func(c Case, s Sample) float64 { return per(s.Memory, float64(c.Conns)) }, units.Memory, false}
	throttled = metric{"throttled", "",
		func(_ Case, s Sample) float64 { return per(s.Throttled, s.Seconds) }, units.Percent, false}

	// CSV columns keep their places.
	csvMetrics = []*metric{&rate, &throughput, &p50, &p99, &p999, &cpuPerOp, &loss, &slowest, &idleCPU, &memory}
	metrics    = append(slices.Clone(csvMetrics), &throttled)
)
