//go:build linux

package cm_test

import (
	"net/netip"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
)

func TestVirtualFunctionsWithZeroGUIDs(t *testing.T) {
	r := machineRig(t, model.Machine{Cards: []model.Card{{ZeroGUID: true}, {ZeroGUID: true}}})
	second := r.model.Card(1)
	client, server := r.connect(r.listener(cm.Config{}, second.Addr()))
	r.exchange(client, server)
	if name := client.pd.Context().Device().Name; name != second.Name() {
		t.Errorf("the connection is on %s", name)
	}
	_, err := r.bound(datagrams, second.Addr()).Join(r.ctx, at(netip.MustParseAddr("239.1.4.2"), 0), cm.FullMember)
	r.ok(err)

	other, err := newEnd(r.bound(cm.Config{}, r.self))
	r.ok(err)
	r.closeLater(other)
	r.fails(r.bound(cm.Config{}, second.Addr()).AttachQP(other.qp, cm.QPConfig{}), unix.EINVAL, "another device")
}

func TestConnectingTakesThreeTransitionsAnEnd(t *testing.T) {
	r := modelRig(t)
	r.exchange(r.connect(r.listener(cm.Config{}, r.self)))
	if n := r.model.Counters().Modifications; n != 6 {
		t.Errorf("%d modifications of two queue pairs", n)
	}
}

func TestSlowTransitionHoldsUpOnlyItsOwnID(t *testing.T) {
	r := modelRig(t)
	listener := r.listener(cm.Config{}, r.self)
	slow, server, _ := r.dial(listener, cm.Params{})
	events := make(chan cm.EventType, 4)
	slow.SetHandler(func(e cm.Event) { events <- e.Type })

	// The server asks for its attributes first, and then the client.
	var steps atomic.Int32
	stalled, resume := make(chan struct{}), make(chan struct{})
	r.tap.onCommand(func(c call) error {
		if c.op == abi.RDMA_USER_CM_CMD_INIT_QP_ATTR && abi.Decode[abi.UCMInitQPAttr](c.req).QPState == uint32(verbs.StateRTR) && steps.Add(1) == 2 {
			close(stalled)
			select {
			case <-resume:
			case <-r.ctx.Done():
			}
		}
		return c.pass()
	})
	r.ok(server.StartAccept(cm.Params{}))
	<-stalled
	r.exchange(r.connect(listener))
	close(resume)
	r.next(server.ID, cm.EventEstablished)
	r.ok(server.StartDisconnect())
	if first, second := <-events, <-events; first != cm.EventEstablished || second != cm.EventDisconnected {
		t.Errorf("the slow id got %v and then %v", first, second)
	}
}
