//go:build !amd64 || race

package word

import "sync/atomic"

// Store is a store with release order: whoever loads the value also sees what the caller
// did before.
func Store(w *atomic.Uint64, value uint64) { w.Store(value) }
