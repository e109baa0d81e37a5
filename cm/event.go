//go:build linux

package cm

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// EventType says what has happened to an id.
type EventType uint32

// The events. All but the last have the kernel's numbers.
const (
	EventAddrResolved    EventType = iota // the id has its device
	EventAddrError                        // the address was not resolved
	EventRouteResolved                    // the id can connect
	EventRouteError                       // the route was not resolved
	EventConnectRequest                   // a listener has a new id to accept or reject
	EventConnectResponse                  // accepted; only for an id with no attached queue pair, see Establish
	EventConnectError                     // the connection failed while it was being made
	EventUnreachable                      // no answer, or no such datagram service
	EventRejected                         // the peer refused
	EventEstablished                      // connected, or the datagram service is resolved
	EventDisconnected                     // the peer has asked to disconnect, or has answered
	EventDeviceRemoval                    // the device is going; the id can only be closed
	EventMulticastJoin                    // consumed by Join
	EventMulticastError                   // a group has been lost
	EventAddrChange                       // a bond has failed over; the id stays on the old card, so make a new one
	EventTimewaitExit                     // the old connection's packets are gone, so its queue pair may be reused

	// EventChannelError says that the id will get no more events and can only be closed.
	EventChannelError EventType = 31
)

var eventNames = map[EventType]string{
	EventAddrResolved: "address resolved", EventAddrError: "address error",
	EventRouteResolved: "route resolved", EventRouteError: "route error",
	EventConnectRequest: "connect request", EventConnectResponse: "connect response",
	EventConnectError: "connect error", EventUnreachable: "unreachable",
	EventRejected: "rejected", EventEstablished: "established",
	EventDisconnected: "disconnected", EventDeviceRemoval: "device removal",
	EventMulticastJoin: "multicast join", EventMulticastError: "multicast error",
	EventAddrChange: "address change", EventTimewaitExit: "time-wait exit",
	EventChannelError: "channel error",
}

func (t EventType) String() string {
	if name, ok := eventNames[t]; ok {
		return name
	}
	return fmt.Sprintf("event %d", uint32(t))
}

// Event is something that has happened to an id. It needs no acknowledgement,
// and its memory is the receiver's.
type Event struct {
	Type EventType
	// ID is the id concerned. In a request it is the new id, which the receiver
	// must close in the end, whether it accepts or not.
	ID *ID
	// Listener is the id that received a request.
	Listener *ID
	// Context is the caller's value for the id; in a request, the listener's.
	Context any
	// Err is nil unless the event reports a failure.
	Err error
	// Peer is set in a request, in a response, and when a connection or a
	// datagram service that this side asked for is established.
	Peer Peer
	// Group is the subject of a multicast event.
	Group *Group
}

// Handler receives events. A channel calls one handler at a time, and delivers each id's
// events in order. The channel's other ids wait meanwhile, so it should be brief. It may
// call any method that takes no context.Context, Close included.
type Handler func(Event)

// incoming is an event that has been read and not yet served.
type incoming struct {
	raw      abi.UCMEventResp
	child    *ID    // the new id of a request
	failure  error  // in place of raw: the id is lost
	prepared *Event // the outcome of a reply; see ID.prepare
}

// translate does what an event calls for and returns it in the caller's terms.
// It returns false for an event that nobody should see.
func (id *ID) translate(in *incoming) (Event, bool) {
	event := Event{Type: EventType(in.raw.Event), ID: id, Context: id.context}
	if in.failure != nil {
		event.Type, event.Err = EventChannelError, in.failure
		if errors.Is(in.failure, ErrDeviceRemoved) {
			event.Type = EventDeviceRemoval
		}
		return event, true
	}
	status := int32(in.raw.Status)
	switch event.Type {
	case EventAddrResolved:
		if event.Err = id.refresh(); event.Err != nil {
			event.Type = EventAddrError
		}
	case EventAddrError, EventRouteError:
		event.Err = routeError(id.remote, errno(status))
	case EventConnectRequest:
		event.ID, event.Listener, event.Peer = in.child, id, id.decodePeer(&in.raw)
		return event, in.child.adopt(id, event.Peer) == nil
	case EventConnectResponse:
		event.Type, event.Err, event.Peer = in.prepared.Type, in.prepared.Err, in.prepared.Peer
	case EventEstablished:
		event.Peer = id.decodePeer(&in.raw)
		event.Type, event.Err = id.onEstablished(event.Peer)
	case EventConnectError, EventUnreachable, EventRejected:
		id.phase = phaseEnded
		event.Err = connectError(event.Type, status, id.decodePeer(&in.raw).PrivateData)
	case EventDisconnected:
		id.phase = phaseDisconnected
	case EventDeviceRemoval:
		event.Err = errRemoved
	case EventMulticastJoin, EventMulticastError:
		if event.Group = id.groups[in.raw.UID]; event.Group == nil {
			return event, false
		}
		event.Type, event.Err = event.Group.onEvent(&in.raw)
	case EventRouteResolved, EventAddrChange, EventTimewaitExit:
	default: // from a newer kernel, in answer to a command that this package does not send
		return event, false
	}
	return event, true
}

// errno reads a status that should be a negated errno.
func errno(status int32) unix.Errno {
	if status == 0 {
		return unix.EIO
	}
	return unix.Errno(max(int64(status), -int64(status)))
}

// connectError reads the status of a failed connection: a code from the peer if
// it is positive, else an errno.
func connectError(t EventType, status int32, data []byte) error {
	switch {
	case t == EventRejected && status > 0:
		return &RejectError{Reason: RejectReason(status), PrivateData: data}
	case t == EventRejected && (errno(status) == unix.ECONNREFUSED || errno(status) == unix.ECONNRESET): // iWARP has no reasons
		return &RejectError{Reason: RejectConsumer, PrivateData: data}
	case t == EventUnreachable && status > 0:
		return &UnreachableError{Err: SIDRStatus(status), PrivateData: data}
	case t == EventUnreachable:
		return &UnreachableError{Err: errno(status)}
	default:
		return errno(status)
	}
}

// decodePeer reads an event's parameters, whose layout depends on the id's type.
func (id *ID) decodePeer(raw *abi.UCMEventResp) Peer {
	if id.datagram() {
		p := abi.Decode[abi.UCMUDParam](raw.Param.Data[:])
		return Peer{
			PrivateData: slices.Clone(p.PrivateData[:p.PrivateDataLen]),
			QPN:         p.QPNum,
			QKey:        p.Qkey,
			AH:          decodeAH(p.AHAttr),
		}
	}
	p := abi.Decode[abi.UCMConnParam](raw.Param.Data[:])
	return Peer{
		PrivateData:        slices.Clone(p.PrivateData[:p.PrivateDataLen]),
		QPN:                p.QPNum,
		SRQ:                p.SRQ != 0,
		ResponderResources: p.ResponderResources,
		InitiatorDepth:     p.InitiatorDepth,
	}
}
