//go:build linux

package cm

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

type phase uint8

const (
	phaseIdle         phase = iota
	phaseRequested          // a request that awaits Accept or Reject
	phaseConnecting         // Connect awaits the reply
	phaseResponded          // the reply awaits Establish
	phaseAccepting          // Accept awaits the peer's confirmation
	phaseEstablished        // until EventDisconnected
	phaseDisconnected       // EventDisconnected has come
	phaseEnded              // refused, failed, or a finished datagram exchange
)

// connection is the state of an id's handshake.
type connection struct {
	phase phase
	// What was asked for, by either side, and after the reply what was agreed.
	responderResources, initiatorDepth uint8

	heldIn      *backlog // of an unanswered request
	listenerQPN uint32
	qkey        uint32 // that a SIDR reply must have
}

func (id *ID) datagram() bool { return id.qpType == verbs.UD }

var connectAnswers = []EventType{EventEstablished, EventConnectResponse, EventConnectError, EventUnreachable, EventRejected}

// Connect connects a resolved id, takes its attached queue pair to the
// ready-to-send state, and returns the peer's reply. A refusal is a
// [*RejectError] and silence an [*UnreachableError]. The kernel can wait for
// minutes, so ctx should have a deadline. After any error, close the id.
//
// With no queue pair attached, Connect returns when the reply arrives, and the
// caller goes on with InitQPAttr and Establish.
//
// On a datagram id Connect resolves the service instead (SIDR), needs no queue
// pair, and returns where to send. Every failure is an [*UnreachableError].
func (id *ID) Connect(ctx context.Context, p Params) (Peer, error) {
	event, err := id.await(ctx, "connect", &waiter{answers: connectAnswers}, func() error { return id.connect(p) })
	if err != nil {
		return Peer{}, err
	}
	return event.Peer, nil
}

// StartConnect sends a connection or SIDR request from a resolved id, and returns
// without waiting for the answer. [EventEstablished] follows, or
// [EventConnectResponse] with no queue pair attached, or an event with an error.
func (id *ID) StartConnect(p Params) error {
	return id.do("connect", func() error { return id.connect(p) })
}

func (id *ID) connect(p Params) error {
	const cure = "resolve the address and the route first, and connect once"
	if !id.device.known() || id.phase != phaseIdle {
		return invalid(cure)
	}
	param, err := id.encodeParams(p, messageRequest, MaxResponderResources, MaxInitiatorDepth)
	if err != nil {
		return err
	}
	req := abi.UCMConnect{ConnParam: param, ID: id.handle}
	if err := id.command(abi.RDMA_USER_CM_CMD_CONNECT, abi.Bytes(&req), nil); err != nil {
		return inOrder(err, cure)
	}
	id.phase, id.qkey = phaseConnecting, param.Qkey
	id.responderResources, id.initiatorDepth = param.ResponderResources, param.InitiatorDepth
	return nil
}

// onResponse handles the acceptance of this side's request.
func (id *ID) onResponse(peer Peer) (EventType, error) {
	id.phase = phaseResponded
	// The peer will use all that it has announced, and this side no more than it asked for.
	id.responderResources = peer.ResponderResources
	id.initiatorDepth = min(id.initiatorDepth, peer.InitiatorDepth)
	var err error
	switch {
	case peer.ResponderResources > id.device.maxResponderResources:
		err = invalid("the peer's initiator depth of %d exceeds this device's %d responder resources",
			peer.ResponderResources, id.device.maxResponderResources)
	case id.qp == nil:
		return EventConnectResponse, nil
	default:
		if err = id.readyQP(); err == nil {
			err = id.establish()
		}
	}
	if err != nil {
		return EventConnectError, errors.Join(err, id.reject(nil), id.flushQP())
	}
	return EventEstablished, nil
}

// onEstablished handles a SIDR reply, the confirmation of an Accept, or on iWARP
// the acceptance of this side's request.
func (id *ID) onEstablished(peer Peer) (EventType, error) {
	if !id.datagram() {
		if id.phase == phaseConnecting {
			id.responderResources, id.initiatorDepth = peer.ResponderResources, peer.InitiatorDepth
		}
		id.phase = phaseEstablished
		return EventEstablished, nil
	}
	id.phase = phaseEnded
	// The kernel checks this only if the id already has a Q_Key (cma_sidr_rep_handler).
	if peer.QKey != id.qkey {
		return EventUnreachable, &UnreachableError{Err: wrongQKey(peer.QKey, id.qkey)}
	}
	return EventEstablished, nil
}

func wrongQKey(got, want uint32) error {
	return invalid("its Q_Key is %#x and not %#x, so each side would drop the other's datagrams", got, want)
}

// Establish confirms a connection whose queue pair the caller has made ready by
// hand, after Connect or [EventConnectResponse]. No event follows.
func (id *ID) Establish() error {
	return id.do("establish", func() error {
		if id.phase != phaseResponded {
			return invalid("only an id with no attached queue pair is established by hand, after the peer's reply")
		}
		return id.establish()
	})
}

// establish sends the confirmation, which is an ACCEPT without parameters.
func (id *ID) establish() error {
	req := abi.UCMAccept{ID: id.handle}
	if err := id.command(abi.RDMA_USER_CM_CMD_ACCEPT, abi.Bytes(&req), nil); err != nil {
		return abandoned(err)
	}
	id.phase = phaseEstablished
	return nil
}

// Accept accepts a request, takes the attached queue pair to the ready-to-send
// state, and waits for the peer's confirmation. Post receives first: data can
// arrive before it. If p itself is refused, the request can still be answered;
// after any other error, close the id.
//
// On a datagram id Accept sends the SIDR reply and returns at once. The id has
// no further use, and can be closed.
func (id *ID) Accept(ctx context.Context, p Params) error {
	if id.datagram() {
		return id.StartAccept(p)
	}
	_, err := id.await(ctx, "accept", &waiter{answers: connectAnswers}, func() error { return id.accept(p) })
	return err
}

// StartAccept accepts a request and takes the attached queue pair to the ready-to-send
// state, but does not wait for the peer's confirmation. Unless the id is for datagrams,
// [EventEstablished] follows, or [EventDisconnected], or an event with an error.
func (id *ID) StartAccept(p Params) error {
	return id.do("accept", func() error { return id.accept(p) })
}

var errNoRequest = invalid("the id is not an unanswered request")

func (id *ID) accept(p Params) error {
	if id.phase != phaseRequested {
		return errNoRequest
	}
	param, err := id.encodeParams(p, messageReply, id.responderResources, id.initiatorDepth)
	if err != nil {
		return err
	}
	id.phase = phaseEnded
	id.leaveBacklog()
	id.responderResources, id.initiatorDepth = param.ResponderResources, param.InitiatorDepth
	connected := !id.datagram()
	if connected && id.qp != nil {
		err = id.readyQP()
	}
	if err == nil {
		req := abi.UCMAccept{UID: id.uid, ConnParam: param, ID: id.handle}
		err = abandoned(id.command(abi.RDMA_USER_CM_CMD_ACCEPT, abi.Bytes(&req), nil))
	}
	if err != nil {
		return errors.Join(err, id.flushQP())
	}
	if connected {
		id.phase = phaseAccepting
	}
	return nil
}

// abandoned explains the EINVAL that is the only sign of a peer who has given up
// on a handshake.
func abandoned(err error) error {
	if errors.Is(err, unix.EINVAL) {
		return explain("the peer has given up on the connection", unix.ECONNABORTED, err)
	}
	return err
}

// Reject refuses a request, or a reply that awaits Establish. The peer gets
// [RejectConsumer] or [SIDRRejected], and up to 148 bytes of private data (136
// for datagrams). The id must still be closed.
func (id *ID) Reject(privateData []byte) error {
	return id.do("reject", func() error {
		if id.phase != phaseRequested && id.phase != phaseResponded {
			return errNoRequest
		}
		if err := id.checkPrivateData(privateData, messageReject); err != nil {
			return err
		}
		return id.reject(privateData)
	})
}

func (id *ID) reject(privateData []byte) error {
	id.phase = phaseEnded
	id.leaveBacklog()
	req := abi.UCMReject{ID: id.handle}
	req.PrivateDataLen = uint8(copy(req.PrivateData[:], privateData))
	return abandoned(id.command(abi.RDMA_USER_CM_CMD_REJECT, abi.Bytes(&req), nil))
}

// Notify tells the connection manager that data has arrived on an accepted
// connection. That establishes it even if the peer's confirmation was lost. It
// does nothing once the connection is established.
func (id *ID) Notify() error {
	return id.do("notify", func() error {
		switch id.phase {
		case phaseEstablished, phaseDisconnected:
			return nil
		case phaseAccepting:
		default:
			return invalid("the id has not accepted a connection")
		}
		const communicationEstablished = 4 // IB_EVENT_COMM_EST
		req := abi.UCMNotify{ID: id.handle, Event: communicationEstablished}
		if err := id.command(abi.RDMA_USER_CM_CMD_NOTIFY, abi.Bytes(&req), nil); !errors.Is(err, unix.EISCONN) {
			return abandoned(err)
		}
		return nil
	})
}

// Disconnect moves the attached queue pair to the error state, which flushes its
// work requests, and ends the connection. It waits until the peer has called
// Disconnect or closed its id. After [EventDisconnected] it answers the peer and
// returns at once. The message can overtake data.
func (id *ID) Disconnect(ctx context.Context) error {
	w := &waiter{answers: []EventType{EventDisconnected}}
	_, err := id.await(ctx, "disconnect", w, func() error {
		err := id.disconnect()
		if err == nil && id.phase == phaseDisconnected {
			id.wake(result{}, w.is)
		}
		return err
	})
	return err
}

// StartDisconnect moves the attached queue pair to the error state and tells the
// peer, without waiting for its answer. [EventDisconnected] follows,
// unless it has already come.
func (id *ID) StartDisconnect() error { return id.do("disconnect", id.disconnect) }

func (id *ID) disconnect() error {
	if id.phase != phaseEstablished && id.phase != phaseDisconnected {
		return fmt.Errorf("%w (Close abandons a handshake)", unix.ENOTCONN)
	}
	req := abi.UCMDisconnect{ID: id.handle}
	return errors.Join(id.flushQP(), id.command(abi.RDMA_USER_CM_CMD_DISCONNECT, abi.Bytes(&req), nil))
}

// Negotiated returns how many RDMA READs and atomics the peer may have
// outstanding here, and how many this side may have there. The values are final
// once Accept has been called or Connect has its reply.
func (id *ID) Negotiated() (responderResources, initiatorDepth uint8) {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.responderResources, id.initiatorDepth
}
