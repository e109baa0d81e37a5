package side

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapAligned maps a file. A large one starts at a multiple of the huge page
// size, without which the kernel cannot map its huge pages as such.
func mapAligned(fd, size, protection int) ([]byte, error) {
	var at unsafe.Pointer
	flags := unix.MAP_SHARED
	if size > hugePage {
		space, err := unix.MmapPtr(-1, 0, nil, uintptr(size+hugePage), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return nil, err
		}
		head := int(-uintptr(space) & (hugePage - 1))
		at, flags = unsafe.Add(space, head), flags|unix.MAP_FIXED
		unmap(unsafe.Slice((*byte)(space), head))
		unmap(unsafe.Slice((*byte)(unsafe.Add(at, size)), hugePage-head))
	}
	start, err := unix.MmapPtr(fd, 0, at, uintptr(size), protection, flags)
	if err != nil {
		if at != nil {
			unmap(unsafe.Slice((*byte)(at), size))
		}
		return nil, err
	}
	return unsafe.Slice((*byte)(start), size), nil
}

func unmap(b []byte) {
	if len(b) > 0 {
		_ = unix.MunmapPtr(unsafe.Pointer(&b[0]), uintptr(len(b))) // it fails only for a bad range
	}
}

// wordSpacing keeps words off each other's cache lines.
const wordSpacing = 128

// word views part of a page as an atomic.
func word(page []byte, n int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&page[n*wordSpacing:][:8][0]))
}
