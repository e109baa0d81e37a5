//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/bench/internal/results"
)

// client runs contests against one server.
type client struct {
	*config
	server   *control
	run      results.Run
	progress progress
	works    map[string]bool // by link, once it has been tried
}

func runClient(ctx context.Context, cfg *config) error {
	contests, err := cfg.plan()
	if err != nil {
		return usageError{err}
	}
	load := hostLoad()
	if load.Busy() && !cfg.quiet {
		fmt.Fprintln(os.Stderr, load.Describe("host"))
	}
	var address string
	if cfg.command == "client" {
		address = withPort(cfg.operands[0])
	} else {
		var stop func()
		if address, stop, err = startServer(cfg.serverCPUs); err != nil {
			return err
		}
		defer stop()
	}
	conn, err := (&net.Dialer{Timeout: helloLimit}).DialContext(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("%w (is bench server running there?)", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	c := &client{config: cfg, server: newControl(conn), works: map[string]bool{}}
	hello, err := c.server.call(request{Op: opHello}, helloLimit)
	if err != nil {
		return err
	}
	c.run = results.Run{
		Version: results.Version, Label: cfg.label, Started: time.Now().UTC().Truncate(time.Second),
		Command: cfg.commandLine(), Client: thisMachine(), Server: hello.Machine,
		ClientLoad: load, ServerLoad: hello.Load,
	}
	c.progress = newProgress(cfg.quiet, len(contests), cfg.rounds)
	for i := 0; i < len(contests) && err == nil; i++ {
		err = c.contest(ctx, i, contests[i])
	}
	c.progress.clear()
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	if c.run.Results == nil {
		return errors.Join(err, errors.New(strings.Join(append([]string{"nothing was measured"}, c.run.Notes...), "\n")))
	}
	if err != nil { // keep what was finished
		c.run.Notes = append(c.run.Notes, "Incomplete: "+err.Error())
	}
	return errors.Join(err, cfg.outputs.write(&c.run))
}

// startServer runs this program again as a server on loopback, which ends when this process does.
func startServer(cpus string) (address string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	cmd := exec.Command(self, "server", "-child", "-cpu="+cpus, "127.0.0.1:0")
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // an interrupt is the client's to handle
	stdin, err1 := cmd.StdinPipe()
	stdout, err2 := cmd.StdoutPipe()
	if err := errors.Join(err1, err2, cmd.Start()); err != nil {
		return "", nil, fmt.Errorf("start the server: %w", err)
	}
	stop = func() {
		stdin.Close()
		_ = cmd.Wait()
	}
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	address, ok := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
	if !ok {
		stop()
		return "", nil, errors.New("the server did not start")
	}
	return address, stop, nil
}

// contest takes a sample of each link in turn, round after round, so that a change in the
// machine's speed falls on all of them. Each round starts with another link.
func (c *client) contest(ctx context.Context, index int, con contest) error {
	rows := make([]results.Result, len(con.specs))
	for round := range c.rounds {
		for turn := range con.specs {
			i := (round + turn) % len(con.specs)
			s := con.specs[i]
			if round > 0 && rows[i].Samples == nil {
				continue
			}
			if works, tried := c.works[s.Link]; tried && !works {
				continue
			}
			if l := s.link(); l.rival != nil && l.rdma {
				s.Count = countFor(rows)
			}
			c.progress.show(index, round, s)
			sample, err := c.trial(ctx, s, con.duration)
			for tries := 1; errors.Is(err, errTooEarly) && tries < toolTries; tries++ {
				sample, err = c.trial(ctx, s, con.duration)
			}
			if errors.As(err, &unavailable{}) && round == 0 && c.links == nil && s.Link != c.baseline && ctx.Err() == nil {
				c.leaveOut(s, err)
				continue
			} else if err != nil {
				return fmt.Errorf("%v on %s: %w", s.Case, s.Link, err)
			}
			c.noteFirstUse(s.link())
			rows[i] = results.Result{Case: s.Case, Link: s.Link, Baseline: con.baseline, Samples: append(rows[i].Samples, sample)}
		}
	}
	c.run.Results = append(c.run.Results, slices.DeleteFunc(rows, func(r results.Result) bool { return r.Samples == nil })...)
	return nil
}

// countFor returns how many operations the rdma link made in its last sample, if it has one.
func countFor(rows []results.Result) int {
	for _, r := range rows {
		if r.Link == "rdma" {
			return min(max(int(r.Samples[len(r.Samples)-1].Ops), 10), maxCount)
		}
	}
	return 1000
}

// leaveOut drops a link that the user did not name: from this contest if it has worked before or
// met a limit of size or number, and otherwise from the run.
func (c *client) leaveOut(s spec, why error) {
	what := fmt.Sprintf("%v on %s", s.Case, s.Link)
	if !c.works[s.Link] && (s.Conns == 1 || errors.As(why, &refusal{})) && !errors.Is(why, syscall.EMSGSIZE) {
		what, c.works[s.Link] = s.Link, false
	}
	c.run.Notes = append(c.run.Notes, fmt.Sprintf("Left out %s: %v", what, why))
}

func (c *client) noteFirstUse(l link) {
	const note = "This host has a software RDMA device; its figures say nothing about RDMA hardware."
	if l.rdma && !c.works[l.name] && hasSoftwareRDMA() && !slices.Contains(c.run.Notes, note) {
		c.run.Notes = append(c.run.Notes, note)
	}
	if l.rival != nil && !c.works[l.name] && l.name != c.baseline {
		c.run.Rivals = append(c.run.Rivals, l.name)
	}
	if version := c.versionOf(l); version != "" {
		if c.run.Peers == nil {
			c.run.Peers = map[string]string{}
		}
		c.run.Peers[l.name] = version
	}
	c.works[l.name] = true
}

// versionOf returns the version of a link that is another program, unless it has run before.
func (c *client) versionOf(l link) string {
	switch {
	case c.works[l.name]:
	case l.name == otherLink:
		return buildVersion(c.other)
	case l.version != nil:
		return l.version()
	}
	return ""
}
