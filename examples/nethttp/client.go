package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/coder/websocket"

	"github.com/ringlane/ringlane/examples/internal/demo"
)

func call(ctx context.Context, address string) error {
	cleartext2 := newTransport()
	cleartext2.Protocols = new(http.Protocols)
	cleartext2.Protocols.SetUnencryptedHTTP2(true)
	http1, http2 := &http.Client{Transport: newTransport()}, &http.Client{Transport: cleartext2}
	defer http1.CloseIdleConnections()

	if err := post(ctx, http1, address, "/echo"); err != nil {
		return err
	}
	if err := post(ctx, http2, address, "/echo"); err != nil {
		return err
	}
	http2.CloseIdleConnections()
	if err := post(ctx, http1, address, "/proxy"); err != nil {
		return err
	}
	if err := chat(ctx, http1, address); err != nil {
		return err
	}
	return post(ctx, http1, address, "/stop")
}

func post(ctx context.Context, client *http.Client, address, path string) error {
	body := demo.Payload(demo.Large)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	echoed, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if !bytes.Equal(echoed, body) {
		return fmt.Errorf("%s: %s, and the echo differs from what was sent", path, response.Status)
	}
	fmt.Printf("%s: %d bytes sent over %s, served over %s\n", path, len(body), response.Proto, response.Header.Get("Served-Over"))
	return nil
}

func chat(ctx context.Context, client *http.Client, address string) error {
	socket, _, err := websocket.Dial(ctx, "ws://"+address+"/socket", &websocket.DialOptions{HTTPClient: client}) //nolint:bodyclose // the socket owns it
	if err != nil {
		return err
	}
	defer socket.CloseNow() //nolint:errcheck // it is already closed after a clean end
	if err := socket.Write(ctx, websocket.MessageText, []byte("hello")); err != nil {
		return err
	}
	_, reply, err := socket.Read(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("/socket: %q echoed over a WebSocket\n", reply)
	return socket.Close(websocket.StatusNormalClosure, "")
}
