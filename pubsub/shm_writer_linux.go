package pubsub

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/meet"
	"github.com/ringlane/ringlane/pubsub/internal/shmlog"
)

const (
	// helloTimeout is how long a connection may stay without asking for the log.
	helloTimeout = 10 * time.Second
	// maxTails bounds logWriter.tails.
	maxTails = 64
)

// logWriter is a publisher on "shm". Publish writes each message into the log, and that
// is all, unless a subscriber is asleep or a lossless one is a whole log behind.
type logWriter struct {
	*Publisher
	place *meet.Place
	birth uint64 // on shmlog's clock
	loan  loan

	// Publisher.mu guards these.
	ring    *shmlog.Writer // but see loan
	readers []*follower
	conns   map[*net.UnixConn]bool // all of them, including those that have not asked yet
	sweep   bool                   // a subscriber has died
	tails   []pastTail             // at the latest heartbeats, oldest first; never empty
}

// pastTail is where the log ended at a time on shmlog's clock.
type pastTail struct {
	shmlog.Mark
	time uint64
}

// follower is a subscriber that has been offered the log.
type follower struct {
	member
	conn   shmlog.Conn
	slot   *shmlog.Slot
	polled uint64 // its progress at a stall's last poll
}

func shmAddr(address string) net.Addr { return &net.UnixAddr{Net: "shm", Name: address} }

func shmError(op, address string, err error) error {
	return fmt.Errorf("pubsub: %w", &net.OpError{Op: op, Net: "shm", Addr: shmAddr(address), Err: err})
}

func startLogWriter(address string, cfg *PublisherConfig) (*Publisher, error) {
	p, err := newPublisher(cfg)
	if err != nil {
		return nil, err
	}
	w := &logWriter{Publisher: p, birth: shmlog.Now(), conns: map[*net.UnixConn]bool{}}
	p.log, p.addr, w.tails = w, shmAddr(address), append(make([]pastTail, 0, maxTails), pastTail{time: w.birth})
	if w.ring, err = shmlog.Create(p.cfg.History); err != nil {
		return nil, shmError("dial", address, err)
	}
	if w.place, err = meet.Open(address, meet.Publisher); err != nil {
		w.ring.Close()
		return nil, shmError("dial", address, err)
	}
	p.workers.Go(func() { acceptAll(w.place, p.done, w.greet) })
	p.workers.Go(w.runHeartbeat)
	// The subscribers that are there already have the log in their sockets when Dial
	// returns. So they get every message, even if this process exits at once.
	for _, role := range []meet.Role{meet.Subscriber, meet.Lossless} {
		err := w.place.Visit(role, func(c *net.UnixConn) error {
			p.mu.Lock()
			defer p.mu.Unlock()
			return w.offer(shmlog.NewConn(c), shmlog.Hello{Lossless: role == meet.Lossless})
		})
		if err != nil {
			return nil, errors.Join(shmError("dial", address, err), p.Close())
		}
	}
	return p, nil
}

// acceptAll passes each connection to handle, until the place is withdrawn.
func acceptAll(place *meet.Place, done <-chan struct{}, handle func(*net.UnixConn)) {
	for {
		c, err := place.AcceptUnix()
		if err == nil {
			handle(c)
			continue
		}
		select { // out of descriptors, or closing
		case <-done:
			return
		case <-time.After(50 * time.Millisecond):
		}
	}
}

// greet waits in the background for a new connection's request.
func (w *logWriter) greet(c *net.UnixConn) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.admit(c) {
		return
	}
	w.workers.Go(func() {
		conn := shmlog.NewConn(c)
		_ = c.SetReadDeadline(time.Now().Add(helloTimeout)) // fails only if the read does too
		hello, err := conn.ReceiveHello()
		_ = c.SetReadDeadline(time.Time{})
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.conns, c)
		if err != nil {
			w.stats.countShm(err)
			c.Close()
		} else if w.offer(conn, hello) != nil {
			w.stats.Refused++ // the subscriber asks again
		}
	})
}

// countShm counts a peer's malformed handshake, and reports whether err is about one.
func (r *Rejects) countShm(err error) bool {
	switch {
	case errors.Is(err, shmlog.ErrUnsupported):
		r.Unsupported++
	case errors.Is(err, shmlog.ErrCorrupt):
		r.Corrupt++
	default:
		return false
	}
	return true
}

// admit records a connection, or else closes it and returns false.
func (w *logWriter) admit(c *net.UnixConn) bool {
	if full := len(w.conns) >= maxSubscribers; full || w.closed {
		if c.Close(); full {
			w.stats.Refused++
		}
		return false
	}
	w.conns[c] = true
	return true
}

// offer hands the log to a subscriber, or closes its connection. The caller holds w.mu, so
// nothing is published between the choice of a start and the subscriber's protection.
func (w *logWriter) offer(conn shmlog.Conn, hello shmlog.Hello) error {
	if !w.admit(conn.UnixConn) {
		return nil
	}
	w.reclaim()
	o := shmlog.Offer{Waits: w.cfg.MaxStall > 0, Publisher: w.id, Name: w.name, Born: w.birth}
	switch {
	case hello.Born < w.birth: // it wants all of our stream, and is told of what has expired
	case hello.Replay:
		o.Start = w.ring.Oldest()
	case time.Duration(shmlog.Now()-hello.Born) >= offerTimeout: // its Listen has returned without us
		o.Start = w.tailBefore(hello.Born)
	default:
		o.Start = w.ring.Tail()
	}
	slot, err := w.ring.Offer(conn, o)
	if err != nil {
		delete(w.conns, conn.UnixConn)
		if conn.Close(); errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
			return nil // it has gone meanwhile
		}
		return err
	}
	f := &follower{member: member{addr: w.addr, lossless: hello.Lossless}, conn: conn, slot: slot}
	w.readers, w.roster.members = append(w.readers, f), append(w.roster.members, &f.member)
	w.ring.SetReaders(len(w.readers))
	w.workers.Go(func() { w.serve(f) })
	return nil
}

// tailBefore returns the last tail that is known from before a time, or else the oldest known.
func (w *logWriter) tailBefore(t uint64) shmlog.Mark {
	i := len(w.tails) - 1
	for i > 0 && w.tails[i].time > t {
		i--
	}
	return w.tails[i].Mark
}

// serve follows a subscriber's connection until it ends.
func (w *logWriter) serve(f *follower) {
	joined := false
	f.conn.Serve(func() {
		if !joined {
			joined = true
			w.mu.Lock()
			defer w.mu.Unlock()
			f.id = f.slot.Subscriber()
			w.roster.welcome(&f.member)
		}
		signal(w.roster.unblocked)
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	if joined && !f.slot.Left() && !w.closed {
		if w.readSlots(); w.cfg.MaxStall > 0 && f.protected() {
			w.drop(&f.member)
		}
		w.sweep = true
	}
	w.readers = slices.DeleteFunc(w.readers, func(other *follower) bool { return other == f })
	w.roster.remove(&f.member)
	w.ring.SetReaders(len(w.readers))
	delete(w.conns, f.conn.UnixConn)
	f.conn.Close()
	f.slot.Close()
}

// publish writes a message of up to size bytes: data, or what fill builds if it is not nil.
func (w *logWriter) publish(topic string, size int, data []byte, fill func([]byte) (int, error)) (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reclaim()
	record := shmlog.RecordSize(len(topic), size)
	if w.err != nil || w.exclusive || w.cfg.Rate > 0 || !w.ring.Fits(record) {
		if err := w.prepare(record, size); err != nil {
			return err
		}
	}
	if b := w.ring.Reserve(topic, size); fill == nil {
		copy(b, data)
	} else if size, err = callFill(fill, b); err != nil {
		return err
	}
	w.ring.Commit(size)
	w.stats.Messages++
	if w.cfg.Rate > 0 {
		w.pace.take(shmlog.RecordSize(len(topic), size))
	}
	if w.ring.Rung() {
		w.wakeSleepers()
	}
	if w.cfg.Rate == 0 && fill == nil && size <= maxQuick {
		w.lend()
	}
	return nil
}

// prepare waits for the caller's turn, for the rate and for room for a record.
func (w *logWriter) prepare(record, size int) error {
	for w.err == nil && w.exclusive {
		w.changed.Wait()
	}
	if w.reclaim(); w.err != nil {
		return w.err
	}
	if record > w.ring.Capacity() {
		return fmt.Errorf("pubsub: %w: a message of %d bytes takes %d in a log of %d (raise History)",
			syscall.EMSGSIZE, size, record, w.ring.Capacity())
	}
	w.exclusive = true
	defer w.endExclusive()
	if w.cfg.Rate > 0 {
		w.awaitPace()
	}
	for w.err == nil && !w.ring.Fits(record) {
		if need := w.ring.Survivor(record).Position; w.cfg.MaxStall > 0 && need > w.ring.Oldest().Position {
			if w.readSlots(); w.needed(need) {
				w.awaitReaders(need)
				continue
			}
		}
		if err := w.ring.MakeRoom(record); err != nil {
			return fmt.Errorf("pubsub: %w", err)
		}
		if w.ring.Rung() {
			w.wakeSleepers()
		}
	}
	return w.err
}

// awaitReaders stalls until the lossless subscribers have read up to a position. It sleeps
// and wakes as seldom for many of them as for one.
func (w *logWriter) awaitReaders(need uint64) {
	// To be woken for each step of the log would cost more than the step. If the
	// subscriber takes long to get this far, the next poll finds the room before then.
	tail := w.ring.Tail().Position
	wakeAt := min(need+uint64(w.ring.Capacity()/8), tail)
	first := true
	w.stall(need, tail, lastPoll, func() {
		for _, f := range w.readers {
			if !first && f.protected() && f.position < need && f.progress == f.polled {
				f.conn.Wake() // it seems stuck, and this makes it note its progress in other logs
			}
			f.polled = f.progress
		}
		first = false
		// Only the slowest is asked for a wake-up. It may have moved on before it saw that.
		for f := w.slowest(need); f != nil; f = w.slowest(need) {
			f.slot.WakeAt(wakeAt)
			if w.readSlots(); f.position < need {
				break
			}
		}
	}, w.closing)
}

// slowest returns the lossless subscriber that is furthest behind a position, if any is.
func (w *logWriter) slowest(position uint64) (last *follower) {
	for _, f := range w.readers {
		if f.protected() && f.position < position {
			last, position = f, f.position
		}
	}
	return last
}

// readSlots brings the roster up to date.
func (w *logWriter) readSlots() {
	w.reclaim()
	for _, f := range w.readers {
		at, progress := f.slot.Progress()
		f.note(at.Position, at.Sequence, progress, w.ring.Oldest().Position)
	}
}

func (w *logWriter) wakeSleepers() {
	for _, f := range w.readers {
		if f.slot.NeedsWake() {
			f.conn.Wake()
		}
	}
}

func (w *logWriter) runHeartbeat() {
	ticker := time.NewTicker(w.cfg.Heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-w.done:
			return
		}
		if w.ring.Beat(); !w.mu.TryLock() { // PublishFunc may hold it for long
			continue
		}
		w.reclaim()
		if tail := w.ring.Tail(); tail != w.tails[len(w.tails)-1].Mark {
			if len(w.tails) == maxTails {
				w.tails = slices.Delete(w.tails, 0, 1)
			}
			w.tails = append(w.tails, pastTail{tail, shmlog.Now()})
			w.wakeSleepers() // a subscriber may have silenced the bell
		}
		sweep := w.sweep
		w.sweep = false
		if w.mu.Unlock(); sweep {
			w.place.Sweep()
		}
	}
}

func (w *logWriter) close() {
	close(w.done)
	w.place.Withdraw()
	w.mu.Lock()
	for w.exclusive {
		w.changed.Wait()
	}
	w.ring.End()
	for c := range w.conns {
		c.Close()
	}
	w.mu.Unlock()
	w.workers.Wait()
	w.place.Close()
	w.ring.Close()
}
