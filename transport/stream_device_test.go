//go:build linux

package transport_test

import (
	"math"
	"syscall"
	"testing"
	"time"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// A flow is an endless transfer from a peer, checked as it arrives.
type flow struct {
	conn    *transport.Conn
	reading st.Call
}

func startFlow(t *testing.T, p *st.Peer) flow {
	t.Helper()
	c := st.Ours(p.OpenWith(t, st.Request{Script: st.Send, Seed: 1, Size: math.MaxInt}))
	f := flow{c, st.Go(func() error { _, err := st.ReadPattern(c, 1, math.MaxInt); return err })}
	f.advance(t)
	return f
}

// advance waits for more bytes than a ring can have held.
func (f flow) advance(t *testing.T) {
	t.Helper()
	goal := f.conn.Stats().BytesRead + 3*uint64(f.conn.MaxLoan())
	st.Eventually(t, "the transfer to go on", func() bool { return len(f.reading) > 0 || f.conn.Stats().BytesRead > goal })
	f.reading.Blocks(t)
}

// wantCut checks that calls on cut streams end with a reset, never with EOF or wrong bytes.
func wantCut(t *testing.T, calls ...st.Call) {
	t.Helper()
	for _, call := range calls {
		st.WantAny(t, call.Wait(t), syscall.ECONNRESET)
	}
}

// awaitRDMA dials until the peer is back on rdma, and checks that it works there.
func awaitRDMA(t *testing.T, p *st.Peer) {
	t.Helper()
	st.Eventually(t, "rdma to work again", func() bool {
		d := p.Link.Dialer()
		d.Timeout = 5 * time.Second
		c, err := d.Dial(st.RDMA, p.Address)
		if err != nil {
			time.Sleep(50 * time.Millisecond)
			return false
		}
		st.Must(t, st.SwapBytes(st.Keep(t, st.Ours(c)), 100_000))
		return true
	})
}

func TestStreamDeviceRemoved(t *testing.T) {
	m := startModel(t)
	p := modelLink.StartPeer(t)
	idle, busy := st.GoRead(p.Open(t, st.Hold)), startFlow(t, p)
	m.Unplug()
	wantCut(t, idle, busy.reading)
	st.Must(t, st.SwapBytes(dialOn(t, modelLink.Dialer(), p.Address, st.TCP), 1000))
	m.Plug()
	awaitRDMA(t, p)
	p.Finish(t)
}

// The fabric loses every packet while TCP still works.
func TestStreamFabricCut(t *testing.T) {
	m := startModel(t)
	p := modelLink.Serve(t)
	busy, survivor := p.Open(t, st.Echo), p.Open(t, st.Echo)
	closing := map[int]st.Conn{1: p.Open(t, st.Hold), 3600: p.Open(t, st.Hold)} // by linger
	m.Cut()
	var closes []st.Call
	for linger, c := range closing {
		st.Must(t, c.SetLinger(linger))
		_, err := c.Write([]byte("lost"))
		st.Must(t, err)
		closes = append(closes, st.Go(c.Close))
	}
	wantCut(t, st.Go(func() error { return st.Flood(busy) }), st.GoRead(busy))
	for _, closed := range closes {
		st.WantOpError(t, closed.Wait(t), "close", syscall.ETIMEDOUT)
	}
	m.Mend()
	st.Pass(t, survivor, survivor, 1000)
}
