//go:build linux

package device

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// Asynchronous event types (enum ib_event_type).
const (
	eventCQError        = 0
	eventQPFatal        = 1
	eventQPRequestError = 2
	eventQPAccessError  = 3
	eventEstablished    = 4
	eventDeviceFatal    = 8
	eventPortActive     = 9
	eventPortError      = 10
	eventSRQLimit       = 15
	eventLastWQE        = 16
	eventGIDChange      = 18
)

// An event waits to be read.
type event struct {
	data     []byte
	reported *uint32 // its object's count of events read; also identifies that object
	child    *cmID   // for a connection request, the new id
}

// A queue holds events until they are read, so that destroying an object can
// take its events back. The reader sleeps on a pipe, which holds a byte
// whenever it should come and ask.
type queue struct {
	dev    *device
	events []event
	pipe   []int // the writing end, once a reader has asked for one
	rung   bool  // a byte is in the pipe, or its reader is on the way
	ended  bool  // no more events will come
}

func (q *queue) serve(c *call) error {
	switch c.Op {
	case wire.Readiness:
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
			return err
		}
		q.closePipe()
		c.attach, q.pipe, q.rung = ends[0], ends[1:], false
		q.ring()
		return nil
	case wire.ReadEvent:
		_, err := q.pop(c)
		return err
	}
	return refuse(unix.ENOTTY, "not a call for an event queue")
}

func (q *queue) pop(c *call) (event, error) {
	q.rung = false
	defer q.ring()
	switch {
	case len(q.events) == 0 && q.ended:
		return event{}, unix.EIO
	case len(q.events) == 0:
		return event{}, unix.EAGAIN
	case len(c.out[0]) < len(q.events[0].data):
		return event{}, refuse(unix.EINVAL, "buffer shorter than an event")
	}
	e := q.events[0]
	q.events = q.events[1:]
	c.value = uint64(copy(c.out[0], e.data))
	if e.reported != nil {
		*e.reported++
	}
	q.dev.counts.EventReads++
	return e, nil
}

func (q *queue) push(e event) {
	if !q.ended {
		q.events = append(q.events, e)
		q.ring()
	}
}

func (q *queue) pushAsync(element uint64, kind uint32, reported *uint32) {
	q.push(event{data: abi.Bytes(&abi.AsyncEventDesc{Element: element, EventType: kind}), reported: reported})
}

func (q *queue) ring() {
	if q.pipe != nil && !q.rung && (len(q.events) > 0 || q.ended) {
		q.rung = true
		_, _ = unix.Write(q.pipe[0], []byte{0}) // fails only if the reader has gone
	}
}

// withdraw removes and returns the unread events of one object.
func (q *queue) withdraw(reported *uint32) (taken []event) {
	q.events = slices.DeleteFunc(q.events, func(e event) bool {
		if e.reported == reported {
			taken = append(taken, e)
		}
		return e.reported == reported
	})
	return taken
}

// end makes reads fail once the events so far have been read.
func (q *queue) end() {
	q.ended = true
	q.ring()
}

func (q *queue) close() {
	q.ended, q.events = true, nil
	q.closePipe()
}

func (q *queue) closePipe() {
	if q.pipe != nil {
		unix.Close(q.pipe[0])
		q.pipe = nil
	}
}

// A completionChannel is a queue of CQ events.
type completionChannel struct{ queue }

func (ch *completionChannel) close() {
	ch.dev.counts.Live.CompletionChannels--
	ch.queue.close()
}
