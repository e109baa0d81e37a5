//go:build linux && (amd64 || arm64)

package mlx5

import (
	"sync/atomic"
	"unsafe"
)

// These functions give types to mapped memory, which never moves and holds no Go pointers.

// word returns the start of b as a *T. It panics if b is too short.
func word[T uint32 | uint64 | record](b []byte) *T {
	var v T
	_ = b[unsafe.Sizeof(v)-1]
	return (*T)(unsafe.Pointer(unsafe.SliceData(b)))
}

// carve takes n elements from the front of *b.
func carve[T byte | uint64 | cqe | sent](b *[]byte, n int) []T {
	var v T
	size := n * int(unsafe.Sizeof(v))
	front := (*b)[:size]
	*b = (*b)[size:]
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(front))), n)
}

// address returns p in the form that kernel commands carry.
func address[T byte | record](p *T) uint64 { return uint64(uintptr(unsafe.Pointer(p))) }

// loadKindOwner reads an entry's last byte afresh. The least that sync/atomic loads is a word.
func (e *cqe) loadKindOwner() uint32 {
	return atomic.LoadUint32((*uint32)(unsafe.Pointer(&e[cqeSize-4]))) >> 24
}
