//go:build !race

package labtest

// Race says that the race detector is on, so that large counts must be cut.
const Race = false
