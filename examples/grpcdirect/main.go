// Command grpcdirect runs generated gRPC code on package grpcdirect, under
// TLS. A stock grpc-go client then calls the same server on the same port.
//
//	go run ./grpcdirect                      # both ends, on this host
//	go run ./grpcdirect -listen :7001        # or the server here
//	go run ./grpcdirect -dial HOST:7001      # and the client there
package main

import (
	"context"
	"fmt"
	"io"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding/gzip"
	pb "google.golang.org/grpc/interop/grpc_testing" // stands for your generated code
	"google.golang.org/grpc/metadata"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/grpcdirect"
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
	server := grpcdirect.NewServer(grpcdirect.Creds(credentials.NewTLS(config))) // was grpc.NewServer and grpc.Creds
	pb.RegisterTestServiceServer(server, &service{stop: stop})
	context.AfterFunc(ctx, server.GracefulStop)
	return server.Serve(l)
}

type service struct {
	pb.UnimplementedTestServiceServer
	stop func()
}

// UnaryCall says, in a header, which way the call came.
func (*service) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	path := "HTTP/2"
	if grpcdirect.IsDirect(ctx) {
		path = "direct"
	}
	return &pb.SimpleResponse{}, grpc.SetHeader(ctx, metadata.Pairs("path", path))
}

// StreamingOutputCall sends a message of each size that the request lists.
func (*service) StreamingOutputCall(r *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	for _, p := range r.GetResponseParameters() {
		if err := stream.Send(&pb.StreamingOutputCallResponse{Payload: &pb.Payload{Body: demo.Payload(int(p.GetSize()))}}); err != nil {
			return err
		}
	}
	return nil
}

// EmptyCall begins the graceful stop.
func (s *service) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) {
	s.stop()
	return &pb.Empty{}, nil
}

func call(ctx context.Context, address string) error {
	_, config := demo.TLS()
	creds := credentials.NewTLS(config)
	conn, err := grpcdirect.NewClient(address, grpcdirect.WithTransportCredentials(creds)) // was grpc.NewClient and grpc.With...
	if err != nil {
		return err
	}
	defer conn.Close()
	client := pb.NewTestServiceClient(conn)

	if err := unary(ctx, "unary call", client); err != nil {
		return err
	}
	if err := unary(ctx, "compressed call", client, grpc.UseCompressor(gzip.Name)); err != nil {
		return err
	}
	if err := download(ctx, client); err != nil {
		return err
	}

	stock, err := grpc.NewClient(address, grpc.WithTransportCredentials(creds), grpc.WithContextDialer(
		func(ctx context.Context, address string) (net.Conn, error) {
			return transport.DialContext(ctx, "tcp", address)
		}))
	if err != nil {
		return err
	}
	defer stock.Close()
	if err := unary(ctx, "stock client", pb.NewTestServiceClient(stock)); err != nil {
		return err
	}
	_, err = client.EmptyCall(ctx, &pb.Empty{})
	return err
}

func unary(ctx context.Context, label string, client pb.TestServiceClient, opts ...grpc.CallOption) error {
	var header metadata.MD
	if _, err := client.UnaryCall(ctx, &pb.SimpleRequest{}, append(opts, grpc.Header(&header))...); err != nil {
		return err
	}
	fmt.Printf("%s: %s\n", label, header.Get("path"))
	return nil
}

func download(ctx context.Context, client pb.TestServiceClient) error {
	stream, err := client.StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{
		ResponseParameters: []*pb.ResponseParameters{{Size: 64}, {Size: demo.Large}},
	})
	for err == nil {
		var reply *pb.StreamingOutputCallResponse
		if reply, err = stream.Recv(); err == nil {
			fmt.Printf("streamed: %d bytes\n", len(reply.GetPayload().GetBody()))
		}
	}
	if err == io.EOF {
		return nil
	}
	return err
}
