package transfer

import (
	"cmp"
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

// checkShares runs a transfer, of which each of two cards must carry 40%, and the stream nothing.
// It tries again after a failover, which a peer's host that pauses for two seconds causes.
func (s setting) checkShares(t *testing.T, p *Peer, total int64, transfer func() error) {
	t.Helper()
	var before, after Stats
	for range 3 {
		s.awaitPath(t, p)
		before = p.Stats()
		st.Must(t, transfer())
		if after = p.Stats(); after.Failovers == before.Failovers {
			break
		}
	}
	st.Equal(t, "failovers", after.Failovers, before.Failovers)
	st.Equal(t, "bytes streamed", after.Streamed, before.Streamed)
	st.Equal(t, "bytes mapped", after.Mapped, 0)
	st.Equal(t, "devices", len(after.Devices), 2)
	for name, bytes := range after.Devices {
		share := float64(bytes-before.Devices[name]) / float64(total)
		if t.Logf("%s carried %.0f%%", name, 100*share); share < 0.4 {
			t.Errorf("%s carried %.0f%%, want 40%%", name, 100*share)
		}
	}
}

func TestStriping(t *testing.T) {
	st.CheckLeaks(t)
	m, s := startModel(t, 2)
	a, b := s.pair(t)
	const size = 8 << 20
	local, remote := alloc(t, a, 1, size, 0), alloc(t, b, 2, size, RemoteRead)
	s.checkShares(t, a, size, func() error { return a.Read(t.Context(), local, remote.Handle(), whole(local)) })
	same(t, "what was read", local.Bytes(), remote.Bytes())
	if moved := m.Counters().Cards[1].Bytes; moved < size*4/10 {
		t.Errorf("the second card saw %d bytes", moved)
	}
}

func TestNamedDevices(t *testing.T) {
	st.CheckLeaks(t)
	_, s := startModel(t, 3)
	s.config.Devices, s.cards = []string{" mlx5_1, mlx5_2"}, 2
	a, b := s.pair(t)
	works(t, a, b)
	_, usesFirst := a.Stats().Devices["mlx5_0"]
	st.Equal(t, "the first device is used", usesFirst, false)

	s.config.Devices, s.cards = []string{"mlx5_9"}, 0
	a, b = s.pair(t)
	works(t, a, b)
	st.WantText(t, a.Fallback(), "mlx5_9", "Config.Devices")
}

func TestCountsPerBatch(t *testing.T) {
	st.CheckLeaks(t)
	m, s := startModel(t, 2)
	s.Link, s.config.Wait = s.Waiting(transport.WaitBusy), transport.WaitBusy
	a, b := s.pair(t)
	const blocks, block = 32, 4096
	local, remote := alloc(t, a, 1, blocks*block, 0), alloc(t, b, 2, blocks*block, readWrite)
	var ranges []Range
	for at := int64(0); at < blocks*block; at += block {
		ranges = append(ranges, Range{at, at, block})
	}
	ctx, h := t.Context(), remote.Handle()
	st.Must(t, a.Read(ctx, local, h, ranges...))
	type counts struct{ doorbells, requests, completions, registrations, systemCalls uint64 }
	const batches = 20
	want := counts{doorbells: 2 * batches, requests: blocks * batches, completions: 2 * batches}
	var got counts
	for range 5 { // the stream may still be returning credit for the first round's request
		before := m.Counters()
		for range batches / 2 {
			st.Must(t, cmp.Or(a.Read(ctx, local, h, ranges...), a.Write(ctx, local, h, ranges...)))
		}
		after := m.Counters()
		got = counts{
			after.Doorbells - before.Doorbells, after.WorkRequests - before.WorkRequests, after.SignalledCompletions - before.SignalledCompletions,
			after.Registrations - before.Registrations, after.Commands + after.EventReads - before.Commands - before.EventReads,
		}
		if got == want {
			return
		}
	}
	t.Errorf("%d batches on two cards cost %+v, want %+v", batches, got, want)
}

// A call that polls needs no completion event, even for a batch that does not fit the queues.
func TestLongBatchAsksForNoEvent(t *testing.T) {
	st.CheckLeaks(t)
	m, s := startModel(t, 2)
	s.Link, s.config.Wait = s.Waiting(transport.WaitBusy), transport.WaitBusy
	a, b := s.pair(t)
	local, h := alloc(t, a, 1, 64, 0), alloc(t, b, 2, 64, RemoteRead).Handle()
	ranges := repeated(local, 3*side.RailDepth)
	var calls uint64
	for range 5 { // the first registers the regions, and the stream may return credit for that
		before := systemCalls(m)
		st.Must(t, a.Read(t.Context(), local, h, ranges...))
		if calls = systemCalls(m) - before; calls == 0 {
			return
		}
	}
	t.Errorf("a batch cost %d system calls", calls)
}

// systemCalls returns how many calls the model's kernel has served.
func systemCalls(m *model.Model) uint64 {
	c := m.Counters()
	return c.Commands + c.EventReads
}

func TestRegistrationsForManyPeers(t *testing.T) {
	const peers = 3
	for trust, want := range map[bool]uint64{false: peers, true: 1} {
		t.Run(map[bool]string{false: "default", true: "TrustPeers"}[trust], func(t *testing.T) {
			st.CheckLeaks(t)
			m, s := startModel(t, 1)
			s.config.TrustPeers = trust
			reader, owner := s.engine(t), s.engine(t)
			var readers [peers]*Peer
			var served *Peer
			for i := range readers {
				readers[i], served = s.join(t, reader, owner)
			}
			local, remote := alloc(t, readers[0], 1, 1000, 0), alloc(t, served, 2, 1000, RemoteRead)
			before := m.Counters().Registrations
			for _, p := range readers {
				st.Must(t, cmp.Or(p.Read(t.Context(), local, remote.Handle(), whole(local)), p.Read(t.Context(), local, remote.Handle(), whole(local))))
				s.checkPath(t, p)
			}
			st.Equal(t, "registrations, less the local region's one", m.Counters().Registrations-before-1, want)
		})
	}
}

func TestPastTheLockedLimit(t *testing.T) {
	st.CheckLeaks(t)
	m, s := startModel(t, 1)
	a, b := s.pair(t)
	m.SetLockedLimit(int(m.Counters().Live.LockedBytes) + 1<<20)
	small, large := alloc(t, a, 1, 1000, readWrite), alloc(t, b, 2, 2<<20, readWrite)
	st.Must(t, a.Read(t.Context(), small, large.Handle(), whole(small)))
	same(t, "what was read", small.Bytes(), large.Bytes()[:1000])
	st.WantText(t, a.Fallback(), "the peer says", "locked memory")
	st.Must(t, b.Write(t.Context(), large, small.Handle(), Range{5000, 0, 1000}))
	same(t, "what was written", small.Bytes(), large.Bytes()[5000:6000])
	st.WantAny(t, b.Fallback(), verbs.ErrLockedMemory)
	st.Equal(t, "bytes streamed", a.Stats().Streamed+b.Stats().Streamed, 2000)
}

// railQPs returns the queue pairs that were made after the connection's own two.
func railQPs(m *model.Model) []model.QP { return m.QPs()[2:] }

func TestCardFails(t *testing.T) {
	for name, c := range map[string]struct{ harm, mend func(*model.Model) }{
		"removed":     {func(m *model.Model) { m.Card(1).Unplug() }, func(m *model.Model) { m.Card(1).Plug() }},
		"queue pairs": {func(m *model.Model) { m.Card(1).FailQPs() }, func(*model.Model) {}},
		"cable":       {func(m *model.Model) { m.Card(1).Cut() }, func(m *model.Model) { m.Card(1).Mend() }},
		"all rails": {func(m *model.Model) {
			for _, qp := range railQPs(m) {
				m.FailQP(qp.Number)
			}
		}, func(*model.Model) {}},
	} {
		t.Run(name, func(t *testing.T) {
			st.CheckLeaks(t)
			m, s := startModel(t, 2)
			a, b := s.pair(t)
			remote := alloc(t, b, 2, regionSize, readWrite)
			mirror := newMirror(t, a, remote.Handle(), 2)
			st.Must(t, mirror.round(t.Context(), func() { c.harm(m) }))
			st.Eventually(t, "a failover", func() bool {
				st.Must(t, mirror.rounds(t.Context(), 1))
				return a.Stats().Failovers > 0
			})
			c.mend(m)
			carried := a.Stats().Devices["mlx5_1"]
			st.Eventually(t, "the card to carry again", func() bool {
				st.Must(t, mirror.rounds(t.Context(), 1))
				stats := a.Stats()
				return stats.Cards == 2 && stats.Devices["mlx5_1"] > carried
			})
			same(t, "the remote region", remote.Bytes(), mirror.wantRemote)
		})
	}
}

// A write is sent again only after the owner has destroyed the queue pair that it first went to.
func TestFenceComesFirst(t *testing.T) {
	st.CheckLeaks(t)
	m, s := startModel(t, 2)
	server, address := s.startServer(t)
	p := s.dial(t, address)
	local, h := alloc(t, p, 1, regionSize, 0), ask(t, p, "alloc 2 %d %d", regionSize, readWrite)
	st.Must(t, p.Write(t.Context(), local, h, Range{Length: 1}))
	server.Signal(syscall.SIGSTOP)
	m.Card(1).Cut()
	batch := Batch{Local: local, Remote: h, Ranges: []Range{whole(local)}}
	st.Must(t, p.StartWrite(t.Context(), &batch))
	m.Card(1).FailQPs()
	st.Eventually(t, "the failure", func() bool { return !batch.Done() && p.Stats().Failovers == 1 })
	waiting := st.Go(func() error { return batch.Wait(t.Context()) })
	for range 10 {
		waiting.Blocks(t)
	}
	server.Signal(syscall.SIGCONT)
	st.Must(t, waiting.Wait(t))
	st.Equal(t, "the digest", wire.Uint64(ask(t, p, "digest")), xxhash.Sum64(local.Bytes()))
}

func TestCancelOnSilentCard(t *testing.T) {
	st.CheckLeaks(t)
	m, s := startModel(t, 2)
	a, b := s.pair(t)
	local, remote := alloc(t, a, 1, regionSize, 0), alloc(t, b, 2, regionSize, readWrite)
	st.Must(t, a.Read(t.Context(), local, remote.Handle(), Range{Length: 1}))
	m.Card(1).Cut()
	batch := Batch{Local: local, Remote: remote.Handle(), Ranges: []Range{whole(local)}}
	st.Must(t, a.StartRead(t.Context(), &batch))
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	st.WantAny(t, batch.Wait(ctx), context.DeadlineExceeded)
	clear(local.Bytes())
	m.Card(1).Mend()
	works(t, a, b)
	same(t, "the local region", local.Bytes(), make([]byte, regionSize))
	st.Equal(t, "the silent rail was given up", a.Stats().Failovers > 0, true)
}

func TestLabTwoCards(t *testing.T) {
	labtest.Need(t)
	labtest.AddSecondCard(t)
	st.CheckLeaks(t)
	s := setting{Link: st.Lab(), cards: 2}
	_, address := s.startServer(t)
	p := s.dial(t, address)
	const size, times = 512 << 10, 20
	m := newMirror(t, p, ask(t, p, "alloc 7 %d %d", size, readWrite), 7)
	s.checkShares(t, p, size*times, func() error { return p.Read(t.Context(), m.local, m.remote, repeated(m.local, times)...) })
	s.checkShares(t, p, size*times, func() error { return p.Write(t.Context(), m.local, m.remote, repeated(m.local, times)...) })
	copy(m.wantLocal, m.wantRemote)

	for _, guest := range []labtest.Guest{labtest.Peer, labtest.Self}[:st.Scale(1, 1, 2)] {
		ctx, stop := context.WithCancel(t.Context())
		running := st.Go(func() (err error) {
			for ctx.Err() == nil && err == nil {
				err = m.rounds(t.Context(), 1)
			}
			return err
		})
		failovers := p.Stats().Failovers
		guest.RemoveCard(t, labtest.Second)
		st.Eventually(t, "a failover", func() bool { return p.Stats().Failovers > failovers })
		stop()
		st.Must(t, cmp.Or(running.Wait(t), m.rounds(t.Context(), 2)))
		st.Equal(t, "the digest", wire.Uint64(ask(t, p, "digest")), xxhash.Sum64(m.wantRemote))
		guest.RestoreCard(t, labtest.Second)
		s.awaitPath(t, p)
	}
}
