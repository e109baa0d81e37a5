//go:build linux

package mmap

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// CloseExcept is like Close, but leaves the pages under the given slices of the
// mapping in place, as private copies that other goroutines may go on using. It
// returns a mapping for each slice, or nil for one that is empty or lies
// elsewhere. No two slices may share a page.
func (m *Mapping) CloseExcept(keep ...[]byte) ([]*Mapping, error) {
	kept := make([]*Mapping, len(keep))
	if m.closed.Swap(true) {
		return kept, fmt.Errorf("mmap: unmap: %w", os.ErrClosed)
	}
	liveAreas.Add(-m.areas)

	type span struct{ from, to int }
	page := os.Getpagesize()
	var spans []span
	for i, b := range keep {
		if len(b) == 0 || address(b)-address(m.whole) >= uintptr(len(m.whole)) {
			continue
		}
		at := int(address(b) - address(m.whole))
		s := span{at &^ (page - 1), min((at+len(b)+page-1)&^(page-1), len(m.whole))}
		pages := m.whole[s.from:s.to]
		makePrivate(pages)
		kept[i], spans = newMapping(pages, pages, 1), append(spans, s)
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.from, b.from) })

	var err error
	at := 0
	for _, s := range append(spans, span{len(m.whole), len(m.whole)}) {
		if s.from > at {
			err = errors.Join(err, unmapPages(m.whole[at:s.from]))
		}
		at = s.to
	}
	return kept, err
}

// makePrivate replaces pages with a copy in one step, so that they no longer
// hold their file in memory. If that fails they stay as they are.
func makePrivate(pages []byte) {
	private, err := mapPrivate(len(pages), 0)
	if err != nil {
		return
	}
	copy(private, pages)
	size := uintptr(len(pages))
	if _, err := unix.MremapPtr(unsafe.Pointer(&private[0]), size, unsafe.Pointer(&pages[0]), size, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED); err != nil {
		_ = unmapPages(private)
	}
}
