package grpcdirect

import (
	"context"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// watchEvery is the period of the watchdog. A lone caller notices the end of
// its context, and the connection goes unread, for two periods at most.
const watchEvery = time.Millisecond

var (
	// errRetired fails a call of which nothing has been sent, so that it can go elsewhere.
	errRetired = unavailable("the connection is draining")
	errDrained = unavailable("the connection has been drained")
)

// A clientSession is the client's half of a session.
//
// One goroutine at a time has the turn to read. Normally that is a background
// reader, which wakes the callers. A lone caller that calls in quick succession
// saves that wake-up by reading for itself, as the leader. Between its calls
// nobody reads. Meanwhile a watchdog runs. If the turn has not moved for a whole
// period, the watchdog interrupts the leader, if there is one, and the background
// reader takes over.
type clientSession struct {
	session
	client    *ClientConn
	authority string
	peer      peer.Peer
	mayLead   bool          // a Read can be interrupted
	retired   atomic.Bool   // no new calls; stored under the lock
	retiring  chan struct{} // closed when retired is set

	// Guarded by the lock.
	lastID      uint32
	slots       uint32 // calls whose handlers may still be running
	slotGate    gate
	background  bool    // the background reader has the turn
	leader      *stream // or this stream's receiver has
	interrupted bool    // the read deadline is in the past
	turns       uint64  // how often the turn has moved
	watched     uint64  // turns, at the watchdog's last look
	watching    bool
	watchdog    *time.Timer
	loneSince   time.Time // when the background reader last served a lone caller
}

func newClientSession(c *ClientConn, authority string, auth credentials.AuthInfo, mayLead bool) *clientSession {
	return &clientSession{client: c, authority: authority, peer: peer.Peer{AuthInfo: auth}, mayLead: mayLead, retiring: make(chan struct{})}
}

// start runs the session, unless the client has been closed. It takes the lock itself.
func (s *clientSession) start() bool {
	c := s.client
	s.peer.Addr, s.peer.LocalAddr = s.conn.RemoteAddr(), s.conn.LocalAddr()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return false
	}
	c.sessions[s] = struct{}{}
	s.background = true
	go s.readLoop()
	go func() {
		s.writeLoop()
		<-s.gone
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.sessions, s)
	}()
	if p := c.config.keepalive; p.Time > 0 {
		go s.keepAlive(p.Time, p.Timeout, func() bool { return p.PermitWithoutStream || s.openCalls() > 0 })
	}
	if c.config.idleTimeout > 0 {
		go s.reportUse(max(c.config.idleTimeout/4, time.Millisecond))
	}
	return true
}

// reportUse keeps grpc-go, which does not see direct calls, from taking the client for idle.
func (s *clientSession) reportUse(period time.Duration) {
	for last := uint64(0); s.pause(period); {
		s.mu.Lock()
		used := s.calls != last || s.openCalls() > 0
		last = s.calls
		s.mu.Unlock()
		if used {
			(*s.client.touch.Load())()
		}
	}
}

// reserve waits until a call may be opened, and takes a slot for it. It releases the lock meanwhile.
func (s *clientSession) reserve(ctx context.Context) error {
	hasSlot := func() bool { return s.slots < s.remote.MaxStreams }
	ok := s.slotGate.waiting == 0 && hasSlot() || s.await(&s.slotGate, hasSlot, ctx.Done(), s.retiring)
	if ok {
		s.slots++
		if ok = (s.out.isClear() || s.await(&s.out.room, s.out.hasRoom, ctx.Done(), s.retiring)) && !s.retired.Load(); !ok {
			s.releaseSlot()
		}
	}
	switch {
	case ok:
		return nil
	case ctx.Err() != nil:
		return contextStatus(ctx)
	}
	return errRetired
}

func (s *clientSession) releaseSlot() {
	s.slots--
	s.slotGate.signal()
}

// newID returns a stream number that is not in use. The numbers wrap round.
func (s *clientSession) newID() uint32 {
	for s.lastID++; s.lastID == wire.Tunnel || s.streams[s.lastID] != nil; {
		s.lastID++
	}
	return s.lastID
}

// retire promises the server that no more calls will come.
func (s *clientSession) retire() {
	if !s.retired.Swap(true) {
		close(s.retiring)
		s.post(wire.GoAway, 0)
		s.needReader()
	}
}

func (s *clientSession) streamClosed(st *stream) {
	if st == s.leader && st.client.abandoned {
		s.interrupt()
	}
	if st == &s.tunnel {
		s.retire()
	}
	if len(s.streams) == 0 {
		s.fail(errDrained)
	}
}

func (s *clientSession) handle(h wire.Header, payload []byte) (err error) {
	if h.Type == wire.Release || h.Type == wire.End && h.Flags&wire.Released != 0 {
		if s.slots == 0 {
			return unexpected(h)
		}
		s.releaseSlot()
	}
	switch h.Type {
	case wire.Release:
		return nil
	case wire.GoAway:
		s.retire()
		return nil
	case wire.Headers, wire.End:
	default:
		return unexpected(h)
	}
	st := s.find(h.Stream)
	if st == nil {
		return nil
	}
	cs := st.client
	if cs == nil || h.Type == wire.Headers && st.started {
		return unexpected(h)
	}
	if h.Type == wire.Headers {
		st.started, cs.headerSize = true, len(payload)
		cs.header, err = wire.ParseMetadata(payload, s.limits.maxFields)
		cs.headerGate.signal()
		return err
	}
	end, err := wire.ParseStatus(payload, s.limits.maxFields)
	if err != nil {
		return err
	}
	if end.Code == 0 && st.partial != nil {
		return errors.New("a call succeeded in the middle of a message")
	}
	cs.ended, cs.trailer, cs.trailerSize = true, end.Trailer, len(payload)
	st.close(statusError(end))
	return nil
}

// statusError returns io.EOF for success.
func statusError(end wire.Status) error {
	if end.Code == 0 {
		return io.EOF
	}
	if details := end.Trailer[detailsKey]; len(details) == 1 {
		if full := new(spb.Status); proto.Unmarshal([]byte(details[0]), full) == nil {
			if uint32(full.GetCode()) != end.Code {
				return status.Errorf(codes.Internal, "%s mismatch: the status has code %d, and its details have %d", detailsKey, end.Code, full.GetCode())
			}
			return status.ErrorProto(full)
		}
	}
	return status.Error(codes.Code(end.Code), end.Message)
}

// isLone reports whether nobody but one call's receiver waits for input.
func (s *clientSession) isLone() bool {
	return s.mayLead && s.openCalls() <= 1 && s.blocked == 0 && !s.retired.Load()
}

func (s *clientSession) needReader() {
	if !s.background && s.leader == nil && s.err == nil {
		s.background = true
		go s.readLoop()
	}
}

func (s *clientSession) awaitInput(ctx context.Context, st *stream) bool {
	if st == &s.tunnel { // grpc-go always waits; its writes and the watchdog see to a reader
		return st.sleep(ctx)
	}
	if s.background || s.leader != nil || !s.isLone() {
		s.needReader()
		return st.sleep(ctx)
	}
	s.lead(st)
	return ctx.Err() == nil
}

// lead reads until st has input, or leaves that to the background reader.
func (s *clientSession) lead(st *stream) {
	s.leader = st
	s.turns++
	for s.err == nil && !s.interrupted {
		h, ok := s.in.peek()
		if ok && isLarge(h) || !ok && st.hasInput() {
			break // a large frame's Read cannot be resumed if it is interrupted
		}
		if ok {
			s.failReading(s.step(h))
		} else if err := s.fill(); !s.interrupted || !errors.Is(err, os.ErrDeadlineExceeded) {
			s.failReading(err)
		}
	}
	s.leader = nil
	s.turns++
	_, unread := s.in.peek()
	if s.interrupted {
		_ = s.conn.SetReadDeadline(time.Time{}) // fails only once closed
	}
	if s.interrupted || unread || !s.isLone() || st.closed && s.openCalls() > 0 {
		s.needReader()
	}
	s.interrupted = false
}

func (s *clientSession) interrupt() {
	if !s.interrupted {
		s.interrupted = true
		_ = s.conn.SetReadDeadline(time.Unix(1, 0)) // fails only once closed
	}
}

// readLoop is the background reader. It takes the lock itself.
func (s *clientSession) readLoop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for served := false; s.err == nil; {
		if h, ok := s.in.peek(); ok {
			st := s.find(h.Stream)
			awaited := st != nil && st.sleeping && st.client != nil
			s.failReading(s.step(h))
			// A large frame releases the lock, after which st may belong to another call.
			served = served || awaited && !isLarge(h) && !st.sleeping && (!st.closed || s.openCalls() == 0)
			continue
		}
		if served && s.isLone() && s.stepsAside() {
			return
		}
		if served = false; s.waking > 1 {
			s.awake.Wait()
		}
		s.failReading(s.fill())
	}
}

// stepsAside gives up the background reader's turn, if the lone caller that
// it has just woken has been calling often enough to pay for the watchdog.
func (s *clientSession) stepsAside() bool {
	for _, st := range s.streams {
		if st.sleeping && st.client != nil {
			return false
		}
	}
	last := s.loneSince
	if s.loneSince = time.Now(); s.loneSince.Sub(last) > watchEvery/2 {
		return false
	}
	s.background = false
	s.turns++
	if s.watchdog == nil {
		s.watchdog = time.AfterFunc(watchEvery, s.watch)
	} else if !s.watching {
		s.watchdog.Reset(watchEvery)
	}
	s.watching = true
	return true
}

// watch is the watchdog. It takes the lock itself.
func (s *clientSession) watch() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.turns == s.watched {
		if s.leader != nil {
			s.interrupt()
		}
		s.needReader()
	}
	s.watched = s.turns
	if s.watching = !s.background && s.err == nil; s.watching {
		s.watchdog.Reset(watchEvery)
	}
}
