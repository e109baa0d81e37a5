package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"time"

	"github.com/coder/websocket"

	"github.com/ringlane/ringlane/examples/internal/demo"
)

const (
	maxBody     = 16 << 20
	readTimeout = time.Minute
)

func serve(ctx context.Context, address string, ready func(net.Addr)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	behind, err := listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	config, _ := demo.TLS()
	backend := &http.Server{Handler: http.HandlerFunc(echo), TLSConfig: config, ReadHeaderTimeout: readTimeout}
	defer backend.Close()
	go backend.ServeTLS(behind, "", "") //nolint:errcheck // the proxy reports a backend that is down
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: behind.Addr().String()})
	proxy.Transport = newTransport()

	mux := http.NewServeMux()
	server := &http.Server{Handler: mux, Protocols: new(http.Protocols), ReadHeaderTimeout: readTimeout}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	stopping := make(chan struct{})
	server.RegisterOnShutdown(func() { close(stopping) })
	mux.HandleFunc("/echo", echo)
	mux.HandleFunc("/socket", echoSocket)
	mux.Handle("/proxy", proxy)
	mux.HandleFunc("POST /stop", func(w http.ResponseWriter, r *http.Request) {
		stop()
		<-stopping
		echo(w, r) // Shutdown waits for this
	})

	l, err := listen(address)
	if err != nil {
		return err
	}
	ready(l.Addr())
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return server.Shutdown(context.Background())
	}
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Served-Over", r.Proto)
	_, _ = w.Write(body) // only the client can tell whether it arrived
}

func echoSocket(w http.ResponseWriter, r *http.Request) {
	socket, err := websocket.Accept(w, r, nil)
	if err != nil {
		return // Accept has answered
	}
	defer socket.CloseNow() //nolint:errcheck // it is already closed after a clean end
	for {
		kind, message, err := socket.Read(r.Context())
		if err != nil || socket.Write(r.Context(), kind, message) != nil {
			return
		}
	}
}
