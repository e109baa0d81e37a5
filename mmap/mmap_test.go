//go:build linux

package mmap_test

import (
	"errors"
	"fmt"
	"log"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
)

var page = os.Getpagesize()

func newFile(t *testing.T, size int) *mmap.File {
	t.Helper()
	f, err := mmap.NewFile("test", size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestPrivateMappings(t *testing.T) {
	for name, create := range map[string]func(int) (*mmap.Mapping, error){"anonymous": mmap.Anonymous, "huge": mmap.Huge} {
		t.Run(name, func(t *testing.T) {
			before := mmap.Areas()
			m, err := create(3*page + 1)
			if err != nil {
				t.Fatal(err)
			}
			b := m.Bytes()
			if len(b) != 3*page+1 || b[len(b)-1] != 0 || mmap.Areas() != before+1 {
				t.Fatalf("got %d bytes in %d areas", len(b), mmap.Areas()-before)
			}
			b[len(b)-1] = 1
			if err := m.Close(); err != nil {
				t.Fatal(err)
			}
			if err := m.Close(); !errors.Is(err, os.ErrClosed) || m.Bytes() != nil || mmap.Areas() != before {
				t.Errorf("after Close: error %v, %d areas", err, mmap.Areas()-before)
			}
			for _, size := range []int{0, -1, mmap.MaxSize + 1} {
				if _, err := create(size); !errors.Is(err, unix.EINVAL) {
					t.Errorf("size %d: %v", size, err)
				}
			}
		})
	}
}

func TestMirrorShowsEachRegionTwice(t *testing.T) {
	const regions = 3
	size := 2 * page
	f := newFile(t, page+regions*size)
	mirror, err := f.Mirror(page, size)
	if err != nil {
		t.Fatal(err)
	}
	defer mirror.Close()
	flat, err := f.Map()
	if err != nil {
		t.Fatal(err)
	}
	defer flat.Close()
	for i := range regions {
		copy(mirror.Bytes()[page+2*i*size+size-1:], []byte{byte(10 + i), byte(20 + i)})
	}
	for i := range regions {
		region := flat.Bytes()[page+i*size:][:size]
		if region[size-1] != byte(10+i) || region[0] != byte(20+i) {
			t.Errorf("region %d starts with %d and ends with %d", i, region[0], region[size-1])
		}
	}
	for _, bad := range [][2]int{{1, page}, {page, 0}, {-page, page}, {page, 4 * page}, {f.Size(), page}} {
		if _, err := f.Mirror(bad[0], bad[1]); !errors.Is(err, unix.EINVAL) {
			t.Errorf("Mirror%v: %v", bad, err)
		}
	}
}

func TestFileKeepsItsSize(t *testing.T) {
	f := newFile(t, page)
	if err := f.Allocate(); err != nil {
		t.Fatal(err)
	}
	for _, size := range []int{0, 2 * page} {
		if err := unix.Ftruncate(f.Fd(), int64(size)); !errors.Is(err, unix.EPERM) {
			t.Errorf("resize to %d: %v", size, err)
		}
	}
	fd, err := unix.Dup(f.Fd())
	if err != nil {
		t.Fatal(err)
	}
	adopted, err := mmap.AdoptFile(fd)
	if err != nil {
		t.Fatal(err)
	}
	defer adopted.Close()
	if adopted.Size() != page {
		t.Errorf("adopted %d bytes", adopted.Size())
	}
}

func TestAdoptRefusesWhatCanShrink(t *testing.T) {
	for name, open := range map[string]func() (int, error){
		"unsealed": func() (int, error) { return unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING) },
		"ordinary": func() (int, error) { return unix.Open(t.TempDir()+"/f", unix.O_CREAT|unix.O_RDWR, 0o600) },
	} {
		fd, err := open()
		if err != nil {
			t.Fatal(err)
		}
		if err := unix.Ftruncate(fd, int64(page)); err != nil {
			t.Fatal(err)
		}
		if _, err := mmap.AdoptFile(fd); !errors.Is(err, mmap.ErrUnsealed) {
			t.Errorf("%s file: %v", name, err)
		}
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); !errors.Is(err, unix.EBADF) {
			t.Errorf("%s file was left open", name)
		}
	}
}

func TestReleaseFreesPages(t *testing.T) {
	f := newFile(t, 2*page)
	m, err := f.Map()
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	b := m.Bytes()
	b[0], b[page] = 1, 2
	if err := mmap.Release(b[:1]); !errors.Is(err, unix.EINVAL) {
		t.Errorf("part of a page: %v", err)
	}
	if err := mmap.Release(b[:page]); err != nil {
		t.Fatal(err)
	}
	if b[page] != 2 {
		t.Error("the next page was released too")
	}
	var st unix.Stat_t
	if err := unix.Fstat(f.Fd(), &st); err != nil {
		t.Fatal(err)
	}
	// qemu-user accepts the advice and ignores it.
	if released := st.Blocks*512 == int64(page); released != (b[0] == 0) {
		t.Errorf("%d blocks in use, first byte %d", st.Blocks, b[0])
	}
}

func ExampleFile_Mirror() {
	size := os.Getpagesize()
	f, err := mmap.NewFile("example", size)
	if err != nil {
		log.Fatal(err)
	}
	m, err := f.Mirror(0, size)
	if err != nil {
		log.Fatal(err)
	}
	defer f.Close()
	defer m.Close()

	copy(m.Bytes()[size-4:], "wraparound")
	fmt.Printf("%s\n", m.Bytes()[:6])
	// Output: around
}
