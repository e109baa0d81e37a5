//go:build linux

package model_test

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

func TestMain(m *testing.M) { proctest.Main(m) }

const (
	patience  = time.Minute
	allAccess = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
	gidIPv4   = 5 // the RoCE v2 entry of 127.0.0.1
)

var loopback = netip.MustParseAddr("127.0.0.1")

// start gives a test a model, and checks that the test leaves nothing in it.
func start(t testing.TB) *model.Model {
	t.Helper()
	return startWith(t, model.Machine{})
}

func startWith(t testing.TB, machine model.Machine) *model.Model {
	t.Helper()
	leaktest.Check(t)
	m := model.StartWith(t, machine)
	t.Cleanup(func() {
		if !t.Failed() {
			eventually(t, "everything is released", func() bool { return m.Counters().Live == model.Live{} })
		}
	})
	return m
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never came true that %s", what)
		}
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// must is for set-up, whose failure ends the test.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// keep closes c when the test ends.
func keep[T io.Closer](t testing.TB, c T) T {
	t.Cleanup(func() { _ = c.Close() }) // the test may have closed it; leaks are counted by start
	return c
}

// An end is a queue pair with all that it needs.
type end struct {
	pd *verbs.PD
	cq *verbs.CQ
	qp *verbs.QP
	mr *verbs.MR
}

func newEnd(device *verbs.Context, kind verbs.QPType, completions int) *end {
	e := &end{pd: must(device.AllocPD())}
	e.cq = must(device.CreateCQ(verbs.CQConfig{Entries: completions, Waitable: true}))
	e.qp = must(e.pd.CreateQP(verbs.QPConfig{
		Type: kind, SendCQ: e.cq, Cap: verbs.QPCap{MaxSendWR: 32, MaxRecvWR: 32, MaxInline: 64},
	}))
	e.mr = must(e.pd.AllocMR(8192, allAccess))
	return e
}

func (e *end) Close() error {
	return errors.Join(e.qp.Close(), e.mr.Close(), e.cq.Close(), e.pd.Close())
}

// attrFor returns attributes that connect to peer.
func attrFor(peer *end) verbs.QPAttr {
	return verbs.QPAttr{
		Port: 1, Access: allAccess &^ verbs.LocalWrite, PathMTU: verbs.MTU4096, DestQPN: peer.qp.Num(),
		Path:    verbs.AHAttr{Port: 1, Global: true, DGID: loopback.As16(), SGIDIndex: gidIPv4, HopLimit: 1},
		Timeout: 8, RetryCount: 2, RNRRetry: 7, MinRNRTimer: 12, InitiatorDepth: 1, ResponderResources: 1,
	}
}

// pair connects two new ends. edit, if not nil, changes the attributes of the first.
func pair(t testing.TB, device *verbs.Context, edit func(*verbs.QPAttr)) (a, b *end) {
	t.Helper()
	a, b = keep(t, newEnd(device, verbs.RC, 64)), keep(t, newEnd(device, verbs.RC, 64))
	attr := attrFor(b)
	if edit != nil {
		edit(&attr)
	}
	check(t, a.qp.Activate(attr))
	check(t, b.qp.Activate(attrFor(a)))
	return a, b
}

func openDevice(t testing.TB) *verbs.Context { return keep(t, must(verbs.Open(model.DeviceName))) }

func (e *end) post(wrs ...verbs.SendWR) { must(e.qp.PostSend(wrs)) }

func (e *end) receive() { must(e.qp.PostRecv([]verbs.RecvWR{{SGL: []verbs.SGE{e.mr.SGE(0, 8192)}}})) }

func (e *end) next(t testing.TB, want verbs.Status) verbs.WC {
	t.Helper()
	var wcs [1]verbs.WC
	if _, err := e.cq.Wait(patient(t), wcs[:]); err != nil || wcs[0].Status != want {
		t.Fatalf("completion with %q (%v), want %q", wcs[0].Status, err, want)
	}
	return wcs[0]
}

func message(text string) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Signaled, Inline: []byte(text)}
}

func (e *end) writeOf(text string) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpWrite, Inline: []byte(text), RemoteAddr: e.mr.Addr(), RKey: e.mr.RKey()}
}
