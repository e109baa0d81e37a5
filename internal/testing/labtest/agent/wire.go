//go:build linux

// Package agent starts processes in the lab's guests from outside them.
//
// Any number of processes share one byte stream, as lines of JSON. A serial port has no
// connections, so one client simply follows another on it: a line that its writer never finished
// is dropped, and so are frames about processes that the reader does not know.
package agent

import (
	"bufio"
	"encoding/json"
	"io"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// Version changes whenever a running agent can no longer serve a new client.
const Version = 1

// Socket is where each guest's agent serves that guest's own programs.
const Socket = "/run/lab/agent.sock"

type kind string

const (
	// From the client.
	kindStart  kind = "start"
	kindStdin  kind = "stdin"
	kindEOF    kind = "eof"
	kindSignal kind = "signal"
	// From the server. A process that cannot start gets kindExit alone.
	kindStarted kind = "started"
	kindStdout  kind = "stdout"
	kindStderr  kind = "stderr"
	kindExit    kind = "exit"
)

type frame struct {
	ID     uint64
	Kind   kind
	Guest  int                 `json:",omitzero"`
	Cmd    proctest.Cmd        `json:",omitzero"`
	Data   []byte              `json:",omitzero"`
	Pid    int                 `json:",omitzero"`
	Signal syscall.Signal      `json:",omitzero"`
	Exit   *proctest.ExitError `json:",omitzero"`
	Error  string              `json:",omitzero"`
}

type sender struct {
	mu sync.Mutex
	w  io.Writer
}

func (s *sender) send(f frame) error {
	b, err := json.Marshal(f)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// The leading newline ends whatever a killed writer left unfinished.
	_, err = s.w.Write(append(append([]byte{'\n'}, b...), '\n'))
	return err
}

// stream sends what is written to it as frames of one kind.
type stream struct {
	to   *sender
	id   uint64
	kind kind
}

func (s stream) Write(b []byte) (int, error) {
	if err := s.to.send(frame{ID: s.id, Kind: s.kind, Data: b}); err != nil {
		return 0, err
	}
	return len(b), nil
}

func receive(r io.Reader, handle func(frame)) error {
	lines := bufio.NewReaderSize(r, 64<<10)
	for {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return err
		}
		var f frame
		if json.Unmarshal(line, &f) == nil {
			handle(f)
		}
	}
}
