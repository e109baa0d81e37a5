//go:build linux

package main

import (
	"os"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

var program = proctest.Register("devices", func(args []string) error {
	os.Args = append(os.Args[:1], args...)
	main()
	return nil
})

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLabListsTheDevice(t *testing.T) {
	labtest.Need(t)
	out := labtest.Self.Run(t, program.Cmd())
	for _, want := range []string{labtest.Device() + ": GUID", "port 1: active, Ethernet", labtest.Self.IPv4().String() + " (RoCE v2)"} {
		if !strings.Contains(out, want) {
			t.Errorf("no %q in:\n%s", want, out)
		}
	}
}
