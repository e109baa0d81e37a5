//go:build linux

package labtest

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const patience = time.Minute

// Netem sets the faults on what the guest sends, such as "delay 2ms loss 5% reorder 25%", until
// the test ends. The first call must come before any RDMA traffic, with "" if need be: adding the
// queue drops a packet locally, which fails a Soft-RoCE queue pair. Later calls only change it.
// The queue outlasts the test, with no faults, since removing it could fail the kernel's own queue pair.
func (g Guest) Netem(t testing.TB, faults string) {
	t.Helper()
	g.Shell(t, "tc qdisc replace "+netem(faults))
	// The queue is gone if the guest has been restored.
	t.Cleanup(func() {
		g.Shell(t, "if [[ $(tc qdisc show dev eth0) == *netem* ]]; then tc qdisc change "+netem("")+"; fi")
	})
}

// netem returns tc's arguments for a queue with the faults.
func netem(faults string) string {
	// netem keeps its old value for any of these that a change does not mention.
	for _, fault := range []string{"corrupt", "reorder", "rate"} {
		if !strings.Contains(faults, fault) {
			faults += " " + fault + " 0"
		}
	}
	return "dev eth0 root netem limit 100000 " + faults
}

// Restore puts the guest's network back as it was at boot: the first card alone, with a new RDMA
// device, and no netem, firewall rules, namespaces or virtual interfaces.
func (g Guest) Restore(t testing.TB) {
	t.Helper()
	g.Run(t, proctest.Command("lab-restore"))
}

// Disturb runs a script that harms the guest's network, such as "ip link set eth0 down" or
// "rdma link delete rxe0", and calls Restore when the test ends.
func (g Guest) Disturb(t testing.TB, script string) {
	t.Helper()
	t.Cleanup(func() { g.Restore(t) })
	g.Shell(t, script)
}

// Crash acts like a hard restart of the guest, without the wait for a boot: the processes die,
// the guest forgets its TCP and RDMA connections, and the other guest is told nothing.
func (g Guest) Crash(t testing.TB, procs ...*proctest.Proc) {
	t.Helper()
	g.Netem(t, "loss 100%")
	for _, p := range procs {
		p.Kill()
	}
	g.Shell(t, "ss -tK state all >/dev/null; lab-restore")
}

// Resources counts the RDMA objects that processes hold on a guest.
type Resources struct {
	PD   int `json:"pd"`
	CQ   int `json:"cq"`
	QP   int `json:"qp"`
	CMID int `json:"cm_id"`
	MR   int `json:"mr"`
	Ctx  int `json:"ctx"`
	SRQ  int `json:"srq"`
}

// Resources returns the counts of `rdma resource show`, less the kernel's own objects, for the first card.
func (g Guest) Resources(t testing.TB) Resources {
	t.Helper()
	return g.CardResources(t, First)
}

// CardResources is [Guest.Resources] for either card.
func (g Guest) CardResources(t testing.TB, c Card) Resources {
	t.Helper()
	r := rdmaQuery[Resources](t, g, "resource", "show", c.Device())
	if Driver() == "rxe" { // QP 1 carries connection management; iWARP has none
		r.PD, r.CQ, r.QP = r.PD-1, r.CQ-1, r.QP-1
	}
	return r
}

// AwaitIdle fails the test unless every RDMA object on the guest is soon released. A process's
// exit frees all that it holds, so call this while the process under test is alive.
func (g Guest) AwaitIdle(t testing.TB) {
	t.Helper()
	var r Resources
	if !eventually(func() bool { r = g.Resources(t); return r == Resources{} }) {
		owners := g.Shell(t, "for kind in qp cm_id cq mr pd ctx; do rdma resource show $kind; done")
		t.Fatalf("guest %d still holds %+v:\n%s", g, r, owners)
	}
}

// AwaitListener waits until a process on the guest listens on an RDMA port, or on any if port is 0.
// It suits stock tools, which do not say when they are ready.
func (g Guest) AwaitListener(t testing.TB, port int) {
	t.Helper()
	want := fmt.Sprintf(":%d ", port)
	listening := func() bool {
		for line := range strings.Lines(g.Run(t, proctest.Command("rdma", "resource", "show", "cm_id"))) {
			if strings.Contains(line, "state LISTEN") && (port == 0 || strings.Contains(line, want)) {
				return true
			}
		}
		return false
	}
	if !eventually(listening) {
		t.Fatalf("nothing listens on RDMA port %d of guest %d", port, g)
	}
}

// Counter returns one of the device's counters from `rdma statistic show link`, such as sent_pkts,
// rcvd_rnr_err, send_rnr_err, duplicate_request, rcvd_seq_err or completer_retry_err.
func (g Guest) Counter(t testing.TB, name string) uint64 {
	t.Helper()
	counters := rdmaQuery[map[string]json.RawMessage](t, g, "statistic", "show", "link", Device()+"/1")
	n, err := strconv.ParseUint(string(counters[name]), 10, 64)
	if err != nil {
		t.Fatalf("no counter %q among %s", name, counters)
	}
	return n
}

func rdmaQuery[T any](t testing.TB, g Guest, args ...string) T {
	t.Helper()
	out := g.Run(t, proctest.Command("rdma", append([]string{"-j"}, args...)...))
	var rows []T
	if err := json.Unmarshal([]byte(out), &rows); err != nil || len(rows) != 1 {
		t.Fatalf("rdma %v printed %q, want one device (error: %v)", args, out, err)
	}
	return rows[0]
}

func eventually(holds func() bool) bool {
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
