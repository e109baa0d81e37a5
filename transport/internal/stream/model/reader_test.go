package model

// nextCut returns the oldest lane whose cut end e knows and has not passed, or -1.
func (w *world) nextCut(e int) int {
	for l := range w.lanes {
		if p, _ := w.ports(e, l); p.seen > 0 && !p.passed {
			return l
		}
	}
	return -1
}

// read takes one step in a Read, or in the draining that Close does.
func (w *world) read(e, _ int) outcome {
	me := &w.ends[e]
	if me.gone() || me.finished || !w.has(resendInBackground) && w.owes(e) {
		return disabled
	}
	if w.head(e).kind == hello {
		w.pop(e)
		w.greeting = greetingRemoved
		return due
	}
	l := w.nextCut(e)
	if l < 0 {
		return w.readSocket(e)
	}
	p, q := w.ports(e, l)
	switch {
	case me.taken < q.cutSocket:
		return w.readSocket(e)
	case me.taken > q.cutSocket && w.has(dropLateLane):
		p.passed = true
		w.stop(e, l)
	case p.consumed < p.seen:
		p.consumed++
		w.deliver(e, dataAt(q.cutOffset+p.consumed-1))
	case w.head(e).kind == nothing && !w.reset:
		return disabled
	case p.phase == stopped || p.peerMarker&markFinished != 0:
		w.resume(e, l)
	case w.has(watchSocket):
		w.stop(e, l)
	default:
		return disabled
	}
	return due
}

// resume reads what follows a lane on the socket.
func (w *world) resume(e, l int) {
	me := &w.ends[e]
	p, q := w.ports(e, l)
	p.passed = true
	switch t := w.head(e); {
	case t.kind == nothing || t.kind == fin:
		if w.rdma && p.peerMarker&markFinished == 0 && w.has(finForRecordResets) {
			w.readError(e)
		}
		me.position = me.read
	case t.letter == text[q.cutOffset]:
		me.position = q.cutOffset
	case t.kind != record:
		w.violate("data is taken for a record")
	case t.offset > me.read && w.cardDied:
		me.finished = true
		w.sendReset()
	case t.offset > me.read:
		w.violate("a record leaves a gap")
	default:
		w.pop(e)
		me.taken++
		me.position = t.offset
	}
}

func (w *world) readSocket(e int) outcome {
	me := &w.ends[e]
	switch t := w.head(e); {
	case t.kind == fin || t.kind == nothing && me.errorTaken:
		me.finished = true
		if peer := &w.ends[1-e]; me.life == open && (!peer.shut || me.read < peer.written) {
			w.violate("EOF before the last byte")
		}
	case t.kind != nothing:
		w.pop(e)
		me.taken++
		me.position++
		if me.position > me.read || !w.has(skipDuplicates) {
			w.deliver(e, t)
		} else if t.kind != data {
			w.violate("a record is taken for data")
		}
	case w.reset:
		w.readError(e)
	default:
		return disabled
	}
	return due
}

// deliver gives the program a byte. After Close it is an unread byte, and resets the connection.
func (w *world) deliver(e int, t token) {
	me := &w.ends[e]
	switch {
	case t.kind != data:
		w.violate("a record is taken for data")
	case t.offset != me.read:
		w.violate("a byte is lost or repeated")
	case me.life == closing:
		w.release(e, closed, true)
	default:
		me.read++
	}
}

// readError fails a Read. TCP would too if the peer has gone with bytes unread.
// The protocol adds three cases: an exit on rdma, an exit in a race with a
// greeting, and a card that dies with what it has acknowledged.
func (w *world) readError(e int) {
	me, peer := &w.ends[e], &w.ends[1-e]
	me.finished = true
	switch {
	case me.life == closing, w.cardDied:
	case peer.gone() && peer.read < me.written:
	case peer.life == exited && w.rdma && w.lanes > 0:
	case peer.life == exited && w.greetedIdle && w.greeting == greetingSent:
	default:
		w.violate("an error that TCP would not give")
	}
}
