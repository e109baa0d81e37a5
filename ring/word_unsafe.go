package ring

import (
	"sync/atomic"
	"unsafe"
)

func aligned(b []byte) bool { return uintptr(unsafe.Pointer(&b[0]))%8 == 0 }

// word views the first 8 bytes of b, which is aligned, as a cursor.
func word(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[:8][0])) }
