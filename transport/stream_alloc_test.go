//go:build linux && !race

package transport_test

import (
	"errors"
	"io"
	"testing"
	"time"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// The peer is in another process, so the calls wait, sleep and stall as they would in service.
func TestStreamAllocations(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		p := l.StartPeer(t)
		for _, mode := range []transport.WaitMode{transport.WaitAdaptive, transport.WaitSleep} {
			p.Link = l.Waiting(mode)
			c, buffer := st.Ours(p.Open(t, st.Echo)), make([]byte, 16<<10)
			exchange := func(size int) error {
				_, writeErr := c.Write(buffer[:size])
				_, readErr := io.ReadFull(c, buffer[:size])
				return errors.Join(writeErr, readErr)
			}
			for name, round := range map[string]func() error{
				"64 bytes":      func() error { return exchange(64) },
				"16 KiB":        func() error { return exchange(len(buffer)) },
				"with deadline": func() error { return errors.Join(c.SetDeadline(time.Now().Add(time.Hour)), exchange(64)) },
				"loans": func() error {
					_, reserveErr := c.Reserve(1000)
					commitErr := c.Commit(1000)
					_, peekErr := c.Peek(1000)
					_, discardErr := c.Discard(1000)
					return errors.Join(reserveErr, commitErr, peekErr, discardErr)
				},
			} {
				// AllocsPerRun rounds down, so a run is many rounds: one allocation in ten would show.
				allocations := testing.AllocsPerRun(10, func() {
					for range 10 {
						st.Must(t, round())
					}
				})
				if allocations != 0 {
					t.Errorf("mode %d, %s: %v allocations in ten round trips", mode, name, allocations)
				}
			}
		}
	})
}
