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

// CPUTest names the test that is judged by its CPU time.
const CPUTest = "cpu"

// Run is one invocation of the benchmark.
type Run struct {
	Version int       `json:"version"`
	Label   string    `json:"label,omitzero"`
	Started time.Time `json:"started"`
	Command string    `json:"command"`
	Client  Machine   `json:"client"`
	Server  Machine   `json:"server"`
	// ClientLoad and ServerLoad describe the hosts just before the run. A run on one host has only the first.
	ClientLoad Load `json:"client_load,omitzero"`
	ServerLoad Load `json:"server_load,omitzero"`
	// Peers gives the version of each link that is another program.
	Peers   map[string]string `json:"peers,omitzero"`
	Notes   []string          `json:"notes,omitzero"`
	Rivals  []string          `json:"rivals,omitzero"` // links that the table gives ratios to, beside the baselines
	Results []Result          `json:"results"`
}

// Machine describes where one side ran.
type Machine struct {
	CPU        string  `json:"cpu"`
	Cores      int     `json:"cores"` // that the process may use
	GOMAXPROCS int     `json:"gomaxprocs"`
	Kernel     string  `json:"kernel"`
	Go         string  `json:"go"`
	Quota      float64 `json:"cpu_quota,omitzero"` // in cores; 0 is none
}

func (m Machine) String() string {
	s := fmt.Sprintf("%s, %d cores, GOMAXPROCS %d, Linux %s, %s", m.CPU, m.Cores, m.GOMAXPROCS, m.Kernel, m.Go)
	if m.Quota > 0 {
		s += fmt.Sprintf(", CPU quota %.3g", m.Quota)
	}
	return s
}

// Load describes what other programs were doing on a host.
type Load struct {
	Average float64 `json:"average"`    // the kernel's, over a minute
	Cores   int     `json:"cores"`      // that the benchmark may use
	Idle    float64 `json:"idle_cores"` // how many of those were idle
}

// Busy reports whether other programs left less than most of a core for each end of a connection.
func (l Load) Busy() bool { return l.Idle < 0.7*float64(min(l.Cores, 2)) }

// Describe returns a sentence about the load on the named host.
func (l Load) Describe(host string) string {
	figures := fmt.Sprintf("%.1f of %d cores were idle before the run, and the load average was %.1f", l.Idle, l.Cores, l.Average)
	if l.Busy() {
		return fmt.Sprintf("The %s is busy: %s. Expect much lower figures than on an idle one.", host, figures)
	}
	return fmt.Sprintf("On the %s, %s.", host, figures)
}

// Case is a piece of work that several links are compared on.
type Case struct {
	Test  string  `json:"test"`
	Size  int     `json:"size"`
	Conns int     `json:"conns"`
	Pace  int     `json:"pace,omitzero"` // operations per second; 0 is flat out
	Drop  float64 `json:"drop,omitzero"` // the share of datagrams dropped on purpose
}

// String leaves out the settings that are zero.
func (c Case) String() string {
	s := c.Test
	if c.Size > 0 {
		s += " " + units.Size(c.Size)
	}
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
	// Via is the link that a connection chose for itself, or the test that gave a peer its best figure.
	Via string `json:"via,omitzero"`
	// Throttled is the time for which the client's control group was stopped by its CPU quota.
	Throttled float64 `json:"throttled_seconds,omitzero"`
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

// spread returns half the range of the values, as a share of their median.
func spread(values []float64) float64 {
	return per(slices.Max(values)-slices.Min(values), 2*median(values))
}

// index finds a run's results by case and link.
type index map[rowKey]*Result

type rowKey struct {
	Case
	link string
}

// index keeps the first of any results that repeat a case and link.
func (run *Run) index() index {
	x := make(index, len(run.Results))
	for i := len(run.Results) - 1; i >= 0; i-- {
		r := &run.Results[i]
		x[rowKey{r.Case, r.Link}] = r
	}
	return x
}

func (x index) find(c Case, link string) *Result { return x[rowKey{c, link}] }

// distinct returns a key of each result, without repeats and in the order of first appearance.
func distinct[K comparable](run *Run, key func(*Result) K) (keys []K) {
	seen := map[K]bool{}
	for i := range run.Results {
		if k := key(&run.Results[i]); !seen[k] {
			seen[k], keys = true, append(keys, k)
		}
	}
	return keys
}

func (run *Run) links() []string { return distinct(run, func(r *Result) string { return r.Link }) }

// headline is the metric that a case is judged by. A paced test's rate is given, and tests of
// bystanders have none. Idle connections get no ratio, since kernel memory is not measured.
func (r *Result) headline() *metric {
	switch {
	case r.Test == CPUTest:
		return &cpuPerOp
	case r.Pace > 0 && r.values(&p50) != nil:
		return &p50
	case r.values(&rate) != nil:
		return &rate
	}
	return &p99
}

// gains returns, round by round, how many times better r did than another link.
func (x index) gains(r *Result, link string) []float64 {
	base := x.find(r.Case, link)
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
