package results

import (
	"bytes"
	"encoding/binary"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

const (
	maxFileSize = 64 << 20
	// MaxResults is the most rows that a run may have.
	MaxResults = 10000
	maxLinks   = 64
)

// WriteJSON writes the whole run, with every sample.
func (run *Run) WriteJSON(w io.Writer) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(run)
}

// WriteCSV writes one row of medians for each result.
func (run *Run) WriteCSV(w io.Writer) error {
	rows := [][]string{{"version", "label", "test", "link", "size", "conns", "pace", "drop", "rounds", "baseline", "gain"}}
	for _, m := range csvMetrics {
		rows[0] = append(rows[0], m.key)
	}
	number := func(v float64) string {
		rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 6, 64), 64)
		return strconv.FormatFloat(rounded, 'f', -1, 64)
	}
	x := run.index()
	for i := range run.Results {
		r := &run.Results[i]
		row := []string{
			strconv.Itoa(Version), inert(run.Label), inert(r.Test), inert(r.Link), strconv.Itoa(r.Size), strconv.Itoa(r.Conns),
			strconv.Itoa(r.Pace), number(r.Drop), strconv.Itoa(len(r.Samples)), inert(r.Baseline), cell(x.gains(r, r.Baseline), number),
		}
		for _, m := range csvMetrics {
			row = append(row, cell(r.values(m), number))
		}
		rows = append(rows, row)
	}
	return csv.NewWriter(w).WriteAll(rows)
}

// inert keeps a spreadsheet from taking text for a formula.
func inert(s string) string {
	s = Printable(s)
	if strings.IndexAny(strings.TrimSpace(s), "=+-@") == 0 {
		return "'" + s
	}
	return s
}

// Read reads a run that WriteJSON wrote.
func Read(r io.Reader) (*Run, error) {
	text, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("larger than the %d MiB that a saved run may be", maxFileSize>>20)
	}
	text = toUTF8(text)
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return nil, errors.New("not a saved run: save one with -json FILE (CSV and HTML cannot be read back)")
	}
	var run Run
	err = json.Unmarshal(text, &run)
	if run.Version > Version {
		return nil, fmt.Errorf("format version %d is newer than this program's %d: use a newer bench", run.Version, Version)
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
	}
	if err == nil {
		err = run.validate()
	}
	if err != nil {
		return nil, fmt.Errorf("not a run as -json saves it: %w", err)
	}
	return &run, nil
}

// toUTF8 undoes what Windows editors and shells do to a text file.
func toUTF8(text []byte) []byte {
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		if len(text) >= 2 && order.Uint16(text) == 0xfeff {
			codes := make([]uint16, len(text)/2-1)
			for i := range codes {
				codes[i] = order.Uint16(text[2+2*i:])
			}
			return []byte(string(utf16.Decode(codes)))
		}
	}
	return bytes.TrimPrefix(text, []byte("\ufeff"))
}

func (run *Run) validate() error {
	if run.Version < 1 {
		return errors.New(`it has no "version"`)
	}
	if len(run.Results) == 0 || len(run.Results) > MaxResults {
		return fmt.Errorf("it has %d results; want 1 to %d", len(run.Results), MaxResults)
	}
	if len(run.Rivals) > 16 || slices.ContainsFunc(run.Rivals, func(name string) bool { return len(name) > 100 }) {
		return errors.New("it has over 16 rivals, or one with a name of over 100 bytes")
	}
	if n := len(run.links()); n > maxLinks {
		return fmt.Errorf("it has %d links; want at most %d", n, maxLinks)
	}
	x := run.index()
	for i := range run.Results {
		r := &run.Results[i]
		switch {
		case r.Test == "" || r.Link == "" || r.Size < 1 || r.Conns < 1 || r.Pace < 0 || r.Drop < 0 || len(r.Samples) == 0:
			return fmt.Errorf("result %d lacks a test, link, size, conns or samples", i+1)
		case max(len(r.Test), len(r.Link), len(r.Baseline)) > 100 || slices.ContainsFunc(r.Samples, func(s Sample) bool { return len(s.Via) > 100 }):
			return fmt.Errorf("result %d has a name of over 100 bytes", i+1)
		case x.find(r.Case, r.Link) != r:
			return fmt.Errorf("result %d repeats %q on %q", i+1, r.Case, r.Link)
		case slices.ContainsFunc(r.Samples, Sample.impossible):
			return fmt.Errorf("result %d has a sample with no seconds, or a figure that is negative or out of range", i+1)
		}
	}
	return nil
}

func (s Sample) impossible() bool {
	figures := []float64{s.Seconds, s.Ops, s.Bytes, s.Lost, s.ClientCPU, s.ServerCPU, s.P50, s.P99, s.P999, s.Max, s.Slowest, s.Memory, s.Throttled}
	return s.Seconds == 0 || slices.ContainsFunc(figures, func(v float64) bool { return v != 0 && (v < 1e-12 || v > 1e20) })
}
