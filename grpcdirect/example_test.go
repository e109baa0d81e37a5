package grpcdirect_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/transport"
)

func Example() {
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := grpcdirect.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() {
		if err := server.Serve(l); err != nil {
			log.Fatal(err)
		}
	}()
	defer server.GracefulStop()

	conn, err := grpcdirect.NewClient(l.Addr().String(), grpcdirect.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	reply, err := healthpb.NewHealthClient(conn).Check(context.Background(), &healthpb.HealthCheckRequest{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(reply.GetStatus(), "direct:", conn.Direct())
	// Output: SERVING direct: true
}
