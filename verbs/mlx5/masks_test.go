//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"slices"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

// This file lists all that the comparison with libmlx5 leaves out. Nothing is
// left out of queues, doorbell records or doorbell pages. docs/providers.md
// repeats the list, and adds the settings under which libmlx5 is run.

const (
	opCreateCQ  = abi.IB_USER_VERBS_CMD_CREATE_CQ
	opCreateSRQ = abi.IB_USER_VERBS_CMD_CREATE_SRQ
	opCreateQP  = abi.IB_USER_VERBS_CMD_CREATE_QP
)

// commandMasks are 8-byte fields of kernel commands.
var commandMasks = []struct {
	field, reason string
	applies       func(command) bool
	driver        bool // the field is in the driver's part
	offset        int
}{
	{
		field: "response", reason: "a pointer, which the kernel ignores in a command sent by ioctl",
		applies: func(c command) bool { return c.respLen > 0 },
	},
	{
		field: "user_handle", reason: "any value that names the object in events: a pointer in libmlx5, a token here",
		applies: func(c command) bool { return createsQueue(c) || c.op == abi.IB_USER_VERBS_CMD_CREATE_AH }, offset: 8,
	},
	{
		field: "buf_addr", reason: "a pointer; the memory that it points to is compared",
		applies: createsQueue, driver: true,
	},
	{
		field: "db_addr", reason: "a pointer; the record that it points to is compared",
		applies: createsQueue, driver: true, offset: 8,
	},
}

func createsQueue(c command) bool {
	return slices.Contains([]uint32{opCreateCQ, opCreateSRQ, opCreateQP}, c.op)
}

func maskCommand(c command) {
	for _, m := range commandMasks {
		switch {
		case !m.applies(c):
		case m.driver:
			clear(c.driverReq[m.offset:][:8])
		default:
			clear(c.req[m.offset:][:8])
		}
	}
}

// completionMasks are cleared in libmlx5's completions only, so ours must have them zero.
var completionMasks = []struct {
	field, reason string
	clear         func(*verbs.WC)
}{
	{
		"the immediate flag of a send's completion", "libmlx5 sets it without a value; here it means that Imm is set",
		func(wc *verbs.WC) {
			if wc.Op < verbs.WCRecv {
				wc.Flags &^= verbs.WCHasImm
			}
		},
	},
	{
		"pkey_index beside immediate data or an invalidated key", "they share a field, so libmlx5 reports their low bits as the index",
		func(wc *verbs.WC) {
			if wc.Flags&(verbs.WCHasImm|withInvalidate) != 0 {
				wc.PKeyIndex = 0
			}
		},
	},
	{
		"the invalidated key and its flag", "package verbs has no key that a peer can invalidate",
		func(wc *verbs.WC) {
			if wc.Flags&withInvalidate != 0 {
				wc.Flags, wc.Imm = wc.Flags&^withInvalidate, 0
			}
		},
	},
}

const withInvalidate = 1 << 3 // IBV_WC_WITH_INV
