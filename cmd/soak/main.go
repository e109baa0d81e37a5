//go:build linux

// Soak looks for faults that take time to show, on one link of this host.
//
//	soak [-link shm|rdma|tcp] [-host IP] [-time DURATION] [-clients N] [-kill DURATION]
//	     [-drop=false] [-drops N] [-seed N]
//
// It serves and dials two peer processes, which serve and dial it. Connections come and go, some
// are abandoned halfway, and every byte is checked. One peer lives throughout. The other is killed
// and replaced again and again. Meanwhile both ends of most connections kill or evict their lanes
// at random, so that the streams move to TCP and back. The rest have their link for life.
//
// The run fails at a wrong byte, at a stall, at an error that no kill explains, or if the memory,
// descriptors or mappings of the two lasting processes do not level off. The exit status is 0 for
// a pass, 1 for a failure and 2 for bad usage.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport"
)

const maxClients = 1000

// options are shared with the peers, as JSON.
type options struct {
	Link     transport.Link
	Host     netip.Addr
	Duration time.Duration
	Clients  int
	Kill     time.Duration
	Drop     bool
	Drops    int
	Seed     uint64
	// Parent is the address that a peer dials.
	Parent string
}

func main() {
	runIfPeer()
	os.Exit(run(os.Args[1:], os.Stdout, os.Stderr))
}

func run(args []string, stdout, stderr io.Writer) (status int) {
	o, err := parseArgs(args, stdout)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	}
	if err != nil {
		fmt.Fprintf(stderr, "soak: %v\nRun \"soak -h\" for usage.\n", err)
		return 2
	}
	if err := soak(context.Background(), o, stdout); err != nil {
		fmt.Fprintln(stderr, "soak: FAIL:", err)
		return 1
	}
	fmt.Fprintln(stdout, "PASS")
	return 0
}

func parseArgs(args []string, help io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("soak", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.TextVar(&o.Link, "link", transport.LinkSHM, "the `link`: shm, rdma or tcp")
	flags.TextVar(&o.Host, "host", netip.MustParseAddr("127.0.0.1"), "the local `IP` to use; for rdma, the device's")
	o.Duration, o.Clients, o.Kill = time.Minute, 4, time.Second
	flags.Func("time", "the `duration` of the run (default 1m)", units.Into(&o.Duration, units.ParseDuration))
	flags.Func("clients", "the `number` of concurrent connections from each process to each other (default 4)", units.Into(&o.Clients, units.ParseCount))
	flags.Func("kill", "the `duration` of a peer's life before it is killed (default 1s)", units.Into(&o.Kill, units.ParseDuration))
	flags.BoolVar(&o.Drop, "drop", true, "kill lanes at random")
	flags.Func("drops", "go on past -time until this `number` of lanes have been killed", units.Into(&o.Drops, units.OrZero(units.ParseCount)))
	flags.Uint64Var(&o.Seed, "seed", 1, "the seed of the sizes and the bytes")
	switch err = flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		flags.SetOutput(help)
		flags.Usage()
	case err != nil:
	case flags.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case o.Clients < 1 || o.Clients > maxClients:
		err = fmt.Errorf("-clients is %d; use 1 to %d", o.Clients, maxClients)
	case o.Duration < time.Second || o.Kill <= 0 || o.Kill > o.Duration:
		err = errors.New("use a -time of at least 1s, and a positive -kill that is no longer")
	case o.Drops > 0 && (!o.Drop || o.Link == transport.LinkTCP):
		err = errors.New("-drops needs lanes to kill; use -link shm or rdma, and leave -drop on")
	}
	o.Drop = o.Drop && o.Link != transport.LinkTCP
	return o, err
}
