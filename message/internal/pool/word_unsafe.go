//go:build linux

package pool

import (
	"sync/atomic"
	"unsafe"
)

// word views the start of a mapped page as an atomic.
func word(page []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&page[0])) }
