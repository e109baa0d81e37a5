// Command grpc runs grpc-go over Ringlane: unary and streaming calls under
// TLS, and a graceful stop with a call in flight.
//
//	go run ./grpc                      # both ends, on this host
//	go run ./grpc -listen :7001        # or the server here
//	go run ./grpc -dial HOST:7001      # and the client there
//
// Two lines differ from the same program on plain TCP.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing" // stands for your generated code
	"google.golang.org/grpc/peer"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

var example = demo.Example{Serve: serve, Call: call}

func main() { example.Main() }

func serve(ctx context.Context, address string, ready func(net.Addr)) error {
	l, err := transport.Listen("tcp", address) // was net.Listen
	if err != nil {
		return err
	}
	ready(l.Addr())

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	config, _ := demo.TLS()
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(config)))
	pb.RegisterTestServiceServer(server, &service{stop: stop})
	context.AfterFunc(ctx, server.GracefulStop)
	return server.Serve(l)
}

type service struct {
	pb.UnimplementedTestServiceServer
	stop func()
}

// UnaryCall echoes its payload.
func (s *service) UnaryCall(_ context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: r.GetPayload()}, nil
}

// FullDuplexCall echoes each payload.
func (s *service) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		r, err := stream.Recv()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		if err := stream.Send(&pb.StreamingOutputCallResponse{Payload: r.GetPayload()}); err != nil {
			return err
		}
	}
}

// EmptyCall begins the graceful stop.
func (s *service) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) {
	s.stop()
	return &pb.Empty{}, nil
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	return new(transport.Dialer).DialContext(ctx, "tcp", address) // was net.Dialer
}

func call(ctx context.Context, address string) error {
	_, config := demo.TLS()
	conn, err := grpc.NewClient(address, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(credentials.NewTLS(config)))
	if err != nil {
		return err
	}
	defer conn.Close()
	client := pb.NewTestServiceClient(conn)

	var server peer.Peer
	body := demo.Payload(demo.Large)
	reply, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: body}}, grpc.Peer(&server))
	if err != nil {
		return err
	}
	if !bytes.Equal(reply.GetPayload().GetBody(), body) {
		return errAltered
	}
	fmt.Printf("unary: %d bytes echoed under %s\n", len(body), server.AuthInfo.AuthType())

	stream, err := client.FullDuplexCall(ctx)
	if err != nil {
		return err
	}
	if err := exchange(stream, "streaming"); err != nil {
		return err
	}

	// The server says that it is going away, and still serves the open stream.
	if _, err := client.EmptyCall(ctx, &pb.Empty{}); err != nil {
		return err
	}
	if !conn.WaitForStateChange(ctx, connectivity.Ready) {
		return ctx.Err()
	}
	if err := exchange(stream, "during the graceful stop"); err != nil {
		return err
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	if _, err := stream.Recv(); err != io.EOF {
		return errors.Join(errors.New("the stream did not end cleanly"), err)
	}
	return nil
}

var errAltered = errors.New("the echo differs from what was sent")

func exchange(stream pb.TestService_FullDuplexCallClient, label string) error {
	const messages = 20
	for i := range messages {
		body := demo.Payload(1 + 500*i)
		if err := stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: body}}); err != nil {
			return err
		}
		reply, err := stream.Recv()
		if err != nil {
			return err
		}
		if !bytes.Equal(reply.GetPayload().GetBody(), body) {
			return errAltered
		}
	}
	fmt.Printf("%s: %d messages echoed\n", label, messages)
	return nil
}
