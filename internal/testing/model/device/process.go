//go:build linux

package device

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

var pageSize = uint64(os.Getpagesize())

// A process is a user of the device. Its memory is reached as by DMA: without
// its help, and also while it is stopped.
type process struct {
	dev     *device
	socket  int
	pid     int
	welcome bool // it knows the secret
	gone    bool // it has exited; its files close soon, if they have not yet
	files   table[file]
	locked  int64

	local  []unix.Iovec // scratch for transfer
	remote []unix.RemoteIovec
}

// An extent is a range of a process's addresses.
type extent struct{ addr, size uint64 }

// pages returns the size of the pages that e touches. Where the modelled pages are
// larger than the real ones, e's first real page stands for the start of one.
func (d *device) pages(e extent) int64 {
	return int64((e.addr%pageSize + e.size + d.pinUnit - 1) / d.pinUnit * d.pinUnit)
}

// pinsZeroPage says whether pinning e read-only catches a page that the process has not yet written.
func (p *process) pinsZeroPage(e extent) bool {
	if !p.dev.cfg.PinsZeroPage {
		return false
	}
	// The bits of an entry are in the kernel's Documentation/admin-guide/mm/pagemap.rst.
	const exclusive, shared, swapped = 1 << 56, 1 << 61, 1 << 62
	entries := make([]uint64, (e.addr%pageSize+e.size+pageSize-1)/pageSize)
	f, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", p.pid))
	if err == nil {
		defer f.Close()
		_, err = f.ReadAt(abi.SliceBytes(entries), int64(e.addr/pageSize*8))
	}
	if err != nil {
		p.dev.fault("cannot tell which pages have been written: %v", err)
	}
	return slices.ContainsFunc(entries, func(entry uint64) bool { return entry&(exclusive|shared|swapped) == 0 })
}

// pin charges e against the locked-memory limit. As in core/umem.c, pages
// count each time that they are pinned.
func (p *process) pin(e extent) error {
	if e.size == 0 || e.addr+e.size < e.addr {
		return refuse(unix.EINVAL, "cannot pin %d bytes at %#x", e.size, e.addr)
	}
	if limit := p.dev.lockLimit; limit > 0 && p.locked+p.dev.pages(e) > limit {
		return refuse(unix.ENOMEM, "%d bytes more than the %d locked would pass the limit of %d", p.dev.pages(e), p.locked, limit)
	}
	var ends [2]byte
	if err := p.transfer(unix.ProcessVMReadv, ends[:], []extent{{e.addr, 1}, {e.addr + e.size - 1, 1}}); err != nil {
		return refuse(unix.EFAULT, "%d bytes at %#x: %v", e.size, e.addr, err)
	}
	p.charge(p.dev.pages(e))
	return nil
}

func (p *process) unpin(e extent) { p.charge(-p.dev.pages(e)) }

func (p *process) charge(n int64) {
	p.locked += n
	p.dev.counts.Live.LockedBytes += n
}

type vmCall func(pid int, local []unix.Iovec, remote []unix.RemoteIovec, flags uint) (int, error)

// transfer moves b to or from the extents, whose sizes add up to len(b), in order.
func (p *process) transfer(move vmCall, b []byte, extents []extent) error {
	if len(b) == 0 {
		return nil
	}
	if p.gone {
		return unix.ESRCH
	}
	p.local = append(p.local[:0], unix.Iovec{Base: &b[0], Len: uint64(len(b))})
	p.remote = p.remote[:0]
	for _, e := range extents {
		p.remote = append(p.remote, unix.RemoteIovec{Base: uintptr(e.addr), Len: int(e.size)})
	}
	n, err := move(p.pid, p.local, p.remote, 0)
	if errors.Is(err, unix.ESRCH) {
		p.gone = true
	}
	if err == nil && n < len(b) {
		return unix.EFAULT
	}
	return err
}

// read and write reach pinned memory, and report whether it was there.
func (p *process) read(b []byte, from ...extent) bool {
	return p.reached(p.transfer(unix.ProcessVMReadv, b, from), from)
}

func (p *process) write(b []byte, to ...extent) bool {
	return p.reached(p.transfer(unix.ProcessVMWritev, b, to), to)
}

func (p *process) reached(err error, extents []extent) bool {
	if err != nil && !p.gone {
		p.dev.fault("process %d unmapped memory that the device still uses, near %#x: %v", p.pid, extents[0].addr, err)
	}
	return err == nil
}

// A record is a doorbell record: two big-endian counters that software stores
// and the card fetches.
type record [2]uint32

const recordSize = 8

// readRecord fetches a record until two copies agree, since the kernel does
// not promise to copy a word in one piece.
func (p *process) readRecord(addr uint64) (record, bool) {
	var b [2 * recordSize]byte
	for p.read(b[:], extent{addr, recordSize}, extent{addr, recordSize}) {
		if [recordSize]byte(b[:]) == [recordSize]byte(b[recordSize:]) {
			return record{be.Uint32(b[:]), be.Uint32(b[4:])}, true
		}
	}
	return record{}, false
}

// A cursor walks through a scatter-gather list.
type cursor struct {
	rest  []extent
	taken []extent
}

// next returns the extents of the next n bytes, valid until the next call.
func (c *cursor) next(n uint64) []extent {
	c.taken = c.taken[:0]
	for n > 0 {
		e := &c.rest[0]
		size := min(n, e.size)
		c.taken = append(c.taken, extent{e.addr, size})
		n -= size
		if *e = (extent{e.addr + size, e.size - size}); e.size == 0 {
			c.rest = c.rest[1:]
		}
	}
	return c.taken
}

// A buffer is one end of a transfer: memory of a process, or bytes that came
// inline. Using it consumes its extents.
type buffer struct {
	proc    *process
	extents []extent
	inline  []byte
	zeros   bool // the card reads the zero page in its place
}

func (b buffer) size() uint64 {
	n := uint64(len(b.inline))
	for _, e := range b.extents {
		n += e.size
	}
	return n
}

// move copies all of src to dst, which has room, and reports whether both were there.
func (d *device) move(dst, src buffer) bool {
	to, from := cursor{rest: dst.extents}, cursor{rest: src.extents}
	left := src.size()
	d.counts.Bytes += left
	if src.inline != nil {
		return dst.proc.write(src.inline, to.next(left)...)
	}
	for left > 0 {
		n := min(left, uint64(len(d.bounce)))
		if src.zeros {
			clear(d.bounce[:n])
		} else if !src.proc.read(d.bounce[:n], from.next(n)...) {
			return false
		}
		if !dst.proc.write(d.bounce[:n], to.next(n)...) {
			return false
		}
		left -= n
	}
	return true
}
