package message_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/message"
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

// connect returns a connection to a server that sends each message back.
func connect() *message.Conn {
	ctx := context.Background()
	l := must(transport.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	go func() {
		c := must(message.Open(ctx, must(l.Accept()), message.Config{}))
		defer c.Close()
		for {
			m, err := c.Receive() // releases the message before
			if err != nil {
				return
			}
			check(c.Send(must(m.Bytes())))
		}
	}()
	return must(message.Open(ctx, must(transport.Dial("tcp", l.Addr().String())), message.Config{}))
}

func Example() {
	c := connect() // transport.Dial, then message.Open
	defer c.Close()

	check(c.Send([]byte("hello")))
	m := must(c.Receive())
	fmt.Printf("%s\n", must(m.Bytes()))
	check(m.Release())

	_, err := m.Bytes()
	fmt.Println(err == message.ErrReleased)
	// Output:
	// hello
	// true
}

// The same calls build a message in the send ring or, as here, in a pooled buffer.
func ExampleConn_Reserve() {
	c := connect()
	defer c.Close()

	draft := must(c.Reserve(4 << 20))
	p := must(draft.Bytes())[:0]
	for i := range uint32(1_000_000) {
		p = binary.LittleEndian.AppendUint32(p, i)
	}
	check(draft.Send(len(p)))

	m := must(c.Receive())
	fmt.Println(m.Len(), "bytes, ending in", binary.LittleEndian.Uint32(must(m.Bytes())[m.Len()-4:]))
	check(m.Release())
	// Output: 4000000 bytes, ending in 999999
}

func ExampleConn_ReceiveBatch() {
	c := connect()
	defer c.Close()
	check(c.SendBatch([][]byte{[]byte("one"), []byte("two"), []byte("three")}))
	check(c.CloseWrite())

	batch := make([]message.Message, 64)
	for {
		n, err := c.ReceiveBatch(batch)
		if err != nil {
			fmt.Println(err)
			return
		}
		for _, m := range batch[:n] {
			fmt.Printf("%s\n", must(m.Bytes()))
		}
	}
	// Output:
	// one
	// two
	// three
	// EOF
}
