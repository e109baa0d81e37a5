//go:build linux

package main

import (
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

var program = proctest.Register("read", func(args []string) error {
	os.Args = append(os.Args[:1], args...)
	main()
	return nil
})

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLabReadsFromAnotherHost(t *testing.T) {
	labtest.Need(t)
	server := labtest.Peer.Start(t, program.Cmd("serve", labtest.Peer.IPv4().String()+":0", "hello"))
	addr := strings.TrimPrefix(server.Line(), "listening on ")
	for range 2 {
		if out := labtest.Self.Run(t, program.Cmd("fetch", addr)); out != "\"hello\"\n" {
			t.Errorf("it printed %q", out)
		}
	}
	server.Kill()
	if log := server.Stderr(); log != "" {
		t.Errorf("the server logged %q", log)
	}
}
