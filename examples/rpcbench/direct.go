//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/ringlane/ringlane/grpcdirect"
)

// The tests in this file compare grpcdirect with grpc-go. The generated code,
// the handlers and the callers are the same for both.

const (
	header = "request-source"
	// streamBatch is how many streamed messages are timed together, since the clock costs as much as one.
	streamBatch = 100
)

// directService checks the deadline and the header of each unary call.
type directService struct{ service }

func (s directService) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	if _, ok := ctx.Deadline(); !ok || len(metadata.ValueFromIncomingContext(ctx, header)) != 1 {
		return nil, errors.New("a call came without its deadline or its header")
	}
	return s.reply, nil
}

func (s directService) StreamingFromServer(_ *pb.SimpleRequest, stream pb.BenchmarkService_StreamingFromServerServer) error {
	for {
		if err := stream.Send(s.reply); err != nil {
			return err
		}
	}
}

func register(server grpc.ServiceRegistrar, reply []byte) {
	pb.RegisterBenchmarkServiceServer(server, directService{service{reply: &pb.SimpleResponse{Payload: &pb.Payload{Body: reply}}}})
}

func serveStock(l net.Listener, reply []byte) error {
	server := grpc.NewServer()
	register(server, reply)
	return server.Serve(l)
}

func serveDirect(l net.Listener, reply []byte) error {
	server := grpcdirect.NewServer()
	register(server, reply)
	return server.Serve(l)
}

// matches compares a reply's length, and 64 bytes in every 16 KiB. To compare
// all of a large reply would take a good part of the time of the call.
func matches(response *pb.SimpleResponse, want []byte) bool {
	got := response.GetPayload().GetBody()
	same := len(got) == len(want)
	for i := 0; same && i < len(want); i += 16 << 10 {
		end := min(i+64, len(want))
		same = bytes.Equal(got[i:end], want[i:end])
	}
	return same
}

// A workload gives a caller its function, whose context ends with the trial.
type workload func(ctx context.Context, c pb.BenchmarkServiceClient, reply []byte) func() error

func unaryCalls(_ context.Context, c pb.BenchmarkServiceClient, reply []byte) func() error {
	request := &pb.SimpleRequest{ResponseSize: int32(len(reply))}
	return func() error {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		response, err := c.UnaryCall(metadata.AppendToOutgoingContext(ctx, header, "rpcbench"), request)
		if err == nil && !matches(response, reply) {
			return errWrongReply
		}
		return err
	}
}

func streamedMessages(ctx context.Context, c pb.BenchmarkServiceClient, reply []byte) func() error {
	stream, err := c.StreamingFromServer(ctx, &pb.SimpleRequest{})
	return func() error {
		for i := 0; i < streamBatch && err == nil; i++ {
			var response *pb.SimpleResponse
			if response, err = stream.Recv(); err == nil && !matches(response, reply) {
				return errWrongReply
			}
		}
		return err
	}
}

// decodedMessages uses no connection. It only decodes, as a stream's receiver
// must, and so shows the most that any transport could give.
func decodedMessages(_ context.Context, _ pb.BenchmarkServiceClient, reply []byte) func() error {
	encoded, err := proto.Marshal(&pb.SimpleResponse{Payload: &pb.Payload{Body: reply}})
	return func() error {
		for i := 0; i < streamBatch && err == nil; i++ {
			response := new(pb.SimpleResponse)
			if err = proto.Unmarshal(encoded, response); err == nil && !matches(response, reply) {
				return errWrongReply
			}
		}
		return err
	}
}

func (w workload) client(conn *grpc.ClientConn, reply []byte) client {
	ctx, cancel := context.WithCancel(context.Background())
	return client{
		caller: func() func() error { return w(ctx, pb.NewBenchmarkServiceClient(conn), reply) },
		close:  func() { cancel(); conn.Close() },
	}
}

func (w workload) connectStock(dial dialFunc, address string, _ int, reply []byte) (client, error) {
	conn, err := dialGRPC(dial, address)
	if err != nil {
		return client{}, err
	}
	return w.client(conn, reply), nil
}

// connectDirect returns a connect function that fails unless calls take the direct path, or do not.
func (w workload) connectDirect(direct bool) func(dialFunc, string, int, []byte) (client, error) {
	return func(dial dialFunc, address string, _ int, reply []byte) (client, error) {
		conn, err := grpcdirect.NewClient("passthrough:///"+address,
			grpcdirect.WithTransportCredentials(insecure.NewCredentials()),
			grpcdirect.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(2*maxSize)),
			grpcdirect.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return dial(ctx, "tcp", address) }))
		if err != nil {
			return client{}, err
		}
		err = unaryCalls(context.Background(), pb.NewBenchmarkServiceClient(conn), reply)()
		if err == nil && conn.Direct() != direct {
			err = errors.Join(fmt.Errorf("calls are direct: %v, want %v", conn.Direct(), direct), conn.Fallback())
		}
		if err != nil {
			return client{}, errors.Join(err, conn.Close())
		}
		return w.client(conn.ClientConn, reply), nil
	}
}
