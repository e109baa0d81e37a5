//go:build linux

package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

const (
	// MaxResponderResources and MaxInitiatorDepth ask for the most there is: in
	// Connect the device's limit, and in Accept the lesser of that and the request's value.
	MaxResponderResources = 0xff
	MaxInitiatorDepth     = 0xff

	// UDQKey is RDMA_UD_QKEY: the Q_Key of every datagram queue pair, SIDR reply
	// and multicast group, except in the IPoIB port space, which has its
	// broadcast group's.
	UDQKey = 0x01234567
)

// Params is what Connect and Accept tell the peer.
type Params struct {
	// PrivateData is passed to the peer's program. With IP addresses a connection
	// request holds 56 bytes and its acceptance 196; a datagram request holds 180
	// and its acceptance 136.
	PrivateData []byte
	// ResponderResources is how many RDMA READs and atomics the peer may have
	// outstanding here, and InitiatorDepth how many this side may have there.
	// Zero allows none. A value above the device's limit is EINVAL.
	ResponderResources, InitiatorDepth uint8
	// QPN is the queue pair of an id that has none attached. A datagram server
	// may leave it zero to name the one attached to its listener.
	QPN uint32
	// SRQ tells the peer that the queue pair has a shared receive queue.
	SRQ bool
}

// Peer is what the other side has told this one.
type Peer struct {
	// PrivateData is padded with zeros to the full size of its message, except
	// on iWARP, so it should hold its own length.
	PrivateData []byte
	// QPN is the peer's queue pair. A datagram request has none.
	QPN uint32
	// SRQ says whether that queue pair has a shared receive queue.
	SRQ bool
	// ResponderResources and InitiatorDepth are in the reader's terms: the
	// values that would match the peer's.
	ResponderResources, InitiatorDepth uint8
	// QKey and AH, with QPN, address the datagram service that Connect resolved.
	QKey uint32
	AH   verbs.AHAttr
}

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

// StartConnect is Connect without the wait. [EventEstablished] follows, or
// [EventConnectResponse] with no queue pair attached, or an event with an error.
func (id *ID) StartConnect(p Params) error {
	return id.do("connect", func() error { return id.connect(p) })
}

func (id *ID) connect(p Params) error {
	const cure = "resolve the address and the route first, and connect once"
	if id.device.guid == 0 || id.phase != phaseIdle {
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

// StartAccept is Accept without the wait. Unless the id is for datagrams,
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
			id.wake(Event{}, w.is)
		}
		return err
	})
	return err
}

// StartDisconnect is Disconnect without the wait. [EventDisconnected] follows,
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

// encodeParams checks p. The last two arguments bound what "the most" stands for.
func (id *ID) encodeParams(p Params, m message, resources, depth uint8) (abi.UCMConnParam, error) {
	param := abi.UCMConnParam{QPNum: p.QPN, Valid: 1}
	if !id.datagram() {
		if err := id.device.open(); err != nil {
			return param, err
		}
	}
	if err := id.checkPrivateData(p.PrivateData, m); err != nil {
		return param, err
	}
	param.PrivateDataLen = uint8(copy(param.PrivateData[:], p.PrivateData))
	if id.qp != nil {
		param.QPNum = id.qp.Num()
	}
	if p.SRQ {
		param.SRQ = 1
	}
	if id.datagram() {
		param.QPNum = cmp.Or(param.QPNum, id.listenerQPN)
	}
	const maxQPN = 1<<24 - 1
	if needed := !id.datagram() || m == messageReply; needed && param.QPNum == 0 || param.QPNum > maxQPN {
		return param, invalid("there is no queue pair; call AttachQP, or put a 24-bit number in Params.QPN")
	}
	var err error
	if id.datagram() {
		param.Qkey, err = id.datagramQKey()
		return param, err
	}
	param.RetryCount, param.RNRRetryCount = id.qpConfig.retries(), id.qpConfig.rnrRetries()
	param.ResponderResources, err = negotiate("responder resources", p.ResponderResources, resources, id.device.maxResponderResources)
	if err != nil {
		return param, err
	}
	param.InitiatorDepth, err = negotiate("initiator depth", p.InitiatorDepth, depth, id.device.maxInitiatorDepth)
	return param, err
}

// negotiate resolves 0xFF, which the kernel would pass on as the number 255.
func negotiate(what string, want, most, limit uint8) (uint8, error) {
	switch {
	case want == MaxInitiatorDepth:
		return min(most, limit), nil
	case want > limit:
		return 0, invalid("%s: %d exceeds the device's limit of %d; 0xFF asks for the most", what, want, limit)
	default:
		return want, nil
	}
}

type message uint8

const (
	messageRequest message = iota
	messageReply
	messageReject
)

// checkPrivateData refuses too much data before the kernel can, since the kernel
// would reject the peer as well.
func (id *ID) checkPrivateData(data []byte, m message) error {
	const ipHeader = 36 // the kernel's own, in a request with IP addresses
	limits := [...]int{messageRequest: 92, messageReply: 196, messageReject: 148}
	if id.datagram() {
		limits = [...]int{messageRequest: 216, messageReply: 136, messageReject: 136}
	}
	limit := limits[m]
	switch {
	case !id.datagram() && id.device.open() == nil && id.device.context.Device().IWARP:
		limit = 255
	case m == messageRequest && !id.local.isIB:
		limit -= ipHeader
	}
	if len(data) > limit {
		return invalid("%d bytes of private data, where this message holds %d", len(data), limit)
	}
	return nil
}
