package results

import (
	"errors"
	"fmt"
	"io"
	"slices"
)

// Compare writes how each figure changed between two runs. A change is called better or worse only
// if the two runs' samples do not overlap, with at least three on each side.
func Compare(w io.Writer, before, after *Run) error {
	t := table{{"test", "link", "figure", "before", "after", "change", "verdict"}}
	var notes []string
	first, second := before.index(), after.index()
	for i := range before.Results {
		old := &before.Results[i]
		now := second.find(old.Case, old.Link)
		if now == nil {
			notes = append(notes, fmt.Sprintf("Only in the first run: %v on %s", old.Case, old.Link))
			continue
		}
		names := []string{old.String(), old.Link}
		add := func(m *metric, a, b []float64) {
			if a != nil || b != nil {
				t = append(t, slices.Concat(names, []string{m.heading}, change(m, a, b)))
				names = []string{"", ""}
			}
		}
		for _, m := range metrics {
			if m != &throughput { // it changes as the rate does
				add(m, old.values(m), now.values(m))
			}
		}
		if old.Baseline == now.Baseline && old.Link != old.Baseline {
			add(&metric{heading: "vs " + old.Baseline, format: times, moreIsBetter: true}, first.gains(old, old.Baseline), second.gains(now, now.Baseline))
		}
	}
	if len(t) == 1 {
		return errors.New("the runs have no test in common: run both with the same -tests, -links, -size, -conns and -pace")
	}
	for _, r := range after.Results {
		if first.find(r.Case, r.Link) == nil {
			notes = append(notes, fmt.Sprintf("Only in the second run: %v on %s", r.Case, r.Link))
		}
	}
	if before.Client != after.Client || before.Server != after.Server {
		notes = append(notes, "The machines differ. First: "+before.Client.String()+". Second: "+after.Client.String())
	}
	text := t.String() + "\n~ means that the runs' samples overlap, or are fewer than three.\n"
	for _, note := range notes {
		text += Printable(note) + "\n"
	}
	_, err := io.WriteString(w, text)
	return err
}

func change(m *metric, a, b []float64) []string {
	percent, verdict := "", "~"
	if median(a) != 0 && b != nil {
		percent = fmt.Sprintf("%+.1f%%", 100*(median(b)/median(a)-1))
	}
	if min(len(a), len(b)) >= 3 {
		if rose, fell := slices.Min(b) > slices.Max(a), slices.Max(b) < slices.Min(a); rose || fell {
			verdict = "worse"
			if rose == m.moreIsBetter {
				verdict = "better"
			}
		}
	}
	return []string{cell(a, m.format), cell(b, m.format), percent, verdict}
}
