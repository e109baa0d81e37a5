// Quic runs a quic-go server and client on Ringlane's UDP connections. The only
// change from a program on package net is the call that opens them.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

func main() {
	if err := run(os.Stdout, transport.ListenPacket, "udp4", "127.0.0.1:0"); err != nil { // was net.ListenPacket
		log.Fatal(err)
	}
}

func run(out io.Writer, listen func(network, address string) (net.PacketConn, error), network, address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	serverTLS, clientTLS := demo.TLS()
	serverTLS.NextProtos, clientTLS.NextProtos = []string{"echo"}, []string{"echo"}
	config := &quic.Config{HandshakeIdleTimeout: 30 * time.Second}

	serverSocket, err := listen(network, address)
	if err != nil {
		return err
	}
	defer serverSocket.Close()
	listener, err := quic.Listen(serverSocket, serverTLS, config)
	if err != nil {
		return err
	}
	defer listener.Close()
	go func() {
		if err := echo(ctx, listener); err != nil {
			log.Print(err)
		}
	}()

	clientSocket, err := listen(network, address)
	if err != nil {
		return err
	}
	defer clientSocket.Close()
	conn, err := quic.Dial(ctx, clientSocket, listener.Addr(), clientTLS, config)
	if err != nil {
		return err
	}
	n, err := ask(ctx, conn, bytes.Repeat([]byte("ringlane"), 1<<17))
	if err == nil {
		fmt.Fprintf(out, "%d bytes echoed\nsegmentation offload: %t\n", n, conn.ConnectionState().GSO)
	}
	return errors.Join(err, conn.CloseWithError(0, ""))
}

// echo returns the bytes of one stream to their sender.
func echo(ctx context.Context, listener *quic.Listener) error {
	conn, err := listener.Accept(ctx)
	if err != nil {
		return err
	}
	stream, err := conn.AcceptStream(ctx)
	if err != nil {
		return err
	}
	request, err := io.ReadAll(stream)
	if err == nil {
		_, err = stream.Write(request)
	}
	return errors.Join(err, stream.Close())
}

func ask(ctx context.Context, conn *quic.Conn, request []byte) (int, error) {
	stream, err := conn.OpenStreamSync(ctx)
	if err != nil {
		return 0, err
	}
	if _, err := stream.Write(request); err != nil {
		return 0, err
	}
	if err := stream.Close(); err != nil {
		return 0, err
	}
	reply, err := io.ReadAll(stream)
	if err == nil && !bytes.Equal(reply, request) {
		err = errors.New("the reply differs from the request")
	}
	return len(reply), err
}
