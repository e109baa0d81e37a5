package message

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// aligned returns the whole units of a power of two that lie within b.
func aligned(b []byte, unit int) []byte {
	skip := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(b)))&uintptr(unit-1)), len(b))
	return b[skip:][:(len(b)-skip)&^(unit-1)]
}

// prepare asks for huge pages behind a new buffer. Otherwise its page faults
// take several times as long as filling it.
func prepare(b []byte) {
	if b = aligned(b, hugePage); len(b) > 0 {
		_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only advice
	}
}

// populate gives b its pages with one system call, in place of a page fault for each.
func populate(b []byte) {
	if b = aligned(b, os.Getpagesize()); len(b) > 0 {
		_ = unix.Madvise(b, unix.MADV_POPULATE_WRITE) // before Linux 5.14 the faults do it
	}
}

// discardPages returns the memory behind b to the system. It reads as zeros afterwards.
func discardPages(b []byte) {
	if b = aligned(b, os.Getpagesize()); len(b) > 0 {
		_ = unix.Madvise(b, unix.MADV_DONTNEED) // if it is locked, the collector still frees it
	}
}
