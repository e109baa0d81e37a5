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
	"strconv"
	"strings"
	"time"
)

// The ucx link runs UCX's own benchmark, whose two ends inherit the pinning of ours.
var ucxDrivers = map[string]driver{
	"latency":  {ucxClient("tag_lat"), ucxServer},
	"rate":     {ucxClient("tag_bw"), ucxServer},
	"messages": {ucxClient("tag_bw"), ucxServer},
	"bulk":     {ucxClient("stream_bw"), ucxServer},
}

func ucxCommand(ctx context.Context, args ...string) *exec.Cmd {
	cmd := toolCommand(ctx, "stdbuf", append([]string{"-oL", "ucx_perftest"}, args...)...)
	cmd.Env = append(cmd.Environ(), "UCX_TLS=sm,self")
	return cmd
}

func ucxServer(v *service) error {
	address, err := v.freeAddress()
	if err := cmp.Or(err, needProgram("ucx_perftest", "ucx-utils")); err != nil {
		return err
	}
	port := strconv.Itoa(int(address.Port()))
	cmd := ucxCommand(v.ctx, "-p", port)
	out, err := cmd.StdoutPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		return err
	}
	line, _ := bufio.NewReader(out).ReadString('\n')
	if strings.HasPrefix(line, "Waiting for connection") {
		v.ready <- port
	} else {
		v.cancel(fmt.Errorf("ucx_perftest did not listen: %q", line))
	}
	_, _ = io.Copy(io.Discard, out)
	return cmd.Wait()
}

func ucxClient(test string) func(*trial) error {
	return func(t *trial) error {
		// ucx_perftest runs for a count, not a time, so the count comes from a rough cost.
		legs, cost := 1, 100*time.Nanosecond+time.Duration(t.Size/8)
		if test == "tag_lat" {
			legs, cost = 2, 6*cost
		}
		n := max(int(t.duration/cost), 10)
		out, err := ucxCommand(t.ctx, "127.0.0.1", "-p", t.address, "-t", test, "-s", strconv.Itoa(t.Size),
			"-n", strconv.Itoa(n), "-w", strconv.Itoa(n/8+1), "-f", "-v").CombinedOutput()
		if err != nil {
			return fmt.Errorf("ucx_perftest: %w: %s", err, out)
		}
		median, rate, err := parseUCX(string(out))
		if err != nil {
			return err
		}
		// Its latency test counts each direction as a message.
		t.sample.Ops, t.sample.Seconds = float64(n), float64(n*legs)/rate
		if legs == 2 {
			t.sample.P50 = 2 * median
		} else {
			t.sample.Bytes = float64(n) * float64(t.Size)
		}
		return nil
	}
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
