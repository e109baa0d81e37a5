package results

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ringlane/ringlane/internal/units"
)

// table is a heading and rows. The first textColumns are names and the rest are figures.
type table [][]string

const textColumns = 2

// table has a row for each result, and leaves out the columns that would be empty.
func (run *Run) table() table {
	t := table{{"test", "link"}}
	var baselines []string
	x := run.index()
	for i, r := range run.Results {
		t = append(t, []string{"", r.Link})
		if i == 0 || r.Case != run.Results[i-1].Case {
			t[i+1][0] = r.String()
		}
		if !slices.Contains(baselines, r.Baseline) && x.find(r.Case, r.Baseline) != nil {
			baselines = append(baselines, r.Baseline)
		}
	}
	addColumn := func(heading string, text func(*Result) string) {
		column := []string{heading}
		for i := range run.Results {
			column = append(column, text(&run.Results[i]))
		}
		if strings.Join(column[1:], "") != "" {
			for i := range t {
				t[i] = append(t[i], column[i])
			}
		}
	}
	for _, m := range metrics {
		addColumn(m.heading, func(r *Result) string { return cell(r.values(m), m.format) })
	}
	addColumn("spread", func(r *Result) string {
		if values := r.values(r.headline()); len(values) > 1 {
			return fmt.Sprintf("±%.0f%%", 100*spread(values))
		}
		return ""
	})
	addColumn("vs "+strings.Join(baselines, "/"), func(r *Result) string { return cell(x.gains(r, r.Baseline), times) })
	for _, rival := range run.Rivals {
		addColumn("vs "+rival, func(r *Result) string { return cell(x.gains(r, rival), times) })
	}
	addColumn("via", (*Result).via)
	return t
}

// via lists what the samples ran on, the most frequent first and at most three.
func (r *Result) via() string {
	counts := map[string]int{}
	for _, s := range r.Samples {
		if s.Via != "" {
			counts[s.Via]++
		}
	}
	names := slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
	return strings.Join(names[:min(len(names), 3)], ", ")
}

func cell(values []float64, format func(float64) string) string {
	if values == nil {
		return ""
	}
	return format(median(values))
}

func times(v float64) string { return units.Number(v) + "×" }

// Printable keeps text from a file or a peer from steering a terminal or breaking a line.
func Printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return ' '
	}, s)
}

func (t table) String() string {
	widths := make([]int, len(t[0]))
	for _, row := range t {
		for i, text := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(text))
		}
	}
	var out strings.Builder
	for _, row := range t {
		line := ""
		for i, text := range row {
			width := widths[i]
			if i < textColumns {
				width = -width
			}
			line += fmt.Sprintf("%*s  ", width, Printable(text))
		}
		out.WriteString(strings.TrimRight(line, " ") + "\n")
	}
	return out.String()
}

// footnotes say how to read the table and where it was measured.
func (run *Run) footnotes() []string {
	var lines []string
	if run.Label != "" {
		lines = append(lines, run.Label)
	}
	if len(run.Results) > 0 {
		lines = append(lines, fmt.Sprintf("Medians of interleaved rounds (%d). Times are round trips, CPU is both ends together, and above 1× is better.", len(run.Results[0].Samples)))
	}
	if run.Client == run.Server {
		lines = append(lines, "Both ends: "+run.Client.String())
	} else {
		lines = append(lines, "Client: "+run.Client.String(), "Server: "+run.Server.String())
	}
	switch {
	case run.ServerLoad != Load{}:
		lines = append(lines, run.ClientLoad.Describe("client's host"), run.ServerLoad.Describe("server's host"))
	case run.ClientLoad != Load{}:
		lines = append(lines, run.ClientLoad.Describe("host"))
	}
	for _, link := range slices.Sorted(maps.Keys(run.Peers)) {
		lines = append(lines, link+" is "+run.Peers[link])
	}
	lines = append(lines, run.Notes...)
	for i, line := range lines {
		lines[i] = Printable(line)
	}
	return lines
}

// WriteTable writes the medians for a terminal.
func (run *Run) WriteTable(w io.Writer) error {
	_, err := fmt.Fprintf(w, "%v\n%s\n", run.table(), strings.Join(run.footnotes(), "\n"))
	return err
}

var markdownText = strings.NewReplacer(`\`, `\\`, "|", `\|`, "*", `\*`, "_", `\_`, "`", "\\`", "[", `\[`, "<", "&lt;", "&", "&amp;", "#", `\#`)

// WriteMarkdown writes the medians as a Markdown table, followed by a list of notes.
func (run *Run) WriteMarkdown(w io.Writer) error {
	var out strings.Builder
	for i, row := range run.table() {
		for _, text := range row {
			out.WriteString("| " + markdownText.Replace(Printable(text)) + " ")
		}
		out.WriteString("|\n")
		if i == 0 {
			out.WriteString(strings.Repeat("|---", textColumns) + strings.Repeat("|--:", len(row)-textColumns) + "|\n")
		}
	}
	out.WriteString("\n")
	for _, line := range append(run.footnotes(), "Command: "+Printable(run.Command)) {
		out.WriteString("- " + markdownText.Replace(line) + "\n")
	}
	_, err := io.WriteString(w, out.String())
	return err
}
