//go:build linux

package streamtest

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
)

// Patience is how long anything may take before it counts as hung.
var Patience = Scale(time.Minute, 2*time.Minute, 15*time.Minute)

var longAgo = time.Unix(1, 0)

// Scale returns how much to do: on a host, in the lab's slow emulation, or in a long run.
func Scale[T any](host, lab, long T) T {
	switch {
	case labtest.Long():
		return long
	case labtest.In():
		return lab
	}
	return host
}

// Must stops the test at an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Keep closes c when the test ends. If c is still held after [Patience], it fails the test and
// closes c then, which ends a call that hangs.
func Keep[T io.Closer](t testing.TB, c T) T {
	fired := make(chan struct{})
	watchdog := time.AfterFunc(Patience, func() {
		defer close(fired)
		t.Errorf("hung for %v", Patience)
		dumpGoroutines()
		_ = c.Close()
	})
	t.Cleanup(func() {
		if !watchdog.Stop() {
			<-fired
		}
		_ = c.Close()
	})
	return c
}

var dumpGoroutines = sync.OnceFunc(func() { _ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1) })

// A Call is a function running in the background.
type Call chan error

// Go starts a call.
func Go(f func() error) Call {
	c := make(Call, 1)
	go func() { c <- f() }()
	return c
}

// GoRead starts a read of one byte.
func GoRead(r io.Reader) Call { return Go(func() error { return ReadError(r) }) }

// Wait returns the call's result.
func (c Call) Wait(t testing.TB) error {
	t.Helper()
	select {
	case err := <-c:
		return err
	case <-time.After(Patience):
		dumpGoroutines()
		t.Fatalf("a call is still blocked after %v", Patience)
		return nil
	}
}

// Blocks fails the test if the call returns within a moment.
func (c Call) Blocks(t testing.TB) {
	t.Helper()
	select {
	case err := <-c:
		t.Fatalf("a call returned (error: %v), want it to wait", err)
	case <-time.After(5 * time.Millisecond):
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s", Patience, what)
		}
	}
}

// AtBest fails the test unless one of several measurements is within the limit. Load on the machine
// can spoil those of a few seconds, but a fault spoils them all.
func AtBest(t testing.TB, what string, limit time.Duration, measure func() time.Duration) {
	t.Helper()
	var all []time.Duration
	for start := time.Now(); len(all) < 5 || time.Since(start) < 20*time.Second; {
		took := measure()
		if all = append(all, took); took <= limit {
			t.Logf("%s: %v", what, took)
			return
		}
	}
	t.Errorf("%s: %v, want at most %v", what, all, limit)
}

// ReadError returns the error of reading one byte.
func ReadError(r io.Reader) error {
	_, err := r.Read(make([]byte, 1))
	return err
}

func writeError(w io.Writer) error {
	_, err := w.Write([]byte{0})
	return err
}

// Flood writes until that fails.
func Flood(w io.Writer) error {
	_, err := CopyPattern(w, 0, endless, 64<<10)
	return err
}

// WantOpError checks that err is a [*net.OpError] of the operation, around the cause.
func WantOpError(t testing.TB, err error, op string, cause error) {
	t.Helper()
	opErr, ok := err.(*net.OpError) //nolint:errorlint // callers assert the outermost type
	if !ok || opErr.Op != op || !errors.Is(err, cause) {
		t.Fatalf("got %T %q, want a *net.OpError of %q around %q", err, err, op, cause)
	}
}

// WantTimeout checks that err is the operation's deadline error.
func WantTimeout(t testing.TB, err error, op string) {
	t.Helper()
	WantOpError(t, err, op, os.ErrDeadlineExceeded)
	if !os.IsTimeout(err) {
		t.Fatalf("%q is not a timeout", err)
	}
}

// WantEOF checks that err is io.EOF itself.
func WantEOF(t testing.TB, err error) {
	t.Helper()
	if err != io.EOF {
		t.Fatalf("got %T %q, want a bare io.EOF", err, err)
	}
}

// WantAny checks that err matches one of the causes.
func WantAny(t testing.TB, err error, causes ...error) {
	t.Helper()
	for _, cause := range causes {
		if errors.Is(err, cause) {
			return
		}
	}
	t.Fatalf("got %q, want one of %q", err, causes)
}

// WantText checks that err mentions each of the phrases.
func WantText(t testing.TB, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Fatalf("got %q, want an error that mentions %q", err, phrase)
		}
	}
}

// Equal checks a value.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// splicePipes matches the pipes that package net keeps in a pool until a collection.
const splicePipes = "pipe:["

// CheckLeaks fails the test if it leaves anything open. Call it first.
func CheckLeaks(t testing.TB) {
	t.Helper()
	leaktest.Check(t, splicePipes)
}
