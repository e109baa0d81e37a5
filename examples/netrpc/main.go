// Command netrpc runs net/rpc over Ringlane, with many calls in flight on one
// connection.
//
//	go run ./netrpc                      # both ends, on this host
//	go run ./netrpc -listen :7003        # or the server here
//	go run ./netrpc -dial HOST:7003      # and the client there
//
// Two lines differ from the same program on plain TCP.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"sync"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

var example = demo.Example{Serve: serve, Call: call}

func main() { example.Main() }

// Service is the receiver of the calls.
type Service struct{ stop func() }

// Square multiplies a number by itself.
func (*Service) Square(n int, square *int) error {
	*square = n * n
	return nil
}

// Echo returns its argument.
func (*Service) Echo(body []byte, echo *[]byte) error {
	*echo = body
	return nil
}

// Stop makes the server end once its clients have left.
func (s *Service) Stop(_ struct{}, _ *struct{}) error {
	s.stop()
	return nil
}

func serve(ctx context.Context, address string, ready func(net.Addr)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	server := rpc.NewServer()
	if err := server.Register(&Service{stop}); err != nil {
		return err
	}

	l, err := transport.Listen("tcp", address) // was net.Listen
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { l.Close() })
	ready(l.Addr())

	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		conn, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		clients.Go(func() { server.ServeConn(conn) })
	}
}

func call(_ context.Context, address string) error {
	conn, err := transport.Dial("tcp", address) // was net.Dial
	if err != nil {
		return err
	}
	client := rpc.NewClient(conn)
	defer client.Close()

	var squares [100]int
	done := make(chan *rpc.Call, len(squares))
	for n := range squares {
		client.Go("Service.Square", n, &squares[n], done)
	}
	for range squares {
		if c := <-done; c.Error != nil {
			return c.Error
		}
	}
	sum := 0
	for _, square := range squares {
		sum += square
	}
	fmt.Printf("%d calls at once: the squares add up to %d\n", len(squares), sum)

	var echo []byte
	body := demo.Payload(demo.Large)
	if err := client.Call("Service.Echo", body, &echo); err != nil {
		return err
	}
	if !bytes.Equal(echo, body) {
		return errors.New("the echo differs from what was sent")
	}
	fmt.Println(len(echo), "bytes echoed")
	return client.Call("Service.Stop", struct{}{}, new(struct{}))
}
