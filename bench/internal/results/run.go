// Package results holds what a benchmark run measured, reduces it to medians and ratios, and
// writes it as a table, JSON, CSV, Markdown or HTML.
package results

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringlane/ringlane/internal/units"
)

// Version is that of the JSON and CSV formats. Fields may be added without changing it.
const Version = 1

// Run is one invocation of the benchmark.
type Run struct {
	Version int       `json:"version"`
	Label   string    `json:"label,omitzero"`
	Started time.Time `json:"started"`
	Command string    `json:"command"`
	Client  Machine   `json:"client"`
	Server  Machine   `json:"server"`
	Notes   []string  `json:"notes,omitzero"`
	Rivals  []string  `json:"rivals,omitzero"` // links that the table gives ratios to, beside the baselines
	Results []Result  `json:"results"`
}

// Machine describes where one side ran.
type Machine struct {
	CPU        string `json:"cpu"`
	Cores      int    `json:"cores"` // that the process may use
	GOMAXPROCS int    `json:"gomaxprocs"`
	Kernel     string `json:"kernel"`
	Go         string `json:"go"`
}

func (m Machine) String() string {
	return fmt.Sprintf("%s, %d cores, GOMAXPROCS %d, Linux %s, %s", m.CPU, m.Cores, m.GOMAXPROCS, m.Kernel, m.Go)
}

// Case is a piece of work that several links are compared on.
type Case struct {
	Test  string  `json:"test"`
	Size  int     `json:"size"`
	Conns int     `json:"conns"`
	Pace  int     `json:"pace,omitzero"` // operations per second; 0 is flat out
	Drop  float64 `json:"drop,omitzero"` // the share of datagrams dropped on purpose
}

func (c Case) String() string { return c.title(" " + units.Size(c.Size)) }

func (c Case) title(size string) string {
	s := c.Test + size
	if c.Conns > 1 {
		s += fmt.Sprintf(" ×%d", c.Conns)
	}
	if c.Pace > 0 {
		s += fmt.Sprintf(" at %d/s", c.Pace)
	}
	if c.Drop > 0 {
		s += fmt.Sprintf(" dropping %.4g%%", 100*c.Drop)
	}
	return s
}

// Result is one case on one link. The results of a case have their samples in the same order,
// so samples with one index were taken back to back.
type Result struct {
	Case
	Link     string   `json:"link"`
	Baseline string   `json:"baseline,omitzero"` // the link that ratios refer to
	Samples  []Sample `json:"samples"`
}

// Sample is one timed repetition. Figures that a test does not measure are zero.
type Sample struct {
	Seconds   float64 `json:"seconds"`
	Ops       float64 `json:"ops"`
	Bytes     float64 `json:"bytes,omitzero"`
	Lost      float64 `json:"lost,omitzero"` // operations, beside Ops
	ClientCPU float64 `json:"client_cpu_seconds,omitzero"`
	ServerCPU float64 `json:"server_cpu_seconds,omitzero"`
	P50       float64 `json:"p50_ns,omitzero"`
	P99       float64 `json:"p99_ns,omitzero"`
	P999      float64 `json:"p999_ns,omitzero"`
	Max       float64 `json:"max_ns,omitzero"`
	Slowest   float64 `json:"slowest_share,omitzero"` // the slowest connection's operations over the mean
	Memory    float64 `json:"memory_bytes,omitzero"`  // what both processes grew by
}

// values returns a metric of each sample, or nothing if the test does not measure it.
func (r *Result) values(m *metric) []float64 {
	var values []float64
	for _, s := range r.Samples {
		values = append(values, m.of(r.Case, s))
	}
	if !slices.ContainsFunc(values, func(v float64) bool { return v != 0 }) {
		return nil
	}
	return values
}

func median(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (run *Run) find(c Case, link string) *Result {
	for i := range run.Results {
		if r := &run.Results[i]; r.Case == c && r.Link == link {
			return r
		}
	}
	return nil
}

// headline is the metric that a case is judged by. A paced test's rate is given, and tests of
// bystanders have none. Idle connections get no ratio, since kernel memory is not measured.
func (r *Result) headline() *metric {
	switch {
	case r.Pace > 0 && r.values(&p50) != nil:
		return &p50
	case r.values(&rate) != nil:
		return &rate
	}
	return &p99
}

// gains returns, round by round, how many times better r did than another link.
func (run *Run) gains(r *Result, link string) []float64 {
	base := run.find(r.Case, link)
	if base == nil {
		return nil
	}
	m := r.headline()
	ours, theirs := r.values(m), base.values(m)
	var gains []float64
	for i := range min(len(ours), len(theirs)) {
		if ours[i] > 0 && theirs[i] > 0 {
			gains = append(gains, m.gain(ours[i], theirs[i]))
		}
	}
	return gains
}
