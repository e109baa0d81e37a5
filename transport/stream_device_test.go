//go:build linux

package transport_test

import (
	"errors"
	"io"
	"math"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/model"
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

// A duplex is an endless transfer in both directions between two ends in this process, checked as it arrives.
type duplex struct {
	ends  [2]st.Conn
	calls []st.Call
}

func startDuplex(t *testing.T, l st.Link) *duplex {
	a, b := l.Pair(t)
	d := &duplex{ends: [2]st.Conn{a, b}}
	for seed, c := range d.ends {
		d.calls = append(d.calls,
			st.Go(func() error { _, err := st.CopyPattern(c, seed, math.MaxInt, 20_000); return err }),
			st.Go(func() error { _, err := st.ReadPattern(c, 1-seed, math.MaxInt); return err }))
	}
	d.flowsOn(t, transport.LinkRDMA)
	return d
}

// flowsOn waits until both ends are on a link, and have then read more than was in flight.
func (d *duplex) flowsOn(t *testing.T, link transport.Link) {
	t.Helper()
	alive := func() {
		for _, call := range d.calls {
			if len(call) > 0 {
				t.Fatalf("a call has ended: %v", <-call)
			}
		}
	}
	for _, c := range d.ends {
		st.Eventually(t, "the connection to be on "+link.String(), func() bool { alive(); return isOn(c, link) })
		goal := st.Ours(c).Stats().BytesRead + 256<<10
		st.Eventually(t, "bytes to flow on "+link.String(), func() bool { alive(); return st.Ours(c).Stats().BytesRead > goal })
	}
}

func (d *duplex) stop(t *testing.T) {
	t.Helper()
	_, _ = d.ends[0].Close(), d.ends[1].Close()
	for _, call := range d.calls {
		st.WantAny(t, call.Wait(t), net.ErrClosed, io.EOF, syscall.ECONNRESET, syscall.EPIPE)
	}
}

// No call fails and no byte is lost or repeated, whatever happens to RDMA, and the connection returns to it.
func TestStreamOutlivesItsLane(t *testing.T) {
	for name, fault := range map[string]struct{ begin, end func(model.Device) }{
		"DeviceRemoved": {model.Device.Unplug, model.Device.Plug},
		"FabricCut":     {model.Device.Cut, model.Device.Mend},
		"PortDown":      {model.Device.PortDown, model.Device.PortUp},
	} {
		t.Run(name, func(t *testing.T) {
			card, l := startModel(t).Card(0), modelLink
			l.Options.RingSize = 64 << 10
			idle, echo := l.Pair(t)
			st.Go(func() error { _, err := io.Copy(echo, echo); return err })
			d := startDuplex(t, l)
			fault.begin(card)
			d.flowsOn(t, transport.LinkTCP)
			st.Pass(t, idle, idle, 100_000)
			fault.end(card)
			d.flowsOn(t, transport.LinkRDMA)
			d.stop(t)
		})
	}
	t.Run("TwoInARow", func(t *testing.T) {
		card, l := startModel(t).Card(0), modelLink
		l.Options.RingSize = 64 << 10
		d := startDuplex(t, l)
		st.Eventually(t, "a second lane to fail", func() bool {
			if isOn(d.ends[0], transport.LinkRDMA) {
				card.FailQPs()
			}
			return st.Ours(d.ends[0]).Stats().Moves >= 4
		})
		d.flowsOn(t, transport.LinkRDMA)
		for _, c := range d.ends {
			wantMove(t, c, st.RDMA, st.TCP, transport.ReasonFailed)
		}
		d.stop(t)
	})
}

// What was written into a dead lane still arrives if the writer then closes.
func TestStreamCloseAfterCut(t *testing.T) {
	m := startModel(t)
	a, b := modelLink.Pair(t)
	st.Works(t, a, b)
	m.Cut()
	_, err := a.Write(st.Bytes(1, 20_000))
	st.Must(t, errors.Join(err, a.Close()))
	_, err = st.ReadPattern(b, 1, 20_000)
	st.Must(t, err)
	st.WantEOF(t, st.ReadError(b))
}

// A connection that is held to its link ends with it.
func TestStreamFixedLinkFails(t *testing.T) {
	m := startModel(t)
	p := modelLink.StartPeer(t)
	p.Link.Options.FixedLink = true
	required, err := modelLink.Dialer().Dial(st.RDMA, p.Address)
	st.Must(t, err)
	st.Must(t, st.Ask(st.Keep(t, required), st.Request{Script: st.Hold}))
	idle, busy := st.GoRead(required), startFlow(t, p)
	m.Unplug()
	wantCut(t, idle, busy.reading)
	st.Equal(t, "the link after the end", st.LinkOf(busy.conn), st.RDMA)

	d := p.Link.Dialer()
	d.HandshakeTimeout = 100 * time.Millisecond
	c := dialOn(t, d, p.Address, st.TCP)
	st.Must(t, st.Ask(c, st.Request{Script: st.Echo}))
	m.Plug()
	awaitRDMA(t, p)
	for buffer := make([]byte, 64); c.Stats().BytesRead < 200*64; {
		st.Must(t, roundTrip(c, buffer))
	}
	st.Equal(t, "the moves of a busy connection that began on tcp", c.Stats().Moves, 0)
	p.Finish(t)
}

// A server that starts before its device offers it once it is there.
func TestStreamDeviceAppearsLate(t *testing.T) {
	m := startModel(t)
	m.Unplug()
	ln := listenOn(t, modelLink.ListenConfig(), "tcp", "127.0.0.1:0")
	wantReason(t, ln.Fallback(), st.RDMA, transport.ReasonNoDevice)
	p := modelLink.ServeOn(t, ln)
	m.Plug()
	st.Eventually(t, "a dial to land on rdma", func() bool {
		c, err := modelLink.Connect(p.Address)
		return err == nil && c.Close() == nil
	})
}

// One request that goes unanswered costs neither that connection nor the next its link.
func TestStreamLostRequest(t *testing.T) {
	m := startModel(t)
	p := modelLink.Serve(t)
	p.Open(t, st.Echo)
	m.LoseRequests(1)
	d := modelLink.Dialer()
	d.HandshakeTimeout = 100 * time.Millisecond
	first := dialOn(t, d, p.Address, st.TCP)
	st.Must(t, st.Ask(first, st.Request{Script: st.Echo}))
	st.Eventually(t, "a new dial to land on rdma", func() bool {
		c, err := modelLink.Connect(p.Address)
		return err == nil && c.Close() == nil
	})
	awaitLink(t, first, st.RDMA)
}

// A stream that fills its rings all the time gets larger ones.
func TestStreamRingsGrow(t *testing.T) {
	startModel(t)
	a, b := modelLink.Pair(t)
	first := st.Ours(a).Route().RingSize
	writing := st.Go(func() (err error) {
		for chunk := make([]byte, 1<<20); err == nil; {
			_, err = a.Write(chunk)
		}
		return err
	})
	reading := st.Go(func() error { _, err := io.Copy(io.Discard, b); return err })
	st.Eventually(t, "larger rings", func() bool { return st.Ours(b).Route().RingSize > first })
	st.Must(t, errors.Join(a.CloseWrite(), reading.Wait(t)))
	st.WantAny(t, writing.Wait(t), syscall.EPIPE)
	st.Equal(t, "the bytes read", st.Ours(b).Stats().BytesRead, st.Ours(a).Stats().BytesWritten)
}
