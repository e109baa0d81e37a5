package model

// A token is one unit on the socket. Its kind is there for the checks: a reader
// tells data from a record by the letter alone.
type token struct {
	kind   kind
	letter uint8
	offset uint8
}

type kind uint8

const (
	nothing kind = iota
	data
	record
	hello
	fin
)

func dataAt(offset uint8) token { return token{data, text[offset], offset} }

// A pipe is one direction of the TCP connection. The first arrived tokens are in
// the reader's receive buffer, and the rest in the writer's send buffer.
type pipe struct {
	queue        [5]token
	len, arrived uint8
	finSent      bool
}

func (w *world) room(e int) uint8 {
	p := &w.pipes[e]
	return 2*w.window - min(p.len, 2*w.window)
}

func (w *world) push(e int, t token) {
	p := &w.pipes[e]
	p.queue[p.len] = t
	p.len++
	if t.kind == data || t.kind == record {
		w.ends[e].sent++
	}
}

func (w *world) shutdown(e int) {
	if p := &w.pipes[e]; !p.finSent && !w.reset {
		w.push(e, token{kind: fin})
	}
	w.pipes[e].finSent = true
}

// head returns the next token that end e can read, if any.
func (w *world) head(e int) token {
	if p := &w.pipes[1-e]; p.arrived > 0 {
		return p.queue[0]
	}
	return token{}
}

func (w *world) pop(e int) {
	p := &w.pipes[1-e]
	copy(p.queue[:], p.queue[1:])
	p.queue[len(p.queue)-1] = token{}
	p.len--
	p.arrived--
}

// transmit carries one token from end e. Data that meets a closed socket resets the connection.
func (w *world) transmit(e, _ int) outcome {
	p := &w.pipes[e]
	if p.arrived == p.len || p.arrived == w.window {
		return disabled
	}
	if w.ends[1-e].gone() && p.queue[p.arrived].kind != fin {
		w.sendReset()
	} else {
		p.arrived++
	}
	return due
}

// sendReset discards both send buffers. What has arrived can still be read.
func (w *world) sendReset() {
	w.reset = true
	for i := range w.pipes {
		p := &w.pipes[i]
		clear(p.queue[p.arrived:])
		p.len = p.arrived
	}
}

// release closes end e's socket and lanes, as close(2) or the end of the process does.
func (w *world) release(e int, how life, lingerZero bool) {
	if t := w.head(e); lingerZero || t.kind != nothing && t.kind != fin {
		w.sendReset()
	}
	w.shutdown(e)
	for w.head(e).kind != nothing {
		w.pop(e)
	}

	me := &w.ends[e]
	*me = end{life: how, written: me.written, read: me.read, shut: true, ports: me.ports}
	for l := range w.lanes {
		p := &me.ports[l]
		p.phase, p.credit, p.receipt, p.passed = stopped, 0, 0, false
	}
}
