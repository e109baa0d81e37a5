// Echo is a server that sends each message back, or a client that checks one.
//
//	echo listen|dial LINK ADDRESS
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"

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

func main() {
	network, address := os.Args[2], os.Args[3]
	if os.Args[1] == "listen" {
		l := must(transport.Listen(network, address))
		fmt.Println(l.Addr())
		serve(must(l.Accept()))
	} else {
		call(must(transport.Dial(network, address)))
	}
}

func serve(conn net.Conn) {
	c := must(message.Open(context.Background(), conn, message.Config{}))
	for {
		m, err := c.Receive()
		if err == io.EOF {
			check(c.Close())
			return
		}
		check(err)
		check(c.Send(must(m.Bytes())))
		check(m.Release())
	}
}

func call(conn net.Conn) {
	c := must(message.Open(context.Background(), conn, message.Config{Checksum: true}))
	for i, n := range []int{5, 600_000, 600_000, 0, 700_000, 600_000} {
		p := bytes.Repeat([]byte{byte(i)}, n)
		check(c.Send(p))
		m := must(c.Receive())
		if !bytes.Equal(must(m.Bytes()), p) {
			log.Fatalf("message %d came back changed", i)
		}
		check(m.Release())
	}
	fmt.Println(conn.(*transport.Conn).Link(), c.Stats())
	check(c.Close())
}
