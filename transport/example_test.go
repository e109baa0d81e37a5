package transport_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/ringlane/ringlane/transport"
)

func echoServer() net.Listener {
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		c, err := l.Accept()
		if err != nil {
			return
		}
		defer c.Close()
		_, _ = io.Copy(c, c)
	}()
	return l
}

func Example() {
	l := echoServer()
	defer l.Close()

	c, err := transport.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Println(err)
		return
	}
	defer c.Close()

	fmt.Fprintln(c, "hello")
	var reply string
	_, _ = fmt.Fscan(c, &reply)
	fmt.Println(reply)
	// Output: hello
}

// A frame is built in the send ring and read in the receive ring, with no copy.
func ExampleConn_Reserve() {
	l := echoServer()
	defer l.Close()
	conn, err := transport.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Println(err)
		return
	}
	defer conn.Close()
	c := conn.(*transport.Conn)

	if p, err := c.Reserve(8); err == nil {
		binary.BigEndian.PutUint64(p, 42)
		_ = c.Commit(8)
	}
	if p, err := c.Peek(8); err == nil {
		fmt.Println(binary.BigEndian.Uint64(p))
	}
	_, _ = c.Discard(8)
	// Output: 42
}

func ExampleConn_Fallback() {
	l, err := net.Listen("tcp", "127.0.0.1:0") // a plain server
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	conn, err := transport.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Println(err)
		return
	}
	defer conn.Close()

	c := conn.(*transport.Conn)
	fmt.Println("link:", c.Link())
	fmt.Println("can say why:", c.Fallback() != nil)
	// Output:
	// link: tcp
	// can say why: true
}
