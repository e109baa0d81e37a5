// Package environ knows the names of Ringlane's environment variables, so that a
// misspelt one can be pointed out instead of being ignored.
package environ

import (
	"fmt"
	"slices"
	"strings"
)

const prefix = "RINGLANE_"

// Known lists the variables that the library reads. A test keeps it in step with the source.
var Known = []string{
	"RINGLANE_BACKLOG", "RINGLANE_BACKLOG_BYTES", "RINGLANE_DIR", "RINGLANE_FABRIC", "RINGLANE_FIXED_LINK", "RINGLANE_HANDSHAKE_TIMEOUT",
	"RINGLANE_INSPECT", "RINGLANE_LINKS", "RINGLANE_LOCKED_MEMORY", "RINGLANE_MLX5_BLUEFLAME", "RINGLANE_OLD_SHM_FROM_ANYONE",
	"RINGLANE_POLL_CORES", "RINGLANE_PROVIDER", "RINGLANE_RING_SIZE", "RINGLANE_STRICT_ORDERING", "RINGLANE_TRAFFIC_CLASS", "RINGLANE_WAIT",
}

// rigPrefixes start the names, after the prefix, of the variables of this repository's own tests.
var rigPrefixes = []string{"EMULATOR", "LONG", "MODEL", "ROLE", "SOAK_", "STRICT", "TEST_"}

// A Stray is a variable that looks like one of ours and is not.
type Stray struct {
	Name, Value string
	Meant       string // the known name that it resembles, if any
}

func (s Stray) String() string {
	if s.Meant != "" {
		return fmt.Sprintf("%q is not a Ringlane variable and is ignored; did you mean %s?", s.Name, s.Meant)
	}
	return fmt.Sprintf("%q is not a Ringlane variable and is ignored; the variables are %s", s.Name, strings.Join(Known, ", "))
}

// Strays examines an environment in the form of os.Environ.
func Strays(environment []string) (strays []Stray) {
	for _, setting := range environment {
		name, value, _ := strings.Cut(setting, "=")
		normal := strings.ToUpper(strings.ReplaceAll(strings.TrimSpace(name), "-", "_"))
		rest, ours := strings.CutPrefix(normal, prefix)
		// Kubernetes gives each pod such variables for a Service whose name starts with "ringlane".
		injected := strings.Contains(name, "_SERVICE_") || strings.Contains(name, "_PORT_") || strings.HasSuffix(name, "_PORT")
		if !ours || injected || slices.Contains(Known, name) || slices.ContainsFunc(rigPrefixes, func(p string) bool { return strings.HasPrefix(rest, p) }) {
			continue
		}
		strays = append(strays, Stray{name, value, nearest(rest)})
	}
	return strays
}

// nearest returns the known name that is within two edits of prefix+rest, or has rest as a part.
func nearest(rest string) (meant string) {
	const maxLength = 64
	best := 3
	for _, known := range Known {
		want := strings.TrimPrefix(known, prefix)
		edits := distance(rest[:min(len(rest), maxLength)], want)
		if len(rest) >= 4 && strings.Contains(want, rest) {
			edits = min(edits, 2)
		}
		if edits < best && edits < len(want) {
			meant, best = known, edits
		}
	}
	return meant
}

// distance returns how many bytes must be inserted, deleted or changed to turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j+1]+1, row[j]+1)
		}
	}
	return row[len(b)]
}
