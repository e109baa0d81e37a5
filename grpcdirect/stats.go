package grpcdirect

import (
	"context"
	"time"

	"google.golang.org/grpc/stats"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// statsHandlers is a stats.Handler that calls each of a program's handlers in turn.
type statsHandlers []stats.Handler

func (hs statsHandlers) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	for _, h := range hs {
		ctx = h.TagRPC(ctx, info)
	}
	return ctx
}

func (hs statsHandlers) HandleRPC(ctx context.Context, event stats.RPCStats) {
	for _, h := range hs {
		h.HandleRPC(ctx, event)
	}
}

func (hs statsHandlers) TagConn(ctx context.Context, info *stats.ConnTagInfo) context.Context {
	for _, h := range hs {
		ctx = h.TagConn(ctx, info)
	}
	return ctx
}

func (hs statsHandlers) HandleConn(ctx context.Context, event stats.ConnStats) {
	for _, h := range hs {
		h.HandleConn(ctx, event)
	}
}

func (hs statsHandlers) sent(ctx context.Context, client bool, m any, size int) {
	if hs != nil {
		hs.HandleRPC(ctx, &stats.OutPayload{
			Client: client, Payload: m, SentTime: time.Now(),
			Length: size, CompressedLength: size, WireLength: size + wire.MessageOverhead,
		})
	}
}

func (hs statsHandlers) received(ctx context.Context, client bool, m any, size int) {
	if hs != nil {
		hs.HandleRPC(ctx, &stats.InPayload{
			Client: client, Payload: m, RecvTime: time.Now(),
			Length: size, CompressedLength: size, WireLength: size + wire.MessageOverhead,
		})
	}
}
