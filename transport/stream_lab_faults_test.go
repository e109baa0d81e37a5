//go:build linux

package transport_test

import (
	"fmt"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// watchful lets a connection notice a silent host within a few seconds.
var watchful = net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 2}

func TestLabStreamLossAndOutage(t *testing.T) {
	l := inLab(t)
	guests := []labtest.Guest{labtest.Self, labtest.Peer}
	netem := func(faults string) {
		for _, g := range guests {
			g.Netem(t, faults)
		}
	}
	netem("")
	p := l.StartPeer(t)
	var lossy []st.Conn
	for range 8 {
		lossy = append(lossy, l.Dial(t, p.Address))
	}
	f := startFlow(t, p)

	labtest.Peer.Netem(t, "loss 100%")
	time.Sleep(time.Second)
	labtest.Peer.Netem(t, "")
	f.advance(t)
	st.Must(t, f.conn.Close())
	st.WantAny(t, f.reading.Wait(t), net.ErrClosed)

	gaps := func() uint64 { return labtest.Self.Counter(t, "out_of_seq_request") }
	netem("delay 1ms loss 2% reorder 5%")
	// Soft-RoCE can run out of retries here. That must show as a reset, and must not be the rule.
	if !slices.ContainsFunc(lossy, func(c st.Conn) bool {
		before := gaps()
		err := st.SwapBytes(c, st.Scale(0, 128<<10, 1<<20))
		t.Logf("the transfer's error: %v", err)
		st.WantAny(t, err, nil, syscall.ECONNRESET)
		return err == nil && gaps() > before
	}) {
		t.Error("no transfer both missed a packet and finished")
	}
	netem("")
}

// Each fault ends every call with a reset, within the keep-alive's bound; afterwards rdma works again.
func TestLabStreamCut(t *testing.T) {
	for _, fault := range []struct {
		name   string
		strike func(t *testing.T, p *st.Peer)
		mend   func(t *testing.T, p *st.Peer) *st.Peer
	}{
		{
			"LinkDown",
			func(t *testing.T, _ *st.Peer) { labtest.Peer.Disturb(t, "ip link set eth0 down") },
			func(t *testing.T, p *st.Peer) *st.Peer { labtest.Peer.Restore(t); return p },
		},
		{
			"DeviceRemoved",
			func(t *testing.T, _ *st.Peer) { labtest.Self.Disturb(t, "rdma link delete "+labtest.Device()) },
			func(t *testing.T, p *st.Peer) *st.Peer { labtest.Self.Restore(t); return p },
		},
		{
			"Reboot",
			func(t *testing.T, p *st.Peer) { labtest.Peer.Crash(t, p.Process) },
			func(t *testing.T, p *st.Peer) *st.Peer { return p.Link.StartPeerAt(t, p.Address) },
		},
	} {
		t.Run(fault.name, func(t *testing.T) {
			l := inLab(t)
			if fault.name == "LinkDown" { // the slowest, and to this side much like a reboot
				labtest.NeedLong(t)
			}
			labtest.Peer.Netem(t, "")
			p := l.StartPeer(t)
			idle, sending, receiving := p.Open(t, st.Hold), p.Open(t, st.Sink), startFlow(t, p)
			for _, c := range []st.Conn{idle, sending, receiving.conn} {
				st.Must(t, c.SetKeepAliveConfig(watchful))
			}
			calls := []st.Call{st.GoRead(idle), st.Go(func() error { return st.Flood(sending) }), receiving.reading}
			fault.strike(t, p)
			start := time.Now()
			wantCut(t, calls...)
			if took := time.Since(start); took > 30*time.Second {
				t.Errorf("the calls took %v to fail, want about 3 s", took)
			}
			_, _, _ = idle.Close(), sending.Close(), receiving.conn.Close()
			awaitRDMA(t, fault.mend(t, p))
		})
	}
}

// A stopped process is not a dead host.
func TestLabStreamPausedPeer(t *testing.T) {
	l := inLab(t)
	labtest.NeedLong(t)
	p := l.StartPeer(t)
	c := p.Open(t, st.Echo)
	st.Must(t, c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 5}))
	p.Freeze(t)
	swapping := st.Go(func() error { return roundTrip(c, make([]byte, 1000)) })
	time.Sleep(10 * time.Second)
	swapping.Blocks(t)
	p.Thaw()
	st.Must(t, swapping.Wait(t))
}

func TestLabStreamUnequalMTU(t *testing.T) {
	l := inLab(t)
	for _, smaller := range []labtest.Guest{labtest.Peer, labtest.Self} {
		t.Run(fmt.Sprint("Guest", int(smaller)), func(t *testing.T) {
			smaller.Disturb(t, "ip link set eth0 mtu 1500")
			st.Must(t, st.SwapBytes(l.Dial(t, l.StartPeer(t).Address), 300_000))
		})
	}
}
