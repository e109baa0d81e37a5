package results

import (
	"bytes"
	_ "embed"
	"encoding/binary"
	"encoding/json"
	"encoding/xml"
	"io"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unicode/utf16"
)

// Files of version 1 must stay readable, and its CSV columns must stay as they are.
var (
	//go:embed testdata/version1.json
	version1 string
	//go:embed testdata/version1.csv
	version1CSV string
)

func read(t *testing.T, text string) *Run {
	t.Helper()
	run, err := Read(strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return run
}

func written(t *testing.T, write func(io.Writer) error) string {
	t.Helper()
	var out strings.Builder
	if err := write(&out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestVersion1(t *testing.T) {
	run := read(t, version1)
	// The gain of 50 is the median of the rounds' ratios 20, 50 and 100.
	if got := written(t, run.WriteCSV); got != version1CSV {
		t.Errorf("got\n%swant\n%s", got, version1CSV)
	}
	var got, want map[string]any
	if json.Unmarshal([]byte(written(t, run.WriteJSON)), &got) != nil || json.Unmarshal([]byte(version1), &want) != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("saving again gives\n%v\nwant\n%v", got, want)
	}
	table := regexp.MustCompile(` +`).ReplaceAllString(written(t, run.WriteTable), " ")
	for _, row := range []string{
		"latency 64 B ×2 shm 2.00 M/s 400 ns 900 ns 5.00 µs 1.00 µs 90.0% ±75% 50.0×\n",
		"fanout 1 KiB ×3 dropping 1% udp 495 /s 507 kB/s 1.00%\n", "idle 64 B ×1000 shm 0.200% 40.0 KiB\n", "Left out rdma",
	} {
		if !strings.Contains(table, row) {
			t.Errorf("no %q in\n%s", row, table)
		}
	}
}

func TestReadAcceptsOtherSpellings(t *testing.T) {
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+version1)))
	for name, text := range map[string]string{
		"BOM": "\ufeff" + version1, "UTF-16": string(wide), "CRLF": strings.ReplaceAll(version1, "\n", "\r\n"),
		"a later field": strings.Replace(version1, "{", `{"added": [1],`, 1),
	} {
		if !reflect.DeepEqual(read(t, text), read(t, version1)) {
			t.Errorf("%s changes the run", name)
		}
	}
}

func TestReadRefuses(t *testing.T) {
	edit := func(old, new string) string { return strings.Replace(version1, old, new, 1) }
	for want, text := range map[string]string{
		"save one with -json": version1CSV,
		"use a newer bench":   `{"version": 2, "results": "of another shape"}`,
		`no "version"`:        `{"name": "something else"}`,
		"0 results":           `{"version": 1}`,
		"line 3":              edit(`"label":`, `"label"`),
		"lacks a test":        edit(`"size": 64`, `"size": 0`),
		"repeats":             edit(`"link": "shm"`, `"link": "net-tcp"`),
		"negative":            edit(`"ops": 990`, `"ops": -990`),
	} {
		if _, err := Read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTooManyLinksAreRefused(t *testing.T) {
	run := read(t, version1)
	for i := range 1000 {
		r := run.Results[0]
		r.Link = strconv.Itoa(i)
		run.Results = append(run.Results, r)
	}
	if _, err := Read(strings.NewReader(written(t, run.WriteJSON))); err == nil || !strings.Contains(err.Error(), "at most 64") {
		t.Errorf("got %v", err)
	}
}

func TestLoadQuotaAndPeersAreShown(t *testing.T) {
	run := read(t, version1)
	run.Client.Quota, run.Peers = 1.5, map[string]string{"ucx": "UCX 1.22.0"}
	run.ClientLoad, run.ServerLoad = Load{Average: 13, Cores: 2, Idle: 0.1}, Load{Average: 13, Cores: 64, Idle: 51}
	got := written(t, read(t, written(t, run.WriteJSON)).WriteTable)
	for _, want := range []string{"CPU quota 1.5", "ucx is UCX 1.22.0", "The client's host is busy", "On the server's host, 51.0 of 64"} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in\n%s", want, got)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	const text = "=1|<script>\x1b[2J\n"
	run := read(t, version1)
	run.Label, run.Command, run.Client.CPU, run.Notes[0], run.Results[0].Link, run.Results[4].Test = text, text, text, text, text, text
	for name, c := range map[string]struct {
		write     func(io.Writer) error
		want, not string
	}{
		"table":    {run.WriteTable, "=1|<script> [2J", "\x1b"},
		"CSV":      {run.WriteCSV, ",'=1|", ",=1"},
		"Markdown": {run.WriteMarkdown, `=1\|&lt;script>`, "<script"},
		"HTML":     {run.WriteHTML, "&lt;script&gt;", "<script"},
		"SVG":      {run.WriteSVG, "&lt;script&gt;", "<script"},
	} {
		if got := written(t, c.write); !strings.Contains(got, c.want) || strings.Contains(got, c.not) {
			t.Errorf("%s: want %q and no %q in\n%s", name, c.want, c.not, got)
		}
	}
	if err := xml.Unmarshal([]byte(written(t, run.WriteSVG)), new(struct{})); err != nil {
		t.Errorf("the SVG is malformed: %v", err)
	}
}

func TestReportIsSelfContained(t *testing.T) {
	page := written(t, read(t, version1).WriteHTML)
	if outside := regexp.MustCompile(`src=|href=|url\(|@import`).FindString(page); outside != "" {
		t.Errorf("the report has %q", outside)
	}
	for _, title := range []string{"×2: round trip", "×2: rate", "×1000: memory/conn", "<title>shm: 400 ns</title>"} {
		if !strings.Contains(page, title) {
			t.Errorf("no plot has %q", title)
		}
	}
}

func TestCompare(t *testing.T) {
	before, after := read(t, version1), read(t, version1)
	for i := range after.Results[0].Samples {
		s := &after.Results[0].Samples[i]
		s.Ops, s.P50, s.P99 = 5*s.Ops, 5*s.P50, 1.1*s.P99
	}
	after.Results = after.Results[:5]
	got := regexp.MustCompile(` +`).ReplaceAllString(written(t, func(w io.Writer) error { return Compare(w, before, after) }), " ")
	for _, want := range []string{
		"rate 2.00 M/s 10.0 M/s +400.0% better", "p50 400 ns 2.00 µs +400.0% worse", "p99 900 ns 990 ns +10.0% ~", "Only in the first run: idle",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in\n%s", want, got)
		}
	}
	before.Results = before.Results[5:]
	if err := Compare(io.Discard, before, after); err == nil {
		t.Error("runs with nothing in common were compared")
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(version1))
	f.Fuzz(func(t *testing.T, text []byte) {
		run, err := Read(bytes.NewReader(text))
		if err != nil {
			return
		}
		for _, write := range []func(io.Writer) error{run.WriteTable, run.WriteCSV, run.WriteMarkdown, run.WriteHTML, run.WriteSVG} {
			written(t, write)
		}
		_ = Compare(io.Discard, run, read(t, written(t, run.WriteJSON)))
	})
}
