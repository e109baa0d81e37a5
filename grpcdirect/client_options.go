package grpcdirect

import (
	"context"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/stats"
)

// A DialOption configures a [ClientConn]. [NewClient] also takes options from
// other packages, grpc included. It cannot see into those, so every call then
// goes through grpc-go, and [ClientConn.Fallback] names the option.
type DialOption = grpc.DialOption

// A dialOption is grpc-go's option together with its meaning for the direct path.
type dialOption struct {
	grpc.DialOption
	set func(*clientConfig) // nil if grpc-go's option does all that is needed
}

type clientConfig struct {
	limits
	creds       credentials.TransportCredentials
	perRPC      []credentials.PerRPCCredentials
	dialer      func(context.Context, string) (net.Conn, error)
	noProxy     bool
	stats       statsHandlers
	userAgent   string
	keepalive   keepalive.ClientParameters
	idleTimeout time.Duration
	fallback    error // why no call can be direct
}

// WithTransportCredentials sets the security of the connection, such as TLS or
// insecure.NewCredentials. Every client needs it.
func WithTransportCredentials(creds credentials.TransportCredentials) DialOption {
	return dialOption{grpc.WithTransportCredentials(creds), func(c *clientConfig) { c.creds = creds }}
}

// WithPerRPCCredentials adds credentials that put metadata, such as a token, on every call.
func WithPerRPCCredentials(creds credentials.PerRPCCredentials) DialOption {
	return dialOption{grpc.WithPerRPCCredentials(creds), func(c *clientConfig) { c.perRPC = append(c.perRPC, creds) }}
}

// WithCredentialsBundle sets transport and per-call credentials together.
// Every call then goes through grpc-go.
func WithCredentialsBundle(b credentials.Bundle) DialOption {
	return dialOption{grpc.WithCredentialsBundle(b), func(c *clientConfig) {
		c.fallback = errors.New("WithCredentialsBundle was given, and only grpc-go applies a bundle; use WithTransportCredentials and WithPerRPCCredentials")
	}}
}

// WithContextDialer sets the function that connects to an address. The default
// is transport.DialContext, which takes the fastest link to the server.
func WithContextDialer(dial func(context.Context, string) (net.Conn, error)) DialOption {
	return dialOption{grpc.WithContextDialer(dial), func(c *clientConfig) { c.dialer = dial }}
}

// WithNoProxy ignores the HTTPS_PROXY environment variable.
func WithNoProxy() DialOption {
	return dialOption{grpc.WithNoProxy(), func(c *clientConfig) { c.noProxy = true }}
}

// WithLocalDNSResolution resolves the target's name here even if a proxy is used.
func WithLocalDNSResolution() DialOption { return dialOption{grpc.WithLocalDNSResolution(), nil} }

// WithAuthority sets the name that the server's certificate must have, and the
// ":authority" that handlers see.
func WithAuthority(authority string) DialOption {
	return dialOption{grpc.WithAuthority(authority), nil}
}

// WithUserAgent puts s in front of the user agent of every call.
func WithUserAgent(s string) DialOption {
	return dialOption{grpc.WithUserAgent(s), func(c *clientConfig) { c.userAgent = s + " " }}
}

// WithDefaultCallOptions sets call options, from package grpc, for every call.
func WithDefaultCallOptions(opts ...grpc.CallOption) DialOption {
	return dialOption{grpc.WithDefaultCallOptions(opts...), nil}
}

// WithUnaryInterceptor sets the outermost interceptor of unary calls.
func WithUnaryInterceptor(i grpc.UnaryClientInterceptor) DialOption {
	return dialOption{grpc.WithUnaryInterceptor(i), nil}
}

// WithChainUnaryInterceptor adds interceptors of unary calls, outermost first.
func WithChainUnaryInterceptor(is ...grpc.UnaryClientInterceptor) DialOption {
	return dialOption{grpc.WithChainUnaryInterceptor(is...), nil}
}

// WithStreamInterceptor sets the outermost interceptor of streaming calls.
func WithStreamInterceptor(i grpc.StreamClientInterceptor) DialOption {
	return dialOption{grpc.WithStreamInterceptor(i), nil}
}

// WithChainStreamInterceptor adds interceptors of streaming calls, outermost first.
func WithChainStreamInterceptor(is ...grpc.StreamClientInterceptor) DialOption {
	return dialOption{grpc.WithChainStreamInterceptor(is...), nil}
}

// WithStatsHandler adds a handler that is told of every connection and call.
func WithStatsHandler(h stats.Handler) DialOption {
	return dialOption{grpc.WithStatsHandler(h), func(c *clientConfig) {
		if h != nil {
			c.stats = append(c.stats, h)
		}
	}}
}

// WithConnectParams sets the back-off between attempts to connect, and the time that each may take.
func WithConnectParams(p grpc.ConnectParams) DialOption {
	return dialOption{grpc.WithConnectParams(p), nil}
}

// WithKeepaliveParams pings a server that has been silent for p.Time, which is
// at least 10 seconds, and closes the connection if no answer comes within p.Timeout.
func WithKeepaliveParams(p keepalive.ClientParameters) DialOption {
	return dialOption{grpc.WithKeepaliveParams(p), func(c *clientConfig) {
		c.keepalive = p
		c.keepalive.Time = max(p.Time, 10*time.Second)
	}}
}

// WithIdleTimeout closes the connection once there has been no call for d. The
// next call reconnects. The default is 30 minutes, and 0 means never.
func WithIdleTimeout(d time.Duration) DialOption {
	return dialOption{grpc.WithIdleTimeout(d), func(c *clientConfig) { c.idleTimeout = d }}
}

// WithResolvers adds name resolvers for this client alone.
func WithResolvers(rs ...resolver.Builder) DialOption {
	return dialOption{grpc.WithResolvers(rs...), nil}
}

// WithDefaultServiceConfig sets the service config, as JSON, for when the
// resolver gives none. It holds load-balancing and retry policies, which only
// grpc-go carries out, so every call then goes through grpc-go.
func WithDefaultServiceConfig(config string) DialOption {
	return dialOption{grpc.WithDefaultServiceConfig(config), func(c *clientConfig) {
		c.fallback = errors.New("WithDefaultServiceConfig was given, and only grpc-go applies load-balancing and retry policies")
	}}
}

// WithDisableServiceConfig ignores a service config from the resolver, which
// would otherwise send every call through grpc-go.
func WithDisableServiceConfig() DialOption { return dialOption{grpc.WithDisableServiceConfig(), nil} }

// WithDisableRetry turns off the retry policies of a service config.
func WithDisableRetry() DialOption { return dialOption{grpc.WithDisableRetry(), nil} }

// WithMaxCallAttempts bounds the attempts that a service config's retry policy may make.
func WithMaxCallAttempts(n int) DialOption { return dialOption{grpc.WithMaxCallAttempts(n), nil} }

// WithDisableHealthCheck turns off the health checks that a service config asks for.
func WithDisableHealthCheck() DialOption { return dialOption{grpc.WithDisableHealthCheck(), nil} }

// WithMaxHeaderListSize sets the largest header or trailer that the client
// accepts, in bytes. The default is 16 MiB.
func WithMaxHeaderListSize(size uint32) DialOption {
	return dialOption{grpc.WithMaxHeaderListSize(size), func(c *clientConfig) { c.maxFields = size }}
}

// WithInitialWindowSize sets how many bytes a server may at first send on a
// stream before the program receives them. Sizes below 64 KiB are ignored.
func WithInitialWindowSize(size int32) DialOption {
	return dialOption{grpc.WithInitialWindowSize(size), func(c *clientConfig) { c.setWindow(size, false) }}
}

// WithStaticStreamWindowSize is like [WithInitialWindowSize], but the window never grows.
func WithStaticStreamWindowSize(size int32) DialOption {
	return dialOption{grpc.WithStaticStreamWindowSize(size), func(c *clientConfig) { c.setWindow(size, true) }}
}

// WithInitialConnWindowSize sets HTTP/2's window for a whole connection. Direct calls have no such window.
func WithInitialConnWindowSize(size int32) DialOption {
	return dialOption{grpc.WithInitialConnWindowSize(size), nil}
}

// WithStaticConnWindowSize is like [WithInitialConnWindowSize], but no window ever grows.
func WithStaticConnWindowSize(size int32) DialOption {
	return dialOption{grpc.WithStaticConnWindowSize(size), func(c *clientConfig) { c.staticWindow = true }}
}

// WithReadBufferSize sets the size of HTTP/2's read buffer. Direct calls do not use that buffer.
func WithReadBufferSize(size int) DialOption { return dialOption{grpc.WithReadBufferSize(size), nil} }

// WithWriteBufferSize sets the size of HTTP/2's write buffer. Direct calls do not use that buffer.
func WithWriteBufferSize(size int) DialOption { return dialOption{grpc.WithWriteBufferSize(size), nil} }
