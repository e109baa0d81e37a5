//go:build linux

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime/pprof"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

// serverEnv marks the server process. It prints its addresses, and then its
// CPU time for each line that it reads, until its input ends.
const serverEnv = "RPCBENCH_SERVER"

const baselineName = "net-tcp"

// A side is one of the two things compared.
type side struct {
	name   string // as bench names its links
	listen func(network, address string) (net.Listener, error)
	dial   dialFunc
	framework
}

// sides returns a test's baseline and Ringlane.
func (c *config) sides(name string) [2]side {
	t := tests[name]
	baseline := side{baselineName, net.Listen, new(net.Dialer).DialContext, t.frameworks[0]}
	if t.stockPeer {
		return [2]side{baseline, {transport.LinkTCP.String(), net.Listen, transport.DialContext, t.frameworks[1]}}
	}
	dialer := new(transport.Dialer)
	if c.link == transport.LinkTCP {
		dialer.Links = []transport.Link{transport.LinkTCP}
	}
	return [2]side{
		baseline,
		{c.link.String(), transport.Listen, func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if ours, ok := conn.(*transport.Conn); ok && ours.Link() != c.link {
				return nil, errors.Join(fmt.Errorf("connected on %v, not %v", ours.Link(), c.link), ours.Fallback(), conn.Close())
			}
			return conn, err
		}, t.frameworks[1]},
	}
}

// labelled runs f so that profiles can tell the sides apart.
func (s side) labelled(f func()) {
	pprof.Do(context.Background(), pprof.Labels("link", s.name), func(context.Context) { f() })
}

func (c *config) startProfile(process string) (stop func(), err error) {
	if c.profile == "" {
		return func() {}, nil
	}
	file, err := os.Create(c.profile + "." + process + ".prof")
	if err != nil {
		return nil, err
	}
	return func() { pprof.StopCPUProfile(); file.Close() }, pprof.StartCPUProfile(file)
}

func cpuTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // Linux always has this clock
	return time.Duration(now.Nano())
}

func serve(c *config) error {
	stopProfile, err := c.startProfile("server")
	if err != nil {
		return err
	}
	defer stopProfile()
	addresses, reply, ended := map[string]string{}, demo.Payload(c.size), make(chan error, 1)
	for _, test := range c.tests {
		for _, s := range c.sides(test) {
			l, err := s.listen("tcp", "127.0.0.1:0")
			if err != nil {
				return err
			}
			addresses[test+s.name] = l.Addr().String()
			go s.labelled(func() { ended <- s.serve(l, reply) })
		}
	}
	// A blocking read would hold a processor until the runtime took it back.
	if err := unix.SetNonblock(0, true); err != nil {
		return err
	}
	go func() {
		answers := json.NewEncoder(os.Stdout)
		err := answers.Encode(addresses)
		for questions := bufio.NewScanner(os.NewFile(0, "stdin")); err == nil && questions.Scan(); {
			err = answers.Encode(cpuTime())
		}
		ended <- err
	}()
	return <-ended
}

// A server is the client's handle on the server process.
type server struct {
	cmd       *exec.Cmd
	questions io.WriteCloser
	answers   *json.Decoder
	addresses map[string]string
}

func startServer(args []string) (*server, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	s := &server{cmd: exec.Command(self, args...)}
	s.cmd.Env, s.cmd.Stderr = append(os.Environ(), serverEnv+"=1"), os.Stderr
	if s.questions, err = s.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	answers, err := s.cmd.StdoutPipe()
	if err == nil {
		err = s.cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	s.answers = json.NewDecoder(answers)
	if err := s.answers.Decode(&s.addresses); err != nil {
		return nil, errors.Join(fmt.Errorf("the server did not start: %w", err), s.stop())
	}
	return s, nil
}

func (s *server) cpuTime() (spent time.Duration, err error) {
	if _, err = io.WriteString(s.questions, "\n"); err == nil {
		err = s.answers.Decode(&spent)
	}
	return spent, err
}

func (s *server) stop() error {
	s.questions.Close()
	return s.cmd.Wait()
}
