package grpcdirect

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/pickfirst"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

// defaultDial takes addresses in the form that grpc-go gives to a custom dialer.
func defaultDial(ctx context.Context, address string) (net.Conn, error) {
	if path, ok := strings.CutPrefix(address, "unix:"); ok {
		return new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(path, "//"))
	}
	return transport.DialContext(ctx, "tcp", address)
}

// usesProxy reports whether the environment names a proxy for the target.
// grpc-go's own dialer is then kept, since it uses no proxy with any other.
func usesProxy(target string) bool {
	host := target[strings.LastIndex(target, "/")+1:]
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "https", Host: host}})
	return proxy != nil || err != nil
}

// An outcome holds the result of a subchannel's latest handshake. It reaches
// the handshake as an attribute of the address.
type outcome struct{ session atomic.Pointer[clientSession] }

type outcomeKey struct{}

// outcomeOf returns where to record a connection that is being made. If it is
// not for our balancer, a service config has chosen another, and calls go to grpc-go.
func (c *ClientConn) outcomeOf(ctx context.Context) *outcome {
	o, ok := credentials.ClientHandshakeInfoFromContext(ctx).Attributes.Value(outcomeKey{}).(*outcome)
	if ok {
		return o
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// During a switch of balancers both exist, and ours decides until it is closed.
	if ours := c.route.Load().owner; ours != nil {
		ours.successor = errServiceConfig
	} else {
		c.setRouteLocked(&route{fallback: errServiceConfig})
	}
	return nil
}

// watchedDialer notices another balancer before a dial, which may take long,
// so that calls do not wait for it outside their service config's timeout.
func (c *ClientConn) watchedDialer(dial func(context.Context, string) (net.Conn, error)) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		c.outcomeOf(ctx)
		return dial(ctx, address)
	}
}

// clientCreds follows the program's security handshake with an offer of the direct protocol.
type clientCreds struct {
	credentials.TransportCredentials
	client *ClientConn
}

func (cc *clientCreds) Clone() credentials.TransportCredentials {
	return &clientCreds{cc.TransportCredentials.Clone(), cc.client}
}

func (cc *clientCreds) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	c := cc.client
	outcome := c.outcomeOf(ctx)
	conn, auth, err := cc.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil || outcome == nil {
		return conn, auth, err
	}
	answer, early, err := offer(ctx, raw, conn, c.config.hello(0))
	if err != nil {
		conn.Close()
		return nil, nil, fmt.Errorf("error reading server preface: %w", err)
	}
	if answer.Version == 0 {
		outcome.session.Store(nil)
		return &resumedConn{Conn: conn, unread: early, skip: len(wire.Preface)}, auth, nil
	}
	s := newClientSession(c, authority, auth, survivesTimeout(raw, cc.Info().SecurityProtocol))
	s.init(s, raw, conn, c.config.limits, answer, early)
	if !s.start() {
		conn.Close()
		return nil, nil, errClientClosed
	}
	outcome.session.Store(s)
	return &tunnelConn{s: &s.session}, auth, nil
}

// offer exchanges hellos. It reads while it writes, because a stock server
// writes first and the connection may have no buffer.
func offer(ctx context.Context, raw, conn net.Conn, hello wire.Hello) (wire.Hello, []byte, error) {
	stop := context.AfterFunc(ctx, func() { raw.Close() })
	written := make(chan error, 1)
	go func() {
		_, err := conn.Write(hello.Offer())
		written <- err
	}()
	answer, early, err := wire.ReadAnswer(conn)
	if err != nil {
		raw.Close()
	}
	if err = cmp.Or(err, <-written); !stop() {
		err = ctx.Err()
	}
	return answer, early, err
}

// survivesTimeout reports whether a deadline is known to interrupt a Read on
// the connection, and to leave it usable.
func survivesTimeout(raw net.Conn, security string) bool {
	switch raw.(type) {
	case *transport.Conn, *net.TCPConn, *net.UnixConn:
		return security == "insecure" || security == "tls"
	}
	return false
}

const (
	balancerName        = "ringlane_grpcdirect"
	directServiceConfig = `{"loadBalancingConfig":[{"` + balancerName + `":{}}]}`
)

func init() { balancer.Register(balancerBuilder{}) }

type balancerBuilder struct{}

func (balancerBuilder) Name() string { return balancerName }

func (balancerBuilder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	creds, ok := opts.DialCreds.(*clientCreds)
	if !ok {
		return balancer.Get(pickfirst.Name).Build(cc, opts)
	}
	b := &directBalancer{client: creds.client}
	b.client.setRoute(&route{owner: b})
	b.Balancer = balancer.Get(pickfirst.Name).Build(&balancerConn{ClientConn: cc, balancer: b, outcomes: map[balancer.SubConn]*outcome{}}, opts)
	return b
}

// A directBalancer is grpc-go's default policy, pick_first, and tells the
// client which connection that has picked.
type directBalancer struct {
	balancer.Balancer
	client    *ClientConn
	successor error // the fallback once this balancer is closed; guarded by the client's lock
}

func (b *directBalancer) Close() {
	b.Balancer.Close()
	c := b.client
	c.mu.Lock()
	if c.route.Load().owner == b {
		c.setRouteLocked(&route{fallback: b.successor})
	}
	c.mu.Unlock()
	if c.GetState() == connectivity.Shutdown { // the embedded connection may have been closed by itself
		c.abortSessions()
	}
}

// A balancerConn stands between pick_first and grpc-go.
type balancerConn struct {
	balancer.ClientConn
	balancer *directBalancer

	mu       sync.Mutex
	outcomes map[balancer.SubConn]*outcome
}

func (bc *balancerConn) NewSubConn(addresses []resolver.Address, opts balancer.NewSubConnOptions) (sub balancer.SubConn, err error) {
	o := new(outcome)
	addresses = slices.Clone(addresses)
	for i := range addresses {
		addresses[i].Attributes = addresses[i].Attributes.WithValue(outcomeKey{}, o)
	}
	listener := opts.StateListener
	opts.StateListener = func(state balancer.SubConnState) {
		if state.ConnectivityState == connectivity.Shutdown {
			bc.mu.Lock()
			delete(bc.outcomes, sub)
			bc.mu.Unlock()
		}
		listener(state)
	}
	bc.mu.Lock()
	defer bc.mu.Unlock()
	if sub, err = bc.ClientConn.NewSubConn(addresses, opts); err == nil { //nolint:staticcheck // what pick_first called
		bc.outcomes[sub] = o
	}
	return sub, err
}

func (bc *balancerConn) UpdateState(state balancer.State) {
	r := &route{owner: bc.balancer}
	if state.ConnectivityState == connectivity.Ready {
		picked, _ := state.Picker.Pick(balancer.PickInfo{Ctx: context.Background()}) // without a pick, grpc-go makes the calls
		bc.mu.Lock()
		if o := bc.outcomes[picked.SubConn]; o != nil {
			r.session = o.session.Load()
		}
		bc.mu.Unlock()
		if r.session == nil {
			r.fallback = errStockServer
		}
	}
	bc.balancer.client.setRoute(r)
	bc.ClientConn.UpdateState(state)
}
