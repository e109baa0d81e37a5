package expvars_test

import (
	"encoding/json"
	"expvar"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/transport/expvars"
)

func Example() {
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	dialer := transport.Dialer{Options: transport.Options{Links: []transport.Link{transport.LinkTCP}}}
	c, err := dialer.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Fprint(c, "hello")

	// This is what /debug/vars serves under "ringlane".
	var links map[string]transport.LinkStats
	if err := json.Unmarshal([]byte(expvar.Get(expvars.Name).String()), &links); err != nil {
		log.Fatal(err)
	}
	fmt.Println("tcp:", links["tcp"].Open, "open,", links["tcp"].BytesWritten, "bytes written")
	fmt.Println("shm passed over:", links["shm"].Fallbacks)
	// Output:
	// tcp: 1 open, 5 bytes written
	// shm passed over: map[disabled:1]
}
