package transport_test

import (
	"fmt"
	"log"
	"net"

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

// A member of a group that reads datagrams where the device put them.
func ExamplePacketConn_BorrowBatch() {
	c, err := transport.ListenMulticast("ud", nil, &net.UDPAddr{IP: net.IPv4(239, 1, 2, 3), Port: 7400})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	batch := make([]transport.Packet, 32)
	for {
		n, err := c.(*transport.PacketConn).BorrowBatch(batch)
		if err != nil {
			log.Fatal(err)
		}
		for _, p := range batch[:n] {
			fmt.Println(len(p.Data), "bytes from", p.Addr)
		}
	}
}
