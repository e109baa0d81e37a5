// Command fasthttp runs valyala/fasthttp over Ringlane, with deadlines,
// keep-alive and Shutdown.
//
//	go run ./fasthttp                      # both ends, on this host
//	go run ./fasthttp -listen :7004        # or the server here; curl works too
//	go run ./fasthttp -dial HOST:7004      # and the client there
//
// Two lines differ from the same program on plain TCP.
package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

const timeout = time.Minute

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
	server := &fasthttp.Server{ReadTimeout: timeout, WriteTimeout: timeout, Handler: func(c *fasthttp.RequestCtx) {
		if c.IsPost() && string(c.Path()) == "/stop" {
			stop()
			<-c.Done() // Shutdown has begun, and waits for this request
		}
		c.Response.Header.Set("Seen", fmt.Sprintf("request %d of its connection", c.ConnRequestNum()))
		c.SetContentType("application/octet-stream")
		c.SetBody(c.PostBody())
	}}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return server.Shutdown()
	}
}

func dial(address string) (net.Conn, error) {
	return transport.Dial("tcp", address) // was net.Dial
}

func call(_ context.Context, address string) error {
	client := &fasthttp.Client{Dial: dial, MaxIdleConnDuration: timeout}
	defer client.CloseIdleConnections()
	var request fasthttp.Request
	var response fasthttp.Response
	request.Header.SetMethod(fasthttp.MethodPost)
	for _, step := range []struct {
		path string
		size int
	}{{"/echo", 64}, {"/echo", demo.Large}, {"/stop", 64}} {
		request.SetRequestURI("http://" + address + step.path)
		request.SetBody(demo.Payload(step.size))
		if err := client.DoTimeout(&request, &response, timeout); err != nil {
			return err
		}
		if !bytes.Equal(response.Body(), request.Body()) {
			return fmt.Errorf("%s: status %d, and the echo differs from what was sent", step.path, response.StatusCode())
		}
		fmt.Printf("%s: %d bytes echoed as %s\n", step.path, step.size, response.Header.Peek("Seen"))
	}
	return nil
}
