//go:build linux

// Bench measures Ringlane's links beside the kernel's sockets, on one host or across two.
// Run it with -h for its usage, and see docs/bench.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/ringlane/ringlane/bench/internal/results"
)

const usage = `usage:
  bench [flags]                     measure on this host, against a server that it starts
  bench server [flags] [ADDRESS]    wait for clients (default :` + defaultPort + `)
  bench client [flags] HOST[:PORT]  measure against that server
  bench report [flags] RUN.json     show a saved run, or convert it with -csv, -md, -html or -svg
  bench compare OLD.json NEW.json   show what changed between two saved runs
`

// usageError is a mistake in the command line.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func main() {
	switch err := run(os.Args[1:]); {
	case errors.Is(err, flag.ErrHelp):
		printHelp(os.Stdout)
	case errors.As(err, &usageError{}):
		fmt.Fprintf(os.Stderr, "bench: %v\nRun bench -h for usage.\n", err)
		os.Exit(2)
	case err != nil:
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	cfg, err := parseArgs(args)
	if err != nil {
		return usageError{err}
	}
	if err := pin(cfg.cpus); err != nil {
		return err
	}
	switch cfg.command {
	case "server":
		return runServer(untilSignal(), cfg)
	case "report":
		saved, err := load(cfg.operands[0])
		if err != nil {
			return err
		}
		return cfg.outputs.write(saved)
	case "compare":
		before, err1 := load(cfg.operands[0])
		after, err2 := load(cfg.operands[1])
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		return results.Compare(os.Stdout, before, after)
	}
	return runClient(untilSignal(), cfg)
}

// untilSignal returns a context that the first interrupt ends. A second ends the process at once.
func untilSignal() context.Context {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx
}

func load(path string) (*results.Run, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	saved, err := results.Read(f)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return saved, nil
}
