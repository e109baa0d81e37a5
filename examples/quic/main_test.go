//go:build linux

package main

import (
	"log"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/model"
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
	}[args[0]], args[1], args[2])
})

func TestMain(m *testing.M) { proctest.Main(m) }

func TestFastPaths(t *testing.T) {
	const want = "1048576 bytes echoed\nsegmentation offload: true\n"
	ours, theirs := proctest.Run(t, program.Cmd("ringlane", "udp4", "127.0.0.1:0")), proctest.Run(t, program.Cmd("net", "udp4", "127.0.0.1:0"))
	// A host with a low net.core.rmem_max gets a warning on package net too.
	if !strings.HasSuffix(ours, want) || strings.Count(ours, "\n") > strings.Count(theirs, "\n") || strings.Contains(ours, "Not a *net.UDPConn") {
		t.Errorf("on Ringlane it printed:\n%s\nand on package net:\n%s", ours, theirs)
	}
	if bare := proctest.Run(t, program.Cmd("bare", "udp4", "127.0.0.1:0")); !strings.Contains(bare, "Not a *net.UDPConn") || !strings.Contains(bare, "offload: false") {
		t.Errorf("with only the methods of net.PacketConn it printed:\n%s", bare)
	}
}

func overUD(t *testing.T, address string) {
	if out := proctest.Run(t, program.Cmd("ringlane", "ud", address)); !strings.Contains(out, "1048576 bytes echoed") {
		t.Errorf("on %s it printed:\n%s", address, out)
	}
}

func TestOverUD(t *testing.T) {
	if c, err := net.ListenPacket("udp6", "[::1]:0"); err != nil || c.Close() != nil {
		t.Skip("the stand-in socket needs IPv6 on lo")
	}
	model.Start(t)
	overUD(t, "127.0.0.1:0")
}

func TestLabOverUD(t *testing.T) {
	labtest.Need(t)
	overUD(t, net.JoinHostPort(labtest.Self.IPv4().String(), "0"))
}
