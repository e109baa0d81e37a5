//go:build linux

package streamtest

import (
	"fmt"
	"math/rand/v2"
)

// An op is one kind of step in a random program.
type op string

const (
	opWrite       op = "Write"
	opCommit      op = "Reserve+Commit"
	opFlood       op = "Write until it fails"
	opRead        op = "ReadFull"
	opPeek        op = "Peek+Discard"
	opStarve      op = "Read until a short deadline"
	opExpireRead  op = "SetReadDeadline(past)"
	opExpireWrite op = "SetWriteDeadline(past)"
	opRenew       op = "SetDeadline(none)"
	opNoLinger    op = "SetLinger(0)"
	opLinger      op = "SetLinger(-1)"
	opCloseRead   op = "CloseRead"
	opCloseWrite  op = "CloseWrite"
	opClose       op = "Close"
	// opSettle waits until n bytes have arrived, so that the next step does not race with them.
	opSettle op = "settle"
	// opSettleEnd waits until the end of the stream has arrived behind n bytes.
	opSettleEnd op = "settle the end"
)

// mix lists the ops by how often they are drawn.
var mix = []op{
	opWrite, opWrite, opWrite, opWrite, opCommit, opCommit, opCommit,
	opRead, opRead, opRead, opRead, opPeek, opPeek, opPeek, opStarve,
	opExpireRead, opExpireWrite, opRenew, opRenew, opRenew,
}

var endings = []op{opNoLinger, opCloseRead, opCloseWrite, opCloseWrite, opClose, opClose}

// window bounds the unread bytes, so that no write waits on any link and all can be peeked.
const window = 16<<10 - 1

type step struct {
	end int // 0 dialed, 1 accepted
	op  op
	n   int
}

func (s step) String() string { return fmt.Sprintf("end %d: %s %d", s.end, s.op, s.n) }

// endState is as much of an end as is needed to choose steps that neither block nor race.
type endState struct {
	unread                      int
	readExpired, writeExpired   bool
	readShut, writeShut, closed bool
	noLinger                    bool
}

type generator struct {
	random *rand.Rand
	ends   [2]endState
	steps  []step
}

// newProgram returns a program whose outcome on TCP does not depend on timing.
func newProgram(seed uint64) []step {
	g := generator{random: rand.New(rand.NewPCG(seed, 0))}
	const length = 50
	for i := range length {
		ops := mix
		if g.random.IntN(4*length) < i {
			ops = endings
		}
		g.draw(g.random.IntN(2), ops[g.random.IntN(len(ops))])
	}
	first := g.random.IntN(2)
	g.draw(first, opClose)
	for _, last := range []op{opRenew, opRead, opWrite, opRead, opRead, opWrite, opClose} {
		g.draw(1-first, last)
	}
	return g.steps
}

func (g *generator) add(end int, o op, n int) { g.steps = append(g.steps, step{end, o, n}) }

func (g *generator) size() int { return 1 + g.random.IntN(window>>g.random.IntN(13)) }

func (g *generator) settle(end int) {
	if e := g.ends[end]; !e.closed && e.unread > 0 {
		g.add(end, opSettle, e.unread)
	}
}

// settleEnd keeps an abrupt Close from overtaking the CloseWrite before it.
func (g *generator) settleEnd(end int) {
	switch own, peer := g.ends[end], g.ends[1-end]; {
	case !own.writeShut || !own.noLinger || own.closed || peer.closed:
	case peer.readShut: // it gives EOF either way, so there is no telling
		g.add(end, opLinger, 0)
	default:
		g.add(1-end, opSettleEnd, peer.unread)
	}
}

func (g *generator) draw(end int, o op) {
	own := &g.ends[end]
	switch o {
	case opWrite, opCommit:
		g.drawWrite(end, o)
		return
	case opRead, opPeek, opStarve:
		g.drawRead(end, o)
		return
	case opExpireRead:
		own.readExpired = true
	case opExpireWrite:
		own.writeExpired = true
	case opNoLinger:
		own.noLinger = true
	case opRenew:
		own.readExpired, own.writeExpired = false, false
	case opCloseRead, opCloseWrite:
		g.settle(end)
		own.readShut, own.writeShut = own.readShut || o == opCloseRead, own.writeShut || o == opCloseWrite
	case opClose:
		g.settle(0)
		g.settle(1)
		g.settleEnd(end)
		own.closed = true
	}
	g.add(end, o, 0)
}

func (g *generator) drawWrite(end int, o op) {
	own, peer := &g.ends[end], &g.ends[1-end]
	n := min(g.size(), window-peer.unread)
	switch {
	case own.closed || own.writeExpired:
		g.add(end, o, 1)
	case own.writeShut && peer.closed: // the error depends on whether a reset has arrived
	case own.writeShut:
		g.add(end, o, 1)
	case peer.closed:
		g.add(end, opFlood, 0)
	case peer.readShut && peer.writeShut: // Linux answers this with a reset, and the rings do not
	case n > 0:
		peer.unread += n
		g.add(end, o, n)
	}
}

func (g *generator) drawRead(end int, o op) {
	own, peer := &g.ends[end], &g.ends[1-end]
	n := g.size()
	ended := own.readShut || peer.writeShut || peer.closed
	if o == opStarve {
		if !ended && !own.closed && !own.readExpired && own.unread == 0 {
			g.add(end, o, 1)
		}
		return
	}
	switch {
	case own.closed || own.readExpired:
		g.add(end, o, n)
		return
	case own.readShut && peer.closed: // EOF races with a reset
		n = min(n, own.unread)
	case own.readShut:
		g.settle(end)
	case !ended:
		n = min(n, own.unread)
	}
	if n > 0 {
		own.unread -= min(n, own.unread)
		g.add(end, o, n)
	}
}
