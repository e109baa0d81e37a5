//go:build linux

// Doctor says what this host can do for Ringlane, what is wrong, and how to fix it.
//
//	doctor [-json] [-conformance] [-device NAME] [-timeout DURATION] [HOST:PORT | PATH]
//	doctor -pid PID
//	doctor -report FILE [HOST:PORT]
//	doctor -serve HOST:PORT
//
// It lists the RDMA devices, checks modules, permissions and limits, and sends
// data to itself over each link. With an address or a socket path it also opens
// one connection there, sends nothing, and says which link the dial took and why
// not a faster one. It changes nothing. Run it as the user, and in the container,
// of the program in question.
//
// With -pid it lists the connections of a running process instead.
//
// With -report it also runs the conformance suite, a stream through an outage and
// a short benchmark, and writes all that it found to one file. It does so alone,
// or against another host that runs doctor -serve.
//
// The exit status is 0 if nothing failed, 1 if something did, and 2 for bad usage.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport"
)

const usage = `usage: doctor [flags] [HOST:PORT | SOCKET-PATH]
       doctor -pid PID
       doctor -report FILE [HOST:PORT]
       doctor -serve HOST:PORT

Checks this host for Ringlane's links, and prints a fix for each problem.
With an address, also says which link a dial takes and why not a faster one.

`

type options struct {
	json        bool
	conformance bool
	device      string
	timeout     time.Duration
	address     string
	network     string // of address
	reportFile  string
	pid         int
	serve       string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	os.Exit(run(ctx, thisHost(), os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, h host, args []string, stdout, stderr io.Writer) (status int) {
	o, err := parseArgs(args, stdout)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		fmt.Fprintf(stderr, "doctor: %v\nRun \"doctor -h\" for usage.\n", err)
		return 2
	}
	failed, err := perform(ctx, h, o, stdout)
	if err != nil {
		fmt.Fprintln(stderr, "doctor:", err)
	}
	if failed || err != nil {
		return 1
	}
	return 0
}

// perform does what the options ask for, and reports whether a check failed.
func perform(ctx context.Context, h host, o options, stdout io.Writer) (failed bool, err error) {
	if o.pid != 0 {
		return false, listConnections(ctx, o, stdout)
	}
	if o.reportFile != "" { // a bad path should not cost the whole run
		if err := os.WriteFile(o.reportFile, nil, 0o666); err != nil {
			return false, fmt.Errorf("-report: %w", err)
		}
	}
	r := examine(ctx, h, o)
	write := r.writeText
	if o.json {
		write = r.writeJSON
	}
	err = write(stdout)
	switch {
	case o.reportFile != "":
		var text bytes.Buffer
		err = errors.Join(err, r.writeJSON(&text), os.WriteFile(o.reportFile, text.Bytes(), 0o666))
	case o.serve != "" && err == nil:
		l, err := new(transport.ListenConfig).Listen(ctx, "tcp", o.serve)
		if err != nil {
			return false, err
		}
		fmt.Fprintf(stdout, "serving until interrupted; on the other host run: doctor -report report.json %v\n", l.Addr())
		return false, serve(ctx, l, identity{Kernel: r.Kernel, Versions: h.versions(), Devices: r.Devices})
	}
	return r.count(failure) > 0, err
}

// parseArgs takes flags before and after the address.
func parseArgs(args []string, help io.Writer) (options, error) {
	o := options{timeout: 10 * time.Second}
	flags := flag.NewFlagSet("doctor", flag.ContinueOnError)
	flags.BoolVar(&o.json, "json", false, "print the report as JSON")
	flags.BoolVar(&o.conformance, "conformance", false, "run the whole provider conformance suite on each device")
	flags.StringVar(&o.device, "device", "", "examine only the device of this `name`")
	flags.Func("timeout", "`limit` for the dial and for each loopback test (default 10s)", units.Into(&o.timeout, units.ParseDuration))
	flags.Func("report", "also run the conformance suite, an outage and a benchmark, and write everything to this `file`", units.Into(&o.reportFile, parseFile))
	flags.Func("pid", "list the connections of the process with this `id`", units.Into(&o.pid, parsePID))
	flags.Func("serve", "be the peer of another host's -report, at this `address`", units.Into(&o.serve, parseHostPort))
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
	case len(addresses) > 1:
		return o, fmt.Errorf("%d addresses; give at most one", len(addresses))
	case o.pid != 0 && (o.serve != "" || o.reportFile != "" || o.conformance || len(addresses) > 0):
		return o, errors.New("-pid goes alone, or with -json and -timeout")
	case o.serve != "" && (o.reportFile != "" || len(addresses) > 0):
		return o, errors.New("-serve goes on one host, and -report with its address on the other")
	case len(addresses) == 1:
		if o.network, o.address, err = parseAddress(addresses[0]); err == nil && o.network != "tcp" && o.reportFile != "" {
			err = errors.New("-report takes the HOST:PORT of doctor -serve, not a socket path")
		}
	}
	o.device, o.conformance = units.Clean(o.device), o.conformance || o.reportFile != ""
	return o, err
}

// parseAddress reads HOST:PORT or the path of a socket, also in the form of a URL.
func parseAddress(text string) (network, address string, err error) {
	text = units.Clean(text)
	if scheme, rest, found := strings.Cut(text, "://"); found && scheme != "unix" {
		text, _, _ = strings.Cut(rest, "/")
	} else if found {
		return "shm", rest, nil
	}
	if strings.Contains(text, "/") || strings.HasPrefix(text, "@") {
		return "shm", strings.TrimPrefix(text, "unix:"), nil
	}
	if info, err := os.Stat(text); err == nil && info.Mode()&os.ModeSocket != 0 {
		return "shm", "./" + text, nil
	}
	address, err = parseHostPort(text)
	return "tcp", address, err
}

func parseHostPort(text string) (string, error) {
	text = units.Clean(text)
	if _, port, err := net.SplitHostPort(text); err != nil || port == "" {
		return "", fmt.Errorf("%q is not HOST:PORT; write it as 10.0.0.2:7000 or [fd00::2]:7000", text)
	}
	return text, nil
}

// parseFile refuses what is likely to be the next argument, after a file name that was left out.
func parseFile(text string) (string, error) {
	text = units.Clean(text)
	if _, err := netip.ParseAddrPort(text); err == nil || text == "" || strings.HasPrefix(text, "-") {
		return "", errors.New("give a file name first, as in -report report.json")
	}
	return text, nil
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
	e.checkLoad()
	e.checkVariables()
	e.checkLinks(ctx, usable)
	if o.address != "" {
		e.checkDial(ctx)
	}
	if o.reportFile != "" {
		e.runTrials(ctx, usable)
		e.Versions = h.versions()
		for _, d := range e.Devices {
			for i, p := range d.Ports {
				d.Ports[i].Counters = h.counters(d.Name, p.Number)
			}
		}
	}
	return e.report
}
