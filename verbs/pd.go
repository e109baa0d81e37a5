//go:build linux

package verbs

import (
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs/provider"
)

// A PD is a protection domain. A region's keys work on every queue pair of its
// domain and on no other, so give peers that distrust each other a domain each.
type PD struct {
	life  life
	ctx   *Context
	p     provider.PD
	token provider.Token
}

// AllocPD creates a protection domain.
func (c *Context) AllocPD() (*PD, error) {
	pd := &PD{ctx: c, token: newToken()}
	err := c.create(&pd.life, "PD", func() (err error) {
		pd.p, err = c.p.AllocPD()
		return c.wrap("allocate PD", err)
	}, &c.life)
	if err != nil {
		return nil, err
	}
	return pd, nil
}

// Context returns the context that the domain was made from.
func (pd *PD) Context() *Context { return pd.ctx }

// Close destroys a domain that has no objects left.
func (pd *PD) Close() error {
	return pd.life.end(func() error { return pd.ctx.wrap("deallocate PD", pd.p.Close()) })
}

// An MR is a memory region: pinned memory that the device may use.
type MR struct {
	buf        []byte
	lkey, rkey uint32

	life life
	ctx  *Context
	p    provider.MR
}

// RegisterMR pins buf and lets the device use it. buf may be Go memory, which
// is kept alive, or a mapping, which must outlast the region. Every page that it
// touches counts against the locked-memory limit, once for each registration.
func (pd *PD) RegisterMR(buf []byte, access Access) (*MR, error) {
	op := fmt.Sprintf("register %d bytes", len(buf))
	switch {
	case len(buf) == 0:
		return nil, invalid(op, "a region cannot be empty")
	case access&^(LocalWrite|RemoteWrite|RemoteRead|RemoteAtomic|RelaxedOrdering) != 0:
		return nil, invalid(op, "unknown bits in access %#x", uint32(access))
	case access&(RemoteWrite|RemoteAtomic) != 0 && access&LocalWrite == 0:
		return nil, invalid(op, "RemoteWrite and RemoteAtomic need LocalWrite too")
	}
	c := pd.ctx
	mr := &MR{buf: buf[:len(buf):len(buf)], ctx: c}
	err := c.create(&mr.life, "MR", func() (err error) {
		if access&LocalWrite == 0 && kernel.CurrentPinning().MayShare {
			pd.unshare(mr.buf)
		}
		if mr.p, err = pd.p.RegisterMR(mr.buf, access); errors.Is(err, unix.EFAULT) {
			err = fmt.Errorf("%w (the memory is unmapped, or read-only although access has LocalWrite, or a file's pages that cannot be pinned)", err)
		}
		return c.wrapPinning(op, "memory regions", err)
	}, &pd.life)
	if err != nil {
		return nil, err
	}
	mr.lkey, mr.rkey = mr.p.Keys()
	c.update(func() { c.regions[mr] = struct{}{} })
	return mr, nil
}

// unshare gives the process its own copy of each page of buf, without changing a
// byte. Memory that cannot be written needs none, so failures do not matter.
func (pd *PD) unshare(buf []byte) {
	offset := addressOf(buf) % uint64(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(addressOf(buf)-offset), uintptr(offset)+uintptr(len(buf)), unix.MADV_POPULATE_WRITE)
	if errno != unix.EINVAL {
		return
	}
	// Before Linux 5.14 there is no such advice, but pinning for writing has the same effect.
	if mr, err := pd.p.RegisterMR(buf, LocalWrite); err == nil {
		_ = mr.Close()
	}
}

// AllocMR registers size new, zeroed bytes that start on a page boundary, up to
// 1 GiB. They are Go memory, so [MR.Bytes] stays valid after Close. For more, or
// for huge pages, register a mapping from package mmap.
func (pd *PD) AllocMR(size int, access Access) (*MR, error) {
	if err := checkBounds("allocate MR", bound{"the size", size, 1, 1 << 30}); err != nil {
		return nil, err
	}
	page := os.Getpagesize()
	mem := make([]byte, size+page)
	return pd.RegisterMR(mem[-addressOf(mem)%uint64(page):][:size], access)
}

// Bytes returns the region's memory.
func (mr *MR) Bytes() []byte { return mr.buf }

// Addr returns the address of the region's first byte. A peer adds its offset
// to this for [SendWR.RemoteAddr].
func (mr *MR) Addr() uint64 { return addressOf(mr.buf) }

// LKey returns the key for local use of the region.
func (mr *MR) LKey() uint32 { return mr.lkey }

// RKey returns the key that a peer needs to use the region.
func (mr *MR) RKey() uint32 { return mr.rkey }

// SGE names length bytes of the region from offset on. If they are not all
// inside it, a post refuses the entry with [ErrInvalid].
func (mr *MR) SGE(offset, length int) SGE {
	if uint(offset) > uint(len(mr.buf)) || uint(length) > uint(min(len(mr.buf)-offset, MaxMessage)) {
		return SGE{Length: math.MaxUint32}
	}
	return SGE{Addr: mr.Addr() + uint64(offset), Length: uint32(length), LKey: mr.lkey}
}

// SGEOf returns the entry for b, which must be a slice of the region's memory.
// If it is not, a post refuses the entry with [ErrInvalid].
func (mr *MR) SGEOf(b []byte) SGE {
	if len(b) == 0 {
		return mr.SGE(0, 0)
	}
	return mr.SGE(int(addressOf(b)-mr.Addr()), len(b))
}

// Close unpins the memory and revokes its keys. Requests that still name it fail.
func (mr *MR) Close() error {
	return mr.life.end(func() error {
		if err := mr.p.Close(); err != nil {
			return mr.ctx.wrap("deregister MR", err)
		}
		mr.ctx.update(func() { delete(mr.ctx.regions, mr) })
		return nil
	})
}
