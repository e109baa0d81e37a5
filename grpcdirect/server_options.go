package grpcdirect

import (
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/tap"
)

// A ServerOption configures a [Server]. [NewServer] also takes options from
// other packages, grpc included. It cannot see into those, so every call then
// goes through grpc-go, and [Server.Fallback] names the option.
type ServerOption = grpc.ServerOption

// A serverOption is grpc-go's option together with its meaning for the direct path.
type serverOption struct {
	grpc.ServerOption
	set func(*serverConfig) // nil if it means nothing there
}

// A statsOption is a serverOption that is not passed on to a session's tunnel.
type statsOption struct{ serverOption }

type serverConfig struct {
	limits
	creds            credentials.TransportCredentials
	codec            codec // if forced
	maxRecv, maxSend int
	maxStreams       uint32
	unary            []grpc.UnaryServerInterceptor
	stream           []grpc.StreamServerInterceptor
	stats            statsHandlers
	tap              tap.ServerInHandle
	unknown          grpc.StreamHandler
	keepalive        keepalive.ServerParameters
	waitForHandlers  bool
}

// Creds sets the security of connections, such as TLS. The default is none.
func Creds(creds credentials.TransportCredentials) ServerOption {
	return serverOption{grpc.Creds(creds), func(c *serverConfig) { c.creds = creds }}
}

// MaxRecvMsgSize sets the largest message that the server receives, in bytes. The default is 4 MiB.
func MaxRecvMsgSize(size int) ServerOption {
	return serverOption{grpc.MaxRecvMsgSize(size), func(c *serverConfig) { c.maxRecv = size }}
}

// MaxSendMsgSize sets the largest message that the server sends, in bytes. The default is 2 GiB.
func MaxSendMsgSize(size int) ServerOption {
	return serverOption{grpc.MaxSendMsgSize(size), func(c *serverConfig) { c.maxSend = size }}
}

// MaxConcurrentStreams sets how many handlers may run at once for one
// connection's direct calls, and how many for its HTTP/2 calls. Further calls
// wait at the client. A cancelled call counts until its handler returns. The
// default for direct calls is 16,384, and 0 means no limit.
func MaxConcurrentStreams(n uint32) ServerOption {
	return serverOption{grpc.MaxConcurrentStreams(n), func(c *serverConfig) {
		if c.maxStreams = n; n == 0 {
			c.maxStreams = math.MaxUint32
		}
	}}
}

// MaxHeaderListSize sets the largest header that the server accepts, in bytes. The default is 16 MiB.
func MaxHeaderListSize(size uint32) ServerOption {
	return serverOption{grpc.MaxHeaderListSize(size), func(c *serverConfig) { c.maxFields = size }}
}

// UnaryInterceptor sets the outermost interceptor of unary calls. It may be given once.
func UnaryInterceptor(i grpc.UnaryServerInterceptor) ServerOption {
	return serverOption{grpc.UnaryInterceptor(i), func(c *serverConfig) {
		if i != nil {
			c.unary = slices.Insert(c.unary, 0, i)
		}
	}}
}

// ChainUnaryInterceptor adds interceptors of unary calls, outermost first.
func ChainUnaryInterceptor(is ...grpc.UnaryServerInterceptor) ServerOption {
	return serverOption{grpc.ChainUnaryInterceptor(is...), func(c *serverConfig) { c.unary = append(c.unary, is...) }}
}

// StreamInterceptor sets the outermost interceptor of streaming calls. It may be given once.
func StreamInterceptor(i grpc.StreamServerInterceptor) ServerOption {
	return serverOption{grpc.StreamInterceptor(i), func(c *serverConfig) {
		if i != nil {
			c.stream = slices.Insert(c.stream, 0, i)
		}
	}}
}

// ChainStreamInterceptor adds interceptors of streaming calls, outermost first.
func ChainStreamInterceptor(is ...grpc.StreamServerInterceptor) ServerOption {
	return serverOption{grpc.ChainStreamInterceptor(is...), func(c *serverConfig) { c.stream = append(c.stream, is...) }}
}

// StatsHandler adds a handler that is told of every connection and call.
func StatsHandler(h stats.Handler) ServerOption {
	return statsOption{serverOption{grpc.StatsHandler(h), func(c *serverConfig) {
		if h != nil {
			c.stats = append(c.stats, h)
		}
	}}}
}

// InTapHandle sets a function that may refuse a call before its messages are decoded. It may be given once.
func InTapHandle(h tap.ServerInHandle) ServerOption {
	return serverOption{grpc.InTapHandle(h), func(c *serverConfig) { c.tap = h }}
}

// UnknownServiceHandler sets the handler of methods that are not registered.
// It sees each call as a bidirectional stream.
func UnknownServiceHandler(h grpc.StreamHandler) ServerOption {
	return serverOption{grpc.UnknownServiceHandler(h), func(c *serverConfig) { c.unknown = h }}
}

// ForceServerCodec uses one codec for every call, whatever its content subtype.
func ForceServerCodec(v1 encoding.Codec) ServerOption {
	return serverOption{grpc.ForceServerCodec(v1), func(c *serverConfig) { c.codec = codec{v1: v1} }}
}

// ForceServerCodecV2 is [ForceServerCodec] for an encoding.CodecV2.
func ForceServerCodecV2(v2 encoding.CodecV2) ServerOption {
	return serverOption{grpc.ForceServerCodecV2(v2), func(c *serverConfig) { c.codec = codec{v2: v2} }}
}

// KeepaliveParams sets when the server pings a silent client, and when it
// drains a connection that is idle or old.
func KeepaliveParams(p keepalive.ServerParameters) ServerOption {
	return serverOption{grpc.KeepaliveParams(p), func(c *serverConfig) { c.keepalive = p }}
}

// KeepaliveEnforcementPolicy sets how often a stock client may ping. A direct
// client may ping as often as it likes, since one small frame answers any number of pings.
func KeepaliveEnforcementPolicy(p keepalive.EnforcementPolicy) ServerOption {
	return serverOption{grpc.KeepaliveEnforcementPolicy(p), nil}
}

// ConnectionTimeout sets how long a new connection's handshakes may take. The default is 120 seconds.
func ConnectionTimeout(d time.Duration) ServerOption {
	return serverOption{grpc.ConnectionTimeout(d), nil}
}

// WaitForHandlers sets whether [Server.Stop] waits for the handlers to return.
func WaitForHandlers(wait bool) ServerOption {
	return serverOption{grpc.WaitForHandlers(wait), func(c *serverConfig) { c.waitForHandlers = wait }}
}

// InitialWindowSize sets how many bytes a client may at first send on a stream
// before the handler receives them. Sizes below 64 KiB are ignored.
func InitialWindowSize(size int32) ServerOption {
	return serverOption{grpc.InitialWindowSize(size), func(c *serverConfig) { c.setWindow(size, false) }}
}

// StaticStreamWindowSize is like [InitialWindowSize], but the window never grows.
func StaticStreamWindowSize(size int32) ServerOption {
	return serverOption{grpc.StaticStreamWindowSize(size), func(c *serverConfig) { c.setWindow(size, true) }}
}

// InitialConnWindowSize sets HTTP/2's window for a whole connection. Direct calls have no such window.
func InitialConnWindowSize(size int32) ServerOption {
	return serverOption{grpc.InitialConnWindowSize(size), nil}
}

// StaticConnWindowSize is like [InitialConnWindowSize], but no window ever grows.
func StaticConnWindowSize(size int32) ServerOption {
	return serverOption{grpc.StaticConnWindowSize(size), func(c *serverConfig) { c.staticWindow = true }}
}

// ReadBufferSize sets the size of HTTP/2's read buffer. Direct calls do not use that buffer.
func ReadBufferSize(size int) ServerOption { return serverOption{grpc.ReadBufferSize(size), nil} }

// WriteBufferSize sets the size of HTTP/2's write buffer. Direct calls do not use that buffer.
func WriteBufferSize(size int) ServerOption { return serverOption{grpc.WriteBufferSize(size), nil} }

// HeaderTableSize sets the size of HTTP/2's table for compressing headers. Direct calls have no such table.
func HeaderTableSize(size uint32) ServerOption { return serverOption{grpc.HeaderTableSize(size), nil} }

// NumStreamWorkers sets how many goroutines are reused for stock clients'
// calls. Direct calls always reuse goroutines.
func NumStreamWorkers(n uint32) ServerOption { return serverOption{grpc.NumStreamWorkers(n), nil} }

// chainUnary returns one interceptor that runs all of them, or nil for none.
func chainUnary(is []grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	if len(is) == 0 {
		return nil
	}
	inner := chainUnary(is[1:])
	if inner == nil {
		return is[0]
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return is[0](ctx, request, info, func(ctx context.Context, request any) (any, error) { return inner(ctx, request, info, handler) })
	}
}

// chainStream is chainUnary for streaming calls.
func chainStream(is []grpc.StreamServerInterceptor) grpc.StreamServerInterceptor {
	if len(is) == 0 {
		return nil
	}
	inner := chainStream(is[1:])
	if inner == nil {
		return is[0]
	}
	return func(impl any, st grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return is[0](impl, st, info, func(impl any, st grpc.ServerStream) error { return inner(impl, st, info, handler) })
	}
}
