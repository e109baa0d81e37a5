//go:build linux

package main

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/transport"
)

func TestMain(m *testing.M) {
	runIfPeer()
	os.Exit(m.Run())
}

// pass runs a soak, for the short time or in a long run for the long one.
func pass(t *testing.T, short, long string, args ...string) {
	t.Helper()
	if status := run(append(args, "-time", scaled(short, long)), t.Output(), t.Output()); status != 0 {
		t.Errorf("exit status %d", status)
	}
}

// scaled chooses a flag's value by the length of the run.
func scaled(short, long string) string {
	if labtest.Long() {
		return long
	}
	return short
}

// drops is for the soaks that a long run takes to 100,000 drops.
func drops(short string) string {
	if labtest.Race {
		return scaled(short, "5000")
	}
	return scaled(short, "100000")
}

func TestSHM(t *testing.T) {
	leaktest.Check(t)
	pass(t, "1s", "1m", "-kill", "100ms", "-clients", scaled("16", "48"), "-drops", drops("200"))
}

func TestModel(t *testing.T) {
	leaktest.Check(t)
	model.Start(t)
	pass(t, "1s", "1m", "-link", "rdma", "-kill", scaled("200ms", "1s"), "-clients", scaled("2", "16"), "-drops", drops("20"))
}

func TestLabRDMA(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	pass(t, "3s", "2m", "-link", "rdma", "-host", labtest.Self.IPv4().String(), "-clients", "1", "-drops", scaled("3", "100"))
}

func TestWrongByteIsNoticed(t *testing.T) {
	listener, err := transport.Listen("shm", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for c, err := listener.Accept(); err == nil; c, err = listener.Accept() {
			first := []byte{0}
			_, _ = c.Read(first)
			_, _ = c.Write([]byte{^first[0]})
			_, _ = io.Copy(c, c)
			_ = c.Close()
		}
	}()
	n := &node{options: options{Link: transport.LinkSHM}}
	if err := n.exchange(listener.Addr().String(), rand.New(rand.NewPCG(1, 1))); !errors.Is(err, errMismatch) {
		t.Fatalf("got %v, want a mismatch", err)
	}
}

func TestLeakIsNoticed(t *testing.T) {
	var level, leaking []usage
	for i := range sampleCount {
		swing := i % 3 * 20
		level, leaking = append(level, usage{20 + swing, 30 + swing, 100 + swing}), append(leaking, usage{20, 30 + 10*i, 100})
	}
	if err := levelsOff("it", level); err != nil {
		t.Error(err)
	}
	if err := levelsOff("it", leaking); err == nil || !strings.Contains(err.Error(), "descriptors") {
		t.Errorf("got %v, want growth of the descriptors", err)
	}
}

func TestUsage(t *testing.T) {
	for args, want := range map[string]int{"-h": 0, "-link pigeon": 2, "-time 30": 2, "-time 1ms": 2, "-clients 0": 2, "-host x": 2, "-drops many": 2, "-drop=false -drops 5": 2, "-link tcp -drops 5": 2, "extra": 2} {
		var out bytes.Buffer
		if status := run(strings.Fields(args), &out, &out); status != want || !strings.Contains(strings.ToLower(out.String()), "usage") {
			t.Errorf("soak %s: status %d, want %d; it printed:\n%s", args, status, want, &out)
		}
	}
}
