//go:build linux

package transport_test

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// The rdma link cannot be timed without a card, so these tests hold it to what the device model can count.

const smallMessage = 64

// modelPair returns a connection on a new model. Its first bytes have crossed.
func modelPair(t testing.TB, mode transport.WaitMode) (m *model.Model, a, b st.Conn) {
	t.Helper()
	m = model.Start(t)
	a, b = st.Loopback(st.RDMA).Waiting(mode).Pair(t)
	st.Works(t, a, b)
	return m, a, b
}

func writeAll(t testing.TB, w io.Writer, b []byte) {
	if _, err := w.Write(b); err != nil {
		t.Fatal(err)
	}
}

func readAll(t testing.TB, r io.Reader, b []byte) {
	if _, err := io.ReadFull(r, b); err != nil {
		t.Fatal(err)
	}
}

func TestCountsPerSmallWrite(t *testing.T) {
	m, a, b := modelPair(t, transport.WaitAdaptive)
	message := make([]byte, smallMessage)
	start, began := m.Counters(), time.Now()
	const writes = 1000
	for range writes {
		writeAll(t, a, message)
		m.Counters() // the model has caught up after this call, so it misses no doorbell
		readAll(t, b, message)
		a, b = b, a // so every credit rides on a reply
	}
	end := m.Counters()
	st.Equal(t, "the count of inline requests", end.InlineRequests-start.InlineRequests, writes)
	// Each end may also check its path, a few times a second.
	most := writes + 4*uint64(1+time.Since(began)/(250*time.Millisecond))
	if requests, doorbells := end.WorkRequests-start.WorkRequests, end.Doorbells-start.Doorbells; requests > most || doorbells > most {
		t.Errorf("%d writes took %d work requests and %d doorbells, want at most %d", writes, requests, doorbells, most)
	}
}

func TestCountsWhileStreaming(t *testing.T) {
	for name, size := range map[string]int{"64 bytes": smallMessage, "4 KiB": 4 << 10} {
		t.Run(name, func(t *testing.T) {
			m, a, b := modelPair(t, transport.WaitAdaptive)
			start := m.Counters()
			const writes = 10_000
			writer := st.Go(func() error {
				message := make([]byte, size)
				for range writes {
					if _, err := a.Write(message); err != nil {
						return err
					}
				}
				return nil
			})
			st.Eventually(t, "the writer to outrun the reader", func() bool { return st.Ours(a).Stats().Stalls > 0 })
			_, err := io.CopyN(io.Discard, b, int64(writes*size))
			st.Must(t, errors.Join(err, writer.Wait(t)))

			end := m.Counters()
			if signalled := end.SignalledCompletions - start.SignalledCompletions; signalled*16 >= writes {
				t.Errorf("%d signalled completions for %d writes, want under one in 16", signalled, writes)
			}
			st.Equal(t, "the count of receiver-not-ready events", end.RNR, 0)
			st.Equal(t, "the count of completion queue overruns", end.Overruns, 0)
		})
	}
}

func TestCountsNoDeviceCallWhenBusy(t *testing.T) {
	m, a, b := modelPair(t, transport.WaitBusy)
	message := make([]byte, 1<<20)
	exchange := func() {
		for range 200 {
			writeAll(t, a, message[:smallMessage])
			readAll(t, b, message[:smallMessage])
			a, b = b, a
		}
		st.Pass(t, a, b, len(message)) // which blocks the writer too
	}
	// A new lane asks for an event, and so does one that a busy host has left idle for a moment.
	for tries := 1; ; tries++ {
		start := m.Counters()
		exchange()
		end := m.Counters()
		if end.Commands == start.Commands && end.CompletionEvents == start.CompletionEvents {
			break
		}
		if tries == 20 {
			t.Fatalf("an exchange took %d commands and %d completion events", end.Commands-start.Commands, end.CompletionEvents-start.CompletionEvents)
		}
	}
}

// The kernel refuses to pin what the budget would have allowed.
func TestCountsLockedMemory(t *testing.T) {
	const limit, dials = 1 << 20, 10
	m := model.Start(t)
	m.SetLockedLimit(limit)
	link := st.Loopback(st.RDMA)
	link.Options.RingSize = transport.MinRingSize
	listener := link.Listen(t)
	onRDMA := 0
	for range dials {
		dialed, err := link.Dialer().Dial("tcp", listener.Addr().String())
		st.Must(t, err)
		c := st.Keep(t, st.Ours(dialed))
		accepted, err := listener.Accept()
		st.Must(t, err)
		st.Works(t, c, st.Keep(t, accepted))
		if c.Link() == transport.LinkRDMA {
			onRDMA++
			continue
		}
		fallbacks := c.Fallbacks()
		st.Equal(t, "the reason", fallbacks[len(fallbacks)-1].Reason, transport.ReasonLockedMemory)
	}
	if onRDMA == 0 || onRDMA == dials {
		t.Fatalf("%d of %d connections are on rdma, want some but not all", onRDMA, dials)
	}
	st.Eventually(t, "failed attempts to give their memory back", func() bool { return m.Counters().Live.QPs == int64(2*onRDMA) })
	t.Logf("each end pins %d KiB", m.Counters().Live.LockedBytes/int64(2*onRDMA)>>10)
}

// A deafKernel has devices that open and connect, but refuse every remote access.
type deafKernel struct{ kernel.Kernel }

func (k *deafKernel) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	v, err := k.Kernel.OpenVerbs(d)
	return deafVerbs{v}, err
}

type deafVerbs struct{ kernel.Verbs }

func (v deafVerbs) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	if op == abi.IB_USER_VERBS_CMD_REG_MR {
		local := abi.Decode[abi.RegMR](req)
		local.AccessFlags &= abi.IB_UVERBS_ACCESS_LOCAL_WRITE
		req = abi.Bytes(&local)
	}
	return v.Verbs.Command(op, req, resp, driverReq, driverResp)
}

func TestFailedSelfTestFallsBack(t *testing.T) {
	model.Start(t)
	t.Cleanup(kernel.Use(&deafKernel{kernel.Current()}))
	link := st.Loopback(st.RDMA)
	listener := link.Listen(t)
	st.WantText(t, listener.(*transport.Listener).Fallback(), "self-test", "doctor")

	dialed, err := link.Dialer().Dial("tcp", listener.Addr().String())
	st.Must(t, err)
	c := st.Keep(t, st.Ours(dialed))
	fallbacks := c.Fallbacks()
	st.Equal(t, "the link", c.Link(), transport.LinkTCP)
	st.Equal(t, "the reason", fallbacks[len(fallbacks)-1].Reason, transport.ReasonSelfTest)
	accepted, err := listener.Accept()
	st.Must(t, err)
	st.Works(t, c, st.Keep(t, accepted))
}
