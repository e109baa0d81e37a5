//go:build linux

package main

import (
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

var program = proctest.Register("loopback", func(args []string) error {
	os.Args = append(os.Args[:1], args...)
	main()
	return nil
})

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLabReads(t *testing.T) {
	labtest.Need(t)
	if out := labtest.Self.Run(t, program.Cmd(labtest.Self.IPv4().String())); strings.TrimSpace(out) != "read by the device" {
		t.Errorf("it printed %q", out)
	}
}
