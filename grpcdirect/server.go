package grpcdirect

import (
	"context"
	"errors"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// A Server serves direct clients and stock gRPC clients on the same listeners.
// Pass it to generated RegisterXServer functions, and then call [Server.Serve].
// Its methods may be called concurrently.
type Server struct {
	stock    *grpc.Server // accepts every connection, and keeps those of stock clients
	fallback error
	config   serverConfig
	options  []grpc.ServerOption // for the tunnels' servers
	unary    grpc.UnaryServerInterceptor
	stream   grpc.StreamServerInterceptor

	// These do not change once Serve has been called.
	services []service
	methods  map[string]*method // by full name

	draining, stopped, done signal
	sessions                sync.WaitGroup // until their connections are closed
	handlers                sync.WaitGroup // goroutines that may run a handler

	mu        sync.Mutex
	listeners map[*listener]struct{} // nil once a stop has begun
}

// A signal is an event that happens once.
type signal struct {
	context.Context
	fire context.CancelFunc
}

func newSignal() signal {
	ctx, fire := context.WithCancel(context.Background())
	return signal{ctx, fire}
}

type service struct {
	desc *grpc.ServiceDesc
	impl any
}

// A method has either a unary or a streaming handler.
type method struct {
	impl   any
	unary  grpc.MethodHandler
	stream *grpc.StreamDesc
	quick  atomic.Bool // its last timed call was short enough for the reader to run the next
}

// NewServer returns a server that has no services and is not yet serving.
func NewServer(opts ...ServerOption) *Server {
	s := &Server{
		fallback: globalFallback(),
		config:   serverConfig{limits: defaultLimits, maxRecv: defaultMaxRecv, maxSend: maxMessage, maxStreams: defaultMaxStreams},
		methods:  map[string]*method{}, listeners: map[*listener]struct{}{},
		draining: newSignal(), stopped: newSignal(), done: newSignal(),
	}
	for i, opt := range opts {
		switch opt := opt.(type) {
		case statsOption:
			opt.set(&s.config)
		case serverOption:
			if s.options = append(s.options, opt); opt.set != nil {
				opt.set(&s.config)
			}
		default:
			s.fallback = foreignOption(i, reflect.ValueOf(opt))
		}
	}
	s.unary, s.stream = chainUnary(s.config.unary), chainStream(s.config.stream)
	if s.fallback == nil {
		opts = append(slices.Clip(opts), grpc.Creds(serverCreds{s.handshake}))
	}
	s.stock = grpc.NewServer(opts...)
	return s
}

// Fallback returns nil if the server offers the direct path, and otherwise
// says which option or setting rules that out.
func (s *Server) Fallback() error { return s.fallback }

// RegisterService adds a service and its implementation. Generated code calls
// it. As in grpc-go, it ends the program if Serve has been called, if the service
// is already registered, or if impl lacks its methods.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stock.RegisterService(desc, impl)
	s.services = append(s.services, service{desc, impl})
	prefix := "/" + desc.ServiceName + "/"
	for i := range desc.Streams {
		s.methods[prefix+desc.Streams[i].StreamName] = &method{impl: impl, stream: &desc.Streams[i]}
	}
	for _, m := range desc.Methods {
		s.methods[prefix+m.MethodName] = &method{impl: impl, unary: m.Handler}
	}
}

// GetServiceInfo returns the registered services by name. The reflection service uses it.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo { return s.stock.GetServiceInfo() }

// unregistered returns the method that takes a call to an unregistered name, or the call's status.
func (s *Server) unregistered(name string) (*method, error) {
	slash := strings.LastIndex(name, "/")
	if slash <= 0 || name[0] != '/' {
		return nil, status.Errorf(codes.Unimplemented, "malformed method name: %q", name)
	}
	if s.config.unknown != nil {
		return &method{stream: &grpc.StreamDesc{Handler: s.config.unknown, ClientStreams: true, ServerStreams: true}}, nil
	}
	serviceName := name[1:slash]
	if slices.ContainsFunc(s.services, func(known service) bool { return known.desc.ServiceName == serviceName }) {
		return nil, status.Errorf(codes.Unimplemented, "unknown method %v for service %v", name[slash+1:], serviceName)
	}
	return nil, status.Errorf(codes.Unimplemented, "unknown service %v", serviceName)
}

// Serve accepts connections until l fails or the server is stopped, and closes
// l. After Stop or GracefulStop it returns nil, once that has finished. A
// listener from transport.Listen gives clients the fast links; any other works too.
func (s *Server) Serve(l net.Listener) error {
	tracked := &listener{l, sync.OnceValue(l.Close)}
	s.mu.Lock()
	if s.listeners == nil {
		s.mu.Unlock()
		l.Close()
		return grpc.ErrServerStopped
	}
	s.listeners[tracked] = struct{}{}
	s.mu.Unlock()

	err := s.stock.Serve(tracked)

	s.mu.Lock()
	stopping := s.listeners == nil
	delete(s.listeners, tracked)
	s.mu.Unlock()
	if !stopping {
		return err
	}
	<-s.done.Done()
	return nil
}

// A listener is closed once, whether by us or by grpc-go.
type listener struct {
	net.Listener
	close func() error
}

func (l *listener) Close() error { return l.close() }

// ServeHTTP serves a gRPC request that came through a net/http server. Such calls go through grpc-go.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.stock.ServeHTTP(w, r) }

// Stop closes the listeners and connections at once. Handlers' contexts are
// cancelled, and their clients get the code Unavailable. It does not wait for
// the handlers unless [WaitForHandlers] was given.
func (s *Server) Stop() { s.stop(s.stopped, s.stock.Stop, s.config.waitForHandlers) }

// GracefulStop closes the listeners, tells clients to make no more calls, and
// waits for the calls in flight, including those still on their way. Stop cuts that short.
func (s *Server) GracefulStop() { s.stop(s.draining, s.stock.GracefulStop, true) }

func (s *Server) stop(how signal, stopStock func(), waitForHandlers bool) {
	defer s.done.fire()
	s.mu.Lock()
	listeners := s.listeners
	s.listeners = nil
	s.mu.Unlock()
	for l := range listeners { // first, so that a client that is sent away does not come back
		l.Close()
	}
	how.fire()
	stopStock() // waits for the handshakes, so no session begins after it
	s.sessions.Wait()
	if waitForHandlers {
		s.handlers.Wait()
	}
}

// handshake runs the program's security handshake and looks for an offer of
// the direct protocol. It takes a direct client's connection away from grpc-go.
func (s *Server) handshake(raw net.Conn) (conn net.Conn, auth credentials.AuthInfo, err error) {
	if conn = raw; s.config.creds != nil {
		if conn, auth, err = s.config.creds.ServerHandshake(raw); err != nil {
			return nil, nil, err
		}
	}
	offer, early, err := wire.ReadOffer(conn)
	if err == nil && offer.Version == 0 {
		return &resumedConn{Conn: conn, unread: early}, auth, nil
	}
	if err == nil {
		_, err = conn.Write(s.config.hello(s.config.maxStreams).Answer())
	}
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	session := &serverSession{server: s, peer: &peer.Peer{Addr: conn.RemoteAddr(), LocalAddr: conn.LocalAddr(), AuthInfo: auth}}
	session.init(session, raw, conn, s.config.limits, offer, early)
	s.sessions.Add(1)
	s.handlers.Go(session.serve)
	return nil, nil, credentials.ErrConnDispatched
}

// serverCreds makes transport credentials of a handshake function.
type serverCreds struct {
	handshake func(net.Conn) (net.Conn, credentials.AuthInfo, error)
}

func (c serverCreds) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return c.handshake(raw)
}

func (serverCreds) ClientHandshake(context.Context, string, net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return nil, nil, errors.ErrUnsupported
}

func (serverCreds) Info() credentials.ProtocolInfo            { return credentials.ProtocolInfo{} }
func (c serverCreds) Clone() credentials.TransportCredentials { return c }
func (serverCreds) OverrideServerName(string) error           { return errors.ErrUnsupported }
