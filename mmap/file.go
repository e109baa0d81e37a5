//go:build linux

package mmap

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// ErrUnsealed means that a descriptor is not a memory file of fixed size.
// Mapping one would let its other holders crash this process by shrinking it.
var ErrUnsealed = errors.New("not a memory file sealed at its size (create it with mmap.NewFile)")

const sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// A File is a memory file (memfd) whose size nobody can change. Its pages cost
// memory only once touched. Close must not run concurrently with other methods.
type File struct {
	fd   int
	size int
}

// NewFile creates a zeroed memory file. The name shows only in /proc.
func NewFile(name string, size int) (*File, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("mmap: create memory file: %w (check ulimit -n, and that seccomp allows memfd_create)", err)
	}
	f := &File{fd: fd, size: size}
	if err := unix.Ftruncate(fd, int64(size)); err != nil {
		return nil, errors.Join(fmt.Errorf("mmap: size memory file to %d bytes: %w (raise ulimit -f)", size, err), f.Close())
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, sizeSeals); err != nil {
		return nil, errors.Join(fmt.Errorf("mmap: seal memory file: %w", err), f.Close())
	}
	return f, nil
}

// AdoptFile takes over a descriptor received from another process, and closes
// it on failure. Anything but a sealed memory file gives [ErrUnsealed]; so does
// a huge-page file, whose pages can run out in the middle of an access.
func AdoptFile(fd int) (*File, error) {
	f := &File{fd: fd}
	var fs unix.Statfs_t
	var st unix.Stat_t
	// Seals come first: asking for them never blocks on a foreign file system.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&sizeSeals != sizeSeals ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC ||
		unix.Fstat(fd, &st) != nil || st.Size <= 0 || st.Size > MaxSize {
		_ = f.Close() // the descriptor may not even be open
		return nil, fmt.Errorf("mmap: adopt descriptor: %w", ErrUnsealed)
	}
	f.size = int(st.Size)
	return f, nil
}

// Fd returns the descriptor, to send to another process, or -1 after Close.
func (f *File) Fd() int { return f.fd }

// Size returns the file's size in bytes.
func (f *File) Size() int { return f.size }

// Allocate gives every page its memory now, so that no later access can fail
// for lack of it.
func (f *File) Allocate() error {
	for {
		err := unix.Fallocate(f.fd, 0, 0, int64(f.size))
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("mmap: allocate %d bytes: %w (free memory, or raise vm.overcommit_ratio)", f.size, err)
		}
	}
}

// Map maps the whole file, shared and writable.
func (f *File) Map() (*Mapping, error) { return Device(f.fd, 0, f.size, ReadWrite) }

// Mirror maps a file that holds header bytes and then equal regions of the
// given size, so that each region is followed at once by a second view of
// itself: an access that runs off a region's end continues at its start.
// Region i is at header+2*i*size of the mapping. Both sizes are multiples of
// the page size. The result costs one kernel mapping per region, plus one.
func (f *File) Mirror(header, size int) (*Mapping, error) {
	page := os.Getpagesize()
	if header < 0 || size <= 0 || header%page != 0 || size%page != 0 || header >= f.size || (f.size-header)%size != 0 {
		return nil, fmt.Errorf("mmap: mirror regions of %d bytes after %d in a file of %d: %w (use multiples of %d that fill the file)",
			size, header, f.size, unix.EINVAL, page)
	}
	regions := (f.size - header) / size
	// The first call also reserves the addresses; its excess is replaced below.
	b, err := mapPages(nil, header+2*regions*size, int(ReadWrite), unix.MAP_SHARED, f.fd, 0)
	if err != nil {
		return nil, err
	}
	// A region's second view and the next region's first are neighbours in the
	// file too, so one call maps both.
	for i := range regions {
		at := b[header+(2*i+1)*size:]
		if _, err := mapPages(at, min(2*size, len(at)), int(ReadWrite), unix.MAP_SHARED, f.fd, int64(header+i*size)); err != nil {
			return nil, errors.Join(err, unmapPages(b))
		}
	}
	return newMapping(b, b, regions+1), nil
}

// Close closes the descriptor. Mappings of the file stay valid.
func (f *File) Close() error {
	if f.fd < 0 {
		return fmt.Errorf("mmap: close memory file: %w", os.ErrClosed)
	}
	fd := f.fd
	f.fd = -1
	return os.NewSyscallError("close", unix.Close(fd))
}

// Release returns the memory behind b, whole pages of a mapped [File], to the
// system. They read as zeros afterwards, in every process.
func Release(b []byte) error {
	if page := os.Getpagesize(); len(b)%page != 0 {
		return fmt.Errorf("mmap: release %d bytes: %w (use a multiple of %d)", len(b), unix.EINVAL, page)
	}
	if err := unix.Madvise(b, unix.MADV_REMOVE); err != nil {
		return fmt.Errorf("mmap: release %d bytes: %w (pass whole pages of a mapped File)", len(b), err)
	}
	return nil
}
