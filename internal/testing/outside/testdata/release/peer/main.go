// Peer is one end of a connection, written against the first release's API.
//
//	peer listen NETWORK[:LINKS] ADDRESS   prints its address, and serves for ever
//	peer dial NETWORK[:LINKS] ADDRESS     checks one connection, and prints the link at each end
//
// The dialer sends a stream and half-closes. The listener echoes it and adds the name of its link.
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"strings"

	"github.com/ringlane/ringlane/transport"
)

// size is more than the largest default ring.
const size = 1<<20 + 4099

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	network, links, _ := strings.Cut(os.Args[2], ":")
	var options transport.Options
	for name := range strings.FieldsFuncSeq(links, func(r rune) bool { return r == ',' }) {
		var link transport.Link
		check(link.UnmarshalText([]byte(name)))
		options.Links = append(options.Links, link)
	}
	if os.Args[1] == "dial" {
		c, err := (&transport.Dialer{Options: options}).Dial(network, os.Args[3])
		if err != nil {
			fmt.Println("no connection:", err)
			return
		}
		call(c.(*transport.Conn))
		return
	}
	l, err := (&transport.ListenConfig{Options: options}).Listen(context.Background(), network, os.Args[3])
	check(err)
	fmt.Println(l.Addr())
	for {
		c, err := l.Accept()
		check(err)
		go echo(c)
	}
}

func echo(c net.Conn) {
	defer c.Close()
	link := c.(*transport.Conn).Link()
	if _, err := io.Copy(c, c); err != nil {
		log.Print(err)
		return
	}
	fmt.Fprint(c, link)
}

func call(c *transport.Conn) {
	link := c.Link()
	sent := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		if _, err := c.Write(sent); err != nil {
			log.Print(err)
		}
		if err := c.CloseWrite(); err != nil {
			log.Print(err)
		}
	}()
	got, err := io.ReadAll(c)
	if len(got) == 0 {
		fmt.Println("no connection:", err) // a listener without tcp resets plain clients
		return
	}
	check(err)
	theirs, whole := bytes.CutPrefix(got, sent)
	if !whole {
		log.Fatalf("the echo of %d bytes is wrong, and has %d", size, len(got))
	}
	check(c.Close())
	fmt.Println(link, string(theirs))
}
