//go:build linux

package model_test

import (
	"encoding/binary"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs"
)

// These tests go below the provider, to do what it never would.

var be = binary.BigEndian

// A card is an open device with a doorbell page, a domain and a CQ of 8 entries.
type card struct {
	t      *testing.T
	file   kernel.Verbs
	uar    []byte
	uarID  uint32
	memory []byte

	pd, cq, cqNumber uint32
}

// Offsets in a card's memory.
const (
	cqRing   = 0
	sendRing = 4096
	cqRecord = 8192
	qpRecord = 8192 + 64
)

func (c *card) address(offset int) uint64 { return uint64(uintptr(unsafe.Pointer(&c.memory[offset]))) }

func command[Resp, Req, Driver any](c *card, op uint32, req Req, driver Driver) (resp Resp, driverResp [72]byte, err error) {
	err = c.file.Command(op, abi.Bytes(&req), abi.Bytes(&resp), abi.Bytes(&driver), driverResp[:])
	return resp, driverResp, err
}

type nothing struct{}

func openCard(t *testing.T) *card {
	t.Helper()
	c := &card{t: t, memory: keep(t, must(mmap.Anonymous(3*4096))).Bytes()}
	c.file = keep(t, must(kernel.Current().OpenVerbs(kernel.Device{})))
	ctx, _, err := command[abi.GetContextResp](c, abi.IB_USER_VERBS_CMD_GET_CONTEXT, abi.GetContext{},
		abi.MLX5AllocUcontextReqV2{TotalNumBfregs: 2, MaxCQEVersion: 1, LibCaps: abi.MLX5_LIB_CAP_DYN_UAR})
	check(t, err)
	keep(t, must(c.file.Events(ctx.AsyncFD)))

	var offset int64
	check(t, c.file.Method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC, []kernel.Attr{
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, In: make([]byte, 8)},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, Out: abi.Bytes(&offset)},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, Out: make([]byte, 4)},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, Out: abi.Bytes(&c.uarID)},
	}))
	c.uar = keep(t, must(c.file.Map(offset, os.Getpagesize(), syscall.PROT_WRITE))).Bytes()

	pd, _, err := command[abi.AllocPDResp](c, abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.AllocPD{}, nothing{})
	check(t, err)
	c.pd = pd.PDHandle
	check(t, c.createCQ(func(*abi.CreateCQ, *abi.MLX5CreateCQ) {}))
	return c
}

func (c *card) createCQ(edit func(*abi.CreateCQ, *abi.MLX5CreateCQ)) error {
	req := abi.CreateCQ{CQE: 7, CompChannel: -1}
	driver := abi.MLX5CreateCQ{
		BufAddr: c.address(cqRing), DBAddr: c.address(cqRecord), CQESize: 64,
		Flags: abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, UARPageIndex: uint16(c.uarID),
	}
	edit(&req, &driver)
	resp, number, err := command[abi.CreateCQResp](c, abi.IB_USER_VERBS_CMD_CREATE_CQ, req, driver)
	if err == nil {
		c.cq, c.cqNumber = resp.CQHandle, abi.Decode[uint32](number[:])
	}
	return err
}

// createQP makes an RC queue pair with 8 send blocks and no receive queue.
func (c *card) createQP(edit func(*abi.CreateQP, *abi.MLX5CreateQP)) (abi.CreateQPResp, error) {
	req := abi.CreateQP{PDHandle: c.pd, SendCQHandle: c.cq, RecvCQHandle: c.cq, QPType: abi.IB_UVERBS_QPT_RC}
	driver := abi.MLX5CreateQP{
		BufAddr: c.address(sendRing), DBAddr: c.address(qpRecord), SQWQECount: 8,
		Flags: abi.MLX5_QP_FLAG_UAR_PAGE_INDEX, BfregIndex: c.uarID,
	}
	edit(&req, &driver)
	resp, _, err := command[abi.CreateQPResp](c, abi.IB_USER_VERBS_CMD_CREATE_QP, req, driver)
	return resp, err
}

func (c *card) modify(req abi.ModifyQP) error {
	_, _, err := command[nothing](c, abi.IB_USER_VERBS_CMD_MODIFY_QP, req, nothing{})
	return err
}

// steps returns the commands that connect a queue pair to itself.
func steps(qp abi.CreateQPResp) []abi.ModifyQP {
	base := abi.ModifyQP{
		QPHandle: qp.QPHandle, PortNum: 1, QPAccessFlags: abi.IB_UVERBS_ACCESS_REMOTE_WRITE, PathMTU: 5, DestQPNum: qp.QPN,
		Dest: abi.QPDest{DGID: loopback.As16(), SGIDIndex: gidIPv4, IsGlobal: 1, PortNum: 1},
	}
	var all []abi.ModifyQP
	for i, mask := range []verbs.QPAttrMask{
		verbs.AttrPort | verbs.AttrPKeyIndex | verbs.AttrAccess,
		verbs.AttrPath | verbs.AttrPathMTU | verbs.AttrDestQPN | verbs.AttrRecvPSN | verbs.AttrResponderResources | verbs.AttrMinRNRTimer,
		verbs.AttrTimeout | verbs.AttrRetryCount | verbs.AttrRNRRetry | verbs.AttrSendPSN | verbs.AttrInitiatorDepth,
	} {
		base.QPState, base.AttrMask = uint8(i+1), uint32(mask|verbs.AttrState)
		all = append(all, base)
	}
	return all
}

func (c *card) newQP() abi.CreateQPResp {
	return must(c.createQP(func(*abi.CreateQP, *abi.MLX5CreateQP) {}))
}

func (c *card) connectedQP() (number uint32) {
	qp := c.newQP()
	for _, step := range steps(qp) {
		check(c.t, c.modify(step))
	}
	return qp.QPN
}

// emptyWrite lays out a signalled RDMA write of no bytes in block n, and counts it in the record.
func (c *card) emptyWrite(qpn, n uint32) []byte {
	entry := c.memory[sendRing+64*n:][:64]
	be.PutUint32(entry, n<<8|0x08)
	be.PutUint32(entry[4:], qpn<<8|2)
	entry[11] = 0x08
	be.PutUint32(c.memory[qpRecord+4:], n+1)
	return entry
}

func (c *card) ring(register int, value []byte) {
	atomic.StoreUint64((*uint64)(unsafe.Pointer(&c.uar[register])), abi.Decode[uint64](value))
}

func (c *card) arm(sequence, consumed uint32) {
	be.PutUint32(c.memory[cqRecord+4:], sequence<<28|consumed)
	c.ring(0x20, be.AppendUint64(nil, uint64(sequence<<28|consumed)<<32|uint64(c.cqNumber)))
}

func TestNothingMovesWithoutADoorbell(t *testing.T) {
	m := start(t)
	c := openCard(t)
	entry := c.emptyWrite(c.connectedQP(), 0)
	if got := m.Counters().WorkRequests; got != 0 {
		t.Fatalf("%d requests before the doorbell", got)
	}
	c.ring(0x800, entry)
	if got := m.Counters(); got.WorkRequests != 1 || got.SignalledCompletions != 1 {
		t.Errorf("after the doorbell: %+v", got)
	}
}

func TestArmingNeedsANewSequenceNumber(t *testing.T) {
	m := start(t)
	c := openCard(t)
	qpn := c.connectedQP()
	for i, step := range []struct {
		what   string
		do     func()
		events uint64
	}{
		{"arming an empty CQ", func() { c.arm(0, 0) }, 0},
		{"a completion", func() { c.ring(0x800, c.emptyWrite(qpn, 0)) }, 1},
		{"arming with the old number", func() { c.arm(0, 1) }, 1},
		{"a completion", func() { c.ring(0x800, c.emptyWrite(qpn, 1)) }, 1},
		{"arming behind that completion", func() { c.arm(1, 1) }, 2},
	} {
		step.do()
		if got := m.Counters().CompletionEvents; got != step.events {
			t.Fatalf("step %d, %s: %d events, want %d", i, step.what, got, step.events)
		}
	}
}

func TestMalformedEntries(t *testing.T) {
	const operationError, protectionError = 0x02, 0x04
	for name, c := range map[string]struct {
		edit     func(c *card, entry []byte)
		fault    string
		syndrome byte
	}{
		"stale counter":  {func(_ *card, e []byte) { e[2] = 8 }, "calls itself entry 8", operationError},
		"no size":        {func(_ *card, e []byte) { e[7] = 0 }, "claims 0 bytes", operationError},
		"past the end":   {func(_ *card, e []byte) { e[7] = 5 }, "claims 80 bytes", operationError},
		"no address":     {func(_ *card, e []byte) { e[7] = 1 }, "ends inside", operationError},
		"unknown opcode": {func(_ *card, e []byte) { e[3] = 0x7f }, "opcode 0x7f", operationError},
		"inline too big": {func(_ *card, e []byte) { e[7], e[32], e[35] = 3, 0x80, 13 }, "13 inline bytes", operationError},
		"empty segment":  {func(_ *card, e []byte) { e[7] = 3 }, "", protectionError},
		"overfull queue": {func(c *card, _ []byte) { c.memory[qpRecord+7] = 9 }, "9 entries posted", 0},
		"foreign QP":     {func(_ *card, e []byte) { e[4] = 1 }, "names no queue pair", 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := start(t)
			card := openCard(t)
			entry := card.emptyWrite(card.connectedQP(), 0)
			c.edit(card, entry)
			card.ring(0x800, entry)
			if faults := strings.Join(m.Faults(), "\n"); !strings.Contains(faults, c.fault) || (faults == "") != (c.fault == "") {
				t.Errorf("faults %q, want %q", faults, c.fault)
			}
			if got := card.memory[cqRing+55]; got != c.syndrome {
				t.Errorf("syndrome %#x, want %#x", got, c.syndrome)
			}
		})
	}
}

func TestCloseReportsFaults(t *testing.T) {
	m := must(model.New())
	openCard(t).ring(0x800, []byte{1})
	if err := m.Close(); err == nil || !strings.Contains(err.Error(), "names no queue pair") {
		t.Errorf("Close gave %v", err)
	}
}

func TestRefusedQueues(t *testing.T) {
	m := start(t)
	c := openCard(t)
	before := m.Counters().Live
	for name, edit := range map[string]func(*abi.CreateCQ, *abi.MLX5CreateCQ){
		"too many entries": func(r *abi.CreateCQ, _ *abi.MLX5CreateCQ) { r.CQE = 1 << 22 },
		"vector":           func(r *abi.CreateCQ, _ *abi.MLX5CreateCQ) { r.CompVector = 4 },
		"entry size":       func(_ *abi.CreateCQ, d *abi.MLX5CreateCQ) { d.CQESize = 32 },
		"no UAR":           func(_ *abi.CreateCQ, d *abi.MLX5CreateCQ) { d.Flags = 0 },
		"unknown UAR":      func(_ *abi.CreateCQ, d *abi.MLX5CreateCQ) { d.UARPageIndex++ },
		"reserved field":   func(_ *abi.CreateCQ, d *abi.MLX5CreateCQ) { d.Reserved1 = 1 },
		"misaligned ring":  func(_ *abi.CreateCQ, d *abi.MLX5CreateCQ) { d.BufAddr += 8 },
	} {
		wantError(t, "CQ, "+name, c.createCQ(edit), syscall.EINVAL)
	}
	wantError(t, "CQ, no ring", c.createCQ(func(_ *abi.CreateCQ, d *abi.MLX5CreateCQ) { d.BufAddr = 0 }), syscall.EFAULT)
	wantError(t, "CQ, channel", c.createCQ(func(r *abi.CreateCQ, _ *abi.MLX5CreateCQ) { r.CompChannel = 0 }), syscall.EBADF)

	for name, edit := range map[string]func(*abi.CreateQP, *abi.MLX5CreateQP){
		"blocks not a power of two": func(_ *abi.CreateQP, d *abi.MLX5CreateQP) { d.SQWQECount = 6 },
		"too many blocks":           func(_ *abi.CreateQP, d *abi.MLX5CreateQP) { d.SQWQECount = 1 << 16 },
		"too many receives":         func(r *abi.CreateQP, _ *abi.MLX5CreateQP) { r.MaxRecvWR = 1<<15 + 1 },
		"receive stride":            func(r *abi.CreateQP, d *abi.MLX5CreateQP) { r.MaxRecvWR, d.RQWQECount, d.RQWQEShift = 1, 1, 10 },
		"user index":                func(_ *abi.CreateQP, d *abi.MLX5CreateQP) { d.Uidx = 0xffffff },
		"no UAR":                    func(_ *abi.CreateQP, d *abi.MLX5CreateQP) { d.Flags = 0 },
		"a domain for a CQ":         func(r *abi.CreateQP, _ *abi.MLX5CreateQP) { r.SendCQHandle = r.PDHandle },
	} {
		_, err := c.createQP(edit)
		wantError(t, "QP, "+name, err, syscall.EINVAL)
	}
	if after := m.Counters().Live; after != before {
		t.Errorf("refusals changed %+v to %+v", before, after)
	}

	c.newQP()
	_, _, err := command[abi.DestroyCQResp](c, abi.IB_USER_VERBS_CMD_DESTROY_CQ, abi.DestroyCQ{CQHandle: c.cq}, nothing{})
	wantError(t, "destroying a CQ in use", err, syscall.EBUSY)
	_, _, err = command[nothing](c, abi.IB_USER_VERBS_CMD_DEALLOC_PD, c.pd, nothing{})
	wantError(t, "destroying a domain in use", err, syscall.EBUSY)
	wantError(t, "posting by system call", c.file.Doorbell(0), syscall.EOPNOTSUPP)
}

func TestRefusedTransitions(t *testing.T) {
	start(t)
	c := openCard(t)
	all := steps(c.newQP())
	bad := [][]func(*abi.ModifyQP){
		{
			func(r *abi.ModifyQP) { *r = all[1] },
			func(r *abi.ModifyQP) { r.QPState, r.AttrMask = uint8(verbs.StateError), uint32(verbs.AttrState) },
			func(r *abi.ModifyQP) { r.PortNum = 2 },
			func(r *abi.ModifyQP) { r.PkeyIndex = 1 },
		},
		{
			func(r *abi.ModifyQP) { *r = all[2] },
			func(r *abi.ModifyQP) { r.PathMTU = 6 },
			func(r *abi.ModifyQP) { r.Dest.IsGlobal = 0 },
			func(r *abi.ModifyQP) { r.Dest.SGIDIndex = 1 },
			func(r *abi.ModifyQP) { r.MaxDestRDAtomic = 17 },
		},
		{func(r *abi.ModifyQP) { r.MaxRDAtomic = 17 }},
	}
	for i, step := range all {
		edits := bad[i]
		edits = append(edits, func(r *abi.ModifyQP) { r.AttrMask |= uint32(verbs.AttrQKey) })
		for bit := uint32(2); bit <= step.AttrMask; bit <<= 1 {
			if step.AttrMask&bit != 0 {
				edits = append(edits, func(r *abi.ModifyQP) { r.AttrMask &^= bit })
			}
		}
		for j, edit := range edits {
			req := step
			edit(&req)
			if err := c.modify(req); err != syscall.EINVAL {
				t.Fatalf("step %d with edit %d: %v", i, j, err)
			}
		}
		check(t, c.modify(step))
	}
}
