//go:build linux

package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// The perftest link is raw RDMA writes, and the rsockets link is librdmacm's stream. Both run
// their project's own benchmark for as many operations as the rdma link has just made.
var (
	perftestDrivers = map[string]driver{
		"latency": rdmaTool{"ib_write_lat", "perftest", "-R -F --output=latency -s SIZE -n COUNT -p PORT", "", "HOST", halfTrip}.driver(),
		"bulk":    rdmaTool{"ib_write_bw", "perftest", "-R -F --output=bandwidth -s SIZE -n COUNT -p PORT", "", "HOST", mebibytes}.driver(),
		"read":    rdmaTool{"ib_read_bw", "perftest", "-R -F --output=bandwidth -s SIZE -t DEPTH -n COUNT -p PORT", "", "HOST", mebibytes}.driver(),
		"write":   rdmaTool{"ib_write_bw", "perftest", "-R -F --output=bandwidth -s SIZE -t DEPTH -n COUNT -p PORT", "", "HOST", mebibytes}.driver(),
	}
	rsocketsDrivers = map[string]driver{
		"latency": rdmaTool{"rstream", "rdmacm-utils", "-S SIZE -C 1 -I COUNT -p PORT", "-b HOST", "-s HOST", halfTrip}.driver(),
		"bulk":    rdmaTool{"rstream", "rdmacm-utils", "-S SIZE -C COUNT -I 1 -p PORT", "-b HOST", "-s HOST", microseconds}.driver(),
	}
)

// perftest connects twice, and does not wait for its server to listen again.
var errTooEarly = errors.New("its server refused the connection")

const toolTries = 10

type rdmaTool struct {
	program, debianPackage       string
	args, serverArgs, clientArgs string
	// seconds turns the last figure that the tool prints into the time of one operation.
	seconds func(figure float64, size int) float64
}

func halfTrip(micros float64, _ int) float64        { return 2 * micros / 1e6 }
func microseconds(micros float64, _ int) float64    { return micros / 1e6 }
func mebibytes(perSecond float64, size int) float64 { return float64(size) / (perSecond * (1 << 20)) }

func (r rdmaTool) driver() driver { return driver{r.client, r.server} }

func (r rdmaTool) arguments(s spec, own, address string) []string {
	host, port, _ := net.SplitHostPort(address)
	args := strings.Fields(r.args + " " + own)
	for i, arg := range args {
		args[i] = cmp.Or(map[string]string{"SIZE": strconv.Itoa(s.Size), "COUNT": strconv.Itoa(s.Count), "DEPTH": strconv.Itoa(s.Conns), "HOST": host, "PORT": port}[arg], arg)
	}
	return args
}

func (r rdmaTool) server(v *service) error {
	address, err := v.freeAddress()
	if err := cmp.Or(err, needProgram(r.program, r.debianPackage), needProgram("rdma", "iproute2")); err != nil {
		return err
	}
	var out bytes.Buffer
	cmd := toolCommand(v.ctx, r.program, r.arguments(v.spec, r.serverArgs, address.String())...)
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := cmd.Start(); err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	// Neither tool says when it listens, so ask the kernel.
	poll := time.NewTicker(20 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(helloLimit); ; {
		select {
		case err := <-ended:
			if err != nil {
				return fmt.Errorf("%s: %w: %s", r.program, err, bytes.TrimSpace(out.Bytes()))
			}
			return nil
		case <-poll.C:
			if rdmaListens(address.Port()) {
				poll.Stop()
				v.ready <- address.String()
			} else if time.Now().After(deadline) {
				v.cancel(errors.New(r.program + " did not listen"))
			}
		}
	}
}

func rdmaListens(port uint16) bool {
	ids, _ := exec.Command("rdma", "resource", "show", "cm_id", "state", "LISTEN").Output()
	return bytes.Contains(ids, fmt.Appendf(nil, ":%d ", port))
}

func (r rdmaTool) client(t *trial) error {
	if err := needProgram(r.program, r.debianPackage); err != nil {
		return unavailable{err}
	}
	if ap, err := netip.ParseAddrPort(t.address); err != nil || ap.Port() == 0 {
		return fmt.Errorf("the server gave the address %q", t.address)
	}
	out, err := toolCommand(t.ctx, r.program, r.arguments(t.spec, r.clientArgs, t.address)...).CombinedOutput()
	text := strings.TrimSpace(string(out))
	if err != nil && strings.Contains(text, "RDMA_CM_EVENT_REJECTED") {
		err = errTooEarly
	}
	figure, parseErr := strconv.ParseFloat(text[strings.LastIndexAny(text, " \t\n")+1:], 64)
	if err != nil || parseErr != nil || !(figure > 0) {
		return fmt.Errorf("%s gave no figure: %w: %s", r.program, cmp.Or(err, parseErr, strconv.ErrRange), text)
	}
	t.sample.Ops, t.sample.Seconds = float64(t.Count), float64(t.Count)*r.seconds(figure, t.Size)
	if t.Test == "bulk" || t.test().blocks {
		t.sample.Bytes = t.sample.Ops * float64(t.Size)
	}
	return nil
}
