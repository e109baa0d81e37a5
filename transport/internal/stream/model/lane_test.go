package model

// ports returns end e's side of lane l, and its peer's.
func (w *world) ports(e, l int) (mine, theirs *port) {
	return &w.ends[e].ports[l], &w.ends[1-e].ports[l]
}

func (w *world) writesTo(e, l int) bool { return int(w.ends[e].lane) == l+1 }

func (w *world) awaitsReceipt(e, l int) bool {
	p, _ := w.ports(e, l)
	return p.phase == up && p.receipt != p.marker && (w.writesTo(e, l) || p.marker&markLeaving != 0)
}

// dueIf is the outcome of a step that may always happen, and must if the condition holds.
func dueIf(must bool) outcome {
	if must {
		return due
	}
	return optional
}

// attach gives end e its side of a lane. Either end may be first.
func (w *world) attach(e, l int) outcome {
	me := &w.ends[e]
	p, q := w.ports(e, l)
	if p.phase != absent || me.life != open || w.greeting != greetingRemoved {
		return disabled
	}
	if l > 0 {
		// A new lane replaces the old one, even if this end thinks that it works.
		if old := &me.ports[l-1]; old.phase != stopped && old.marker&markLeaving == 0 {
			if q.phase != up {
				return disabled
			}
			if w.mark(e, l-1, markLeaving); old.phase == absent {
				old.phase = stopped
			}
		}
	}
	if q.phase == stopped && q.posted == 0 {
		return disabled // it would be a lane that carries nothing and fails
	}
	p.phase = up
	return dueIf(q.phase == up)
}

// fail stops a lane at end e, or refuses it before it attaches. It stands for a
// dead device or link, and for every timeout. The peer is not told.
func (w *world) fail(e, l int) outcome {
	p, q := w.ports(e, l)
	if w.failed == w.faults || p.phase == stopped || q.phase == stopped || p.phase == absent && q.phase == absent {
		return disabled
	}
	w.failed++
	w.stop(e, l)
	return optional
}

// killCard is a fault that loses what end e's card has acknowledged and its process has not seen.
func (w *world) killCard(e, l int) outcome {
	p, _ := w.ports(e, l)
	if w.failed == w.faults || p.phase != up || p.acked == 0 {
		return disabled
	}
	w.failed++
	w.cardDied, p.acked = true, 0
	w.stop(e, l)
	return optional
}

// notice lets end e learn that its peer has stopped the lane. On rdma that is
// certain only if it sends something.
func (w *world) notice(e, l int) outcome {
	p, q := w.ports(e, l)
	if p.phase != up || q.phase != stopped {
		return disabled
	}
	waiting := w.writesTo(e, l) && p.credit <= p.posted || w.awaitsReceipt(e, l)
	if !w.has(probeLane) {
		waiting = p.refused
	}
	w.stop(e, l)
	return dueIf(!w.rdma || waiting)
}

// post notes that end e has sent on a lane.
func (w *world) post(e, l int) {
	if p, q := w.ports(e, l); q.phase == stopped && !w.has(probeLane) {
		p.refused = true
	}
}

func (w *world) stop(e, l int) {
	p, _ := w.ports(e, l)
	if !w.rdma {
		w.poll(e, l)
	}
	for p.phase == up && p.acked != 0 && w.has(reapAtStop) {
		w.arrive(e, l)
	}
	p.phase, p.acked = stopped, 0
	if !w.has(keepUnreadRing) {
		p.seen = min(p.seen, p.consumed)
	}
	if w.writesTo(e, l) {
		w.moveOff(e, l)
	}
	p.credit, p.receipt, p.refused = 0, 0, false
}

// arrive shows end e's process the next byte or marker. What was on its way when
// the peer stopped may come or not.
func (w *world) arrive(e, l int) outcome {
	p, q := w.ports(e, l)
	switch {
	case p.phase != up:
		return disabled
	case p.seen < q.visible:
		p.seen++
	case p.peerMarker != q.marker:
		p.peerMarker, p.acked = q.marker, 0
	default:
		return disabled
	}
	return dueIf(q.phase == up || !w.rdma)
}

// poll takes in all that shared memory holds.
func (w *world) poll(e, l int) {
	for w.arrive(e, l) != disabled {
		continue
	}
}

// credit brings end e the next credit.
func (w *world) credit(e, l int) outcome {
	p, q := w.ports(e, l)
	if p.phase != up || !w.writesTo(e, l) || q.seen == 0 || p.credit > q.consumed {
		return disabled
	}
	p.credit++
	return dueIf(q.phase == up)
}

// receipt tells end e that its marker is delivered. On rdma that is the word of the peer's card.
func (w *world) receipt(e, l int) outcome {
	p, q := w.ports(e, l)
	delivered := q.peerMarker
	if !w.rdma || q.phase != stopped {
		delivered = p.marker
	}
	if !w.awaitsReceipt(e, l) || delivered&^p.receipt == 0 {
		return disabled
	}
	if p.receipt = delivered; w.rdma && delivered != q.peerMarker {
		q.acked = delivered
	}
	if w.writesTo(e, l) {
		w.moveOff(e, l)
	}
	return dueIf(q.phase == up || !w.rdma)
}

// mark sends an end marker.
func (w *world) mark(e, l int, bits uint8) {
	if p, q := w.ports(e, l); p.phase == up && (w.rdma || q.phase != stopped) {
		p.marker |= markFinished | bits
		w.post(e, l)
	}
}

// leave starts to give up a working lane: for eviction, because the peer is
// leaving, or because its reader has stopped.
func (w *world) leave(e, l int) outcome {
	p, _ := w.ports(e, l)
	if p.phase != up || p.marker&(markLeaving|markClosed) != 0 {
		return disabled
	}
	result := due
	switch {
	case p.peerMarker&markLeaving != 0:
	case w.lazyReader && w.has(leaveStoppedReader) && w.writesTo(e, l) && w.ringFull(p):
	case w.left < w.leaves:
		w.left++
		result = optional
	default:
		return disabled
	}
	if w.mark(e, l, markLeaving); p.marker&markLeaving == 0 {
		return disabled
	}
	return result
}

// retire stops a lane that both ends have left, or whose peer has closed.
func (w *world) retire(e, l int) outcome {
	p, _ := w.ports(e, l)
	switch {
	case p.phase != up:
		return disabled
	case p.peerMarker&markClosed != 0:
		w.ends[e].peerClosed = true
	case p.receipt&p.peerMarker&markLeaving == 0:
		return disabled
	}
	w.stop(e, l)
	return due
}

func (w *world) ringFull(p *port) bool { return p.posted-(max(p.credit, 1)-1) >= w.ring }
