//go:build linux

package verbs

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/verbs/provider"
)

// scripted is a provider that reports whatever events a test gives it, even for
// objects that are gone: the worst that a race with the kernel can look like.
type scripted struct {
	provider.Context
	async       chan report
	completions chan provider.Token
}

type (
	scriptedChannel struct{ tokens chan provider.Token }
	scriptedPD      struct{ provider.PD }
	scriptedQP      struct{ provider.QP }
	scriptedCQ      struct {
		provider.CQ
		closed bool
	}
)

func (s scripted) QueryDevice() (DeviceAttr, error) { return DeviceAttr{MaxCQE: 1}, nil }
func (s scripted) AllocPD() (provider.PD, error)    { return scriptedPD{}, nil }
func (s scripted) CreateChannel() (provider.Channel, error) {
	return scriptedChannel{s.completions}, nil
}
func (s scripted) CreateCQ(provider.CQConfig) (provider.CQ, error) { return new(scriptedCQ), nil }
func (s scripted) Close() error                                    { close(s.async); return nil }

func (s scripted) NextEvent() (EventKind, uint64, error) {
	r, ok := <-s.async
	if !ok {
		return 0, 0, os.ErrClosed
	}
	return r.kind, r.element, nil
}

func (c scriptedChannel) Next() (provider.Token, error)            { return <-c.tokens, nil }
func (scriptedChannel) SetReadDeadline(time.Time) error            { return nil }
func (scriptedChannel) Close() error                               { return nil }
func (scriptedPD) CreateQP(provider.QPConfig) (provider.QP, error) { return scriptedQP{}, nil }
func (scriptedPD) Close() error                                    { return nil }
func (scriptedQP) Num() uint32                                     { return 1 }
func (scriptedQP) Cap() QPCap                                      { return QPCap{} }
func (scriptedQP) Close() error                                    { return nil }
func (*scriptedCQ) Cap() int                                       { return 1 }
func (cq *scriptedCQ) Close() error                                { cq.closed = true; return nil }

func (cq *scriptedCQ) Notified() {
	if cq.closed {
		panic("the provider was told of an event for a closed CQ")
	}
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func openScripted(t *testing.T) (*Context, scripted) {
	leaktest.Check(t)
	s := scripted{async: make(chan report), completions: make(chan provider.Token, 2)}
	c, err := newContext(Device{}, provider.Provider{Open: func(provider.Device) (provider.Context, error) { return s, nil }})
	check(t, err)
	t.Cleanup(func() { check(t, c.Close()) })
	return c, s
}

func TestReportedEventsOfClosedObjectsAreDropped(t *testing.T) {
	c, s := openScripted(t)
	events := c.Subscribe()
	pd, err1 := c.AllocPD()
	ch, err2 := c.CreateCompChannel()
	check(t, err1, err2)
	create := func(round int) (*CQ, *QP) {
		cq, err := c.CreateCQ(CQConfig{Entries: 1, Channel: ch, UserData: round})
		check(t, err)
		qp, err := pd.CreateQP(QPConfig{SendCQ: cq, UserData: round})
		check(t, err)
		return cq, qp
	}
	cq, qp := create(0)
	for round := 1; round <= 10_000; round++ {
		s.completions <- cq.token
		s.async <- report{EventCQError, uint64(cq.token)}
		s.async <- report{EventQPFatal, uint64(qp.token)}
		check(t, qp.Close(), cq.Close())

		cq, qp = create(round)
		s.completions <- cq.token
		s.async <- report{EventEstablished, uint64(qp.token)}
		notified, err1 := ch.Wait(context.Background())
		e, err2 := events.Next(t.Context())
		check(t, err1, err2)
		if notified != cq || e != (Event{Kind: EventEstablished, QP: qp, UserData: round}) {
			t.Fatalf("round %d: got the CQ of round %v and the event %+v", round, notified.UserData(), e)
		}
	}
	check(t, qp.Close(), cq.Close(), ch.Close(), pd.Close())
	if len(c.sources) != 0 {
		t.Errorf("%d objects are still listed", len(c.sources))
	}
}

func TestUnreadEventsAreBoundedAndCounted(t *testing.T) {
	c, _ := openScripted(t)
	events := c.Subscribe()
	for range maxUnreadEvents + 3 {
		events.add(report{EventPortActive, 1})
	}
	c.MarkRemoved()
	if _, err := events.Next(t.Context()); !errors.Is(err, ErrEventsLost) {
		t.Fatalf("got %v first", err)
	}
	for i := range maxUnreadEvents + 1 {
		want := Event{Kind: EventPortActive, Port: 1}
		if i == maxUnreadEvents {
			want = Event{Kind: EventDeviceFatal} // never lost
		}
		if e, err := events.Next(t.Context()); e != want {
			t.Fatalf("event %d is %+v (%v)", i, e, err)
		}
	}
}
