// Package sim runs package stream against a simulated network, in the fake time
// of testing/synctest. It has only tests. Each seed picks the sizes, the delays,
// two random programs and the faults:
//
//   - socket_test.go: TCP as Linux has it
//   - lane_test.go, shm_test.go, rdma_test.go: drivers that delay, lose and fail
//   - program_test.go, writer_test.go, reader_test.go: the calls of each end, and what they must return
//   - world_test.go: one run, its faults, and the checks at its end
//   - script_test.go: orders of events that random programs rarely reach
//   - mutant_test.go: proof that the simulation notices a missing rule
//
// The Go scheduler is not seeded, so a seed may need several tries to fail again.
package sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// hangAfter is how long, in fake time, anything may take.
const hangAfter = time.Minute

var errInjected = errors.New("injected by the simulation")

// A world is one connection. One lock guards all of it, and is never held during a call to a stream.
type world struct {
	mu      sync.Mutex
	changed *sync.Cond
	rand    *rand.Rand
	began   time.Time

	kinds      []link.Kind // that lanes may have
	ring       int
	buffer     int           // of each socket, for sending and for receiving
	delay      time.Duration // the most that one hop takes
	yields     int           // one call to a fake in so many yields the processor
	upsets     int           // and one in so many causes a fault
	twoLetters bool          // every byte is the complement of the only other one
	cardsDie   bool
	forLife    bool // the connection has one lane, and ends with it
	bare       bool // and no socket

	ends      [2]*end
	drivers   []*driver
	faults    int // left to inject
	attaching bool
	usedRDMA  bool
	// doomed says that the connection may fail: it has lost its lane for life, or
	// a card has died with bytes or a marker that it had acknowledged.
	doomed bool

	log      []entry
	failures []string
	tally    *tally
}

// An entry is a line of the log, which is formatted only if the run fails.
type entry struct {
	at     time.Duration
	format string
	args   []any
}

// A tally counts what the runs have reached, so that a test can tell that they still do.
type tally struct {
	lanes, resends, laneBytes, cleanEnds, resets, exits, loans int
}

func newWorld(seed uint64, t *tally) *world {
	w := &world{rand: rand.New(rand.NewPCG(seed, 0)), began: time.Now(), tally: t}
	w.changed = sync.NewCond(&w.mu)
	w.kinds = pick(w, [][]link.Kind{{link.SHM}, {link.RDMA}, {link.RDMA}, {link.SHM, link.RDMA}}...)
	w.ring = pick(w, 128, 256, 2048)
	w.buffer = w.ring * pick(w, 1, 1, 4, 16, 64) / 4
	w.delay = pick(w, 0, time.Millisecond, 4*time.Millisecond, 30*time.Millisecond)
	w.yields, w.upsets = pick(w, 2, 8, 1000), pick(w, 10, 40, 200)
	w.twoLetters, w.cardsDie = w.oneIn(2), w.oneIn(4)
	w.faults = pick(w, 1, 2, 4, 12)
	w.forLife = w.oneIn(8)
	w.bare = w.forLife && w.oneIn(2)
	w.logf("links %v, ring %d, buffer %d, delay %v, for life %v, bare %v", w.kinds, w.ring, w.buffer, w.delay, w.forLife, w.bare)
	for i := range w.ends {
		w.ends[i] = newEnd(w, i)
	}
	a, b := w.ends[0], w.ends[1]
	a.peer, b.peer, a.socket.peer, b.socket.peer = b, a, b.socket, a.socket
	return w
}

func pick[T any](w *world, from ...T) T { return from[w.rand.IntN(len(from))] }

func (w *world) oneIn(n int) bool { return w.rand.IntN(n) == 0 }

// hop returns a delay. There are few values, so that events often coincide.
func (w *world) hop() time.Duration { return w.delay * time.Duration(w.rand.IntN(3)) / 2 }

func (w *world) logf(format string, args ...any) {
	w.log = append(w.log, entry{time.Since(w.began), format, args})
}

func (w *world) failf(format string, args ...any) {
	w.logf("FAILURE: "+format, args...)
	w.failures = append(w.failures, fmt.Sprintf(format, args...))
	w.changed.Broadcast()
}

func (w *world) unlock() {
	w.changed.Broadcast()
	w.mu.Unlock()
}

// unlocked runs f, which calls a stream or sleeps, without the lock.
func (w *world) unlocked(f func()) {
	w.unlock()
	defer w.mu.Lock()
	f()
}

func (w *world) sleep(d time.Duration) { w.unlocked(func() { time.Sleep(d) }) }

// spawn and after run f with the lock held.
func (w *world) spawn(f func()) {
	go func() {
		w.mu.Lock()
		defer w.unlock()
		f()
	}()
}

func (w *world) after(d time.Duration, f func()) {
	time.AfterFunc(d, func() {
		w.mu.Lock()
		defer w.unlock()
		f()
	})
}

// await waits for a condition, and reports a hang if it never comes.
func (w *world) await(what string, done func() bool) {
	late := false
	timer := time.AfterFunc(hangAfter, func() {
		w.mu.Lock()
		defer w.unlock()
		late = true
	})
	defer timer.Stop()
	for !done() && len(w.failures) == 0 {
		if late {
			w.failf("hang: %s", what)
			return
		}
		w.changed.Wait()
	}
}

// enter begins a stream's call to a fake, and takes the lock. These calls are
// where other goroutines get their turn, and where faults strike.
func (w *world) enter() {
	w.mu.Lock()
	if w.faults > 0 && w.oneIn(w.upsets) {
		w.faults--
		w.spawn(w.upset)
	}
	w.yield()
}

// leave ends such a call.
func (w *world) leave() {
	w.yield()
	w.unlock()
}

func (w *world) yield() {
	if w.oneIn(w.yields) {
		turns := pick(w, 1, 2, 8)
		w.unlocked(func() {
			for range turns {
				runtime.Gosched()
			}
		})
	}
}

// upset does something to the connection that its programs do not expect.
func (w *world) upset() {
	e := pick(w, w.ends[:]...)
	if e.abrupt && w.oneIn(4) {
		e.finish(pick(w, shut, closeIt, closeIt, exit))
		return
	}
	if w.forLife {
		if e.driver.lane.Kind == link.RDMA && w.oneIn(2) {
			w.doomed = true
			e.driver.medium.fail()
		}
		return
	}
	if e.lane == nil || e.driver.broken != nil || w.oneIn(8) {
		w.attach()
		return
	}
	l, d := e.lane, e.driver
	switch w.rand.IntN(5) {
	case 0, 1:
		e.logf("evicts %v", d)
		w.unlocked(func() { l.Leave(errInjected) })
	case 2:
		e.logf("abandons %v", d)
		w.unlocked(func() { l.Fail(errInjected) })
	default:
		d.medium.fail()
	}
	if w.oneIn(2) {
		w.sleep(pick(w, 0, w.hop(), 4*w.hop()))
		w.attach()
	}
}

// attach makes a lane and gives it to the ends in either order, or to one only.
func (w *world) attach() {
	if w.attaching {
		return
	}
	w.attaching = true
	pair := w.newLane(pick(w, w.kinds...))
	first := w.rand.IntN(2)
	for i := range pair {
		w.ends[first^i].attach(pair[first^i])
		w.sleep(w.hop())
	}
	w.attaching = false
}

func (e *end) attach(d *driver) {
	w := e.w
	if e.exited || w.faults > 0 && w.oneIn(6) {
		e.logf("refuses %v", d)
		d.stop()
		d.stopCalled, d.freed = true, true
		return
	}
	e.logf("attaches %v", d)
	var l *stream.Lane
	count := func() {
		w.mu.Lock()
		defer w.unlock()
		d.callbacks++
	}
	d.callbacks = -2
	terms := stream.Terms{Fixed: w.forLife, Stopped: count, Freed: count}
	w.unlocked(func() {
		if w.bare {
			e.stream, l = stream.NewBare(d.lane, terms, func() { _ = e.socket.Close() })
		} else {
			l, _ = e.stream.Attach(d.lane, terms)
		}
	})
	if l != nil {
		e.lane, e.driver = l, d
	}
}

// improvise starts two random programs, and the faults.
func (w *world) improvise() {
	faults := w.faults
	if w.faults = 0; w.forLife || w.oneIn(2) {
		w.attach()
	} else {
		w.spawn(w.attach)
	}
	w.faults = faults
	for _, e := range w.ends {
		e.start()
	}
	w.spawn(func() {
		for w.faults > 0 && w.oneIn(2) {
			w.sleep(pick(w, w.hop(), 5*w.hop(), 150*time.Millisecond, time.Second))
			w.faults--
			w.upset()
		}
	})
}

// run plays the whole of a connection, and returns what went wrong. The play
// must start both ends.
func (w *world) run(play func(*world)) error {
	w.mu.Lock()
	play(w)
	for _, e := range w.ends {
		w.await(e.name+" does not finish", func() bool { return e.closeReturned && e.readerDone && e.writerDone })
	}
	w.faults = 0
	if len(w.failures) > 0 {
		w.logf("the run is called off")
		for _, e := range w.ends {
			e.finish(exit)
		}
	}
	w.sleep(hangAfter)
	if len(w.failures) == 0 {
		w.checkEnd()
	}
	defer w.unlock()
	if len(w.failures) == 0 {
		return nil
	}
	var log strings.Builder
	for _, e := range w.log {
		fmt.Fprintf(&log, "\n%10v %s", e.at, fmt.Sprintf(e.format, e.args...))
	}
	return fmt.Errorf("%s%s", w.failures[0], &log)
}

// checkEnd checks that the streams have given everything back.
func (w *world) checkEnd() {
	for _, e := range w.ends {
		if !e.socket.released {
			w.failf("%s has not closed its socket", e.name)
		}
		if e.socket.watcher != nil {
			w.failf("%s still watches its socket", e.name)
		}
	}
	for _, d := range w.drivers {
		d.checkEnd()
	}
}
