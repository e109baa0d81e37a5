//go:build linux

// Package leaktest checks that a test gives back its goroutines, descriptors, mappings and
// pinned memory. It looks at the whole process, so it does not suit parallel tests.
//
// Private anonymous mappings look like the Go runtime's own, so only package mmap's are counted.
package leaktest

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/mmap"
)

// Patience is how long Check waits for things to be released. Soft-RoCE can take 50 seconds to
// destroy a queue pair whose packet is stuck in a queue.
const Patience = time.Minute

// Check fails the test if, once its other cleanups have run, the process holds something that it
// does not hold now. Call it first. A leak is excused if its description (a goroutine's stack,
// a descriptor's target, a mapping's file) contains one of the ignore strings.
func Check(t testing.TB, ignore ...string) {
	t.Helper()
	before, err := Take()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if t.Failed() {
			return // a test that stopped early has left things open, which is no news
		}
		if err := before.Settle(Patience, ignore...); err != nil {
			t.Error(err)
		}
	})
}

// Snapshot is what the process held at one moment.
type Snapshot struct {
	held     []item
	areas    int
	pinnedKB int
}

// An item is matched between snapshots by its key.
type item struct{ key, description string }

// Take returns a snapshot of the process.
func Take() (Snapshot, error) {
	// The runtime opens its poller's descriptors on first use and never closes them.
	r, w, err := os.Pipe()
	if err != nil {
		return Snapshot{}, fmt.Errorf("leaktest: %w", err)
	}
	_, _ = r.Close(), w.Close()

	s := Snapshot{held: goroutines(), areas: mmap.Areas()}
	for _, add := range []func() error{s.addDescriptors, s.addMappings, s.addPinned} {
		if err := add(); err != nil {
			return Snapshot{}, fmt.Errorf("leaktest: %w", err)
		}
	}
	return s, nil
}

// Settle waits until the process holds no more than it did at the snapshot. After the timeout
// it returns an error that lists the excess.
func (s *Snapshot) Settle(timeout time.Duration, ignore ...string) error {
	deadline := time.Now().Add(timeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		now, err := Take()
		if err != nil {
			return err
		}
		leaks := slices.DeleteFunc(now.beyond(s), func(leak string) bool { return containsAny(leak, ignore) })
		if len(leaks) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%d leaked:\n%s", len(leaks), strings.Join(leaks[:min(len(leaks), 20)], "\n"))
		}
		time.Sleep(pause)
	}
}

func (s *Snapshot) beyond(before *Snapshot) []string {
	allowed := map[string]int{}
	for _, it := range before.held {
		allowed[it.key]++
	}
	var leaks []string
	for _, it := range s.held {
		if allowed[it.key]--; allowed[it.key] < 0 {
			leaks = append(leaks, it.description)
		}
	}
	// A shared mapping that leaked is listed above, and is one of the areas too.
	if s.areas > before.areas && !slices.ContainsFunc(leaks, func(leak string) bool { return strings.HasPrefix(leak, "mapping ") }) {
		leaks = append(leaks, fmt.Sprintf("private mappings: %d", s.areas-before.areas))
	}
	if s.pinnedKB > before.pinnedKB {
		leaks = append(leaks, fmt.Sprintf("pinned memory: %d KiB", s.pinnedKB-before.pinnedKB))
	}
	return leaks
}

func containsAny(s string, substrings []string) bool {
	return slices.ContainsFunc(substrings, func(sub string) bool { return strings.Contains(s, sub) })
}

func goroutines() []item {
	buf := make([]byte, 64<<10)
	n := runtime.Stack(buf, true)
	for ; n == len(buf); n = runtime.Stack(buf, true) {
		buf = make([]byte, 4*len(buf))
	}
	notOurs := []string{"created by testing.", "created by os/signal.", "created by runtime."}
	var items []item
	for _, stack := range strings.Split(string(buf[:n]), "\n\n")[1:] { // the first is the caller
		if id, _, _ := strings.Cut(stack, " ["); !containsAny(stack, notOurs) {
			items = append(items, item{id, stack})
		}
	}
	return items
}

func (s *Snapshot) addDescriptors() error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, e := range entries {
		// The descriptor that listed the directory is closed by now, and so drops out.
		if target, err := os.Readlink("/proc/self/fd/" + e.Name()); err == nil {
			s.held = append(s.held, item{"descriptor " + target, "descriptor " + e.Name() + ": " + target})
		}
	}
	return err
}

func (s *Snapshot) addMappings() error {
	maps, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		f := strings.Fields(line) // range, permissions, offset, device, inode, file
		if len(f) >= 6 && (strings.HasSuffix(f[1], "s") || containsAny(f[5], []string{"/memfd:", "/anon_hugepage"})) {
			s.held = append(s.held, item{"mapping " + f[5], "mapping " + strings.Join(f, " ")})
		}
	}
	return err
}

func (s *Snapshot) addPinned() error {
	status, err := os.ReadFile("/proc/self/status")
	for line := range strings.Lines(string(status)) {
		if f := strings.Fields(line); len(f) == 3 && (f[0] == "VmPin:" || f[0] == "VmLck:") {
			kb, _ := strconv.Atoi(f[1])
			s.pinnedKB += kb
		}
	}
	return err
}
