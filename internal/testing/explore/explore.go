// Package explore runs a test under every schedule, and checks that a test
// notices when a rule is taken out of the code.
package explore

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
)

// A Pick chooses one of n alternatives, from 0.
type Pick func(n int) int

// All calls run once for every sequence of choices that it can make, until
// the test fails, and returns how many there were. run must be deterministic.
func All(t testing.TB, run func(Pick)) (schedules int) {
	type choice struct{ taken, of int }
	var path []choice
	for {
		depth := 0
		run(func(n int) int {
			if depth == len(path) {
				path = append(path, choice{0, n})
			}
			depth++
			return path[depth-1].taken
		})
		schedules++
		for len(path) > 0 && path[len(path)-1].taken == path[len(path)-1].of-1 {
			path = path[:len(path)-1]
		}
		if len(path) == 0 || t.Failed() {
			return schedules
		}
		path[len(path)-1].taken++
	}
}

// A Mutant is one rule taken out: in File, Old becomes New.
type Mutant struct{ Name, File, Old, New string }

// Kill checks that the current package's tests that match the pattern fail for each mutant.
// That takes a long run; a short one checks only that the mutants still fit the code.
func Kill(t *testing.T, pattern string, mutants ...Mutant) {
	for _, m := range mutants {
		t.Run(m.Name, func(t *testing.T) {
			overlay := m.overlay(t)
			if !labtest.Long() || labtest.Race { // mutants are built without the race detector
				return
			}
			run := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-failfast", "-overlay", overlay, "-run", pattern, ".")
			run.Env = append(os.Environ(), "RINGLANE_LONG=")
			out, _ := run.CombinedOutput()
			if !strings.Contains(string(out), "--- FAIL") {
				t.Errorf("no test failed:\n%s", out)
			}
		})
	}
}

func (m Mutant) overlay(t *testing.T) string {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	file, err := filepath.Abs(m.File)
	check(err)
	source, err := os.ReadFile(file)
	check(err)
	if n := strings.Count(string(source), m.Old); n != 1 {
		t.Fatalf("%s has %q %d times; update the mutant", m.File, m.Old, n)
	}
	dir := t.TempDir()
	mutated, overlay := filepath.Join(dir, "mutant.go"), filepath.Join(dir, "overlay.json")
	check(os.WriteFile(mutated, []byte(strings.Replace(string(source), m.Old, m.New, 1)), 0o600))
	text, err := json.Marshal(map[string]map[string]string{"Replace": {file: mutated}})
	check(err)
	check(os.WriteFile(overlay, text, 0o600))
	return overlay
}
