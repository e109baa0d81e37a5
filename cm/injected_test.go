//go:build linux

package cm_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/clayout"
	"github.com/ringlane/ringlane/verbs"
)

// These tests show package cm what no kernel at hand would.

func otherQKey(e *abi.UCMEventResp) {
	param := abi.Decode[abi.UCMUDParam](e.Param.Data[:])
	param.Qkey++
	copy(e.Param.Data[:], abi.Bytes(&param))
}

func TestLabOtherQKey(t *testing.T) { testOtherQKey(labRig(t)) }
func TestOtherQKey(t *testing.T)    { testOtherQKey(modelRig(t)) }

func testOtherQKey(r *rig) {
	r.tap.onEvent(cm.EventEstablished, otherQKey)
	listener := r.listener(datagrams, r.self)
	client := r.resolved(datagrams, listener.LocalAddr())
	r.ok(client.StartConnect(cm.Params{}))
	request, _ := r.request(listener)
	r.ok(request.Accept(r.ctx, cm.Params{QPN: spareQPN}))
	err := r.next(client, cm.EventUnreachable).Err
	r.fails(err, unix.EINVAL, "Q_Key is 0x1234568")
	if _, ok := errors.AsType[*cm.UnreachableError](err); !ok {
		r.Errorf("%v is not an UnreachableError", err)
	}

	r.tap.onEvent(cm.EventMulticastJoin, otherQKey)
	_, err = r.bound(datagrams, r.self).Join(r.ctx, at(netip.MustParseAddr("239.1.4.1"), 0), cm.FullMember)
	r.fails(err, unix.EINVAL, "Q_Key")
}

func TestFailedConnections(t *testing.T) {
	r := modelRig(t)
	connect := func(kind cm.EventType, status int32) error {
		r.tap.onEvent(cm.EventRejected, func(e *abi.UCMEventResp) { e.Event, e.Status = uint32(kind), uint32(status) })
		_, err := r.resolved(cm.Config{}, at(r.peer, 9)).Connect(r.ctx, cm.Params{QPN: spareQPN})
		return err
	}
	err := connect(cm.EventRejected, 24)
	r.fails(err, cm.RejectPortCMRedirect, "does not pass on where to")
	if _, ok := errors.AsType[*cm.RejectError](err); !ok {
		t.Errorf("%v is not a RejectError", err)
	}
	r.fails(connect(cm.EventRejected, 99), cm.RejectReason(99), "reason 99")
	r.fails(connect(cm.EventRejected, -int32(unix.ECONNREFUSED)), cm.RejectConsumer, "")
	r.fails(connect(cm.EventRejected, -int32(unix.ECONNRESET)), cm.RejectConsumer, "")
	r.fails(connect(cm.EventUnreachable, -int32(unix.ETIMEDOUT)), unix.ETIMEDOUT, "UDP port 4791")
	r.fails(connect(cm.EventConnectError, -int32(unix.EPROTO)), unix.EPROTO, "connect")
	r.fails(connect(cm.EventConnectError, 0), unix.EIO, "connect")
	r.fails(connect(cm.EventDisconnected, 0), unix.ECONNRESET, "disconnected")
	r.fails(connect(cm.EventDeviceRemoval, 0), cm.ErrDeviceRemoved, "connect")
}

func TestReplyBeyondTheDevicesLimit(t *testing.T) {
	r := modelRig(t)
	r.tap.onEvent(cm.EventConnectResponse, func(e *abi.UCMEventResp) {
		param := abi.Decode[abi.UCMConnParam](e.Param.Data[:])
		param.ResponderResources = 200
		copy(e.Param.Data[:], abi.Bytes(&param))
	})
	client, server, _ := r.dial(r.listener(cm.Config{}, r.self), cm.Params{})
	r.fails(server.Accept(r.ctx, cm.Params{}), unix.ECONNREFUSED, "")
	r.fails(r.next(client.ID, cm.EventConnectError).Err, unix.EINVAL, "initiator depth of 200")
}

func TestAddrChange(t *testing.T) {
	r := modelRig(t)
	r.tap.onEvent(cm.EventAddrResolved, func(e *abi.UCMEventResp) { e.Event = uint32(cm.EventAddrChange) })
	id := r.id(cm.Config{Context: 7})
	r.ok(id.StartResolveAddr(cm.Addr{}, at(r.peer, 9)))
	if event := r.next(id, cm.EventAddrChange); event.Context != 7 || event.Err != nil {
		t.Errorf("got %+v", event)
	}
	r.ok(id.ResolveRoute(r.ctx))
}

func TestNativeInfiniBandAgainstCHeaders(t *testing.T) {
	c := clayout.Load(t)
	r := modelRig(t)
	native := func(seed uint8, port uint16) cm.IBAddr {
		return cm.IBAddr{
			GID: clayout.GID(seed), PKey: 0x8001, FlowInfo: 0x12345, ScopeID: 7,
			ServiceID: cm.PortSpaceIB.ServiceID(port), ServiceIDMask: 1<<64 - 1,
		}
	}
	src, dst := cm.IB(native(1, 100)), cm.IB(native(2, 200))

	for qpType, want := range map[verbs.QPType]struct {
		sample string
		params cm.Params
	}{
		verbs.RC: {"cm-connect", cm.Params{PrivateData: bytes.Repeat([]byte{0x5a}, 92), QPN: 0x123456, SRQ: true, ResponderResources: 3, InitiatorDepth: 5}},
		verbs.UD: {"cm-sidr", cm.Params{PrivateData: bytes.Repeat([]byte{0x5a}, 216)}},
	} {
		r.run(qpType.String(), func(r *rig) {
			// The model gives the id a device. From there on it sees only queries,
			// and their replies are the samples.
			r.tap.onCommand(nil)
			id := r.bound(cm.Config{PortSpace: cm.PortSpaceIB, QPType: qpType}, r.self)
			var sent []byte
			r.tap.onCommand(func(call call) error {
				switch call.op {
				case abi.RDMA_USER_CM_CMD_GET_EVENT, abi.RDMA_USER_CM_CMD_DESTROY_ID:
					return call.pass()
				case abi.RDMA_USER_CM_CMD_QUERY:
					return sampleReply(call, c)
				case abi.RDMA_USER_CM_CMD_SET_OPTION: // or SetPath would wait for an event
					sent = call.req
					return unix.ENOSYS
				default:
					sent = call.req
					return nil
				}
			})
			r.ok(id.Bind(src))
			r.sameBytes(sent, c["cm-bind"])
			if id.LocalAddr() != src || id.RemoteAddr() != dst {
				r.Errorf("the addresses are %v and %v", id.LocalAddr(), id.RemoteAddr())
			}
			r.ok(id.StartResolveAddr(src, dst))
			r.sameBytes(sent, c["cm-resolve"])

			r.fails(id.SetPath(r.ctx, clayout.Path(3)), unix.ENOSYS, "")
			r.sameBytes(sent, c["cm-set-path"])

			paths, err := id.Paths()
			if err != nil || len(paths) != cm.MaxPaths {
				r.Fatalf("got %d paths, %v", len(paths), err)
			}
			for i, flags := range []uint8{
				cm.PathGMP | cm.PathPrimary, cm.PathPrimary | cm.PathOutbound, cm.PathPrimary | cm.PathInbound,
				cm.PathGMP | cm.PathAlternate, cm.PathAlternate | cm.PathOutbound, cm.PathAlternate | cm.PathInboundReverse,
			} {
				want := clayout.Path(i)
				if want.Preference = flags; paths[i] != want {
					r.Errorf("path %d:\n got %+v\nwant %+v", i, paths[i], want)
				}
			}

			r.ok(id.StartConnect(want.params))
			r.sameBytes(sent, c[want.sample])
		})
	}
}

func sampleReply(call call, samples map[string][]byte) error {
	if abi.Decode[abi.UCMQuery](call.req).Option == abi.RDMA_USER_CM_QUERY_PATH {
		// As the kernel does, leave out a path that would just fit.
		sample := samples["cm-paths"]
		copy(call.resp, sample[:min(len(sample), len(call.resp)-len(abi.Bytes(new(abi.PathRecData))))])
		return nil
	}
	err := call.pass()
	reply, sample := abi.Decode[abi.UCMQueryAddrResp](call.resp), abi.Decode[abi.UCMQueryAddrResp](samples["cm-addrs"])
	reply.SrcAddr, reply.DstAddr = sample.SrcAddr, sample.DstAddr
	copy(call.resp, abi.Bytes(&reply))
	return err
}

// Every command of a connection's life fails in turn: once, and then for good.
func TestEachCommandFails(t *testing.T) {
	r := modelRig(t)
	for _, persistent := range []bool{false, true} {
		for n := int64(1); ; n++ {
			var calls atomic.Int64
			ctx, cancel := context.WithCancel(r.ctx)
			r.tap.onCommand(func(c call) error {
				if c.op == abi.RDMA_USER_CM_CMD_GET_EVENT {
					return c.pass()
				}
				if i := calls.Add(1); i == n || persistent && i > n {
					if c.op == abi.RDMA_USER_CM_CMD_QUERY {
						cancel() // a request that cannot be described is rejected, and NextRequest waits on
					}
					return unix.ENOMEM
				}
				return c.pass()
			})
			err := connectionLife(ctx, r.self)
			cancel()
			r.ok(r.ctx.Err())
			r.until("all is released", func() bool { return r.model.Counters().Live.IDs == 0 })
			if calls.Load() < n {
				r.ok(err)
				break
			}
			if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, context.Canceled) && !errors.Is(err, unix.ECONNREFUSED) {
				t.Fatalf("with command %d failing: %v", n, err)
			}
		}
	}
}

func connectionLife(ctx context.Context, ip netip.Addr) (err error) {
	channel, err := cm.Open()
	if err != nil {
		return err
	}
	var listener, client, server *cm.ID
	var ends []*end
	defer func() {
		err = errors.Join(err, channel.Close())
		for _, e := range ends {
			err = errors.Join(err, e.Close())
		}
	}()
	attach := func(id *cm.ID) error {
		e, err := attachEnd(id, cm.QPConfig{})
		if e != nil {
			ends = append(ends, e)
		}
		return err
	}
	await := func(id *cm.ID) error {
		event, err := id.NextEvent(ctx)
		return errors.Join(err, event.Err)
	}
	for _, step := range []func() error{
		func() (err error) { listener, err = channel.NewID(cm.Config{}); return err },
		func() error { return listener.Bind(at(ip, 0)) },
		func() error { return listener.Listen(0) },
		func() (err error) { client, err = channel.NewID(cm.Config{}); return err },
		func() error { return client.Resolve(ctx, cm.Addr{}, listener.LocalAddr()) },
		func() error { return attach(client) },
		func() error { return client.StartConnect(cm.Params{}) },
		func() (err error) { server, _, err = listener.NextRequest(ctx); return err },
		func() error { return attach(server) },
		func() error { return server.StartAccept(cm.Params{}) },
		func() error { return await(client) },
		func() error { return await(server) },
		func() error { return client.StartDisconnect() },
		func() error { return await(server) },
		func() error { return server.Disconnect(ctx) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func TestUnreadableChannel(t *testing.T) {
	r := modelRig(t)
	var failures atomic.Int64
	r.tap.onCommand(func(c call) error {
		if c.op == abi.RDMA_USER_CM_CMD_GET_EVENT && failures.Add(-1) >= 0 {
			return unix.ENOMEM
		}
		return c.pass()
	})
	listener := r.listener(cm.Config{}, r.self)
	failures.Store(2)
	r.exchange(r.connect(listener))

	id := r.id(cm.Config{})
	failures.Store(1000)
	_ = id.StartResolveAddr(cm.Addr{}, at(r.peer, 9)) // ends the read in progress, if the channel has not failed yet
	r.fails(r.next(listener, cm.EventChannelError).Err, unix.ENOMEM, "open another")
	_, err := r.channel.NewID(cm.Config{})
	r.fails(err, unix.ENOMEM, "open another")
}

func TestCredentialsChange(t *testing.T) {
	r := modelRig(t)
	listener := r.listener(cm.Config{}, r.self)
	client, server := r.connect(listener)
	doomed, other := r.id(cm.Config{}), r.another()

	r.tap.credentials.Add(1)
	r.ok(doomed.Close())
	r.exchange(r.connect(listener))

	r.tap.credentials.Add(1)
	r.ok(server.Migrate(other.channel))
	r.ok(client.StartDisconnect())
	r.next(server.ID, cm.EventDisconnected)

	// An id whose device has gone cannot be migrated, and its event stays behind.
	r.tap.onCommand(func(c call) error {
		if c.op == abi.RDMA_USER_CM_CMD_MIGRATE_ID {
			return unix.ENXIO
		}
		return c.pass()
	})
	r.tap.credentials.Add(1)
	r.fails(listener.SetTOS(0), cm.ErrDeviceRemoved, "")
	r.next(listener, cm.EventDeviceRemoval)
	r.listener(cm.Config{}, r.self)
}
