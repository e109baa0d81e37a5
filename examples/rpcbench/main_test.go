//go:build linux

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func TestMain(m *testing.M) {
	if os.Getenv("RPCBENCH_TEST") != "" { // the server and a restarted client inherit it
		main()
		return
	}
	os.Exit(m.Run())
}

func rpcbench(args ...string) proctest.Cmd {
	return proctest.Command(os.Args[0], args...).WithEnv("RPCBENCH_TEST=1", "GORACE=atexit_sleep_ms=0", "RINGLANE_HANDSHAKE_TIMEOUT=30s")
}

func saved(t *testing.T, args ...string) (r report, path string) {
	path = filepath.Join(t.TempDir(), "run.json")
	proctest.Run(t, rpcbench(append(args, "-time=20ms", "-json", path)...))
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err != nil {
		t.Fatal(err)
	}
	return r, path
}

func TestEveryCase(t *testing.T) {
	r, _ := saved(t, "-rounds=2", "-callers=1,4")
	if len(r.Results) != 24 {
		t.Fatalf("%d results, want 6 tests by 2 loads by 2 sides", len(r.Results))
	}
	for i, result := range r.Results {
		ours := "shm"
		if result.Test == "direct-stock" {
			ours = "tcp"
		}
		if result.Link != []string{"net-tcp", ours}[i%2] || len(result.Samples) != 2 {
			t.Fatalf("result %d: %+v", i, result)
		}
		for _, s := range result.Samples {
			if s.Ops < float64(result.Conns) || s.ClientCPU <= 0 || s.ServerCPU <= 0 || s.P50 <= 0 || s.P99 < s.P50 {
				t.Errorf("result %d: %+v", i, s)
			}
		}
	}
}

func TestPacedOnOneCore(t *testing.T) {
	r, _ := saved(t, "-rounds=1", "-callers=1", "-tests=http", "-pace=100", "-one-core", "-procs=2")
	if r.Client.Cores != 1 || r.Client.GOMAXPROCS != 2 {
		t.Errorf("ran on %+v", r.Client)
	}
	if ops := r.Results[1].Samples[0].Ops; ops > 2 {
		t.Errorf("%v requests in 20 ms at 100 a second", ops)
	}
}

func TestRefusals(t *testing.T) {
	for want, cmd := range map[string]proctest.Cmd{
		"use http, grpc":            rpcbench("-tests=soap"),
		"use 1 to 10000":            rpcbench("-callers=0"),
		"name a control group":      rpcbench("-server-group", filepath.Join(t.TempDir(), "missing")),
		"connected on tcp, not shm": rpcbench("-tests=http").WithEnv("RINGLANE_LINKS=tcp"),
	} {
		if p := proctest.Start(t, cmd); p.Wait() == nil || !strings.Contains(p.Stderr(), want) {
			t.Errorf("%v: got %q, want a failure with %q", cmd, p.Stderr(), want)
		}
	}
}
