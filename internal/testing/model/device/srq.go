//go:build linux

package device

import (
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// An srq is a shared receive queue: a list of slots, each naming the next.
type srq struct {
	pd         *pd
	number     uint32
	userHandle uint64
	memory     queueMemory
	slots      uint32
	stride     uint32
	maxSGE     uint32
	users

	next     uint16 // the slot that the next message takes
	taken    uint16
	limit    uint32 // 0 unless the limit event is armed
	reported uint32
}

// createSRQ follows mlx5_ib_create_srq (hw/mlx5/srq.c), which works the layout
// out again from the sizes that software asked for.
func (ctx *context) createSRQ(req abi.CreateSRQ, c *call) (resp abi.CreateSRQResp, err error) {
	p, err := lookup[*pd](ctx, req.PDHandle)
	if err != nil {
		return resp, err
	}
	driver := abi.Decode[abi.MLX5CreateSRQ](c.in[1])
	switch {
	case req.MaxWR >= maxQueueSize || req.MaxSGE >= maxReceiveWQE/segmentSize:
		return resp, refuse(unix.EINVAL, "%d receives of %d segments", req.MaxWR, req.MaxSGE)
	case driver.Flags != 0 || driver.Reserved0 != 0 || driver.Reserved1 != 0:
		return resp, refuse(unix.EINVAL, "flags or reserved fields are set")
	}
	s := &srq{
		pd: p, number: ctx.dev.number(), userHandle: req.UserHandle, maxSGE: req.MaxSGE,
		slots: ceilPow2(req.MaxWR + 1), stride: max(32, ceilPow2((1+req.MaxSGE)*segmentSize)),
	}
	s.memory = queueMemory{extent{driver.BufAddr, uint64(s.slots * s.stride)}, driver.DBAddr}
	if err := ctx.pinQueue(s.memory); err != nil {
		return resp, err
	}
	p.users++
	ctx.dev.counts.Live.SRQs++
	copy(c.out[1], abi.Bytes(&abi.MLX5CreateSRQResp{SRQN: s.number}))
	return abi.CreateSRQResp{SRQHandle: ctx.objects.add(s), MaxWR: s.slots - 1, MaxSGE: s.maxSGE}, nil
}

func (ctx *context) modifySRQ(req abi.ModifySRQ) (none, error) {
	const maskMaxWR, maskLimit = 1, 2
	s, err := lookup[*srq](ctx, req.SRQHandle)
	switch {
	case err != nil:
		return none{}, err
	case req.AttrMask&maskMaxWR != 0:
		return none{}, refuse(unix.EINVAL, "an SRQ cannot be resized")
	case req.AttrMask&maskLimit == 0:
	case req.SRQLimit >= s.slots:
		return none{}, refuse(unix.EINVAL, "a limit of %d for %d slots", req.SRQLimit, s.slots)
	default:
		s.limit = req.SRQLimit
	}
	return none{}, nil
}

func (ctx *context) querySRQ(req abi.QuerySRQ) (abi.QuerySRQResp, error) {
	s, err := lookup[*srq](ctx, req.SRQHandle)
	if err != nil {
		return abi.QuerySRQResp{}, err
	}
	return abi.QuerySRQResp{MaxWR: s.slots - 1, MaxSGE: s.maxSGE, SRQLimit: s.limit}, nil
}

func (ctx *context) destroySRQ(req abi.DestroySRQ) (abi.DestroySRQResp, error) {
	s, err := destroy[*srq](ctx, req.SRQHandle)
	if err != nil {
		return abi.DestroySRQResp{}, err
	}
	return abi.DestroySRQResp{EventsReported: s.reported}, nil
}

func (s *srq) release() {
	ctx := s.pd.ctx
	s.pd.users--
	ctx.async.withdraw(&s.reported)
	ctx.unpinQueue(s.memory)
	ctx.dev.counts.Live.SRQs--
}

// take consumes the next posted receive, if there is one.
func (s *srq) take() (receive, bool) {
	ctx := s.pd.ctx
	r, ok := ctx.proc.readRecord(s.memory.record)
	posted := uint32(uint16(r[receiveWord]) - s.taken)
	if !ok || posted == 0 {
		return receive{}, false
	}
	if posted >= s.slots || uint32(s.next) >= s.slots {
		ctx.dev.fault("SRQ %#x of %d slots has %d receives posted and slot %d next", s.number, s.slots, posted, s.next)
		return receive{}, false
	}
	slot := make([]byte, s.stride)
	if !ctx.proc.read(slot, extent{s.memory.ring.addr + uint64(s.next)*uint64(s.stride), uint64(s.stride)}) {
		return receive{}, false
	}
	taken := receive{pd: s.pd, counter: s.next, segments: parseReceive(slot[segmentSize:])}
	s.next = be.Uint16(slot[2:])
	s.taken++
	if posted-1 < s.limit {
		s.limit = 0
		ctx.async.pushAsync(s.userHandle, eventSRQLimit, &s.reported)
	}
	return taken, true
}
