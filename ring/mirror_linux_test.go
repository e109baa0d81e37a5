package ring_test

import (
	"os"
	"testing"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
)

func TestStreamOnMirroredMemory(t *testing.T) {
	page := os.Getpagesize()
	f, err := mmap.NewFile("ring", 2*page)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	m, err := f.Mirror(page, page)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	b := m.Bytes()
	stream(t, ring.Memory{Cursors: b[:ring.CursorsSize()], Data: b[page:], Size: page, Mirrored: true}, 300*page)
}
