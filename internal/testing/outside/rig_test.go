//go:build linux && !race

package outside

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const module = "github.com/ringlane/ringlane"

// timeout allows for compiling the standard library.
const timeout = 10 * time.Minute

// patient keeps a program from reporting TCP when a busy host delays its handshake.
var patient = []string{"RINGLANE_HANDSHAKE_TIMEOUT=30s"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var root = must(filepath.Abs("../../.."))

// run returns the output of a command that must succeed.
func run(t *testing.T, dir string, env []string, args ...string) string {
	t.Helper()
	p := proctest.Start(t, proctest.Cmd{Args: args, Dir: dir, Env: env})
	p.Timeout = timeout
	return strings.TrimSpace(p.Success())
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o666); err != nil {
		t.Fatal(err)
	}
	return path
}

func read(path string) string { return string(must(os.ReadFile(path))) }
