package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/transfer"
	"github.com/ringlane/ringlane/transport"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// connect joins two engines, which would usually be in two processes.
func connect(ctx context.Context, client, server *transfer.Engine) (toServer, toClient *transfer.Peer) {
	l := must(transport.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	accepted := make(chan *transfer.Peer)
	go func() { accepted <- must(server.Open(ctx, must(l.Accept()))) }()
	return must(client.Open(ctx, must(transport.Dial("tcp", l.Addr().String())))), <-accepted
}

func Example() {
	ctx := context.Background()
	client, server := must(transfer.NewEngine(nil)), must(transfer.NewEngine(nil))
	defer client.Close()
	defer server.Close()
	toServer, toClient := connect(ctx, client, server)

	// The server stores a value, and sends its handle.
	value := must(server.Alloc(11, transfer.RemoteRead))
	copy(value.Bytes(), "hello world")
	check(toClient.Notify(ctx, value.Handle()))

	// The client reads two parts of it.
	handle := transfer.Handle(must(toServer.Receive(ctx)))
	local := must(client.Alloc(10, 0))
	check(toServer.Read(ctx, local, handle,
		transfer.Range{Local: 0, Remote: 6, Length: 5},
		transfer.Range{Local: 5, Remote: 0, Length: 5}))
	fmt.Printf("%s\n", local.Bytes())
	// Output: worldhello
}

// Several batches are in flight at once, and each tells the server when it has landed.
func ExamplePeer_StartWrite() {
	ctx := context.Background()
	client, server := must(transfer.NewEngine(nil)), must(transfer.NewEngine(nil))
	defer client.Close()
	defer server.Close()
	toServer, toClient := connect(ctx, client, server)
	target := must(server.Alloc(12, transfer.RemoteRead|transfer.RemoteWrite))
	source := must(client.Register([]byte("one two six "), 0))

	batches := make([]transfer.Batch, 3)
	for i := range batches {
		b, at := &batches[i], int64(4*i)
		b.Local, b.Remote = source, target.Handle()
		b.Ranges, b.Notice = []transfer.Range{{Local: at, Remote: at, Length: 4}}, []byte{byte(i)}
		check(toServer.StartWrite(ctx, b))
	}
	for i := range batches {
		check(batches[i].Wait(ctx))
	}

	for range batches {
		must(toClient.Receive(ctx))
	}
	fmt.Printf("%q\n", target.Bytes())
	// Output: "one two six "
}
