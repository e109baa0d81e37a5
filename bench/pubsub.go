//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/pubsub"
)

// In the pubsub tests the publisher and each subscriber are processes of their own, on the client's
// host. The client only steers them, and the server takes no part. pubsub_peer.go says what they do.

// A pubsubWork is what one of the tests asks of its processes.
type pubsubWork struct {
	echoed        bool // the subscriber publishes each message back
	idle          bool // nothing is published after the warm-up
	publisherOnly bool // the others' CPU time is left out
}

var pubsubWorks = map[string]pubsubWork{
	"pubsub-latency": {echoed: true},
	"pubsub-rate":    {},
	"pubsub-large":   {},
	"pubsub-cpu":     {publisherOnly: true},
	"pubsub-idle":    {idle: true},
}

// A pubsubSystem prepares a trial. It returns the command that runs a peer, and the peers' address.
type pubsubSystem func(*troupe) (command []string, address string, err error)

func pubsubDriver(system pubsubSystem) driver {
	return driver{
		client: func(t *trial) error { return pubsubClient(t, system) },
		server: func(v *service) error {
			v.ready <- ""
			<-v.ctx.Done()
			return nil
		},
	}
}

// pubsubDriver returns the driver of a pubsub test, if that runs on the link.
func (s spec) pubsubDriver() (driver, bool) {
	if d, ok := s.link().rival[s.Test]; ok {
		return d, true
	}
	return s.test().driver, s.Link == "shm" || s.Link == "udp"
}

// maxPubsubPeers bounds the processes of a trial.
const maxPubsubPeers = 1000

// pubsubRival returns the drivers of another project's system.
func pubsubRival(system pubsubSystem) map[string]driver {
	d := pubsubDriver(system)
	return map[string]driver{"pubsub-latency": d, "pubsub-rate": d, "pubsub-large": d}
}

// troupe is the processes of one trial.
type troupe struct {
	*trial
	dir    string // for files that last as long as the trial
	daemon *player
	peers  []*player // the publisher is the last
}

// player is a process that is steered by lines of text.
type player struct {
	cmd    *exec.Cmd
	in     io.WriteCloser
	out    *bufio.Scanner
	stderr bytes.Buffer
}

// startPlayer runs a process, which is asked to end when the context does.
func startPlayer(ctx context.Context, command ...string) (*player, error) {
	p := &player{cmd: toolCommand(ctx, command[0], command[1:]...)}
	p.cmd.Cancel = func() error { return p.cmd.Process.Signal(syscall.SIGTERM) }
	p.cmd.WaitDelay, p.cmd.Stderr = 5*time.Second, &p.stderr
	in, err1 := p.cmd.StdinPipe()
	out, err2 := p.cmd.StdoutPipe()
	if err := errors.Join(err1, err2, p.cmd.Start()); err != nil {
		return nil, err
	}
	p.in, p.out = in, bufio.NewScanner(out)
	return p, nil
}

// line returns the process's next line, or why it has ended.
func (p *player) line() (string, error) {
	if p.out.Scan() {
		return p.out.Text(), nil
	}
	err := errors.Join(io.ErrUnexpectedEOF, p.cmd.Wait())
	return "", fmt.Errorf("%s: %w: %.500q", p.cmd.Args[0], err, p.stderr.Bytes())
}

// cpuTime reads the CPU-time clock of the processes, as clock_getcpuclockid names it.
func cpuTime(players ...*player) (total time.Duration, err error) {
	for _, p := range players {
		var t unix.Timespec
		if p != nil {
			err = errors.Join(err, unix.ClockGettime(int32(^p.cmd.Process.Pid<<3|2), &t))
		}
		total += time.Duration(t.Nano())
	}
	return total, err
}

func pubsubClient(t *trial, system pubsubSystem) (err error) {
	if t.Conns > maxPubsubPeers || t.Size > pubsub.MaxMessageSize {
		return fmt.Errorf("-conns must not exceed %d for the pubsub tests, nor -size 32 MiB", maxPubsubPeers)
	}
	tr, work := &troupe{trial: t}, pubsubWorks[t.Test]
	if tr.dir, err = os.MkdirTemp("", "ringlane-bench"); err != nil {
		return err
	}
	defer os.RemoveAll(tr.dir)
	ctx, stop := context.WithCancel(t.ctx)
	defer func() {
		if err == nil { // the publisher tells the others to quit, and each clears up after itself
			tr.peers[t.Conns].in.Close()
		} else {
			stop()
		}
		for _, p := range tr.peers {
			_ = p.cmd.Wait()
		}
		if stop(); tr.daemon != nil {
			_ = tr.daemon.cmd.Cancel()
			_ = tr.daemon.cmd.Wait()
		}
	}()
	command, address, err := system(tr)
	if err != nil {
		return unavailable{err}
	}
	for i := range t.Conns + 1 {
		role, echoed := "follow", "0"
		if i == t.Conns {
			role = "lead"
		}
		if work.echoed {
			echoed = "1"
		}
		p, err := startPlayer(ctx, append(command[:len(command):len(command)], role, address, strconv.Itoa(t.Size), strconv.Itoa(t.Conns), echoed)...)
		if err != nil {
			return err
		}
		tr.peers = append(tr.peers, p)
	}
	for _, p := range tr.peers {
		if _, err := p.line(); err != nil {
			return unavailable{err}
		}
	}
	warmUp := min(t.duration/4, time.Second)
	if work.idle {
		warmUp = 0
	}
	if err := tr.perform(warmUp); err != nil {
		return err
	}
	return tr.measure(work)
}

func (tr *troupe) measure(work pubsubWork) error {
	publisher, others := tr.peers[tr.Conns], append([]*player{tr.daemon}, tr.peers[:tr.Conns]...)
	if work.publisherOnly {
		others = nil
	}
	tr.sample.Ops = 0
	publisher0, err1 := cpuTime(publisher)
	others0, err2 := cpuTime(others...)
	start := time.Now()
	if work.idle {
		tr.sleep(tr.duration)
	} else if err := tr.perform(tr.duration); err != nil {
		return err
	}
	tr.sample.Seconds = time.Since(start).Seconds()
	publisher1, err3 := cpuTime(publisher)
	others1, err4 := cpuTime(others...)
	tr.sample.ClientCPU, tr.sample.ServerCPU = (publisher1 - publisher0).Seconds(), (others1 - others0).Seconds()
	if !work.echoed {
		tr.sample.Bytes = tr.sample.Ops * float64(tr.Size)
	}
	return errors.Join(err1, err2, err3, err4)
}

// perform has the publisher send for a time, and waits until every subscriber has had every message.
func (tr *troupe) perform(duration time.Duration) error {
	publisher := tr.peers[tr.Conns]
	if _, err := fmt.Fprintln(publisher.in, int64(duration)); err != nil {
		return err
	}
	line, err := publisher.line()
	if err != nil {
		return err
	}
	s := &tr.sample
	if _, err := fmt.Sscan(line, &s.Ops, &s.P50, &s.P99, &s.P999, &s.Max); err != nil {
		return fmt.Errorf("the publisher said %q: %w", line, err)
	}
	for _, p := range tr.peers[:tr.Conns] {
		if line, err := p.line(); err != nil {
			return err
		} else if line != strconv.FormatFloat(s.Ops, 'f', 0, 64) {
			return fmt.Errorf("a subscriber got %s of %.0f messages", line, s.Ops)
		}
	}
	return nil
}
