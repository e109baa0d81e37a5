package grpcdirect

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// A clientStream is a direct call at its client. It implements grpc.ClientStream.
// Its methods take the session's lock themselves, unless they say otherwise.
type clientStream struct {
	stream
	callOptions
	clientStreams, serverStreams bool
	retrying                     bool

	s      *clientSession
	ctx    context.Context
	cancel context.CancelFunc // of ctx; nil for a unary call
	stats  statsHandlers
	began  time.Time

	// Guarded by the session's lock.
	header, trailer         metadata.MD
	headerSize, trailerSize int
	headerGate              *gate
	ended                   bool // the server's End has come
	abandoned               bool // the client ended the call first

	sentLast bool        // owned by the sender
	failure  error       // owned by the receiver: what every further RecvMsg returns
	answered atomic.Bool // a message has been received since the last was sent

	headerReported sync.Once
	finishing      sync.Mutex // held while finish fills in the options' results
	finished       bool
}

// invoke makes an attempt at a unary call.
func (cs *clientStream) invoke(request, reply any) error {
	err := cs.exchange(request)
	if err == nil {
		err = cs.receive(reply)
	}
	cs.finish(err)
	return err
}

// exchange sends a unary call and waits for the first of its answer.
func (cs *clientStream) exchange(request any) error {
	opening, err := cs.encodeOpen()
	if err != nil {
		return err
	}
	e, err := cs.codec.marshal(request, cs.sendLimit, false)
	if err != nil {
		return err
	}
	s, size := cs.s, e.size()
	s.mu.Lock()
	if err := cs.open(opening); err != nil {
		s.mu.Unlock()
		return err
	}
	sent := cs.send(cs.ctx, e, wire.Last)
	s.flushCall(s.openCalls() <= 1)
	if cs.stats != nil {
		s.mu.Unlock()
		if cs.reportOpen(); sent {
			cs.stats.sent(cs.ctx, true, request, size)
		}
		s.mu.Lock()
	}
	ok := (sent || cs.closed) && cs.take(cs.ctx)
	s.mu.Unlock()
	if !ok {
		return contextStatus(cs.ctx)
	}
	return nil
}

// start makes an attempt at opening a streaming call.
func (cs *clientStream) start(ctx context.Context, s *clientSession, waited bool) error {
	ctx, cs.cancel = context.WithCancel(context.WithValue(ctx, directKey{}, true))
	cs.begin(ctx, s, waited)
	cs.ctx = peer.NewContext(cs.ctx, new(s.peer))
	opening, err := cs.encodeOpen()
	if err == nil {
		s.mu.Lock()
		err = cs.open(opening)
		s.flushSoon()
		s.mu.Unlock()
	}
	if err != nil {
		cs.finish(err)
		return err
	}
	cs.reportOpen()
	cs.answered.Store(true) // so that the first message goes at once
	stop := context.AfterFunc(s.client.life, func() { cs.finish(errClientClosed) })
	context.AfterFunc(ctx, func() {
		stop()
		cs.finish(contextStatus(ctx))
	})
	return nil
}

func (cs *clientStream) Context() context.Context { return cs.ctx }

func (cs *clientStream) SendMsg(m any) error {
	if cs.sentLast {
		return cs.failSend(status.Error(codes.Internal, "SendMsg called after CloseSend"))
	}
	var flags wire.Flags
	if !cs.clientStreams {
		cs.sentLast, flags = true, wire.Last
	}
	e, err := cs.codec.marshal(m, cs.sendLimit, false)
	if err != nil {
		return cs.failSend(err)
	}
	s, size := cs.s, e.size()
	s.mu.Lock()
	sent := cs.ctx.Err() == nil && cs.send(cs.ctx, e, flags)
	if sent {
		s.flushMessage(&cs.answered)
	} else if !cs.closed {
		cs.abandon(contextStatus(cs.ctx))
	}
	s.mu.Unlock()
	if sent {
		cs.stats.sent(cs.ctx, true, m, size)
	} else if cs.clientStreams {
		return io.EOF // RecvMsg tells why
	}
	return nil
}

func (cs *clientStream) failSend(err error) error {
	cs.finish(err)
	return err
}

func (cs *clientStream) CloseSend() error {
	if cs.sentLast {
		return nil
	}
	cs.sentLast = true
	s := cs.s
	s.mu.Lock()
	defer s.mu.Unlock()
	// After a cancellation the handler must not see a clean end of its input.
	if !cs.closed && cs.ctx.Err() == nil {
		s.put(wire.CloseSend, 0, cs.id, nil)
		s.flushNow()
	}
	return nil
}

func (cs *clientStream) RecvMsg(m any) error {
	if cs.failure != nil {
		return cs.failure
	}
	err := cs.receive(m)
	switch {
	case err != nil:
		cs.failure = err
	case !cs.serverStreams:
		cs.failure = io.EOF
	default:
		if !cs.answered.Load() {
			cs.answered.Store(true)
		}
		return nil
	}
	cs.finish(err)
	return err
}

// receive receives a message. If the server sends only one, it also waits for the status.
func (cs *clientStream) receive(m any) error {
	data, err := cs.next(cs.ctx)
	if err == io.EOF && !cs.serverStreams {
		return status.Error(codes.Internal, "cardinality violation: received no response message from non-server-streaming RPC")
	}
	if err != nil {
		return err
	}
	if err := cs.codec.unmarshal(cs.taken, data, m); err != nil {
		return err
	}
	if cs.stats != nil {
		cs.reportHeader()
		cs.stats.received(cs.ctx, true, m, len(data))
	}
	if cs.serverStreams {
		return nil
	}
	switch _, err := cs.next(cs.ctx); err {
	case io.EOF:
		return nil
	case nil:
		return status.Error(codes.Internal, "cardinality violation: expected <EOF> for non server-streaming RPCs, but received another message")
	default:
		return err
	}
}

func (cs *clientStream) Header() (metadata.MD, error) {
	s := cs.s
	s.mu.Lock()
	if !cs.started {
		if cs.headerGate == nil {
			cs.headerGate = new(gate)
		}
		if !s.await(cs.headerGate, func() bool { return cs.started }, cs.ctx.Done(), cs.whenClosed()) && !cs.started && !cs.closed {
			cs.abandon(contextStatus(cs.ctx))
		}
	}
	md, err := cs.headerCopy(), cs.recvErr
	s.mu.Unlock()
	if md == nil {
		cs.finish(err) // RecvMsg returns the status
	} else if cs.stats != nil {
		cs.reportHeader()
	}
	return md, nil
}

func (cs *clientStream) Trailer() metadata.MD {
	cs.s.mu.Lock()
	defer cs.s.mu.Unlock()
	return cs.trailerCopy()
}

// headerCopy returns nil if no header has come. It is called with the lock held.
func (cs *clientStream) headerCopy() metadata.MD {
	if !cs.started {
		return nil
	}
	md := cs.header.Copy()
	md.Set("content-type", contentType(cs.subtype))
	return md
}

// trailerCopy is called with the lock held. As in HTTP/2, the content type is
// in the trailer if there was no header.
func (cs *clientStream) trailerCopy() metadata.MD {
	md := cs.trailer.Copy()
	if cs.ended && !cs.started {
		md.Set("content-type", contentType(cs.subtype))
	}
	return md
}

func (cs *clientStream) reportHeader() {
	cs.headerReported.Do(func() {
		cs.s.mu.Lock()
		md, size := cs.headerCopy(), cs.headerSize
		cs.s.mu.Unlock()
		if md != nil {
			cs.stats.HandleRPC(cs.ctx, &stats.InHeader{Client: true, Header: md, WireLength: wire.HeaderSize + size})
		}
	})
}

// abandon ends an open call from this side. It is called with the lock held.
func (cs *clientStream) abandon(err error) {
	cs.abandoned = true
	cs.s.post(wire.Cancel, cs.id)
	cs.close(err)
}

// finish ends the call, once, and tells its options and the stats handlers.
// After errRetired the call goes on elsewhere, so only the attempt ends.
func (cs *clientStream) finish(err error) {
	if err == io.EOF {
		err = nil
	}
	s, opened := cs.s, cs.client != nil
	// Success follows the server's End, which has closed the stream. Once the
	// stream is closed its metadata no longer changes, and needs no lock.
	if opened && err != nil {
		s.mu.Lock()
		if !cs.closed {
			cs.abandon(err)
		}
		s.mu.Unlock()
	}
	// A second caller waits here, so that it can read the results when it returns.
	cs.finishing.Lock()
	first := !cs.finished
	if cs.finished = err != errRetired; first && opened {
		cs.fillInOptions()
	}
	cs.finishing.Unlock()
	if !first {
		return
	}
	if cs.stats != nil {
		cs.reportEnd(opened, err)
	}
	for _, option := range cs.options {
		if option, ok := option.(grpc.OnFinishCallOption); ok && err != errRetired {
			option.OnFinish(err)
		}
	}
	if cs.cancel != nil {
		cs.cancel()
	}
}

func (cs *clientStream) reportEnd(opened bool, err error) {
	end := &stats.End{Client: true, BeginTime: cs.began, Error: err}
	if opened {
		cs.reportHeader()
		if cs.ended {
			cs.stats.HandleRPC(cs.ctx, &stats.InTrailer{Client: true, Trailer: cs.trailerCopy(), WireLength: wire.HeaderSize + cs.trailerSize})
		}
		end.Trailer = cs.trailerCopy()
	}
	end.EndTime = time.Now()
	cs.stats.HandleRPC(cs.ctx, end)
}

func (cs *clientStream) fillInOptions() {
	for _, option := range cs.options {
		switch option := option.(type) {
		case grpc.HeaderCallOption:
			*option.HeaderAddr = cs.headerCopy()
		case grpc.TrailerCallOption:
			*option.TrailerAddr = cs.trailerCopy()
		case grpc.PeerCallOption:
			*option.PeerAddr = cs.s.peer
		}
	}
}
