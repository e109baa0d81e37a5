//go:build linux

package mmap

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// MaxSize is the largest mapping that this package makes.
const MaxSize = 1 << 40

// hugePage is the size of a transparent huge page over 4 KiB base pages.
const hugePage = 2 << 20

// Access says what a process may do with a device's pages.
type Access int

// The kinds of access.
const (
	ReadOnly  Access = unix.PROT_READ
	WriteOnly Access = unix.PROT_WRITE
	ReadWrite Access = unix.PROT_READ | unix.PROT_WRITE
)

// A Mapping is a range of mapped pages. Its methods may be called concurrently.
type Mapping struct {
	whole  []byte // everything to unmap
	data   []byte // what the caller asked for
	areas  int64  // entries in the kernel's table of mappings
	closed atomic.Bool
}

var liveAreas atomic.Int64

// Areas returns how many of the process's mappings, which vm.max_map_count
// limits, belong to this package. The kernel may have merged some of them.
func Areas() int { return int(liveAreas.Load()) }

func newMapping(whole, data []byte, areas int) *Mapping {
	liveAreas.Add(int64(areas))
	return &Mapping{whole: whole, data: data, areas: int64(areas)}
}

// Anonymous maps size bytes of zeroed, page-aligned, private memory. Child
// processes do not inherit it, so it is safe to register with a device.
func Anonymous(size int) (*Mapping, error) {
	b, err := mapPrivate(size, 0)
	if err != nil {
		return nil, err
	}
	return newMapping(b, b, 1), nil
}

// Huge is like [Anonymous] but prefers huge pages: reserved ones if the host
// has any free, otherwise transparent ones where the kernel grants them.
func Huge(size int) (*Mapping, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	rounded := (size + hugePage - 1) &^ (hugePage - 1)
	if b, err := mapPrivate(rounded, unix.MAP_HUGETLB|unix.MAP_HUGE_2MB); err == nil {
		return newMapping(b, b[:size:size], 1), nil
	}
	b, err := mapPrivate(rounded+hugePage, 0)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only advice: small pages work too
	start := int(-address(b) & (hugePage - 1))
	return newMapping(b, b[start:start+size:start+size], 1), nil
}

// Device maps size bytes at offset of the device or file that fd refers to,
// shared. The mapping outlives the descriptor.
func Device(fd int, offset int64, size int, access Access) (*Mapping, error) {
	b, err := mapPages(nil, size, int(access), unix.MAP_SHARED, fd, offset)
	if err != nil {
		return nil, err
	}
	return newMapping(b, b, 1), nil
}

// Bytes returns the mapped memory, or nil after Close.
func (m *Mapping) Bytes() []byte {
	if m.closed.Load() {
		return nil
	}
	return m.data
}

// Close unmaps the memory. A second Close returns [os.ErrClosed].
func (m *Mapping) Close() error {
	if m.closed.Swap(true) {
		return fmt.Errorf("mmap: unmap: %w", os.ErrClosed)
	}
	liveAreas.Add(-m.areas)
	return unmapPages(m.whole)
}

func mapPrivate(size, flags int) ([]byte, error) {
	b, err := mapPages(nil, size, int(ReadWrite), unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags, -1, 0)
	if err != nil {
		return nil, err
	}
	// After a fork, copy-on-write would part the process from pages that a
	// device has pinned.
	if err := unix.Madvise(b, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(mapError(size, err), unmapPages(b))
	}
	return b, nil
}

func checkSize(size int) error {
	if size <= 0 || int64(size) > MaxSize {
		return fmt.Errorf("mmap: size %d: %w (use 1 byte to 1 TiB)", size, unix.EINVAL)
	}
	return nil
}

func mapError(size int, err error) error {
	if errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("mmap: map %d bytes: %w (free memory, or raise ulimit -v or vm.max_map_count)", size, err)
	}
	return fmt.Errorf("mmap: map %d bytes: %w", size, err)
}
