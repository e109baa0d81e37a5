//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
)

// The peer role is "doctor -serve".
var peerRole = proctest.Register("peer", func(args []string) error {
	return fmt.Errorf("exit status %d", run(context.Background(), thisHost(), []string{"-timeout", "1m", "-serve", args[0]}, os.Stdout, os.Stderr))
})

func addressOfPeer(p *proctest.Proc) string {
	for {
		if line := p.Line(); strings.HasPrefix(line, "serving") {
			return line[strings.LastIndexByte(line, ' ')+1:]
		}
	}
}

// expectTrial checks the file of -report, which must hold what was printed.
func expectTrial(t *testing.T, file string, printed *report) trial {
	t.Helper()
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	r := decode(t, string(text), 0)
	if r.String() != printed.String() || len(r.Trials) == 0 || r.Versions.Go == "" {
		t.Fatalf("the file has:\n%s", text)
	}
	r.expect(t, ok, "conformance", " write: passed")
	r.expect(t, ok, "outage", "came back intact")
	r.expect(t, ok, "benchmark", "rdma: round trip")
	r.expect(t, ok, "benchmark", "tcp: round trip")
	trial := r.Trials[0]
	if trial.Outage == nil || !strings.Contains(strings.Join(trial.Outage.Moves, "\n"), "rdma to tcp: failed") || len(trial.Benchmark) != 2 {
		t.Fatalf("the trial was %+v, with the outage %+v", trial, trial.Outage)
	}
	return trial
}

func TestReportAlone(t *testing.T) {
	model.Start(t)
	file := filepath.Join(t.TempDir(), "report.json")
	r := doctor(t, fakeHost(files{
		"sys/module/mlx5_core/version": "24.10-2.1.8", "sys/class/infiniband/mlx5_0/board_id": "MT_0000000010",
		"sys/class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer": "3",
	}), "-report", file)
	expectTrial(t, file, r)
	d := r.Devices[0]
	if d.Firmware != "16.35.0000" || d.Model != "02c9:1017 MT_0000000010" || d.Ports[0].Counters["out_of_buffer"] != 3 || r.Versions.Modules["mlx5_core"] != "24.10-2.1.8" {
		t.Errorf("the device is %+v, and the versions %+v", d, r.Versions)
	}
}

func TestReportOnABrokenCard(t *testing.T) {
	model.StartWith(t, model.Machine{Cards: []model.Card{{MaxInline: model.IgnoresInline}}})
	e := &exam{host: fakeHost(nil), options: options{timeout: time.Minute, conformance: true}, report: new(report)}
	e.checkDevices(t.Context())
	e.expect(t, ok, "self-test", "0 inline bytes")
	e.expect(t, failure, "conformance", "mlx5_0 inline: ", "vendor error 0x", "GID 5")
}

func TestReportSendsNothingToOtherServers(t *testing.T) {
	withoutDevices(t)
	l, received := listen(t, net.Listen), make(chan []byte, 2)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			fmt.Fprintln(conn, "220 another service")
			b, _ := io.ReadAll(conn)
			received <- b
			conn.Close()
		}
	}()
	r := doctor(t, fakeHost(nil), "-report", filepath.Join(t.TempDir(), "report.json"), l.Addr().String())
	r.expect(t, failure, "outage", "doctor -serve")
	if first, second := <-received, <-received; len(first)+len(second) > 0 {
		t.Errorf("the server got %q and %q", first, second)
	}
}

// forward is a TCP proxy, whose own connections have the given hop limit.
func forward(t *testing.T, to string, hopLimit int) string {
	l := listen(t, net.Listen)
	dialer := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TTL, hopLimit) })
	}}
	go func() {
		if in, err := l.Accept(); err == nil {
			defer in.Close()
			if out, err := dialer.Dial("tcp", to); err == nil {
				defer out.Close()
				go func() { _, _ = io.Copy(in, out) }()
				_, _ = io.Copy(out, in)
			}
		}
	}()
	return l.Addr().String()
}

func TestDialNamesLostMarks(t *testing.T) {
	model.Start(t)
	server := addressOfPeer(proctest.Start(t, peerRole.Cmd("127.0.0.1:0")))
	for hopLimit, words := range map[int]string{64: "a proxy", 90: "its DSCP was rewritten"} {
		r := doctor(t, fakeHost(nil), forward(t, server, hopLimit))
		r.expect(t, warning, "dial", "not shm: stopped at the marks step", fmt.Sprint("hop limit ", hopLimit), words)
	}
}

func TestDialNamesAServerWithNoFastLink(t *testing.T) {
	model.Start(t)
	server := addressOfPeer(proctest.Start(t, peerRole.Cmd("127.0.0.1:0").WithEnv("RINGLANE_LINKS=tcp")))
	doctor(t, fakeHost(nil), server).expect(t, warning, "dial", "not shm: stopped at the offer step", "turned off")
}

func TestDialWaitsForASlowCard(t *testing.T) {
	t.Setenv("RINGLANE_LINKS", "rdma,tcp")
	m := model.Start(t)
	e := &exam{host: fakeHost(nil), report: new(report)}
	e.network, e.address, e.timeout = "tcp", addressOfPeer(proctest.Start(t, peerRole.Cmd("127.0.0.1:0"))), time.Minute
	m.SetCommandDelay(50 * time.Millisecond) // the set-up then takes longer than a program waits
	defer m.SetCommandDelay(0)
	e.checkDial(t.Context())
	e.expectDial(t, "rdma", transport.ReasonDisabled)
}

func TestPID(t *testing.T) {
	withoutDevices(t)
	t.Setenv("RINGLANE_HANDSHAKE_TIMEOUT", "20s")
	plain := listen(t, net.Listen)
	conn, err := transport.Dial("tcp", plain.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := conn.Write(make([]byte, 2048)); err != nil {
		t.Fatal(err)
	}
	output := func(want int, args ...string) string {
		t.Helper()
		var b bytes.Buffer
		if status := run(t.Context(), host{}, append(args, "-timeout", "1m"), &b, &b); status != want {
			t.Fatalf("status %d: %s", status, &b)
		}
		return b.String()
	}
	pid := fmt.Sprint(os.Getpid())
	table := strings.Join(strings.Fields(output(0, "-pid", pid)), " ")
	for _, want := range []string{fmt.Sprint(conn.LocalAddr(), " ", plain.Addr(), " dialed tcp"), "2 KiB", "shm: peer [", "] not shm: ", "transport.Listen"} {
		if !strings.Contains(table, want) {
			t.Errorf("no %q in %s", want, table)
		}
	}
	var p process
	if err := json.Unmarshal([]byte(output(0, "-pid", pid, "-json")), &p); err != nil || len(p.Connections) == 0 || p.Connections[len(p.Connections)-1].Stats.BytesWritten != 2048 {
		t.Errorf("%+v, %v", p, err)
	}
	if text := output(1, "-pid", "2000000000"); !strings.Contains(text, "no process") {
		t.Error(text)
	}
}

func TestTableStaysText(t *testing.T) {
	var b strings.Builder
	p := process{Connections: []transport.ConnInfo{{Local: "\x1b[2J", Remote: "a\nb", Fallbacks: []transport.FallbackInfo{{Reason: "\x1b", Error: "\x1b"}}}}}
	if err := p.writeText(&b, time.Now()); err != nil || strings.Contains(b.String(), "\x1b") || strings.Contains(b.String(), "a\nb") {
		t.Errorf("%q, %v", &b, err)
	}
}

func FuzzReadIdentity(f *testing.F) {
	f.Add(banner + `{"kernel":"6.12","seen":{"hop_limit":96}}` + "\n")
	f.Fuzz(func(t *testing.T, text string) {
		if peer, err := readIdentity(strings.NewReader(text)); err == nil {
			if at, _, fix := peer.explainSilence(); !strings.HasPrefix(text, banner) || at == "" || len(fix) == 0 {
				t.Errorf("%q gives %+v", text, peer)
			}
		}
	})
}
