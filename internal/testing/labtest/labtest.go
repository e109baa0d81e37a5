//go:build linux

// Package labtest is for tests that need the RDMA lab: two guests with a real kernel RDMA stack,
// joined by a cable. Such a test is named TestLab..., begins with Need, and runs as root on guest 1
// under `go run ./lab test`.
//
//	func TestLabPing(t *testing.T) {
//		labtest.Need(t)
//		server := labtest.Peer.Start(t, serverRole.Cmd(labtest.Peer.IPv4().String()))
//		addr := server.Line()
//		...
//	}
//
// Processes on guest 2 are controlled over a serial line, which faults on the cable do not touch.
package labtest

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest/agent"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// Interface is the network interface that carries each guest's RDMA device.
const Interface = "eth0"

// In reports whether this process runs in the lab.
func In() bool { return Device() != "" }

// Device returns the name of each guest's RDMA device, such as "rxe0".
func Device() string { return os.Getenv("LAB_DEVICE") }

// Kernel returns the guests' kernel series, "6.12" or "6.1".
func Kernel() string { return os.Getenv("LAB_KERNEL") }

// Need skips the test outside the lab.
func Need(t testing.TB) {
	t.Helper()
	if !In() {
		announceSkip()
		t.Skip("needs the RDMA lab; enable it with: go run ./lab test (or scripts/test, which installs what the lab needs)")
	}
}

// go test hides the output of a package that passes, so the notice goes to the terminal.
var announceSkip = sync.OnceFunc(func() {
	if testing.Verbose() {
		return
	}
	if tty, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0); err == nil {
		_, _ = fmt.Fprintf(tty, "skip\t%s: TestLab... need the RDMA lab; run them with scripts/test lab\n", filepath.Base(os.Args[0]))
		_ = tty.Close()
	}
})

// Long reports whether long runs were asked for, in the lab or outside it.
func Long() bool { return os.Getenv("RINGLANE_LONG") != "" }

// NeedLong skips the test unless long runs were asked for. It is the only skip that the lab accepts.
func NeedLong(t testing.TB) {
	t.Helper()
	if !Long() {
		t.Skipf("%s is a long run; enable it with RINGLANE_LONG=1", t.Name())
	}
}

// Unprivileged runs a command as a pod would: not root, with 8 MiB of locked memory.
func Unprivileged(c proctest.Cmd) proctest.Cmd {
	return c.AsNobody().Under("prlimit", "--memlock=8388608")
}

// Guest is one of the lab's two machines.
type Guest int

// The guests, as a test sees them.
const (
	Self Guest = 1
	Peer Guest = 2
)

// IPv4 returns the guest's address. RDMA within one guest uses it too, since 127.0.0.1 has no device.
func (g Guest) IPv4() netip.Addr { return netip.MustParseAddr(fmt.Sprintf("10.9.0.%d", g)) }

// IPv6 returns the guest's global IPv6 address.
func (g Guest) IPv6() netip.Addr { return netip.MustParseAddr(fmt.Sprintf("fd09::%d", g)) }

// Start starts a program, or a role of the test binary, on the guest.
func (g Guest) Start(t testing.TB, c proctest.Cmd) *proctest.Proc {
	t.Helper()
	if !In() {
		t.Fatal("not in the lab: begin the test with labtest.Need(t)")
	}
	if g == Self {
		return proctest.Start(t, c)
	}
	return proctest.StartWith(t, launchOnPeer, c)
}

// Run runs a command on the guest to a successful end and returns its standard output.
func (g Guest) Run(t testing.TB, c proctest.Cmd) string {
	t.Helper()
	return g.Start(t, c).Success()
}

// Shell is Run for a bash script.
func (g Guest) Shell(t testing.TB, script string) string {
	t.Helper()
	return g.Run(t, proctest.Shell(script))
}

// launchOnPeer gives the command this process's environment and directory, as a child would have.
// Each process has a connection of its own, so that nothing stays open between tests.
func launchOnPeer(c proctest.Cmd, stdout, stderr io.Writer) (proctest.Process, error) {
	dir, err := filepath.Abs(c.Dir)
	if err != nil {
		return nil, err
	}
	own := []string{"SELF=" + Peer.IPv4().String(), "PEER=" + Self.IPv4().String(), "LAB_GUEST=2"}
	c.Dir, c.Env = dir, slices.Concat(os.Environ(), own, c.Env)
	conn, err := net.Dial("unix", agent.Socket)
	if err != nil {
		return nil, err
	}
	p, err := agent.NewClient(conn, conn).Launcher(int(Peer))(c, stdout, stderr)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	go func() {
		_ = p.Wait()
		_ = conn.Close()
	}()
	return p, nil
}
