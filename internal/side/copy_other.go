//go:build !amd64

package side

// Copy is the built-in copy, for slices that may be large and do not overlap.
func Copy(to, from []byte) int { return copy(to, from) }
