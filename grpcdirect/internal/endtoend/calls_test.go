//go:build linux

package endtoend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/ringlane/ringlane/grpcdirect"
)

// A journal collects what a scenario observes.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) note(what ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, strings.TrimSpace(fmt.Sprintln(what...)))
}

func (j *journal) read() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.lines)
}

// sameAsGRPC runs a scenario on the direct path and on grpc-go, and compares the journals.
func sameAsGRPC(t *testing.T, r rig, scenario func(rig, *journal)) {
	t.Helper()
	var got, want journal
	scenario(r.stock(), &want)
	scenario(r, &got)
	if len(want.read()) == 0 || !slices.Equal(got.read(), want.read()) {
		t.Errorf("got\n\t%s\nwhere grpc-go gives\n\t%s", strings.Join(got.read(), "\n\t"), strings.Join(want.read(), "\n\t"))
	}
}

func finishStream(t *testing.T, stream duplexClient) {
	t.Helper()
	check(t, stream.CloseSend())
	if _, err := stream.Recv(); err != io.EOF {
		t.Fatalf("the stream ended with %v", err)
	}
}

func TestInterceptors(t *testing.T) {
	noLeaks(t)
	sameAsGRPC(t, rig{}, func(r rig, j *journal) {
		clientUnary := func(name string) grpc.UnaryClientInterceptor {
			return func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				j.note(name, method, cc.GetState(), len(opts))
				defer j.note(name, "returns")
				return invoke(metadata.AppendToOutgoingContext(ctx, "via", name), method, request, reply, cc, opts...)
			}
		}
		clientStream := func(name string) grpc.StreamClientInterceptor {
			return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				j.note(name, method, desc.ClientStreams, len(opts))
				return open(metadata.AppendToOutgoingContext(ctx, "via", name), desc, cc, method, opts...)
			}
		}
		serverUnary := func(name string) grpc.UnaryServerInterceptor {
			return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
				j.note(name, info.FullMethod, metadata.ValueFromIncomingContext(ctx, "via"))
				return handler(ctx, request)
			}
		}
		serverStream := func(name string) grpc.StreamServerInterceptor {
			return func(impl any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
				j.note(name, *info, metadata.ValueFromIncomingContext(stream.Context(), "via"))
				return handler(impl, stream)
			}
		}
		r.client = []grpc.DialOption{
			grpcdirect.WithChainUnaryInterceptor(clientUnary("b"), clientUnary("c")), grpcdirect.WithUnaryInterceptor(clientUnary("a")),
			grpcdirect.WithChainStreamInterceptor(clientStream("b")), grpcdirect.WithStreamInterceptor(clientStream("a")),
			grpcdirect.WithDefaultCallOptions(grpc.WaitForReady(true)),
		}
		r.server = []grpc.ServerOption{
			grpcdirect.ChainUnaryInterceptor(serverUnary("y")), grpcdirect.UnaryInterceptor(serverUnary("x")), grpcdirect.ChainUnaryInterceptor(serverUnary("z")),
			grpcdirect.ChainStreamInterceptor(serverStream("y"), serverStream("z")), grpcdirect.StreamInterceptor(serverStream("x")),
		}
		c, _ := r.start(t, &service{})
		if c.call(t) != r.direct() || c.call(t, grpc.UseCompressor("gzip")) {
			t.Error("a call took the wrong path")
		}
		finishStream(t, must(c.FullDuplexCall(testContext(t))))
	})
}

// A recorder is a stats handler that describes each event.
type recorder struct{ journal }

type tagKey string

func (r *recorder) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, tagKey("conn"), "tagged")
}

func (r *recorder) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	return context.WithValue(ctx, tagKey("call"), info.FullMethodName)
}

func (r *recorder) HandleConn(ctx context.Context, event stats.ConnStats) {
	r.note(fmt.Sprintf("%T", event), event.IsClient(), ctx.Value(tagKey("conn")))
}

func (r *recorder) HandleRPC(ctx context.Context, event stats.RPCStats) {
	var detail string
	switch e := event.(type) {
	case *stats.Begin:
		detail = fmt.Sprint(e.FailFast, e.IsClientStream, e.IsServerStream, e.BeginTime.IsZero())
	case *stats.InHeader:
		detail = fmt.Sprint(e.FullMethod, e.RemoteAddr != nil, e.Header.Get("k"))
	case *stats.OutHeader:
		detail = fmt.Sprint(e.FullMethod, e.RemoteAddr != nil, describeMD(e.Header))
	case *stats.InPayload:
		detail = fmt.Sprintf("%T %v", e.Payload, e.Length == proto.Size(e.Payload.(proto.Message)))
	case *stats.OutPayload:
		detail = fmt.Sprintf("%T %v", e.Payload, e.Length == proto.Size(e.Payload.(proto.Message)))
	case *stats.InTrailer:
		detail = describeMD(e.Trailer)
	case *stats.OutTrailer:
		detail = describeMD(e.Trailer)
	case *stats.End:
		detail = fmt.Sprint(e.Error, e.EndTime.Before(e.BeginTime))
	}
	r.note(ctx.Value(tagKey("call")), fmt.Sprintf("%T", event), event.IsClient(), ctx.Value(tagKey("conn")), detail)
}

func TestStatsHandlers(t *testing.T) {
	noLeaks(t)
	sameAsGRPC(t, rig{}, func(r rig, j *journal) {
		var onClient, onServer recorder
		r.client, r.server = []grpc.DialOption{grpcdirect.WithStatsHandler(&onClient)}, []grpc.ServerOption{grpcdirect.StatsHandler(&onServer)}
		c, s := r.start(t, &service{unary: func(ctx context.Context, r *pb.SimpleRequest) error {
			if r.GetFillUsername() {
				return status.Error(codes.NotFound, "no user")
			}
			return errors.Join(grpc.SetHeader(ctx, metadata.Pairs("k", "header")), grpc.SetTrailer(ctx, metadata.Pairs("k", "trailer")))
		}})
		ctx := metadata.AppendToOutgoingContext(testContext(t), "k", "request")
		for _, options := range [][]grpc.CallOption{nil, {grpc.UseCompressor("gzip")}} {
			_, err := c.UnaryCall(ctx, &pb.SimpleRequest{FillUsername: true}, options...)
			wantStatus(t, err, codes.NotFound, "no user")
			stream := must(c.FullDuplexCall(ctx, options...))
			check(t, roundTrip(stream, 100_000))
			finishStream(t, stream)
			wantStatus(t, c.conn.Invoke(ctx, "/no/such", &pb.Empty{}, &pb.Empty{}, options...), codes.Unimplemented, "unknown service")
		}
		check(t, c.conn.Invoke(ctx, "/grpc.testing.TestService/UnaryCall", &pb.Empty{}, &pb.Empty{}))
		s.GracefulStop()
		c.conn.Close()
		for _, side := range []*recorder{&onClient, &onServer} {
			eventually(t, "the connection has ended", func() bool { return strings.Contains(strings.Join(side.read(), ""), "ConnEnd") })
			// grpc-go's order varies from run to run. So do its client's events for an
			// unknown method, whose status may overtake the request.
			for _, line := range slices.Sorted(slices.Values(side.read())) {
				if side == &onServer || !strings.HasPrefix(line, "/no/such") {
					j.note(line)
				}
			}
		}
	})
}

type token struct {
	j      *journal
	secure bool
	err    error
}

func (k token) RequireTransportSecurity() bool { return k.secure }

func (k token) GetRequestMetadata(ctx context.Context, uri ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	k.j.note(uri, info.Method, info.AuthInfo.AuthType())
	return map[string]string{"Authorization": fmt.Sprint("Bearer ", k.secure)}, k.err
}

func TestCredentials(t *testing.T) {
	noLeaks(t)
	for _, secure := range []bool{false, true} {
		sameAsGRPC(t, rig{tls: secure}, func(r rig, j *journal) {
			r.client = []grpc.DialOption{grpcdirect.WithPerRPCCredentials(token{j: j}), grpcdirect.WithAuthority(serverName)}
			describe := func(p *peer.Peer) string {
				info, _ := p.AuthInfo.(credentials.TLSInfo)
				return fmt.Sprintf("%T %T %v %d", p.Addr, p.LocalAddr, p.AuthInfo.AuthType(), len(info.State.VerifiedChains))
			}
			c, _ := r.start(t, &service{unary: func(ctx context.Context, _ *pb.SimpleRequest) error {
				p, _ := peer.FromContext(ctx)
				j.note(describe(p), metadata.ValueFromIncomingContext(ctx, "authorization"), metadata.ValueFromIncomingContext(ctx, ":authority"))
				return nil
			}})
			for _, option := range []grpc.CallOption{
				grpc.UseCompressor("gzip"),
				grpc.PerRPCCredentials(token{j: j, secure: true}),
				grpc.PerRPCCredentials(token{j: j, err: errors.New("expired")}),
				grpc.PerRPCCredentials(token{j: j, err: status.Error(codes.NotFound, "only for servers")}),
				grpc.PerRPCCredentials(token{j: j, err: status.Error(codes.Unavailable, "later")}),
				grpc.CallAuthority("other.test"),
				grpc.CallAuthority("impostor.test"),
			} {
				var p peer.Peer
				_, err := c.UnaryCall(testContext(t), &pb.SimpleRequest{}, option, grpc.Peer(&p))
				if j.note(err); err == nil {
					j.note(describe(&p), p.Addr.String() == c.conn.Target())
				}
			}
		})
	}
}

func TestMismatchedSecurityIsRefused(t *testing.T) {
	noLeaks(t)
	for _, serverTLS := range []bool{false, true} {
		_, address := rig{tls: serverTLS}.serve(t, "127.0.0.1:0", &service{})
		_, err := rig{tls: !serverTLS}.dial(t, address).UnaryCall(testContext(t), &pb.SimpleRequest{})
		wantStatus(t, err, codes.Unavailable, "handshake failed")
	}
	if _, err := grpcdirect.NewClient("127.0.0.1:1"); err == nil || !strings.Contains(err.Error(), "no transport security") {
		t.Errorf("without credentials: %v", err)
	}
	_, plain := testCreds(false)
	if _, err := grpcdirect.NewClient("127.0.0.1:1", grpcdirect.WithTransportCredentials(plain), grpcdirect.WithPerRPCCredentials(token{secure: true})); err == nil {
		t.Error("a token that needs TLS was accepted without it")
	}
}

type jsonCodec struct{}

func (jsonCodec) Name() string                    { return "json" }
func (jsonCodec) Marshal(m any) ([]byte, error)   { return protojson.Marshal(m.(proto.Message)) }
func (jsonCodec) Unmarshal(b []byte, m any) error { return protojson.Unmarshal(b, m.(proto.Message)) }

func init() { encoding.RegisterCodec(jsonCodec{}) }

// rawCodec keeps the buffers that it is given, as a proxy's codec does.
type rawCodec struct{}

func (rawCodec) Name() string                           { return "Raw" }
func (rawCodec) Marshal(m any) (mem.BufferSlice, error) { return *m.(*mem.BufferSlice), nil }

func (rawCodec) Unmarshal(data mem.BufferSlice, m any) error {
	data.Ref()
	*m.(*mem.BufferSlice) = data
	return nil
}

func TestCodecs(t *testing.T) {
	noLeaks(t)
	sameAsGRPC(t, rig{}, func(r rig, j *journal) {
		c, _ := r.start(t, &service{unary: func(ctx context.Context, r *pb.SimpleRequest) error {
			j.note(metadata.ValueFromIncomingContext(ctx, "content-type"), len(r.GetPayload().GetBody()))
			return nil
		}})
		for _, option := range []grpc.CallOption{grpc.CallContentSubtype("JSON"), grpc.ForceCodec(jsonCodec{}), grpc.CallContentSubtype("unheard-of")} {
			var header metadata.MD
			reply, err := c.UnaryCall(testContext(t), &pb.SimpleRequest{Payload: payload(70_000)}, option, grpc.Header(&header))
			j.note(describeMessage(reply.GetPayload(), err), header)
		}
		const method = "/grpc.testing.TestService/UnaryCall"
		j.note(c.conn.Invoke(testContext(t), method, "not a message", &pb.Empty{}))
		j.note(c.conn.Invoke(testContext(t), method, nil, new(string)))
		garbage := mem.BufferSlice{mem.SliceBuffer{0xff}}
		j.note(c.conn.Invoke(testContext(t), method, &garbage, &garbage, grpc.ForceCodecV2(rawCodec{})))

		// A proxy holds two messages at once, and sends them back in the other order.
		r.server = []grpc.ServerOption{grpcdirect.ForceServerCodecV2(rawCodec{}), grpcdirect.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			var first, second mem.BufferSlice
			j.note(grpc.MethodFromServerStream(stream))
			return errors.Join(stream.RecvMsg(&first), stream.RecvMsg(&second), stream.SendMsg(&second), stream.SendMsg(&first))
		})}
		c, _ = r.start(t, &service{})
		stream := must(c.conn.NewStream(testContext(t), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/any/thing"))
		check(t, errors.Join(stream.SendMsg(payload(5000)), stream.SendMsg(payload(5001))))
		for range 3 {
			m := new(pb.Payload)
			j.note(describeMessage(m, stream.RecvMsg(m)))
		}
	})
}

func TestCallsThatAreRefused(t *testing.T) {
	noLeaks(t)
	sameAsGRPC(t, rig{}, func(r rig, j *journal) {
		r.server = []grpc.ServerOption{
			grpcdirect.MaxHeaderListSize(4000), grpcdirect.MaxSendMsgSize(1000),
			grpcdirect.InTapHandle(func(ctx context.Context, info *tap.Info) (context.Context, error) {
				if len(info.Header["tap"]) > 0 {
					return nil, errors.New("tapped " + info.FullMethodName)
				}
				return ctx, nil
			}),
		}
		r.client = []grpc.DialOption{grpcdirect.WithMaxHeaderListSize(2000)}
		c, _ := r.start(t, &service{unary: func(ctx context.Context, r *pb.SimpleRequest) error {
			switch r.GetResponseSize() {
			case 1:
				return grpc.SetHeader(ctx, metadata.Pairs("k", strings.Repeat("v", 3000)))
			case 2:
				return grpc.SetTrailer(ctx, metadata.Pairs("k", strings.Repeat("v", 3000)))
			case 3:
				return grpc.SetTrailer(ctx, metadata.MD{"Upper": {"v"}})
			case 4:
				return grpc.SetHeader(ctx, metadata.Pairs("k", "line\nbreak"))
			case 5:
				return grpc.SetTrailer(ctx, metadata.Pairs("k", "é"))
			}
			return nil
		}})
		ctx := testContext(t)
		for _, method := range []string{"", "bare", "/bare", "/no/such", "/grpc.testing.TestService/Missing"} {
			j.note(method, status.Code(c.conn.Invoke(ctx, method, &pb.Empty{}, &pb.Empty{})))
		}
		for _, pair := range [][]string{{"tap", ""}, {"k", strings.Repeat("v", 5000)}, {"", "v"}, {"k k", "v"}, {"k", "é"}} {
			j.note(c.conn.Invoke(metadata.AppendToOutgoingContext(ctx, pair...), "/grpc.testing.TestService/UnaryCall", &pb.Empty{}, &pb.Empty{}))
		}
		j.note(c.UnaryCall(ctx, &pb.SimpleRequest{Payload: payload(2000)}, grpc.MaxCallSendMsgSize(10)))
		for n := range int32(6) {
			_, err := c.UnaryCall(ctx, &pb.SimpleRequest{ResponseSize: n})
			j.note(n, status.Code(err))
		}
		_, err := c.UnaryCall(ctx, &pb.SimpleRequest{Payload: payload(2000)})
		wantStatus(t, err, codes.ResourceExhausted, "vs. 1000")

		// The client takes a unary method for a streaming one.
		for _, requests := range []int{0, 2} {
			stream := must(c.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, "/grpc.testing.TestService/UnaryCall"))
			for range requests {
				check(t, stream.SendMsg(&pb.Empty{}))
			}
			j.note(stream.CloseSend(), stream.RecvMsg(&pb.Empty{}), stream.SendMsg(&pb.Empty{}))
		}
		// And the other way round.
		stream := must(c.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, "/grpc.testing.TestService/FullDuplexCall"))
		j.note(stream.SendMsg(&pb.Empty{}), stream.SendMsg(&pb.Empty{}), stream.RecvMsg(&pb.Empty{}))
		if c.call(t) != r.direct() {
			t.Error("the connection did not survive")
		}
	})
}

func TestHandlerContext(t *testing.T) {
	noLeaks(t)
	contexts := make(chan context.Context, 1)
	c, _ := rig{}.start(t, &service{unary: func(ctx context.Context, r *pb.SimpleRequest) error {
		if r.GetFillUsername() {
			runtime.Goexit()
		}
		if r.GetFillOauthScope() {
			child, cancel := context.WithCancel(ctx)
			t.Cleanup(cancel)
			ctx = child
		}
		contexts <- ctx
		return nil
	}})
	for _, derived := range []bool{false, true} {
		must(c.UnaryCall(testContext(t), &pb.SimpleRequest{FillOauthScope: derived}))
		ctx := receive(t, contexts)
		if receive(t, ctx.Done()); ctx.Err() != context.Canceled || context.Cause(ctx) != context.Canceled {
			t.Errorf("after the call: %v, %v", ctx.Err(), context.Cause(ctx))
		}
		if stream := must(c.FullDuplexCall(context.WithoutCancel(ctx), grpc.UseCompressor("gzip"))); grpcdirect.IsDirect(stream.Context()) {
			t.Error("a compressed stream claims to be direct, since its parent was")
		}
	}
	_, err := c.UnaryCall(testContext(t), &pb.SimpleRequest{FillUsername: true})
	wantStatus(t, err, codes.Internal, "without returning")
	if !grpcdirect.IsDirect(must(c.FullDuplexCall(testContext(t))).Context()) || !c.call(t) {
		t.Error("calls are no longer direct")
	}
}
