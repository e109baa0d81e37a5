//go:build linux

package rdma

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/explore"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/verbs"
)

// A world runs two real drivers over simulated devices on one goroutine. Every
// caller, event goroutine and device is a set of moves, taken in picked order.
type world struct {
	pick    explore.Pick
	nodes   [2]*node
	devices []move
	hosts   []move
	bursty  bool // devices and hosts take turns, each until it is stuck
	spins   bool // callers spin before they sleep
	hurries bool // readers often ask for a credit at once
	failure string
}

type move struct {
	possible func() bool
	take     func()
}

type node struct {
	*driver
	device      *simDevice
	deviceMoves []move
	reader      *ring.Reader
	writer      *ring.Writer
	stopped     bool // the process, but not its device
	callers     int  // unfinished
}

type shape struct {
	window   int
	start    uint64
	receives [2]int
	slots    [2]int
	notes    bool // the devices have no immediate data
	local    bool // and complete their writes locally, as on iWARP
}

func newWorld(pick explore.Pick, s shape) *world {
	w := &world{pick: pick}
	for i := range w.nodes {
		in, out := simRing(s), simRing(s)
		d := &simDevice{world: w, send: out.Data[:s.window], receive: in.Data[:s.window], slots: s.slots[i], local: s.local}
		n := &node{driver: newDriver(), device: d, deviceMoves: d.moves()}
		n.tearingDown = true // there is nothing to tear down
		n.ready.Store(true)
		n.inbound, _ = ring.NewWriter(in)
		n.reader, _ = ring.NewReader(in)
		n.writer, _ = ring.NewWriter(out)
		n.outbound, _ = ring.NewReader(out)
		n.cq, n.qp, n.inline, n.sendBytes, n.running = d, d, 2, d.send, true
		n.flow = flow.New(flow.Config{
			Window: s.window, Receives: s.receives[i], PeerReceives: s.receives[1-i], Slots: s.slots[i], Start: s.start,
			MayLeave: true, LocalCompletions: s.local,
		})
		if posted := s.receives[i] + flow.EndReceives; s.notes {
			d.notes, d.slots = make([]byte, notesSize), 2*d.slots
			n.notes = newNotes(d.notes, verbs.SGE{LKey: simNotesKey})
			_ = n.postNoteReceives(posted)
		} else {
			_, _ = d.PostRecv(emptyReceives[:posted])
		}
		d.entries = d.slots + len(d.receives) + 1
		w.nodes[i] = n
		w.devices = append(w.devices, n.deviceMoves...)
		w.hosts = append(w.hosts, move{
			func() bool { return d.event && !n.stopped },
			func() { d.event = false; n.notified() },
		})
	}
	w.nodes[0].device.peer, w.nodes[1].device.peer = w.nodes[1].device, w.nodes[0].device
	return w
}

func simRing(s shape) ring.Memory {
	m := ring.Memory{Cursors: make([]byte, 16), Data: make([]byte, 2*s.window), Size: s.window, Start: s.start}
	_ = m.Reset()
	return m
}

func (w *world) fail(why string) {
	if w.failure == "" {
		w.failure = why
	}
}

// step takes one of the possible moves, or with mayPass perhaps none.
func (w *world) step(moves []move, mayPass bool) bool {
	var room [24]func()
	possible := room[:0]
	for _, m := range moves {
		if m.possible() {
			possible = append(possible, m.take)
		}
	}
	if len(possible) == 0 || mayPass && w.pick(2) == 0 {
		return false
	}
	possible[w.pick(len(possible))]()
	return true
}

// interleave lets a device act in the middle of its driver's critical section.
func (w *world) interleave(d *simDevice) {
	for _, n := range w.nodes {
		for more := n.device == d && !w.bursty; more; {
			more = w.step(n.deviceMoves, true)
		}
	}
}

func (w *world) advance() bool {
	if !w.bursty {
		var room [24]move
		return w.step(append(append(room[:0], w.devices...), w.hosts...), false)
	}
	// Some callers sit a turn out, so that bytes and credits pile up.
	var awake []move
	for _, m := range w.hosts {
		if w.pick(2) == 0 {
			awake = append(awake, m)
		}
	}
	moved := false
	for _, moves := range [][]move{awake, w.devices} {
		for w.step(moves, false) {
			moved = true
		}
	}
	return moved || w.step(w.hosts, false)
}

// run goes on until nothing can move, and returns what went wrong.
func (w *world) run() string {
	for steps := 0; w.failure == "" && w.advance(); steps++ {
		if steps > 100_000 {
			w.fail("livelock")
		}
	}
	for i, n := range w.nodes {
		if n.err != nil && !n.stopCalled {
			w.fail(fmt.Sprint("side ", i, ": ", n.err))
		}
	}
	for i, n := range w.nodes {
		if n.callers > 0 {
			w.fail(fmt.Sprintf("deadlock: side %d still waits, with %+v", i, n.flow))
		}
	}
	return w.failure
}

// call adds a caller that waits, as a stream does, for ready and then acts,
// until act reports that it is finished.
func (w *world) call(n *node, d link.Direction, ready, act func() bool) {
	const (
		looking = iota
		spinning
		asking
		parked
		finished
	)
	state, sleeper := looking, &n.sleepers[d]
	n.callers++
	w.hosts = append(w.hosts, move{
		func() bool { return !n.stopped && state != finished && (state != parked || len(sleeper.wake) > 0) },
		func() {
			switch state {
			case looking:
				if !ready() {
					n.Poll()
				}
				switch {
				case !ready() && w.spins:
					state = spinning
					n.spinners.Add(1)
				case !ready():
					state = asking
				case act():
					state = finished
					n.callers--
				}
				return
			case spinning:
				n.Poll()
				n.endSpin()
				if !ready() {
					state = asking
					return
				}
			case asking:
				if !n.prepareToSleep(d, conditionFunc(ready)) {
					state = parked
					return
				}
			case parked:
				<-sleeper.wake
			}
			sleeper.parked.Store(false)
			state = looking
		},
	})
}

func simByte(position uint64) byte { return byte(position * 0x9e3779b97f4a7c15 >> 56) }

// write sends total bytes in loans of the sizes given, and then calls done.
func (w *world) write(n *node, total int, size func() int, done func()) {
	need := min(size(), total)
	w.call(n, link.Out, func() bool { free, _ := n.writer.Free(need); return free >= need }, func() bool {
		p, _ := n.writer.Reserve(need)
		for i := range p {
			p[i] = simByte(n.writer.Position() + uint64(i))
		}
		_ = n.writer.Commit(need)
		n.Sent()
		total -= need
		if need = min(size(), total); total == 0 {
			done()
		}
		return total == 0
	})
}

// read checks total bytes, then waits for the peer's end if there is to be one, and calls done.
func (w *world) read(n *node, total int, size func() int, ends bool, done func()) {
	need := min(size(), total)
	w.call(n, link.In, func() bool {
		end := n.Peer()
		have, _ := n.reader.Buffered(math.MaxInt)
		if end != 0 && have != total {
			w.fail(fmt.Sprintf("the end came with %d bytes of %d", have, total))
		}
		return have >= need && (total > 0 || !ends || end != 0)
	}, func() bool {
		if total == 0 {
			done()
			return true
		}
		p, _ := n.reader.Peek(need)
		for i, b := range p {
			if b != simByte(n.reader.Position()+uint64(i)) {
				w.fail("wrong byte")
			}
		}
		taken := 1 + w.pick(need)
		_ = n.reader.Discard(taken)
		n.Consumed()
		if w.hurries && w.pick(3) == 0 {
			n.Hurry()
		}
		total -= taken
		need = min(size(), total)
		return false
	})
}

// once adds a move that happens one time, when it is possible.
func (w *world) once(possible func() bool, take func()) {
	taken := false
	w.hosts = append(w.hosts, move{func() bool { return !taken && possible() }, func() { taken = true; take() }})
}

// close ends a side as Close does, and calls done once its process could exit.
func (w *world) close(n *node, done func()) {
	n.Shut(link.Finished | link.Closed)
	n.callers++
	w.once(func() bool { return n.delivered }, func() {
		n.callers--
		n.stopped, n.device.unsent, n.device.wire = true, nil, nil // what has not arrived by now never will
		done()
	})
}

// leaveAndFail has a writer leave the lane while its reader stops at some moment.
// The writer may take as arrived only what the reader has.
func leaveAndFail(w *world, s shape, rng *rand.Rand) string {
	a, b := w.nodes[0], w.nodes[1]
	total, moves := 1+rng.IntN(s.window), rng.IntN(12)
	w.write(a, total, func() int { return 1 + rng.IntN(s.window/2) }, func() { a.Shut(link.Finished | link.Leaving) })
	w.once(func() bool { return b.reader.Len() > 0 }, func() {
		_ = b.reader.Discard(1)
		b.Hurry()
	})
	w.hosts = append(w.hosts, move{func() bool { return moves >= 0 }, func() {
		if moves--; moves >= 0 {
			b.Poll()
		} else {
			b.Stop(nil)
		}
	}})
	w.run()
	certain := a.Confirmed()
	if certain != s.start && a.Delivered() {
		certain = a.writer.Position()
	}
	if has := b.inbound.Position() - s.start; certain-s.start > has {
		w.fail(fmt.Sprintf("the writer counts on %d bytes, and the reader has %d", certain-s.start, has))
	}
	return w.failure
}

func simulate(seed uint64) string {
	rng := rand.New(rand.NewPCG(seed, 0))
	s := shape{window: 4 << rng.IntN(4), start: []uint64{0, 1 << 27, 1 << 32, 0}[rng.IntN(4)] - uint64(rng.IntN(40))}
	for i := range 2 {
		s.receives[i], s.slots[i] = flow.MinReceives+rng.IntN(4), 2+rng.IntN(6)
	}
	s.notes = rng.IntN(3) == 0
	s.local = rng.IntN(3) == 0
	// A biased pick starves some moves, as a slow device or an absent goroutine does.
	bias := rng.IntN(3)
	w := newWorld(func(n int) int {
		if bias > 0 && n > 2 && rng.IntN(4) > 0 {
			return (bias - 1) * (n - 1)
		}
		return rng.IntN(n)
	}, s)
	w.bursty, w.spins, w.hurries = rng.IntN(3) == 0, rng.IntN(2) == 0, rng.IntN(4) == 0
	sizes := func() func() int {
		most := 1 + rng.IntN(s.window/2)
		return func() int { return 1 + rng.IntN(most) }
	}
	a, b := w.nodes[0], w.nodes[1]
	switch totals := [2]int{rng.IntN(8 * s.window), rng.IntN(8 * s.window)}; rng.IntN(4) {
	case 0: // both write and walk away
		for i, n := range w.nodes {
			w.write(n, totals[i], sizes(), func() {})
			w.read(n, totals[1-i], sizes(), false, func() {})
		}
	case 1: // both half-close, read to the end and close
		for i, n := range w.nodes {
			left := 2
			half := func() {
				if left--; left == 0 {
					w.close(n, func() {})
				}
			}
			w.write(n, totals[i], sizes(), func() { n.Shut(link.Finished); half() })
			w.read(n, totals[1-i], sizes(), true, half)
		}
	case 2:
		return leaveAndFail(w, s, rng)
	default: // one writes, closes and exits while the other is stopped
		b.stopped = true
		total := rng.IntN(s.window + 1)
		w.write(a, total, sizes(), func() { w.close(a, func() { b.stopped = false }) })
		w.read(b, total, sizes(), true, func() {})
	}
	return w.run()
}

func TestSimulation(t *testing.T) {
	seeds := uint64(2000)
	if labtest.Long() && !labtest.Race { // the simulation has one goroutine
		seeds = 100_000
	}
	for seed := range seeds {
		if failure := simulate(seed); failure != "" {
			t.Fatalf("seed %d: %s", seed, failure)
		}
	}
	t.Logf("%d seeds", seeds)
}

// The reader wants half a window and has less, the writer wants half a window
// of room and has less, and the bytes that would free it are too few to report.
func TestSimulationOfTwoLoans(t *testing.T) {
	w := newWorld(func(n int) int { return n - 1 }, shape{window: 16, receives: [2]int{20, 20}, slots: [2]int{8, 8}})
	sizes := func(first ...int) func() int {
		return func() (n int) {
			n, first = first[0], append(first[1:], 8)
			return n
		}
	}
	w.write(w.nodes[0], 18, sizes(8, 2), func() {})
	w.read(w.nodes[1], 18, sizes(3), false, func() {})
	if failure := w.run(); failure != "" {
		t.Error(failure)
	}
}

// Three bytes are on their way, in separate completions, to a reader that needs them all.
func TestSimulationOfEveryWakeUp(t *testing.T) {
	schedules := explore.All(t, func(pick explore.Pick) {
		w := newWorld(func(int) int { return 0 }, shape{window: 8, receives: [2]int{8, 8}, slots: [2]int{8, 8}})
		a, b := w.nodes[0], w.nodes[1]
		for position := range uint64(3) {
			_, _ = a.writer.Write([]byte{simByte(position)})
			a.Sent()
			a.device.leave()
		}
		w.pick = pick
		w.call(b, link.In, func() bool { n, _ := b.reader.Buffered(3); return n == 3 }, func() bool { return true })
		if failure := w.run(); failure != "" {
			t.Error(failure)
		}
	})
	if t.Logf("%d schedules", schedules); schedules < 50 && !t.Failed() {
		t.Error("too few to have met the sleeper in every state")
	}
}

// On iWARP a write can complete while the fence before it is still on its way.
func TestSimulationOfAnOvertakenFence(t *testing.T) {
	w := newWorld(func(int) int { return 0 }, shape{window: 8, receives: [2]int{8, 8}, slots: [2]int{8, 8}, local: true})
	a := w.nodes[0]
	a.Shut(link.Finished)
	id, _ := a.flow.Claim()
	a.post([]verbs.SendWR{{ID: id, Op: verbs.OpWrite, Flags: verbs.Signaled}})
	for len(a.device.unsent) > 0 {
		a.device.leave()
	}
	for len(a.device.acks) > 0 {
		a.device.complete(&a.device.acks)
	}
	if a.Delivered() {
		t.Error("the marker counts as delivered before anything has arrived")
	}
	if failure := w.run(); failure != "" || !a.Delivered() {
		t.Errorf("the marker is never delivered: %s", failure)
	}
}

func TestEveryRuleIsNeeded(t *testing.T) {
	const rules = "flow/flow.go"
	explore.Kill(t, "^TestSimulation",
		explore.Mutant{Name: "receives kept for credits", File: rules, Old: "f.credits > creditReceives", New: "f.credits > 0"},
		explore.Mutant{Name: "credits need a receive", File: rules, Old: " && f.credits > 0:", New: ":"},
		explore.Mutant{Name: "receives are returned", File: rules, Old: "f.owed >= f.Receives/2", New: "false"},
		explore.Mutant{Name: "credit for two loans", File: rules, Old: " || unread < half && unread+bytes > half", New: " || unread > half*4"},
		explore.Mutant{Name: "send slots", File: rules, Old: "< uint64(f.Slots)", New: "<= uint64(f.Slots)"},
		explore.Mutant{Name: "signalling", File: rules, Old: ">= uint64(f.Slots/2)", New: "> uint64(f.Slots)"},
		explore.Mutant{Name: "end needs no receive", File: rules, Old: " || f.ending != 0)", New: ")"},
		explore.Mutant{Name: "background progress", File: rules, Old: "return written != f.sent && !f.stopped() || ", New: "return "},
		explore.Mutant{Name: "wait for delivery", File: rules, Old: " || f.ending != 0 && !f.Delivered()", New: ""},
		explore.Mutant{Name: "delivery needs a completion", File: rules, Old: " && f.done(f.receipt)", New: ""},
		explore.Mutant{Name: "delivery needs a fence on iWARP", File: rules, Old: "f.posted+1, f.LocalCompletions", New: "f.posted+1, false"},
		explore.Mutant{Name: "a fence is a read on iWARP", File: "queues.go", Old: "w.Fence && d.flow.LocalCompletions", New: "false"},
		explore.Mutant{Name: "a write answers no fence on iWARP", File: rules, Old: "if !f.LocalCompletions {", New: "if true {"},
		explore.Mutant{Name: "a slot for each note", File: "notes.go", Old: "int(wr.ID%noteSlots)", New: "int(wr.ID%2)"},
		explore.Mutant{Name: "fail the queue pair before the last poll", File: "stop.go", Old: "if !d.flow.Receiving() || d.receivesEnd {", New: "if true {"},
		explore.Mutant{Name: "wait for the flush", File: "stop.go", Old: "d.receivesEnd || late", New: "true || late"},
		explore.Mutant{Name: "poll after arming", File: "driver.go", Old: "d.arm() // which", New: "d.arm(); return // which"},
		explore.Mutant{Name: "poll before sleeping", File: "driver.go", Old: "d.arm()\n\td.progress()", New: "d.arm()"},
		explore.Mutant{Name: "check before sleeping", File: "driver.go", Old: "return c.Ready()", New: "return false"},
	)
	explore.Kill(t, "^TestNoArming", explore.Mutant{Name: "arm after spinning", File: "driver.go", Old: "d.armLater.Store(true)", New: ""})
}
