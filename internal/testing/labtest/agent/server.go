//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

type server struct {
	sender
	guests map[int]proctest.Launcher

	mu      sync.Mutex
	running map[uint64]*served
}

type served struct {
	proctest.Process
	// fed is closed when all input so far has been written. Each write waits for the one before
	// in a goroutine of its own, so that a process that does not read holds up nobody else.
	fed chan struct{}
}

// Serve runs a client's commands, each with the launcher of the guest that it names.
// When the stream ends, it kills what is still running.
func Serve(rw io.ReadWriter, guests map[int]proctest.Launcher) error {
	s := &server{sender: sender{w: rw}, guests: guests, running: map[uint64]*served{}}
	err := receive(rw, s.handle)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.running {
		_ = p.Signal(syscall.SIGKILL)
	}
	return err
}

func (s *server) handle(f frame) {
	s.mu.Lock()
	p := s.running[f.ID]
	s.mu.Unlock()
	switch {
	case f.Kind == kindStart:
		s.start(f)
	case p == nil:
	case f.Kind == kindSignal:
		_ = p.Signal(f.Signal)
	case f.Kind == kindStdin:
		p.feed(func() { _, _ = p.Write(f.Data) })
	case f.Kind == kindEOF:
		p.feed(func() { _ = p.Close() })
	}
}

func (p *served) feed(step func()) {
	previous, fed := p.fed, make(chan struct{})
	p.fed = fed
	go func() {
		if previous != nil {
			<-previous
		}
		step()
		close(fed)
	}()
}

func (s *server) start(f frame) {
	launch := s.guests[f.Guest]
	if launch == nil {
		s.end(f.ID, fmt.Errorf("guest %d cannot be reached from here", f.Guest))
		return
	}
	p, err := launch(f.Cmd, stream{&s.sender, f.ID, kindStdout}, stream{&s.sender, f.ID, kindStderr})
	if err != nil {
		s.end(f.ID, err)
		return
	}
	s.mu.Lock()
	s.running[f.ID] = &served{Process: p}
	s.mu.Unlock()
	_ = s.send(frame{ID: f.ID, Kind: kindStarted, Pid: p.Pid()})
	go func() { s.end(f.ID, p.Wait()) }()
}

func (s *server) end(id uint64, err error) {
	s.mu.Lock()
	delete(s.running, id)
	s.mu.Unlock()
	f := frame{ID: id, Kind: kindExit}
	if err != nil && !errors.As(err, &f.Exit) {
		f.Error = err.Error()
	}
	_ = s.send(f)
}
