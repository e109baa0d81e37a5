// This program uses the grpcdirect module as its documentation says.
package main

import (
	"context"
	"fmt"

	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/transport"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	check(err)
	server := grpcdirect.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go server.Serve(l)
	defer server.Stop()

	conn, err := grpcdirect.NewClient(l.Addr().String(), grpcdirect.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer conn.Close()
	reply, err := grpc_health_v1.NewHealthClient(conn).Check(context.Background(), new(grpc_health_v1.HealthCheckRequest))
	check(err)
	fmt.Println(reply.GetStatus())
}

// Output: SERVING
