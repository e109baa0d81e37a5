//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/bits"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/mmap"
)

// The fake device has an Ethernet port and an InfiniBand port.
const (
	portRoCE = 1
	portIB   = 2
)

// The Ethernet port's GID table. On either port, index 0 is of the port's oldest type.
const (
	gidRoCEv1 = 0
	gidRoCEv2 = 3
)

// maxSRQDepth is small because libmlx5 doubles a shared receive queue, for
// on-demand paging, unless that would pass this limit.
const maxSRQDepth = 32

var be = binary.BigEndian

// memory is the address space of the process that uses a fake device.
type memory interface {
	io.ReaderAt
	io.WriterAt
}

// A command is a call that created, changed or destroyed something.
type command struct {
	op                     uint32 // a write command, or an ioctl object<<16 | method
	req, driverReq         []byte
	respLen, driverRespLen int
}

// A queue is what the device was told about a CQ, QP or SRQ.
type queue struct {
	buf, record uint64 // addresses
	size        int    // bytes at buf
	number      uint32 // CQN, QPN or SRQN
	userHandle  uint64
	entries     int    // CQEs, or receive entries
	stride      int    // bytes per entry
	sendBlocks  int    // 64-byte blocks of send queue, after the receive entries
	uidx        uint32 // what completions carry to name a QP
}

// The card's numbers for the kinds of completion and for send opcodes.
const (
	cqeSend, cqeWriteImm, cqeRecv, cqeRecvImm, cqeRecvInv = 0, 1, 2, 3, 4
	cqeSendError, cqeRecvError                            = 13, 14

	cardWrite, cardSend = 0x08, 0x0a
)

// A completion is a CQ entry as the card writes it.
type completion [64]byte

// address fills in what says which request an entry completes.
func (c *completion) address(kind, opcode uint8, qp *queue, counter uint16) *completion {
	be.PutUint32(c[32:], uint32(c[32])<<24|qp.uidx)
	be.PutUint32(c[56:], uint32(opcode)<<24|qp.number)
	be.PutUint16(c[60:], counter)
	c[63] = kind<<4 | c[63]&2 // keeps the solicited bit
	return c
}

// complete writes entries to a CQ, the first being the card's nth.
func (f *fake) complete(cq *queue, nth int, entries ...completion) {
	for len(entries) > 0 {
		slot := nth % cq.entries
		run := slices.Clone(entries[:min(len(entries), cq.entries-slot)])
		for i := range run {
			run[i][63] |= byte(nth / cq.entries & 1)
		}
		f.write(cq.buf+uint64(64*slot), abi.SliceBytes(run))
		entries, nth = entries[len(run):], nth+len(run)
	}
}

// A fake answers uverbs commands as the mlx5 kernel driver would, and records
// them. It moves no data: tests read its queues and write its completions.
// libmlx5 and the provider each get one, so they get the same answers.
type fake struct {
	mem                memory
	asyncFD, channelFD uint32
	context            abi.MLX5AllocUcontextResp
	atomicCap          uint32

	mu      sync.Mutex
	log     []command
	last    *queue          // the newest queue
	live    map[uint32]bool // handles
	handles uint32
	pages   []uint64   // addresses of doorbell pages, in order of mapping
	offsets []int64    // where on the device each was mapped
	events  []*os.File // write ends of event pipes, in order of adoption
	calls   int
	failAt  int // the call that fails with ENOMEM, counting from 1
}

func newFake(mem memory) *fake {
	return &fake{mem: mem, atomicCap: 1, live: map[uint32]bool{}, context: abi.MLX5AllocUcontextResp{
		QPTabSize: 1 << 18, BFRegSize: 512, CacheLineSize: 64, NumPorts: 2,
		MaxSQDescSz: 1024, MaxRQDescSz: 512, MaxSendWqebb: 32768, MaxRecvWR: 32768, MaxSRQRecvWR: maxSRQDepth,
		ResponseLength: 72, CQEVersion: 1, LogUARSize: 12, NumUarsPerPage: 1,
		CmdsSuppUhw: abi.MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | abi.MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
	}}
}

func (f *fake) read(addr uint64, n int) []byte {
	b := make([]byte, n)
	if _, err := f.mem.ReadAt(b, int64(addr)); err != nil {
		panic(err)
	}
	return b
}

func (f *fake) write(addr uint64, b []byte) {
	if _, err := f.mem.WriteAt(b, int64(addr)); err != nil {
		panic(err)
	}
}

func reply[T any](to []byte, v T) { copy(to, abi.Bytes(&v)) }

func (f *fake) newHandle() uint32 {
	f.handles++
	f.live[f.handles] = true
	return f.handles
}

func (f *fake) injected() bool {
	f.calls++
	return f.calls == f.failAt
}

func powerOfTwo(n uint32) int { return 1 << bits.Len32(n-1) }

func (f *fake) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.injected() {
		return syscall.ENOMEM
	}
	switch op {
	case abi.IB_USER_VERBS_CMD_QUERY_DEVICE, abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_CMD_QUERY_DEVICE:
		reply(resp, abi.ExQueryDeviceResp{ResponseLength: uint32(len(resp)), Base: abi.QueryDeviceResp{
			MaxMRSize: 1 << 40, MaxQP: 1 << 18, MaxQPWR: 32768, MaxSGE: 30, MaxSGERD: 30, MaxCQ: 1 << 24, MaxCQE: 1<<22 - 1,
			MaxMR: 1 << 24, MaxPD: 1 << 23, MaxQPRDAtom: 16, MaxQPInitRDAtom: 16, AtomicCap: f.atomicCap, MaxAH: 1 << 30,
			MaxSRQ: 1 << 23, MaxSRQWR: maxSRQDepth - 1, MaxSRQSGE: 31, PhysPortCnt: 2,
		}})
		return nil
	case abi.IB_USER_VERBS_CMD_QUERY_PORT:
		port := abi.QueryPortResp{State: 4, MaxMTU: 5, ActiveMTU: 5, MaxMsgSz: 1 << 30, GIDTblLen: 8, PkeyTblLen: 1, LinkLayer: 1, LID: 7}
		if abi.Decode[abi.QueryPort](req).PortNum == portRoCE {
			port.LinkLayer, port.LID, port.Flags = 2, 0, 1 // Ethernet, GRH required
		}
		reply(resp, port)
		return nil
	}
	if err := f.change(op, req, resp, driverReq, driverResp); err != nil {
		return err
	}
	f.log = append(f.log, command{op, bytes.Clone(req), bytes.Clone(driverReq), len(resp), len(driverResp)})
	return nil
}

func (f *fake) change(op uint32, req, resp, driverReq, driverResp []byte) error {
	switch op {
	case abi.IB_USER_VERBS_CMD_GET_CONTEXT:
		if abi.Decode[abi.MLX5AllocUcontextReqV2](driverReq).Flags != 0 {
			return syscall.EOPNOTSUPP // no DEVX; libmlx5 asks again without
		}
		reply(resp, abi.GetContextResp{AsyncFD: f.asyncFD, NumCompVectors: 1})
		reply(driverResp, f.context)
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		reply(resp, f.channelFD)
	case abi.IB_USER_VERBS_CMD_ALLOC_PD:
		reply(resp, f.newHandle())
	case abi.IB_USER_VERBS_CMD_REG_MR:
		h := f.newHandle()
		reply(resp, abi.RegMRResp{MRHandle: h, Lkey: 0x1a2b0000 + h, Rkey: 0x3c4d0000 + h})
	case abi.IB_USER_VERBS_CMD_CREATE_CQ:
		r, d, h := abi.Decode[abi.CreateCQ](req), abi.Decode[abi.MLX5CreateCQ](driverReq), f.newHandle()
		n := powerOfTwo(r.CQE + 1)
		f.last = &queue{buf: d.BufAddr, record: d.DBAddr, size: 64 * n, number: 0xc10000 + h, userHandle: r.UserHandle, entries: n, stride: 64}
		reply(resp, abi.CreateCQResp{CQHandle: h, CQE: uint32(n - 1)})
		reply(driverResp, abi.MLX5CreateCQResp{CQN: f.last.number})
	case abi.IB_USER_VERBS_CMD_CREATE_SRQ:
		r, d, h := abi.Decode[abi.CreateSRQ](req), abi.Decode[abi.MLX5CreateSRQ](driverReq), f.newHandle()
		n, stride := powerOfTwo(r.MaxWR+1), max(32, powerOfTwo(16+16*r.MaxSGE))
		f.last = &queue{buf: d.BufAddr, record: d.DBAddr, size: n * stride, number: 0x5b0000 + h, entries: n, stride: stride}
		reply(resp, abi.CreateSRQResp{SRQHandle: h, MaxWR: uint32(n - 1), MaxSGE: r.MaxSGE})
		reply(driverResp, abi.MLX5CreateSRQResp{SRQN: f.last.number})
	case abi.IB_USER_VERBS_CMD_CREATE_QP:
		r, d, h := abi.Decode[abi.CreateQP](req), abi.Decode[abi.MLX5CreateQP](driverReq), f.newHandle()
		f.last = &queue{
			buf: d.BufAddr, record: d.DBAddr, size: int(d.RQWQECount<<d.RQWQEShift + 64*d.SQWQECount), number: 0xa70000 + h,
			entries: int(d.RQWQECount), stride: 1 << d.RQWQEShift, sendBlocks: int(d.SQWQECount), uidx: d.Uidx,
		}
		reply(resp, abi.CreateQPResp{
			QPHandle: h, QPN: f.last.number, MaxSendWR: r.MaxSendWR, MaxRecvWR: r.MaxRecvWR,
			MaxSendSGE: r.MaxSendSGE, MaxRecvSGE: r.MaxRecvSGE, MaxInlineData: r.MaxInlineData,
		})
	case abi.IB_USER_VERBS_CMD_CREATE_AH:
		h := f.newHandle()
		reply(resp, h)
		reply(driverResp, abi.MLX5CreateAHResp{ResponseLength: 10, DMAC: [6]byte{2, 0xaa, 0xbb, 0xcc, byte(h >> 8), byte(h)}})
	case abi.IB_USER_VERBS_CMD_MODIFY_QP:
	case abi.IB_USER_VERBS_CMD_DESTROY_CQ, abi.IB_USER_VERBS_CMD_DESTROY_SRQ, abi.IB_USER_VERBS_CMD_DESTROY_QP:
		return f.destroy(abi.Decode[uint32](req[8:])) // after the reply address
	case abi.IB_USER_VERBS_CMD_DEALLOC_PD, abi.IB_USER_VERBS_CMD_DEREG_MR, abi.IB_USER_VERBS_CMD_DESTROY_AH:
		return f.destroy(abi.Decode[uint32](req))
	default:
		return syscall.EOPNOTSUPP
	}
	return nil
}

func (f *fake) destroy(handle uint32) error {
	if !f.live[handle] {
		return syscall.EINVAL
	}
	delete(f.live, handle)
	return nil
}

const opAllocUAR = abi.MLX5_IB_OBJECT_UAR<<16 | abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC

// Method knows how to allocate a doorbell page. Refusing the rest makes
// libibverbs fall back to the commands that the provider uses.
func (f *fake) Method(object, method uint16, attrs []kernel.Attr) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if uint32(object)<<16|uint32(method) != opAllocUAR {
		return syscall.EPROTONOSUPPORT
	}
	if f.injected() {
		return syscall.ENOMEM
	}
	f.handles++
	var req []byte // each attribute's id, output length and input
	for i, a := range attrs {
		req = append(be.AppendUint16(be.AppendUint16(req, a.ID), uint16(len(a.Out))), a.In...)
		switch a.ID {
		case abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE:
			attrs[i].Handle = uint64(f.handles)
		case abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET:
			reply(a.Out, uint64(0x900+f.handles)<<16)
		case abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH:
			reply(a.Out, 4096*f.context.NumUarsPerPage)
		case abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID:
			reply(a.Out, f.handles%256*16)
		}
	}
	f.log = append(f.log, command{op: opAllocUAR, req: req})
	return nil
}

// untouched fills a doorbell page, so that stores to it stand out.
const untouched = 0xee

func (f *fake) pageSize() int { return 4096 * int(f.context.NumUarsPerPage) }

func (f *fake) mapped(offset int64, addr uint64) {
	f.pages, f.offsets = append(f.pages, addr), append(f.offsets, offset)
	f.write(addr, bytes.Repeat([]byte{untouched}, f.pageSize()))
}

// doorbells returns the contents of all doorbell pages, and wipes them.
func (f *fake) doorbells() (all []byte) {
	blank := bytes.Repeat([]byte{untouched}, f.pageSize())
	for _, addr := range f.pages {
		page := f.read(addr, len(blank))
		if !bytes.Equal(page, blank) {
			f.write(addr, blank)
		}
		all = append(all, page...)
	}
	return all
}

// The rest makes a fake a kernel.Kernel with one device, for this process.

func (f *fake) Devices() ([]kernel.Device, error) {
	return []kernel.Device{{Name: "mlx5_0", GUID: 0x0002c90300000001, Driver: abi.RDMA_DRIVER_MLX5, ABI: 1, NodeType: 1}}, nil
}

func (f *fake) Attribute(kernel.Device, string) (string, error) { return "", os.ErrNotExist }
func (f *fake) OpenVerbs(kernel.Device) (kernel.Verbs, error)   { return f, nil }
func (f *fake) OpenCM(bool) (kernel.CM, error)                  { return nil, syscall.ENOENT }
func (f *fake) Doorbell(uint32) error                           { return syscall.EOPNOTSUPP }

func (f *fake) Map(offset int64, size, _ int) (kernel.Mapping, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.injected() {
		return nil, syscall.ENOMEM
	}
	m, err := mmap.Anonymous(size)
	if err != nil {
		return nil, err
	}
	f.mapped(offset, addressOf(m.Bytes()))
	return m, nil
}

func (f *fake) Events(uint32) (kernel.Events, error) {
	r, w, err := os.Pipe()
	f.events = append(f.events, w)
	return r, err
}

func (f *fake) Close() error {
	for _, w := range f.events {
		w.Close()
	}
	return nil
}

func (f *fake) GIDs() ([]abi.GIDEntry, error) {
	return []abi.GIDEntry{
		{GID: [2]uint64{0x80fe, 1}, PortNum: portRoCE, GIDIndex: gidRoCEv1, GIDType: abi.IB_UVERBS_GID_TYPE_ROCE_V1},
		{GID: [2]uint64{0x80fe, 1}, PortNum: portRoCE, GIDIndex: gidRoCEv2, GIDType: abi.IB_UVERBS_GID_TYPE_ROCE_V2},
		{GID: [2]uint64{0x80fe, 2}, PortNum: portIB, GIDType: abi.IB_UVERBS_GID_TYPE_IB},
	}, nil
}
