//go:build linux

package verbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// controlling runs an operation that reads or changes the queue pair's state.
func (qp *QP) controlling(op string, f func() error) error {
	return qp.pd.ctx.call(&qp.life, op, func() error {
		qp.control.Lock()
		defer qp.control.Unlock()
		return f()
	})
}

func (qp *QP) acceptedIn(s QPState) (accepts uint32) {
	if s >= StateRTS {
		accepts |= acceptsSends
	}
	if s >= StateInit && qp.srq == nil {
		accepts |= acceptsReceives
	}
	return accepts
}

// entered records the queue pair's state for the post methods.
func (qp *QP) entered(s QPState) {
	qp.accepts.Store(qp.acceptedIn(s))
	if qp.pd.ctx.removed.Load() { // MarkRemoved may have come by just before
		qp.accepts.Store(0)
	}
}

// Query returns the queue pair's attributes.
func (qp *QP) Query() (attr QPAttr, err error) {
	err = qp.controlling("query QP", func() error {
		if attr, err = qp.p.Query(); err == nil {
			qp.entered(attr.State)
		}
		return err
	})
	return attr, err
}

// Modify sets the attributes that mask selects. Each change of state needs its
// own set of them; [QP.Activate] and package cm know which.
func (qp *QP) Modify(attr QPAttr, mask QPAttrMask) error {
	op := "modify QP"
	if mask&AttrState != 0 {
		op = fmt.Sprintf("move QP to %v", attr.State)
	}
	if err := qp.checkAttr(op, &attr, mask); err != nil {
		return err
	}
	modify := func() error {
		err := qp.p.Modify(&attr, mask)
		switch {
		case err == nil && mask&AttrState != 0:
			qp.entered(attr.State)
		case errors.Is(err, ErrInvalid):
			return fmt.Errorf("%w (states go RESET, INIT, RTR, RTS, each with its own attributes; on RoCE, Path must be Global with a valid SGIDIndex)", err)
		case errors.Is(err, unix.ETIMEDOUT), errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH):
			return fmt.Errorf("%w (%v cannot be reached from the GID at index %d)", err, attr.Path.DGID.Addr(), attr.Path.SGIDIndex)
		}
		return err
	}
	return qp.controlling(op, func() error {
		if mask&AttrState != 0 && attr.State == StateReset {
			return qp.exclusively(modify)
		}
		return modify()
	})
}

// checkAttr refuses values that drivers would silently cut short.
func (qp *QP) checkAttr(op string, a *QPAttr, mask QPAttrMask) error {
	if unknown := mask &^ AttrAll; unknown != 0 {
		return invalid(op, "unknown bits %#x in the mask", uint32(unknown))
	}
	const max24 = 1<<24 - 1
	limits := &qp.pd.ctx.attr
	for _, field := range []struct {
		bit QPAttrMask
		bound
	}{
		{AttrState, bound{"State", int(a.State), 0, int(StateError)}},
		{AttrPort, bound{"Port", int(a.Port), 1, limits.Ports}},
		{AttrPathMTU, bound{"PathMTU", int(a.PathMTU), int(MTU256), int(MTU4096)}},
		{AttrTimeout, bound{"Timeout", int(a.Timeout), 0, 31}},
		{AttrRetryCount, bound{"RetryCount", int(a.RetryCount), 0, 7}},
		{AttrRNRRetry, bound{"RNRRetry", int(a.RNRRetry), 0, 7}},
		{AttrMinRNRTimer, bound{"MinRNRTimer", int(a.MinRNRTimer), 0, 31}},
		{AttrDestQPN, bound{"DestQPN", int(a.DestQPN), 0, max24}},
		{AttrInitiatorDepth, bound{"InitiatorDepth", int(a.InitiatorDepth), 0, limits.MaxInitiatorDepth}},
		{AttrResponderResources, bound{"ResponderResources", int(a.ResponderResources), 0, limits.MaxResponderResources}},
	} {
		if mask&field.bit == 0 {
			continue
		}
		if err := checkBounds(op, field.bound); err != nil {
			return err
		}
	}
	return nil
}

// activation lists what each transport must be told on its way to INIT, RTR and RTS.
var activation = map[QPType][3]QPAttrMask{
	RC: {
		AttrPKeyIndex | AttrPort | AttrAccess,
		AttrPath | AttrPathMTU | AttrDestQPN | AttrRecvPSN | AttrResponderResources | AttrMinRNRTimer,
		AttrSendPSN | AttrTimeout | AttrRetryCount | AttrRNRRetry | AttrInitiatorDepth,
	},
	UC: {AttrPKeyIndex | AttrPort | AttrAccess, AttrPath | AttrPathMTU | AttrDestQPN | AttrRecvPSN, AttrSendPSN},
	UD: {AttrPKeyIndex | AttrPort | AttrQKey, 0, AttrSendPSN},
}

// Activate takes a queue pair from StateReset or StateInit to StateRTS, for
// programs that exchange addresses without package cm. UD uses Port, PKeyIndex,
// QKey and SendPSN. RC uses every field but QKey and State.
func (qp *QP) Activate(attr QPAttr) error {
	for i, mask := range activation[qp.typ] {
		attr.State = StateInit + QPState(i)
		if err := qp.Modify(attr, AttrState|mask); err != nil {
			return err
		}
	}
	return nil
}

// MulticastQPN is the queue pair number to which multicast datagrams are sent.
const MulticastQPN = 1<<24 - 1

type group struct {
	gid GID
	lid uint16
}

// AttachMulticast makes a UD queue pair receive a group's datagrams. lid is the
// group's LID, or 0 on RoCE. The port must also join the group, through package
// cm. Attaching twice is the same as attaching once.
func (qp *QP) AttachMulticast(gid GID, lid uint16) error {
	op := "attach to " + gid.String()
	if qp.typ != UD || !gid.Addr().IsMulticast() {
		return invalid(op, "it takes a UD queue pair and a multicast GID")
	}
	return qp.controlling(op, func() error {
		if err := qp.p.AttachMulticast(gid, lid); err != nil {
			return err
		}
		if qp.groups == nil {
			qp.groups = map[group]struct{}{}
		}
		qp.groups[group{gid, lid}] = struct{}{}
		return nil
	})
}

// DetachMulticast undoes [QP.AttachMulticast].
func (qp *QP) DetachMulticast(gid GID, lid uint16) error {
	return qp.controlling("detach from "+gid.String(), func() error {
		if _, ok := qp.groups[group{gid, lid}]; !ok {
			return fmt.Errorf("%w: the queue pair is not attached to it", ErrInvalid)
		}
		err := qp.p.DetachMulticast(gid, lid)
		if err == nil {
			delete(qp.groups, group{gid, lid})
		}
		return err
	})
}
