//go:build linux

// Command rpcbench measures net/http and gRPC between two processes, over
// package net and over Ringlane in alternation, and prints the median ratios.
// The tests direct, direct-stream and direct-stock compare grpcdirect with
// grpc-go: unary calls, streamed messages, and unary calls to a stock server.
// The test decode-only compares grpc-go's stream with merely decoding its messages from memory.
//
//	go run ./rpcbench
//	go run ./rpcbench -tests grpc -callers 32 -time 2s
//	go run ./rpcbench -tests direct -callers 1 -size 1048576
//	go run ./rpcbench -pace 100 -callers 1 -time 3s
//	go run ./rpcbench -one-core
//	go run ./rpcbench -procs 1 -json after.json
//
// `bench compare` reads the JSON.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport"
)

type config struct {
	tests         []string
	callers       []int
	size, pace    int
	rounds, procs int
	duration      time.Duration
	oneCore       bool
	link          transport.Link
	json, profile string
	serverGroup   string
}

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "rpcbench:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) error {
	c, err := parse(args)
	if err != nil {
		return err
	}
	if c.oneCore && runtime.NumCPU() > 1 {
		return restartOnOneCore()
	}
	runtime.GOMAXPROCS(c.procs)
	if os.Getenv(serverEnv) != "" {
		if c.serverGroup != "" {
			if err := os.WriteFile(filepath.Join(c.serverGroup, "cgroup.procs"), []byte("0"), 0); err != nil { // 0 is the writer
				return fmt.Errorf("-server-group: %w (name a control group that this user may join)", err)
			}
		}
		return serve(c)
	}
	return measure(c, args, out)
}

func parse(args []string) (*config, error) {
	c := &config{}
	flags := flag.NewFlagSet("rpcbench", flag.ExitOnError)
	names := flags.String("tests", allTests, "the tests to run")
	callers := flags.String("callers", "1,32", "the numbers of concurrent callers")
	flags.IntVar(&c.size, "size", 64, "`bytes` in each reply")
	flags.IntVar(&c.pace, "pace", 0, "`requests` a second from all callers together; 0 is flat out")
	flags.IntVar(&c.rounds, "rounds", 5, "trials of each case on each side")
	flags.DurationVar(&c.duration, "time", 400*time.Millisecond, "length of a trial")
	flags.BoolVar(&c.oneCore, "one-core", false, "run both processes on one core")
	flags.IntVar(&c.procs, "procs", 0, "GOMAXPROCS of both processes; 0 is Go's default")
	flags.StringVar(&c.serverGroup, "server-group", "", "the `directory` of a control group for the server; by default it shares the client's")
	flags.TextVar(&c.link, "link", transport.LinkSHM, "the `link` to compare with package net: shm, or tcp for the fallback")
	flags.StringVar(&c.json, "json", "", "save every sample to this `file`")
	flags.StringVar(&c.profile, "cpuprofile", "", "write `prefix`.client.prof and prefix.server.prof, with samples labelled by link")
	_ = flags.Parse(args) // exits on failure

	var errs []error
	within := func(name string, n, least, most int) {
		if n < least || n > most {
			errs = append(errs, fmt.Errorf("-%s %d: use %d to %d", name, n, least, most))
		}
	}
	seen := map[string]bool{}
	for name := range strings.SplitSeq(*names, ",") {
		if name = strings.ToLower(strings.TrimSpace(name)); tests[name].batch == 0 {
			errs = append(errs, fmt.Errorf("-tests %q: use %s", name, strings.ReplaceAll(allTests, ",", ", ")))
		} else if !seen[name] {
			seen[name], c.tests = true, append(c.tests, name)
		}
	}
	for text := range strings.SplitSeq(*callers, ",") {
		n, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil {
			errs = append(errs, fmt.Errorf("-callers %q: list whole numbers, such as 1,32", text))
		} else if within("callers", n, 1, 10000); !seen[strconv.Itoa(n)] {
			seen[strconv.Itoa(n)], c.callers = true, append(c.callers, n)
		}
	}
	within("size", c.size, 1, maxSize)
	within("pace", c.pace, 0, 1e7)
	within("rounds", c.rounds, 1, 1000)
	within("procs", c.procs, 0, 1024)
	if c.duration <= 0 || c.duration > 10*time.Minute {
		errs = append(errs, fmt.Errorf("-time %v: use a positive duration of up to 10m", c.duration))
	}
	if c.link == transport.LinkRDMA {
		errs = append(errs, errors.New("-link rdma: both processes run on this host; use shm or tcp"))
	}
	if flags.NArg() > 0 {
		errs = append(errs, fmt.Errorf("unexpected argument %q: see -help", flags.Arg(0)))
	}
	return c, errors.Join(errs...)
}

// restartOnOneCore executes this program again, since the Go runtime counts
// its cores only when it starts. The server inherits the core.
func restartOnOneCore() error {
	runtime.LockOSThread()
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return err
	}
	for core := 0; one.Count() == 0; core++ {
		if allowed.IsSet(core) {
			one.Set(core)
		}
	}
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		return err
	}
	return unix.Exec("/proc/self/exe", os.Args, os.Environ())
}
