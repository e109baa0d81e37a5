//go:build linux

package streamtest

import (
	"bytes"
	"io"
	"net"
	"testing"

	"github.com/ringlane/ringlane/transport"
)

func testStats(t *testing.T, l Link) {
	before := transport.ProcessStats()
	dialed, accepted := l.Pair(t)
	a, b := Ours(dialed), Ours(accepted)
	link := a.Link()
	Equal(t, "the open connections", transport.ProcessStats()[link].Open, before[link].Open+2)
	Equal(t, "whether memory is locked", a.Stats().LockedBytes > 0, l.Name == RDMA)

	// Every way to send and to receive is counted, and peeking is not.
	Pass(t, a, b, 1000)
	Pass(t, reserver{a}, peeker{b}, 200)
	_, err := a.ReadFrom(bytes.NewReader(make([]byte, 30)))
	Must(t, err)
	Must(t, a.CloseWrite())
	_, err = b.Peek(30)
	Must(t, err)
	Equal(t, "the bytes read", b.Stats().BytesRead, 1200)
	_, err = b.WriteTo(io.Discard)
	Must(t, err)
	Equal(t, "the stalls", a.Stats().Stalls+b.Stats().Stalls, 0)
	Equal(t, "the process's bytes written", transport.ProcessStats()[link].BytesWritten, before[link].BytesWritten+1230)

	// If the host holds this up, the flood moves to TCP.
	if l.HasRings() {
		writing := Go(func() error { return Flood(b) })
		Eventually(t, "a stall and a sleep", func() bool { s := b.Stats(); return s.Stalls > 0 && s.Sleeps > 0 })
		Must(t, b.Close())
		WantAny(t, writing.Wait(t), net.ErrClosed)
	}
	_, _ = a.Close(), b.Close()
	Equal(t, "the bytes written", a.Stats().BytesWritten, 1230)
	Equal(t, "the bytes read", b.Stats().BytesRead, 1230)
	Equal(t, "the memory locked after Close", a.Stats().LockedBytes, 0)

	after := transport.ProcessStats()[link]
	Equal(t, "the open connections", after.Open, before[link].Open)
	Equal(t, "the connections ever opened", after.Opened, before[link].Opened+2)
	Equal(t, "the process's bytes read", after.BytesRead, before[link].BytesRead+1230)
	var written uint64
	for link, after := range transport.ProcessStats() {
		written += after.BytesWritten - before[link].BytesWritten
	}
	Equal(t, "the bytes written on all links", written, 1230+b.Stats().BytesWritten)
	Equal(t, "the process's locked memory", after.LockedBytes, before[link].LockedBytes)
}
