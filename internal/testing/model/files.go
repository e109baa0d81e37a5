//go:build linux

package model

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// A file is something open in the model. Its number is reused after Close.
type file struct {
	client *client
	number uint32

	mu     sync.RWMutex // held shared while number is in use
	closed bool
}

func (f *file) do(c call) (uint64, error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.closed {
		return 0, os.ErrClosed
	}
	c.file = f.number
	return f.client.do(&c)
}

func (f *file) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return os.ErrClosed
	}
	f.closed = true
	_, err := f.client.do(&call{op: wire.Close, file: f.number})
	if errors.Is(err, unix.EIO) {
		return nil // it went with the model
	}
	return err
}

// A verbsFile is a [kernel.Verbs].
type verbsFile struct{ file }

func (f *verbsFile) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	c := call{op: wire.Command, args: [3]uint64{uint64(op)}, in: [2][]byte{req, driverReq}, out: [2][]byte{resp, driverResp}}
	if op == abi.IB_USER_VERBS_CMD_REG_MR && !faultIn(abi.Decode[abi.RegMR](req)) {
		c.args[1] = 1
	}
	_, err := f.do(c)
	return err
}

// faultIn does to a region what pinning would, and reports whether its pages allow the access.
func faultIn(r abi.RegMR) bool {
	advice := uintptr(unix.MADV_POPULATE_READ)
	if r.AccessFlags&abi.IB_UVERBS_ACCESS_LOCAL_WRITE != 0 {
		advice = unix.MADV_POPULATE_WRITE
	}
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, 0, 0, advice); errno != 0 {
		return true // a kernel before 5.14 cannot tell
	}
	offset := r.Start % uint64(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(r.Start-offset), uintptr(r.Length+offset), advice)
	return errno == 0
}

func (f *verbsFile) Method(object, method uint16, attrs []kernel.Attr) error {
	packed := make([]wire.Attr, len(attrs))
	for i, a := range attrs {
		packed[i] = wire.Attr{ID: uint32(a.ID), Size: uint32(len(a.In) + len(a.Out)), Value: a.Handle | abi.Decode[uint64](a.In)}
	}
	both := [2][]byte{abi.SliceBytes(packed)}
	if _, err := f.do(call{op: wire.Method, args: [3]uint64{uint64(object), uint64(method)}, in: both, out: both}); err != nil {
		return err
	}
	for i, a := range packed {
		if copy(attrs[i].Out, abi.Bytes(&a.Value)); a.Size == 0 {
			attrs[i].Handle = a.Value
		}
	}
	return nil
}

func (f *verbsFile) Doorbell(uint32) error {
	return f.Command(abi.IB_USER_VERBS_CMD_POST_SEND, nil, nil, nil, nil)
}

func (f *verbsFile) GIDs() ([]abi.GIDEntry, error) {
	entries := make([]abi.GIDEntry, 64)
	n, err := f.do(call{op: wire.GIDs, out: [2][]byte{abi.SliceBytes(entries)}})
	return entries[:n], err
}

func (f *verbsFile) Map(offset int64, size, prot int) (kernel.Mapping, error) {
	fd, err := f.do(call{op: wire.Map, args: [3]uint64{uint64(offset), uint64(size)}})
	if err != nil {
		return nil, err
	}
	defer unix.Close(int(fd))
	b, err := unix.Mmap(int(fd), 0, size, prot, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return page(b), nil
}

type page []byte

func (p page) Bytes() []byte { return p }
func (p page) Close() error  { return unix.Munmap(p) }

func (f *verbsFile) Events(number uint32) (kernel.Events, error) {
	events, err := f.client.openEvents(number)
	if err != nil {
		return nil, err
	}
	return events, nil
}

// An eventFile is a [kernel.Events]. The events stay in the model until they
// are read; a pipe lets the reader wait for them in the netpoller.
type eventFile struct {
	file
	pipe *os.File
}

func (c *client) openEvents(number uint32) (*eventFile, error) {
	f := &eventFile{file: file{client: c, number: number}}
	fd, err := f.do(call{op: wire.Readiness})
	if err != nil {
		_ = f.file.Close() // the first error says more
		return nil, err
	}
	f.pipe = os.NewFile(uintptr(fd), "model events")
	return f, nil
}

func (f *eventFile) Read(b []byte) (int, error) {
	for {
		// Any other failure of the pipe has a cause that the call reports.
		var token [1]byte
		if _, err := f.pipe.Read(token[:]); errors.Is(err, os.ErrDeadlineExceeded) {
			return 0, os.ErrDeadlineExceeded
		} else if errors.Is(err, os.ErrClosed) {
			return 0, os.ErrClosed
		}
		if n, err := f.poll(b); err != unix.EAGAIN {
			return n, err
		}
	}
}

func (f *eventFile) poll(b []byte) (int, error) {
	n, err := f.do(call{op: wire.ReadEvent, out: [2][]byte{b[:min(len(b), wire.MaxPacket/2)]}})
	return int(n), err
}

func (f *eventFile) SetReadDeadline(t time.Time) error { return f.pipe.SetReadDeadline(t) }

func (f *eventFile) Close() error {
	if err := f.pipe.Close(); err != nil {
		return os.ErrClosed
	}
	return f.file.Close()
}

// A cmFile is a [kernel.CM].
type cmFile struct{ *eventFile }

func (f cmFile) Command(op uint32, req, resp []byte) error {
	_, err := f.do(call{op: wire.Command, args: [3]uint64{uint64(op)}, in: [2][]byte{req}, out: [2][]byte{resp}})
	return err
}

func (f cmFile) SetOption(id, level, name uint32, value []byte) error {
	_, err := f.do(call{op: wire.SetOption, args: [3]uint64{uint64(id), uint64(level), uint64(name)}, in: [2][]byte{value}})
	return err
}

func (f cmFile) Migrate(id uint32, from kernel.CM) (uint32, error) {
	old, ok := from.(cmFile)
	if !ok {
		return 0, unix.EINVAL
	}
	reported, err := f.do(call{op: wire.Migrate, args: [3]uint64{uint64(id), uint64(old.number)}})
	return uint32(reported), err
}

func (f cmFile) Event(resp *abi.UCMEventResp) error {
	_, err := f.Read(abi.Bytes(resp))
	return err
}

func (f cmFile) Poll(resp *abi.UCMEventResp) error {
	_, err := f.poll(abi.Bytes(resp))
	return err
}
