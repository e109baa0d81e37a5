package grpcdirect

import (
	"sync"
	"time"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

const (
	// maxIdleWorkers is how many goroutines a session keeps for its next calls.
	maxIdleWorkers = 16
	// A method is quick while its calls take less than quickCall. One of every timeEvery is timed.
	quickCall = 50 * time.Microsecond
	timeEvery = 7
)

// workers are the goroutines that read a session and run its handlers.
//
// One worker at a time has the turn to read. For a unary call it gives up the
// turn, runs the handler, and takes the turn again if it is still free. It queues
// streaming calls for other workers. It also queues the calls of a slow method
// while more input waits, so that they spread over the processors at once.
//
// A handler that blocks delays nothing, because a worker has always been woken
// for each queued call, and one more while the turn is free. That one usually
// has not even been scheduled when the turn is taken again, and so it stands by for many calls.
type workers struct {
	reading     bool
	opened      *serverStream // read, and not yet started or queued
	first, last *serverStream // the queue
	queued      int
	woken       int // workers that are runnable and have yet to look for work
	idle        int // workers that wait for wakeUp
	wakeUp      sync.Cond
}

// startWorkers takes the lock itself.
func (s *serverSession) startWorkers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wakeUp.L = &s.mu
	s.wakeWorkers()
}

// wakeWorkers makes sure that a worker is on its way to each piece of work.
func (s *serverSession) wakeWorkers() {
	need := s.queued
	if !s.reading && s.err == nil {
		need++
	}
	for ; s.woken < need; s.woken++ {
		if s.idle > 0 && s.err == nil {
			s.idle--
			s.wakeUp.Signal()
		} else {
			s.server.handlers.Go(s.work)
		}
	}
}

// work is a worker's life. It takes the lock itself.
func (s *serverSession) work() {
	s.mu.Lock()
	s.woken--
	s.flushSoon() // a worker that is stuck in a handler may have left replies in the queue
	for {
		var st *serverStream
		switch {
		case s.first != nil:
			st, s.first = s.first, s.first.nextCall
			st.nextCall = nil
			s.queued--
		case s.err != nil, s.reading && s.idle >= maxIdleWorkers:
			s.mu.Unlock()
			return
		case s.reading:
			s.idle++
			s.wakeUp.Wait()
			if s.err == nil { // otherwise the counts no longer matter
				s.woken--
			}
			if !s.reading {
				s.flushNow()
			}
			continue
		default:
			s.reading = true
			st = s.readCalls()
			s.reading = false
			s.wakeWorkers()
		}
		if st != nil {
			s.mu.Unlock()
			st.run()
			s.mu.Lock()
		}
	}
}

// readCalls reads until it has a call to run itself, or the session has ended.
func (s *serverSession) readCalls() *serverStream {
	for {
		h, ok := s.in.peek()
		// A call starts once the request that came with it is in its inbox.
		if st := s.opened; st != nil && (!ok || h.Stream != st.id || h.Type != wire.Message || st.started || s.err != nil) {
			s.opened = nil
			if m := st.info.method; m != nil && m.unary != nil && st.recvErr != nil && (!ok || m.quick.Load()) {
				st.take(st.ctx) // does not wait
				return st
			}
			s.enqueue(st)
		}
		switch {
		case s.err != nil:
			return nil
		case ok:
			if isLarge(h) {
				s.flushSoon()
			}
			s.failReading(s.step(h))
		default:
			s.flushNow()
			s.failReading(s.fill())
		}
	}
}

func (s *serverSession) enqueue(st *serverStream) {
	if st.timed = true; s.first == nil {
		s.first = st
	} else {
		s.last.nextCall = st
	}
	s.last = st
	s.queued++
	if s.err == nil { // otherwise this worker is about to be free
		s.wakeWorkers()
	}
}

// flushReply follows the end of a call on a worker. If the turn is free and
// more calls have been read, their replies may join this one: whoever reads next flushes.
func (s *serverSession) flushReply() {
	if !s.reading {
		if _, more := s.in.peek(); more && s.out.calls+1 < batchCalls {
			s.out.calls++
			return
		}
	}
	s.flushCall(!s.reading || s.slots == 0)
}
