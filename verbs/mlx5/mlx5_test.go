//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs"
)

// The tests here cover what libmlx5 cannot be compared on, and need no C compiler.

// A bench is a fake device opened through package verbs, with one CQ.
type bench struct {
	*fake
	t        testing.TB
	pd       *verbs.PD
	cq       *verbs.CQ
	cqQueue  *queue
	produced int
}

// useFake installs a fake device, and checks at the end that nothing of it is left.
func useFake(t testing.TB, changes ...func(*fake)) *fake {
	f, areas := newFake(ownMemory{}), mmap.Areas()
	for _, change := range changes {
		change(f)
	}
	restore := kernel.Use(f)
	t.Cleanup(func() {
		restore()
		if len(f.live) > 0 || mmap.Areas() != areas {
			t.Errorf("%d kernel objects and %d mappings are left", len(f.live), mmap.Areas()-areas)
		}
	})
	return f
}

// keep returns an object that was just made, and closes it at the end unless the test has.
func keep[T io.Closer](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		t.Cleanup(func() {
			if err := v.Close(); !errors.Is(err, verbs.ErrClosed) {
				check(t, err)
			}
		})
		return v
	}
}

func newBench(t testing.TB, changes ...func(*fake)) *bench {
	b := &bench{fake: useFake(t, changes...), t: t}
	ctx := keep(verbs.Open(""))(t)
	b.pd = keep(ctx.AllocPD())(t)
	b.cq = keep(ctx.CreateCQ(verbs.CQConfig{Entries: 63, Waitable: true}))(t)
	b.cqQueue = b.last
	return b
}

func (b *bench) newQP(cfg verbs.QPConfig) (*verbs.QP, *queue) {
	b.t.Helper()
	if cfg.SendCQ == nil {
		cfg.SendCQ = b.cq
	}
	qp := keep(b.pd.CreateQP(cfg))(b.t)
	check(b.t, qp.Activate(verbs.QPAttr{Port: portIB, PathMTU: verbs.MTU1024}))
	return qp, b.last
}

func (b *bench) deliver(c *completion) {
	b.complete(b.cqQueue, b.produced, *c)
	b.produced++
}

func (b *bench) post(qp *verbs.QP, wr verbs.SendWR) {
	b.t.Helper()
	_, err := qp.PostSend([]verbs.SendWR{wr})
	check(b.t, err)
}

func sendRing(q *queue) []byte { return at(q.buf, q.size)[q.size-64*q.sendBlocks:] }

func expectError(t *testing.T, err, kind error, advice string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), advice) {
		t.Errorf("got %v, want %v that mentions %q", err, kind, advice)
	}
}

func TestChosenByDriverID(t *testing.T) {
	if name := newBench(t).pd.Context().Provider(); name != "mlx5" {
		t.Errorf("the provider is %q", name)
	}
}

func TestOpenSaysWhatIsWrong(t *testing.T) {
	for advice, change := range map[string]func(*fake){
		"Linux 5.10": func(f *fake) { f.context.TotBfregs = 16 },
		"ConnectX-4": func(f *fake) { f.context.CQEVersion = 0 },
		"0 bytes":    func(f *fake) { f.context.NumUarsPerPage = 0 },
	} {
		t.Run(advice, func(t *testing.T) {
			useFake(t, change)
			_, err := verbs.Open("")
			expectError(t, err, errors.ErrUnsupported, advice)
		})
	}
	useFake(t)
	t.Setenv("RINGLANE_MLX5_BLUEFLAME", "maybe")
	_, err := verbs.Open("")
	expectError(t, err, verbs.ErrInvalid, "1 or 0")
}

func TestSizesPastTheCardsLimits(t *testing.T) {
	b := newBench(t, func(f *fake) { f.context.MaxRecvWR, f.context.MaxSRQRecvWR = 1024, 16 })
	for advice, cfg := range map[string]verbs.QPConfig{
		"972 inline bytes":      {Type: verbs.RC, Cap: verbs.QPCap{MaxInline: 973}},
		"940 inline bytes":      {Type: verbs.UD, Cap: verbs.QPCap{MaxInline: 941}},
		"at most 16384":         {Type: verbs.RC, Cap: verbs.QPCap{MaxSendWR: 16385, MaxInline: 64}},
		"at most 1024 requests": {Type: verbs.RC, Cap: verbs.QPCap{MaxRecvWR: 1025}},
	} {
		cfg.SendCQ = b.cq
		_, err := b.pd.CreateQP(cfg)
		expectError(t, err, verbs.ErrInvalid, advice)
	}
	_, err := b.pd.CreateSRQ(verbs.SRQConfig{MaxWR: 16})
	expectError(t, err, verbs.ErrInvalid, "at most 15")
}

// An entry of 64 segments would fit the card's 1024 bytes, but not its 6-bit count.
func TestLargestEntryFitsItsCount(t *testing.T) {
	b := newBench(t)
	dest := keep(b.pd.CreateAH(verbs.AHAttr{Port: portIB}))(t).Dest(1, 2)
	for typ, op := range map[verbs.QPType]verbs.Opcode{verbs.RC: verbs.OpWrite, verbs.UC: verbs.OpWrite, verbs.UD: verbs.OpSend} {
		qp, q := b.newQP(verbs.QPConfig{Type: typ, Cap: verbs.QPCap{MaxInline: 940}})
		b.post(qp, verbs.SendWR{Op: op, Dest: dest, Inline: inlineSource[:qp.Cap().MaxInline]})
		if segments := sendRing(q)[7]; segments != 63 {
			t.Errorf("%v: %d segments", typ, segments)
		}
	}
}

// The quick check must refuse exactly what SendWR.Check does, and a refusal must leave no trace.
func TestRefusesWhatCheckRefuses(t *testing.T) {
	b := newBench(t)
	dest := keep(b.pd.CreateAH(verbs.AHAttr{Port: portIB}))(t).Dest(1, 2)
	lists := [][]verbs.SGE{nil, {{Length: 8}}, {{Length: 1 << 31}}, {{Length: 4}, {Length: 4}}, {{Length: 1 << 30}, {Length: 1 << 30}}, make([]verbs.SGE, 3)}
	for _, typ := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
		qp, q := b.newQP(verbs.QPConfig{Type: typ, Cap: verbs.QPCap{MaxSendWR: 64, MaxSendSGE: 2, MaxInline: 20}})
		limits := qp.Cap()
		for _, op := range []verbs.Opcode{0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 34, 66, 255} {
			for _, sgl := range lists {
				for _, inline := range []int{0, limits.MaxInline, limits.MaxInline + 1} {
					wr := verbs.SendWR{Op: op, Flags: 0xff, SGL: sgl, Inline: inlineSource[:inline], Dest: dest}
					before := slices.Concat(sendRing(q), at(q.record, 8))
					_, want := wr.Check(typ, &limits)
					n, err := qp.PostSend([]verbs.SendWR{wr})
					unchanged := slices.Equal(before, slices.Concat(sendRing(q), at(q.record, 8)))
					if refused := want != nil; refused != errors.Is(err, verbs.ErrInvalid) || refused != (n == 0) || refused != unchanged {
						t.Fatalf("%v %v, list %v, %d inline: posted %d, %v; Check says %v", typ, op, sgl, inline, n, err, want)
					}
				}
			}
		}
	}
}

func TestAtomicsNeedTheDevice(t *testing.T) {
	qp, _ := newBench(t, func(f *fake) { f.atomicCap = 0 }).newQP(verbs.QPConfig{})
	_, err := qp.PostSend([]verbs.SendWR{{Op: verbs.OpFetchAdd, SGL: []verbs.SGE{{Length: 8}}}})
	expectError(t, err, errors.ErrUnsupported, "no atomic")
}

func TestSRQDropsEmptyEntries(t *testing.T) {
	b := newBench(t)
	srq := keep(b.pd.CreateSRQ(verbs.SRQConfig{MaxWR: 1, MaxSGE: 3}))(t)
	_, err := srq.PostRecv([]verbs.RecvWR{{SGL: []verbs.SGE{{Addr: 1, LKey: 2}, {Addr: 3, Length: 4, LKey: 5}}}})
	check(t, err)
	entry := at(b.last.buf, 64)
	if got := []uint64{be.Uint64(entry[16:]), be.Uint64(entry[24:]), be.Uint64(entry[32:])}; !slices.Equal(got, []uint64{4<<32 | 5, 3, 0x100}) {
		t.Errorf("the entry is %x", entry)
	}
}

func TestUnlabelledFlowsGetVariedSourcePorts(t *testing.T) {
	b, ports := newBench(t), map[uint16]bool{}
	for range 20 {
		ah := keep(b.pd.CreateAH(verbs.AHAttr{Port: portRoCE, Global: true, SGIDIndex: gidRoCEv2}))(t)
		port := be.Uint16(ah.Dest(0, 0).AV.Data[14:])
		if ports[port] = true; port < 0xc000 {
			t.Errorf("port %#x is outside RoCE's range", port)
		}
	}
	if len(ports) < 2 {
		t.Errorf("the only port is %v", ports)
	}
}

func TestBlueFlameRegistersAreNeverShared(t *testing.T) {
	t.Setenv("RINGLANE_MLX5_BLUEFLAME", "1")
	b := newBench(t)
	// ring returns where in the doorbell pages a send lands, and whether it was pushed whole.
	ring := func(qp *verbs.QP) (int, bool) {
		b.post(qp, verbs.SendWR{Op: verbs.OpSend, Inline: inlineSource[:8]})
		pages := b.doorbells()
		first := slices.IndexFunc(pages, func(v byte) bool { return v != untouched })
		return first, pages[first+8] != untouched
	}
	owners := map[int]*verbs.QP{}
	for i := range 20 {
		qp, _ := b.newQP(verbs.QPConfig{})
		place, whole := ring(qp)
		if whole != (i < 16) || whole && owners[place] != nil || !whole && place != 0x800 {
			t.Fatalf("queue pair %d rang at %#x, BlueFlame %t", i, place, whole)
		}
		owners[place] = qp
	}
	const first = 4096 + 0x800
	check(t, owners[first].Close())
	heir, _ := b.newQP(verbs.QPConfig{})
	if place, whole := ring(heir); place != first+256 || !whole {
		t.Errorf("the register's next owner rang at %#x, BlueFlame %t; want its second half", place, whole)
	}
}

func TestRecordsShareTheirPagesAndGiveThemBack(t *testing.T) {
	b, random := newBench(t), rand.New(rand.NewPCG(1, 2))
	areas, perPage := mmap.Areas(), os.Getpagesize()/128
	open := map[uint64]*verbs.CQ{} // by the address of the record
	for range 3 {
		for len(open) < 3*perPage-1 {
			cq := keep(b.pd.Context().CreateCQ(verbs.CQConfig{Entries: 1}))(t)
			record := wordAt(b.last.record)
			if open[b.last.record] != nil || *record != 0 {
				t.Fatalf("the record at %#x is in use or not zero", b.last.record)
			}
			open[b.last.record], *record = cq, 1
		}
		if pages := mmap.Areas() - areas - len(open); pages != 2 {
			t.Errorf("%d more pages of records, want 2", pages)
		}
		for record, cq := range open {
			if random.IntN(4) > 0 {
				check(t, cq.Close())
				delete(open, record)
			}
		}
	}
	for _, cq := range open {
		check(t, cq.Close())
	}
	if left := mmap.Areas() - areas; left != 0 {
		t.Errorf("%d mappings are left while the device stays open", left)
	}
}

// Each call to the kernel fails in turn. Nothing may be left behind.
func TestFailureOfEveryKernelCall(t *testing.T) {
	leaktest.Check(t)
	t.Setenv("RINGLANE_MLX5_BLUEFLAME", "1")
	for nth, reached := 1, true; reached; nth++ {
		t.Run("", func(t *testing.T) {
			f := useFake(t, func(f *fake) { f.failAt = nth })
			if err := createEverything(); err != nil && !errors.Is(err, syscall.ENOMEM) {
				t.Errorf("call %d: %v", nth, err)
			}
			if reached = f.calls >= nth; !reached && nth < 15 {
				t.Errorf("only %d calls", f.calls)
			}
		})
	}
}

func createEverything() (err error) {
	var objects []io.Closer
	defer func() {
		for _, o := range slices.Backward(objects) {
			if o.Close() != nil { // it is still open
				err = errors.Join(err, o.Close())
			}
		}
	}()
	made := func(o io.Closer, failure error) bool {
		if err = failure; err == nil {
			objects = append(objects, o)
		}
		return err == nil
	}
	ctx, err := verbs.Open("")
	if !made(ctx, err) {
		return err
	}
	pd, err := ctx.AllocPD()
	if !made(pd, err) {
		return err
	}
	cq, err := ctx.CreateCQ(verbs.CQConfig{Entries: 1})
	if made(cq, err) && made(pd.CreateSRQ(verbs.SRQConfig{MaxWR: 1})) && made(pd.CreateQP(verbs.QPConfig{SendCQ: cq})) {
		made(pd.CreateAH(verbs.AHAttr{Port: portRoCE, Global: true}))
	}
	return err
}

func TestStrayCompletionIsAnError(t *testing.T) {
	b := newBench(t)
	qp, own := b.newQP(verbs.QPConfig{})
	_, foreign := b.newQP(verbs.QPConfig{SendCQ: keep(b.pd.Context().CreateCQ(verbs.CQConfig{Entries: 1}))(t)})
	b.post(qp, verbs.SendWR{ID: 7, Op: verbs.OpSend})
	good, wcs := new(completion).address(cqeSend, cardSend, own, 0), make([]verbs.WC, 4)
	for name, stray := range map[string]*completion{
		"unused index":       new(completion).address(cqeSend, cardSend, &queue{uidx: 5}, 0),
		"huge index":         new(completion).address(cqeRecv, 0, &queue{uidx: 1<<24 - 1}, 0),
		"another CQ's send":  new(completion).address(cqeSend, cardSend, foreign, 0),
		"another CQ's recv":  new(completion).address(cqeRecv, 0, foreign, 0),
		"unknown entry kind": new(completion).address(9, 0, own, 0),
	} {
		b.deliver(good)
		b.deliver(stray)
		b.deliver(good)
		if n, err := b.cq.Poll(wcs); n != 1 || !errors.Is(err, syscall.EIO) {
			t.Errorf("%s: polled %d, %v", name, n, err)
		}
		if n, err := b.cq.Poll(wcs); n != 1 || err != nil || wcs[0].ID != 7 {
			t.Errorf("after %s: polled %d, %v", name, n, err)
		}
	}
}

// Whatever is in a CQ, polling, posting and purging stay within their queues.
func FuzzCompletions(f *testing.F) {
	for kind := range uint8(16) {
		f.Add(new(completion).address(kind, cardWrite, &queue{uidx: uint32(kind % 3)}, 0xffff)[:])
	}
	f.Fuzz(func(t *testing.T, entries []byte) {
		b := newBench(t)
		srq := keep(b.pd.CreateSRQ(verbs.SRQConfig{MaxWR: 3}))(t)
		plain, _ := b.newQP(verbs.QPConfig{})
		b.newQP(verbs.QPConfig{SRQ: srq})
		copy(at(b.cqQueue.buf, b.cqQueue.size), entries)
		for range 4 {
			n, err := b.cq.Poll(make([]verbs.WC, 3))
			_, err1 := plain.PostSend(make([]verbs.SendWR, 8))
			_, err2 := plain.PostRecv(make([]verbs.RecvWR, 8))
			_, err3 := srq.PostRecv(make([]verbs.RecvWR, 8))
			if n > 3 || err != nil && !errors.Is(err, syscall.EIO) || errors.Is(errors.Join(err1, err2, err3), verbs.ErrInvalid) {
				t.Fatal(n, err, err1, err2, err3)
			}
		}
	})
}

// Posts, the card and Poll each have a goroutine, while other queue pairs come and go.
func TestPostAndPollRunConcurrently(t *testing.T) {
	const total = 20000
	b := newBench(t)
	qp, q := b.newQP(verbs.QPConfig{SignalAll: true, Cap: verbs.QPCap{MaxSendWR: 16}})
	var wg sync.WaitGroup
	var stop atomic.Bool
	defer wg.Wait()
	defer stop.Store(true)
	until := func(step func() (done bool)) {
		wg.Go(func() {
			for !stop.Load() && !step() {
				runtime.Gosched()
			}
		})
	}

	var posted uint64
	until(func() bool {
		for n := 1; n == 1 && posted < total; posted += uint64(n) {
			n, _ = qp.PostSend([]verbs.SendWR{{ID: posted, Op: verbs.OpSend}}) // until it is full
		}
		return posted == total
	})
	var fetched int
	until(func() bool {
		record := atomic.LoadUint32(wordAt(q.record + 4))
		for ; uint16(fetched) != be.Uint16(abi.Bytes(&record)[2:]); fetched++ {
			c := new(completion).address(cqeSend, cardSend, q, uint16(fetched))
			c[63] |= byte(fetched / 64 & 1)
			entry := b.cqQueue.buf + uint64(fetched%64*64)
			b.write(entry, c[:60])
			atomic.StoreUint32(wordAt(entry+60), abi.Decode[uint32](c[60:]))
		}
		return fetched == total
	})
	var others []*verbs.QP
	until(func() bool {
		other, err := b.pd.CreateQP(verbs.QPConfig{SendCQ: b.cq})
		if others = append(others, other); err == nil && len(others) < 200 {
			return false
		}
		for _, other := range others[:len(others)-int(bit(err != nil))] {
			err = errors.Join(err, other.Close())
		}
		if err != nil {
			t.Error(err)
		}
		return true
	})

	wcs := make([]verbs.WC, 5)
	for next := uint64(0); next < total; runtime.Gosched() {
		n, err := b.cq.Poll(wcs)
		check(t, err)
		for _, wc := range wcs[:n] {
			if wc.ID != next {
				t.Fatalf("completion %d has id %d", next, wc.ID)
			}
			next++
		}
	}
	wg.Wait()
}
