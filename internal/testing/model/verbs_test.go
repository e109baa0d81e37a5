//go:build linux

package model_test

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func TestConformance(t *testing.T) {
	for name, blueFlame := range map[string]string{"doorbell": "0", "BlueFlame": "1"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("RINGLANE_MLX5_BLUEFLAME", blueFlame)
			start(t)
			device := openDevice(t)
			if device.Provider() != "mlx5" {
				t.Fatalf("the provider is %s", device.Provider())
			}
			for _, c := range conformance.Checks() {
				t.Run(c.Name, func(t *testing.T) { check(t, c.Run(t.Context(), device)) })
			}
		})
	}
}

func TestCounters(t *testing.T) {
	m := start(t)
	a, b := pair(t, openDevice(t), nil)
	b.receive()
	before := m.Counters()
	a.post(b.writeOf("one"), b.writeOf("two"), verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Signaled, SGL: []verbs.SGE{a.mr.SGE(0, 100)}})
	want := model.Counters{
		Commands: before.Commands, Live: before.Live,
		Doorbells: 1, WorkRequests: 3, InlineRequests: 2, Bytes: 106, SignalledCompletions: 1, ReceiveCompletions: 1,
		Listings: 1, FirmwareCommands: 16, Registrations: 2, Modifications: 6,
	}
	want.Cards[0].Bytes, want.Cards[0].QPs, want.Cards[0].CQs[0] = want.Bytes, 2, 2
	if got := m.Counters(); got != want {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	before.Live.LockedBytes = 0
	if want := (model.Live{Contexts: 1, PDs: 2, MRs: 2, CQs: 2, QPs: 2, CompletionChannels: 2}); before.Live != want {
		t.Errorf("got  %+v\nwant %+v", before.Live, want)
	}
}

// All queues share two registers, so most of these doorbells are overwritten before the model looks.
func TestOverwrittenDoorbells(t *testing.T) {
	m := start(t)
	device := openDevice(t)
	var senders, receivers []*end
	for range 100 {
		a, b := pair(t, device, nil)
		senders, receivers = append(senders, a), append(receivers, b)
	}
	for _, b := range receivers {
		b.receive()
		check(t, b.cq.Arm())
	}
	for _, a := range senders {
		a.post(message("hello"))
	}
	if got := m.Counters(); got.ReceiveCompletions != 100 || got.CompletionEvents != 100 {
		t.Errorf("%d messages and %d events, want 100 of each", got.ReceiveCompletions, got.CompletionEvents)
	}
}

func TestReceiverNotReady(t *testing.T) {
	m := start(t)
	device := openDevice(t)
	a, _ := pair(t, device, func(attr *verbs.QPAttr) { attr.RNRRetry = 3 })
	a.post(message("never taken"))
	a.next(t, verbs.RNRRetryExceeded)
	if got := m.Counters().RNR; got != 4 {
		t.Errorf("%d attempts with 3 retries", got)
	}

	a, b := pair(t, device, nil)
	a.post(message("late"))
	eventually(t, "it is tried more often than any finite count allows", func() bool { return m.Counters().RNR > 4+8 })
	b.receive()
	a.next(t, verbs.Success)
	b.next(t, verbs.Success)
}

func TestMisconnectedQueuePairs(t *testing.T) {
	for name, edit := range map[string]func(*verbs.QPAttr){
		"sequence number": func(a *verbs.QPAttr) { a.SendPSN = 7 },
		"queue pair":      func(a *verbs.QPAttr) { a.DestQPN += 1000 },
		"address":         func(a *verbs.QPAttr) { a.Path.DGID[15] = 2 },
		"RoCE version":    func(a *verbs.QPAttr) { a.Path.SGIDIndex-- },
	} {
		t.Run(name, func(t *testing.T) {
			m := start(t)
			a, b := pair(t, openDevice(t), edit)
			a.post(b.writeOf("lost"))
			a.next(t, verbs.RetryExceeded)
			if got := m.Counters(); got.Timeouts != 3 || got.Bytes != 0 {
				t.Errorf("%d attempts with 2 retries, and %d bytes delivered", got.Timeouts, got.Bytes)
			}
		})
	}
}

func TestUnequalMTUs(t *testing.T) {
	start(t)
	a, b := pair(t, openDevice(t), func(attr *verbs.QPAttr) { attr.PathMTU = verbs.MTU1024 })
	write := verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Signaled, RemoteAddr: a.mr.Addr(), RKey: a.mr.RKey()}
	write.SGL = []verbs.SGE{b.mr.SGE(0, 1024)}
	b.post(write)
	b.next(t, verbs.Success)
	write.SGL = []verbs.SGE{b.mr.SGE(0, 1025)}
	b.post(write)
	b.next(t, verbs.RemoteInvalidRequest)
}

func TestKeyOfAnotherDomain(t *testing.T) {
	start(t)
	device := openDevice(t)
	events := keep(t, device.Subscribe())
	a, b := pair(t, device, nil)
	_, other := pair(t, device, nil)
	a.post(other.writeOf("stray"))
	a.next(t, verbs.RemoteAccessError)
	if e := must(events.Next(patient(t))); e.Kind != verbs.EventQPAccessError || e.QP != b.qp {
		t.Errorf("the responder got %+v", e)
	}
	if other.mr.Bytes()[0] != 0 {
		t.Error("the write landed")
	}
}

func TestCut(t *testing.T) {
	m := start(t)
	a, b := pair(t, openDevice(t), func(attr *verbs.QPAttr) { attr.Timeout, attr.RetryCount = 16, 7 })
	b.receive()
	m.Cut()
	a.post(message("held up"))
	if got := m.Counters(); got.Timeouts == 0 || got.Bytes != 0 {
		t.Fatalf("during the cut: %+v", got)
	}
	m.Mend()
	b.next(t, verbs.Success)

	m.Cut()
	b.post(a.writeOf("lost"))
	b.next(t, verbs.RetryExceeded)
}

func TestCQOverrun(t *testing.T) {
	m := start(t)
	device := openDevice(t)
	events := keep(t, device.Subscribe())
	a, b := keep(t, newEnd(device, verbs.RC, 3)), keep(t, newEnd(device, verbs.RC, 3))
	check(t, a.qp.Activate(attrFor(b)))
	check(t, b.qp.Activate(attrFor(a)))
	write := b.writeOf("x")
	write.Flags = verbs.Signaled
	a.post(write, write, write, write)
	if got := m.Counters().Overruns; got != 0 {
		t.Fatal("four entries overran a ring of four")
	}
	a.post(write)
	if e := must(events.Next(patient(t))); e.Kind != verbs.EventCQError || e.CQ != a.cq {
		t.Errorf("first event: %+v", e)
	}
	if e := must(events.Next(patient(t))); e.Kind != verbs.EventQPFatal || e.QP != a.qp {
		t.Errorf("second event: %+v", e)
	}
	if got := m.Counters().Overruns; got != 1 {
		t.Errorf("%d overruns", got)
	}
}

func TestReceivePostedAfterFailureIsFlushed(t *testing.T) {
	start(t)
	a, _ := pair(t, openDevice(t), nil)
	check(t, a.qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
	a.receive()
	a.next(t, verbs.Flushed)
}

func TestLockedLimit(t *testing.T) {
	m := start(t)
	device := openDevice(t)
	pd := keep(t, must(device.AllocPD()))
	page := os.Getpagesize()
	m.SetLockedLimit(4 * page)
	first := keep(t, must(pd.AllocMR(2*page, verbs.LocalWrite)))
	second := keep(t, must(pd.RegisterMR(first.Bytes()[page-1:page+1], verbs.LocalWrite)))
	_, err := pd.RegisterMR(first.Bytes()[:1], verbs.LocalWrite)
	wantError(t, "a fifth page", err, verbs.ErrLockedMemory)
	_, err = device.CreateCQ(verbs.CQConfig{Entries: 1})
	wantError(t, "a CQ", err, verbs.ErrLockedMemory)
	check(t, second.Close())
	keep(t, must(device.CreateCQ(verbs.CQConfig{Entries: 1})))
}

func TestRegisteringNeedsTheAccess(t *testing.T) {
	start(t)
	pd := keep(t, must(openDevice(t).AllocPD()))
	readOnly := must(syscall.Mmap(-1, 0, 4096, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	_, err := pd.RegisterMR(readOnly, verbs.LocalWrite)
	wantError(t, "writable region on read-only pages", err, syscall.EFAULT)
	check(t, must(pd.RegisterMR(readOnly, verbs.RemoteRead)).Close())
	check(t, syscall.Munmap(readOnly))
}

func TestUnmappedRegionIsAFault(t *testing.T) {
	m := start(t)
	a, b := pair(t, openDevice(t), nil)
	memory := must(syscall.Mmap(-1, 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	defer func() { check(t, syscall.Munmap(memory)) }()
	mr := keep(t, must(b.pd.RegisterMR(memory, allAccess)))
	check(t, syscall.Mprotect(memory, syscall.PROT_NONE)) // as unmapping, but the address is not reused
	a.post(verbs.SendWR{Op: verbs.OpWrite, Inline: []byte("x"), RemoteAddr: mr.Addr(), RKey: mr.RKey()})
	a.next(t, verbs.RetryExceeded)
	if faults := m.Faults(); len(faults) == 0 || !strings.Contains(faults[0], "unmapped") {
		t.Errorf("faults: %q", faults)
	}
}
