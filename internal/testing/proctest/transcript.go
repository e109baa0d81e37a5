//go:build linux

package proctest

import (
	"bytes"
	"sync"
)

// transcript keeps all of one output stream, and how much of it the test has consumed.
type transcript struct {
	mu    sync.Mutex
	text  []byte
	next  int
	grown chan<- struct{}
}

func (s *transcript) Write(b []byte) (int, error) {
	s.mu.Lock()
	s.text = append(s.text, b...)
	s.mu.Unlock()
	select {
	case s.grown <- struct{}{}:
	default:
	}
	return len(b), nil
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return string(s.text)
}

// find consumes lines up to the first that contains substr, and nothing if there is none.
// A last line with no newline counts once the process has ended.
func (s *transcript) find(substr string, ended bool) (string, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	end := s.next
	for line := range bytes.Lines(s.text[s.next:]) {
		end += len(line)
		line, whole := bytes.CutSuffix(line, []byte("\n"))
		if (whole || ended) && bytes.Contains(line, []byte(substr)) {
			s.next = end
			return string(line), true
		}
	}
	return "", false
}
