package link

import "github.com/ringlane/ringlane/mmap"

// Unmap does the work of [Driver.Free] for rings that live in one mapping.
func Unmap(m *mmap.Mapping, lent [2][]byte) (release [2]func()) {
	kept, _ := m.CloseExcept(lent[:]...) // at worst the pages stay
	for d, pages := range kept {
		if pages != nil {
			release[d] = func() { _ = pages.Close() }
		}
	}
	return release
}
