//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

var nodeRole = proctest.Register("node", func(args []string) error { return runNode(args[0]) })

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLogOutlivesLeader(t *testing.T) {
	node := nodeRole.Cmd("127.0.0.1:0").WithEnv("RINGLANE_LINKS=shm", exampletest.Patience) // or a connection might begin on TCP
	check(t, "shm", proctest.Start(t, node), proctest.Start(t, node), proctest.Start(t, node))
}

func TestLabLogOutlivesLeader(t *testing.T) {
	labtest.Need(t)
	start := func(g labtest.Guest) *proctest.Proc {
		// Two nodes share a guest, and would otherwise meet on shm.
		return g.Start(t, nodeRole.Cmd(g.IPv4().String()+":0").WithEnv("RINGLANE_LINKS=rdma", exampletest.Patience))
	}
	check(t, "rdma", start(labtest.Self), start(labtest.Peer), start(labtest.Peer))
}

func TestPlainForm(t *testing.T) {
	if output := exampletest.RunPlainForm(t); strings.Count(output, "a survivor holds 50 entries") != 2 {
		t.Errorf("on package net it printed:\n%s", output)
	}
}

func check(t *testing.T, link string, nodes ...*proctest.Proc) {
	var members []member
	for _, p := range nodes {
		members = append(members, member{address: p.Line(), kill: p.Kill, ask: func(command string) (string, error) {
			p.Send(command)
			return p.Line(), nil
		}})
	}
	survivors, err := outliveLeader(members, t.Output())
	if err != nil || len(survivors) != 2 {
		t.Fatalf("%d survivors: %v", len(survivors), err)
	}
	for _, m := range survivors {
		links, _ := m.ask("links")
		exampletest.OnlyOn(t, links, link)
	}
}
