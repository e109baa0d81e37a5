//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// Client starts processes through an agent. It is safe for concurrent use.
type Client struct {
	sender

	mu      sync.Mutex
	running map[uint64]*remote
	err     error // why the stream ended
}

// NewClient returns a client that works until reading from r fails.
func NewClient(r io.Reader, w io.Writer) *Client {
	c := &Client{sender: sender{w: w}, running: map[uint64]*remote{}}
	go func() {
		err := receive(r, c.handle)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.err = fmt.Errorf("lost the lab's agent: %w", err)
		for _, p := range c.running {
			p.err = c.err
			close(p.done)
		}
	}()
	return c
}

// Launcher returns the launcher for guest 1 or 2.
func (c *Client) Launcher(guest int) proctest.Launcher {
	return func(cmd proctest.Cmd, stdout, stderr io.Writer) (proctest.Process, error) {
		p := &remote{
			stream: stream{&c.sender, rand.Uint64(), kindStdin},
			stdout: stdout, stderr: stderr,
			started: make(chan struct{}), done: make(chan struct{}),
		}
		c.mu.Lock()
		err := c.err
		c.running[p.id] = p
		c.mu.Unlock()
		if err == nil {
			err = c.send(frame{ID: p.id, Kind: kindStart, Guest: guest, Cmd: cmd})
		}
		if err != nil {
			return nil, err
		}
		select {
		case <-p.started:
		case <-p.done:
		}
		if p.pid == 0 {
			return nil, p.Wait()
		}
		return p, nil
	}
}

func (c *Client) handle(f frame) {
	c.mu.Lock()
	p := c.running[f.ID]
	if f.Kind == kindExit {
		delete(c.running, f.ID)
	}
	c.mu.Unlock()
	switch {
	case p == nil:
	case f.Kind == kindStarted:
		p.pid = f.Pid
		close(p.started)
	case f.Kind == kindStdout:
		_, _ = p.stdout.Write(f.Data)
	case f.Kind == kindStderr:
		_, _ = p.stderr.Write(f.Data)
	case f.Kind == kindExit:
		if f.Exit != nil {
			p.err = f.Exit
		} else if f.Error != "" {
			p.err = errors.New(f.Error)
		}
		close(p.done)
	}
}

type remote struct {
	stream
	stdout, stderr io.Writer
	started, done  chan struct{}
	pid            int
	err            error
}

func (p *remote) Pid() int { return p.pid }

func (p *remote) Close() error { return p.to.send(frame{ID: p.id, Kind: kindEOF}) }

func (p *remote) Signal(sig syscall.Signal) error {
	err := p.to.send(frame{ID: p.id, Kind: kindSignal, Signal: sig})
	select {
	case <-p.done:
		return nil
	default:
		return err
	}
}

func (p *remote) Wait() error {
	<-p.done
	return p.err
}
