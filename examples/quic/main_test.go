//go:build linux

package main

import (
	"log"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
)

// The program needs a process of its own, since quic-go logs its warning about buffers only once.
var program = proctest.Register("quic", func(args []string) error {
	log.SetOutput(os.Stdout)
	log.SetFlags(0)
	return run(os.Stdout, map[string]func(string, string) (net.PacketConn, error){
		"net": net.ListenPacket, "ringlane": transport.ListenPacket,
		"bare": func(network, address string) (net.PacketConn, error) {
			c, err := transport.ListenPacket(network, address)
			return struct{ net.PacketConn }{c}, err
		},
	}[args[0]])
})

func TestMain(m *testing.M) { proctest.Main(m) }

func TestFastPaths(t *testing.T) {
	const want = "1048576 bytes echoed\nsegmentation offload: true\n"
	ours, theirs := proctest.Run(t, program.Cmd("ringlane")), proctest.Run(t, program.Cmd("net"))
	// A host with a low net.core.rmem_max gets a warning on package net too.
	if !strings.HasSuffix(ours, want) || strings.Count(ours, "\n") > strings.Count(theirs, "\n") || strings.Contains(ours, "Not a *net.UDPConn") {
		t.Errorf("on Ringlane it printed:\n%s\nand on package net:\n%s", ours, theirs)
	}
	if bare := proctest.Run(t, program.Cmd("bare")); !strings.Contains(bare, "Not a *net.UDPConn") || !strings.Contains(bare, "offload: false") {
		t.Errorf("with only the methods of net.PacketConn it printed:\n%s", bare)
	}
}
