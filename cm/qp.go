//go:build linux

package cm

import (
	"cmp"
	"errors"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

// QPConfig overrides attributes that the kernel gives a connected queue pair.
// The zero value suits a protocol of sends and receives.
type QPConfig struct {
	// Access is what the peer may do to this side's memory: any of
	// verbs.RemoteWrite, RemoteRead and RemoteAtomic. Zero allows nothing. Reads
	// and atomics need responder resources too.
	Access verbs.Access
	// RNRDelay is how long the peer waits before it repeats a send that found no
	// receive posted, rounded up to a value between 10 µs and 655 ms. Zero means 640 µs.
	RNRDelay time.Duration
	// RNRRetries is how often this side repeats such a send: 1 to 6, or
	// [NoRetries]. Zero or 7 means for ever.
	RNRRetries int
	// ACKTimeout is how long this side waits for an acknowledgement, rounded up
	// as by SetACKTimeout. Zero means the route's, which is 0.5 to 2 s on RoCE.
	ACKTimeout time.Duration
	// Retries is how often this side repeats an unacknowledged packet: 1 to 7,
	// or [NoRetries]. Zero means 6, since Soft-RoCE takes 7 as for ever.
	Retries int
	// MaxMTU, if not zero, caps the path's MTU. On RoCE the kernel takes the
	// dialing port's, whatever the other's is. Both ends need the same outcome.
	MaxMTU verbs.MTU
}

// NoRetries asks for a retry count of zero in a [QPConfig].
const NoRetries = -1

const (
	defaultRetries = 6
	maxRetries     = 7
	// The kernel leaves the delay at code 0, which is 655 ms.
	defaultRNRDelay = 640 * time.Microsecond

	remoteAccess = verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
)

func (c QPConfig) retries() uint8    { return uint8(max(cmp.Or(c.Retries, defaultRetries), 0)) }
func (c QPConfig) rnrRetries() uint8 { return uint8(max(cmp.Or(c.RNRRetries, maxRetries), 0)) }

// override checks c and applies it. The kernel's mask says which attributes count.
func (c QPConfig) override(attr *verbs.QPAttr) (err error) {
	if min(c.Retries, c.RNRRetries) < NoRetries || max(c.Retries, c.RNRRetries) > maxRetries {
		return invalid("Retries (%d) and RNRRetries (%d) are each 0 to %d, or NoRetries", c.Retries, c.RNRRetries, maxRetries)
	}
	if c.Access&^(remoteAccess|verbs.LocalWrite) != 0 {
		return invalid("Access takes only RemoteWrite, RemoteRead and RemoteAtomic")
	}
	attr.Access, attr.RetryCount, attr.RNRRetry = c.Access&remoteAccess, c.retries(), c.rnrRetries()
	if c.MaxMTU != 0 {
		if c.MaxMTU.Bytes() == 0 {
			return invalid("MaxMTU takes verbs.MTU256 to MTU4096, not the code %d", uint8(c.MaxMTU))
		}
		attr.PathMTU = min(attr.PathMTU, c.MaxMTU)
	}
	if c.ACKTimeout != 0 {
		if attr.Timeout, err = ackTimeoutCode(c.ACKTimeout); err != nil {
			return err
		}
	}
	attr.MinRNRTimer, err = rnrDelayCode(cmp.Or(c.RNRDelay, defaultRNRDelay))
	return err
}

// AttachQP has the id take a new queue pair of its Device through its states. A
// connected one can take receives at once, and Connect or Accept makes it ready
// to send. A datagram one is ready at once, with [UDQKey], and receives from the
// groups that the id joins afterwards; config does not apply to it.
//
// The queue pair stays the caller's, to close before or after the id.
func (id *ID) AttachQP(qp *verbs.QP, config QPConfig) error {
	return id.do("attach queue pair", func() error {
		if err := cmp.Or(config.override(new(verbs.QPAttr)), id.device.open()); err != nil {
			return err
		}
		switch {
		case qp == nil || qp.Type() != id.qpType:
			return invalid("the id needs a queue pair of type %v", id.qpType)
		case qp.PD().Context().Device() != id.device.context.Device():
			return invalid("the queue pair is on another device; make it from ID.Device")
		case id.qp != nil:
			return invalid("the id has a queue pair already")
		case !id.datagram() && id.phase != phaseIdle && id.phase != phaseRequested:
			return invalid("a queue pair is attached before Connect or Accept")
		}
		id.qp, id.qpConfig, id.qpPlace = qp, config, qpPlace{}
		err := id.advanceQP(verbs.StateInit)
		if err == nil && id.datagram() {
			if err = qp.Modify(verbs.QPAttr{State: verbs.StateRTR}, verbs.AttrState); err == nil {
				err = qp.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState|verbs.AttrSendPSN)
			}
		}
		if err != nil {
			id.qp, id.qpConfig = nil, QPConfig{}
		}
		return err
	})
}

// A qpPlace is the port and partition that a queue pair was given in INIT.
type qpPlace struct {
	port      uint8
	pkeyIndex uint16
}

// readyQP takes the queue pair from INIT to RTS, once the peer's parameters are known.
func (id *ID) readyQP() error {
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		if err := id.advanceQP(state); err != nil {
			return err
		}
	}
	return nil
}

func (id *ID) advanceQP(state verbs.QPState) error {
	attr, mask, err := id.qpAttr(state)
	if err != nil {
		if id.phase == phaseIdle {
			return err
		}
		return abandoned(err)
	}
	if mask == 0 { // on iWARP the kernel takes the last step
		return nil
	}
	if state == verbs.StateInit {
		// The step is repeated only if the handshake has changed the port or partition.
		place := qpPlace{id.device.port, attr.PKeyIndex}
		if mask&verbs.AttrPort != 0 {
			place.port = attr.Port
		}
		if place == id.qpPlace {
			return nil
		}
		id.qpPlace = place
	}
	// A server's attributes hold the client's wishes, and not yet the outcome.
	attr.ResponderResources, attr.InitiatorDepth = id.responderResources, id.initiatorDepth
	if err := id.qpConfig.override(&attr); err != nil {
		return err
	}
	return id.qp.Modify(attr, mask)
}

// flushQP moves a connected queue pair to the error state, unless its owner has closed it.
func (id *ID) flushQP() error {
	if id.qp == nil || id.datagram() {
		return nil
	}
	if err := id.qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState); !errors.Is(err, verbs.ErrClosed) {
		return err
	}
	return nil
}

// InitQPAttr returns the kernel's attributes for moving a queue pair to StateInit,
// StateRTR or StateRTS, for callers who do that themselves and do not use AttachQP.
// The last two are known once there is a request or a reply. They come unchanged:
// see [QPConfig] for those that are worth overriding.
func (id *ID) InitQPAttr(state verbs.QPState) (attr verbs.QPAttr, mask verbs.QPAttrMask, err error) {
	err = id.do("query queue pair attributes", func() (err error) {
		if !id.device.known() {
			return errNoDeviceYet
		}
		attr, mask, err = id.qpAttr(state)
		return inOrder(err, "the id has no attributes for this state yet")
	})
	return attr, mask, err
}

func (id *ID) qpAttr(state verbs.QPState) (verbs.QPAttr, verbs.QPAttrMask, error) {
	req := abi.UCMInitQPAttr{ID: id.handle, QPState: uint32(state)}
	var a abi.QPAttr
	if err := id.command(abi.RDMA_USER_CM_CMD_INIT_QP_ATTR, abi.Bytes(&req), abi.Bytes(&a)); err != nil {
		return verbs.QPAttr{}, 0, err
	}
	return verbs.QPAttr{
		State:              state,
		Access:             verbs.Access(a.QPAccessFlags) & (remoteAccess | verbs.LocalWrite),
		PKeyIndex:          a.PkeyIndex,
		Port:               a.PortNum,
		QKey:               a.Qkey,
		Path:               decodeAH(a.AHAttr),
		PathMTU:            verbs.MTU(a.PathMTU),
		Timeout:            a.Timeout,
		RetryCount:         a.RetryCnt,
		RNRRetry:           a.RNRRetry,
		MinRNRTimer:        a.MinRNRTimer,
		RecvPSN:            a.RQPSN & psnMask,
		SendPSN:            a.SQPSN & psnMask,
		DestQPN:            a.DestQPNum,
		InitiatorDepth:     a.MaxRDAtomic,
		ResponderResources: a.MaxDestRDAtomic,
	}, verbs.QPAttrMask(a.QPAttrMask) & verbs.AttrAll, nil
}

const psnMask = 1<<24 - 1

// datagramQKey returns the Q_Key of the id's port space.
func (id *ID) datagramQKey() (uint32, error) {
	if id.space != PortSpaceIPoIB {
		return UDQKey, nil
	}
	attr, _, err := id.qpAttr(verbs.StateInit)
	return attr.QKey, inOrder(err, "the IPoIB port space needs InfiniBand, and its broadcast group")
}

func decodeAH(a abi.AHAttr) verbs.AHAttr {
	return verbs.AHAttr{
		Port:         a.PortNum,
		DLID:         a.DLID,
		SL:           a.SL,
		PathBits:     a.SrcPathBits,
		StaticRate:   a.StaticRate,
		Global:       a.IsGlobal != 0,
		DGID:         a.GRH.DGID,
		SGIDIndex:    a.GRH.SGIDIndex,
		HopLimit:     a.GRH.HopLimit,
		TrafficClass: a.GRH.TrafficClass,
		FlowLabel:    a.GRH.FlowLabel,
	}
}
