// Command prometheus exports Ringlane's counters to Prometheus, and logs its
// choice of links through log/slog.
//
//	go run ./prometheus                      # serves, scrapes itself and prints
//	go run ./prometheus -listen :7005        # serves /metrics until interrupted
//	go run ./prometheus -dial HOST:7005      # scrapes that, and prints
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/transport/promstats"
)

func main() {
	transport.SetLogger(slog.Default()) // at the default level, only fallbacks that you can fix
	demo.Example{Serve: serve, Call: scrape}.Main()
}

func serve(ctx context.Context, address string, ready func(net.Addr)) error {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(promstats.NewCollector())
	l, err := transport.Listen("tcp", address)
	if err != nil {
		return err
	}
	ready(l.Addr())
	server := &http.Server{Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { server.Close() })
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func scrape(ctx context.Context, address string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DialContext: transport.DialContext}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	fmt.Printf("%s", text)
	return err
}
