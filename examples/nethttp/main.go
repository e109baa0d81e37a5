// Command nethttp runs net/http over Ringlane: HTTP/1.1, HTTP/2, a WebSocket
// upgrade, a reverse proxy to a TLS backend, and Shutdown with a request in
// flight.
//
//	go run ./nethttp                      # both ends, on this host
//	go run ./nethttp -listen :7002        # or the server here; curl works too
//	go run ./nethttp -dial HOST:7002      # and the client there
//
// Two lines differ from the same program on plain TCP.
package main

import (
	"context"
	"net"
	"net/http"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

var example = demo.Example{Serve: serve, Call: call}

func main() { example.Main() }

func listen(address string) (net.Listener, error) {
	return transport.Listen("tcp", address) // was net.Listen
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	return new(transport.Dialer).DialContext(ctx, network, address) // was net.Dialer
}

func newTransport() *http.Transport {
	_, config := demo.TLS()
	// With a dialer of its own, a Transport tries HTTP/2 only if told to.
	return &http.Transport{DialContext: dial, TLSClientConfig: config, ForceAttemptHTTP2: true}
}
