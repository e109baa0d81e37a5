//go:build amd64 && !race

package word

import (
	"sync/atomic"
	"unsafe"
)

// Store is a store with release order: whoever loads the value also sees what the caller
// did before. Unlike an atomic store, it may be overtaken by the caller's later loads.
//
// On amd64 every store has that order, and the compiler does not move one past other accesses.
func Store(w *atomic.Uint64, value uint64) { *(*uint64)(unsafe.Pointer(w)) = value }
