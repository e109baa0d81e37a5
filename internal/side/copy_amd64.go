package side

import "golang.org/x/sys/cpu"

// From 1 MiB up, Go's copy bypasses the caches. On Intel's server processors that
// takes about twice as long as REP MOVSB, and leaves the reader to fetch the bytes from memory.
const (
	minString  = 512 << 10 // smaller blocks fit the core's cache, where Go's copy is as fast
	stringStep = 1 << 20   // the instruction cannot be preempted
)

// Copy is the built-in copy, for slices that may be large and do not overlap.
func Copy(to, from []byte) int {
	if len(from) < minString {
		return copy(to, from)
	}
	return copyLarge(to, from)
}

func copyLarge(to, from []byte) int {
	if !cpu.X86.HasERMS {
		return copy(to, from)
	}
	n := min(len(to), len(from))
	for at := 0; at < n; at += stringStep {
		moveString(&to[at], &from[at], min(stringStep, n-at))
	}
	return n
}

//go:noescape
func moveString(to, from *byte, n int)
