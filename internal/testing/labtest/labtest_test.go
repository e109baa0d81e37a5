//go:build linux

package labtest_test

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func TestMain(m *testing.M) { proctest.Main(m) }

var introduce = proctest.Register("introduce", func([]string) error {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	fmt.Println(os.Getenv("SELF"), os.Getuid(), limit.Cur)
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		fmt.Println(in.Text())
	}
	return err
})

func TestLabUnprivilegedRoles(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	for _, g := range []labtest.Guest{labtest.Self, labtest.Peer} {
		p := g.Start(t, labtest.Unprivileged(introduce.Cmd()))
		if got, want := p.Line(), g.IPv4().String()+" 65534 8388608"; got != want {
			t.Errorf("guest %d: got %q, want %q", g, got, want)
		}
		p.CloseStdin()
		p.Success()
	}
}

func TestLabFaultsSpareTheControlPath(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	p := labtest.Peer.Start(t, introduce.Cmd())
	labtest.Peer.Netem(t, "delay 2ms loss 5% reorder 25% duplicate 1% corrupt 1% rate 1mbit")
	labtest.Peer.Netem(t, "")
	if queue := labtest.Peer.Shell(t, "tc qdisc show dev eth0"); !strings.Contains(queue, "netem") || strings.Contains(queue, "%") || strings.Contains(queue, "rate") {
		t.Errorf("want netem with no faults, got %s", queue)
	}
	labtest.Peer.Disturb(t, "ip link set eth0 down")
	p.Send("still here")
	p.Expect("still here")
	labtest.Peer.Crash(t, p)

	addr := labtest.Peer.IPv6().String()
	server := labtest.Peer.Start(t, proctest.Command("rping", "-s", "-a", addr, "-p", "7174", "-C", "3"))
	labtest.Peer.AwaitListener(t, 7174)
	if r := labtest.Peer.Resources(t); r.CMID != 1 {
		t.Errorf("a listener holds %+v, want one id", r)
	}
	labtest.Self.Run(t, proctest.Command("rping", "-c", "-a", addr, "-p", "7174", "-C", "3", "-V"))
	server.Kill()
	if labtest.Peer.Counter(t, "rcvd_pkts") == 0 {
		t.Error("the peer's device counted no packets")
	}
	labtest.Peer.AwaitIdle(t)
}
