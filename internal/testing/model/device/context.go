//go:build linux

package device

import (
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// A context is an open uverbs node.
type context struct {
	dev     *device
	card    *card
	proc    *process
	async   *queue // nil before GET_CONTEXT
	removed bool
	queues  []*queue // the async queue and the completion channels

	cqeVersion uint8
	uars       table[*uar]

	objects     table[object]
	recordPages map[uint64]int // users of each pinned page of doorbell records
}

// An object has a handle in a context.
type object interface {
	// release frees the object, whether or not others still refer to it.
	release()
	inUse() bool
}

// users counts the objects that depend on this one.
type users int

func (u users) inUse() bool { return u > 0 }

// lookup returns the object with the given handle.
func lookup[T object](ctx *context, handle uint32) (T, error) {
	o, ok := ctx.objects.get(handle).(T)
	if !ok {
		return o, refuse(unix.EINVAL, "handle %d is not a %T", handle, o)
	}
	return o, nil
}

// destroy frees the object with the given handle, unless it is in use.
func destroy[T object](ctx *context, handle uint32) (T, error) {
	o, err := lookup[T](ctx, handle)
	if err != nil {
		return o, err
	}
	if o.inUse() {
		return o, refuse(unix.EBUSY, "%T %d is in use", o, handle)
	}
	ctx.objects.remove(handle)
	o.release()
	return o, nil
}

func (d *device) openContext(p *process, c *card) *context {
	ctx := &context{dev: d, card: c, proc: p, recordPages: map[uint64]int{}}
	d.contexts = append(d.contexts, ctx)
	d.counts.Live.Contexts++
	return ctx
}

func (ctx *context) close() {
	ctx.releaseAll()
	ctx.dev.counts.Live.Contexts--
}

func (ctx *context) releaseAll() {
	for handle, o := range ctx.objects.all() {
		ctx.objects.remove(handle)
		o.release()
	}
	ctx.dev.contexts = without(ctx.dev.contexts, ctx)
}

func (ctx *context) disassociate() {
	ctx.removed = true
	ctx.releaseAll()
	if ctx.async != nil {
		ctx.async.pushAsync(0, eventDeviceFatal, nil)
	}
	for _, q := range ctx.queues {
		q.end()
	}
}

func (ctx *context) serve(c *call) error {
	ctx.dev.counts.Commands++
	switch {
	case ctx.removed:
		return refuse(unix.EIO, "the device has been removed")
	case c.Op == wire.Command && c.Args[0] == abi.IB_USER_VERBS_CMD_GET_CONTEXT:
		return runDriver(c, ctx.start)
	case ctx.async == nil:
		return refuse(unix.EINVAL, "GET_CONTEXT must come first")
	}
	switch c.Op {
	case wire.Command:
		return ctx.command(c)
	case wire.Method:
		return ctx.method(c)
	case wire.Map:
		return ctx.mapUAR(c)
	case wire.GIDs:
		ctx.card.listGIDs(c)
		return nil
	}
	return refuse(unix.ENOTTY, "not a call for uverbs")
}

// firmwareCommands returns how often the driver waits for the card during a command.
func firmwareCommands(command uint64) int {
	switch command {
	case abi.IB_USER_VERBS_CMD_CREATE_AH, abi.IB_USER_VERBS_CMD_DESTROY_AH, abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		return 0
	case abi.IB_USER_VERBS_CMD_QUERY_PORT:
		return 2
	}
	return 1
}

func (ctx *context) command(c *call) error {
	c.delay = ctx.card.runFirmware(firmwareCommands(c.Args[0]))
	switch c.Args[0] {
	case abi.IB_USER_VERBS_CMD_QUERY_DEVICE:
		return run(c, ctx.card.queryDevice)
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		return run(c, ctx.card.queryDeviceEx)
	case abi.IB_USER_VERBS_CMD_QUERY_PORT:
		return run(c, ctx.card.queryPort)
	case abi.IB_USER_VERBS_CMD_ALLOC_PD:
		return runDriver(c, ctx.allocPD)
	case abi.IB_USER_VERBS_CMD_DEALLOC_PD:
		return run(c, destroyPlain[*pd](ctx))
	case abi.IB_USER_VERBS_CMD_REG_MR:
		return runDriver(c, ctx.registerMR)
	case abi.IB_USER_VERBS_CMD_DEREG_MR:
		return run(c, destroyPlain[*mr](ctx))
	case abi.IB_USER_VERBS_CMD_CREATE_AH:
		return runDriver(c, ctx.createAH)
	case abi.IB_USER_VERBS_CMD_DESTROY_AH:
		return run(c, destroyPlain[*ah](ctx))
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		return run(c, ctx.createChannel)
	case abi.IB_USER_VERBS_CMD_CREATE_CQ:
		return runDriver(c, ctx.createCQ)
	case abi.IB_USER_VERBS_CMD_DESTROY_CQ:
		return run(c, ctx.destroyCQ)
	case abi.IB_USER_VERBS_CMD_CREATE_QP:
		return runDriver(c, ctx.createQP)
	case abi.IB_USER_VERBS_CMD_MODIFY_QP:
		return run(c, ctx.modifyQP)
	case abi.IB_USER_VERBS_CMD_QUERY_QP:
		return run(c, ctx.queryQP)
	case abi.IB_USER_VERBS_CMD_DESTROY_QP:
		return run(c, ctx.destroyQP)
	case abi.IB_USER_VERBS_CMD_ATTACH_MCAST:
		return run(c, ctx.attach)
	case abi.IB_USER_VERBS_CMD_DETACH_MCAST:
		return run(c, ctx.detach)
	case abi.IB_USER_VERBS_CMD_CREATE_SRQ:
		return runDriver(c, ctx.createSRQ)
	case abi.IB_USER_VERBS_CMD_MODIFY_SRQ:
		return run(c, ctx.modifySRQ)
	case abi.IB_USER_VERBS_CMD_QUERY_SRQ:
		return run(c, ctx.querySRQ)
	case abi.IB_USER_VERBS_CMD_DESTROY_SRQ:
		return run(c, ctx.destroySRQ)
	}
	// The driver has no commands to post, poll or arm.
	return refuse(unix.EOPNOTSUPP, "no such command")
}

// destroyPlain is the command for objects whose request is a handle and whose reply is empty.
func destroyPlain[T object](ctx *context) func(uint32) (none, error) {
	return func(handle uint32) (none, error) {
		_, err := destroy[T](ctx, handle)
		return none{}, err
	}
}

// start follows mlx5_ib_alloc_ucontext (hw/mlx5/main.c).
func (ctx *context) start(_ abi.GetContext, c *call) (resp abi.GetContextResp, err error) {
	req := abi.Decode[abi.MLX5AllocUcontextReqV2](c.in[1])
	bfregs := (req.TotalNumBfregs + 1) &^ 1
	switch n := len(c.in[1]); {
	case ctx.async != nil:
		return resp, refuse(unix.EINVAL, "second GET_CONTEXT")
	case n != 8 && n < 16:
		return resp, refuse(unix.EINVAL, "%d bytes of driver data", n)
	case req.Flags != 0 || req.CompMask != 0 || req.Reserved0 != 0 || req.Reserved1 != 0 || req.Reserved2 != 0:
		return resp, refuse(unix.EOPNOTSUPP, "flags or reserved fields are set")
	case bfregs == 0 || req.NumLowLatencyBfregs >= bfregs:
		return resp, refuse(unix.EINVAL, "%d of %d registers for low latency", req.NumLowLatencyBfregs, bfregs)
	case req.LibCaps&abi.MLX5_LIB_CAP_DYN_UAR == 0:
		return resp, refuse(unix.EOPNOTSUPP, "static UAR pages are not modelled")
	}
	ctx.cqeVersion = min(req.MaxCQEVersion, 1)
	if ctx.card.OldFirmware {
		ctx.cqeVersion = 0
	}
	driver := abi.MLX5AllocUcontextResp{
		QPTabSize: 1 << 17, BFRegSize: bfregSize, CacheLineSize: 64,
		MaxSQDescSz: maxSendWQE, MaxRQDescSz: maxReceiveWQE,
		MaxSendWqebb: maxQueueSize, MaxRecvWR: maxQueueSize, MaxSRQRecvWR: maxQueueSize,
		NumPorts: 1, CQEVersion: ctx.cqeVersion, LogUARSize: uint32(bits.TrailingZeros64(ctx.dev.pinUnit)), NumUarsPerPage: 1,
		CmdsSuppUhw: abi.MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | abi.MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
	}
	driver.ResponseLength = uint32(min(len(c.out[1]), len(abi.Bytes(&driver))))
	copy(c.out[1], abi.Bytes(&driver))

	ctx.async = &queue{dev: ctx.dev}
	ctx.queues = append(ctx.queues, ctx.async)
	return abi.GetContextResp{AsyncFD: ctx.proc.files.add(ctx.async), NumCompVectors: uint32(ctx.card.Vectors)}, nil
}

func (ctx *context) createChannel(abi.CreateCompChannel) (abi.CreateCompChannelResp, error) {
	ch := &completionChannel{queue{dev: ctx.dev}}
	ctx.queues = append(ctx.queues, &ch.queue)
	ctx.dev.counts.Live.CompletionChannels++
	return abi.CreateCompChannelResp{FD: ctx.proc.files.add(ch)}, nil
}

// queueMemory is what software allocates for a CQ, QP or SRQ and the kernel pins.
type queueMemory struct {
	ring   extent
	record uint64
}

// pinQueue pins a queue's ring and the page of its doorbell record, which is
// pinned once however many records it holds (hw/mlx5/doorbell.c).
func (ctx *context) pinQueue(m queueMemory) error {
	if m.ring.addr%blockSize != 0 || m.record%recordSize != 0 {
		return refuse(unix.EINVAL, "ring %#x or record %#x is misaligned", m.ring.addr, m.record)
	}
	page := m.record &^ (pageSize - 1)
	if ctx.recordPages[page] == 0 {
		if err := ctx.proc.pin(extent{page, pageSize}); err != nil {
			return err
		}
	}
	ctx.recordPages[page]++
	if m.ring.size > 0 {
		if err := ctx.proc.pin(m.ring); err != nil {
			ctx.unpinQueue(queueMemory{record: m.record})
			return err
		}
	}
	return nil
}

func (ctx *context) unpinQueue(m queueMemory) {
	if m.ring.size > 0 {
		ctx.proc.unpin(m.ring)
	}
	page := m.record &^ (pageSize - 1)
	if ctx.recordPages[page]--; ctx.recordPages[page] == 0 {
		delete(ctx.recordPages, page)
		ctx.proc.unpin(extent{page, pageSize})
	}
}
