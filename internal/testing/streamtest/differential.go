//go:build linux

package streamtest

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/transport"
)

// Seeded random programs give the same bytes and classes of error as on package net. Run on
// package net itself, this shows that the programs do not depend on timing.
func testDifferential(t *testing.T, l Link) {
	control := Loopback(Net)
	seen := map[string]bool{}
	seeds := Scale(60, 10, 3000)
	if labtest.In() {
		seeds = min(seeds, 300) // each takes half a second there
	}
	for seed := range uint64(seeds) {
		// A subtest for each seed keeps its connections from being held for the whole run.
		if !t.Run(fmt.Sprint(seed), func(t *testing.T) { compare(t, control, l, newProgram(seed), seen) }) {
			return
		}
	}
	for _, class := range []string{"ok", "EOF", "timeout", "closed", "EPIPE", "ECONNRESET"} {
		if !seen[class] {
			t.Errorf("no program had the outcome %s", class)
		}
	}
}

// compare runs a program on both links, and adds the classes of its outcomes to seen.
func compare(t *testing.T, control, l Link, program []step, seen map[string]bool) {
	want, got := execute(t, control, program), execute(t, l, program)
	for i := range program {
		if seen[want[i].class] = true; got[i] == want[i] {
			continue
		}
		var trace strings.Builder
		for j, s := range program[:i+1] {
			fmt.Fprintf(&trace, "%v = %v\n", s, got[j])
		}
		t.Fatalf("\n%sbut package net gives %v", &trace, want[i])
	}
}

type outcome struct {
	n     int
	hash  uint64
	class string
}

func classify(err error) string {
	_, wrapped := err.(*net.OpError) //nolint:errorlint // callers assert the outermost type
	switch {
	case err == nil:
		return "ok"
	case err == io.EOF:
		return "EOF"
	case !wrapped:
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "timeout"
	case errors.Is(err, net.ErrClosed):
		return "closed"
	case errors.Is(err, syscall.EPIPE):
		return "EPIPE"
	case errors.Is(err, syscall.ECONNRESET):
		return "ECONNRESET"
	case errors.Is(err, syscall.ENOTCONN):
		return "ok" // only TCP refuses to shut down a connection that is over
	}
	return err.Error()
}

// An actor runs one end's steps.
type actor struct {
	Conn
	source       *pattern
	readDeadline time.Time
	wasReset     bool
}

func execute(t *testing.T, l Link, program []step) (outcomes []outcome) {
	t.Helper()
	a, b := l.Pair(t)
	actors := [2]*actor{{Conn: a, source: newPattern(1)}, {Conn: b, source: newPattern(2)}}
	for _, s := range program {
		actor := actors[s.end]
		moved, err := actor.perform(t, s)
		result := outcome{len(moved), xxhash.Sum64(moved), classify(err)}
		// TCP reports a reset once, and then EOF or EPIPE. The rings go on reporting it.
		if actor.wasReset && (result.class == "EOF" || result.class == "EPIPE") {
			result.class = "ECONNRESET"
		}
		actor.wasReset = actor.wasReset || result.class == "ECONNRESET"
		outcomes = append(outcomes, result)
	}
	return outcomes
}

// perform returns the bytes that the step moved. On package net, loans are plain reads and writes.
func (a *actor) perform(t *testing.T, s step) ([]byte, error) {
	var r io.Reader = a.Conn
	var w io.Writer = a.Conn
	if c, ok := a.Conn.(*transport.Conn); ok && (s.op == opPeek || s.op == opCommit) {
		r, w = peeker{c}, reserver{c}
	}
	switch s.op {
	case opWrite, opCommit:
		b := a.source.next(s.n)
		n, err := w.Write(b)
		return b[:n], err
	case opFlood:
		return nil, Flood(w)
	case opStarve:
		defer a.useReadDeadline(t, time.Now().Add(100*time.Microsecond))()
		fallthrough
	case opRead, opPeek:
		return readFull(r, s.n)
	case opSettle:
		defer a.useReadDeadline(t, time.Time{})()
		Eventually(t, "bytes to arrive", func() bool { return a.has(t, s.n) })
		return nil, nil
	case opSettleEnd:
		// Package net needs no such step: over loopback the end arrives within CloseWrite.
		if c, ok := a.Conn.(*transport.Conn); ok {
			defer a.useReadDeadline(t, time.Time{})()
			_, err := c.Peek(s.n + 1)
			WantEOF(t, err)
			discard(t, c, 0)
		}
		return nil, nil
	case opExpireRead:
		a.readDeadline = longAgo
		return nil, a.SetReadDeadline(longAgo)
	case opExpireWrite:
		return nil, a.SetWriteDeadline(longAgo)
	case opRenew:
		a.readDeadline = time.Time{}
		return nil, a.SetDeadline(time.Time{})
	case opNoLinger:
		return nil, a.SetLinger(0)
	case opLinger:
		return nil, a.SetLinger(-1)
	case opCloseRead:
		return nil, a.CloseRead()
	case opCloseWrite:
		return nil, a.CloseWrite()
	}
	return nil, a.Close()
}

// readFull is io.ReadFull with the reader's own error.
func readFull(r io.Reader, size int) (b []byte, err error) {
	b = make([]byte, 0, size)
	for len(b) < size && err == nil {
		var n int
		n, err = r.Read(b[len(b):size])
		b = b[:len(b)+n]
	}
	return b, err
}

func (a *actor) useReadDeadline(t *testing.T, deadline time.Time) (restore func()) {
	Must(t, a.SetReadDeadline(deadline))
	return func() { Must(t, a.SetReadDeadline(a.readDeadline)) }
}

// has reports whether n bytes have arrived, and consumes none.
func (a *actor) has(t *testing.T, n int) bool {
	if c, ok := a.Conn.(*transport.Conn); ok {
		lent, _ := c.Peek(n)
		_, _ = c.Discard(0)
		return len(lent) == n
	}
	raw, err := a.Conn.(*net.TCPConn).SyscallConn()
	Must(t, err)
	var queued int
	Must(t, raw.Control(func(fd uintptr) { queued, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) }))
	return queued >= n
}
