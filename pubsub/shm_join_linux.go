package pubsub

import (
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/meet"
	"github.com/ringlane/ringlane/pubsub/internal/shmlog"
)

// This file is how a subscriber on "shm" gets its publishers' logs, and learns of their ends.

const (
	// offerTimeout is how long Listen waits for running publishers to answer. One that is
	// stopped joins when it continues.
	offerTimeout = 2 * time.Second
	// orderTimeout is how long one publisher's offer may delay the next one's. They are
	// taken in order, so that a restarted publisher comes after its earlier run.
	orderTimeout = 100 * time.Millisecond
	// retryDelay is the wait before publishers are sought again, after one was turned away.
	retryDelay = 250 * time.Millisecond
)

// formerLog is what is remembered of a log that has ended.
type formerLog struct{ id, name, born uint64 }

func startLogReader(address string, cfg *SubscriberConfig, topics []string) (*Subscriber, error) {
	s, err := newSubscriber(cfg, topics)
	if err != nil {
		return nil, err
	}
	r := &logReader{Subscriber: s, birth: shmlog.Now(), conns: map[*net.UnixConn]bool{}}
	s.logs, s.addr = r, shmAddr(address)
	if err := r.waiter.open(r); err != nil {
		return nil, shmError("listen", address, err)
	}
	role := meet.Subscriber
	if s.cfg.Lossless {
		role = meet.Lossless
	}
	if r.place, err = meet.Open(address, role); err != nil {
		r.waiter.close()
		return nil, shmError("listen", address, err)
	}
	s.workers.Go(func() {
		acceptAll(r.place, s.done, func(c *net.UnixConn) { _ = r.await(orderTimeout, r.attach(shmlog.NewConn(c))) })
	})
	outcomes, err := r.seek()
	if err == nil {
		err = r.watch.open()
	}
	if err == nil {
		err = r.await(offerTimeout, outcomes...)
	}
	if err != nil {
		return nil, errors.Join(shmError("listen", address, err), s.Close())
	}
	s.workers.Go(r.runTimer)
	s.workers.Go(r.watchSilence)
	return s, nil
}

// seek asks every publisher for its log. Those that are followed already make an offer
// too, which is declined.
func (r *logReader) seek() (outcomes []<-chan error, err error) {
	err = r.place.Visit(meet.Publisher, func(c *net.UnixConn) error {
		conn := shmlog.NewConn(c)
		_ = conn.SendHello(shmlog.Hello{Lossless: r.cfg.Lossless, Replay: r.cfg.Replay, Born: r.birth}) // if this fails, no offer comes
		outcomes = append(outcomes, r.attach(conn))
		return nil
	})
	return outcomes, err
}

// await waits for a limited time for outcomes of attach, and returns the first error.
func (r *logReader) await(limit time.Duration, outcomes ...<-chan error) error {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for _, outcome := range outcomes {
		select {
		case err := <-outcome:
			if err != nil {
				return err
			}
		case <-timer.C:
			return nil
		}
	}
	return nil
}

// attach takes a connection's offer in the background, and then follows the connection
// until it ends. The outcome is an error only if this process lacks a resource.
func (r *logReader) attach(conn shmlog.Conn) <-chan error {
	outcome := make(chan error, 1)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed.Load() || len(r.conns)-len(r.streams) >= maxSubscribers {
		conn.Close()
		r.retry()
		outcome <- nil
		return outcome
	}
	r.conns[conn.UnixConn] = true
	r.workers.Go(func() {
		st, err := r.admit(conn)
		if outcome <- err; st != nil {
			conn.Serve(func() { r.woken(st) })
			st.ended.Store(true)
			r.notify()
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.conns, conn.UnixConn)
		conn.Close()
		if st != nil && st.log != nil && !st.log.Ended() {
			r.sweep = true
			signal(r.wakeTimer)
		}
	})
	return outcome
}

// admit waits for an offer, and returns its stream, or nil if it is declined.
func (r *logReader) admit(conn shmlog.Conn) (*logStream, error) {
	offer, log, err := conn.ReceiveOffer()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err == io.EOF: // the publisher has closed, or lacks a resource
		r.retry()
		return nil, nil
	case r.stats.countShm(err):
		return nil, nil
	case err != nil:
		r.stats.Refused++
		r.retry()
		return nil, err
	}
	known := slices.ContainsFunc(r.streams, func(st *logStream) bool { return st.id == offer.Publisher }) ||
		slices.ContainsFunc(r.former, func(f formerLog) bool { return f.id == offer.Publisher })
	if full := len(r.streams) >= r.cfg.MaxPublishers; known || full || r.closed.Load() {
		if log.Close(); full && !known {
			r.stats.Refused++
			r.crowded = true
		}
		return nil, nil
	}
	st := &logStream{formerLog: formerLog{offer.Publisher, offer.Name, offer.Born}, conn: conn, log: log, cause: Expired}
	if r.cfg.Lossless && offer.Waits {
		st.cause = Dropped
	}
	r.succeed(st)
	r.streams = append(r.streams, st)
	r.stats.Publishers = len(r.streams)
	log.Accept(r.id)
	r.notify()
	return st, nil
}

// succeed finds the earlier runs of a new stream's publisher. The caller holds r.mu.
func (r *logReader) succeed(st *logStream) {
	earlier := func(f formerLog) bool { return st.name != 0 && f.name == st.name && f.born <= st.born }
	st.restarted = slices.ContainsFunc(r.former, earlier)
	for _, old := range r.streams {
		if earlier(old.formerLog) {
			old.replaced.Store(true)
			st.restarted, st.after = true, append(st.after, logEnd{old, old.log.Tail()})
		}
	}
	if st.restarted {
		r.stats.Restarts++
	}
}

// woken handles a wake-up from a stream's publisher.
func (r *logReader) woken(st *logStream) {
	signal(r.wakeReceiver)
	r.mu.Lock()
	defer r.mu.Unlock()
	if st.log != nil {
		st.log.NoteProgress(r.received.Load())
	}
}

// notify makes Receive look at the list of streams again.
func (r *logReader) notify() {
	r.changed.Store(true)
	signal(r.wakeReceiver)
}

// retry makes the timer seek publishers again. The caller holds r.mu.
func (r *logReader) retry() {
	r.reseek = true
	signal(r.wakeTimer)
}

// retire releases a stream. Only Receive calls it.
func (r *logReader) retire(st *logStream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !st.log.Ended() {
		r.sweep = true
		signal(r.wakeTimer)
	}
	st.log.Close()
	st.conn.Close()
	st.log, st.after = nil, nil
	r.streams = slices.DeleteFunc(r.streams, func(other *logStream) bool { return other == st })
	r.stats.Publishers = len(r.streams)
	if len(r.former) == maxFormer {
		r.former = slices.Delete(r.former, 0, 1)
	}
	r.former = append(r.former, st.formerLog)
	if r.changed.Store(true); r.crowded {
		r.crowded = false
		r.retry()
	}
}

func (r *logReader) runTimer() {
	var chores <-chan time.Time
	for {
		select {
		case <-r.done:
			return
		case <-r.wakeTimer:
			if chores == nil {
				chores = time.After(retryDelay)
			}
		case <-chores:
			r.mu.Lock()
			reseek, sweep := r.reseek, r.sweep
			r.reseek, r.sweep, chores = false, false, nil
			if r.mu.Unlock(); sweep {
				r.place.Sweep()
			}
			if reseek {
				r.seekAgain()
			}
		}
	}
}

func (r *logReader) seekAgain() {
	if _, err := r.seek(); err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.retry()
	}
}

func (r *logReader) watchSilence() {
	for open := true; open; {
		open = r.watch.sleep(r.checkSilence())
	}
}

// checkSilence notices publishers whose processes have stopped running, and returns when to
// look again. That is about once in a Timeout, so that an idle subscriber seldom wakes.
func (r *logReader) checkSilence() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	now, timeout := r.age(), r.cfg.Timeout
	next := now + timeout
	for _, st := range r.streams {
		beat := st.log.LastBeat()
		switch sign := beat + st.log.Tail(); {
		case sign != st.sign:
			// The beat's time is only a hint: the publisher may be in another time namespace.
			// Unlike shmlog.Now, the sum takes no system call.
			since := min(max(time.Duration(r.birth+uint64(now)-beat), 0), timeout*3/4)
			st.sign, st.strikes, st.deadline = sign, 0, now+timeout-since
		case now < st.deadline:
		case st.strikes == 0: // both processes may have been paused, so it gets a little longer
			st.strikes, st.deadline = 1, now+timeout/8
		default:
			if st.strikes == 1 && !st.ended.Load() {
				st.silent.Store(true)
				r.notify()
			}
			st.strikes, st.deadline = 2, now+timeout
		}
		next = min(next, st.deadline)
	}
	return max(next-now, time.Millisecond)
}

func (r *logReader) close() {
	r.notify()
	r.place.Withdraw()
	r.watch.close()
	for !r.receiving.CompareAndSwap(0, 1) { // a pending Receive is on its way out, and no later one gets in
		time.Sleep(100 * time.Microsecond)
	}
	r.mu.Lock()
	for _, st := range r.streams {
		st.log.Close()
		st.log = nil
	}
	r.streams, r.active, r.current, r.former, r.stats.Publishers = nil, nil, nil, nil, 0
	for c := range r.conns {
		c.Close()
	}
	r.mu.Unlock()
	r.workers.Wait()
	r.place.Close()
	r.waiter.close()
	r.buffer = shmlog.Buffer{}
}
