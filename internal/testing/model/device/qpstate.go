//go:build linux

package device

import (
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// States of a queue pair. Draining the send queue is not modelled.
const (
	stateReset     = 0
	stateInit      = 1
	stateRTR       = 2
	stateRTS       = 3
	stateSendError = 5
	stateError     = 6
)

// Bits of MODIFY_QP's mask (enum ib_qp_attr_mask).
const (
	maskState = 1 << iota
	maskCurrentState
	_
	maskAccess
	maskPKeyIndex
	maskPort
	maskQKey
	maskRoute
	maskMTU
	maskTimeout
	maskRetries
	maskRNRRetries
	maskReceivePSN
	maskInitiatorDepth
	_
	maskRNRTimer
	maskSendPSN
	maskResponderResources
	maskMigrationState
	_
	maskDestinationQP
)

const psnMask = 1<<24 - 1

type transition struct {
	kind     transport
	from, to uint8
}

// transitions says which attributes each change of state needs, and which more
// it takes (qp_state_table, core/verbs.c). Any state may go to reset, and any
// but reset to error, with none.
var transitions = map[transition]struct{ required, optional uint32 }{
	{rc, stateReset, stateInit}: {maskPKeyIndex | maskPort | maskAccess, 0},
	{rc, stateInit, stateInit}:  {0, maskPKeyIndex | maskPort | maskAccess},
	{rc, stateInit, stateRTR}: {
		maskRoute | maskMTU | maskDestinationQP | maskReceivePSN | maskResponderResources | maskRNRTimer,
		maskAccess | maskPKeyIndex,
	},
	{rc, stateRTR, stateRTS}: {
		maskTimeout | maskRetries | maskRNRRetries | maskSendPSN | maskInitiatorDepth,
		maskCurrentState | maskAccess | maskRNRTimer | maskMigrationState,
	},
	{rc, stateRTS, stateRTS}: {0, maskCurrentState | maskAccess | maskRNRTimer | maskMigrationState},

	{uc, stateReset, stateInit}:    {maskPKeyIndex | maskPort | maskAccess, 0},
	{uc, stateInit, stateInit}:     {0, maskPKeyIndex | maskPort | maskAccess},
	{uc, stateInit, stateRTR}:      {maskRoute | maskMTU | maskDestinationQP | maskReceivePSN, maskAccess | maskPKeyIndex},
	{uc, stateRTR, stateRTS}:       {maskSendPSN, maskCurrentState | maskAccess | maskMigrationState},
	{uc, stateRTS, stateRTS}:       {0, maskCurrentState | maskAccess | maskMigrationState},
	{uc, stateSendError, stateRTS}: {0, maskCurrentState | maskAccess},

	{ud, stateReset, stateInit}:    {maskPKeyIndex | maskPort | maskQKey, 0},
	{ud, stateInit, stateInit}:     {0, maskPKeyIndex | maskPort | maskQKey},
	{ud, stateInit, stateRTR}:      {0, maskPKeyIndex | maskQKey},
	{ud, stateRTR, stateRTS}:       {maskSendPSN, maskCurrentState | maskQKey},
	{ud, stateRTS, stateRTS}:       {0, maskCurrentState | maskQKey},
	{ud, stateSendError, stateRTS}: {0, maskCurrentState | maskQKey},
}

func (ctx *context) modifyQP(req abi.ModifyQP) (none, error) {
	q, err := lookup[*qp](ctx, req.QPHandle)
	if err != nil {
		return none{}, err
	}
	from, to := q.attr.QPState, q.attr.QPState
	if req.AttrMask&maskState != 0 {
		to = req.QPState
	}
	rule, ok := transitions[transition{q.kind, from, to}]
	ok = ok || to == stateReset || to == stateError && from != stateReset
	if !ok || req.AttrMask&rule.required != rule.required || req.AttrMask&^(rule.required|rule.optional|maskState) != 0 {
		return none{}, refuse(unix.EINVAL, "from state %d to %d with mask %#x (needs %#x, takes %#x)",
			from, to, req.AttrMask, rule.required, rule.optional)
	}
	if err := ctx.card.checkAttributes(&req); err != nil {
		return none{}, err
	}
	ctx.dev.counts.Modifications++
	q.apply(&req)
	q.enter(to)
	return none{}, nil
}

func (c *card) checkAttributes(req *abi.ModifyQP) error {
	for _, limit := range []struct {
		mask               uint32
		name               string
		value, least, most uint32
	}{
		{maskPort, "port", uint32(req.PortNum), portNumber, portNumber},
		{maskPKeyIndex, "P_Key index", uint32(req.PkeyIndex), 0, 0},
		{maskMTU, "MTU", uint32(req.PathMTU), 1, portMTU},
		{maskInitiatorDepth, "initiator depth", uint32(req.MaxRDAtomic), 0, maxReadAtomic},
		{maskResponderResources, "responder resources", uint32(req.MaxDestRDAtomic), 0, maxReadAtomic},
	} {
		if req.AttrMask&limit.mask != 0 && (limit.value < limit.least || limit.value > limit.most) {
			return refuse(unix.EINVAL, "%s %d", limit.name, limit.value)
		}
	}
	if req.AttrMask&maskRoute != 0 {
		return c.checkRoute(req.Dest.PortNum, req.Dest.IsGlobal, req.Dest.SGIDIndex, req.Dest.DGID)
	}
	return nil
}

// apply stores attributes as the card's fields hold them: cut to their widths,
// and with the read and atomic depths as powers of two.
func (q *qp) apply(req *abi.ModifyQP) {
	a, mask := &q.attr, req.AttrMask
	depth := func(n uint8) uint8 { return min(n, 1) * uint8(ceilPow2(uint32(n))) }
	setIf(mask&maskAccess, &a.QPAccessFlags, req.QPAccessFlags&(remoteWrite|remoteRead|remoteAtomic))
	setIf(mask&maskPort, &a.PortNum, req.PortNum)
	setIf(mask&maskQKey, &a.Qkey, req.Qkey)
	setIf(mask&maskRoute, &a.Dest, req.Dest)
	setIf(mask&maskMTU, &a.PathMTU, req.PathMTU)
	setIf(mask&maskTimeout, &a.Timeout, req.Timeout&31)
	setIf(mask&maskRetries, &a.RetryCnt, req.RetryCnt&7)
	setIf(mask&maskRNRRetries, &a.RNRRetry, req.RNRRetry&7)
	setIf(mask&maskRNRTimer, &a.MinRNRTimer, req.MinRNRTimer&31)
	setIf(mask&maskReceivePSN, &a.RQPSN, req.RQPSN&psnMask)
	setIf(mask&maskSendPSN, &a.SQPSN, req.SQPSN&psnMask)
	setIf(mask&maskInitiatorDepth, &a.MaxRDAtomic, depth(req.MaxRDAtomic))
	setIf(mask&maskResponderResources, &a.MaxDestRDAtomic, depth(req.MaxDestRDAtomic))
	setIf(mask&maskDestinationQP, &a.DestQPNum, req.DestQPNum&0xffffff)
}

func setIf[T any](bit uint32, field *T, value T) {
	if bit != 0 {
		*field = value
	}
}

// queryQP reports no send queue sizes, which only software knows (mlx5_ib_query_qp).
func (ctx *context) queryQP(req abi.QueryQP) (abi.QueryQPResp, error) {
	q, err := lookup[*qp](ctx, req.QPHandle)
	if err != nil {
		return abi.QueryQPResp{}, err
	}
	resp := q.attr
	resp.CurQPState = resp.QPState
	resp.MaxRecvWR, resp.MaxRecvSGE = q.receiveSlots, q.receiveStride/segmentSize
	return resp, nil
}

// enter changes the state, and flushes the queues if that is to error.
func (q *qp) enter(state uint8) {
	previous := q.attr.QPState
	q.attr.QPState = state
	if previous == stateError {
		q.uar.failedQPs--
	}
	switch state {
	case stateReset:
		q.attr, q.progress = abi.QueryQPResp{}, progress{}
	case stateError:
		q.uar.failedQPs++
		q.paused = false
		q.fetchRecord()
		if q.srq != nil && previous != stateError {
			q.report(eventLastWQE)
		}
	}
}

// failWith fails the queue pair for a reason that no completion can carry.
func (q *qp) failWith(event uint32) {
	if state := q.attr.QPState; state != stateError && state != stateReset {
		q.report(event)
		q.enter(stateError)
	}
}
