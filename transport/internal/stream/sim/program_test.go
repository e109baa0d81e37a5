package sim

import (
	"time"

	"github.com/ringlane/ringlane/transport/internal/stream"
)

// An end is one process: a stream, a goroutine that writes, and one that reads.
type end struct {
	w      *world
	peer   *end
	name   string
	socket *socket
	stream *stream.Stream
	lane   *stream.Lane // the newest, with its driver
	driver *driver

	total       int           // bytes to write
	writesFirst bool          // it reads only once it has written them all
	abrupt      bool          // it may finish at any moment
	idle        time.Duration // that the reader has left to spend on long pauses

	offered, written int  // bytes passed to calls, and those that calls have taken
	read, seen       int  // bytes consumed, and those consumed or peeked
	readInTime       int  // bytes consumed before Close or the exit
	sawPastFinal     bool // it got bytes on shm that raced with the end of the lane, and so come twice
	toldOfReset      bool
	writeCutShort    bool // the last write has not returned, or was interrupted

	shut, closed, exited, aborted         bool
	readerDone, writerDone, closeReturned bool
}

func newEnd(w *world, i int) *end {
	e := &end{w: w, name: string(rune('A' + i)), abrupt: w.oneIn(3), idle: 3 * time.Second}
	e.total = w.rand.IntN(pick(w, 4, w.ring, 6*w.ring))
	// TCP would take this much with no reader. The margin is for resume records.
	e.writesFirst = e.total < 2*w.buffer-128 && w.oneIn(3)
	e.socket = &socket{w: w, end: e}
	e.stream = stream.New(e.socket, w.ring/pick(w, 1, 2, 2), nil)
	return e
}

func (e *end) logf(format string, args ...any) { e.w.logf(e.name+" "+format, args...) }

func (e *end) gone() bool { return e.closed || e.exited }

// letter returns the byte that the end writes at an offset.
func (e *end) letter(offset int) byte {
	x := uint64(offset+1) * 0x9e3779b97f4a7c15 * uint64(2*e.name[0]+1)
	if x = (x ^ x>>29) * 0xbf58476d1ce4e5b9 >> 56; e.w.twoLetters {
		return 0xff * byte(x&1)
	}
	return byte(x)
}

// An ending is a way to finish.
type ending int

const (
	shut ending = iota
	closeIt
	exit
)

func (e *end) start() {
	w := e.w
	w.spawn(e.reader)
	w.spawn(func() {
		e.writer()
		e.writerDone = true
		w.changed.Broadcast()
		switch style := w.rand.IntN(4); {
		case e.abrupt && w.oneIn(2):
		case style == 0 || style == 1 && e.name == "A":
			if style == 0 {
				e.finish(shut)
			}
			if style == 0 || e.peer.shut {
				w.await(e.name+" gets no EOF", func() bool { return e.readerDone })
				break
			}
			fallthrough
		default:
			w.await(e.name+" does not get every byte", func() bool {
				return e.readerDone || e.peer.writerDone && e.read == e.peer.written
			})
		}
		e.finish(pick(w, closeIt, closeIt, closeIt, exit))
	})
}

// finish may be called at any time, and more than once.
func (e *end) finish(how ending) {
	w, s := e.w, e.stream
	var err error
	switch {
	case how == shut && !e.gone():
		e.logf("calls CloseWrite")
		e.shut = true
		if w.unlocked(func() { err = s.CloseWrite() }); err != nil && !e.gone() {
			w.failf("%s: CloseWrite: %v", e.name, err)
		}
		return
	case how == exit:
		e.exit()
	}
	if e.closed || how == shut {
		return
	}
	e.closed = true
	if !e.exited && e.abrupt && w.oneIn(10) {
		e.logf("sets a linger of 0")
		e.aborted = true
		w.unlocked(func() { _ = s.SetLinger(0) })
	}
	e.logf("calls Close") // after an exit, only to clean up
	w.unlocked(func() { err = s.Close() })
	e.logf("Close returns %v", err)
	mayFail := w.bare && (w.doomed || e.peer.gone()) // it has no socket to fall back to
	if e.closeReturned = true; err != nil && !e.exited && !mayFail {
		w.failf("%s: Close: %v", e.name, err)
	}
	if !e.exited && w.oneIn(2) {
		e.exit()
		e.exited, e.socket.released = false, true // what Close has promised must still hold
	}
}

func (e *end) exit() {
	if e.exited {
		return
	}
	e.logf("exits")
	e.w.tally.exits++
	e.socket.drop()
	for _, d := range e.w.drivers {
		if d.end == e && d.broken == nil {
			d.medium.died()
		}
	}
	e.exited = true
}

// pause lets time pass between calls, or during a loan.
func (e *end) pause() {
	w := e.w
	switch long := pick(w, 150*time.Millisecond, 250*time.Millisecond, 1200*time.Millisecond); {
	case w.oneIn(24) && long <= e.idle:
		e.idle -= long
		w.sleep(long)
	case w.oneIn(3):
		w.sleep(w.hop())
	}
}

// deadline returns the deadline for the next call, which is mostly none.
func (e *end) deadline() (t time.Time) {
	if e.w.oneIn(6) {
		return time.Now().Add(e.w.hop())
	}
	return t
}

func (e *end) size(limit int) int {
	return 1 + e.w.rand.IntN(min(limit, pick(e.w, 8, e.w.ring/2, 2*e.w.ring)))
}
