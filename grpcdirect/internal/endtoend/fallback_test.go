//go:build linux

package endtoend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func wantFallback(t *testing.T, reason error, text string) {
	t.Helper()
	if reason == nil || !strings.Contains(reason.Error(), text) {
		t.Errorf("the fallback is %v, want one with %q", reason, text)
	}
}

func TestStockServerSeesOneOrdinaryClient(t *testing.T) {
	noLeaks(t)
	var events recorder
	l := &freezer{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	rig{stockServer: true, server: []grpc.ServerOption{grpc.StatsHandler(&events)}}.serveOn(t, l, &service{})
	c := rig{}.dial(t, l.Addr().String())
	wantFallback(t, c.ours.Fallback(), "not connected")
	c.call(t)
	wantFallback(t, c.ours.Fallback(), "only HTTP/2")
	if all := strings.Join(events.read(), "\n"); l.accepted.Load() != 1 || strings.Count(all, "stats.InHeader") != 1 {
		t.Errorf("%d connections, with the events\n%s", l.accepted.Load(), all)
	}
}

// TestOtherHTTP2Server puts net/http's HTTP/2 in front, which waits for the client's preface, as a proxy does.
func TestOtherHTTP2Server(t *testing.T) {
	noLeaks(t)
	s := grpcdirect.NewServer()
	pb.RegisterTestServiceServer(s, &service{})
	front := httptest.NewUnstartedServer(s)
	front.Config.Protocols = new(http.Protocols)
	front.Config.Protocols.SetUnencryptedHTTP2(true)
	front.Start()
	t.Cleanup(front.Close)
	c := rig{}.dial(t, front.Listener.Addr().String())
	check(t, roundTrip(must(c.FullDuplexCall(testContext(t))), 1<<20))
	wantFallback(t, c.ours.Fallback(), "only HTTP/2")
}

func TestEchoIsNotAgreement(t *testing.T) {
	noLeaks(t)
	c := rig{client: []grpc.DialOption{grpcdirect.WithContextDialer(func(context.Context, string) (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			defer far.Close()
			b := make([]byte, 512)
			n, _ := far.Read(b)
			_, _ = far.Write(b[min(n, 24):n]) // the SETTINGS frame, after the preface
			_, _ = io.Copy(io.Discard, far)
		}()
		return near, nil
	})}}.dial(t, "passthrough:///echo")
	c.awaitReady(t)
	wantFallback(t, c.ours.Fallback(), "only HTTP/2")
}

func TestOtherKindsOfConnection(t *testing.T) {
	noLeaks(t)
	for _, r := range []rig{{}, {stockServer: true}, {tls: true}} {
		path := filepath.Join(t.TempDir(), "socket")
		r.serveOn(t, must(net.Listen("unix", path)), &service{})
		clients := []client{r.dial(t, "unix://"+path), r.dial(t, "unix:"+path)}

		tiny := bufconn.Listen(1)
		r.serveOn(t, tiny, &service{})
		r.client = []grpc.DialOption{grpcdirect.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return tiny.DialContext(ctx) })}
		if !r.tls { // whose own handshake needs a buffer
			clients = append(clients, r.dial(t, "passthrough:///memory"))
		}
		for _, c := range clients {
			if check(t, roundTrip(must(c.FullDuplexCall(testContext(t))), 17_000)); c.call(t) != r.direct() {
				t.Errorf("%s: %v", c.conn.Target(), c.ours.Fallback())
			}
		}
	}
}

func TestOptionsOfOtherPackagesAreApplied(t *testing.T) {
	noLeaks(t)
	s, address := rig{server: []grpc.ServerOption{grpc.MaxRecvMsgSize(10)}}.serve(t, "127.0.0.1:0", &service{})
	wantFallback(t, s.(*grpcdirect.Server).Fallback(), "option 2 (MaxRecvMsgSize)")
	_, err := rig{}.dial(t, address).UnaryCall(testContext(t), &pb.SimpleRequest{Payload: payload(20)})
	wantStatus(t, err, codes.ResourceExhausted, "vs. 10")

	s, address = rig{}.serve(t, "127.0.0.1:0", &service{})
	check(t, s.(*grpcdirect.Server).Fallback())
	var asked journal
	c := rig{client: []grpc.DialOption{grpc.WithPerRPCCredentials(token{j: &asked})}}.dial(t, address)
	if c.call(t) || len(asked.read()) != 1 {
		t.Error("the call missed its credentials")
	}
	wantFallback(t, c.ours.Fallback(), "option 2 (WithPerRPCCredentials)")

	t.Setenv("GRPC_BINARY_LOG_FILTER", "*")
	wantFallback(t, rig{}.dial(t, address).ours.Fallback(), "GRPC_BINARY_LOG_FILTER")
}

func TestRetryPolicyIsHonoured(t *testing.T) {
	noLeaks(t)
	var attempts atomic.Int32
	_, address := rig{}.serve(t, "127.0.0.1:0", &service{unary: func(context.Context, *pb.SimpleRequest) error {
		if attempts.Add(1) < 3 {
			return status.Error(codes.Aborted, "again")
		}
		return nil
	}})
	c := rig{client: []grpc.DialOption{grpcdirect.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
		"maxAttempts": 3, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["ABORTED"]}}]}`)}}.dial(t, address)
	c.call(t)
	wantFallback(t, c.ours.Fallback(), "WithDefaultServiceConfig")
}

func TestResolverIsFollowed(t *testing.T) {
	noLeaks(t)
	var calls [2]atomic.Int32
	var addresses []resolver.Address
	for i := range calls {
		_, address := rig{}.serve(t, "127.0.0.1:0", &service{unary: func(context.Context, *pb.SimpleRequest) error {
			calls[i].Add(1)
			return nil
		}})
		addresses = append(addresses, resolver.Address{Addr: address})
	}
	names := manual.NewBuilderWithScheme("names")
	names.InitialState(resolver.State{Addresses: addresses[:1]})
	c := rig{client: []grpc.DialOption{grpcdirect.WithResolvers(names)}}.dial(t, "names:///service")
	stream := must(c.FullDuplexCall(testContext(t)))

	names.UpdateState(resolver.State{Addresses: addresses[1:]})
	if !c.call(t) || calls[1].Load() != 1 {
		t.Errorf("the call did not go directly to the new address: %v", c.ours.Fallback())
	}
	check(t, roundTrip(stream, 10)) // on the old connection

	names.UpdateState(resolver.State{Addresses: addresses, ServiceConfig: names.CC().ParseServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`)})
	eventually(t, "round_robin reaches the first server", func() bool { return !c.call(t) && calls[0].Load() > 0 })
	wantFallback(t, c.ours.Fallback(), "the resolver gave a service config")
}

var proxiedClient = proctest.Register("proxied", func([]string) error {
	conn, err := grpcdirect.NewClient(serverName+":443", grpcdirect.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	_, err = pb.NewTestServiceClient(conn).UnaryCall(context.Background(), &pb.SimpleRequest{})
	return errors.Join(err, conn.Fallback(), conn.Close())
})

func TestProxyFromEnvironment(t *testing.T) {
	noLeaks(t)
	_, address := rig{}.serve(t, "127.0.0.1:0", &service{})
	asked := make(chan string, 10)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked <- r.Method + " " + r.Host
		near, _, _ := http.NewResponseController(w).Hijack()
		far := must(net.Dial("tcp", address))
		defer near.Close()
		defer far.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go io.Copy(near, far) //nolint:errcheck // the client checks
		_, _ = io.Copy(far, near)
	}))
	defer proxy.Close()
	proctest.Run(t, proxiedClient.Cmd().WithEnv("HTTPS_PROXY="+proxy.URL, "NO_PROXY=", "no_proxy="))
	if got := receive(t, asked); got != "CONNECT server.test:443" {
		t.Errorf("the proxy was asked to %s", got)
	}
}
