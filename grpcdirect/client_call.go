package grpcdirect

import (
	"cmp"
	"context"
	"encoding/binary"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// callOptions is what a call's options amount to.
type callOptions struct {
	method             string
	options            []grpc.CallOption
	failFast           bool
	sendLimit, recvMax int
	creds              credentials.PerRPCCredentials
	authority, subtype string
	codec              codec
}

// configure reports whether the direct path can honour every option.
func (o *callOptions) configure(c *ClientConn, method string, options []grpc.CallOption) bool {
	*o = callOptions{method: method, options: options, failFast: true, sendLimit: maxMessage, recvMax: defaultMaxRecv}
	for _, option := range options {
		switch option := option.(type) {
		case grpc.StaticMethodCallOption, grpc.EmptyCallOption:
		case grpc.MaxRetryRPCBufferSizeCallOption: // nothing is kept for a retry
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption: // see finish
		case grpc.FailFastCallOption:
			o.failFast = option.FailFast
		case grpc.MaxRecvMsgSizeCallOption:
			o.recvMax = option.MaxRecvMsgSize
		case grpc.MaxSendMsgSizeCallOption:
			o.sendLimit = option.MaxSendMsgSize
		case grpc.PerRPCCredsCallOption:
			o.creds = option.Creds
		case grpc.AuthorityOverrideCallOption:
			o.authority = option.Authority
		case grpc.ContentSubtypeCallOption:
			o.subtype = option.ContentSubtype
		case grpc.ForceCodecCallOption:
			o.codec = codec{v1: option.Codec}
		case grpc.ForceCodecV2CallOption:
			o.codec = codec{v2: option.CodecV2}
		default:
			return false
		}
	}
	switch {
	case o.subtype != "" && !o.codec.exists():
		o.codec = registeredCodec(o.subtype)
	case o.subtype != "":
	case o.codec.v1 != nil:
		o.subtype = strings.ToLower(o.codec.v1.Name())
	case o.codec.v2 != nil:
		o.subtype = strings.ToLower(o.codec.v2.Name())
	default:
		o.codec = c.codec
	}
	return o.codec.exists() // if not, grpc-go says so
}

// begin begins an attempt at the call on a session.
func (cs *clientStream) begin(ctx context.Context, s *clientSession, waited bool) {
	cs.ctx, cs.s, cs.stats = ctx, s, s.client.config.stats
	if cs.stats == nil {
		return
	}
	cs.began = time.Now()
	ctx = cs.stats.TagRPC(ctx, &stats.RPCTagInfo{FullMethodName: cs.method, FailFast: cs.failFast})
	cs.stats.HandleRPC(ctx, &stats.Begin{
		Client: true, BeginTime: cs.began, FailFast: cs.failFast,
		IsClientStream: cs.clientStreams, IsServerStream: cs.serverStreams, IsTransparentRetryAttempt: cs.retrying,
	})
	if waited {
		cs.stats.HandleRPC(ctx, &stats.DelayedPickComplete{})
	}
	cs.ctx = peer.NewContext(ctx, new(s.peer))
}

// encodeOpen returns the payload of the call's Open frame, with no timeout yet.
func (cs *clientStream) encodeOpen() (*block, error) {
	s := cs.s
	call := wire.Call{Method: cs.method, Authority: cmp.Or(cs.authority, s.authority), UserAgent: s.client.config.userAgent, Subtype: cs.subtype}
	call.Metadata, _ = metadata.FromOutgoingContext(cs.ctx)
	if cs.authority != "" {
		validator, ok := s.peer.AuthInfo.(credentials.AuthorityValidator)
		if !ok {
			return nil, unavailable("grpc.CallAuthority needs transport credentials that can validate an authority")
		}
		if err := validator.ValidateAuthority(cs.authority); err != nil {
			return nil, status.Errorf(codes.Unavailable, "failed to validate authority %q : %v", cs.authority, err)
		}
	}
	if cs.creds != nil || s.client.config.perRPC != nil {
		md, err := cs.credentials(call.Authority)
		if err != nil {
			return nil, err
		}
		call.Metadata = metadata.Join(md, call.Metadata)
	}
	if err := validate(call.Metadata); err != nil {
		return nil, err
	}
	b := newBlock(0)
	var values int
	b.data, values = call.Append(binary.LittleEndian.AppendUint64(b.data, 0))
	if wire.Size(b.data, values) > int64(s.remote.MaxFields) {
		return nil, headerTooLarge(s.remote.MaxFields, "server")
	}
	return b, nil
}

// credentials returns the metadata of the client's and the call's own
// credentials. grpc-go has already checked that the connection is secure enough for the former.
func (cs *clientStream) credentials(authority string) (metadata.MD, error) {
	auth, service := cs.s.peer.AuthInfo, cs.method
	if i := strings.LastIndex(service, "/"); i >= 0 {
		service = service[:i]
	}
	audience := "https://" + strings.TrimSuffix(authority, ":443") + service
	ctx := credentials.NewContextWithRequestInfo(peer.NewContext(cs.ctx, new(cs.s.peer)), credentials.RequestInfo{Method: cs.method, AuthInfo: auth})
	md := metadata.MD{}
	for _, creds := range cs.s.client.config.perRPC {
		pairs, err := creds.GetRequestMetadata(ctx, audience)
		if err != nil {
			return nil, credentialsError(err, codes.Unauthenticated)
		}
		for key, value := range pairs {
			md.Set(key, value)
		}
	}
	if cs.creds == nil {
		return md, nil
	}
	if cs.creds.RequireTransportSecurity() && credentials.CheckSecurityLevel(auth, credentials.PrivacyAndIntegrity) != nil {
		return nil, status.Error(codes.Unauthenticated, "transport: cannot send secure credentials on an insecure connection")
	}
	pairs, err := cs.creds.GetRequestMetadata(ctx, audience)
	if err != nil {
		return nil, credentialsError(err, codes.Internal)
	}
	return metadata.Join(md, metadata.New(pairs)), nil
}

// credentialsError keeps the codes that only a server may give from coming out of credentials.
func credentialsError(err error, otherwise codes.Code) error {
	st, ok := status.FromError(err)
	if !ok {
		return status.Errorf(otherwise, "transport: per-RPC creds failed due to error: %v", err)
	}
	switch st.Code() {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted, codes.OutOfRange, codes.DataLoss:
		return status.Errorf(codes.Internal, "transport: received per-RPC creds error with illegal status: %v", err)
	}
	return err
}

// open queues the Open frame and frees its block. It is called with the lock
// held, and releases it while it waits.
func (cs *clientStream) open(b *block) error {
	defer b.free()
	s := cs.s
	if err := s.reserve(cs.ctx); err != nil {
		return err
	}
	if deadline, ok := cs.ctx.Deadline(); ok {
		timeout := time.Until(deadline)
		if timeout <= 0 {
			s.releaseSlot()
			return status.FromContextError(context.DeadlineExceeded).Err()
		}
		binary.LittleEndian.PutUint64(b.data, uint64(timeout))
	}
	s.calls++
	cs.client = cs
	s.add(&cs.stream, s.newID(), cs.recvMax)
	s.put(wire.Open, 0, cs.id, b.data)
	if s.openCalls() > 1 {
		s.needReader()
	}
	return nil
}

func (cs *clientStream) reportOpen() {
	if cs.stats == nil {
		return
	}
	s := cs.s
	md, _ := metadata.FromOutgoingContext(cs.ctx)
	md = metadata.Join(md)
	md.Set("user-agent", s.client.config.userAgent)
	cs.stats.HandleRPC(cs.ctx, &stats.OutHeader{
		Client: true, FullMethod: cs.method, Header: md, Authority: cmp.Or(cs.authority, s.authority),
		RemoteAddr: s.peer.Addr, LocalAddr: s.peer.LocalAddr,
	})
}
