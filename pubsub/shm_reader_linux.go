package pubsub

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/meet"
	"github.com/ringlane/ringlane/pubsub/internal/shmlog"
	"github.com/ringlane/ringlane/pubsub/internal/word"
)

// logReader is a subscriber on "shm". Nothing is buffered in the background: Receive
// copies a batch of records from one log, returns them, and turns to the next log.
type logReader struct {
	*Subscriber
	place   *meet.Place
	birth   uint64      // on shmlog's clock
	watch   kernelTimer // belongs to watchSilence
	changed atomic.Bool // streams has changed, or one of them has ended or fallen silent

	// Subscriber.mu guards these.
	streams []*logStream
	former  []formerLog
	conns   map[*net.UnixConn]bool // all of them, including those that have made no offer yet
	crowded bool                   // a publisher was refused for MaxPublishers
	reseek  bool
	sweep   bool

	// Subscriber.receiving guards these.
	active  []*logStream // a copy of streams
	turn    int          // index in active
	current *logStream   // whose records are in buffer
	buffer  shmlog.Buffer
	waiter  logWaiter
}

// logStream is one run of one publisher.
type logStream struct {
	formerLog
	conn  shmlog.Conn
	cause Cause // of a loss by overwriting
	// log is set to nil, and unmapped, with both Subscriber.mu and Subscriber.receiving
	// held. So either one makes it safe to use.
	log *shmlog.Reader

	ended    atomic.Bool // the publisher has closed or died
	silent   atomic.Bool // Receive has yet to report that it has stopped
	replaced atomic.Bool // a later run has its name

	// These belong to the timer.
	sign     uint64        // changes while the publisher runs
	deadline time.Duration // by when it must have changed
	strikes  int           // deadlines that it has missed in a row

	// These belong to Receive.
	restarted bool     // it has yet to say so
	after     []logEnd // what must be read first
	broken    bool     // it has yet to report that the log is malformed
}

// logEnd is how far an earlier run had got when its successor appeared.
type logEnd struct {
	stream   *logStream
	position uint64
}

// held reports whether an earlier run has messages that come first.
func (st *logStream) held() bool {
	for ; len(st.after) > 0; st.after = st.after[1:] {
		if end := st.after[0]; end.stream.log != nil && end.stream.log.At().Position < end.position && end.stream.log.Ready() {
			return true
		}
	}
	return false
}

func (r *logReader) receive(ctx context.Context, m *Message) error {
	for !r.closed.Load() {
		st := r.current
		if st == nil {
			if err := r.advance(ctx); err != nil {
				return err
			}
			continue
		}
		topic, data, sequence := st.log.Next()
		if topic == nil {
			r.current = nil
			continue
		}
		name, ok := r.names.Repeated(topic)
		if !ok {
			name = r.names.Name(topic)
		}
		if name == "" {
			word.Increment(&r.filtered)
			continue
		}
		m.Topic, m.Data, m.Publisher, m.Sequence, m.From = name, data, st.id, sequence, r.addr
		if st.restarted {
			m.Restarted, st.restarted = true, false
		}
		word.Increment(&r.received)
		return nil
	}
	return errClosed
}

// advance fills the buffer from the next log that has records, or returns a loss, or waits.
func (r *logReader) advance(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if r.changed.Load() {
		r.changed.Store(false)
		r.mu.Lock()
		r.active = append(r.active[:0], r.streams...)
		r.mu.Unlock()
	}
	r.waiter.beforeLook()
	for range r.active {
		if r.turn++; r.turn >= len(r.active) {
			r.turn = 0
		}
		st := r.active[r.turn]
		ended := st.ended.Load() // before Ready, so that no last record is missed
		switch {
		case st.held():
		case st.broken:
			return r.finish(st, Corrupt)
		case st.log.Ready():
			return r.fill(st)
		case ended && (st.log.Ended() || st.replaced.Load()):
			r.retire(st)
			return nil
		case ended:
			return r.finish(st, Silent)
		case st.silent.Load():
			if st.silent.Store(false); !st.replaced.Load() {
				return r.loss(st, st.log.At().Sequence, 0, Silent)
			}
		}
	}
	r.waiter.wait(ctx)
	return nil
}

func (r *logReader) fill(st *logStream) error {
	first := st.log.At().Sequence
	lost, err := st.log.Fill(&r.buffer, func(topic []byte) bool {
		wanted := r.names.Name(topic) != ""
		if !wanted {
			word.Increment(&r.filtered)
		}
		return wanted
	})
	r.current, st.broken = st, err != nil
	r.waiter.filled(st.log)
	if lost > 0 {
		return r.loss(st, first, lost, st.cause)
	}
	return nil
}

// finish retires a stream that did not end in good order, and returns the report of that.
func (r *logReader) finish(st *logStream, cause Cause) error {
	defer r.retire(st)
	return r.loss(st, st.log.At().Sequence, 0, cause)
}

func (r *logReader) loss(st *logStream, first, count uint64, cause Cause) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stats.Lost += count; cause == Corrupt {
		r.stats.Corrupt++
	}
	return &LossError{Publisher: st.id, From: r.addr, First: first, Count: count, Cause: cause}
}

// Ready reports whether advance has something to do. It is a wait.Condition.
func (r *logReader) Ready() bool {
	for _, st := range r.active {
		if st.log.Ready() {
			return true
		}
	}
	return r.changed.Load()
}
