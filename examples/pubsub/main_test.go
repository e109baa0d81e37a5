//go:build linux

package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

var program = proctest.Register("pubsub", func(args []string) error {
	if err := flag.CommandLine.Parse(args); err != nil {
		return err
	}
	return run(context.Background())
})

func TestMain(m *testing.M) { proctest.Main(m) }

func wantLines(t *testing.T, output string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(output, line) {
			t.Errorf("no %q in:\n%s", line, output)
		}
	}
}

func TestOneHost(t *testing.T) {
	port := fmt.Sprint(":", 10000+rand.IntN(20000))
	for _, flags := range [][]string{
		{"-group", "239.255.74.0" + port},
		{"-unicast", "127.74.0.1" + port, "-replay"},
		{"-network", "shm", "-name", t.TempDir(), "-lossless", "-rate", "0"},
	} {
		flags = append(flags, "-count", "3000", "-prefix", "md.eq.", "-patterns", "*.*.ACME, md.*.GLOBEX")
		wantLines(t, proctest.Run(t, program.Cmd(flags...)),
			"publisher: 3000 quotes",
			`subscriber to ACME: 1000 quotes, 0 lost, the last "ACME 109.97"`,
			"subscriber to GLOBEX,INITECH: 2000 quotes, 0 lost",
			"subscriber to *: 3000 quotes, 0 lost",
			"md.*.GLOBEX: 2000 quotes, 0 lost")
	}
}

func TestLabTwoHosts(t *testing.T) {
	labtest.Need(t)
	// Otherwise the publisher would be gone before a subscriber that had paused could ask for repairs.
	common := []string{"-network", "ud", "-interface", labtest.Interface, "-lossless"}
	subscriber := labtest.Peer.Start(t, program.Cmd(append(common, "-role", "subscribe", "-topics", "ACME")...))
	subscriber.Expect("listening")
	proctest.Run(t, program.Cmd(append(common, "-role", "publish", "-wait", "1", "-count", "3000")...))
	wantLines(t, subscriber.Success(), "subscriber to ACME: 1000 quotes, 0 lost")
}
