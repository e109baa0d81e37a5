//go:build linux

package conformance_test

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
	"github.com/ringlane/ringlane/verbs/mlx5"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A fault is a mistake that a provider could make in each send request.
type fault func(*provider.SendWR)

type (
	faultyContext struct {
		provider.Context
		fault
	}
	faultyPD struct {
		provider.PD
		fault
	}
	faultyQP struct {
		provider.QP
		fault
	}
)

func (c faultyContext) AllocPD() (provider.PD, error) {
	pd, err := c.Context.AllocPD()
	return faultyPD{pd, c.fault}, err
}

func (pd faultyPD) CreateQP(cfg provider.QPConfig) (provider.QP, error) {
	qp, err := pd.PD.CreateQP(cfg)
	return faultyQP{qp, pd.fault}, err
}

func (qp faultyQP) PostSend(wrs []provider.SendWR) (int, error) {
	for i := range wrs {
		wr := wrs[i]
		qp.fault(&wr)
		if _, err := qp.QP.PostSend([]provider.SendWR{wr}); err != nil {
			return i, err
		}
	}
	return len(wrs), nil
}

// faults holds, for some checks, a mistake that the check must notice.
var faults = map[string]fault{
	"self-test":      func(wr *provider.SendWR) { wr.RemoteAddr++ },
	"immediate data": func(wr *provider.SendWR) { wr.Imm = bits.ReverseBytes32(wr.Imm) },
	"write":          func(wr *provider.SendWR) { wr.RemoteAddr++ },
	"read":           func(wr *provider.SendWR) { wr.RemoteAddr++ },
	"atomics":        func(wr *provider.SendWR) { wr.CompareAdd, wr.Swap = wr.Swap, wr.CompareAdd },
	"send":           func(wr *provider.SendWR) { wr.ID = uint64(uint32(wr.ID)) },
	"scatter-gather": func(wr *provider.SendWR) { wr.SGL = wr.SGL[:1] },
	"inline":         func(wr *provider.SendWR) { wr.Inline = wr.Inline[:min(len(wr.Inline), 44)] },
	"wrap-around":    func(wr *provider.SendWR) { wr.Flags |= provider.Signaled },
	"datagrams":      func(wr *provider.SendWR) { wr.Dest.QKey = 0x01234567 },
}

func init() {
	for name, f := range faults {
		provider.Register(provider.Provider{Name: name, Open: func(d provider.Device) (provider.Context, error) {
			c, err := mlx5.Open(d)
			return faultyContext{c, f}, err
		}})
	}
}

func open(t *testing.T, providerName string) *verbs.Context {
	t.Helper()
	t.Setenv("RINGLANE_PROVIDER", providerName)
	c, err := verbs.Open("")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Errorf("a check left something open: %v", err)
		}
	})
	return c
}

func TestChecksNoticeFaults(t *testing.T) {
	leaktest.Check(t)
	model.Start(t)
	checks := conformance.Checks()
	for name := range faults {
		check := checks[slices.IndexFunc(checks, func(c conformance.Check) bool { return c.Name == name })]
		if err := check.Run(t.Context(), open(t, "mlx5")); err != nil {
			t.Errorf("%s, without the fault: %v", name, err)
		}
		if err := check.Run(t.Context(), open(t, name)); err == nil || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s, with the fault: %v", name, err)
		}
	}
}

func TestSelfTestKeepsTheCause(t *testing.T) {
	leaktest.Check(t)
	m := model.Start(t)
	c := open(t, "mlx5")
	m.SetLockedLimit(8192)
	if err := conformance.SelfTest(t.Context(), c); !errors.Is(err, verbs.ErrLockedMemory) {
		t.Errorf("with little locked memory: %v", err)
	}
}

func TestProbeFindsWhatWorks(t *testing.T) {
	all := conformance.Capabilities{WriteImm: true, MaxInline: 256}
	card := func(c model.Card) model.Machine { return model.Machine{Cards: []model.Card{c}} }
	for name, c := range map[string]struct {
		machine  model.Machine
		provider string
		want     conformance.Capabilities
	}{
		"ordinary":          {want: all},
		"foreign GID":       {machine: card(model.Card{ForeignGID: true}), want: all},
		"pins zero page":    {machine: model.Machine{PinsZeroPage: true}, want: all},
		"96 inline bytes":   {machine: card(model.Card{MaxInline: 96}), want: conformance.Capabilities{WriteImm: true, MaxInline: 96}},
		"ignores inline":    {machine: card(model.Card{MaxInline: model.IgnoresInline}), want: conformance.Capabilities{WriteImm: true}},
		"no immediate":      {machine: card(model.Card{NoWriteImm: true}), want: conformance.Capabilities{MaxInline: 256}},
		"cuts inline short": {provider: "inline", want: conformance.Capabilities{WriteImm: true, MaxInline: 32}},
		"garbles immediate": {provider: "immediate data", want: conformance.Capabilities{MaxInline: 256}},
	} {
		t.Run(name, func(t *testing.T) {
			leaktest.Check(t)
			model.StartWith(t, c.machine)
			if got, err := conformance.Probe(t.Context(), open(t, c.provider)); got != c.want || err != nil {
				t.Errorf("got %+v, %v; want %+v", got, err, c.want)
			}
		})
	}
}

func TestDeadLoopbackNamesItsCause(t *testing.T) {
	model.StartWith(t, model.Machine{Cards: []model.Card{{NoLoopback: true}}})
	err := conformance.SelfTest(t.Context(), open(t, ""))
	if !errors.Is(err, verbs.RetryExceeded) || !strings.Contains(err.Error(), "vendor error 0x81") || !strings.Contains(err.Error(), "GID 5 (127.0.0.1)") {
		t.Error(err)
	}
}

func TestChecksSuitLittleInlineRoom(t *testing.T) {
	model.StartWith(t, model.Machine{Cards: []model.Card{{MaxInline: 96, ForeignGID: true, ZeroGUID: true}}, PinsZeroPage: true})
	c := open(t, "")
	for _, check := range conformance.Checks() {
		if err := check.Run(t.Context(), c); err != nil {
			t.Errorf("%s: %v", check.Name, err)
		}
	}
}

// simulateCard gives the process a software device until stop is called.
func simulateCard() (stop func()) {
	m, err := model.New()
	if err != nil {
		panic(err)
	}
	return func() { _ = m.Close() }
}
