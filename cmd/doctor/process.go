//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/ringlane/ringlane/internal/inspect"
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport"
)

// A process is the outcome of -pid.
type process struct {
	Format      int                  `json:"format"`
	PID         int                  `json:"pid"`
	Connections []transport.ConnInfo `json:"connections"`
}

func parsePID(text string) (int, error) {
	pid, err := strconv.Atoi(units.Clean(text))
	if err != nil || pid <= 0 {
		return 0, fmt.Errorf("%q is not one process id; pgrep NAME lists them", text)
	}
	return pid, nil
}

// listConnections prints the connections of another process.
func listConnections(ctx context.Context, o options, w io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	answer, err := inspect.Fetch(ctx, o.pid)
	if err != nil {
		return err
	}
	p := process{Format: formatVersion, PID: o.pid}
	if err := json.Unmarshal(answer, &p.Connections); err != nil {
		return fmt.Errorf("cannot read the answer of process %d: %w (use the doctor of its version of Ringlane)", o.pid, err)
	}
	if o.json {
		return writeJSON(w, p)
	}
	return p.writeText(w, time.Now())
}

// writeText prints a table. Many connections share a reason, so each is given once, below it.
func (p process) writeText(w io.Writer, now time.Time) error {
	var out, reasons page
	numbers := map[transport.FallbackInfo]int{}
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "LOCAL\tREMOTE\tROLE\tLINK\tAGE\tREAD\tWRITTEN\tMOVES\tWHY NOT FASTER")
	for _, c := range p.Connections {
		role, link := "accepted", c.Route.Link.String()
		if c.Dialed {
			role = "dialed"
		}
		if c.Route.Device != "" {
			link += fmt.Sprintf(" %s/%d", c.Route.Device, c.Route.Port)
		}
		var why []string
		for _, f := range c.Fallbacks {
			if numbers[f] == 0 {
				numbers[f] = len(numbers) + 1
				reasons.line("[%d] not %v: %s", numbers[f], f.Link, f.Error)
			}
			why = append(why, fmt.Sprintf("%v: %s [%d]", f.Link, f.Reason, numbers[f]))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%v\t%s\t%s\t%d\t%s\n", printable(c.Local), printable(c.Remote), role, printable(link),
			now.Sub(c.Opened).Round(time.Second), size(int64(c.Stats.BytesRead)), size(int64(c.Stats.BytesWritten)), c.Stats.Moves,
			printable(strings.Join(why, ", ")))
	}
	_ = table.Flush() // a Builder does not fail
	out.line("")
	out.WriteString(reasons.String())
	out.line("process %d has %s", p.PID, plural(len(p.Connections), "connection"))
	_, err := io.WriteString(w, out.String())
	return err
}
