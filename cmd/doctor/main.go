//go:build linux

// Doctor says what this host can do for Ringlane, what is wrong, and how to fix it.
//
//	doctor [-json] [-conformance] [-device NAME] [-timeout DURATION] [HOST:PORT]
//
// It lists the RDMA devices, checks modules, permissions and limits, and sends
// data to itself over each link. With an address it also opens one connection
// there, sends nothing, and says which link the dial took and why not a faster
// one. It changes nothing. Run it as the user, and in the container, of the
// program in question.
//
// The exit status is 0 if nothing failed, 1 if something did, and 2 for bad usage.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"time"
)

const usage = `usage: doctor [flags] [HOST:PORT]

Checks this host for Ringlane's links, and prints a fix for each problem.
With HOST:PORT, also says which link a dial takes and why not a faster one.

`

type options struct {
	json        bool
	conformance bool
	device      string
	timeout     time.Duration
	address     string
}

func main() { os.Exit(run(context.Background(), thisHost(), os.Args[1:], os.Stdout, os.Stderr)) }

func run(ctx context.Context, h host, args []string, stdout, stderr io.Writer) (status int) {
	o, err := parseArgs(args, stdout)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		fmt.Fprintf(stderr, "doctor: %v\nRun \"doctor -h\" for usage.\n", err)
		return 2
	}
	r := examine(ctx, h, o)
	write := r.writeText
	if o.json {
		write = r.writeJSON
	}
	if err := write(stdout); err != nil {
		fmt.Fprintln(stderr, "doctor:", err)
		return 1
	}
	if r.count(failure) > 0 {
		return 1
	}
	return 0
}

// parseArgs takes flags before and after the address.
func parseArgs(args []string, help io.Writer) (options, error) {
	var o options
	flags := flag.NewFlagSet("doctor", flag.ContinueOnError)
	flags.BoolVar(&o.json, "json", false, "print the report as JSON")
	flags.BoolVar(&o.conformance, "conformance", false, "run the whole provider conformance suite on each device")
	flags.StringVar(&o.device, "device", "", "examine only the device of this `name`")
	flags.DurationVar(&o.timeout, "timeout", 10*time.Second, "limit for the dial and for each loopback test")
	flags.SetOutput(io.Discard)

	var addresses []string
	err := flags.Parse(args)
	for ; err == nil && flags.NArg() > 0; err = flags.Parse(flags.Args()[1:]) {
		addresses = append(addresses, flags.Arg(0))
	}
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(help, usage)
		flags.SetOutput(help)
		flags.PrintDefaults()
		return o, err
	case err != nil:
		return o, err
	case o.timeout <= 0:
		return o, fmt.Errorf("the timeout is %v; give a positive one, such as 5s", o.timeout)
	case len(addresses) > 1:
		return o, fmt.Errorf("%d addresses; give at most one", len(addresses))
	case len(addresses) == 1:
		o.address = addresses[0]
		if _, port, err := net.SplitHostPort(o.address); err != nil || port == "" {
			return o, fmt.Errorf("%q is not HOST:PORT; write it as 10.0.0.2:7000 or [fd00::2]:7000", o.address)
		}
	}
	return o, nil
}

// An exam is one run of the checks.
type exam struct {
	host
	options
	*report
}

func examine(ctx context.Context, h host, o options) *report {
	e := &exam{h, o, &report{Format: formatVersion, Kernel: h.read("proc/sys/kernel/osrelease"), Devices: []device{}}}
	usable := e.checkDevices(ctx)
	if len(e.Devices) > 0 {
		if !e.checkConnectionManager() {
			usable = nil
		}
		e.checkLockedMemory()
	}
	e.checkMappings()
	e.checkDescriptors()
	e.checkProcessors()
	e.checkLinks(ctx, usable)
	if o.address != "" {
		e.checkDial(ctx)
	}
	return e.report
}
