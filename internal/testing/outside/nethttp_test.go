//go:build linux && !race

package outside

import (
	"encoding/json"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// needsPackageNet lists the tests that no connection but package net's can pass.
var needsPackageNet = map[string]string{
	"TestHijackAfterCloseNotifier":       "asserts *net.TCPConn",
	"TestTransportRequestWriteRoundTrip": "asserts *net.TCPConn",
	panics:                               "asserts *net.TCPListener and would panic, so it is not run",
}

const (
	panics = "TestLinuxSendfile"
	// rebuilds matches the tests that only run the go command, without the overlay.
	rebuilds = "TestOmitHTTP2|TestOmitHTTP2Vet|TestCmdGoNoHTTPServer"
)

var (
	netCalls      = regexp.MustCompile(`\bnet\.(Listen\(|Dial\(|Dialer\b)`)
	packageClause = regexp.MustCompile(`(?m)^package \w+`)
	netImport     = regexp.MustCompile(`(?m)^\s*"net"$`)
)

// overlay returns a build overlay in which net/http, httptest and their tests
// listen and dial through testdata/swap.go. Line numbers stay as they are.
func overlay(t *testing.T, source string) string {
	dir := t.TempDir()
	replace := map[string]string{filepath.Join(source, "internal/swap/swap.go"): must(filepath.Abs("testdata/swap.go"))}
	for _, path := range append(must(filepath.Glob(source+"/*.go")), source+"/httptest/server.go") {
		text := read(path)
		if !netImport.MatchString(text) {
			continue
		}
		changed := netCalls.ReplaceAllString(text, "swap.$1")
		if changed = strings.ReplaceAll(changed, ".(*net.TCPConn).CloseWrite", ".(swap.HalfCloser).CloseWrite"); changed == text {
			continue
		}
		end := packageClause.FindStringIndex(changed)[1]
		changed = changed[:end] + `; import "net/http/internal/swap"` + changed[end:] + "var _, _ = net.Dial, swap.Dial\n"
		replace[path] = write(t, filepath.Join(dir, strings.ReplaceAll(strings.TrimPrefix(path, source), "/", "_")), changed)
	}
	return write(t, filepath.Join(dir, "overlay.json"), string(must(json.Marshal(struct{ Replace map[string]string }{replace}))))
}

// An outcome has each test's verdict (pass, fail or skip) and output.
type outcome struct{ verdicts, output map[string]string }

func (o outcome) count(verdict string) (n int) {
	for _, v := range o.verdicts {
		if v == verdict {
			n++
		}
	}
	return n
}

// runSuite runs the suite in a network namespace with only loopback, since a
// few of its tests try to reach other hosts.
func runSuite(t *testing.T, program, source, skip string, env ...string) outcome {
	p := proctest.Start(t, proctest.Cmd{Dir: source, Env: env, Args: []string{
		"unshare", "--map-root-user", "--net", "sh", "-c", `ip link set lo up && exec "$@"`, "sh",
		"go", "tool", "test2json", program, "-test.v=test2json", "-test.timeout=5m", "-test.skip=^(" + skip + ")$",
	}})
	p.Timeout = timeout
	err := p.Wait()
	o := outcome{map[string]string{}, map[string]string{}}
	for line := range strings.Lines(p.Stdout()) {
		var e struct{ Action, Test, Output string }
		if err := json.Unmarshal([]byte(line), &e); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		switch o.output[e.Test] += e.Output; {
		case e.Test == "":
		case e.Action == "run":
			o.verdicts[e.Test] = "fail" // unless it ends otherwise
		case e.Action == "pass" || e.Action == "skip":
			o.verdicts[e.Test] = e.Action
		}
	}
	if o.count("pass") == 0 || strings.Contains(p.Stdout(), `"Output":"panic: `) || err != nil && o.count("fail") == 0 {
		t.Fatalf("the suite did not run to its end: %v", err)
	}
	return o
}

// TestNetHTTPSuite runs the tests of the installed Go's net/http over Ringlane,
// with package net as the control.
func TestNetHTTPSuite(t *testing.T) {
	labtest.NeedLong(t)
	proctest.NeedTool(t, "ip", "iproute2")
	source := filepath.Join(run(t, root, nil, "go", "env", "GOROOT"), "src/net/http")
	program := filepath.Join(t.TempDir(), "http.test")
	run(t, root, []string{"CGO_ENABLED=0"}, "go", "test", "-c", "-vet=off", "-overlay", overlay(t, source), "-o", program, "net/http")

	control := runSuite(t, program, source, rebuilds)
	t.Logf("package net: %d pass, %d fail, %d skip", control.count("pass"), control.count("fail"), control.count("skip"))
	for link, links := range map[string]string{"shm": "shm,tcp", "tcp": "tcp"} {
		t.Run(link, func(t *testing.T) {
			log := write(t, filepath.Join(t.TempDir(), "links"), "")
			ours := runSuite(t, program, source, rebuilds+"|"+panics, "SWAP_LOG="+log, "RINGLANE_LINKS="+links)
			dials, all := map[string]int{}, strings.Fields(read(log))
			for _, note := range all {
				dials[note]++
			}
			t.Logf("%d pass, %d fail, %d skip; dials: %v", ours.count("pass"), ours.count("fail"), ours.count("skip"), dials)
			// After many short connections to one address, the next ones stay on tcp by design.
			onLink := dials[map[string]string{"shm": "shm", "tcp": "tcp:disabled"}[link]]
			if onLink < 1000 || onLink < (len(all)-dials["tcp:short"])*9/10 {
				t.Error("too few connections were on the link")
			}
			compare(t, control, ours)
		})
	}
}

func compare(t *testing.T, control, ours outcome) {
	for _, name := range slices.Sorted(maps.Keys(control.verdicts)) {
		top, _, _ := strings.Cut(name, "/")
		switch why := needsPackageNet[top]; {
		case control.verdicts[name] != "pass" || ours.verdicts[name] == "pass":
		case why == "":
			t.Errorf("%s passes on package net only:\n%s", name, ours.output[name])
		case name == top:
			t.Logf("%s cannot pass: it %s", name, why)
		}
	}
}
