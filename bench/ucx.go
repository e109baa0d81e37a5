//go:build linux

package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ringlane/ringlane/bench/internal/results"
)

// The ucx link runs UCX's own benchmark, whose two ends inherit the pinning of ours. Which of UCX's
// interfaces is fastest depends on the work and the machine, so a sample is the best of several.
var ucxDrivers = map[string]driver{
	"latency":  ucxDriver("tag_lat", "ucp_am_lat"),
	"rate":     ucxDriver("tag_bw", "ucp_am_bw"),
	"messages": ucxDriver("tag_bw", "ucp_am_bw"),
	"bulk":     ucxDriver("tag_bw", "ucp_am_bw", "stream_bw"),
	"read":     ucxDriver("ucp_get"),
	"write":    ucxDriver("ucp_put_bw"),
}

// ucxVersion asks the ucx_info that was installed with ucx_perftest.
func ucxVersion() string {
	perftest, _ := exec.LookPath("ucx_perftest")
	out, _ := exec.Command(filepath.Join(filepath.Dir(perftest), "ucx_info"), "-v").Output()
	return "UCX " + cmp.Or(regexp.MustCompile(`\d+\.\d+\.\d+`).FindString(string(out)), "of an unknown version")
}

func ucxCommand(ctx context.Context, args ...string) *exec.Cmd {
	cmd := toolCommand(ctx, "stdbuf", append([]string{"-oL", "ucx_perftest"}, args...)...)
	cmd.Env = append(cmd.Environ(), "UCX_TLS=sm,self")
	return cmd
}

func ucxDriver(tests ...string) driver {
	client := func(t *trial) error {
		ports := strings.Fields(t.address)
		if len(ports) != len(tests) {
			return fmt.Errorf("the server gave the ports %q", t.address)
		}
		for i, test := range tests {
			s, err := runUCX(t, test, ports[i])
			if err != nil {
				return err
			}
			if i == 0 || s.Ops/s.Seconds > t.sample.Ops/t.sample.Seconds {
				t.sample = s
			}
		}
		return nil
	}
	// A server runs one test and exits, so each test gets its own. They sleep until their turn.
	server := func(v *service) error {
		var ports []string
		var servers sync.WaitGroup
		defer servers.Wait()
		for range tests {
			port, wait, err := startUCXServer(v)
			if err != nil {
				v.cancel(err)
				return err
			}
			ports = append(ports, port)
			servers.Go(func() {
				if err := wait(); err != nil {
					v.cancel(err)
				}
			})
		}
		v.ready <- strings.Join(ports, " ")
		return nil
	}
	return driver{client, server}
}

// startUCXServer returns once ucx_perftest is listening.
func startUCXServer(v *service) (port string, wait func() error, err error) {
	address, err := v.freeAddress()
	if err := cmp.Or(err, needProgram("ucx_perftest", "ucx-utils")); err != nil {
		return "", nil, err
	}
	port = strconv.Itoa(int(address.Port()))
	cmd := ucxCommand(v.ctx, "-p", port)
	out, err := cmd.StdoutPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		return "", nil, err
	}
	if line, _ := bufio.NewReader(out).ReadString('\n'); !strings.HasPrefix(line, "Waiting for connection") {
		return "", nil, errors.Join(fmt.Errorf("ucx_perftest did not listen: %q", line), cmd.Process.Kill(), cmd.Wait())
	}
	return port, func() error {
		_, _ = io.Copy(io.Discard, out)
		return cmd.Wait()
	}, nil
}

func runUCX(t *trial, test, port string) (results.Sample, error) {
	// ucx_perftest runs for a count, not a time, so the count comes from a rough cost.
	legs, cost := 1, 100*time.Nanosecond+time.Duration(t.Size/8)
	if t.Test == "latency" {
		legs, cost = 2, 6*cost
	}
	n := max(int(t.duration/cost), 10)
	out, err := ucxCommand(t.ctx, "127.0.0.1", "-p", port, "-t", test, "-s", strconv.Itoa(t.Size),
		"-n", strconv.Itoa(n), "-w", strconv.Itoa(n/8+1), "-f", "-v").CombinedOutput()
	if err != nil {
		return results.Sample{}, fmt.Errorf("ucx_perftest: %w: %s", err, out)
	}
	median, rate, err := parseUCX(string(out))
	// Its latency test counts each direction as a message.
	s := results.Sample{Ops: float64(n), Seconds: float64(n*legs) / rate, Via: test}
	if legs == 2 {
		s.P50 = 2 * median
	} else {
		s.Bytes = float64(n) * float64(t.Size)
	}
	return s, err
}

// parseUCX reads the median latency in nanoseconds and the overall message rate from the last line.
func parseUCX(out string) (median, rate float64, err error) {
	out = strings.TrimSpace(out)
	if f := strings.Split(out[strings.LastIndexByte(out, '\n')+1:], ","); len(f) == 8 {
		micros, err1 := strconv.ParseFloat(f[1], 64)
		rate, err2 := strconv.ParseFloat(f[7], 64)
		if err1 == nil && err2 == nil && rate > 0 {
			return 1000 * micros, rate, nil
		}
	}
	return 0, 0, fmt.Errorf("cannot read ucx_perftest's output: %q", out)
}
