//go:build linux

package conformance

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/ringlane/ringlane/verbs"
)

// sizes returns message lengths on both sides of the packet boundaries.
func (e *end) sizes() []int {
	mtu := e.mtu.Bytes()
	return []int{0, 1, 31, 64, mtu - 1, mtu, mtu + 1, 3*mtu + 7}
}

// transfer requires that move copies size bytes from offset 3 of one end to
// offset 5 of the other, and touches nothing around them.
func transfer(what string, from, to *end, size int, move func()) {
	want := to.fill(0, size+16)
	copy(want[5:], from.fill(3, size))
	move()
	to.sameBytes(what, to.mem[:len(want)], want)
}

func checkSend(r *rig) { sendAllSizes(r.pair(options{})) }

func sendAllSizes(a, b *end) {
	for i, size := range a.sizes() {
		id := 1<<63 | uint64(i)
		transfer("send", a, b, size, func() {
			b.recv(id, b.mr.SGE(5, size+8))
			a.do(verbs.SendWR{ID: ^id, Op: verbs.OpSend, SGL: a.sgl(3, size)}, verbs.WCSend)
			wc := b.expect(id, verbs.WCRecv)
			b.equal("the received length", wc.Len, uint32(size))
			b.require(wc.Flags&verbs.WCHasImm == 0, "a plain send arrived with immediate data")
		})
	}
}

func checkWrite(r *rig) {
	a, b := r.pair(options{})
	for _, size := range a.sizes() {
		transfer("write", a, b, size, func() {
			a.post(b.target(5, verbs.SendWR{ID: 1, Op: verbs.OpWrite, SGL: a.sgl(3, size)}))
			// Only a completion at the target makes the bytes visible there.
			b.recv(2)
			a.post(verbs.SendWR{ID: 3, Op: verbs.OpSend})
			a.expect(1, verbs.WCWrite)
			a.expect(3, verbs.WCSend)
			b.expect(2, verbs.WCRecv)
		})
	}
	b.expectNothing()
}

func checkRead(r *rig) {
	a, b := r.pair(options{})
	for _, size := range a.sizes() {
		transfer("read", b, a, size, func() {
			wc := a.do(b.target(3, verbs.SendWR{Op: verbs.OpRead, SGL: a.sgl(5, size)}), verbs.WCRead)
			r.equal("the length read", wc.Len, uint32(size))
		})
	}

	// More reads than the initiator depth must wait their turn, and a fenced
	// send must carry what they brought.
	const reads, each = 16, 100
	want := b.fill(0, reads*each)
	var wrs []verbs.SendWR
	for i := range reads {
		wrs = append(wrs, b.target(i*each, verbs.SendWR{Op: verbs.OpRead, SGL: a.sgl(i*each, each)}))
	}
	b.recv(1, b.mr.SGE(8192, len(want)))
	_, err := a.qp.PostSend(append(wrs, verbs.SendWR{ID: 2, Op: verbs.OpSend, Flags: verbs.Fence | verbs.Signaled, SGL: a.sgl(0, len(want))}))
	r.must(err)
	a.expect(2, verbs.WCSend)
	b.expect(1, verbs.WCRecv)
	r.sameBytes("fenced send after reads", b.mem[8192:][:len(want)], want)
}

func checkImmediate(r *rig) {
	if r.iwarp() { // an extension there, and only for writes
		r.need(probe(r).WriteImm, "immediate data")
		return
	}
	a, b := r.pair(options{})
	for _, c := range []struct {
		op             verbs.Opcode
		sent, received verbs.WCOp
	}{{verbs.OpSendImm, verbs.WCSend, verbs.WCRecv}, {verbs.OpWriteImm, verbs.WCWrite, verbs.WCRecvImm}} {
		for _, size := range []int{0, 40, a.mtu.Bytes() + 1} {
			transfer(c.op.String(), a, b, size, func() {
				imm := 0xf1020300 + uint32(size)
				b.recv(1, b.mr.SGE(5, size))
				a.do(b.target(5, verbs.SendWR{Op: c.op, Imm: imm, SGL: a.sgl(3, size)}), c.sent)
				wc := b.expect(1, c.received)
				r.require(wc.Flags&verbs.WCHasImm != 0, "%v arrived without immediate data", c.op)
				r.equal("immediate data", wc.Imm, imm)
				r.equal("the received length", wc.Len, uint32(size))
			})
		}
	}
}

func checkAtomics(r *rig) {
	r.need(r.device.Attr().Atomics, "atomic operations")
	a, b := r.pair(options{})
	word := binary.NativeEndian
	word.PutUint64(b.mem[8:], 1<<32-1)
	for _, step := range []struct {
		wr       verbs.SendWR
		op       verbs.WCOp
		old, new uint64
	}{
		{verbs.SendWR{Op: verbs.OpFetchAdd, CompareAdd: 2}, verbs.WCFetchAdd, 1<<32 - 1, 1<<32 + 1},
		{verbs.SendWR{Op: verbs.OpCompareSwap, CompareAdd: 1, Swap: 9}, verbs.WCCompareSwap, 1<<32 + 1, 1<<32 + 1},
		{verbs.SendWR{Op: verbs.OpCompareSwap, CompareAdd: 1<<32 + 1, Swap: 9}, verbs.WCCompareSwap, 1<<32 + 1, 9},
	} {
		step.wr.SGL = a.sgl(0, 8)
		a.do(b.target(8, step.wr), step.op)
		old, now := word.Uint64(a.mem), word.Uint64(b.mem[8:])
		r.require(old == step.old && now == step.new, "%v returned %#x and left %#x, not %#x and %#x", step.op, old, now, step.old, step.new)
	}
}

func checkScatterGather(r *rig) {
	r.need(r.device.Attr().MaxSGE >= 4, "four scatter-gather entries")
	a, b := r.pair(options{})
	want := slices.Concat(a.fill(9000, 10), a.fill(100, 5000), a.fill(7, 1))
	gather := []verbs.SGE{a.mr.SGE(9000, 10), a.mr.SGE(50, 0), a.mr.SGE(100, 5000), a.mr.SGEOf(a.mem[7:8])}
	b.recv(1, b.mr.SGE(20000, 4500), b.mr.SGE(0, 11), b.mr.SGE(30000, 1000))
	a.do(verbs.SendWR{Op: verbs.OpSend, SGL: gather}, verbs.WCSend)
	r.equal("the received length", b.expect(1, verbs.WCRecv).Len, uint32(len(want)))
	r.sameBytes("scattered receive", slices.Concat(b.mem[20000:24500], b.mem[:11], b.mem[30000:30500]), want)

	a.do(b.target(40000, verbs.SendWR{Op: verbs.OpWrite, SGL: gather}), verbs.WCWrite)
	scatter := []verbs.SGE{a.mr.SGE(30000, 11), a.mr.SGE(20000, 5000)}
	if r.device.Attr().MaxReadSGE < len(scatter) {
		scatter = a.sgl(20000, len(want))
	}
	a.do(b.target(40000, verbs.SendWR{Op: verbs.OpRead, SGL: scatter}), verbs.WCRead)
	var got []byte
	for _, s := range scatter {
		got = append(got, a.mem[s.Addr-a.mr.Addr():][:s.Length]...)
	}
	r.sameBytes("gathered write and scattered read", got, want)
}

func checkInline(r *rig) {
	a, b := r.pair(options{depth: 4}) // shallow, so that long requests cross the queue's end
	limit := a.qp.Cap().MaxInline
	r.need(limit > 0, "inline data")
	for size := 1; size <= limit; size++ {
		if size > 4 && size < limit-1 && size%16 != 12 && size%16 != 13 { // 12 bytes fill a segment
			continue
		}
		want := r.random(size)
		payload := slices.Clone(want)
		b.recv(1, b.mr.SGE(0, limit))
		a.post(verbs.SendWR{ID: 2, Op: verbs.OpSend, Inline: payload})
		clear(payload)
		a.expect(2, verbs.WCSend)
		r.equal("the received length", b.expect(1, verbs.WCRecv).Len, uint32(size))
		r.sameBytes("inline send", b.mem[:size], want)
	}
}

// checkWrapAround takes every queue round several times, in batches whose last
// request alone is signalled.
func checkWrapAround(r *rig) {
	const batch = 7
	inline := probe(r).MaxInline
	a, b := r.pair(options{depth: 8, entries: 8})
	for first := 0; first < 20*batch; first += batch {
		var sends [batch]verbs.SendWR
		var recvs [batch]verbs.RecvWR
		want := a.fill(0, batch*24)
		for i := range batch {
			id := uint64(first + i)
			recvs[i] = verbs.RecvWR{ID: id, SGL: b.sgl(i*24, 24)}
			sends[i] = verbs.SendWR{ID: id, Op: verbs.OpSend, SGL: a.sgl(i*24, 24)}
			if id%3 == 0 && inline >= 24 {
				sends[i].SGL, sends[i].Inline = nil, want[i*24:][:24]
			}
		}
		sends[batch-1].Flags = verbs.Signaled
		_, err := b.qp.PostRecv(recvs[:])
		r.must(err)
		_, err = a.qp.PostSend(sends[:])
		r.must(err)
		a.expect(sends[batch-1].ID, verbs.WCSend)
		for _, wr := range recvs {
			r.equal("the received length", b.expect(wr.ID, verbs.WCRecv).Len, 24)
		}
		r.sameBytes("a batch", b.mem[:len(want)], want)
	}
	a.expectNothing()
}

func checkFullQueues(r *rig) {
	const many = 512
	a, b := r.pair(options{depth: 4, entries: many})
	n, err := b.qp.PostRecv(make([]verbs.RecvWR, many))
	r.refused("overfilling a receive queue", err, verbs.ErrQueueFull)
	r.require(n >= b.qp.Cap().MaxRecvWR, "the receive queue took %d requests, not its %d", n, b.qp.Cap().MaxRecvWR)

	wrs := make([]verbs.SendWR, many)
	for i := range wrs {
		wrs[i] = b.target(0, verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Flags: verbs.Signaled, SGL: a.sgl(0, 8)})
	}
	for range 2 {
		n, err = a.qp.PostSend(wrs)
		r.refused("overfilling a send queue", err, verbs.ErrQueueFull)
		r.require(n >= a.qp.Cap().MaxSendWR, "the send queue took %d requests, not its %d", n, a.qp.Cap().MaxSendWR)
		for i := range n {
			a.expect(uint64(i), verbs.WCWrite)
		}
		a.expectNothing()
	}
}

func checkConcurrentPosts(r *rig) {
	const senders, each = 4, 16
	a, b := r.pair(options{depth: senders * each})
	for i := range senders * each {
		a.mem[i] = byte(i)
	}
	var wg sync.WaitGroup
	errs := make([]error, senders)
	for s := range senders {
		wg.Go(func() {
			for i := s * each; i < (s+1)*each && errs[s] == nil; i++ {
				if _, errs[s] = b.qp.PostRecv([]verbs.RecvWR{{ID: uint64(i), SGL: b.sgl(i, 1)}}); errs[s] == nil {
					_, errs[s] = a.qp.PostSend([]verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Signaled, SGL: a.sgl(i, 1)}})
				}
			}
		})
	}
	wg.Wait()
	r.must(errors.Join(errs...))
	var seen [senders]uint32
	for range senders * each {
		a.expect(0, verbs.WCSend)
		wc := b.next()
		r.require(wc.Status == verbs.Success && wc.ID < senders*each, "a receive ended with %+v", wc)
		n := uint32(b.mem[wc.ID])
		r.require(n < senders*each && n%each == seen[n/each], "message %d arrived twice or out of order", n)
		seen[n/each]++
	}
}

func checkUC(r *rig) {
	a, b := r.pair(options{typ: verbs.UC})
	sendAllSizes(a, b)
	_, err := a.qp.PostSend([]verbs.SendWR{b.target(0, verbs.SendWR{Op: verbs.OpRead, SGL: a.sgl(0, 8)})})
	r.refused("a read on UC", err, verbs.ErrInvalid)
}

func checkDatagrams(r *rig) {
	a, b := r.pair(options{typ: verbs.UD})
	ah, err := a.pd.CreateAH(a.path)
	r.own(ah, err)
	room := verbs.GRHSize + a.mtu.Bytes()
	var wc verbs.WC
	for _, size := range []int{0, 1, a.mtu.Bytes()} {
		b.recv(1, b.mr.SGE(0, room))
		want := a.fill(0, size)
		a.do(verbs.SendWR{Op: verbs.OpSendImm, Imm: 1, Dest: ah.Dest(b.qp.Num(), qkey+1)}, verbs.WCSend) // must be dropped
		a.do(verbs.SendWR{Op: verbs.OpSendImm, Imm: 2, SGL: a.sgl(0, size), Dest: ah.Dest(b.qp.Num(), qkey)}, verbs.WCSend)
		wc = b.expect(1, verbs.WCRecv)
		r.require(wc.Imm == 2, "a datagram with the wrong Q_Key was delivered")
		r.equal("the received length", wc.Len, uint32(verbs.GRHSize+size))
		r.equal("the source queue pair", wc.SrcQPN, a.qp.Num())
		r.sameBytes("a datagram", b.mem[verbs.GRHSize:][:size], want)
	}

	back, err := b.pd.CreateAHFromWC(&wc, b.mem, b.path.Port)
	r.own(back, err)
	r.require(!a.path.Global || back.Attr().DGID == a.path.DGID, "the reply goes to %v, not %v", back.Attr().DGID, a.path.DGID)
	a.recv(3, a.mr.SGE(0, room))
	reply := verbs.SendWR{Op: verbs.OpSend, Inline: r.random(min(20, b.qp.Cap().MaxInline)), Dest: back.Dest(wc.SrcQPN, qkey)}
	b.do(reply, verbs.WCSend)
	a.expect(3, verbs.WCRecv)
	r.sameBytes("a reply", a.mem[verbs.GRHSize:][:len(reply.Inline)], reply.Inline)

	r.must(back.Close())
	for what, wr := range map[string]verbs.SendWR{
		"a closed address handle":     reply,
		"another PD's address handle": {Op: verbs.OpSend, Dest: ah.Dest(a.qp.Num(), qkey)},
		"no destination":              {Op: verbs.OpSend},
	} {
		_, err := b.qp.PostSend([]verbs.SendWR{wr})
		r.refused("a datagram with "+what, err, verbs.ErrInvalid)
	}
}

// checkMulticastAttach sends nothing, since a multicast would leave the host.
func checkMulticastAttach(r *rig) {
	r.need(r.device.Attr().MaxMulticastGroups > 0, "multicast")
	a, _ := r.pair(options{typ: verbs.UD})
	group := verbs.GID{0: 0xff, 1: 0x11, 14: 0x52, 15: 0x4c}
	var lid uint16
	if a.path.DLID != 0 {
		lid = 0xfffe
	}
	r.must(a.qp.AttachMulticast(group, lid))
	r.must(a.qp.DetachMulticast(group, lid))
	r.refused("a second detach", a.qp.DetachMulticast(group, lid), verbs.ErrInvalid)
	r.must(a.qp.AttachMulticast(group, lid))
	r.must(a.qp.Close())
}
