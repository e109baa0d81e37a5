package grpcdirect

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

var (
	errNotConnected  = errors.New("the client is not connected")
	errStockServer   = errors.New("the server, or a proxy in front of it, speaks only HTTP/2; serve with grpcdirect.NewServer, and see Server.Fallback there")
	errServiceConfig = errors.New("the resolver gave a service config, and only grpc-go applies load-balancing and retry policies; WithDisableServiceConfig ignores it")

	errClientClosed = grpc.ErrClientConnClosing //nolint:staticcheck // deprecated, but what grpc-go returns
)

// A ClientConn makes calls to one target. Pass it to a generated NewXClient
// function. Its methods may be called concurrently.
//
// The embedded connection provides Invoke, NewStream, GetState and the rest.
// It is the one that interceptors are given. Calls on it take the direct path
// too, so it can be passed to code that needs a *grpc.ClientConn.
type ClientConn struct {
	*grpc.ClientConn

	config clientConfig
	codec  codec // the default
	route  atomic.Pointer[route]
	calls  sync.Pool              // of *clientStream, for unary calls
	touch  atomic.Pointer[func()] // makes grpc-go count the client as in use

	life context.Context // ends with Close
	end  context.CancelFunc

	mu       sync.Mutex // guards sessions, and stores to route
	sessions map[*clientSession]struct{}
}

// A route says where new calls go. With neither a session nor a fallback, they
// wait for a connection. A route never changes; it is replaced.
type route struct {
	session  *clientSession
	fallback error
	owner    *directBalancer // that set it, if one did
	replaced context.Context
	replace  context.CancelFunc
}

// NewClient returns a client for a target, such as "host:port" or any other
// that grpc.NewClient takes. It connects at the first call, or when Connect is
// called, and reconnects with back-off.
func NewClient(target string, opts ...DialOption) (*ClientConn, error) {
	c := &ClientConn{
		config:   clientConfig{limits: defaultLimits, idleTimeout: 30 * time.Minute, fallback: globalFallback()},
		codec:    registeredCodec(""),
		sessions: map[*clientSession]struct{}{},
	}
	for i, opt := range opts {
		if ours, ok := opt.(dialOption); !ok {
			c.config.fallback = foreignOption(i, reflect.ValueOf(opt))
		} else if ours.set != nil {
			ours.set(&c.config)
		}
	}
	c.config.userAgent += "grpc-go/" + grpc.Version
	c.setRoute(&route{fallback: c.config.fallback})

	var before, after []grpc.DialOption
	dial := c.config.dialer
	if dial == nil && (c.config.noProxy || !usesProxy(target)) {
		dial = defaultDial
		before = append(before, grpc.WithContextDialer(dial))
	}
	if c.config.fallback == nil && c.config.creds != nil {
		after = append(after,
			grpc.WithTransportCredentials(&clientCreds{c.config.creds, c}),
			grpc.WithDefaultServiceConfig(directServiceConfig),
			grpc.WithChainUnaryInterceptor(c.routeUnary),
			grpc.WithChainStreamInterceptor(c.routeStream))
		if dial != nil {
			after = append(after, grpc.WithContextDialer(c.watchedDialer(dial)))
		}
	}
	var err error
	if c.ClientConn, err = grpc.NewClient(target, slices.Concat(before, opts, after)...); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	return c, nil
}

// Direct reports whether the client is connected and its calls take the direct path.
func (c *ClientConn) Direct() bool { return c.Fallback() == nil }

// Fallback returns nil if the client is connected and its calls take the direct
// path. Otherwise it says why they do not. It does not connect or wait.
//
// Even when it is nil, a call with an option that only grpc-go can honour, such
// as grpc.UseCompressor, goes through grpc-go. [IsDirect] tells for one call.
func (c *ClientConn) Fallback() error {
	r := c.route.Load()
	if r.session != nil && !r.session.retired.Load() {
		return nil
	}
	return cmp.Or(r.fallback, errNotConnected)
}

// Close ends the calls in flight with the code Canceled, and closes the connections.
func (c *ClientConn) Close() error {
	err := c.ClientConn.Close()
	for _, s := range c.abortSessions() {
		<-s.gone
	}
	return err
}

func (c *ClientConn) abortSessions() (sessions []*clientSession) {
	c.mu.Lock()
	c.end()
	for s := range c.sessions {
		sessions = append(sessions, s)
	}
	c.mu.Unlock()
	for _, s := range sessions {
		s.abort(errClientClosed)
	}
	return sessions
}

func (c *ClientConn) setRoute(r *route) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.setRouteLocked(r)
}

func (c *ClientConn) setRouteLocked(r *route) {
	r.replaced, r.replace = context.WithCancel(context.Background())
	if old := c.route.Swap(r); old != nil {
		old.replace()
	}
}

// pick returns the session for a call, and waits for a connection as grpc-go
// would. It returns nil if grpc-go should make the call, or report why it cannot be made.
func (c *ClientConn) pick(ctx context.Context, failFast bool) (_ *clientSession, waited bool) {
	for ; ; waited = true {
		r := c.route.Load()
		if r.fallback != nil || ctx.Err() != nil {
			return nil, waited
		}
		if r.session != nil && !r.session.retired.Load() {
			return r.session, waited
		}
		state := c.GetState()
		switch {
		case state == connectivity.Shutdown,
			state == connectivity.TransientFailure && failFast,
			state == connectivity.Ready && r.owner == nil && r == c.route.Load():
			return nil, waited
		case state == connectivity.Idle:
			c.Connect()
		}
		either, cancel := context.WithCancel(ctx)
		stop := context.AfterFunc(r.replaced, cancel)
		c.WaitForStateChange(either, state)
		stop()
		cancel()
	}
}

// routeUnary is the innermost interceptor of unary calls. invoke is grpc-go's own path.
func (c *ClientConn) routeUnary(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if c.route.Load().fallback != nil {
		return invoke(ctx, method, request, reply, cc, opts...)
	}
	if c.touch.Load() == nil {
		c.touch.Store(new(func() { _ = invoke(cancelled(), method, nil, nil, cc) }))
	}
	cs, ok := c.calls.Get().(*clientStream)
	if !ok {
		cs = new(clientStream)
	}
	for direct := cs.configure(c, method, opts); direct; cs.retrying = true {
		s, waited := c.pick(ctx, cs.failFast)
		if s == nil {
			break
		}
		cs.begin(ctx, s, waited)
		if err := cs.invoke(request, reply); err != errRetired {
			c.recycle(cs)
			return err
		}
	}
	c.recycle(cs)
	return invoke(ctx, method, request, reply, cc, opts...)
}

// recycle is not deferred, because after a panic the session may still refer to the call.
func (c *ClientConn) recycle(cs *clientStream) {
	*cs = clientStream{stream: stream{wake: cs.wake}}
	c.calls.Put(cs)
}

// routeStream is the innermost interceptor of streaming calls. newStream is grpc-go's own path.
func (c *ClientConn) routeStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, newStream grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if c.route.Load().fallback != nil {
		return newStream(notDirect(ctx), desc, cc, method, opts...)
	}
	if c.touch.Load() == nil {
		c.touch.Store(new(func() { _, _ = newStream(cancelled(), desc, cc, method) }))
	}
	cs := &clientStream{clientStreams: desc.ClientStreams, serverStreams: desc.ServerStreams}
	for direct := cs.configure(c, method, opts); direct; cs.retrying = true {
		s, waited := c.pick(ctx, cs.failFast)
		if s == nil {
			break
		}
		if err := cs.start(ctx, s, waited); err == nil {
			return cs, nil
		} else if err != errRetired {
			return nil, err
		}
	}
	return newStream(notDirect(ctx), desc, cc, method, opts...)
}

// notDirect keeps a stream from inheriting IsDirect from the handler that opens it.
func notDirect(ctx context.Context) context.Context {
	if IsDirect(ctx) {
		return context.WithValue(ctx, directKey{}, nil)
	}
	return ctx
}

// cancelled returns a context with which a call resets grpc-go's idle timer,
// and then fails before it reaches a stats handler or the connection.
func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
