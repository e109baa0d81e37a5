package model

// write is a Write of one byte that does not have to wait.
func (w *world) write(e, _ int) outcome {
	me := &w.ends[e]
	if me.shut || me.peerClosed || w.reset || me.written == w.writes[e] {
		return disabled
	}
	if me.lane == 0 && !w.moveOn(e) {
		return w.writeSocket(e)
	}
	l := int(me.lane - 1)
	p, q := w.ports(e, l)
	tooLate := !w.rdma && q.phase == stopped
	if p.marker != 0 || w.ringFull(p) || tooLate && w.has(publishSeesStop) {
		return disabled
	}
	me.written++
	me.flushed = me.written
	p.posted++
	if !tooLate {
		p.visible = p.posted
	}
	w.post(e, l)
	return optional
}

func (w *world) writeSocket(e int) outcome {
	me := &w.ends[e]
	greet := e == 1 && w.greeting == greetingOwed
	need := uint8(1)
	if greet || me.record.kind != nothing {
		need++
	}
	if me.flushed < me.written || w.room(e) < need {
		return disabled
	}
	if greet {
		w.greeting = greetingSent
		w.push(e, token{kind: hello})
	}
	w.pushRecord(e)
	w.push(e, dataAt(me.written))
	me.written++
	me.flushed++
	return optional
}

func (w *world) pushRecord(e int) {
	if me := &w.ends[e]; me.record.kind != nothing {
		w.push(e, me.record)
		me.record, me.recordDue, me.recordNow = token{}, false, false
	}
}

// greet sends the greeting with no write behind it.
func (w *world) greet(e, _ int) outcome {
	me := &w.ends[e]
	quiet := me.taken == 0 && w.head(e).kind == nothing
	if e != 1 || w.greeting != greetingOwed || me.shut || w.reset || !quiet && w.has(greetOnlyIfQuiet) {
		return disabled
	}
	w.greeting, w.greetedIdle = greetingSent, quiet
	w.push(e, token{kind: hello})
	return optional
}

// moveOn puts the writer on a lane that it has not used, if it can.
func (w *world) moveOn(e int) bool {
	me := &w.ends[e]
	for l := range w.lanes {
		p, q := w.ports(e, l)
		if p.phase != up || p.posted > 0 || p.marker != 0 {
			continue
		}
		if !w.rdma && q.phase != up && w.has(waitForPeerReady) {
			continue
		}
		if w.has(flushBeforeCut) {
			if me.flushed < me.written || me.record.kind != nothing && w.room(e) == 0 {
				return false
			}
			w.pushRecord(e)
		}
		p.cutOffset, p.cutSocket = me.written, me.sent
		me.lane = uint8(l + 1)
		return true
	}
	return false
}

// moveOff takes the writer off a lane that has stopped, or whose marker is delivered.
func (w *world) moveOff(e, l int) {
	me := &w.ends[e]
	p, _ := w.ports(e, l)
	delivered := p.receipt&markFinished != 0
	confirmed, certain := p.credit > 0, max(p.credit, 1)-1
	switch {
	case !w.rdma:
		confirmed, certain = p.visible > 0, p.visible
	case delivered && (confirmed || !w.has(needCreditForCut)) || !w.has(resendFromCredit):
		me.recordNow = confirmed && certain < p.posted && !me.shut && w.has(recordRevealsGap)
		confirmed, certain = confirmed || delivered, p.posted
	}
	me.lane, me.flushed, p.credit = 0, p.cutOffset+certain, 0
	if confirmed && w.has(recordIfConfirmed) || !confirmed && !w.has(noRecordIfUnconfirmed) {
		me.record = token{record, 1 - text[p.cutOffset], me.flushed}
		me.recordDue = w.rdma && !delivered
		if !w.has(complementFirstByte) {
			me.record.letter = 1
		}
	}
}

// owes reports whether end e has something to put on the socket in the background.
func (w *world) owes(e int) bool {
	me := &w.ends[e]
	if me.lane != 0 || me.peerClosed {
		return false
	}
	if me.record.kind != nothing && !w.has(recordWaitsForData) {
		return true
	}
	return me.flushed < me.written || me.recordDue && me.shut || me.recordNow
}

// flush puts the next token of a resend on the socket.
func (w *world) flush(e, _ int) outcome {
	me := &w.ends[e]
	switch {
	case !w.owes(e):
		return disabled
	case w.reset:
		me.peerClosed, me.errorTaken = true, !w.has(latchSocketError)
	case w.room(e) == 0:
		return disabled
	case me.record.kind != nothing:
		w.pushRecord(e)
	default:
		w.push(e, dataAt(me.flushed))
		me.flushed++
	}
	return due
}

func (w *world) closeWrite(e, _ int) outcome {
	if w.ends[e].shut || w.endings[e]&mayShut == 0 {
		return disabled
	}
	w.ends[e].shut = true
	if l := w.ends[e].lane; l != 0 {
		w.mark(e, int(l-1), 0)
	}
	return optional
}

func (w *world) sendFIN(e, _ int) outcome {
	me := &w.ends[e]
	if !me.shut || w.pipes[e].finSent || w.owes(e) || me.lane != 0 && w.has(finComesLast) {
		return disabled
	}
	w.shutdown(e)
	me.record, me.recordDue, me.recordNow = token{}, false, false
	return due
}

func (w *world) close(e, _ int) outcome {
	me := &w.ends[e]
	if me.life != open || w.endings[e]&mayClose == 0 {
		return disabled
	}
	me.life, me.shut = closing, true
	for l := range w.lanes {
		if w.mark(e, l, markClosed); me.ports[l].phase == absent {
			me.ports[l].phase = stopped
		}
	}
	return optional
}

// finishClose closes the socket, once no bytes of ours can harm the program's.
func (w *world) finishClose(e, _ int) outcome {
	p := &w.pipes[e]
	if w.ends[e].life != closing || !p.finSent && !w.reset {
		return disabled
	}
	unacknowledged := p.len - p.arrived
	if unacknowledged > 0 && !w.has(drainUntilFINIsAcked) {
		unacknowledged--
	}
	if unacknowledged > 0 && w.oursMayCome(e) {
		return disabled
	}
	w.release(e, closed, false)
	return due
}

// oursMayCome reports whether a greeting, a record or a duplicate may yet reach end e.
func (w *world) oursMayCome(e int) bool {
	me := &w.ends[e]
	if e == 0 && w.greeting != greetingRemoved && me.taken == 0 && w.has(drainGreeting) {
		return true
	}
	return w.rdma && w.has(drainResend) && (w.nextCut(e) >= 0 || me.position < me.read)
}

func (w *world) exit(e, _ int) outcome {
	me := &w.ends[e]
	if me.gone() || w.endings[e]&mayExit == 0 {
		return disabled
	}
	atRisk := me.flushed < me.written || me.lane != 0 && w.rdma
	w.release(e, exited, atRisk && w.has(exitResets))
	return optional
}
