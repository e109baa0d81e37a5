//go:build linux

// Lab runs tests and commands on a real Linux RDMA stack, in two QEMU guests joined by two cables.
// It needs no RDMA hardware, no KVM and no root. Run it without arguments for its usage, and see
// docs/testing.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
)

const usage = `usage:
  go run ./lab test [flags] [packages] [-- test binary flags]
        run the TestLab... tests of the packages (by default, of every module) on guest 1
  go run ./lab sh [flags] 'COMMAND' ['COMMAND FOR GUEST 2']
        run shell commands in the guests; $SELF and $PEER are their addresses
  go run ./lab stop [flags]
        power the guests off

The guests boot on first use, take one job at a time from any checkout, and power off after
half an hour without one.

flags:
`

type options struct {
	kernel, driver string
	once           bool
	limit          time.Duration
	env            []string
	out            string

	run                 string
	count               int
	verbose, race, long bool
}

func (o *options) flags() *flag.FlagSet {
	f := flag.NewFlagSet("lab", flag.ExitOnError)
	f.StringVar(&o.kernel, "k", "6.12", "kernel `series`: 6.12 or 6.1")
	f.StringVar(&o.driver, "d", "rxe", "RDMA `driver`: rxe (Soft-RoCE) or siw (Soft-iWARP)")
	f.BoolVar(&o.once, "once", false, "boot private guests and stop them afterwards")
	f.DurationVar(&o.limit, "t", 2*time.Minute, "time `limit` for each package or command")
	f.StringVar(&o.out, "out", "", "copy what the job leaves in $LAB_SHARE to this `directory`")
	f.Func("e", "set `KEY=value` in the guests (RINGLANE_* and GODEBUG pass by themselves)", func(pair string) error {
		if !strings.Contains(pair, "=") {
			return errors.New("want KEY=value")
		}
		o.env = append(o.env, pair)
		return nil
	})
	f.StringVar(&o.run, "run", "^TestLab", "run the tests that match this `regexp`")
	f.IntVar(&o.count, "count", 1, "run each test `n` times")
	f.BoolVar(&o.verbose, "v", false, "show the tests' output as they run")
	f.BoolVar(&o.race, "race", false, "build with the race detector")
	f.BoolVar(&o.long, "long", false, "include the long runs")
	f.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		f.PrintDefaults()
	}
	return f
}

// parse accepts flags before and after the operands, as go test does.
func (o *options) parse(f *flag.FlagSet, args []string) (operands, rest []string, err error) {
	for _, pair := range os.Environ() {
		if strings.HasPrefix(pair, "RINGLANE_") || strings.HasPrefix(pair, "GODEBUG=") {
			o.env = append(o.env, pair)
		}
	}
	if i := slices.Index(args, "--"); i >= 0 {
		args, rest = args[:i], args[i+1:]
	}
	for _ = f.Parse(args); f.NArg() > 0; _ = f.Parse(f.Args()[1:]) {
		operands = append(operands, f.Arg(0))
	}
	if o.long {
		o.env = append(o.env, "RINGLANE_LONG=1")
	}
	switch {
	case o.kernel != "6.12" && o.kernel != "6.1":
		err = fmt.Errorf("-k %s: want 6.12 or 6.1", o.kernel)
	case o.driver != "rxe" && o.driver != "siw":
		err = fmt.Errorf("-d %s: want rxe or siw", o.driver)
	case o.limit < time.Second || o.count < 1:
		err = errors.New("-t must be at least 1s, and -count at least 1")
	}
	return operands, rest, err
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var o options
	f := o.flags()
	operands, rest, err := o.parse(f, args)
	if err != nil {
		return err
	}
	switch n := len(operands); {
	case n >= 1 && operands[0] == "test":
		return runTests(ctx, &o, operands[1:], rest)
	case (n == 2 || n == 3) && operands[0] == "sh":
		return runShell(ctx, &o, operands[1:])
	case n == 1 && operands[0] == "stop":
		return stopGuests(ctx, &o)
	case n == 1 && operands[0] == "agent":
		stop()
		return runAgent()
	}
	f.Usage()
	return errors.New("want test, sh or stop")
}
