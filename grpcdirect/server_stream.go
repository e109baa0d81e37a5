package grpcdirect

import (
	"context"
	"io"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"
	"google.golang.org/protobuf/proto"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

var (
	errHeaderSent = status.Error(codes.Internal, "transport: SendHeader called multiple times")
	errGoexit     = status.Error(codes.Internal, "grpcdirect: the handler ended its goroutine without returning")
)

// A serverStream is a direct call at its server. It implements grpc.ServerStream.
// Its methods take the session's lock themselves, unless they say otherwise.
type serverStream struct {
	stream
	s        *serverSession
	info     *callInfo
	lazy     lazyContext
	ctx      context.Context // lazy, as the tap and the stats handlers have wrapped it
	nextCall *serverStream   // in the workers' queue

	// Guarded by the session's lock.
	header, trailer metadata.MD
	headerSent      bool

	refused  bool // it came too long after the GoAway
	timed    bool
	reported bool        // the stats handlers have been told of it
	gotFirst bool        // owned by the receiver
	answered atomic.Bool // a message has been received since the last was sent
}

// run runs the call from start to end.
func (st *serverStream) run() {
	err, began := errGoexit, time.Time{}
	m, handlers := st.info.method, st.s.server.config.stats
	if st.timed || handlers != nil {
		began = time.Now()
	}
	defer func() {
		if st.timed && m != nil && m.unary != nil {
			if quick := time.Since(began) < quickCall; quick != m.quick.Load() {
				m.quick.Store(quick)
			}
		}
		st.end(err, true)
		if st.reported && m != nil {
			handlers.HandleRPC(st.ctx, &stats.End{BeginTime: began, EndTime: time.Now(), Error: err})
		}
	}()
	result := st.admitCall(began)
	if result == nil {
		result = st.runHandler()
	}
	if _, isStatus := status.FromError(result); !isStatus {
		result = status.FromContextError(result).Err()
	}
	err = result
}

// admitCall runs what comes before the interceptors, and returns why the call cannot go on, if so.
func (st *serverStream) admitCall(began time.Time) error {
	s, info, config := st.s, st.info, &st.s.server.config
	if st.refused {
		return errRetired
	}
	if info.md == nil { // it could not be decoded
		return info.err
	}
	if config.tap != nil {
		ctx, err := config.tap(st.ctx, &tap.Info{FullMethodName: info.name, Header: info.md.Copy()})
		if _, isStatus := status.FromError(err); !isStatus {
			err = status.Error(codes.PermissionDenied, err.Error())
		}
		if err != nil {
			return err
		}
		st.ctx = ctx
	}
	if config.stats != nil {
		st.ctx, st.reported = config.stats.TagRPC(st.ctx, &stats.RPCTagInfo{FullMethodName: info.name}), true
		config.stats.HandleRPC(st.ctx, &stats.InHeader{
			FullMethod: info.name, Header: info.md.Copy(), WireLength: wire.HeaderSize + wire.TimeoutSize + len(info.encoded),
			RemoteAddr: s.peer.Addr, LocalAddr: s.peer.LocalAddr,
		})
		if m := info.method; m != nil {
			config.stats.HandleRPC(st.ctx, &stats.Begin{BeginTime: began, IsClientStream: m.clientStreams(), IsServerStream: m.serverStreams()})
		}
	}
	return info.err
}

func (m *method) clientStreams() bool { return m.stream != nil && m.stream.ClientStreams }
func (m *method) serverStreams() bool { return m.stream != nil && m.stream.ServerStreams }

func (st *serverStream) runHandler() error {
	server, m := st.s.server, st.info.method
	if m.unary != nil {
		reply, err := m.unary(m.impl, st.ctx, st.RecvMsg, server.unary)
		if err != nil {
			return err
		}
		return st.SendMsg(reply)
	}
	if server.stream == nil || !m.clientStreams() && !m.serverStreams() {
		return m.stream.Handler(m.impl, st)
	}
	info := &grpc.StreamServerInfo{FullMethod: st.info.name, IsClientStream: m.clientStreams(), IsServerStream: m.serverStreams()}
	return server.stream(m.impl, st, info, m.stream.Handler)
}

func (st *serverStream) Context() context.Context { return st.ctx }

func (st *serverStream) RecvMsg(m any) error {
	err := st.receive(m)
	if err != nil && err != io.EOF {
		st.end(err, false)
	}
	return err
}

func (st *serverStream) receive(m any) error {
	if st.lazy.ended.Load() {
		return contextStatus(&st.lazy)
	}
	single := !st.info.method.clientStreams()
	data, err := st.nextMessage()
	if err == io.EOF && single && !st.gotFirst {
		return status.Error(codes.Internal, "cardinality violation: received no request message from non-client-streaming RPC")
	}
	if err != nil {
		return err
	}
	if err := st.info.codec.unmarshal(st.taken, data, m); err != nil {
		return err
	}
	st.gotFirst = true
	if st.info.method.unary == nil && !st.answered.Load() {
		st.answered.Store(true)
	}
	st.s.server.config.stats.received(st.ctx, false, m, len(data))
	if !single {
		return nil
	}
	switch _, err := st.nextMessage(); err {
	case io.EOF:
		return nil
	case nil:
		return status.Error(codes.Internal, "cardinality violation: received multiple request messages for non-client-streaming RPC")
	default:
		return err
	}
}

// nextMessage reports a lost connection as a cancellation, as grpc-go does.
func (st *serverStream) nextMessage() ([]byte, error) {
	data, err := st.next(st.ctx)
	if err != nil && err != io.EOF && st.lazy.ended.Load() {
		err = contextStatus(&st.lazy)
	}
	return data, err
}

func (st *serverStream) SendMsg(m any) error {
	err := st.sendMessage(m)
	if err != nil {
		st.end(err, false)
	}
	return err
}

func (st *serverStream) sendMessage(m any) error {
	s, config := st.s, &st.s.server.config
	// Only a unary reply may be lent: its handler has returned, so no cancellation
	// has to hand the message back while a write is still reading it.
	unary := st.info.method.unary != nil
	e, err := st.info.codec.marshal(m, config.maxSend, unary)
	if err != nil {
		return err
	}
	size := e.size()
	s.mu.Lock()
	first := !st.headerSent && !st.closed
	if first {
		err = st.putHeader(false)
	}
	if err == nil && !st.send(st.ctx, e, 0) {
		err = st.endedError()
	}
	if !unary { // a unary reply goes with the status
		s.flushMessage(&st.answered)
	}
	s.mu.Unlock()
	if err != nil {
		return err
	}
	if first {
		st.reportHeader()
	}
	config.stats.sent(st.ctx, false, m, size)
	return nil
}

// endedError says why nothing more can be sent. It is called with the lock held.
func (st *serverStream) endedError() error {
	switch {
	case st.s.err != nil:
		return st.s.err
	case st.closed:
		return contextStatus(&st.lazy)
	}
	return contextStatus(st.ctx)
}

// putHeader queues the header. An empty one is left out unless forced, since
// a message implies it. It is called with the lock held.
func (st *serverStream) putHeader(force bool) error {
	if len(st.header) == 0 && !force {
		st.headerSent = true
		return nil
	}
	payload, values := wire.AppendMetadata(nil, st.header)
	if err := st.checkMetadata(st.header, payload, values); err != nil {
		st.header = nil
		return err
	}
	st.headerSent = true
	st.s.put(wire.Headers, 0, st.id, payload)
	return nil
}

// checkMetadata fails the one call for what the client would take as a broken connection.
func (st *serverStream) checkMetadata(md metadata.MD, payload []byte, values int) error {
	if limit := st.s.remote.MaxFields; wire.Size(payload, values) > int64(limit) {
		return headerTooLarge(limit, "client")
	}
	for key, values := range md {
		for _, value := range values {
			if err := wire.CheckField(key, value); err != nil && !wire.Reserved(key) {
				return status.Errorf(codes.Internal, "grpcdirect: %v", err)
			}
		}
	}
	return nil
}

// reportHeader follows putHeader, after which the header no longer changes.
func (st *serverStream) reportHeader() {
	if st.reported {
		st.s.server.config.stats.HandleRPC(st.ctx, &stats.OutHeader{Header: st.header.Copy()})
	}
}

// end sends the status, unless the call has already ended. Once the handler
// has returned, it also gives the call's slot back.
func (st *serverStream) end(err error, returned bool) {
	s, end := st.s, wire.Status{}
	var details []byte
	if err != nil {
		end, details = encodeStatus(status.Convert(err))
	}
	s.mu.Lock()
	var flags wire.Flags
	if returned {
		// Keeping the slot while waiting bounds what a client that does not read can pile up.
		if !s.out.isClear() {
			s.await(&s.out.room, s.out.hasRoom, s.dead, nil)
		}
		s.slots--
		flags = wire.Released
	}
	open, withHeader := !st.closed, false
	if open {
		withHeader = st.putStatus(end, details, flags)
		st.close(errCallCancelled)
	} else if returned {
		s.put(wire.Release, 0, st.id, nil)
	}
	if returned {
		s.flushReply()
	} else {
		s.flushSoon()
	}
	s.mu.Unlock()
	if withHeader {
		st.reportHeader()
	}
	if open && st.reported {
		s.server.config.stats.HandleRPC(st.ctx, &stats.OutTrailer{Trailer: st.trailer.Copy()})
	}
}

// encodeStatus returns a status without trailers, and its details if it has any.
func encodeStatus(st *status.Status) (end wire.Status, details []byte) {
	end = wire.Status{Code: uint32(st.Code()), Message: st.Message()}
	if !utf8.ValidString(end.Message) {
		end.Message = string([]rune(end.Message))
	}
	if full := st.Proto(); len(full.GetDetails()) > 0 {
		var err error
		if details, err = proto.Marshal(full); err != nil {
			logger.Errorf("The details of a status cannot be sent: %v", err)
			return end, nil
		}
	}
	return end, details
}

// putStatus queues the End frame, and reports whether it queued the header
// too. It is called with the lock held.
func (st *serverStream) putStatus(end wire.Status, details []byte, flags wire.Flags) (withHeader bool) {
	var err error
	if !st.headerSent && len(st.header) > 0 {
		err = st.putHeader(false)
		withHeader = err == nil
	}
	if end.Trailer = st.trailer; details != nil {
		end.Trailer = st.trailer.Copy()
		end.Trailer.Set(detailsKey, string(details))
	}
	payload, values := end.Append(nil)
	if err == nil && len(payload) > 0 {
		err = st.checkMetadata(end.Trailer, payload, values)
	}
	if err != nil {
		end = wire.Status{Code: uint32(codes.Internal), Message: status.Convert(err).Message()}
		payload, _ = end.Append(nil)
	}
	st.s.put(wire.End, flags, st.id, payload)
	return withHeader
}

func (st *serverStream) SetHeader(md metadata.MD) error {
	if err := validate(md); err != nil {
		return err
	}
	return (*transportStream)(st).SetHeader(md)
}

func (st *serverStream) SendHeader(md metadata.MD) error {
	if err := validate(md); err != nil {
		return err
	}
	return (*transportStream)(st).SendHeader(md)
}

func (st *serverStream) SetTrailer(md metadata.MD) {
	_ = (*transportStream)(st).SetTrailer(md) // fails only once the call has ended
}

// A transportStream is a call as grpc.SetHeader and its kin see it.
type transportStream serverStream

func (t *transportStream) Method() string { return t.info.name }

func (t *transportStream) SetHeader(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	t.s.mu.Lock()
	defer t.s.mu.Unlock()
	if t.headerSent || t.closed {
		return errHeaderSent
	}
	t.header = metadata.Join(t.header, md)
	return nil
}

func (t *transportStream) SendHeader(md metadata.MD) error {
	st, s := (*serverStream)(t), t.s
	s.mu.Lock()
	if !s.out.isClear() && !s.await(&s.out.room, s.out.hasRoom, st.ctx.Done(), st.whenClosed()) || st.closed {
		defer s.mu.Unlock()
		return st.endedError()
	}
	if st.headerSent {
		s.mu.Unlock()
		return errHeaderSent
	}
	st.header = metadata.Join(st.header, md)
	err := st.putHeader(true)
	s.flushSoon()
	s.mu.Unlock()
	if err != nil {
		st.end(err, false)
		return err
	}
	st.reportHeader()
	return nil
}

func (t *transportStream) SetTrailer(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	t.s.mu.Lock()
	defer t.s.mu.Unlock()
	if t.closed {
		return errHeaderSent
	}
	t.trailer = metadata.Join(t.trailer, md)
	return nil
}
