//go:build linux

package verbstest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func testWaitsEnd(t *testing.T, c *verbs.Context) {
	ch := Own(c.CreateCompChannel())(t)
	cq := Own(c.CreateCQ(verbs.CQConfig{Entries: 1, Waitable: true}))(t)
	events, orphan := c.Subscribe(), c.Subscribe()
	for _, w := range []struct {
		name  string
		wait  func(context.Context) error
		close func() error
	}{
		{"channel", func(ctx context.Context) error { return second(ch.Wait(ctx)) }, ch.Close},
		{"CQ", func(ctx context.Context) error { return second(cq.Wait(ctx, make([]verbs.WC, 1))) }, cq.Close},
		{"subscription", func(ctx context.Context) error { return second(events.Next(ctx)) }, events.Close},
		{"context", func(ctx context.Context) error { return second(orphan.Next(ctx)) }, c.Close},
	} {
		timeOut := func() {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			defer cancel()
			wantError(t, w.name+" wait", w.wait(ctx), context.DeadlineExceeded)
		}
		timeOut()
		var wg sync.WaitGroup
		for range 3 {
			wg.Go(func() { wantError(t, w.name+" wait", w.wait(context.Background()), verbs.ErrClosed) })
		}
		timeOut() // behind the others, and without disturbing them
		must(t, w.close())
		wg.Wait()
	}
}

func testCQOverflow(t *testing.T, c *verbs.Context) {
	subscriptions := []*verbs.Subscription{Own(c.Subscribe(), nil)(t), Own(c.Subscribe(), nil)(t)}
	cq := Own(c.CreateCQ(verbs.CQConfig{Entries: 1, UserData: "small"}))(t)
	qp := Own(Own(c.AllocPD())(t).CreateQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, Cap: verbs.QPCap{MaxRecvWR: 8}}))(t)
	must(t, flushReceives(qp, cq.Cap()+1))
	for _, s := range subscriptions {
		if e, err := s.Next(patient(t)); e != (verbs.Event{Kind: verbs.EventCQError, CQ: cq, UserData: "small"}) {
			t.Errorf("the event is %+v (%v)", e, err)
		}
	}
}

// flushReceives makes a new UD queue pair complete n receives, with no traffic.
func flushReceives(qp *verbs.QP, n int) error {
	return errors.Join(
		qp.Activate(verbs.QPAttr{Port: 1, QKey: qkey}),
		second(qp.PostRecv(make([]verbs.RecvWR, n))),
		qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
}

// testCloseRaces closes every object while other goroutines use it. A lapse is a crash.
func testCloseRaces(t *testing.T, c *verbs.Context) {
	for range 20 {
		e := looped(t, c, verbs.UD)
		to, err := path(c, labtest.Self.IPv4(), labtest.Self.IPv4())
		must(t, err)
		ah := Own(e.pd.CreateAH(to))(t)
		var started, stopped sync.WaitGroup
		for _, use := range []func() error{
			func() error {
				return second(e.qp.PostSend([]verbs.SendWR{{Op: verbs.OpSend, Dest: ah.Dest(e.qp.Num(), qkey+1)}}))
			},
			func() error { return e.recv(0, 8192) },
			func() error { return second(e.qp.Query()) },
			func() error { return second(e.cq.Poll(make([]verbs.WC, 64))) },
			e.cq.Arm,
		} {
			started.Add(1)
			stopped.Go(func() {
				_ = use()
				started.Done()
				for range 8 { // too few sends to overflow the CQ
					if err := use(); err != nil && !errors.Is(err, verbs.ErrClosed) && !errors.Is(err, verbs.ErrInvalid) {
						t.Error(err)
					}
					runtime.Gosched()
				}
			})
		}
		started.Wait()
		must(t, errors.Join(ah.Close(), e.Close()))
		stopped.Wait()
	}
}

// A victim is the user data of objects that are destroyed while their events arrive.
type victim struct {
	round    int
	closedAt atomic.Int64 // the clock's reading once Close had returned
}

// testDestroyUnderEvents gives each round's CQ a completion event, its SRQ a limit
// event and its QP a drain event, and destroys them at once or just after one
// of the three has been delivered.
func testDestroyUnderEvents(t *testing.T, c *verbs.Context) {
	rounds := 300
	if labtest.Long() {
		rounds = 10_000
	}
	e := looped(t, c, verbs.UD)
	to, err := path(c, labtest.Self.IPv4(), labtest.Self.IPv4())
	must(t, err)
	ah := Own(e.pd.CreateAH(to))(t)
	ch, events := Own(c.CreateCompChannel())(t), Own(c.Subscribe(), nil)(t)

	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()
	var clock atomic.Int64
	const ofCQ, ofSRQ, ofQP = 0, 1, 2
	var delivered [3]atomic.Int64
	var latest [3]chan *victim
	for i := range latest {
		latest[i] = make(chan *victim, rounds*2)
	}
	for _, next := range []func() (int, any, error){
		func() (int, any, error) {
			cq, err := ch.Wait(ctx)
			if err != nil {
				return 0, nil, err
			}
			return ofCQ, cq.UserData(), nil
		},
		func() (int, any, error) {
			event, err := events.Next(ctx)
			if event.QP != nil {
				return ofQP, event.UserData, err
			}
			return ofSRQ, event.UserData, err
		},
	} {
		wg.Go(func() {
			for {
				began := clock.Add(1)
				i, data, err := next()
				v, ok := data.(*victim)
				if !ok {
					wantError(t, "an event without its user data", err, context.Canceled)
					return
				}
				if closed := v.closedAt.Load(); closed != 0 && closed < began {
					t.Errorf("round %d: an event came after Close", v.round)
				}
				delivered[i].Add(1)
				latest[i] <- v
			}
		})
	}

	for round := range rounds {
		v := &victim{round: round}
		cq, err := c.CreateCQ(verbs.CQConfig{Entries: 4, Channel: ch, UserData: v})
		must(t, err)
		srq, err := e.pd.CreateSRQ(verbs.SRQConfig{MaxWR: 2, UserData: v})
		must(t, err)
		qp, err := e.pd.CreateQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, SRQ: srq, UserData: v})
		must(t, err)
		must(t, errors.Join(qp.Activate(verbs.QPAttr{Port: 1, QKey: qkey}), cq.Arm(), srq.SetLimit(1),
			second(srq.PostRecv([]verbs.RecvWR{{SGL: []verbs.SGE{e.mr.SGE(0, 8192)}}}))))
		must(t, e.do(ctx, verbs.SendWR{Op: verbs.OpSend, Dest: ah.Dest(qp.Num(), qkey)}, verbs.WCSend))
		must(t, qp.Modify(verbs.QPAttr{State: verbs.StateSQD}, verbs.AttrState))
		if round%6 < len(latest) { // proof that events of live objects do arrive
			for got, limit := (*victim)(nil), time.After(30*time.Second); got != v; {
				select {
				case got = <-latest[round%6]:
				case <-limit:
					t.Fatalf("round %d: no event", round)
				}
			}
		}
		must(t, errors.Join(qp.Close(), srq.Close(), cq.Close()))
		v.closedAt.Store(clock.Add(1))
	}
	t.Logf("%d rounds delivered %d CQ, %d SRQ and %d QP events", rounds, delivered[ofCQ].Load(), delivered[ofSRQ].Load(), delivered[ofQP].Load())
}

// pod runs as a user with 8 MiB of locked memory.
var pod = proctest.Register("verbs-pod", func([]string) error {
	c, err := verbs.Open("")
	if err != nil {
		fmt.Println(errors.Is(err, verbs.ErrPermission), errors.Is(err, os.ErrPermission), err)
		return nil
	}
	pd, err := c.AllocPD()
	if err != nil {
		return err
	}
	_, err = pd.AllocMR(9<<20, verbs.LocalWrite)
	fmt.Println(errors.Is(err, verbs.ErrLockedMemory), err)
	return errors.Join(second(pd.AllocMR(7<<20, verbs.LocalWrite)), conformance.SelfTest(context.Background(), c))
})

func testUnprivileged(t *testing.T, c *verbs.Context) {
	cmd := labtest.Unprivileged(pod.Cmd())
	if out := labtest.Self.Run(t, cmd); !strings.HasPrefix(out, "true ") || !strings.Contains(out, "8192 KiB") || !strings.Contains(out, "ulimit -l") {
		t.Errorf("past the locked-memory limit: %s", out)
	}
	node := c.Device().Node
	must(t, os.Chmod(node, 0o600))
	defer func() { must(t, os.Chmod(node, 0o666)) }()
	if out := labtest.Self.Run(t, cmd); !strings.HasPrefix(out, "true true ") || !strings.Contains(out, node) {
		t.Errorf("without permission: %s", out)
	}
}

func testDeviceRemoval(t *testing.T, private *verbs.Context) {
	ctx := patient(t)
	guid := private.Device().GUID
	must(t, private.Close())
	c, err := verbs.OpenShared(guid, verbs.AnyIndex)
	must(t, err)
	events := c.Subscribe()
	e, idle := looped(t, c, verbs.RC), looped(t, c, verbs.UD)
	must(t, idle.qp.AttachMulticast(verbs.GID{0: 0xff, 1: 0x05, 15: 1}, 0))
	must(t, e.do(ctx, e.writeToSelf(), verbs.WCWrite))
	var wg sync.WaitGroup
	wg.Go(func() { wantError(t, "an idle wait", second(idle.await(ctx, verbs.WCRecv)), verbs.ErrDeviceRemoved) })
	wg.Go(func() {
		var err error
		for err == nil {
			err = e.do(ctx, e.writeToSelf(), verbs.WCWrite)
		}
		wantError(t, "traffic", err, verbs.ErrDeviceRemoved)
	})

	removal := labtest.Self.Start(t, proctest.Command("rdma", "link", "delete", labtest.Device()))
	for {
		event, err := events.Next(ctx)
		must(t, err)
		if event.Kind == verbs.EventDeviceFatal {
			break
		}
	}
	wg.Wait()
	wantError(t, "Err", c.Err(), verbs.ErrDeviceRemoved)
	wantError(t, "PostRecv", e.recv(0, 1), verbs.ErrDeviceRemoved)
	wantError(t, "AllocPD", second(c.AllocPD()), verbs.ErrDeviceRemoved)
	wantError(t, "OpenShared", second(verbs.OpenShared(guid, verbs.AnyIndex)), verbs.ErrNoDevice)
	must(t, errors.Join(c.Release(), e.Close(), idle.Close()))
	removal.Success()

	labtest.Self.Restore(t)
	again, err := verbs.OpenShared(guid, verbs.AnyIndex)
	must(t, err)
	must(t, errors.Join(conformance.SelfTest(ctx, again), again.Release()))
}
