// This program uses the libibverbs module as its documentation says.
package main

import (
	"fmt"

	"github.com/ringlane/ringlane/transport"
	_ "github.com/ringlane/ringlane/verbs/libibverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

func main() {
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer l.Close()
	for _, p := range provider.Registered() {
		fmt.Println("provider", p.Name)
	}
}

// Output: provider libibverbs
