//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

var program = proctest.Register("prometheus", demo.Example{Serve: serve, Call: scrape}.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

// The program is held to each link, since by default its one request may come before its lane.
func TestScrape(t *testing.T) {
	for links, lines := range map[string][]string{
		"shm": {`connections_open{link="shm"} 2`, `connections_total{link="tcp"} 0`, `locked_bytes{link="rdma"} 0`},
		"tcp": {`connections_total{link="tcp"} 2`, `fallbacks_total{link="shm",reason="disabled"} 1`, `written_bytes_total{link="shm"} 0`},
	} {
		output := proctest.Run(t, program.Cmd().WithEnv("RINGLANE_LINKS="+links, exampletest.Patience))
		for _, line := range lines {
			if !strings.Contains(output, "\nringlane_"+line+"\n") {
				t.Errorf("with links %q, %s is missing from:\n%s", links, line, output)
			}
		}
	}
}
