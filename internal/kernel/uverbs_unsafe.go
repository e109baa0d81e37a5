//go:build linux

package kernel

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/mmap"
)

// uverbs sends commands by ioctl, because write fails with EACCES once the
// process has changed credentials (ib_safe_file_access, include/rdma/ib.h).
type uverbs struct {
	driver uint32

	mu sync.RWMutex // held shared while fd is in use
	fd int          // -1 after Close

	noWrite  atomic.Bool      // write has been refused
	postResp abi.PostSendResp // written by the kernel, never read
}

func (host) OpenVerbs(d Device) (Verbs, error) {
	fd, err := unix.Open(d.Node, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return &uverbs{driver: d.Driver, fd: fd}, nil
}

func (u *uverbs) Close() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.fd < 0 {
		return os.ErrClosed
	}
	fd := u.fd
	u.fd = -1
	return unix.Close(fd)
}

// address pins b and returns its address, for a field that the kernel declares as an integer.
func address(pin *runtime.Pinner, b []byte) uint64 {
	if len(b) == 0 {
		return 0
	}
	pin.Pin(&b[0])
	return uint64(uintptr(unsafe.Pointer(&b[0])))
}

// inAttr describes an input, which travels inline if it fits.
func inAttr(pin *runtime.Pinner, id uint16, b []byte) abi.Attr {
	if len(b) <= 8 {
		return attr(id, len(b), abi.Decode[uint64](b))
	}
	return attr(id, len(b), address(pin, b))
}

func outAttr(pin *runtime.Pinner, id uint16, b []byte) abi.Attr {
	return attr(id, len(b), address(pin, b))
}
func commandAttr(op uint32) abi.Attr { return attr(abi.UVERBS_ATTR_WRITE_CMD, 8, uint64(op)) }

func attr(id uint16, size int, data uint64) abi.Attr {
	return abi.Attr{AttrID: id, Len: uint16(size), Flags: abi.UVERBS_ATTR_F_MANDATORY, Data: data}
}

const maxAttrs = 16

// A call is the argument of the uverbs ioctl.
type call struct {
	hdr   abi.IoctlHdr
	attrs [maxAttrs]abi.Attr
}

func (u *uverbs) ioctl(c *call, object, method uint16, n int) error {
	c.hdr = abi.IoctlHdr{
		Length:   uint16(unsafe.Sizeof(c.hdr) + uintptr(n)*unsafe.Sizeof(c.attrs[0])),
		ObjectID: object, MethodID: method, NumAttrs: uint16(n), DriverID: u.driver,
	}
	u.mu.RLock()
	defer u.mu.RUnlock()
	if u.fd < 0 {
		return os.ErrClosed
	}
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(u.fd), abi.RDMA_VERBS_IOCTL, uintptr(unsafe.Pointer(c))); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

func (u *uverbs) Method(object, method uint16, attrs []Attr) error {
	if len(attrs) > maxAttrs {
		return unix.E2BIG
	}
	var pin runtime.Pinner
	defer pin.Unpin()
	var c call
	for i, a := range attrs {
		switch {
		case len(a.In) > 0xffff || len(a.Out) > 0xffff:
			return unix.E2BIG
		case a.In != nil:
			c.attrs[i] = inAttr(&pin, a.ID, a.In)
		case a.Out != nil:
			c.attrs[i] = outAttr(&pin, a.ID, a.Out)
		default:
			c.attrs[i] = attr(a.ID, 0, a.Handle)
		}
	}
	if err := u.ioctl(&c, object, method, len(attrs)); err != nil {
		return err
	}
	for i := range attrs {
		if a := &attrs[i]; a.In == nil && a.Out == nil {
			a.Handle = c.attrs[i].Data
		}
	}
	return nil
}

func (u *uverbs) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	var pin runtime.Pinner
	defer pin.Unpin()
	var c call
	attrs := append(c.attrs[:0], commandAttr(op))
	if len(req) > 0 {
		attrs = append(attrs, inAttr(&pin, abi.UVERBS_ATTR_CORE_IN, req))
	}
	if len(resp) > 0 {
		attrs = append(attrs, outAttr(&pin, abi.UVERBS_ATTR_CORE_OUT, resp))
	}
	if len(driverReq) > 0 {
		attrs = append(attrs, inAttr(&pin, abi.UVERBS_ATTR_UHW_IN, driverReq))
	}
	if len(driverResp) > 0 {
		attrs = append(attrs, outAttr(&pin, abi.UVERBS_ATTR_UHW_OUT, driverResp))
	}
	return u.ioctl(&c, abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE, len(attrs))
}

// Doorbell prefers write, which costs less than half as much as the ioctl.
func (u *uverbs) Doorbell(qpHandle uint32) error {
	msg := struct {
		hdr abi.CmdHdr
		req abi.PostSend
	}{
		abi.CmdHdr{Command: abi.IB_USER_VERBS_CMD_POST_SEND, OutWords: 1},
		abi.PostSend{
			Response: uint64(uintptr(unsafe.Pointer(&u.postResp))), // u is on the heap, which does not move
			QPHandle: qpHandle,
			WQESize:  uint32(unsafe.Sizeof(abi.SendWR{})),
		},
	}
	msg.hdr.InWords = uint16(unsafe.Sizeof(msg) / 4)
	if !u.noWrite.Load() {
		if err := u.write(abi.Bytes(&msg)); !errors.Is(err, unix.EACCES) {
			return err
		}
		u.noWrite.Store(true)
	}

	req := postSendPool.Get().(*abi.PostSend)
	defer postSendPool.Put(req)
	*req = msg.req
	return u.Command(abi.IB_USER_VERBS_CMD_POST_SEND, abi.Bytes(req), abi.Bytes(&u.postResp), nil, nil)
}

// postSendPool saves an allocation a call: what the ioctl points to cannot be on the stack.
var postSendPool = sync.Pool{New: func() any { return new(abi.PostSend) }}

func (u *uverbs) write(msg []byte) error {
	u.mu.RLock()
	defer u.mu.RUnlock()
	if u.fd < 0 {
		return os.ErrClosed
	}
	_, err := unix.Write(u.fd, msg)
	return err
}

func (u *uverbs) GIDs() ([]abi.GIDEntry, error) {
	entrySize := uint64(unsafe.Sizeof(abi.GIDEntry{}))
	// Too short a buffer is EINVAL; the last size is the most an attribute holds.
	var err error
	for _, n := range []uint64{64, 0xffff / entrySize} {
		entries := make([]abi.GIDEntry, n)
		var count uint64
		err = u.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE, []Attr{
			{ID: abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, In: abi.Bytes(&entrySize)},
			{ID: abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, Out: abi.SliceBytes(entries)},
			{ID: abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, Out: abi.Bytes(&count)},
		})
		if err == nil {
			return entries[:min(count, n)], nil
		}
	}
	return nil, err
}

func (u *uverbs) Map(offset int64, size, prot int) (Mapping, error) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	if u.fd < 0 {
		return nil, os.ErrClosed
	}
	m, err := mmap.Device(u.fd, offset, size, mmap.Access(prot))
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (u *uverbs) Events(fd uint32) (Events, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, errors.Join(err, unix.Close(int(fd)))
	}
	return os.NewFile(uintptr(fd), "uverbs events"), nil
}
