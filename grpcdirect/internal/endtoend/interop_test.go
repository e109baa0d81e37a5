//go:build linux

package endtoend

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
)

// runInterop runs grpc-go's interoperability cases, apart from those that need
// a cloud account or a load balancer. A case that fails ends the process.
func runInterop(t *testing.T, c client, address string) {
	for name, run := range map[string]func(context.Context, pb.TestServiceClient, ...grpc.CallOption){
		"empty_unary":                 interop.DoEmptyUnaryCall,
		"large_unary":                 interop.DoLargeUnaryCall,
		"client_streaming":            interop.DoClientStreaming,
		"server_streaming":            interop.DoServerStreaming,
		"ping_pong":                   interop.DoPingPong,
		"empty_stream":                interop.DoEmptyStream,
		"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
		"cancel_after_begin":          interop.DoCancelAfterBegin,
		"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
		"custom_metadata":             interop.DoCustomMetadata,
		"status_code_and_message":     interop.DoStatusCodeAndMessage,
		"special_status_message":      interop.DoSpecialStatusMessage,
	} {
		t.Run(name, func(t *testing.T) { run(testContext(t), c) })
	}
	t.Run("unimplemented_method", func(t *testing.T) { interop.DoUnimplementedMethod(testContext(t), c.conn) })
	t.Run("unimplemented_service", func(t *testing.T) {
		interop.DoUnimplementedService(testContext(t), pb.NewUnimplementedServiceClient(c.conn))
	})
	t.Run("rpc_soak", func(t *testing.T) { soak(t, address, func() (*grpc.ClientConn, func()) { return c.conn, func() {} }) })
}

func soak(t *testing.T, address string, channel func() (*grpc.ClientConn, func())) {
	interop.DoSoakTest(testContext(t), interop.SoakTestConfig{
		RequestSize: 27183, ResponseSize: 31416, Iterations: 4, NumWorkers: 2, ServerAddr: address,
		PerIterationMaxAcceptableLatency: patience, OverallTimeout: patience, ChannelForTest: channel,
	})
}

// countPaths counts the calls that reach a handler by each path.
func countPaths(direct, http2 *atomic.Int32) []grpc.ServerOption {
	count := func(ctx context.Context) {
		map[bool]*atomic.Int32{true: direct, false: http2}[grpcdirect.IsDirect(ctx)].Add(1)
	}
	return []grpc.ServerOption{
		grpcdirect.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			count(ctx)
			return handler(ctx, request)
		}),
		grpcdirect.StreamInterceptor(func(impl any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			count(stream.Context())
			return handler(impl, stream)
		}),
	}
}

func TestInterop(t *testing.T) {
	noLeaks(t)
	for name, r := range map[string]rig{
		"direct":       {},
		"direct-tcp":   {plainTCP: true},
		"stock-client": {stockClient: true},
		"stock-server": {stockServer: true, plainTCP: true},
		"tunnel":       {client: []grpc.DialOption{grpcdirect.WithDefaultCallOptions(grpc.UseCompressor("gzip"))}},
	} {
		for _, r.tls = range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/tls=%v", name, r.tls), func(t *testing.T) {
				var direct, http2 atomic.Int32
				r.server = countPaths(&direct, &http2)
				before := transport.ProcessStats()[transport.LinkSHM].BytesRead
				c, _ := r.start(t, interop.NewTestServer())
				address := c.conn.Target()
				runInterop(t, c, address)
				t.Run("channel_soak", func(t *testing.T) {
					soak(t, address, func() (*grpc.ClientConn, func()) {
						conn := r.dial(t, address).conn
						return conn, func() { conn.Close() }
					})
				})
				if want := r.direct() && name != "tunnel"; (direct.Load() > 0) != want || (http2.Load() > 0) == want {
					t.Errorf("%d calls were direct and %d were not", direct.Load(), http2.Load())
				}
				if name == "direct" && transport.ProcessStats()[transport.LinkSHM].BytesRead == before {
					t.Error("nothing went over shm")
				}
			})
		}
	}
}

// labServer serves the interoperability cases on the rdma network, and refuses calls that are not direct.
var labServer = proctest.Register("interop", func(args []string) error {
	l, err := transport.Listen("rdma", net.JoinHostPort(args[0], "0"))
	if err != nil {
		return err
	}
	creds, _ := testCreds(args[1] == "true")
	server := grpcdirect.NewServer(grpcdirect.Creds(creds), grpcdirect.InTapHandle(onlyDirect))
	pb.RegisterTestServiceServer(server, interop.NewTestServer())
	fmt.Println(l.Addr())
	return server.Serve(l)
})

func TestLabInterop(t *testing.T) {
	labtest.Need(t)
	for _, secure := range []bool{false, true} {
		t.Run(fmt.Sprintf("tls=%v", secure), func(t *testing.T) {
			const handshake = "RINGLANE_HANDSHAKE_TIMEOUT=30s"
			address := labtest.Peer.Start(t, labServer.Cmd(labtest.Peer.IPv4().String(), fmt.Sprint(secure)).WithEnv(handshake)).Line()
			dialer := transport.Dialer{Options: transport.Options{HandshakeTimeout: patience}}
			r := rig{tls: secure, client: []grpc.DialOption{grpcdirect.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				return dialer.DialContext(ctx, "rdma", address)
			})}}
			before := transport.ProcessStats()[transport.LinkRDMA].BytesRead
			c := r.dial(t, address)
			runInterop(t, c, address)
			check(t, c.ours.Fallback())
			if n := transport.ProcessStats()[transport.LinkRDMA].BytesRead - before; n < 314159 {
				t.Errorf("only %d bytes came over rdma", n)
			}
		})
	}
}

func TestHealthAndReflection(t *testing.T) {
	noLeaks(t)
	checker := health.NewServer()
	c, _ := rig{server: []grpc.ServerOption{grpcdirect.InTapHandle(onlyDirect)}, register: func(s anyServer) {
		healthpb.RegisterHealthServer(s, checker)
		reflection.Register(s)
	}}.start(t, &service{})
	ctx := testContext(t)

	healthClient := healthpb.NewHealthClient(c.ours)
	if got := must(healthClient.Check(ctx, &healthpb.HealthCheckRequest{})).GetStatus(); got != healthpb.HealthCheckResponse_SERVING {
		t.Errorf("Check: %v", got)
	}
	watch := must(healthClient.Watch(ctx, &healthpb.HealthCheckRequest{}))
	first := must(watch.Recv()).GetStatus()
	checker.Shutdown()
	if second := must(watch.Recv()).GetStatus(); first != healthpb.HealthCheckResponse_SERVING || second != healthpb.HealthCheckResponse_NOT_SERVING {
		t.Errorf("Watch: %v, then %v", first, second)
	}

	stream := must(reflectionpb.NewServerReflectionClient(c.ours).ServerReflectionInfo(ctx))
	check(t, stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
	services := must(stream.Recv()).GetListServicesResponse().GetService()
	if !slices.ContainsFunc(services, func(s *reflectionpb.ServiceResponse) bool { return s.GetName() == "grpc.testing.TestService" }) || len(services) != 4 {
		t.Errorf("services: %v", services)
	}
	check(t, stream.Send(&reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: "grpc.health.v1.Health"},
	}))
	if reply := must(stream.Recv()); len(reply.GetFileDescriptorResponse().GetFileDescriptorProto()) == 0 {
		t.Errorf("no descriptor: %v", reply)
	}
}

// TestTracing compares otelgrpc's spans with those that it makes under grpc-go.
func TestTracing(t *testing.T) {
	noLeaks(t)
	spans := func(r rig) (described []string) {
		recorder := tracetest.NewSpanRecorder()
		options := []otelgrpc.Option{
			otelgrpc.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))),
			otelgrpc.WithPropagators(propagation.TraceContext{}),
		}
		r.server = []grpc.ServerOption{grpcdirect.StatsHandler(otelgrpc.NewServerHandler(options...))}
		r.client = []grpc.DialOption{grpcdirect.WithStatsHandler(otelgrpc.NewClientHandler(options...))}
		c, _ := r.start(t, &service{unary: func(ctx context.Context, _ *pb.SimpleRequest) error {
			if !trace.SpanFromContext(ctx).IsRecording() {
				t.Error("the handler has no span")
			}
			return status.Error(codes.Internal, "on purpose")
		}})
		_, err := c.UnaryCall(testContext(t), &pb.SimpleRequest{})
		wantStatus(t, err, codes.Internal, "on purpose")
		interop.DoEmptyStream(testContext(t), c)
		eventually(t, "four spans have ended", func() bool { return len(recorder.Ended()) == 4 })

		all := recorder.Ended()
		for _, span := range all {
			child := slices.ContainsFunc(all, func(parent sdktrace.ReadOnlySpan) bool {
				return parent.SpanContext().SpanID() == span.Parent().SpanID()
			})
			if child != (span.SpanKind() == trace.SpanKindServer) {
				t.Errorf("the %v span of %s has a parent: %v", span.SpanKind(), span.Name(), child)
			}
			var attributes []string
			for _, a := range span.Attributes() {
				if a.Key != "server.port" && a.Key != "network.peer.port" {
					attributes = append(attributes, fmt.Sprint(a.Key, "=", a.Value.AsInterface()))
				}
			}
			slices.Sort(attributes)
			described = append(described, fmt.Sprintln(span.SpanKind(), span.Name(), span.Status().Code == otelcodes.Error, attributes))
		}
		slices.Sort(described)
		return described
	}
	if want, got := spans(rig{}.stock()), spans(rig{}); !slices.Equal(got, want) {
		t.Errorf("got\n%v\nwant\n%v", got, want)
	}
}
