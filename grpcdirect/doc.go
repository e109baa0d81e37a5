// Package grpcdirect runs generated gRPC code without the cost of HTTP/2.
// Existing stubs, handlers and interceptors work unchanged. A program only
// changes the qualifier of its constructors and their options:
//
//	l, err := transport.Listen("tcp", ":8080")
//	server := grpcdirect.NewServer(grpcdirect.Creds(creds))
//	pb.RegisterGreeterServer(server, greeter{})
//	err = server.Serve(l)
//
//	conn, err := grpcdirect.NewClient("greeter.internal:8080", grpcdirect.WithTransportCredentials(creds))
//	client := pb.NewGreeterClient(conn)
//
// Call options, and functions such as grpc.SetHeader, stay those of package grpc.
//
// Either side can be deployed first. A [Server] also serves stock gRPC clients
// on the same port, and a [ClientConn] uses grpc-go with a stock server. When
// both ends are from this package, calls take the direct path: a light framing
// on the same connection. A call that asks for something that only grpc-go
// provides, such as compression, goes through grpc-go. [ClientConn.Fallback]
// and [IsDirect] tell which way calls go.
//
// docs/grpcdirect.md in the repository lists the limits, and what differs from grpc-go.
package grpcdirect

// How the package is put together
//
// grpc-go resolves names, dials, backs off, accepts and runs the security
// handshake. Our transport credentials then exchange a hello with the peer
// (client_connect.go, server.go). With a stock peer they give the connection
// back to grpc-go. Otherwise it becomes a session, and grpc-go gets a tunnel
// through the session in its place (tunnel.go).
//
// A unary call on the direct path passes these stages:
//
//  1. grpc-go runs the client's interceptors. The last one is ours, and picks the path (client.go).
//  2. The caller encodes the call (client_stream.go, codec.go) and queues its frames (stream.go).
//  3. A lone caller writes them itself. Others leave that to a goroutine, which batches (session_write.go).
//  4. One of the server's workers reads the frames (session_read.go) and runs the handler,
//     while another stands by to read in its place (server_workers.go, server_stream.go).
//  5. The reply is queued and written as in 2 and 3.
//  6. A lone caller reads it itself. Others are woken by a background reader (client_session.go).
