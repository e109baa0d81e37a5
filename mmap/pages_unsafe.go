//go:build linux

package mmap

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapPages maps size bytes, over the start of at if that is not nil.
// unix.Mmap cannot choose an address, and takes a process-wide lock.
func mapPages(at []byte, size, prot, flags, fd int, offset int64) ([]byte, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	if at != nil {
		flags |= unix.MAP_FIXED
	}
	p, err := unix.MmapPtr(fd, offset, unsafe.Pointer(unsafe.SliceData(at)), uintptr(size), prot, flags)
	if err != nil {
		return nil, mapError(size, err)
	}
	return unsafe.Slice((*byte)(p), size), nil
}

func unmapPages(b []byte) error {
	if err := unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(b)), uintptr(len(b))); err != nil {
		return fmt.Errorf("mmap: unmap: %w", err)
	}
	return nil
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
