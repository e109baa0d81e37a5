//go:build linux

package verbs

import "unsafe"

// borrow returns s in a way that escape analysis does not follow. Passing a
// slice to an interface method would otherwise move the caller's requests to
// the heap, at an allocation a call. Providers keep no pointer into them.
//
// The stack moves only at a call, and there is none while the pointer is an integer.
func borrow[T any](s []T) []T {
	// Word by word: copying the header whole stalls on the stores just made.
	var borrowed []T
	words := (*[3]uintptr)(unsafe.Pointer(&borrowed))
	words[1], words[2] = uintptr(len(s)), uintptr(len(s))
	words[0] = uintptr(unsafe.Pointer(unsafe.SliceData(s)))
	return borrowed
}

// addressOf returns the address of b's first byte.
func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
