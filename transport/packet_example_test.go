package transport_test

import (
	"fmt"
	"log"

	"github.com/ringlane/ringlane/transport"
)

// With "ud" and the address of an RDMA interface, the same code uses RDMA.
func ExampleListenPacket() {
	c, err := transport.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	if _, err := c.WriteTo([]byte("hello"), c.LocalAddr()); err != nil {
		log.Fatal(err)
	}
	b := make([]byte, 1500)
	n, _, err := c.ReadFrom(b)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", b[:n])
	// Output: hello
}

// On "ud" the lent bytes are those that the device wrote.
func ExamplePacketConn_BorrowBatch() {
	c, err := transport.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if _, err := c.WriteTo([]byte("hello"), c.LocalAddr()); err != nil {
		log.Fatal(err)
	}

	batch := make([]transport.Packet, 32)
	n, err := c.(*transport.PacketConn).BorrowBatch(batch)
	if err != nil {
		log.Fatal(err)
	}
	for _, p := range batch[:n] {
		fmt.Printf("%s from %v\n", p.Data, p.Addr.Addr())
	}
	// Output: hello from 127.0.0.1
}
