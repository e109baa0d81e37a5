//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs"
)

// A setup is one configuration of the device and of both drivers.
type setup struct {
	name      string
	blueFlame bool
	serial    bool // no locks
	device    func(*fake)
}

// A twin makes every call twice, through libmlx5 and through package verbs, and
// after each compares all that either has told its device. It panics with a
// difference at the first that it finds.
type twin struct {
	t       testing.TB
	lib     *oracle
	ours    *fake
	serial  bool
	ctx     *verbs.Context
	pd      *verbs.PD
	channel *verbs.CompChannel

	objects []*object // in order of creation
	names   uint64
	errno   syscall.Errno // of libmlx5's last call
	stored  int           // bytes of doorbell pages that the last call changed

	// tamper, if set, runs between a call and the comparison.
	tamper func(call string)
}

type difference string

func (d difference) Error() string { return string(d) }

// An object exists on both sides.
type object struct {
	kind      string // the suffix of the oracle's commands for it
	name      uint64
	closer    io.Closer
	lib, ours *queue // nil unless it is a queue
}

type (
	twinCQ struct {
		*object
		cq       *verbs.CQ
		produced int // entries that the card has written
	}
	twinSRQ struct {
		*object
		srq *verbs.SRQ
	}
	twinQP struct {
		*object
		qp *verbs.QP
	}
)

// differences runs f on a new twin, closes what f leaves open, and returns the first difference.
func differences(t testing.TB, s setup, f func(*twin)) (err error) {
	t.Setenv("RINGLANE_MLX5_BLUEFLAME", fmt.Sprint(s.blueFlame))
	w := &twin{t: t, ours: newFake(ownMemory{}), serial: s.serial, lib: startOracle(t,
		fmt.Sprint("MLX5_SHUT_UP_BF=", bit(!s.blueFlame)), fmt.Sprint("MLX5_SINGLE_THREADED=", bit(s.serial)))}
	w.ours.channelFD = w.lib.channelFD
	if s.device != nil {
		s.device(w.lib.fake)
		s.device(w.ours)
	}
	defer kernel.Use(w.ours)()
	w.ctx, err = verbs.Open("")
	check(t, err)
	defer func() { check(t, w.ctx.Close()) }()
	w.pd, err = w.ctx.AllocPD()
	check(t, err)
	defer w.pd.Close()
	w.channel, err = w.ctx.CreateCompChannel()
	check(t, err)
	defer w.channel.Close()
	defer func() {
		for _, o := range slices.Backward(w.objects) {
			o.closer.Close()
		}
		switch p := recover().(type) {
		case nil:
		case difference:
			err = p
		default:
			panic(p)
		}
	}()

	w.mirror("open", nil)
	f(w)
	for len(w.objects) > 0 {
		w.destroy(w.objects[len(w.objects)-1])
	}
	return nil
}

func same[T any](what string, lib, ours T) {
	if !reflect.DeepEqual(lib, ours) {
		panic(difference(fmt.Sprintf("%s differs:\nlibmlx5 %+v\nours    %+v", what, lib, ours)))
	}
}

func sameBytes(call, what string, lib, ours []byte) {
	if bytes.Equal(lib, ours) {
		return
	}
	i := 0
	for i < min(len(lib), len(ours)) && lib[i] == ours[i] {
		i++
	}
	block := func(b []byte) []byte { return b[i&^63 : min(i&^63+64, len(b))] }
	panic(difference(fmt.Sprintf("after %s, %s differs at byte %d; from %d:\nlibmlx5 %x\nours    %x", call, what, i, i&^63, block(lib), block(ours))))
}

// mirror repeats in libmlx5 a call that ended with err in ours, and compares.
func (w *twin) mirror(call string, err error, args ...uint64) (results []uint64) {
	w.errno, results = w.lib.call(call, args...)
	if (w.errno == 0) != (err == nil) {
		panic(difference(fmt.Sprintf("the outcome of %s %v differs: libmlx5 gave errno %d, ours %v", call, args, w.errno, err)))
	}
	if w.tamper != nil {
		w.tamper(call)
	}
	w.compare(call)
	return results
}

func (w *twin) compare(call string) {
	same("after "+call+", the number of commands", len(w.lib.log), len(w.ours.log))
	for i, lib := range w.lib.log {
		ours := w.ours.log[i]
		what := fmt.Sprintf("command %#x", lib.op)
		same("the opcode and sizes of "+what,
			[]int{int(lib.op), len(lib.req), len(lib.driverReq), lib.respLen, lib.driverRespLen},
			[]int{int(ours.op), len(ours.req), len(ours.driverReq), ours.respLen, ours.driverRespLen})
		maskCommand(lib)
		maskCommand(ours)
		sameBytes(call, what, lib.req, ours.req)
		sameBytes(call, "the driver's part of "+what, lib.driverReq, ours.driverReq)
	}
	w.lib.log, w.ours.log = nil, nil

	for _, o := range w.objects {
		if o.lib != nil {
			sameBytes(call, "the queue of a "+o.kind, w.lib.read(o.lib.buf, o.lib.size), w.ours.read(o.ours.buf, o.ours.size))
			sameBytes(call, "the record of a "+o.kind, w.lib.read(o.lib.record, 8), w.ours.read(o.ours.record, 8))
		}
	}
	same("the list of mapped pages", w.lib.offsets, w.ours.offsets)
	pages := w.lib.doorbells()
	sameBytes(call, "a doorbell page", pages, w.ours.doorbells())
	w.stored = len(pages) - bytes.Count(pages, []byte{untouched})
}

// create mirrors the creation of an object. It returns nil if both sides refused.
func (w *twin) create(call, kind string, closer io.Closer, err error, args ...uint64) (*object, []uint64) {
	w.names++
	o := &object{kind: kind, name: w.names, closer: closer}
	if err == nil {
		w.objects = append(w.objects, o)
	}
	results := w.mirror(call, err, append([]uint64{o.name}, args...)...)
	if err != nil {
		return nil, nil
	}
	o.lib, o.ours, w.lib.last, w.ours.last = w.lib.last, w.ours.last, nil, nil
	w.compare(call)
	return o, results
}

func (w *twin) destroy(o *object) {
	w.objects = slices.DeleteFunc(w.objects, func(other *object) bool { return other == o })
	call := "destroy_" + o.kind
	if o.kind == "mr" {
		call = "dereg_mr"
	}
	w.mirror(call, o.closer.Close(), o.name)
}

// registerMR gives libmlx5 our address, which it passes on without touching.
func (w *twin) registerMR(buf []byte, access verbs.Access) *object {
	mr, err := w.pd.RegisterMR(buf, access)
	check(w.t, err)
	o, keys := w.create("reg_mr", "mr", mr, nil, addressOf(buf), uint64(len(buf)), uint64(access))
	same("the keys", keys, number(mr.LKey(), mr.RKey()))
	return o
}

func (w *twin) createCQ(entries int, events bool) *twinCQ {
	cfg := verbs.CQConfig{Entries: entries, Serial: w.serial}
	if events {
		cfg.Channel = w.channel
	}
	cq, err := w.ctx.CreateCQ(cfg)
	check(w.t, err)
	o, size := w.create("create_cq", "cq", cq, nil, uint64(entries), bit(events))
	same("the size of a CQ", size, number(cq.Cap()))
	return &twinCQ{object: o, cq: cq}
}

func (w *twin) createSRQ(depth, sges int) *twinSRQ {
	srq, err := w.pd.CreateSRQ(verbs.SRQConfig{MaxWR: depth, MaxSGE: sges})
	check(w.t, err)
	o, sizes := w.create("create_srq", "srq", srq, nil, number(depth, sges)...)
	same("the size of an SRQ", sizes, number(srq.Cap()))
	return &twinSRQ{o, srq}
}

// createQP returns nil if both sides refuse.
func (w *twin) createQP(cfg verbs.QPConfig, send, recv *twinCQ, srq *twinSRQ) *twinQP {
	cfg.SendCQ, cfg.RecvCQ, cfg.Serial = send.cq, recv.cq, w.serial
	var srqName uint64
	if srq != nil {
		cfg.SRQ, srqName, cfg.Cap.MaxRecvWR, cfg.Cap.MaxRecvSGE = srq.srq, srq.name, 0, 0
	}
	qp, err := w.pd.CreateQP(cfg)
	args := append([]uint64{uint64(cfg.Type), send.name, recv.name, srqName, bit(cfg.SignalAll)}, capArgs(cfg.Cap)...)
	o, results := w.create("create_qp", "qp", qp, err, args...)
	if o == nil {
		return nil
	}
	same("the number and size of a QP", results, append(number(qp.Num()), capArgs(qp.Cap())...))
	return &twinQP{o, qp}
}

func (w *twin) createAH(attr verbs.AHAttr) (*object, *verbs.AH) {
	ah, err := w.pd.CreateAH(attr)
	o, _ := w.create("create_ah", "ah", ah, err, pathArgs(attr)...)
	return o, ah
}

func (w *twin) modify(q *twinQP, attr verbs.QPAttr, mask verbs.QPAttrMask) {
	mask |= verbs.AttrState
	w.mirror("modify_qp", q.qp.Modify(attr, mask), append([]uint64{q.name, uint64(mask)}, attrArgs(attr)...)...)
}

// nameOf returns the oracle's name for a destination's address handle.
func (w *twin) nameOf(dest verbs.Dest) uint64 {
	for _, o := range w.objects {
		if ah, ok := o.closer.(*verbs.AH); ok && ah.Dest(0, 0).AV == dest.AV {
			return o.name
		}
	}
	return 0
}

func (w *twin) postSend(q *twinQP, wrs []verbs.SendWR) (int, error) {
	n, err := q.qp.PostSend(wrs)
	posted := w.mirror("post_send", err, w.lib.appendSends([]uint64{q.name}, wrs, w.nameOf)...)
	same("the number of sends posted", posted, number(n))
	return n, err
}

// postRecv posts to srq, or if that is nil to q.
func (w *twin) postRecv(q *twinQP, srq *twinSRQ, wrs []verbs.RecvWR) (n int, err error) {
	args := []uint64{0, 0, uint64(len(wrs))}
	if srq != nil {
		args[1] = srq.name
		n, err = srq.srq.PostRecv(wrs)
	} else {
		args[0] = q.name
		n, err = q.qp.PostRecv(wrs)
	}
	for _, wr := range wrs {
		args = appendList(append(args, wr.ID), wr.SGL...)
	}
	posted := w.mirror("post_recv", err, args...)
	same("the number of receives posted", posted, number(n))
	same("whether the receive queue is full", w.errno == syscall.ENOMEM, errors.Is(err, verbs.ErrQueueFull))
	return n, err
}

// complete has both cards write the same entries.
func (w *twin) complete(c *twinCQ, entries ...completion) {
	w.lib.complete(c.lib, c.produced, entries...)
	w.ours.complete(c.ours, c.produced, entries...)
	c.produced += len(entries)
}

// room returns how many more entries the card may write, going by the CQ's record.
func (w *twin) room(c *twinCQ) int {
	return c.cq.Cap() - (c.produced-int(be.Uint32(w.lib.read(c.lib.record, 4))))&0xffffff
}

func (w *twin) poll(c *twinCQ, most int) []verbs.WC {
	stale := abi.Decode[verbs.WC](bytes.Repeat([]byte{0xff}, 64)) // Poll must overwrite every field
	wcs := slices.Repeat([]verbs.WC{stale}, most)
	n, err := c.cq.Poll(wcs)
	results := w.mirror("poll", err, c.name, uint64(most))
	lib := parseCompletions(results)
	same("the number of completions", len(lib), n)
	for i := range lib {
		for _, m := range completionMasks {
			m.clear(&lib[i])
		}
		if lib[i] != wcs[i] {
			same("a completion", lib[i], wcs[i])
		}
	}
	return lib
}

func (w *twin) arm(c *twinCQ, solicitedOnly bool) {
	arm := c.cq.Arm
	if solicitedOnly {
		arm = c.cq.ArmSolicited
	}
	w.mirror("arm", arm(), c.name, bit(solicitedOnly))
}

// event delivers a completion event, which changes later arm requests.
func (w *twin) event(c *twinCQ) {
	_, err := w.ours.events[1].Write(abi.Bytes(&c.ours.userHandle))
	check(w.t, err)
	_, err = w.channel.Wait(w.t.Context())
	w.mirror("event", err, c.lib.userHandle)
}
