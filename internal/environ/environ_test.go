package environ_test

import (
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/environ"
)

func TestStrays(t *testing.T) {
	for name, meant := range map[string]string{
		"RINGLANE_LINK": "RINGLANE_LINKS", "ringlane_links": "RINGLANE_LINKS", "RINGLANE_LINKS\t": "RINGLANE_LINKS",
		"RINGLANE-POLL-CORES": "RINGLANE_POLL_CORES", "RINGLANE_WIAT": "RINGLANE_WAIT", "RINGLANE_BLUEFLAME": "RINGLANE_MLX5_BLUEFLAME",
		"RINGLANE_COMPRESSION": "",
	} {
		if got := environ.Strays([]string{name + "=x=y"}); !slices.Equal(got, []environ.Stray{{name, "x=y", meant}}) {
			t.Errorf("%q: got %#v, want %q", name, got, meant)
		}
	}
	if got := environ.Strays([]string{"PATH=/bin", "RINGLANE_LINKS=tcp", "RINGLANE_MODEL=x", "RINGLANE_SERVICE_HOST=10.0.0.1", "RINGLANE_PORT=tcp://x"}); got != nil {
		t.Errorf("false alarms: %v", got)
	}
}

func TestKnownMatchesTheSource(t *testing.T) {
	root, literal, used := os.DirFS("../.."), regexp.MustCompile(`"(RINGLANE_[A-Z0-9_]+)"`), map[string]bool{}
	err := fs.WalkDir(root, ".", func(name string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && slices.Contains([]string{".git", "bench", "cmd", "examples", "internal/environ", "internal/testing", "lab", "scripts"}, name) {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") || strings.Contains(name, "testdata") {
			return err
		}
		source, err := fs.ReadFile(root, name)
		for _, match := range literal.FindAllSubmatch(source, -1) {
			used[string(match[1])] = true
		}
		return err
	})
	if got := slices.Sorted(maps.Keys(used)); err != nil || !slices.Equal(got, environ.Known) {
		t.Errorf("the library reads %q, and Known has %q (%v)", got, environ.Known, err)
	}
}

func FuzzStrays(f *testing.F) {
	f.Add("RINGLANE_LINK=tcp")
	f.Fuzz(func(t *testing.T, setting string) {
		for _, s := range environ.Strays([]string{setting}) {
			if slices.Contains(environ.Known, s.Name) || s.Meant != "" && !slices.Contains(environ.Known, s.Meant) {
				t.Errorf("%q gives %#v", setting, s)
			}
		}
	})
}
