//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"
)

// A report is a run in version 1 of the JSON format of bench.
type report struct {
	Version int       `json:"version"`
	Started time.Time `json:"started"`
	Command string    `json:"command"`
	Client  machine   `json:"client"`
	Server  machine   `json:"server"`
	Results []result  `json:"results"`

	out io.Writer
}

type machine struct {
	CPU        string  `json:"cpu"`
	Cores      int     `json:"cores"`
	GOMAXPROCS int     `json:"gomaxprocs"`
	Kernel     string  `json:"kernel"`
	Go         string  `json:"go"`
	Quota      float64 `json:"cpu_quota,omitzero"`
}

type result struct {
	Test     string   `json:"test"`
	Size     int      `json:"size"`
	Conns    int      `json:"conns"` // callers
	Pace     int      `json:"pace,omitzero"`
	Link     string   `json:"link"`
	Baseline string   `json:"baseline"`
	Samples  []sample `json:"samples"`
}

type sample struct {
	Seconds   float64 `json:"seconds"`
	Ops       float64 `json:"ops"`
	ClientCPU float64 `json:"client_cpu_seconds"`
	ServerCPU float64 `json:"server_cpu_seconds"`
	P50       float64 `json:"p50_ns"`
	P99       float64 `json:"p99_ns"`
	P999      float64 `json:"p999_ns"`
	Max       float64 `json:"max_ns"`
	Throttled float64 `json:"throttled_seconds,omitzero"` // the client's control group
}

func (s sample) rate() float64 { return s.Ops / s.Seconds }
func (s sample) p99() float64  { return s.P99 / 1e3 }
func (s sample) cpu() float64  { return 1e6 * (s.ClientCPU + s.ServerCPU) / s.Ops }

// newReport prints the table's heading.
func newReport(c *config, args []string, out io.Writer) *report {
	m := machine{CPU: runtime.GOARCH, Cores: runtime.NumCPU(), GOMAXPROCS: runtime.GOMAXPROCS(0), Go: runtime.Version(), Quota: quota.Cores}
	info, _ := os.ReadFile("/proc/cpuinfo") // the description is optional
	if name := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); name != nil {
		m.CPU = string(name[1])
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	m.Kernel = strings.TrimSpace(string(release))

	base, ours := baselineName, c.link.String()
	fmt.Fprintf(out, "%s, %d cores, GOMAXPROCS %d; medians of %d paired trials of %v; ratios are %s over %s\n\n",
		m.CPU, m.Cores, m.GOMAXPROCS, c.rounds, c.duration, ours, base)
	fmt.Fprintf(out, "%21s%28s%28s%28s\n", "", "requests/s", "p99 µs", "CPU µs/request")
	fmt.Fprintf(out, "%-13s callers%s\n", "test", strings.Repeat(fmt.Sprintf("%12s%9s%7s", base, ours, "ratio"), 3))
	return &report{Version: 1, Started: time.Now().UTC(), Command: strings.Join(append([]string{"rpcbench"}, args...), " "), Client: m, Server: m, out: out}
}

// add prints a row.
func (r *report) add(base, ours result) {
	r.Results = append(r.Results, base, ours)
	fmt.Fprintf(r.out, "%-13s%8d", base.Test, base.Conns)
	for _, figure := range []func(sample) float64{sample.rate, sample.p99, sample.cpu} {
		var theirs, mine, ratios []float64
		for i := range base.Samples {
			a, b := figure(base.Samples[i]), figure(ours.Samples[i])
			theirs, mine, ratios = append(theirs, a), append(mine, b), append(ratios, b/a)
		}
		fmt.Fprintf(r.out, "%12.0f%9.0f%7.2f", median(theirs), median(mine), median(ratios))
	}
	fmt.Fprintln(r.out)
}

func median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func (r *report) save(path string) error {
	if path == "" {
		return nil
	}
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o666)
}
