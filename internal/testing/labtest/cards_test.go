//go:build linux

package labtest_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// tellSource prints its port, and then the source address of each TCP connection.
var tellSource = proctest.Register("tell-source", func([]string) error {
	l, err := net.Listen("tcp4", ":0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr().(*net.TCPAddr).Port)
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		fmt.Println(c.RemoteAddr().(*net.TCPAddr).IP)
		_ = c.Close()
	}
})

func TestLabSecondCardOverlayAndVirtualIP(t *testing.T) {
	labtest.Need(t)
	labtest.NeedLong(t)
	labtest.AddSecondCard(t)
	labtest.AddOverlay(t)
	second := labtest.Second.IPv4(labtest.Peer)
	server := labtest.Peer.Start(t, tellSource.Cmd())
	port := server.Line()
	dial := func(to, wantSource netip.Addr) {
		t.Helper()
		c, err := net.DialTimeout("tcp", net.JoinHostPort(to.String(), port), time.Minute)
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		server.Expect(wantSource.String())
	}
	dial(labtest.Peer.OverlayIPv4(), labtest.Self.OverlayIPv4())
	dial(labtest.AddVirtualIP(t, labtest.Peer.IPv4()), labtest.Self.IPv4())

	labtest.Peer.RemoveCard(t, labtest.Second)
	labtest.Peer.RestoreCard(t, labtest.Second)
	unblock := labtest.BlockRDMA(t, labtest.Second)
	dial(second, labtest.Second.IPv4(labtest.Self))
	labtest.Peer.Start(t, proctest.Command("rping", "-s", "-a", second.String(), "-p", "7174", "-C", "3"))
	labtest.Peer.AwaitListener(t, 7174)
	client := labtest.Self.Start(t, proctest.Command("rping", "-c", "-a", second.String(), "-p", "7174", "-C", "3", "-V"))
	// Once the request has been sent, the peer's device must not have seen it.
	labtest.Self.Shell(t, "until rdma statistic show link rxe1/1 | grep -q 'sent_pkts [1-9]'; do sleep 0.1; done")
	if counts := labtest.Peer.Shell(t, "rdma statistic show link rxe1/1"); !strings.Contains(counts, "rcvd_pkts 0 ") {
		t.Errorf("packets passed the block: %s", counts)
	}
	unblock()
	client.Success()
}
