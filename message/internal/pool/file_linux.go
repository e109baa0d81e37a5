package pool

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
)

const sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW

// Supported reports whether the system has the seals that make a peer's buffer
// safe to read. Linux has since 5.1.
var Supported = sync.OnceValue(func() bool {
	fd, err := newFile()
	if err != nil {
		return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) // no verdict on the kernel
	}
	defer unix.Close(fd)
	return seal(fd, unix.F_SEAL_FUTURE_WRITE) == nil
})

func newFile() (int, error) {
	return unix.MemfdCreate("ringlane-message", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
}

func seal(fd, seals int) error {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	return err
}

// create makes a buffer whose every page exists, at this process's expense.
func create(capacity int) (*buffer, error) {
	fd, err := newFile()
	if err != nil {
		return nil, err
	}
	file, size := os.NewFile(uintptr(fd), "message"), capacity+os.Getpagesize()
	// Allocating first turns a lack of memory into an error, not SIGBUS.
	for err = unix.EINTR; err == unix.EINTR; {
		err = unix.Fallocate(fd, 0, 0, int64(size))
	}
	if err == nil {
		err = seal(fd, sizeSeals)
	}
	var b *buffer
	if err == nil {
		b, err = mapFile(fd, size)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	// Until it is written, an allocated page still counts as a hole.
	if unix.Madvise(b.data, unix.MADV_POPULATE_WRITE) != nil {
		clear(b.data)
	}
	b.file = file
	return b, nil
}

func mapFile(fd, size int) (*buffer, error) {
	m, err := mmap.Device(fd, 0, size, mmap.ReadWrite)
	if err != nil {
		return nil, err
	}
	capacity := size - os.Getpagesize()
	return &buffer{data: m.Bytes()[:capacity:capacity], state: word(m.Bytes()[capacity:]), unmap: m.Close}, nil
}

func refuse(why string) error {
	return fmt.Errorf("the peer's buffer %s (it is faulty or hostile): %w", why, unix.EPROTO)
}

// adopt maps a peer's file and closes its descriptor.
//
// Reading a hole in a memory file allocates a page, at the reader's expense. So
// the file must have none, and is sealed against new ones being punched; that
// seal also bars new writable mappings, which is why the receiver adds it.
func adopt(fd, maxCapacity int) (*buffer, error) {
	defer unix.Close(fd)
	var fs unix.Statfs_t
	var st unix.Stat_t
	// Seals come first: asking for them never blocks on a foreign file system.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&sizeSeals != sizeSeals || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC || unix.Fstat(fd, &st) != nil {
		return nil, refuse("is not a memory file sealed at its size")
	}
	if page := int64(os.Getpagesize()); st.Size <= page || st.Size > int64(maxCapacity)+page || st.Size%page != 0 {
		return nil, refuse("has an impossible size")
	}
	b, err := mapFile(fd, int(st.Size))
	if errors.Is(err, os.ErrPermission) {
		return nil, refuse("is not writable")
	}
	if err != nil {
		return nil, err
	}
	if seal(fd, unix.F_SEAL_FUTURE_WRITE) != nil {
		return nil, errors.Join(refuse("cannot be sealed"), b.unmap())
	}
	if hole, err := unix.Seek(fd, 0, unix.SEEK_HOLE); err != nil || hole < st.Size {
		return nil, errors.Join(refuse("has holes"), b.unmap())
	}
	return b, nil
}
