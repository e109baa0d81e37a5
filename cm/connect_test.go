//go:build linux

package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/verbs"
)

func filled(n int) []byte { return bytes.Repeat([]byte{byte(n)}, n) }

func (r *rig) sameBytes(got, want []byte) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Errorf("bytes differ:\n got %x\nwant %x", got, want)
	}
}

func TestLabConnection(t *testing.T) {
	r := labRig(t)
	for _, ip := range []netip.Addr{r.self, labtest.Self.IPv6(), linkLocal(r)} {
		r.run(ip.String(), func(r *rig) {
			listener := r.listener(cm.Config{Context: "listener"}, ip)
			client, server, request := r.dial(listener, cm.Params{PrivateData: filled(56)})
			r.sameBytes(request.PrivateData, filled(56))
			if request.QPN != client.qp.Num() || server.Context() != "listener" {
				r.Errorf("the request has QP %d and context %v", request.QPN, server.Context())
			}
			if server.LocalAddr() != client.RemoteAddr() || server.RemoteAddr() != client.LocalAddr() || server.LocalAddr() != at(ip, portOf(listener)) {
				r.Errorf("client %v to %v; server %v from %v", client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
			}
			if client.pd.Context() != server.pd.Context() {
				r.Error("two ids on one device have two contexts")
			}

			r.fails(server.Accept(r.ctx, cm.Params{PrivateData: filled(197)}), unix.EINVAL, "holds 196")
			r.ok(server.Accept(r.ctx, cm.Params{PrivateData: filled(196)}))
			r.sameBytes(r.next(client.ID, cm.EventEstablished).Peer.PrivateData, filled(196))
			r.exchange(client, server)

			server.SetContext("server")
			r.ok(client.StartDisconnect())
			if event := r.next(server.ID, cm.EventDisconnected); event.Context != "server" || event.ID != server.ID {
				r.Errorf("got %+v", event)
			}
			r.ok(server.Disconnect(r.ctx))
			r.next(client.ID, cm.EventDisconnected)
			_, _, err := client.recv(r.ctx)
			r.fails(err, verbs.Flushed, "")
			if ip == r.self {
				r.next(client.ID, cm.EventTimewaitExit)
			}
		})
	}
}

func TestLabWildcardListener(t *testing.T) {
	r := labRig(t)
	listener := r.listener(cm.Config{}, netip.IPv6Unspecified())
	for i, ip := range []netip.Addr{r.self, labtest.Self.IPv6(), linkLocal(r)} {
		client := r.resolved(cm.Config{}, at(ip, portOf(listener)))
		r.ok(client.StartConnect(cm.Params{QPN: uint32(spareQPN + 10 + i)}))
		if id, _ := r.request(listener); id.LocalAddr() != client.RemoteAddr() || id.RemoteAddr() != client.LocalAddr() {
			t.Errorf("a request from %v to %v shows as from %v to %v", client.LocalAddr(), client.RemoteAddr(), id.RemoteAddr(), id.LocalAddr())
		}
	}
}

func linkLocal(r *rig) netip.Addr {
	device, err := r.bound(cm.Config{}, r.self).Device()
	r.ok(err)
	entries, err := device.GIDs()
	r.ok(err)
	for _, e := range entries {
		if ip := e.GID.Addr(); ip.IsLinkLocalUnicast() {
			return ip.WithZone(labtest.Interface)
		}
	}
	r.Fatal("the device has no link-local address")
	return netip.Addr{}
}

type depths struct{ responder, initiator uint8 }

func (d depths) params() cm.Params {
	return cm.Params{ResponderResources: d.responder, InitiatorDepth: d.initiator}
}

func (r *rig) limits(id *cm.ID) depths {
	device, err := id.Device()
	r.ok(err)
	return depths{uint8(device.Attr().MaxResponderResources), uint8(device.Attr().MaxInitiatorDepth)}
}

// hasDepths reads the outcome back from both the queue pair and the id.
func (r *rig) hasDepths(e *end, want depths) {
	r.Helper()
	attr := r.attr(e)
	var id depths
	id.responder, id.initiator = e.Negotiated()
	if qp := (depths{attr.ResponderResources, attr.InitiatorDepth}); qp != want || id != want || attr.State != verbs.StateRTS {
		r.Errorf("the queue pair has %v in %v and the id %v; want %v", qp, attr.State, id, want)
	}
}

func TestLabNegotiation(t *testing.T) { testNegotiation(labRig(t)) }
func TestNegotiation(t *testing.T)    { testNegotiation(modelRig(t)) }

// Devices round both values up to a power of two, so the cases use those.
func testNegotiation(r *rig) {
	listener := r.listener(cm.Config{}, r.self)
	limit, most := r.limits(listener), depths{cm.MaxResponderResources, cm.MaxInitiatorDepth}
	for _, c := range []struct{ connect, accept, client, server depths }{
		{most, most, limit, limit},
		{depths{8, 16}, depths{4, 2}, depths{2, 4}, depths{4, 2}},
		{depths{2, 8}, most, depths{2, 8}, depths{8, 2}},
		{most, depths{4, 8}, depths{8, 4}, depths{4, 8}},
		{depths{2, 2}, depths{16, 2}, depths{2, 2}, depths{16, 2}},
		{depths{}, most, depths{}, depths{}},
	} {
		r.run(fmt.Sprint(c.connect, c.accept), func(r *rig) {
			client, server, _ := r.dial(listener, c.connect.params())
			r.ok(server.Accept(r.ctx, c.accept.params()))
			r.next(client.ID, cm.EventEstablished)
			r.hasDepths(client, c.client)
			r.hasDepths(server, c.server)
		})
	}

	client := r.attach(r.resolved(cm.Config{}, listener.LocalAddr()), cm.QPConfig{})
	_, server, _ := r.dial(listener, most.params())
	for _, over := range []depths{{limit.responder + 1, 0}, {0, limit.initiator + 1}} {
		_, err := client.Connect(r.ctx, over.params())
		r.fails(err, unix.EINVAL, "device's limit")
		r.fails(server.Accept(r.ctx, over.params()), unix.EINVAL, "device's limit")
	}
	r.ok(server.Accept(r.ctx, most.params()))
}

func TestLabQPConfig(t *testing.T) { testQPConfig(labRig(t)) }
func TestQPConfig(t *testing.T)    { testQPConfig(modelRig(t)) }

func testQPConfig(r *rig) {
	listener := r.listener(cm.Config{}, r.self)
	id := r.id(cm.Config{})
	r.ok(id.SetACKTimeout(time.Second))
	r.ok(id.SetTOS(0x68))
	r.ok(id.Resolve(r.ctx, at(r.self, 0), listener.LocalAddr()))
	client := r.attach(id, cm.QPConfig{})
	r.ok(client.StartConnect(depths{1, 1}.params()))
	id, _ = r.request(listener)
	for _, bad := range []cm.QPConfig{{Retries: 8}, {RNRRetries: -2}, {RNRDelay: time.Second}, {ACKTimeout: -1}, {Access: 1 << 9}, {MaxMTU: 6}} {
		r.fails(id.AttachQP(client.qp, bad), unix.EINVAL, "attach")
	}
	server := r.attach(id, cm.QPConfig{
		Access: verbs.RemoteRead, RNRDelay: 10 * time.Microsecond, RNRRetries: cm.NoRetries, ACKTimeout: 4 * time.Second, Retries: 3,
		MaxMTU: verbs.MTU256,
	})
	r.ok(server.Accept(r.ctx, depths{1, 1}.params()))
	if mtu := r.attr(server).PathMTU; mtu != verbs.MTU256 {
		r.Errorf("the path MTU is %v", mtu)
	}

	type settings struct {
		access                                        verbs.Access
		rnrTimer, rnrRetries, timeout, retries, class uint8
	}
	for e, want := range map[*end]settings{client: {0, 12, 7, 18, 6, 0x68}, server: {verbs.RemoteRead, 1, 0, 20, 3, 0x68}} {
		a := r.attr(e)
		if got := (settings{a.Access, a.MinRNRTimer, a.RNRRetry, a.Timeout, a.RetryCount, a.Path.TrafficClass}); got != want {
			r.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestLabByHand(t *testing.T) { testByHand(labRig(t)) }
func TestByHand(t *testing.T)    { testByHand(modelRig(t)) }

func testByHand(r *rig) {
	listener := r.listener(cm.Config{}, r.self)
	client, err := newEnd(r.resolved(cm.Config{}, listener.LocalAddr()))
	r.ok(err)
	r.closeLater(client)
	r.fails(client.StartConnect(cm.Params{}), unix.EINVAL, "no queue pair")
	r.ok(client.StartConnect(cm.Params{QPN: client.qp.Num(), SRQ: true}))
	id, request := r.request(listener)
	server := r.attach(id, cm.QPConfig{})
	r.ok(server.StartAccept(cm.Params{}))
	if reply := r.next(client.ID, cm.EventConnectResponse).Peer; reply.QPN != server.qp.Num() || !request.SRQ {
		r.Errorf("request %+v, reply %+v", request, reply)
	}
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		attr, mask, err := client.InitQPAttr(state)
		r.ok(err)
		r.ok(client.qp.Modify(attr, mask))
	}
	r.ok(client.postRecv(0))

	// The confirmation has not been sent, so only Notify can establish the server.
	r.exchange(client, server)
	r.ok(server.Notify())
	r.next(server.ID, cm.EventEstablished)
	r.ok(server.Notify())
	r.ok(client.Establish())
	r.ok(client.ID.Close())
	r.next(server.ID, cm.EventDisconnected)
}

func TestLabRefusals(t *testing.T) { testRefusals(labRig(t)) }
func TestRefusals(t *testing.T)    { testRefusals(modelRig(t)) }

func testRefusals(r *rig) {
	listener := r.listener(cm.Config{}, r.self)

	r.run("rejected", func(r *rig) {
		client, server, _ := r.dial(listener, cm.Params{})
		r.fails(server.Reject(filled(149)), unix.EINVAL, "holds 148")
		r.ok(server.Reject(filled(148)))
		err := r.next(client.ID, cm.EventRejected).Err
		r.fails(err, cm.RejectConsumer, "refused by the peer")
		rejection, _ := errors.AsType[*cm.RejectError](err)
		r.sameBytes(rejection.PrivateData, filled(148))
		r.fails(server.Accept(r.ctx, cm.Params{}), unix.EINVAL, "not an unanswered request")
	})

	r.run("no listener", func(r *rig) {
		id := r.resolved(cm.Config{}, at(r.peer, 9))
		_, err := id.Connect(r.ctx, cm.Params{QPN: spareQPN, PrivateData: filled(57)})
		r.fails(err, unix.EINVAL, "holds 56")
		_, err = id.Connect(r.ctx, cm.Params{QPN: spareQPN})
		r.fails(err, cm.RejectInvalidServiceID, "nothing listens")
		r.fails(err, unix.ECONNREFUSED, id.RemoteAddr().String())
	})

	r.run("unanswered", func(r *rig) {
		client := r.attach(r.resolved(cm.Config{}, listener.LocalAddr()), cm.QPConfig{})
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		result := make(chan error)
		go func() {
			_, err := client.Connect(ctx, cm.Params{})
			result <- err
		}()
		id, _ := r.request(listener)
		server := r.attach(id, cm.QPConfig{})
		cancel()
		r.fails(<-result, context.Canceled, "connect")
		r.ok(client.ID.Close())
		// Which error it is depends on whether the client's rejection has arrived.
		if err := server.Accept(r.ctx, cm.Params{}); !errors.Is(err, unix.ECONNABORTED) && !errors.Is(err, unix.ECONNREFUSED) {
			r.Errorf("Accept after the client has gone: %v", err)
		}
	})

	r.run("backlog", func(r *rig) {
		small := r.bound(cm.Config{}, r.self)
		r.ok(small.Listen(2))
		first, held, _ := r.dial(small, cm.Params{})
		// The kernel may deliver the next two in either order.
		results := make(chan error, 2)
		for i := range uint32(cap(results)) {
			id := r.resolved(cm.Config{}, small.LocalAddr())
			go func() {
				_, err := id.Connect(r.ctx, cm.Params{QPN: spareQPN + 1 + i})
				results <- err
			}()
		}
		r.fails(<-results, cm.RejectConsumer, "backlog")
		if small.Overflows() != 1 {
			r.Errorf("%d overflows", small.Overflows())
		}
		// Closing the listener rejects only the request that nobody has taken.
		r.ok(small.Close())
		r.fails(<-results, unix.ECONNREFUSED, "")
		r.ok(held.Accept(r.ctx, cm.Params{}))
		r.exchange(held, first)
	})
}
