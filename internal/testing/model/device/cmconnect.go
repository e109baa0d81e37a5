//go:build linux

package device

import (
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// Room for private data in each message. The receiver always gets that much, padded with zeros.
const (
	requestRoom     = 56
	replyRoom       = 196
	rejectRoom      = 148
	sidrRequestRoom = 180
	sidrReplyRoom   = 136
)

// Reasons for a rejection, and statuses of a SIDR reply.
const (
	reasonTimeout      = 4
	reasonNoListener   = 8
	reasonConsumer     = 28
	reasonVendorOption = 35

	sidrNoListener = 1
	sidrRejected   = 2
)

const (
	udQKey = 0x01234567

	requestInterval = time.Second             // between attempts at a full backlog; a kernel waits about 4 s
	requestTimeout  = 4096 * time.Millisecond // before a lost request is repeated
	requestAttempts = 16
	timewait        = 4096 * time.Nanosecond << (packetLifetime + 1)
)

// A connection is what an id knows of its peer.
type connection struct {
	peer     *cmID // nil until the request has arrived
	listener *cmID // that this id came from, or nil

	// own is what this side has sent, and theirs is what it has received, with
	// the read depths exchanged so that both are in this side's terms.
	own, theirs abi.UCMConnParam
	receivePSN  uint32
}

// received returns connection parameters as the other side sees them.
func received(p abi.UCMConnParam, room uint8) abi.UCMConnParam {
	clear(p.PrivateData[p.PrivateDataLen:])
	p.PrivateDataLen, p.Qkey, p.Valid = room, 0, 0
	p.ResponderResources, p.InitiatorDepth = p.InitiatorDepth, p.ResponderResources
	p.RetryCount, p.RNRRetryCount = min(p.RetryCount, 7), min(p.RNRRetryCount, 7)
	return p
}

// eventWith returns an event that carries p in the form that the id's type calls for.
func (id *cmID) eventWith(p abi.UCMConnParam) (e abi.UCMEventResp) {
	if id.datagram {
		*e.Param.UD() = abi.UCMUDParam{PrivateData: p.PrivateData, PrivateDataLen: p.PrivateDataLen}
	} else {
		*e.Param.Conn() = p
	}
	return e
}

// room picks the size of a message by the id's type.
func (id *cmID) room(connected, datagram uint8) uint8 {
	if id.datagram {
		return datagram
	}
	return connected
}

func (id *cmID) connect(req *abi.UCMConnect, _ []byte) error {
	p := req.ConnParam
	if p.Valid == 0 || id.state != idRouteResolved || p.PrivateDataLen > id.room(requestRoom, sidrRequestRoom) {
		return refuse(unix.EINVAL, "cannot connect in state %d with %d bytes of private data", id.state, p.PrivateDataLen)
	}
	id.own, id.receivePSN, id.state = p, rand.Uint32()&psnMask, idRequestSent
	id.sendRequest(requestAttempts)
	return nil
}

func (id *cmID) sendRequest(attempts int) {
	id.transmit(func() {
		switch l, target := id.findListener(), id.dev.cardWith(id.remote.Addr()); {
		case id.state != idRequestSent:
		case attempts == 0:
			id.state = idFinished
			id.report(cmUnreachable, -int32(unix.ETIMEDOUT), abi.UCMEventResp{})
		case id.dev.requestsToLose > 0:
			id.dev.requestsToLose--
			id.dev.after(requestTimeout, func() { id.sendRequest(attempts - 1) })
		case target == nil || !target.present:
			id.dev.after(requestInterval, func() { id.sendRequest(attempts - 1) })
		case l == nil || l.datagram != id.datagram:
			id.refused(reasonNoListener, abi.UCMConnParam{})
		case l.backlog == 0:
			id.dev.after(requestInterval, func() { id.sendRequest(attempts - 1) })
		default:
			l.admit(id)
		}
	})
}

// admit gives a listener the request of another id. The event bears the
// listener's uid, and counts as the listener's.
func (id *cmID) admit(client *cmID) {
	child := id.channel.newID(id.space, id.datagram)
	child.local, child.remote, child.card, child.state = client.remote, client.local, id.dev.cardWith(client.remote.Addr()), idRequestReceived
	child.tos, child.ackTimeout = client.tos, id.ackTimeout
	child.connection = connection{
		peer: client, listener: id, receivePSN: rand.Uint32() & psnMask,
		theirs: received(client.own, id.room(requestRoom, sidrRequestRoom)),
	}
	client.peer = child
	e := id.eventWith(child.theirs)
	e.UID, e.ID, e.Event = id.uid, child.number, cmConnectRequest
	id.backlog--
	id.channel.push(event{data: abi.Bytes(&e), reported: &id.reported, child: child})
}

// tellPeer transmits a message, which the peer handles if it is in one of the given states by then.
func (id *cmID) tellPeer(handle func(peer *cmID), states ...idState) {
	id.transmit(func() {
		for _, s := range states {
			if id.peer != nil && id.peer.state == s {
				handle(id.peer)
				return
			}
		}
	})
}

// accept sends a reply, or, without parameters, the client's confirmation of one.
func (id *cmID) accept(req *abi.UCMAccept, _ []byte) error {
	p := req.ConnParam
	switch {
	case p.Valid == 0 && id.state == idReplyReceived:
		id.state = idEstablished
		id.tellPeer((*cmID).establish, idReplySent)
		return nil
	case p.Valid == 0 || id.state != idRequestReceived:
		return refuse(unix.EINVAL, "cannot accept in state %d", id.state)
	case p.PrivateDataLen > id.room(replyRoom, sidrReplyRoom):
		id.sendReject(reasonConsumer, abi.UCMConnParam{})
		return refuse(unix.EINVAL, "%d bytes of private data", p.PrivateDataLen)
	}
	id.uid, id.own, id.state = req.UID, p, idReplySent
	if id.datagram {
		id.state = idFinished
	}
	id.tellPeer(func(client *cmID) { client.receiveReply(p) }, idRequestSent)
	return nil
}

func (id *cmID) receiveReply(p abi.UCMConnParam) {
	id.theirs = received(p, id.room(replyRoom, sidrReplyRoom))
	id.theirs.RetryCount = 0 // a reply has none
	e := id.eventWith(id.theirs)
	if !id.datagram {
		id.state = idReplyReceived
		id.report(cmConnectResponse, 0, e)
		return
	}
	ud := e.Param.UD()
	ud.QPNum, ud.Qkey, ud.AHAttr = p.QPNum, udQKey, id.routeTo(id.remote.Addr())
	id.state = idFinished
	id.report(cmEstablished, 0, e)
}

func (id *cmID) establish() {
	id.state = idEstablished
	id.announce(cmEstablished)
}

func (id *cmID) notify(req *abi.UCMNotify, _ []byte) error {
	switch {
	case req.Event == eventEstablished && id.state == idReplySent:
		id.establish()
		return nil
	case req.Event == eventEstablished && id.state == idEstablished:
		return unix.EISCONN
	}
	return refuse(unix.EINVAL, "event %d in state %d", req.Event, id.state)
}

func (id *cmID) reject(req *abi.UCMReject, _ []byte) error {
	reason := req.Reason
	if reason == 0 {
		reason = reasonConsumer
	}
	switch {
	case reason != reasonConsumer && reason != reasonVendorOption, req.PrivateDataLen > id.room(rejectRoom, sidrReplyRoom):
		return refuse(unix.EINVAL, "reason %d with %d bytes of private data", reason, req.PrivateDataLen)
	case id.state < idRequestSent || id.state > idReplyReceived:
		return refuse(unix.EINVAL, "cannot reject in state %d", id.state)
	}
	id.sendReject(reason, abi.UCMConnParam{PrivateData: req.PrivateData, PrivateDataLen: req.PrivateDataLen})
	return nil
}

func (id *cmID) sendReject(reason uint8, p abi.UCMConnParam) {
	id.state = idFinished
	if id.datagram && id.listener == nil {
		return // a SIDR client gives up in silence
	}
	id.tellPeer(func(peer *cmID) { peer.refused(reason, p) },
		idRequestSent, idRequestReceived, idReplySent, idReplyReceived, idEstablished)
}

func (id *cmID) refused(reason uint8, p abi.UCMConnParam) {
	id.state = idFinished
	e := id.eventWith(received(p, id.room(rejectRoom, sidrReplyRoom)))
	switch {
	case !id.datagram:
		id.report(cmRejected, int32(reason), e)
	case reason == reasonNoListener:
		id.report(cmUnreachable, sidrNoListener, e)
	default:
		id.report(cmUnreachable, sidrRejected, e)
	}
}

// disconnect starts a disconnect or answers one. Neither touches the queue pair.
func (id *cmID) disconnect(*abi.UCMDisconnect, []byte) error {
	switch {
	case id.state < idRequestSent:
		return refuse(unix.EINVAL, "cannot disconnect in state %d", id.state)
	case id.state == idEstablished:
		id.state = idDisconnectSent
		id.tellPeer((*cmID).receiveDisconnect, idReplySent, idEstablished, idDisconnectSent)
	case id.state == idDisconnectReceived:
		id.enterTimewait()
		id.tellPeer(func(peer *cmID) {
			if peer.state == idDisconnectSent {
				peer.announce(cmDisconnected)
			}
			peer.enterTimewait()
		}, idDisconnectSent, idDisconnectReceived)
	}
	return nil
}

func (id *cmID) receiveDisconnect() {
	id.state = idDisconnectReceived
	id.announce(cmDisconnected)
}

func (id *cmID) enterTimewait() {
	id.state = idFinished
	id.dev.after(timewait, func() { id.announce(cmTimewaitExit) })
}

// abandon ends whatever the id has under way, and tells its peer (cm_destroy_id).
func (id *cmID) abandon() {
	switch id.state {
	case idRequestSent:
		id.sendReject(reasonTimeout, abi.UCMConnParam{})
	case idRequestReceived, idReplySent, idReplyReceived:
		id.sendReject(reasonConsumer, abi.UCMConnParam{})
	case idEstablished, idDisconnectReceived:
		_ = id.disconnect(nil, nil) // cannot fail in these states
	}
	id.state = idFinished
	id.releasePort()
}

// initQPAttr follows rdma_init_qp_attr. Like the kernel, it leaves the state
// itself and the RNR timer zero.
func (id *cmID) initQPAttr(req *abi.UCMInitQPAttr, out []byte) error {
	connecting := !id.datagram && id.state >= idRequestSent
	answered := id.state >= idRequestReceived && id.state <= idEstablished
	// A server's depths are the client's wishes until it has sent its own.
	depths := id.theirs
	if id.state == idRequestSent || id.listener != nil && id.state > idRequestReceived {
		depths = id.own
	}
	a := abi.QPAttr{QPAttrMask: maskState | maskPKeyIndex | maskPort, PortNum: portNumber}
	switch {
	case id.card == nil || req.QPState > stateError:
		return refuse(unix.EINVAL, "no device, or no state %d", req.QPState)
	case id.datagram:
		a.QPAttrMask |= maskQKey
		a.Qkey = udQKey
	case !connecting:
		a.QPAttrMask |= maskAccess
	case req.QPState == stateInit && id.state <= idEstablished:
		a.QPAttrMask |= maskAccess
		a.QPAccessFlags = remoteWrite
		if depths.ResponderResources > 0 {
			a.QPAccessFlags |= remoteRead | remoteAtomic
		}
	case req.QPState == stateRTR && answered:
		a = abi.QPAttr{
			QPAttrMask: maskState | transitions[transition{rc, stateInit, stateRTR}].required,
			AHAttr:     id.routeTo(id.remote.Addr()), PathMTU: uint32(min(id.card.pathMTU(), id.peer.card.pathMTU())), DestQPNum: id.theirs.QPNum,
			RQPSN: id.receivePSN, MaxDestRDAtomic: depths.ResponderResources,
		}
	case req.QPState == stateRTS && answered:
		a = abi.QPAttr{
			QPAttrMask: maskState | transitions[transition{rc, stateRTR, stateRTS}].required,
			SQPSN:      id.peer.receivePSN, MaxRDAtomic: depths.InitiatorDepth, RNRRetry: id.theirs.RNRRetryCount,
		}
		a.RetryCnt, a.Timeout = id.retries()
	default:
		return refuse(unix.EINVAL, "no attributes for state %d while the id is in state %d", req.QPState, id.state)
	}
	return reply(out, a)
}

// retries returns the retry count and ACK timeout. Both ends take them from the
// request, unless an option sets the timeout.
func (id *cmID) retries() (count, timeout uint8) {
	client := id
	if id.listener != nil {
		client = id.peer
	}
	timeout = packetLifetime + 1
	for _, end := range []*cmID{client, id} {
		if end.ackTimeout != nil {
			timeout = *end.ackTimeout
		}
	}
	return min(client.own.RetryCount, 7), timeout
}
