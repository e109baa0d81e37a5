//go:build linux

package exampletest

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/streamtest"
)

var transportUse = regexp.MustCompile(`\btransport\.(\w+)`)

// RunPlainForm checks that the example in the current directory names package
// transport once to listen and once to dial. In a long run it goes on to put
// package net in those two places, and returns that program's output.
func RunPlainForm(t *testing.T) string {
	dir, replace := t.TempDir(), map[string]string{}
	paths, err := filepath.Glob("*.go")
	streamtest.Must(t, err)
	var uses []string
	for _, path := range paths {
		source, err := os.ReadFile(path)
		streamtest.Must(t, err)
		for _, use := range transportUse.FindAllSubmatch(source, -1) {
			uses = append(uses, string(use[1]))
		}
		plain := strings.Replace(transportUse.ReplaceAllString(string(source), "net.$1"), `"github.com/ringlane/ringlane/transport"`, "", 1)
		replace[path] = filepath.Join(dir, path)
		streamtest.Must(t, os.WriteFile(replace[path], []byte(plain), 0o666))
	}
	if len(uses) != 2 || uses[0] != "Listen" || !strings.HasPrefix(uses[1], "Dial") {
		t.Fatalf("the example uses %v of package transport, want only a listen and a dial", uses)
	}

	labtest.NeedLong(t)
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replace})
	streamtest.Must(t, err)
	overlayPath := filepath.Join(dir, "overlay.json")
	streamtest.Must(t, os.WriteFile(overlayPath, overlay, 0o666))
	output := proctest.Run(t, proctest.Command("go", "run", "-overlay", overlayPath, "."))
	if _, line := splitLast(output); line != fmt.Sprintf(demo.LinksFormat, 0, 0, 0) {
		t.Errorf("the plain form still uses Ringlane: %s", line)
	}
	return output
}
