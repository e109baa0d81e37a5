package side

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
)

const (
	sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	hugePage  = 2 << 20
	// maxFiles bounds the files that a process maps, to a quarter of the default vm.max_map_count.
	maxFiles = 16 << 10
	// descriptorShare is the part of ulimit -n that files may take.
	descriptorShare = 4
)

// The process's mapped files, and those among them that hold a descriptor.
var mappedFiles, openFiles atomic.Int64

// A File is a mapped memory file whose size cannot change. A page of words,
// for the ends to signal through, follows its bytes.
type File struct {
	fd      int // -1 for a file that came from the peer
	size    int
	mapping []byte
}

func fileSize(size int) int {
	page := os.Getpagesize()
	return (size+page-1)/page*page + page
}

// CheckMemory refuses a size that the host could never provide. Trying would
// bring on the kernel's out-of-memory killer.
func CheckMemory(size int) error {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil && uint64(size) > uint64(info.Totalram)*uint64(info.Unit) { //nolint:unconvert // its type varies
		return fmt.Errorf("%d bytes are more than this host's memory: %w (ask for less)", size, unix.ENOMEM)
	}
	return nil
}

// NewFile creates a zeroed file whose every page exists, at this process's
// expense, with huge pages where the kernel grants them. The name shows in /proc.
func NewFile(name string, size int, sharing Sharing) (*File, error) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(openFiles.Load()) >= limit.Cur/descriptorShare {
		return nil, fmt.Errorf("memory files hold a quarter of the descriptors: %w (raise ulimit -n)", unix.EMFILE)
	}
	if err := CheckMemory(size); err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create a memory file: %w (check ulimit -n, and that seccomp allows memfd_create)", err)
	}
	var f *File
	if err = unix.Ftruncate(fd, int64(fileSize(size))); err == nil {
		f, err = mapFile(fd, size, unix.PROT_READ|unix.PROT_WRITE)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	f.fd = fd
	openFiles.Add(1)
	if err = f.allocate(); err == nil {
		err = seal(fd, [...]int{
			ReadOnly:  sizeSeals | unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SEAL,
			Writable:  sizeSeals | unix.F_SEAL_SEAL,
			Exclusive: sizeSeals,
		}[sharing])
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// allocate turns a lack of memory into an error now, in place of SIGBUS later.
func (f *File) allocate() error {
	// MADV_COLLAPSE (Linux 6.1) gives huge pages even where shmem_enabled is
	// "never", the usual setting. It needs one small page to start from.
	_ = unix.Madvise(f.mapping, unix.MADV_HUGEPAGE)
	for at := 0; at+hugePage <= f.size; at += hugePage {
		if _, err := unix.Pwrite(f.fd, []byte{0}, int64(at)); err != nil || unix.Madvise(f.mapping[at:at+hugePage], unix.MADV_COLLAPSE) != nil {
			break
		}
	}
	// Older kernels undo a whole call at any signal, and the runtime sends many.
	const step = 4 * hugePage
	for at := 0; at < len(f.mapping); {
		switch err := unix.Fallocate(f.fd, 0, int64(at), int64(min(step, len(f.mapping)-at))); err {
		case nil:
			at += step
		case unix.EINTR:
		default:
			return fmt.Errorf("allocate %d bytes: %w (free memory)", f.size, err)
		}
	}
	// Until it is written, an allocated page still counts as a hole.
	if unix.Madvise(f.mapping, unix.MADV_POPULATE_WRITE) != nil {
		clear(f.mapping)
	}
	return nil
}

func seal(fd, seals int) error {
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil {
		return fmt.Errorf("seal a memory file: %w (that needs Linux 5.1)", err)
	}
	return nil
}

func mapFile(fd, size, protection int) (*File, error) {
	if mappedFiles.Add(1) > maxFiles {
		mappedFiles.Add(-1)
		return nil, fmt.Errorf("%d memory files are mapped already: %w (use fewer and larger regions)", maxFiles, unix.ENOMEM)
	}
	mapping, err := mapAligned(fd, fileSize(size), protection)
	if err != nil {
		mappedFiles.Add(-1)
		return nil, fmt.Errorf("map a memory file of %d bytes: %w (check ulimit -v and vm.max_map_count)", size, err)
	}
	return &File{fd: -1, size: size, mapping: mapping}, nil
}

func refuse(why string) error {
	return fmt.Errorf("the peer's memory file %s (it is faulty or hostile): %w", why, unix.EPROTO)
}

// adopt maps a peer's file.
//
// Reading a hole in a memory file allocates a page, at the reader's expense. So
// the file must have none. The seal against punching new ones also bars new
// writable mappings, so the receiver adds it, and a Writable file goes without.
func adopt(fd, size int, sharing Sharing) (*File, error) {
	var fs unix.Statfs_t
	var st unix.Stat_t
	// Seals come first: asking for them never blocks on a foreign file system.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&sizeSeals != sizeSeals || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC || unix.Fstat(fd, &st) != nil {
		return nil, refuse("is not sealed at its size")
	}
	if st.Size != int64(fileSize(size)) {
		return nil, refuse("has the wrong size")
	}
	protection := unix.PROT_READ | unix.PROT_WRITE
	if sharing == ReadOnly {
		protection = unix.PROT_READ
	}
	f, err := mapFile(fd, size, protection)
	if errors.Is(err, os.ErrPermission) {
		return nil, refuse("is not writable")
	}
	if err != nil {
		return nil, err
	}
	if sharing == Exclusive && seal(fd, unix.F_SEAL_FUTURE_WRITE) != nil {
		err = refuse("cannot be sealed")
	} else if hole, seekErr := unix.Seek(fd, 0, unix.SEEK_HOLE); seekErr != nil || hole < st.Size {
		err = refuse("has holes")
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Prefault fills in the page tables of a writable file, so that first accesses are fast.
func (f *File) Prefault() {
	_ = unix.Madvise(f.mapping, unix.MADV_POPULATE_WRITE) // before Linux 5.14 the accesses do it
}

// Bytes returns the file's bytes.
func (f *File) Bytes() []byte { return f.mapping[:f.size:f.size] }

// Word returns one of the file's 16 words. The peer can store anything there.
func (f *File) Word(n int) *atomic.Uint64 {
	return word(f.mapping[len(f.mapping)-os.Getpagesize():], n)
}

// Close unmaps the file. Call it once, after the last access.
func (f *File) Close() {
	unmap(f.mapping)
	mappedFiles.Add(-1)
	if f.fd >= 0 {
		_ = unix.Close(f.fd)
		openFiles.Add(-1)
	}
}

// Private maps zeroed memory that no peer can map, with huge pages if it is large enough.
func Private(size int) (b []byte, free func(), err error) {
	if err := CheckMemory(size); err != nil {
		return nil, nil, err
	}
	if size < hugePage { // the Go heap costs no mapping
		return make([]byte, size), func() {}, nil
	}
	m, err := mmap.Huge(size)
	if err != nil {
		return nil, nil, err
	}
	return m.Bytes(), func() { _ = m.Close() }, nil
}
