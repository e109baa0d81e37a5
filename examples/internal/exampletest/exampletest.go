//go:build linux

// Package exampletest runs an example's server and client as two processes and
// checks what they print, and on which link they ran.
package exampletest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/streamtest"
)

// OnHost checks the example on shm, with a client that is held to tcp, and as
// one process. The role runs [demo.Example.Run]; want is the client's output.
//
// A client in a process of its own is held to its link. By default it would not
// wait for a server that is slow to greet, and a short example could end on TCP.
func OnHost(t *testing.T, role proctest.Role, want string) {
	for _, link := range []string{"shm", "tcp"} {
		t.Run(link, func(t *testing.T) {
			server := proctest.Start(t, role.Cmd("-listen", "127.0.0.1:0").WithEnv(Patience))
			check(t, server, role.Cmd().WithEnv("RINGLANE_LINKS="+link, Patience), link, want)
		})
	}
	// With the defaults every run must work, but on a busy host not every run is all on shm.
	t.Run("one process", func(t *testing.T) {
		streamtest.Eventually(t, "a run with every connection on shm", func() bool {
			line := checkOutput(t, proctest.Run(t, role.Cmd()), want)
			t.Log(line)
			return t.Failed() || isOnlyOn(t, line, "shm")
		})
	})
	t.Run("plain form", func(t *testing.T) {
		if got, _ := splitLast(RunPlainForm(t)); got != want {
			t.Errorf("on package net it printed:\n%s\nwant:\n%s", got, want)
		}
	})
}

// InLab checks the example on rdma, between two guests.
func InLab(t *testing.T, role proctest.Role, want string) {
	labtest.Need(t)
	server := labtest.Peer.Start(t, role.Cmd("-listen", labtest.Peer.IPv4().String()+":0").WithEnv(Patience))
	check(t, server, role.Cmd().WithEnv("RINGLANE_LINKS=rdma", Patience), "rdma", want)
}

// Patience keeps a connection whose handshake is slow from counting as one on TCP.
const Patience = "RINGLANE_HANDSHAKE_TIMEOUT=30s"

func check(t *testing.T, server *proctest.Proc, client proctest.Cmd, link, want string) {
	client.Args = append(client.Args, "-dial", strings.TrimPrefix(server.Line(), "listening on "))
	OnlyOn(t, checkOutput(t, proctest.Run(t, client), want), link)
	if _, line := splitLast(server.Success()); count(t, line)[link] == 0 {
		t.Errorf("the server says %q, want some on %s", line, link)
	}
}

// checkOutput returns the last line, which counts the links.
func checkOutput(t *testing.T, output, want string) string {
	got, line := splitLast(output)
	if got != want {
		t.Errorf("the client printed:\n%s\nwant:\n%s", got, want)
	}
	return line
}

func splitLast(output string) (before, line string) {
	output = strings.TrimSuffix(output, "\n")
	i := strings.LastIndexByte(output, '\n') + 1
	return output[:i], output[i:]
}

// OnlyOn checks that a line from [demo.Links] has connections on one link and no other.
func OnlyOn(t *testing.T, line, link string) {
	t.Helper()
	if !isOnlyOn(t, line, link) {
		t.Errorf("%q, want all on %s", line, link)
	}
}

func isOnlyOn(t *testing.T, line, link string) bool {
	t.Helper()
	for name, n := range count(t, line) {
		if (n > 0) != (name == link) {
			return false
		}
	}
	return true
}

func count(t *testing.T, line string) map[string]int {
	t.Helper()
	var shm, rdma, tcp int
	if _, err := fmt.Sscanf(line, demo.LinksFormat, &shm, &rdma, &tcp); err != nil {
		t.Fatalf("%q: %v", line, err)
	}
	return map[string]int{"shm": shm, "rdma": rdma, "tcp": tcp}
}
