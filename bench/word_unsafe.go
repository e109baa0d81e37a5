//go:build linux

package main

import (
	"sync/atomic"
	"unsafe"
)

// wordAt views eight aligned bytes of a mapping, which lies outside the Go heap, as an atomic word.
func wordAt(mapped []byte, offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&mapped[offset : offset+8][0]))
}
