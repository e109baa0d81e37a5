// Package demo is what the framework examples share: their command line, a
// certificate, and a report of the links that they ran on.
package demo

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/ringlane/ringlane/transport"
)

// An Example is a server and its client.
type Example struct {
	// Serve listens on the address, calls ready, and serves until ctx ends or
	// a client tells it to stop.
	Serve func(ctx context.Context, address string, ready func(net.Addr)) error
	// Call makes some calls, prints their results, and may stop the server.
	Call func(ctx context.Context, address string) error
}

// Main runs the example as a program.
func (e Example) Main() {
	if err := e.Run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Run runs the server, the client or both, as the arguments say.
func (e Example) Run(args []string) error {
	flags := flag.NewFlagSet(os.Args[0], flag.ExitOnError)
	listen := flags.String("listen", "", "run only the server, on this `host:port`")
	dial := flags.String("dial", "", "run only the client, against this `host:port`")
	_ = flags.Parse(args) // exits on failure
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	var err error
	switch {
	case flags.NArg() > 0 || *listen != "" && *dial != "":
		return errors.New("use -listen HOST:PORT for the server, -dial HOST:PORT for the client, or no argument for both")
	case *listen != "":
		err = e.Serve(ctx, *listen, func(a net.Addr) { fmt.Println("listening on", a) })
	case *dial != "":
		err = e.Call(ctx, *dial)
	default:
		err = e.both(ctx)
	}
	if err == nil {
		fmt.Println(Links())
	}
	return err
}

func (e Example) both(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	address, served := make(chan net.Addr, 1), make(chan error, 1)
	go func() { served <- e.Serve(ctx, "127.0.0.1:0", func(a net.Addr) { address <- a }) }()
	select {
	case err := <-served:
		return err
	case a := <-address:
		if err := e.Call(ctx, a.String()); err != nil {
			return err
		}
		cancel()
		return <-served
	}
}

// LinksFormat is the form of the line that [Links] returns.
const LinksFormat = "connection ends: shm %d, rdma %d, tcp %d"

// Links says how many connections this process has dialed or accepted on each link.
func Links() string {
	s := transport.ProcessStats()
	return fmt.Sprintf(LinksFormat, s[transport.LinkSHM].Opened, s[transport.LinkRDMA].Opened, s[transport.LinkTCP].Opened)
}
