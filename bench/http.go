//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
)

func httpServer(v *service) error {
	l, err := v.listen()
	if err != nil {
		return err
	}
	body := payload(v.Size)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = []string{"application/octet-stream"}
		w.Header()["Content-Length"] = []string{strconv.Itoa(len(body))}
		_, _ = w.Write(body)
	})}
	context.AfterFunc(v.ctx, func() { server.Close() })
	v.ready <- l.Addr().String()
	return server.Serve(l)
}

// httpClient has as many callers as connections, sharing one http.Transport.
func httpClient(t *trial) error {
	var mu sync.Mutex
	var conns []stream
	pool := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			c, err := t.dial()
			mu.Lock()
			defer mu.Unlock()
			conns = append(conns, c)
			return c, err
		},
		MaxConnsPerHost:     t.Conns,
		MaxIdleConnsPerHost: t.Conns,
	}
	defer pool.CloseIdleConnections()
	req, err := http.NewRequestWithContext(t.ctx, http.MethodGet, "http://bench/", nil)
	if err != nil {
		return err
	}
	want, in := payload(t.Size), t.replies()
	get := func(into []byte) error {
		resp, err := pool.RoundTrip(req)
		if err != nil {
			return err
		}
		if resp.ContentLength != int64(len(into)) {
			err = fmt.Errorf("got %s with %d bytes, want %d", resp.Status, resp.ContentLength, len(into))
		} else {
			_, err = io.ReadFull(resp.Body, into)
		}
		return errors.Join(err, resp.Body.Close())
	}
	checked := func(w *worker) error { return cmp.Or(get(in[w.index]), compare(want, in[w.index])) }
	if err := t.warmUp(t.Conns, func(w *worker) error { return w.repeat(func() error { return checked(w) }) }); err != nil {
		return err
	}
	err = t.measure(t.Conns, func(w *worker) error {
		return t.timeEach(w, func() error { return get(in[w.index]) })
	})
	mu.Lock()
	defer mu.Unlock()
	return errors.Join(err, t.checkLinks(conns...))
}
