//go:build linux

// Package conformance checks that a device and its provider behave as package
// verbs promises. It needs no peer and no package testing, so a program can run
// it on a user's card.
//
// Each check makes its own objects on the given context, sends between two
// queue pairs of one port, and closes what it made. No packet is addressed to
// another host. Checks may run beside other users of the context.
package conformance

import (
	"context"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

// A Check is one named test.
type Check struct {
	Name string
	body func(*rig)
}

// timeLimit is long enough for an emulated machine under load.
const timeLimit = 30 * time.Second

// Run runs the check until ctx ends, or for 30 seconds at most. The error
// matches errors.ErrUnsupported if the device lacks the feature, which is not a
// pass. iWARP devices, which connect only through package cm, lack nearly all.
func (c Check) Run(ctx context.Context, device *verbs.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	return run(ctx, device, c.body)
}

// Checks returns the whole suite.
func Checks() []Check {
	return []Check{
		{"queries", checkQueries},
		{"self-test", checkBasics},
		{"send", checkSend},
		{"write", checkWrite},
		{"read", checkRead},
		{"immediate data", checkImmediate},
		{"atomics", checkAtomics},
		{"scatter-gather", checkScatterGather},
		{"inline", checkInline},
		{"wrap-around", checkWrapAround},
		{"full queues", checkFullQueues},
		{"concurrent posts", checkConcurrentPosts},
		{"unreliable connection", checkUC},
		{"datagrams", checkDatagrams},
		{"multicast attach", checkMulticastAttach},
		{"shared receive queue", checkSRQ},
		{"completion events", checkCompletionEvents},
		{"solicited events", checkSolicitedEvents},
		{"invalid requests", checkInvalidRequests},
		{"remote protection", checkRemoteProtection},
		{"local protection", checkLocalProtection},
		{"receiver not ready", checkReceiverNotReady},
		{"short receive", checkShortReceive},
		{"flush and reset", checkFlushAndReset},
		{"closing order", checkClosingOrder},
	}
}

// SelfTest is a quick check of what a stream needs: an inline write with
// immediate data, a write from registered memory, a read, and a completion
// event. It pins two pages and the queues of two small queue pairs.
//
// The error wraps its cause, so that a shortage such as verbs.ErrLockedMemory,
// which may pass, can be told from a device that does not work.
func SelfTest(ctx context.Context, device *verbs.Context) error {
	return Check{body: checkBasics}.Run(ctx, device)
}

func checkBasics(r *rig) {
	a, b := r.pair(options{memory: 4096, depth: 4})
	r.must(b.cq.Arm())
	b.recv(1)
	greeting := r.random(min(16, a.qp.Cap().MaxInline))
	a.post(b.target(0, verbs.SendWR{ID: 2, Op: verbs.OpWriteImm, Imm: 0x01020304, Inline: greeting}))
	r.expectEvent(b.channel, b.cq)
	r.equal("immediate data", b.expect(1, verbs.WCRecvImm).Imm, 0x01020304)
	a.expect(2, verbs.WCWrite)
	r.sameBytes("inline write", b.mem[:len(greeting)], greeting)

	a.fill(0, 2048)
	a.do(b.target(1024, verbs.SendWR{Op: verbs.OpWrite, SGL: a.sgl(0, 2048)}), verbs.WCWrite)
	a.do(b.target(1024, verbs.SendWR{Op: verbs.OpRead, SGL: a.sgl(2048, 2048)}), verbs.WCRead)
	r.sameBytes("write", b.mem[1024:3072], a.mem[:2048])
	r.sameBytes("read", a.mem[2048:], a.mem[:2048])
}
