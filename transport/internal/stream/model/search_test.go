package model

import (
	"fmt"
	"hash/maphash"
	"slices"
	"strings"
)

// An outcome says whether a step can happen, and whether progress may rely on it.
type outcome uint8

const (
	disabled outcome = iota
	optional         // a choice of the program, a fault, or luck
	due              // it happens in the end
)

// A step is one atomic action of end e, on lane l if it needs one.
type step struct {
	name string
	do   func(w *world, e, l int) outcome
	e, l int
}

func (sc scenario) steps() (all []step) {
	for e, who := range []string{"dialer", "listener"} {
		for _, s := range []step{
			{name: "reads", do: (*world).read},
			{name: "writes", do: (*world).write},
			{name: "greets", do: (*world).greet},
			{name: "resends", do: (*world).flush},
			{name: "calls CloseWrite", do: (*world).closeWrite},
			{name: "sends its FIN", do: (*world).sendFIN},
			{name: "calls Close", do: (*world).close},
			{name: "closes its socket", do: (*world).finishClose},
			{name: "exits", do: (*world).exit},
			{name: "gets a segment across", do: (*world).transmit},
		} {
			all = append(all, step{who + " " + s.name, s.do, e, 0})
		}
		for l := range sc.lanes {
			for _, s := range []step{
				{name: "attaches", do: (*world).attach},
				{name: "loses", do: (*world).fail},
				{name: "loses its card on", do: (*world).killCard},
				{name: "notices the loss of", do: (*world).notice},
				{name: "sees an arrival on", do: (*world).arrive},
				{name: "gets a credit on", do: (*world).credit},
				{name: "has its marker acknowledged on", do: (*world).receipt},
				{name: "leaves", do: (*world).leave},
				{name: "retires", do: (*world).retire},
			} {
				all = append(all, step{fmt.Sprintf("%s %s lane %d", who, s.name, l+1), s.do, e, l})
			}
		}
	}
	return all
}

// settle does what takes no time: stores to shared memory, and segments on a fast network.
func (w *world) settle() {
	for e := range w.ends {
		for !w.slowSocket && w.transmit(e, 0) != disabled {
			continue
		}
		for l := range w.lanes {
			if w.rdma {
				break
			}
			if w.has(lookForCutAfterRead) {
				w.poll(e, l)
			}
			for w.credit(e, l) != disabled {
				continue
			}
			w.receipt(e, l)
		}
	}
	w.forget()
}

// forget clears what can no longer affect any step, so that more states coincide.
func (w *world) forget() {
	if w.ends[0].gone() && w.ends[1].gone() {
		w.state = state{ends: [2]end{{life: closed, shut: true}, {life: closed, shut: true}}, reset: true, pipes: [2]pipe{{finSent: true}, {finSent: true}}}
		return
	}
	spent := true
	for e := range w.ends {
		me, peer := &w.ends[e], &w.ends[1-e]
		deaf := peer.gone() || peer.finished
		if deaf {
			me.sent, peer.taken, peer.position = 0, min(peer.taken, 1), peer.read
		}
		for l := range w.lanes {
			p, q := w.ports(e, l)
			spent = spent && p.phase == stopped
			if !w.writesTo(e, l) && (deaf || q.passed || q.phase == stopped && q.seen == 0) {
				p.cutOffset, p.cutSocket, p.posted, p.visible = 0, 0, min(p.posted, 1), 0
				q.seen, q.consumed, q.passed = 0, 0, false
			}
			if q.phase == stopped && p.phase == stopped {
				p.marker, p.visible, p.posted = 0, 0, 0
				if q.peerMarker &= markFinished; q.seen == 0 {
					q.peerMarker = 0
				}
			}
		}
	}
	if spent {
		w.failed, w.left = 0, 0
	}
}

// checkRest checks a state in which nothing more is bound to happen.
func (w *world) checkRest(canWrite [2]bool) {
	for e := range w.ends {
		me, peer := &w.ends[e], &w.ends[1-e]
		switch {
		case me.life == closing:
			w.violate("Close hangs")
		case me.life == open && !me.finished && (me.read < peer.written || peer.shut):
			w.violate("Read hangs")
		case w.wantsToWrite(e) && !canWrite[e]:
			w.violate("Write hangs")
		}
	}
}

// checkStoppedReader checks a state in which only a Read is bound to happen.
func (w *world) checkStoppedReader(canWrite [2]bool) {
	for e := range w.ends {
		if w.wantsToWrite(e) && !canWrite[e] && w.room(e) >= 2 {
			w.violate("Write waits though the socket has room")
		}
	}
}

func (w *world) wantsToWrite(e int) bool {
	me := &w.ends[e]
	return !me.shut && !me.peerClosed && !w.reset && me.written < w.writes[e]
}

// A result is what a search found.
type result struct {
	states    int
	violation string
	trace     []string // a shortest way to the violation
}

func (r result) String() string {
	return fmt.Sprintf("%s, after:\n\t%s", r.violation, strings.Join(r.trace, "\n\t"))
}

// search visits the states of a scenario breadth first, until one breaks a property.
// Every step uses something up, so there are no cycles, and a hang is a state at rest.
//
// The visited set holds 64-bit hashes. With 100 million states, the chance that
// any two share one is under 1 in 3,000, and each run has a new seed.
func search(sc scenario) result {
	type origin struct {
		parent int32
		step   uint8
	}
	type node struct {
		state
		id int32
	}
	w := &world{scenario: sc}
	if sc.attached {
		w.ends[0].ports[0].phase, w.ends[1].ports[0].phase = up, up
	}
	if sc.ungreeted {
		w.greeting = greetingOwed
	}
	steps, seed := sc.steps(), maphash.MakeSeed()
	visited := map[uint64]struct{}{}
	origins := []origin{{}}
	found := func(id int32, last ...string) result {
		for ; id != 0; id = origins[id].parent {
			last = append(last, steps[origins[id].step].name)
		}
		slices.Reverse(last)
		return result{len(origins), w.violation, last}
	}

	var next []node
	for level := []node{{state: w.state}}; len(level) > 0; level, next = next, level[:0] {
		for i := range level {
			from := &level[i]
			var canWrite [2]bool
			var reading, working bool
			for k, s := range steps {
				w.state = from.state
				did := s.do(w, s.e, s.l)
				if did == disabled {
					continue
				}
				if w.settle(); w.violation != "" {
					return found(from.id, s.name)
				}
				switch {
				case w.ends[s.e].written > from.ends[s.e].written:
					canWrite[s.e] = true
				case did == due && w.ends[s.e].read > from.ends[s.e].read:
					reading = true
				case did == due:
					working = true
				}
				hash := maphash.Comparable(seed, w.state)
				if _, ok := visited[hash]; !ok {
					visited[hash] = struct{}{}
					next = append(next, node{w.state, int32(len(origins))})
					origins = append(origins, origin{from.id, uint8(k)})
				}
			}
			switch w.state = from.state; {
			case !working && !reading:
				w.checkRest(canWrite)
			case !working && sc.lazyReader:
				w.checkStoppedReader(canWrite)
			}
			if w.violation != "" {
				return found(from.id)
			}
		}
	}
	return result{states: len(origins)}
}
