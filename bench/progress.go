//go:build linux

package main

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// progress goes to standard error: one changing line on a terminal, and a line per round elsewhere.
type progress struct {
	quiet, terminal  bool
	contests, rounds int
	step             int
}

func newProgress(quiet bool, contests, rounds int) progress {
	_, err := unix.IoctlGetTermios(unix.Stderr, unix.TCGETS)
	return progress{quiet: quiet, terminal: err == nil && !quiet, contests: contests, rounds: rounds, step: -1}
}

func (p *progress) show(contest, round int, s spec) {
	step := contest*p.rounds + round
	line := fmt.Sprintf("%3d%%  %v, round %d of %d", 100*step/(p.contests*p.rounds), s.Case, round+1, p.rounds)
	if p.terminal {
		fmt.Fprintf(os.Stderr, "\r\x1b[K%s: %s", line, s.Link)
	} else if !p.quiet && step != p.step {
		fmt.Fprintln(os.Stderr, line)
	}
	p.step = step
}

func (p *progress) clear() {
	if p.terminal {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
