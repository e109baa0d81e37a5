//go:build linux

package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/bench/internal/results"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// The test binary stands in for bench, also when bench starts itself again.
const asBench = "RINGLANE_TEST_AS_BENCH"

func TestMain(m *testing.M) {
	if os.Getenv(asBench) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func bench(args string, more ...string) proctest.Cmd {
	self, _ := os.Executable()
	return proctest.Command(self, append(strings.Fields(args), more...)...).WithEnv(asBench+"=1", "GORACE=atexit_sleep_ms=0")
}

func parse(t *testing.T, output string) *results.Run {
	t.Helper()
	run, err := results.Read(strings.NewReader(output))
	if err != nil {
		t.Fatalf("%v in %q", err, output)
	}
	return run
}

// rows lists the results as "test/link", after checking that each measured something.
func rows(t *testing.T, run *results.Run) string {
	t.Helper()
	var names []string
	for _, r := range run.Results {
		for _, s := range r.Samples {
			measured := s.Ops + s.P50 + s.ClientCPU + s.Lost
			if r.Test == "rest" || strings.HasSuffix(r.Test, "idle") { // a process at rest may use no CPU time at all
				measured = s.Seconds
			}
			if measured == 0 || s.P99 != 0 && !(s.P50 <= s.P99 && s.P99 <= s.P999 && s.P999 <= s.Max) {
				t.Errorf("%v on %s: implausible sample %+v", r.Case, r.Link, s)
			}
		}
		names = append(names, r.Test+"/"+r.Link)
	}
	return strings.Join(names, " ")
}

func product(tests, links string) string {
	var names []string
	for test := range strings.SplitSeq(tests, ",") {
		for link := range strings.SplitSeq(links, ",") {
			names = append(names, test+"/"+link)
		}
	}
	return strings.Join(names, " ")
}

// measure runs the tests on the links, briefly, and wants a result for each pair.
func measure(t *testing.T, tests, links, flags string) *results.Run {
	t.Helper()
	run := parse(t, proctest.Run(t, bench("-json - -time 5ms -rounds 1 -tests "+tests+" -links "+links+" "+flags)))
	if got, want := rows(t, run), product(tests, links); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	return run
}

func TestDefaultRun(t *testing.T) {
	dir := t.TempDir()
	saved, page := filepath.Join(dir, "run.json"), filepath.Join(dir, "run.html")
	p := proctest.Start(t, bench("-time 5ms -rounds 2 -json", saved, "-html", page).WithEnv("RINGLANE_LINKS=shm,tcp"))
	table := p.Success()
	for _, want := range []string{"p99.9", "CPU/op", "vs net-tcp", "latency 64 B", "bulk 64 KiB", "Left out rdma"} {
		if !strings.Contains(table, want) {
			t.Errorf("no %q in\n%s", want, table)
		}
	}
	if !strings.Contains(p.Stderr(), "round 2 of 2") {
		t.Errorf("no progress in %q", p.Stderr())
	}
	if got, want := rows(t, parse(t, proctest.Run(t, bench("report -json -", saved)))), product("latency,rate,bulk", "shm,tcp,net-unix,net-tcp"); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if again := proctest.Run(t, bench("report", saved)); again != table {
		t.Errorf("the saved run shows as\n%swant\n%s", again, table)
	}
	if diff := proctest.Run(t, bench("compare", saved, saved)); !strings.Contains(diff, "+0.0%") {
		t.Errorf("a run differs from itself:\n%s", diff)
	}
	if text, err := os.ReadFile(page); !strings.Contains(string(text), "<svg") {
		t.Errorf("the report has no plot (error: %v)", err)
	}
}

func TestEveryTest(t *testing.T) {
	const streams = "latency,rate,bulk,messages,http,dial,idle,burst,lag,crowd,beside-tcp,beside-timer"
	measure(t, streams, "shm,net-tcp", "-conns 3 -size 1001")
	measure(t, "rest", "shm", "-conns 1 -size 1MiB")
	measure(t, "messages", "shm", "-size 1MiB")
	measure(t, "read,write", "shm,machine,bare-tcp,net-tcp", "-size 100k -conns 6")
	measure(t, "latency,bulk", "shm,tcp", "-size 1")
	measure(t, "latency,dial,http", "shm", "-pace 1k -conns 2")
	measure(t, "dgram-latency,dgram-rate", "udp,net-udp", "")
	measure(t, "latency,bulk", "machine", "-size 100k")
	measure(t, "dial,dial-plain", "auto,net-tcp", "")
}

func TestSweepOfCPUTime(t *testing.T) {
	run := parse(t, proctest.Run(t, bench("-json - -time 5ms -rounds 1 -tests cpu -links shm -pace 1k..4k")))
	var paces []int
	for _, r := range run.Results {
		if s := r.Samples[0]; s.ClientCPU > 0 && s.ServerCPU > 0 {
			paces = append(paces, r.Pace)
		}
	}
	var plots strings.Builder
	if err := run.WriteSVG(&plots); err != nil || !slices.Equal(paces, []int{1000, 2000, 4000}) || !strings.Contains(plots.String(), "cpu 64 B: CPU/op") {
		t.Errorf("CPU time at the rates %v, and the plots\n%s(error: %v)", paces, &plots, err)
	}
	if load := run.ClientLoad; load.Cores != run.Client.Cores || load.Idle > float64(load.Cores) {
		t.Errorf("the load is %+v on %v", load, run.Client)
	}
}

func TestAnotherBuild(t *testing.T) {
	self, _ := os.Executable()
	run := measure(t, "latency", "auto,other", "-conns 2 -other "+self)
	if run.Results[0].Samples[0].Via == "" || !slices.Equal(run.Rivals, []string{"other"}) || run.Peers["other"] == "" {
		t.Errorf("got %+v", run)
	}
}

func TestABusyHostIsReported(t *testing.T) {
	var stop atomic.Bool
	defer stop.Store(true)
	for range runtime.NumCPU() {
		go func() {
			for !stop.Load() {
				runtime.Gosched()
			}
		}()
	}
	if runtime.GOMAXPROCS(0) < runtime.NumCPU() {
		t.Skip("this process cannot keep every core busy")
	}
	if table := proctest.Run(t, bench("-time 1ms -rounds 1 -tests latency -links net-tcp")); !strings.Contains(table, "The host is busy") {
		t.Errorf("no remark in\n%s", table)
	}
}

func TestFlagsAsPeopleTypeThem(t *testing.T) {
	for typed, clean := range map[[2]string]string{
		{"-vs", "NET-TCP"}: "-vs net-tcp", {"-links", "shm tcp"}: "-links shm,tcp", {"-conns", "1-4"}: "-conns 1,2,4",
		{"-tests", "Latency, bulk"}: "-tests latency,bulk", {"-time", "100 MS"}: "-time 100ms",
		{"-links", "all"}: "-links shm,rdma,tcp,auto,ucx,machine,perftest,rsockets,net-unix,net-tcp",
	} {
		var plans [2][]contest
		for i, args := range [][]string{typed[:], strings.Fields(clean)} {
			cfg, err := parseArgs(args)
			if err == nil {
				plans[i], err = cfg.plan()
			}
			if err != nil {
				t.Errorf("%q: %v", args, err)
			}
		}
		if !reflect.DeepEqual(plans[0], plans[1]) {
			t.Errorf("%q gives %v, want %v", typed, plans[0], plans[1])
		}
	}
}

func TestASignalEndsAReport(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "run.json")
	if err := unix.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	p := proctest.Start(t, bench("report", pipe))
	w, err := os.OpenFile(pipe, os.O_WRONLY, 0) // returns once bench is reading
	if err != nil {
		t.Fatal(err)
	}
	defer w.Close()
	p.Signal(syscall.SIGTERM)
	if p.Wait() == nil {
		t.Error("the report succeeded")
	}
}

func TestFanoutRepairsWhatPlainUDPLoses(t *testing.T) {
	run := measure(t, "fanout", "udp,net-udp", "-loss 30% -size 1k -conns 8")
	if ours, plain := run.Results[0].Samples[0], run.Results[1].Samples[0]; ours.Lost != 0 || plain.Lost == 0 && plain.Ops > 10 {
		t.Errorf("pubsub gave %+v and plain UDP %+v", ours, plain)
	}
}

func TestUCX(t *testing.T) {
	proctest.NeedTool(t, "ucx_perftest", "ucx-utils")
	run := measure(t, "latency", "ucx", "-time 10us")
	if via := run.Results[0].Samples[0].Via; !strings.HasPrefix(run.Peers["ucx"], "UCX 1.") || via != "tag_lat" && via != "ucp_am_lat" {
		t.Errorf("the peers are %q, and the best test was %q", run.Peers, via)
	}
	median, rate, err := parseUCX("iterations,50.0_percentile_lat,avg_lat\n2000,0.444,0.477,0.477,128.03,128.03,2097000,2097676\n")
	if median != 444 || rate != 2097676 || err != nil {
		t.Errorf("got %v ns, %v/s, %v", median, rate, err)
	}
}

func TestPinning(t *testing.T) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	core := 0
	for !allowed.IsSet(core) {
		core++
	}
	if run := measure(t, "latency", "shm", fmt.Sprintf("-cpu %d..%[1]d", core)); run.Client.Cores != 1 || run.Server.Cores != 1 {
		t.Errorf("the client has %d cores and the server %d, want 1 each", run.Client.Cores, run.Server.Cores)
	}
}

func wantFailure(t *testing.T, p *proctest.Proc, message string) {
	t.Helper()
	if err := p.Wait(); err == nil || !strings.Contains(p.Stderr(), message) {
		t.Errorf("got %v and %q, want a failure with %q", err, p.Stderr(), message)
	}
}

func TestHelp(t *testing.T) {
	for _, args := range []string{"-h", "--help", "help", "client -h"} {
		help := proctest.Run(t, bench(args))
		for _, want := range []string{"bench client", "dgram-latency", "net-unix", "-rounds"} {
			if !strings.Contains(help, want) {
				t.Errorf("bench %s does not mention %s", args, want)
			}
		}
	}
}

func TestMistakesAreExplained(t *testing.T) {
	for args, want := range map[string]string{
		"-size 64kB":                    "ambiguous",
		"-time 10":                      "10s or 10ms",
		"-size 1GiB":                    "256 MiB",
		"-size 1MiB -conns 10k":         "-size times -conns",
		"-links ib":                     "is not one of shm",
		"-links other":                  "needs -other",
		"-other /no/such/file":          "go build",
		"-links udp":                    "none of -links",
		"-vs udp":                       "runs none of the chosen tests",
		"-tests bulk -pace 1k":          "-pace applies to none",
		"-loss 1%":                      "only to -tests fanout",
		"-tests fanout -size 7":         "at least 8",
		"-json /no/such/directory/file": "cannot write",
		"-json - -csv -":                "goes there already",
		"server -size 64":               "does not apply to server",
		"client":                        "wrong number of operands",
		"serve":                         "not one of the commands",
	} {
		cfg, err := parseArgs(strings.Fields(args))
		if err == nil {
			_, err = cfg.plan()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
	wantFailure(t, proctest.Start(t, bench("-cpu 1023")), "cannot run on all of the cores")
	wantFailure(t, proctest.Start(t, bench("-links shm").WithEnv("RINGLANE_LINKS=tcp")), "RINGLANE_LINKS")
}

func startServerOn(t *testing.T, start func(testing.TB, proctest.Cmd) *proctest.Proc, c proctest.Cmd) (*proctest.Proc, string) {
	server := start(t, c)
	return server, strings.TrimPrefix(server.Line(), "listening on ")
}

func TestServerOutlivesItsClients(t *testing.T) {
	server, address := startServerOn(t, proctest.Start, bench("server 127.0.0.1:0"))
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	c := newControl(conn)
	huge := spec{Case: results.Case{Test: "bulk", Size: 1 << 40, Conns: 1}, Link: "net-tcp"}
	for i, req := range []request{{Op: opHello}, {Op: opUsage}, {Op: opBegin}, {Op: opBegin, Spec: huge}} {
		if _, err := c.call(req, patience); (err == nil) != (i == 0) {
			t.Errorf("%+v: got %v", req, err)
		}
	}
	fmt.Fprintln(conn, "not JSON")
	server.Expect("invalid character")
	conn.Close()

	// An interrupted run keeps what it had finished.
	client := proctest.Start(t, bench("client -json - -links net-tcp -time 5ms -rounds 1 -tests latency,rest -conns 1,1000", address))
	client.Expect("rest")
	client.Signal(syscall.SIGINT)
	wantFailure(t, client, "interrupted")
	if run := parse(t, client.Stdout()); len(run.Results) < 2 || !slices.Contains(run.Notes, "Incomplete: interrupted") {
		t.Errorf("the interrupted run has %d results and the notes %q", len(run.Results), run.Notes)
	}

	client = proctest.Start(t, bench("client -links shm -time 1h", address))
	client.Expect("round 1")
	server.Kill()
	wantFailure(t, client, "no answer from a bench server")
}

func TestLabClientAgainstServer(t *testing.T) {
	labtest.Need(t)
	server, address := startServerOn(t, labtest.Peer.Start, labtest.Unprivileged(bench("server", labtest.Peer.IPv4().String())))
	for _, c := range []struct{ tests, flags, links string }{
		{"latency,rate,bulk,messages", "", "rdma,tcp,net-tcp"},
		{"read,write", "-conns 2", "rdma,tcp,net-tcp"},
		{"dgram-latency,dgram-rate,fanout", "-conns 2 -loss 5%", "ud,udp,net-udp"},
	} {
		run := parse(t, proctest.Run(t, labtest.Unprivileged(bench("client -json - -time 20ms -rounds 1 -tests "+c.tests+" "+c.flags, address))))
		if got, want := rows(t, run), product(c.tests, c.links); got != want {
			t.Errorf("got %s, want %s; notes: %q", got, want, run.Notes)
		}
		if !strings.Contains(strings.Join(run.Notes, "\n"), "software RDMA") {
			t.Errorf("the figures are not marked as software RDMA: %q", run.Notes)
		}
	}
	labtest.Peer.AwaitIdle(t)
	server.Signal(syscall.SIGTERM)
	server.Success()
}

func TestLabFindsTheLocalDevice(t *testing.T) {
	labtest.Need(t)
	measure(t, "latency", "rdma", "")
	measure(t, "fanout", "ud", "-loss 0")
}

func TestLabRivals(t *testing.T) {
	labtest.Need(t)
	labtest.NeedLong(t)
	_, address := startServerOn(t, labtest.Peer.Start, bench("server", labtest.Peer.IPv4().String()))
	const tests, links = "latency,bulk", "rdma,perftest,rsockets"
	run := parse(t, proctest.Run(t, bench("client -json - -time 20ms -rounds 1 -tests "+tests+" -links "+links, address)))
	if got, want := rows(t, run), product(tests, links); got != want || len(run.Rivals) != 2 {
		t.Errorf("got %s with the rivals %q, want %s", got, run.Rivals, want)
	}
}
