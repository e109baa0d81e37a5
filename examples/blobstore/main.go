// Blobstore is a cache of large values. Clients write and read the server's memory
// with package transfer, so one stored value serves all readers, and the server's
// program never touches its bytes.
//
//	blobstore                      # a server and a client in one process
//	blobstore -listen HOST:PORT
//	blobstore -dial HOST:PORT
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transfer"
)

var example = demo.Example{Serve: serve, Call: call}

func main() { example.Main() }

// A request and its answer each travel as a notice, in JSON.
type request struct {
	Op   string // "put", "commit", "get" or "stop"
	Key  string
	Size int
}

type answer struct {
	Handle transfer.Handle
	Error  string
}

const readers = 4

// call stores one value, and has several clients read it at once.
func call(ctx context.Context, address string) error {
	engine, err := transfer.NewEngine(nil)
	if err != nil {
		return err
	}
	defer engine.Close()
	writer, err := dial(ctx, engine, address)
	if err != nil {
		return err
	}
	value := demo.Payload(demo.Large)
	if err := writer.put(ctx, "model", value); err != nil {
		return err
	}
	fmt.Println("stored", len(value), "bytes")

	var reading sync.WaitGroup
	errs := make([]error, readers)
	for i := range readers {
		reading.Go(func() { errs[i] = check(ctx, engine, address, value) })
	}
	reading.Wait()
	if err := errors.Join(errs...); err != nil {
		return err
	}
	fmt.Println(readers, "readers got the same bytes")

	_, err = writer.get(ctx, "missing")
	fmt.Println(err)
	_, err = writer.ask(ctx, request{Op: "stop"})
	return err
}

func check(ctx context.Context, engine *transfer.Engine, address string, want []byte) error {
	c, err := dial(ctx, engine, address)
	if err != nil {
		return err
	}
	defer c.peer.Close()
	got, err := c.get(ctx, "model")
	if err != nil {
		return err
	}
	defer got.Close()
	if !bytes.Equal(got.Bytes(), want) {
		return errors.New("a reader got other bytes")
	}
	return nil
}
