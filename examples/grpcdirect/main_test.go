//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const output = `unary call: [direct]
compressed call: [HTTP/2]
streamed: 64 bytes
streamed: 1048576 bytes
stock client: [HTTP/2]
`

var program = proctest.Register("grpcdirect", example.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestExample(t *testing.T) {
	server := proctest.Start(t, program.Cmd("-listen", "127.0.0.1:0"))
	for _, client := range []proctest.Cmd{program.Cmd(), program.Cmd("-dial", strings.TrimPrefix(server.Line(), "listening on "))} {
		got := proctest.Run(t, client.WithEnv("RINGLANE_LINKS=shm", "RINGLANE_HANDSHAKE_TIMEOUT=30s"))
		links, ok := strings.CutPrefix(got, output)
		if !ok {
			t.Fatalf("the client printed:\n%s\nwant:\n%s", got, output)
		}
		exampletest.OnlyOn(t, strings.TrimSpace(links), "shm")
	}
	server.Success()
}
