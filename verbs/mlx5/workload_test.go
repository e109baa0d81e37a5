//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/ringlane/ringlane/verbs"
)

// A workload makes seeded random calls on a twin. It also plays the card, which
// goes by libmlx5's queues and records, never by ours.
type workload struct {
	*twin
	*rand.Rand
	cqs  []*twinCQ
	qps  []*cardQP
	srqs []*cardSRQ
	ahs  []*verbs.AH
	seen map[string]int // what has been exercised

	onlyValid bool // no request has too many SGEs
}

// A cardQP is a queue pair with the card's view of it.
type cardQP struct {
	*twinQP
	sendCQ, recvCQ *twinCQ
	srq            *cardSRQ
	fetched        uint16     // send blocks read
	sends          []cardSent // read but not completed
	received       uint16     // receives completed
}

type cardSent struct {
	block    uint16
	opcode   uint8
	signaled bool
}

type cardSRQ struct {
	*twinSRQ
	next, taken uint16 // the entry at the head of the list, and how many the card has used
}

// maxQPs is how many BlueFlame registers libmlx5 gives out before it shares
// them under a lock. The provider does not share them.
const maxQPs = 4

func newWorkload(w *twin, seed uint64) *workload {
	return &workload{twin: w, Rand: rand.New(rand.NewPCG(seed, 0)), seen: map[string]int{}}
}

func (l *workload) oneIn(n int) bool { return l.IntN(n) == 0 }

func pick[T any](l *workload, from ...T) T { return from[l.IntN(len(from))] }

// run makes about n calls.
func (l *workload) run(n int) {
	for _, entries := range []int{1 + l.IntN(8), 9 + l.IntN(60), 64} {
		l.cqs = append(l.cqs, l.createCQ(entries, true))
	}
	l.destroy(l.createCQ(1+l.IntN(5000), false).object)
	l.addSRQ(1)
	l.addSRQ(2 + l.IntN(8))
	for rate := range uint8(26) {
		l.addAH(rate)
	}
	for range n {
		if len(l.qps) == 0 || len(l.qps) < maxQPs && l.oneIn(10) {
			l.addRandomQP()
			continue
		}
		q, c := pick(l, l.qps...), pick(l, l.cqs...)
		switch roll := l.IntN(100); {
		case roll < 30:
			l.send(q, pick(l, 1, 1, 1, 2, 3, 16))
		case roll < 42:
			l.receive(q, pick(l, 1, 1, 2, 5, 16))
		case roll < 57:
			l.completeSends(q, 1+l.IntN(16))
		case roll < 67:
			l.completeReceives(q, 1+l.IntN(8))
		case roll < 89:
			l.take(c, pick(l, 1, 2, 16, 64))
		case roll < 93:
			l.arm(c, l.oneIn(2))
			l.seen["arm"]++
		case roll < 95:
			l.event(c)
		case roll < 96:
			l.sendTooMuchInline(q)
		case roll < 97:
			l.destroy(l.registerMR(inlineSource[l.IntN(4000):], verbs.LocalWrite|verbs.Access(l.IntN(16))))
		default:
			l.retire(q)
		}
	}
}

func (l *workload) addSRQ(sges int) *cardSRQ {
	s := &cardSRQ{twinSRQ: l.createSRQ(maxSRQDepth/2+l.IntN(maxSRQDepth/2), sges)}
	l.srqs = append(l.srqs, s)
	return s
}

func (l *workload) path() verbs.AHAttr {
	a := verbs.AHAttr{Port: pick[uint8](l, portRoCE, portIB), DLID: uint16(l.Uint32()), SL: uint8(l.IntN(16)), PathBits: uint8(l.Uint32())}
	if a.Global = a.Port == portRoCE || l.oneIn(2); a.Global {
		if a.Port == portRoCE {
			a.SGIDIndex = pick[uint8](l, gidRoCEv1, gidRoCEv2)
		}
		// With a label of 0, both sides choose a UDP source port at random.
		a.FlowLabel, a.HopLimit, a.TrafficClass = 1+l.Uint32N(1<<20-1), uint8(l.Uint32()), uint8(l.Uint32())
		l.fill(a.DGID[:])
	}
	return a
}

func (l *workload) fill(b []byte) {
	for ; len(b) > 0; b = b[8:] {
		be.PutUint64(b, l.Uint64())
	}
}

func (l *workload) addAH(rate uint8) {
	a := l.path()
	a.StaticRate = rate
	_, ah := l.createAH(a)
	l.ahs = append(l.ahs, ah)
	l.seen[fmt.Sprintf("address: port %d, global %t, GID %d", a.Port, a.Global, a.SGIDIndex)]++
}

func (l *workload) addRandomQP() {
	cfg := verbs.QPConfig{Type: pick(l, verbs.RC, verbs.RC, verbs.UC, verbs.UD), SignalAll: l.oneIn(4), Cap: verbs.QPCap{
		MaxSendWR: 1 + l.IntN(20), MaxRecvWR: 1 + l.IntN(20),
		MaxSendSGE: pick(l, 1, 2, 3, 7, 30), MaxRecvSGE: pick(l, 1, 2, 3, 7, 30),
		MaxInline: pick(l, 0, l.IntN(130), l.IntN(300), l.IntN(890), 1000+l.IntN(100)),
	}}
	if l.oneIn(20) {
		cfg.Cap.MaxSendWR, cfg.Cap.MaxInline = 20000, 200 // more blocks than the card allows
	}
	var srq *cardSRQ
	if l.oneIn(3) {
		srq = pick(l, l.srqs...)
	}
	l.addQP(cfg, pick(l, l.cqs...), pick(l, l.cqs...), srq)
}

func (l *workload) addQP(cfg verbs.QPConfig, send, recv *twinCQ, srq *cardSRQ) *cardQP {
	var shared *twinSRQ
	if srq != nil {
		shared = srq.twinSRQ
	}
	created := l.createQP(cfg, send, recv, shared)
	if created == nil {
		l.seen["refused QP"]++
		return nil
	}
	q := &cardQP{twinQP: created, sendCQ: send, recvCQ: recv, srq: srq}
	l.qps = append(l.qps, q)
	l.activate(q)
	return q
}

// activate takes a queue pair to RTS. Between them the steps set every attribute.
func (l *workload) activate(q *cardQP) {
	small := func(n int) uint8 { return uint8(l.IntN(n)) }
	l.modify(q.twinQP, verbs.QPAttr{
		State: verbs.StateInit, Port: 1 + small(2), PKeyIndex: uint16(small(4)), QKey: l.Uint32(), Access: verbs.Access(small(16)),
	}, verbs.AttrPort|verbs.AttrPKeyIndex|verbs.AttrQKey|verbs.AttrAccess)
	l.modify(q.twinQP, verbs.QPAttr{
		State: verbs.StateRTR, Path: l.path(), PathMTU: verbs.MTU(1 + small(5)), DestQPN: l.Uint32() >> 8, RecvPSN: l.Uint32() >> 8,
		ResponderResources: small(17), MinRNRTimer: small(32),
	}, verbs.AttrPath|verbs.AttrPathMTU|verbs.AttrDestQPN|verbs.AttrRecvPSN|verbs.AttrResponderResources|verbs.AttrMinRNRTimer)
	l.modify(q.twinQP, verbs.QPAttr{
		State: verbs.StateRTS, SendPSN: l.Uint32() >> 8, Timeout: small(32), RetryCount: small(8), RNRRetry: small(8), InitiatorDepth: small(17),
	}, verbs.AttrSendPSN|verbs.AttrTimeout|verbs.AttrRetryCount|verbs.AttrRNRRetry|verbs.AttrInitiatorDepth)
}

// retire resets or destroys a queue pair, which purges its completions.
func (l *workload) retire(q *cardQP) {
	before := l.room(q.sendCQ) + l.room(q.recvCQ)
	how := "destroy"
	if l.oneIn(3) {
		how = "reset"
		l.modify(q.twinQP, verbs.QPAttr{State: verbs.StateReset}, 0)
		q.fetched, q.sends, q.received = 0, nil, 0
		l.activate(q)
	} else {
		l.destroy(q.object)
		l.qps = slices.DeleteFunc(l.qps, func(other *cardQP) bool { return other == q })
	}
	if l.room(q.sendCQ)+l.room(q.recvCQ) > before {
		l.seen["purge on "+how]++
	}
}

func (l *workload) list(n int, empties bool) []verbs.SGE {
	sgl := make([]verbs.SGE, n)
	for i := range sgl {
		sgl[i] = verbs.SGE{Addr: l.Uint64(), Length: 1 + l.Uint32N(1<<25), LKey: l.Uint32()}
		if empties && l.oneIn(8) {
			sgl[i].Length = 0
		}
	}
	return sgl
}

// request sets even the fields that its operation does not use.
func (l *workload) request(q *cardQP) verbs.SendWR {
	wr := verbs.SendWR{
		ID: l.Uint64(), Flags: verbs.SendFlags(l.IntN(8)), Imm: l.Uint32(),
		RemoteAddr: l.Uint64(), RKey: l.Uint32(), CompareAdd: l.Uint64(), Swap: l.Uint64(),
	}
	switch q.qp.Type() {
	case verbs.RC:
		wr.Op = verbs.Opcode(l.IntN(int(verbs.OpFetchAdd) + 1))
	case verbs.UC:
		wr.Op = verbs.Opcode(l.IntN(int(verbs.OpSendImm) + 1))
	case verbs.UD:
		wr.Op, wr.Dest = pick(l, verbs.OpSend, verbs.OpSendImm), pick(l, l.ahs...).Dest(l.Uint32()>>8, l.Uint32())
	}
	switch c := q.qp.Cap(); {
	case wr.Op > verbs.OpRead:
		wr.SGL = l.list(1, false)
		wr.SGL[0].Length, wr.RemoteAddr = 8, wr.RemoteAddr&^7
	case wr.Op < verbs.OpRead && l.oneIn(2):
		wr.Inline = inlineSource[l.IntN(1000):][:pick(l, c.MaxInline, l.IntN(c.MaxInline+1), l.IntN(min(c.MaxInline, 100)+1))]
	case !l.onlyValid && l.oneIn(100):
		wr.SGL = l.list(c.MaxSendSGE+1, true)
	default:
		wr.SGL = l.list(l.IntN(c.MaxSendSGE+1), true)
	}
	return wr
}

func (l *workload) noteRefusal(queue string, err error) {
	if errors.Is(err, verbs.ErrQueueFull) {
		l.seen["full "+queue]++
	} else if err != nil {
		l.seen["invalid for "+queue]++
	}
}

func (l *workload) send(q *cardQP, count int) {
	wrs := make([]verbs.SendWR, count)
	for i := range wrs {
		wrs[i] = l.request(q)
	}
	l.noteRefusal("send queue", l.post(q, wrs))
}

// post posts requests, and has the card read them.
func (l *workload) post(q *cardQP, wrs []verbs.SendWR) error {
	n, err := l.postSend(q.twinQP, wrs)
	if l.stored > 8 {
		l.seen["BlueFlame"]++
	}
	for _, wr := range wrs[:n] {
		l.seen[fmt.Sprint(q.qp.Type(), " ", wr.Op)]++
		l.seen["inline"] += int(bit(len(wr.Inline) > 0))
		l.seen["several SGEs"] += int(bit(len(wr.SGL) > 1))
	}

	ring := l.lib.read(q.lib.buf+uint64(q.lib.size-64*q.lib.sendBlocks), 64*q.lib.sendBlocks)
	for filled := be.Uint16(l.lib.read(q.lib.record+6, 2)); q.fetched != filled; {
		first := int(q.fetched) % q.lib.sendBlocks
		control := ring[64*first:]
		blocks := (int(control[7]) + 3) / 4
		q.sends = append(q.sends, cardSent{q.fetched, control[3], control[11]&8 != 0})
		if first+blocks > q.lib.sendBlocks {
			l.seen["entry across the ring's end"]++
			l.seen["BlueFlame across the ring's end"] += int(bit(l.stored > 8))
		}
		l.seen["send counter wrap"] += int(bit(int(q.fetched)+blocks >= 1<<16))
		q.fetched += uint16(blocks)
	}
	return err
}

// sendTooMuchInline posts a request that libmlx5 refuses only after writing its
// header to the next free block. We refuse first, so that block is put back.
func (l *workload) sendTooMuchInline(q *cardQP) {
	wr := l.request(q)
	wr.Op, wr.SGL, wr.Inline = verbs.OpSend, nil, inlineSource[:q.qp.Cap().MaxInline+1]
	free := q.lib.buf + uint64(q.lib.size-64*(q.lib.sendBlocks-int(q.fetched)%q.lib.sendBlocks))
	before, tamper := l.lib.read(free, 64), l.tamper
	l.tamper = func(string) { l.lib.write(free, before) }
	_, err := l.postSend(q.twinQP, []verbs.SendWR{wr})
	l.tamper = tamper
	l.seen["too much inline"] += int(bit(errors.Is(err, verbs.ErrInvalid)))
}

func (l *workload) receive(q *cardQP, count int) {
	queue, maxSGE, shared := "receive queue", q.qp.Cap().MaxRecvSGE, (*twinSRQ)(nil)
	if q.srq != nil {
		queue, shared = "SRQ", q.srq.twinSRQ
		_, maxSGE = shared.srq.Cap()
	}
	wrs := make([]verbs.RecvWR, count)
	for i := range wrs {
		// libmlx5 leaves empty entries in an SRQ, where the card takes them for 2 GiB. We drop them.
		wrs[i] = verbs.RecvWR{ID: l.Uint64(), SGL: l.list(l.IntN(maxSGE+1)+int(bit(!l.onlyValid && l.oneIn(20))), q.srq == nil)}
	}
	_, err := l.postRecv(q.twinQP, shared, wrs)
	l.noteRefusal(queue, err)
}

var syndromes = []uint8{0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x00, 0x7f}

// entry returns a completion that is random but for its address.
func (l *workload) entry(kind, opcode uint8, q *cardQP, counter uint16) (c completion) {
	l.fill(c[:])
	if kind >= cqeSendError {
		const pageFault = 0x93 // which libmlx5 handles itself, for on-demand paging
		if c[55] = pick(l, syndromes...); c[54] == pageFault {
			c[54] = 0
		}
	}
	return *c.address(kind, opcode, q.lib, counter)
}

func (l *workload) completeSends(q *cardQP, most int) {
	var entries []completion
	for room := min(most, l.room(q.sendCQ)); len(q.sends) > 0 && len(entries) < room; q.sends = q.sends[1:] {
		if s := q.sends[0]; l.oneIn(6) {
			entries = append(entries, l.entry(cqeSendError, s.opcode, q, s.block))
		} else if s.signaled {
			entries = append(entries, l.entry(cqeSend, s.opcode, q, s.block))
		}
	}
	l.complete(q.sendCQ, entries...)
}

func (l *workload) completeReceives(q *cardQP, most int) {
	queue, source, taken := "receive", q.lib, &q.received
	if q.srq != nil {
		queue, source, taken = "SRQ", q.srq.lib, &q.srq.taken
	}
	posted, ring := be.Uint16(l.lib.read(source.record+2, 2)), l.lib.read(source.buf, source.size)
	var entries []completion
	for room := min(most, l.room(q.recvCQ)); *taken != posted && len(entries) < room; *taken++ {
		counter := *taken
		if q.srq != nil {
			counter = q.srq.next
			q.srq.next = be.Uint16(ring[int(counter)*source.stride+2:])
		}
		kind := pick[uint8](l, cqeWriteImm, cqeRecv, cqeRecvImm, cqeRecvInv, cqeRecvError)
		entries = append(entries, l.entry(kind, uint8(l.Uint32()), q, counter))
		l.seen[queue+" counter wrap"] += int(bit(*taken == 1<<16-1))
	}
	l.complete(q.recvCQ, entries...)
}

func (l *workload) take(c *twinCQ, most int) {
	for _, wc := range l.poll(c, most) {
		if wc.Status == verbs.Success {
			l.seen[fmt.Sprint("completion ", uint8(wc.Op))]++
		} else {
			l.seen[fmt.Sprint("status ", uint8(wc.Status))]++
		}
	}
	l.seen["CQ wrap"] += int(bit(c.produced > 2*c.lib.entries))
}
