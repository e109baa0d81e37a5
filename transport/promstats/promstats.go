// Package promstats exports the counters of package transport to Prometheus:
//
//	prometheus.MustRegister(promstats.NewCollector())
//
// It is a module of its own, so that programs that do not import it do not
// depend on the Prometheus client.
package promstats

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/ringlane/ringlane/transport"
)

// NewCollector returns a collector that reads [transport.ProcessStats] at each
// scrape. Its metrics are named ringlane_*, and each has a link label. They
// cover the whole process, so a registry takes one such collector.
func NewCollector() prometheus.Collector { return collector{} }

type collector struct{}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("ringlane_"+name, help, append([]string{"link"}, labels...), nil)
}

var (
	open       = describe("connections_open", "Connections now on the link.")
	opened     = describe("connections_total", "Connections that have been on the link.")
	read       = describe("read_bytes_total", "Bytes read from streams.")
	written    = describe("written_bytes_total", "Bytes written to streams.")
	stalls     = describe("stalls_total", "Writes that found the ring full.")
	sleeps     = describe("sleeps_total", "Times that a blocked call slept instead of spinning.")
	locked     = describe("locked_bytes", "Memory now pinned for RDMA devices.")
	fallbacks  = describe("fallbacks_total", "Dials that could not use the link.", "reason")
	arrivals   = describe("arrivals_total", "Moves of a connection onto the link.", "reason")
	departures = describe("departures_total", "Moves of a connection off the link.", "reason")
)

func (collector) Describe(descriptions chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{open, opened, read, written, stalls, sleeps, locked, fallbacks, arrivals, departures} {
		descriptions <- d
	}
}

func (collector) Collect(metrics chan<- prometheus.Metric) {
	for link, s := range transport.ProcessStats() {
		for d, n := range map[*prometheus.Desc]uint64{open: s.Open, locked: s.LockedBytes} {
			metrics <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(n), link.String())
		}
		for d, n := range map[*prometheus.Desc]uint64{opened: s.Opened, read: s.BytesRead, written: s.BytesWritten, stalls: s.Stalls, sleeps: s.Sleeps} {
			metrics <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n), link.String())
		}
		for d, counts := range map[*prometheus.Desc]map[transport.Reason]uint64{fallbacks: s.Fallbacks, arrivals: s.Arrivals, departures: s.Departures} {
			for reason, n := range counts {
				metrics <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n), link.String(), string(reason))
			}
		}
	}
}
