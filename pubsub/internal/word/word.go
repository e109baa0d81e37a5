// Package word stores to words that have one writer and atomic readers, for less than
// package sync/atomic takes. On amd64 an atomic store is a locked instruction, and the few
// that Receive would need for each message take as long as all its other work.
package word

import "sync/atomic"

// Increment adds 1 to a counter that no other goroutine writes meanwhile.
func Increment(w *atomic.Uint64) { Store(w, w.Load()+1) }
