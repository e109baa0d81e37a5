//go:build linux

package conformance

import (
	"context"

	"github.com/ringlane/ringlane/verbs"
)

// Capabilities are the optional features that [Probe] saw working.
type Capabilities struct {
	// WriteImm reports whether [verbs.OpWriteImm] delivers its immediate data.
	// Most iWARP devices lack it.
	WriteImm bool
	// MaxInline is the largest inline payload that arrived intact, up to 256
	// bytes. It can be less than a queue pair reports: some devices accept any
	// size and then ignore the inline flag.
	MaxInline int
}

// Probe checks that the device can send, write, read and report a completion
// event, and finds out which optional features work. It takes a few milliseconds
// and pins the memory of two small queue pairs. A device that cannot reach itself
// fails after about two seconds.
//
// The error wraps its cause, so that a shortage such as verbs.ErrLockedMemory,
// which may pass, can be told from a device that does not work.
func Probe(ctx context.Context, device *verbs.Context) (Capabilities, error) {
	var found Capabilities
	err := Check{body: func(r *rig) { found = probe(r) }}.Run(ctx, device)
	return found, err
}

// SelfTest returns an error unless the device can send, write, read and report a
// completion event. It runs [Probe] and ignores the optional features.
func SelfTest(ctx context.Context, device *verbs.Context) error {
	_, err := Probe(ctx, device)
	return err
}

const maxProbedInline = 256

var probeOptions = options{memory: 4096, depth: 4, impatient: true}

func probe(r *rig) (found Capabilities) {
	mark := len(r.closers)
	a, b := r.pair(probeOptions)
	checkBasics(a, b)

	// works tries a step that may fail the queue pairs, and then replaces them.
	works := func(step func()) bool {
		if catch(step) == nil {
			return true
		}
		r.must(r.ctx.Err())
		r.must(r.closeAfter(mark))
		a, b = r.pair(probeOptions)
		return false
	}
	granted := min(a.qp.Cap().MaxInline, maxProbedInline)
	for i, size := range []int{granted, 96, 32} {
		if (i == 0 || size < granted) && works(func() { writeInline(a, b, size) }) {
			found.MaxInline = size
			break
		}
	}
	found.WriteImm = catch(func() { writeImmediate(a, b) }) == nil
	r.must(r.ctx.Err())
	r.must(r.device.Err())
	return found
}

func checkBasics(a, b *end) {
	// As a stream's send ring is, the source is registered read-only before it is first written.
	source := a.newMR(a.pd, 2048, 0)
	want := a.random(2048)
	copy(source.Bytes(), want)
	a.must(b.cq.Arm())
	a.do(b.target(1024, verbs.SendWR{Op: verbs.OpWrite, SGL: []verbs.SGE{source.SGE(0, len(want))}}), verbs.WCWrite)
	deliver(a, b, 0)
	a.expectEvent(b.channel, b.cq)
	b.expect(0, verbs.WCRecv)
	a.sameBytes("a write", b.mem[1024:3072], want)

	a.do(b.target(1024, verbs.SendWR{Op: verbs.OpRead, SGL: a.sgl(0, len(want))}), verbs.WCRead)
	a.sameBytes("a read", a.mem[:len(want)], want)
}

func writeInline(a, b *end, size int) {
	want := a.random(size)
	a.do(b.target(0, verbs.SendWR{Op: verbs.OpWrite, Inline: want}), verbs.WCWrite)
	deliver(a, b, 0)
	b.expect(0, verbs.WCRecv)
	a.sameBytes("an inline write", b.mem[:size], want)
}

func writeImmediate(a, b *end) {
	const imm = 0x01020304
	want := a.fill(0, 16)
	b.recv(1)
	a.do(b.target(0, verbs.SendWR{Op: verbs.OpWriteImm, Imm: imm, SGL: a.sgl(0, len(want))}), verbs.WCWrite)
	deliver(a, b, 0) // completes the receive if the write has not
	wc := b.expect(1, verbs.WCRecvImm)
	a.equal("immediate data", wc.Imm, imm)
	a.equal("the received length", wc.Len, uint32(len(want)))
	a.sameBytes("a write with immediate data", b.mem[:len(want)], want)
}
