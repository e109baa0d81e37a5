//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strings"
	"unicode"
)

// formatVersion changes when a JSON field is removed or changes its meaning.
const formatVersion = 1

type report struct {
	Format   int       `json:"format"`
	Kernel   string    `json:"kernel"`
	Devices  []device  `json:"devices"`
	Findings []finding `json:"findings"`
	Dial     *dial     `json:"dial,omitempty"`
	Versions *versions `json:"versions,omitempty"` // with -report
	Trials   []trial   `json:"trials,omitempty"`   // likewise
}

// A device lacks all but its name, node and GUID if it could not be opened.
type device struct {
	Name     string  `json:"name"`
	Node     string  `json:"node"`
	GUID     string  `json:"guid"`
	Provider string  `json:"provider,omitempty"`
	Firmware string  `json:"firmware,omitempty"`
	Limits   *limits `json:"limits,omitempty"`
	Model    string  `json:"model,omitempty"` // PCI vendor and device, and the board
	NUMANode *int    `json:"numa_node,omitempty"`
	Works    *works  `json:"works,omitempty"`
	Ports    []port  `json:"ports,omitempty"`
}

// works holds the optional features that the self-test saw working.
type works struct {
	WriteWithImmediate bool `json:"write_with_immediate"`
	InlineBytes        int  `json:"inline_bytes"`
}

type limits struct {
	QueuePairs         int  `json:"queue_pairs"`
	WorkRequests       int  `json:"work_requests"`
	ScatterGather      int  `json:"scatter_gather"`
	CompletionQueues   int  `json:"completion_queues"`
	Completions        int  `json:"completions"`
	Regions            int  `json:"regions"`
	InitiatorDepth     int  `json:"initiator_depth"`
	ResponderResources int  `json:"responder_resources"`
	Atomics            bool `json:"atomics"`
}

type port struct {
	Number    int               `json:"number"`
	State     string            `json:"state"`
	LinkLayer string            `json:"link_layer"`
	MTU       int               `json:"mtu"`
	MaxMTU    int               `json:"max_mtu"`
	LID       int               `json:"lid,omitempty"`
	GIDs      []gid             `json:"gids"`
	Counters  map[string]uint64 `json:"counters,omitempty"` // with -report
}

type gid struct {
	Index     int        `json:"index"`
	Address   netip.Addr `json:"address"`
	Type      string     `json:"type"`
	Interface string     `json:"interface,omitempty"`
}

// A dial is the outcome of connecting to the user's address.
type dial struct {
	Address   string     `json:"address"`
	Link      string     `json:"link,omitempty"` // empty if it failed
	Local     string     `json:"local,omitempty"`
	Remote    string     `json:"remote,omitempty"`
	Fallbacks []fallback `json:"fallbacks,omitempty"`
}

type fallback struct {
	Link   string `json:"link"`
	Reason string `json:"reason"`
	Error  string `json:"error"`
	Step   step   `json:"step"`
}

type level string

const (
	ok      level = "ok"
	note    level = "note" // nothing is wrong, but more is possible
	warning level = "warn" // it works, more slowly or on a smaller scale than it could
	failure level = "fail" // something that is there does not work
)

type finding struct {
	Level   level  `json:"level"`
	Check   string `json:"check"`
	Subject string `json:"subject,omitempty"` // the device, port or link concerned
	Message string `json:"message"`
	// Fix holds lines for a shell. Doctor never runs them.
	Fix []string `json:"fix,omitempty"`
}

func (r *report) add(l level, check, subject, message string, fix ...string) {
	r.Findings = append(r.Findings, finding{l, check, subject, message, fix})
}

func (r *report) count(l level) (n int) {
	for _, f := range r.Findings {
		if f.Level == l {
			n++
		}
	}
	return n
}

func (r *report) writeJSON(w io.Writer) error { return writeJSON(w, r) }

func writeJSON[T *report | process](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func (r *report) writeText(w io.Writer) error {
	var out page
	out.line("Linux %s", r.Kernel)
	for _, d := range r.Devices {
		out.device(d)
	}
	out.line("")
	width := 0
	for _, f := range r.Findings {
		width = max(width, len(f.Check))
	}
	for _, f := range r.Findings {
		if f.Subject != "" {
			f.Message = f.Subject + ": " + f.Message
		}
		out.line("%-4s  %-*s  %s", f.Level, width, f.Check, f.Message)
		for _, command := range f.Fix {
			out.line("%*s    %s", 6+width, "", command)
		}
	}
	out.line("")
	out.line("%s, %s", plural(r.count(failure), "failure"), plural(r.count(warning), "warning"))
	_, err := io.WriteString(w, out.String())
	return err
}

type page struct{ strings.Builder }

func (p *page) line(format string, args ...any) {
	p.WriteString(printable(strings.TrimRight(fmt.Sprintf(format, args...), " ")))
	p.WriteByte('\n')
}

// printable keeps the control characters in names and errors away from the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, strings.ReplaceAll(text, "\n", "; "))
}

func (p *page) device(d device) {
	p.line("")
	p.line("%s  %s  GUID %s", d.Name, d.Node, d.GUID)
	if d.Limits == nil {
		return
	}
	if d.Firmware != "" {
		d.Provider += ", firmware " + d.Firmware
	}
	l := d.Limits
	p.line("  provider %s", d.Provider)
	p.line("  %d queue pairs of %d requests with %d entries each; %d CQs of %d; %d regions",
		l.QueuePairs, l.WorkRequests, l.ScatterGather, l.CompletionQueues, l.Completions, l.Regions)
	p.line("  initiator depth %d, responder resources %d, atomics %t", l.InitiatorDepth, l.ResponderResources, l.Atomics)
	for _, port := range d.Ports {
		if port.LID != 0 {
			port.LinkLayer += fmt.Sprint(", LID ", port.LID)
		}
		p.line("  port %d  %s  %s  MTU %d of %d", port.Number, port.State, port.LinkLayer, port.MTU, port.MaxMTU)
		for _, g := range port.GIDs {
			p.line("    GID %-3d %-10s  %-25s  %s", g.Index, g.Type, g.Address, g.Interface)
		}
	}
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

var plainWord = regexp.MustCompile(`^[\w./:@+-]+$`)

// quote makes text one word of a shell command.
func quote(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
