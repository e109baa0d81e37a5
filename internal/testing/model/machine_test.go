//go:build linux

package model_test

import (
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
)

// pairOn connects two new ends on one card.
func pairOn(t *testing.T, card model.Device) (a, b *end) {
	device := keep(t, must(verbs.Open(card.Name())))
	a, b = keep(t, newEnd(device, verbs.RC, 64)), keep(t, newEnd(device, verbs.RC, 64))
	for own, peer := range map[*end]*end{a: b, b: a} {
		attr := attrFor(peer)
		attr.Path.DGID = card.Addr().As16()
		check(t, own.qp.Activate(attr))
	}
	return a, b
}

func exchange(t *testing.T, a, b *end, want verbs.Status) {
	t.Helper()
	b.receive()
	a.post(message("hello"))
	a.next(t, want)
}

func TestFaultsSpareOtherCardsAndQueuePairs(t *testing.T) {
	for name, c := range map[string]struct {
		harm func(*model.Model, *end)
		want verbs.Status
	}{
		"cut":         {func(m *model.Model, _ *end) { m.Card(1).Cut() }, verbs.RetryExceeded},
		"port down":   {func(m *model.Model, _ *end) { m.Card(1).PortDown() }, verbs.RetryExceeded},
		"failed card": {func(m *model.Model, _ *end) { m.Card(1).FailQPs() }, verbs.Flushed},
		"failed QP":   {func(m *model.Model, e *end) { m.FailQP(e.qp.Num()) }, verbs.Flushed},
		"silent QP":   {func(m *model.Model, e *end) { m.SilenceQP(e.qp.Num(), true) }, verbs.RetryExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			m := startWith(t, model.Machine{Cards: make([]model.Card, 2)})
			a0, b0 := pairOn(t, m.Card(0))
			a1, b1 := pairOn(t, m.Card(1))
			exchange(t, a1, b1, verbs.Success)
			if qps := m.QPs(); len(qps) != 4 || qps[2].Card != 1 || qps[2].Peer != b1.qp.Num() {
				t.Errorf("queue pairs: %+v", qps)
			}
			if cards := m.Counters().Cards; cards[0].Bytes != 0 || cards[1].Bytes != 5 || cards[1].QPs != 2 {
				t.Errorf("counts: %+v", cards[:2])
			}
			c.harm(m, a1)
			exchange(t, a1, b1, c.want)
			exchange(t, a0, b0, verbs.Success)
		})
	}
}

func TestInlineLimit(t *testing.T) {
	startWith(t, model.Machine{Cards: []model.Card{{MaxInline: 96}}})
	e := keep(t, newEnd(openDevice(t), verbs.RC, 8))
	qp := keep(t, must(e.pd.CreateQP(verbs.QPConfig{SendCQ: e.cq, Cap: verbs.QPCap{MaxInline: 96}})))
	if got := qp.Cap().MaxInline; got != 96 {
		t.Errorf("MaxInline is %d", got)
	}
	_, err := e.pd.CreateQP(verbs.QPConfig{SendCQ: e.cq, Cap: verbs.QPCap{MaxInline: 97}})
	wantError(t, "one byte more", err, verbs.ErrInvalid)
}

func TestIgnoredInline(t *testing.T) {
	m := startWith(t, model.Machine{Cards: []model.Card{{MaxInline: model.IgnoresInline}}})
	a, b := pairOn(t, m.Card(0))
	exchange(t, a, b, verbs.LocalProtectionError)
}

func TestSlowFirmwareAndLargePages(t *testing.T) {
	const page, delay = 64 << 10, 2 * time.Millisecond
	m := startWith(t, model.Machine{PageSize: page})
	device := openDevice(t)
	m.SetCommandDelay(delay)
	before, began := m.Counters(), time.Now()
	keep(t, newEnd(device, verbs.RC, 8))
	took, after := time.Since(began), m.Counters()
	if n := after.FirmwareCommands - before.FirmwareCommands; n != 4 || took < 4*delay {
		t.Errorf("a PD, CQ, QP and region took %d commands and %v", n, took)
	}
	if after.Live.LockedBytes != 4*page || after.Registrations != 1 {
		t.Errorf("two queues, their records and a region: %+v", after)
	}
}
