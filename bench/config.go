//go:build linux

package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ringlane/ringlane/internal/units"
)

// config is the command line. A nil list or a zero leaves the choice to each test.
type config struct {
	args     []string
	command  string // empty for a run on this host
	operands []string

	tests, links        []string
	allLinks            bool
	sizes, conns, paces []int
	rounds              int
	other               string
	duration            time.Duration
	drops               []float64
	baseline            string
	label               string
	quiet               bool
	outputs             outputs

	cpus, serverCPUs string
	dataPort         int
	child            bool
}

const (
	outputFlags  = "json csv md html svg"
	measureFlags = outputFlags + " tests links size conns pace rounds time loss vs label q cpu"
)

var commands = map[string]struct {
	minOperands, maxOperands int
	flags                    string
}{
	"":        {0, 0, measureFlags + " server-cpu other"},
	"client":  {1, 1, measureFlags},
	"server":  {0, 1, "cpu data-port child"},
	"report":  {1, 1, outputFlags},
	"compare": {2, 2, ""},
}

func (cfg *config) flags() *flag.FlagSet {
	f := flag.NewFlagSet("bench", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.Func("tests", "`names` of the tests to run (default "+strings.Join(defaultTests, ",")+")", units.Into(&cfg.tests, func(s string) ([]string, error) { return units.ParseNames(s, testNames()...) }))
	f.Func("links", "`names` of the links to run on; each must work. Or all, for every link that works here (default: the usual ones that do)", cfg.setLinks)
	f.Func("size", "message `sizes`: 64, 64k, 1MiB, a list, or a doubling range such as 64..1MiB", units.Into(&cfg.sizes, list(units.ParseSize)))
	f.Func("conns", "`numbers` of connections, or of subscribers: 1,64 or 1..1k", units.Into(&cfg.conns, list(units.ParseCount)))
	f.Func("pace", "fixed `rates` per second, such as 10k or 1k..64k, in place of running flat out", units.Into(&cfg.paces, list(units.ParseCount)))
	f.Func("time", "`duration` of each sample, such as 500ms or 1m30s (default 200ms, or more for tests that wait)", units.Into(&cfg.duration, units.ParseDuration))
	f.Func("rounds", "`number` of samples of each link (default 5)", units.Into(&cfg.rounds, units.ParseCount))
	f.Func("loss", "`percentage` of datagrams that each fanout subscriber drops, such as 5% (default: both 0% and 1%)", func(s string) error {
		share, err := units.ParsePercent(s)
		cfg.drops = []float64{share}
		return err
	})
	f.Func("vs", "the `link` that ratios refer to (default net-tcp, or net-udp for datagrams)",
		units.Into(&cfg.baseline, func(s string) (string, error) { return units.ParseName(s, linkNames()...) }))
	f.Func("other", "another build of bench, as a `file`; its shm link is measured as the link other", units.Into(&cfg.other, findProgram))
	f.StringVar(&cfg.label, "label", "", "`text` to save with the run")
	f.BoolVar(&cfg.quiet, "q", false, "show no progress")
	f.StringVar(&cfg.cpus, "cpu", "", "pin this process to these `cores`, such as 2 or 0-3,8")
	f.StringVar(&cfg.serverCPUs, "server-cpu", "", "pin the server that bench starts to these `cores` (default: as -cpu)")
	f.IntVar(&cfg.dataPort, "data-port", 0, "the server's `port` for measured traffic, for a firewall's sake (default: any)")
	f.BoolVar(&cfg.child, "child", false, "make the server exit when its standard input ends")
	for _, name := range strings.Fields(outputFlags) {
		f.Func(name, "write "+formats[name].about+" to this `file`, or - for standard output", func(path string) error {
			return cfg.outputs.add(name, path)
		})
	}
	return f
}

func list(parse func(string) (int, error)) func(string) ([]int, error) {
	return func(s string) ([]int, error) { return units.ParseList(s, parse) }
}

// setLinks reads -links. "all" asks for every link that works here, so it names none.
func (cfg *config) setLinks(s string) (err error) {
	cfg.links, err = units.ParseNames(s, linkNames()...)
	if cfg.allLinks = len(cfg.links) == len(links); cfg.allLinks {
		cfg.links = nil
	}
	return err
}

// parseArgs accepts flags before and after the operands.
func parseArgs(args []string) (*config, error) {
	cfg := &config{args: args, rounds: 5}
	f := cfg.flags()
	for {
		if err := f.Parse(args); err != nil {
			return nil, err
		}
		if f.NArg() == 0 {
			break
		}
		cfg.operands, args = append(cfg.operands, f.Arg(0)), f.Args()[1:]
	}
	if len(cfg.operands) > 0 {
		cfg.command, cfg.operands = cfg.operands[0], cfg.operands[1:]
	}
	command, ok := commands[cfg.command]
	switch n := len(cfg.operands); {
	case cfg.command == "help":
		return nil, flag.ErrHelp
	case !ok:
		return nil, fmt.Errorf("%q is not one of the commands %s", cfg.command, strings.Join(slices.Sorted(maps.Keys(commands))[1:], ", "))
	case n < command.minOperands || n > command.maxOperands:
		return nil, fmt.Errorf("wrong number of operands for %s\n%s", cfg.command, strings.TrimSpace(usage))
	case cfg.dataPort < 0 || cfg.dataPort > 65535:
		return nil, errors.New("-data-port must be from 0 to 65535")
	}
	var err error
	f.Visit(func(set *flag.Flag) {
		if !slices.Contains(strings.Fields(command.flags), set.Name) {
			err = fmt.Errorf("-%s does not apply to %s", set.Name, cmp.Or(cfg.command, "a run on this host"))
		}
	})
	return cfg, err
}

// commandLine returns the command as a shell would take it back.
func (cfg *config) commandLine() string {
	line := "bench"
	for _, arg := range cfg.args {
		if arg == "" || strings.Trim(arg, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.,:/=%") != "" {
			arg = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
		line += " " + arg
	}
	return line
}

func printHelp(w io.Writer) {
	fmt.Fprint(w, usage, "\ntests:\n")
	for _, t := range tests {
		fmt.Fprintf(w, "  %-14s %s\n", t.name, t.about)
	}
	fmt.Fprint(w, "\nlinks:\n")
	for _, l := range links {
		fmt.Fprintf(w, "  %-14s %s\n", l.name, l.about)
	}
	fmt.Fprint(w, "\nflags:\n")
	f := new(config).flags()
	f.SetOutput(w)
	f.PrintDefaults()
}
